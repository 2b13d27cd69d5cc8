"""Half precision in a run that is only a check. PyTorch's CPU kernels for it can be a hundred times slower."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abele.backends import replay
from abele.ir.trees import Args, Kwargs, leaves, map_leaves
from abele.torch_compat import cpu_attention
from abele.torch_compat.modes import DispatchMode, no_function_modes
from abele.torch_compat.schemas import OpOverload

HALVES = (torch.float16, torch.bfloat16)


def by_float32(call: Callable[[OpOverload, Args, Kwargs], Any], op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """`call(op, args, kwargs)`, with halves widened if the op's kernel for them is slow or missing."""
    dtypes = {tensor.dtype for tensor in leaves(args, Tensor)}
    if not (half := next((dtype for dtype in HALVES if dtype in dtypes), None)):
        return call(op, args, kwargs)
    if not replay.is_slow(op, dtypes):
        with contextlib.suppress(NotImplementedError):
            return call(op, args, kwargs)
    result = call(op, *map_leaves(lambda x: x.float() if x.dtype == half else x, (args, kwargs), Tensor))
    narrow = map_leaves(lambda x: x.to(half) if x.dtype == torch.float32 else x, result, Tensor)
    return (narrow[0], result[1]) if op is cpu_attention.FORWARD else narrow


class QuickHalves(DispatchMode):
    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        with no_function_modes():
            return by_float32(lambda op, args, kwargs: op(*args, **kwargs), op, args, kwargs or {})
