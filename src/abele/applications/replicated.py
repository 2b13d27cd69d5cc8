"""The collectives of tensor parallelism."""

from collections.abc import Sequence

from torch import Tensor

from abele import collectives
from abele.errors import AbeleError


def sum_in_one_pass(
    x: Tensor,
    *,
    backwards: int,
    op: str = "sum",
    collectiveOperator: int = 0,
    collectiveReplicaGrouping: Sequence[int] = (),
) -> Tensor:
    """The sum over replicas, of the values or else of their gradients. The other pass leaves them as they are."""
    if collectiveOperator or op not in ("sum", "add"):
        raise AbeleError("ReplicatedAllReduceTP can only add.")
    return x if backwards else collectives.all_reduce(x, "add", **_groups(collectiveReplicaGrouping))


def sum_in_one_pass_gradient(
    grads: list[Tensor],
    inputs: list[Tensor],
    outputs: list[Tensor],
    *,
    backwards: int,
    collectiveReplicaGrouping: Sequence[int] = (),
    **operator: object,
) -> Tensor:
    return collectives.all_reduce(grads[0], "add", **_groups(collectiveReplicaGrouping)) if backwards else grads[0]


def all_to_all(x: Tensor, *, collectiveReplicaGrouping: Sequence[int] = ()) -> Tensor:
    return collectives.all_to_all(x, **_groups(collectiveReplicaGrouping))


def _groups(grouping: Sequence[int]) -> dict[str, int]:
    """From PopART's [replicas, stride, size]. A builder infers shapes with one replica, whatever that says."""
    if grouping and len(grouping) != 3:
        raise AbeleError(f"A replica grouping is [replicas, stride, size], not {list(grouping)}.")
    return {"stride": grouping[1], "size": grouping[2]} if grouping and collectives.replica_count() > 1 else {}
