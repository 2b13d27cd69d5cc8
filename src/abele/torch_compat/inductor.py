"""Torch's own compiler, without Dynamo in front of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

#: Half precision is rounded after each op, as eager PyTorch rounds it. The caller makes its own CUDA graphs.
_OPTIONS = {"emulate_precision_casts": True, "triton.cudagraphs": False}


def graph_of(procedure: Callable[..., None], like: Sequence[Any], device: torch.device) -> tuple[Any, list[Any]]:
    """The graph of a procedure on contiguous tensors with these shapes and dtypes, and stand-ins for those."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def function(*tensors: torch.Tensor) -> tuple[()]:
        procedure(*tensors)
        return ()

    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True):
        examples = [torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in like]
    return make_fx(function, tracing_mode="fake")(*examples), examples


def fused_kernels(graph: Any, examples: list[Any]) -> Callable[..., Any]:
    """Compile what `graph_of` gave. The result changes its arguments in place, and none may overlap another."""
    from torch._inductor import compile as compile_graph

    return compile_graph(graph, examples, dict(_OPTIONS))
