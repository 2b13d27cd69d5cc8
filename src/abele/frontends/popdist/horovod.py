"""The calls of `horovod.torch` with which PopDist programs share weights, seeds and metrics."""

import enum
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from abele.frontends.popdist import instances
from abele.runtime import distributed

Value = TypeVar("Value")


class ReduceOp(enum.Enum):
    Average = "AVG"
    Sum = "SUM"
    Min = "MIN"
    Max = "MAX"
    Product = "PRODUCT"


Average, Sum, Min, Max, Product = ReduceOp
init, shutdown, is_initialized = instances.init, instances.finalizeBackend, instances.isBackendInitialized
rank, size, local_rank = instances.getInstanceIndex, instances.getNumInstances, instances.getLocalInstanceIndex
barrier = instances.synchronize


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _has_company() -> bool:
    distributed.join()
    return size() > 1


def _together(collective: Callable[..., object], *args: object) -> None:
    """Run one of `torch.distributed`'s in-place collectives. Alone, there is nothing to do."""
    if _has_company():
        with distributed.reaching_the_others():
            collective(*args)


def _carrier(dtype: torch.dtype) -> torch.dtype:
    """A dtype in which Gloo can reduce this one's values. Integers wrap to the right bits on the way back."""
    if dtype.is_floating_point:
        return dtype if dtype.itemsize > 1 else torch.float32
    return dtype if dtype.is_complex or dtype == torch.int32 else torch.int64


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    *,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """The average over all instances, unless `op` or `average` says otherwise. The result has no gradient."""
    if op is not None and average is not None:
        raise ValueError("Give either op or average, not both.")
    op = op or (Average if average is None or average else Sum)
    result = _copy(tensor.to(_carrier(tensor.dtype)))
    result = result if prescale_factor == 1 else result * prescale_factor
    # With the top bit flipped, uint64 is in the order of int64.
    flip = tensor.dtype == torch.uint64 and result.dtype == torch.int64 and op in (Min, Max)
    result = result ^ -(2**63) if flip else result
    _together(dist.all_reduce, result, getattr(dist.ReduceOp, (Sum if op is Average else op).value))
    result = result ^ -(2**63) if flip else result
    if op is Average:
        result = result.div(
            size(), rounding_mode=None if result.is_floating_point() or result.is_complex() else "trunc"
        )
    return (result if postscale_factor == 1 else result * postscale_factor).to(tensor.dtype)


def allreduce_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    with torch.no_grad():
        return tensor.copy_(allreduce(tensor, *args, **kwargs))


def grouped_allreduce(tensors: Iterable[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    return [allreduce(tensor, *args, **kwargs) for tensor in tensors]


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """All instances' tensors, joined along the first dimension, in which they may differ."""
    rows = torch.atleast_1d(tensor.detach())
    lengths = torch.zeros(size(), dtype=torch.int64)
    lengths[rank()] = len(rows)
    padded = rows.new_zeros(int(allreduce_(lengths, op=Sum).max()), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = distributed.gather(padded[None]) if _has_company() else [padded]
    return torch.cat([part[:length] for part, length in zip(parts, lengths.tolist(), strict=True)])


def allgather_object(obj: Value, name: str | None = None) -> list[Value]:
    objects = [obj] * size()
    _together(dist.all_gather_object, objects, obj)
    return objects


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    result = _copy(tensor)
    if _has_company():
        distributed.broadcast([result], root_rank)
    return result


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    with torch.no_grad():
        return tensor.copy_(broadcast(tensor, root_rank))


def broadcast_object(obj: Value, root_rank: int = 0, name: str | None = None) -> Value:
    objects = [obj]
    _together(dist.broadcast_object_list, objects, root_rank)
    return objects[0]


def broadcast_parameters(params: Mapping[str, Tensor] | Iterable[Tensor | tuple[str, Tensor]], root_rank: int) -> None:
    """Overwrite a state dict's tensors, or those of `named_parameters()`, with one instance's."""
    for item in sorted(params.items()) if isinstance(params, Mapping) else params:
        broadcast_(item[1] if isinstance(item, tuple) else item, root_rank)


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int) -> None:
    state = broadcast_object(optimizer.state_dict() if rank() == root_rank else None, root_rank)
    if state and rank() != root_rank:
        optimizer.load_state_dict(state)
