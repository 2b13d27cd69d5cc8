"""Operations between replicas in the middle of a forward pass. All are traceable and differentiable."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.ir import Grouping, TensorSpec, primitive

#: The slot that holds a replica's number among those of all processes.
REPLICA = "abele/replica"

_replicas: ContextVar[tuple[int, Tensor | None]] = ContextVar("replicas", default=(1, None))
#: While replicas run in lockstep: gives this replica's tensor to the others, and returns everyone's.
meeting: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("meeting", default=None)

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "add": lambda x: x.sum(0),
    "mean": lambda x: x.sum(0) / len(x),
    "mul": lambda x: x.prod(0),
    "min": lambda x: x.amin(0),
    "max": lambda x: x.amax(0),
    "and": lambda x: x.all(0),
    "or": lambda x: x.any(0),
    "square_add": lambda x: (x * x).sum(0),
}


@contextmanager
def replicas(count: int, index: Tensor | None = None) -> Iterator[None]:
    """Within this, the code is replica `index` of `count`."""
    token = _replicas.set((count, index))
    try:
        yield
    finally:
        _replicas.reset(token)


def replica_count() -> int:
    return _replicas.get()[0]


def replica_index() -> Tensor:
    index = _replicas.get()[1]
    return torch.zeros((), dtype=torch.int64) if index is None else index


@primitive(lambda x, count: TensorSpec((count, *x.shape), x.dtype), effect=True)
def exchange(x: Tensor, count: int) -> Tensor:
    """Every replica's `x`, stacked."""
    meet = meeting.get()
    if meet is None:
        raise AbeleError(
            "An operation between replicas ran outside a compiled step. "
            "It cannot be used in a forward pass that reads tensor values and so runs as Python."
        )
    return meet(x)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int, index: Tensor) -> Tensor:
        ctx.count, ctx.index = count, index
        return exchange(x, count)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return exchange(gradients[0], ctx.count).sum(0).index_select(0, ctx.index.view(1))[0], None, None


def check_grouping(grouping: Grouping, count: int, owner: str) -> None:
    if min(grouping) < 1 or count % (grouping.size * grouping.stride):
        raise AbeleError(
            f"{owner} has groups of {grouping.size} replicas with stride {grouping.stride}, "
            f"which do not divide the {count} replicas. Size times stride must be a factor of the replica count."
        )


def all_gather(x: Tensor, grouping: Grouping | None = None) -> Tensor:
    """The `x` of each replica in this one's group, stacked."""
    count, index = replica_count(), replica_index()
    grouping = grouping or Grouping(count)
    check_grouping(grouping, count, "A collective operation")
    if grouping.size == 1:
        return x.unsqueeze(0)
    everyone = _Exchange.apply(x, count, index)
    if grouping.size == count:
        return everyone
    members = torch.tensor([list(grouping.members(replica)) for replica in range(count)], device=x.device)
    return everyone.index_select(0, members.index_select(0, index.view(1))[0])


def all_reduce(x: Tensor, op: str = "add", grouping: Grouping | None = None) -> Tensor:
    return _REDUCTIONS[op](all_gather(x, grouping)).to(x.dtype)


def reduce_scatter(x: Tensor, op: str = "add", grouping: Grouping | None = None) -> Tensor:
    """This replica's share of the flattened reduction, which is padded with zeros to divide evenly."""
    size, stride = grouping or Grouping(replica_count())
    share = math.ceil(x.numel() / size)
    whole = torch.nn.functional.pad(all_reduce(x, op, grouping).flatten(), (0, share * size - x.numel()))
    return whole.view(size, share).index_select(0, (replica_index() // stride % size).view(1))[0]
