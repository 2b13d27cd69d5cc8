"""Operations between replicas in the middle of a forward pass. All are traceable and differentiable."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.ir import Grouping, TensorSpec, primitive
from abele.torch_compat.autograd import Context
from abele.trace.rehearsal import is_rehearsal

#: The slot that holds a replica's number among those of all processes.
REPLICA = "abele/replica"

_replicas: ContextVar[tuple[int, Tensor | None]] = ContextVar("replicas", default=(1, None))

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
    """Every replica's `x`, stacked. A pass replaces it, so it never runs in a compiled step."""
    if is_rehearsal():
        return torch.stack([x] * count)
    raise AbeleError(
        "An operation between replicas ran outside a compiled step. "
        "It cannot be used in a forward pass that runs as Python."
    )


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, count: int, index: Tensor) -> Tensor:
        ctx.count, ctx.index = count, index
        return exchange(x, count)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> tuple[Tensor, None, None]:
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
    grouping = grouping or Grouping(replica_count())
    return _own_row(_shards(all_reduce(x, op, grouping), grouping), grouping)


# `split` and `join` go between a tensor that a group's replicas all hold and its shards, so each is the other's
# gradient. Nothing is summed: every replica's loss counts as a copy of the same one.


def split(x: Tensor, grouping: Grouping) -> Tensor:
    """This replica's share of its own flattened `x`, which is padded with zeros to divide evenly."""
    return _Split.apply(_shards(x, grouping), grouping)


def join(x: Tensor, grouping: Grouping) -> Tensor:
    """The `x` of each replica in this one's group, flattened end to end."""
    is_own = torch.arange(grouping.size, device=x.device) == _rank(grouping)
    return torch.where(is_own[:, None], x.reshape(1, -1), all_gather(x.detach().flatten(), grouping)).flatten()


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, shards: Tensor, grouping: Grouping) -> Tensor:
        ctx.place, ctx.grouping = (replica_count(), replica_index()), grouping
        return _own_row(shards, grouping).clone()

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> tuple[Tensor, None]:
        with replicas(*ctx.place):
            return all_gather(gradients[0], ctx.grouping), None


def _shards(x: Tensor, grouping: Grouping) -> Tensor:
    share = math.ceil(x.numel() / grouping.size)
    return torch.nn.functional.pad(x.flatten(), (0, share * grouping.size - x.numel())).view(grouping.size, share)


def _rank(grouping: Grouping) -> Tensor:
    """This replica's place in its group."""
    return replica_index() // grouping.stride % grouping.size


def _own_row(rows: Tensor, grouping: Grouping) -> Tensor:
    return rows.index_select(0, _rank(grouping).view(1))[0]
