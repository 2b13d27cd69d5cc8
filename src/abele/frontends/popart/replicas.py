"""Groups of replicas, for collectives and for weights that differ between groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from abele.frontends.popart import names
from abele.frontends.popart.errors import popart_exception, popart_internal_exception
from abele.sdk.popart_enums import CommGroupType, VariableRetrievalMode


@dataclass(frozen=True)
class ReplicaGrouping:
    """`numReplicas` replicas in groups of `groupSize`, whose members are `stride` apart."""

    numReplicas: int
    stride: int
    groupSize: int

    def __post_init__(self) -> None:
        if min(self.numReplicas, self.stride, self.groupSize) < 1 or self.numReplicas % (self.stride * self.groupSize):
            raise popart_exception(
                f"{self.numReplicas} replicas cannot be split into groups of {self.groupSize} with a stride of "
                f"{self.stride}. The number of replicas must be divisible by their product."
            )

    def getNumReplicas(self) -> int:
        return self.numReplicas

    def getStride(self) -> int:
        return self.stride

    def getGroupSize(self) -> int:
        return self.groupSize

    def getNumGroups(self) -> int:
        return self.numReplicas // self.groupSize

    def getGroupAt(self, replica: int) -> int:
        return replica // (self.stride * self.groupSize) * self.stride + replica % self.stride

    def getReplicasAt(self, group: int) -> list[int]:
        return [replica for replica in range(self.numReplicas) if self.getGroupAt(replica) == group]


class CommGroup:
    """Which replicas take part together."""

    def __init__(
        self,
        type: CommGroupType | int | ReplicaGrouping = CommGroupType.All,
        replicaGroupSize: int = 0,
        *,
        grouping: ReplicaGrouping | None = None,
    ) -> None:
        if isinstance(kind := grouping or type, ReplicaGrouping):
            kind, replicaGroupSize = _as_comm_group(kind)
        self.type, self.replicaGroupSize = CommGroupType(kind), replicaGroupSize

    def toReplicaGrouping(self, numReplicas: int) -> ReplicaGrouping:
        sizes = {CommGroupType.All: numReplicas, CommGroupType.Ungrouped: 1}
        size = sizes.get(self.type, self.replicaGroupSize)
        spread = self.type == CommGroupType.Orthogonal and 1 < size <= numReplicas
        return ReplicaGrouping(numReplicas, numReplicas // size if spread else 1, size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CommGroup) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"CommGroup(type={self.type.name}, replicaGroupSize={self.replicaGroupSize})"


def _as_comm_group(grouping: ReplicaGrouping) -> tuple[CommGroupType, int]:
    if grouping.groupSize in (1, grouping.numReplicas):
        return CommGroupType.Ungrouped if grouping.groupSize == 1 else CommGroupType.All, 0
    if grouping.stride in (1, grouping.getNumGroups()):
        return CommGroupType.Consecutive if grouping.stride == 1 else CommGroupType.Orthogonal, grouping.groupSize
    raise popart_exception(f"The '{grouping}' cannot be converted to a `popart::CommGroup`.")


class VariableSettings:
    """Which replicas share a weight, and how it is read back.

    Takes a `CommGroup`, or a stride and a group size; then, optionally, a `VariableRetrievalMode`.
    """

    def __init__(
        self,
        *args: object,
        sharedVariableDomain_: CommGroup | None = None,
        retrievalMode_: VariableRetrievalMode | None = None,
        stride: int | None = None,
        groupSize: int | None = None,
        mode: VariableRetrievalMode | None = None,
    ) -> None:
        offered = (*args, sharedVariableDomain_, stride, groupSize, retrievalMode_, mode)
        given: list[Any] = [each for each in offered if each is not None]
        has_mode = given and isinstance(given[-1], VariableRetrievalMode)
        self._mode: VariableRetrievalMode = given.pop() if has_mode else VariableRetrievalMode.OnePerGroup
        self._type: CommGroupType | None = None
        match given or [CommGroup()]:
            case [CommGroup() as group]:
                self._type, self._stride, self._size = group.type, 0, group.replicaGroupSize
            case [Integral() as step, Integral() as size]:
                self._stride, self._size = min(int(step), 1) if size == 1 else int(step), int(size)
            case _:
                raise TypeError("VariableSettings takes a CommGroup or a stride and a group size, then a mode.")
        self.verify()

    def verify(self) -> None:
        if self._type is None and min(self._stride, self._size) < 1:
            which = "stride" if self._stride < 1 else "group size"
            raise popart_exception(f"The {which} in a `popart::VariableSettings` must be a positive integer.")
        if self._type in (CommGroupType.Consecutive, CommGroupType.Orthogonal) and self._size < 1:
            raise popart_internal_exception(f"VariableSettings of type {self._type} needs a group size of 1 or more.")

    def isUsingCommGroup(self) -> bool:
        return self._type is not None

    def getCommGroupType(self) -> CommGroupType:
        return self._type or CommGroupType.All

    def getStride(self) -> int:
        return self._stride

    def getGroupSize(self) -> int:
        return self._size

    def getRetrievalMode(self) -> VariableRetrievalMode:
        return self._mode

    def getSharedVariableDomain(self) -> CommGroup:
        if self._type is None:
            raise popart_exception("These VariableSettings have a stride, not a CommGroup. Use getReplicaGrouping.")
        return CommGroup(self._type, self._size)

    def getReplicaGrouping(self, numReplicas: int) -> ReplicaGrouping:
        if self._type is None:
            return ReplicaGrouping(numReplicas, self._stride, self._size)
        return self.getSharedVariableDomain().toReplicaGrouping(numReplicas)

    def getGroupCount(self, replicaCount: int) -> int:
        return self.getReplicaGrouping(replicaCount).getNumGroups()

    def getRealGroupSize(self, replicaCount: int) -> int:
        return self.getReplicaGrouping(replicaCount).groupSize

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        return replicaCount if self._mode == VariableRetrievalMode.AllReplicas else self.getGroupCount(replicaCount)

    def getGroupRepresentative(self, group: int) -> int:
        """The first replica of a group."""
        if self._type is None:
            return group // self._stride * self._stride * self._size + group % self._stride
        return group * {CommGroupType.All: 0, CommGroupType.Consecutive: self._size}.get(self._type, 1)

    def groups(self, replicaCount: int) -> list[list[int]]:
        grouping = self.getReplicaGrouping(replicaCount)
        return [grouping.getReplicasAt(group) for group in range(grouping.getNumGroups())]

    def shapeOnHost(self, replicaShape: Sequence[int], replicaCount: int) -> list[int]:
        count = self.getGroupCount(replicaCount)
        return [count, *replicaShape] if count > 1 else list(replicaShape)

    def shapeOnReplica(self, full_shape: Sequence[int], replicaCount: int, name: str) -> list[int]:
        count = self.getGroupCount(replicaCount)
        if count > 1 and list(full_shape[:1]) != [count]:
            raise popart_internal_exception(
                f"Return mismatch with possibly appended outer dimension: tensor '{name}' has shape "
                f"{list(full_shape)}, but its first size must be {count}, for one value in each group of replicas."
            )
        return list(full_shape[count > 1 :])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VariableSettings) and vars(self) == vars(other)


def to_metadata(settings: VariableSettings) -> dict[str, int]:
    """How a model's metadata records the settings of a weight."""
    entries = {names.GROUP_SIZE: settings.getGroupSize(), names.RETRIEVAL_MODE: int(settings.getRetrievalMode())}
    if settings.isUsingCommGroup():
        return entries | {names.GROUP_TYPE: int(settings.getCommGroupType())}
    return entries | {names.GROUP_STRIDE: settings.getStride()}


def from_metadata(metadata: Mapping[str, str], weight: str) -> VariableSettings:
    try:
        kind, size, stride, mode = (
            int(metadata.get(f"{key}/{weight}", 0))
            for key in (names.GROUP_TYPE, names.GROUP_SIZE, names.GROUP_STRIDE, names.RETRIEVAL_MODE)
        )
        return VariableSettings(*((stride, size) if stride else (CommGroup(kind, size),)), VariableRetrievalMode(mode))
    except ValueError as error:
        raise popart_exception(f"The model's variable settings for '{weight}' are malformed: {error}") from None
