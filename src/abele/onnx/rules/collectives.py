"""Ops that combine the tensors of several replicas."""

import functools
import operator
from collections.abc import Sequence

from torch import Tensor

from abele.errors import AbeleError
from abele.ir import Grouping
from abele.onnx.registry import graphcore
from abele.passes import collectives

#: In the order of PopART's CollectiveOperator.
_OPERATORS = ("add", "mean", "mul", "min", "max", "and", "or", "square_add", "local")


def _operator(code: int) -> str:
    if not 0 <= code < len(_OPERATORS):
        raise AbeleError(f"Unsupported CollectiveOperator {code}")
    return _OPERATORS[code]


def _grouping(comm_group: Sequence[int], replica_grouping: Sequence[int]) -> Grouping:
    """From a CommGroup's [type, size], or a ReplicaGrouping's [replicas, stride, size]."""
    count = collectives.replica_count()
    if replica_grouping:
        grouping = Grouping(replica_grouping[2], replica_grouping[1])
    elif not comm_group or comm_group[0] == 0:
        grouping = Grouping(count)
    elif len(comm_group) != 2 or comm_group[0] not in (1, 2, 3):
        raise AbeleError(f"Invalid commGroup data for collective op: {list(comm_group)}")
    else:
        kind, size = comm_group
        grouping = Grouping(1) if kind == 3 else Grouping(size, count // max(size, 1) if kind == 2 else 1)
    if count == 1:
        return Grouping(1)
    if min(grouping) < 1 or count % (grouping.size * grouping.stride):
        raise AbeleError(f"{count} replicas do not divide into groups of {grouping.size}, {grouping.stride} apart.")
    return grouping


@graphcore("ReplicatedAllReduce")
def all_reduce(
    x: Tensor,
    *,
    collectiveOperator: int = 0,
    collectiveCommGroup: Sequence[int] = (),
    collectiveReplicaGrouping: Sequence[int] = (),
) -> Tensor:
    op, grouping = _operator(collectiveOperator), _grouping(collectiveCommGroup, collectiveReplicaGrouping)
    return x if op == "local" else collectives.all_reduce(x, op, grouping)


@graphcore("ReplicatedReduceScatter")
def reduce_scatter(
    x: Tensor,
    *,
    collectiveOperator: int = 0,
    collectiveCommGroup: Sequence[int] = (),
    collectiveReplicaGrouping: Sequence[int] = (),
) -> Tensor:
    op, grouping = _operator(collectiveOperator), _grouping(collectiveCommGroup, collectiveReplicaGrouping)
    return collectives.split(x, grouping) if op == "local" else collectives.reduce_scatter(x, op, grouping)


@graphcore("ReplicatedAllGather")
def all_gather(
    x: Tensor, *, collectiveCommGroup: Sequence[int] = (), collectiveReplicaGrouping: Sequence[int] = ()
) -> Tensor:
    return collectives.join(x, _grouping(collectiveCommGroup, collectiveReplicaGrouping))


@graphcore("AllReduce")
def all_reduce_within_replica(*tensors: Tensor, ipus: Sequence[int], collectiveOperator: int = 0) -> tuple[Tensor, ...]:
    """One tensor from each IPU of a replica, and their sum on each."""
    if _operator(collectiveOperator) != "add" or len(ipus) != len(tensors):
        raise AbeleError("The op adds, and takes one tensor for each of its IPUs.")
    return (functools.reduce(operator.add, tensors),) * len(tensors)
