"""What goes into a session and what comes out of it."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from abele.frontends.popart.errors import popart_exception
from abele.frontends.popart.tensor_info import TensorInfo
from abele.ir import OutputMode
from abele.sdk.popart_enums import AnchorReturnTypeId, ExchangeStrategy, ReplicatedStreamMode, TileSet

_RETURN_TYPES = {kind.name.lower(): kind for kind in AnchorReturnTypeId}
_NO_PERIOD = "A return period should not be supplied for this anchor return type"


class _Stream:
    """How an IPU would move a tensor. Only the checks of a session look at it."""

    def __init__(
        self, tileSet: TileSet = TileSet.Compute, exchangeStrategy: ExchangeStrategy = ExchangeStrategy.JustInTime
    ) -> None:
        self._tile_set, self._strategy = TileSet(tileSet), ExchangeStrategy(exchangeStrategy)

    def tileSet(self) -> TileSet:
        return self._tile_set

    def exchangeStrategy(self) -> ExchangeStrategy:
        return self._strategy


class AnchorReturnType(_Stream):
    """Which micro-batches' values of a tensor a run returns: "All", "Final", "Sum", or "EveryN" with a period."""

    def __init__(self, anchorReturnTypeString: str, *args: Any, returnPeriod: int | None = None, **kwargs: Any) -> None:
        if not isinstance(anchorReturnTypeString, str):
            raise TypeError(f'AnchorReturnType takes a name such as "All", not {anchorReturnTypeString!r}.')
        if args and not isinstance(args[0], TileSet):
            returnPeriod, args = operator.index(args[0]), args[1:]
        super().__init__(*args, **kwargs)
        if anchorReturnTypeString.lower() not in _RETURN_TYPES:
            raise popart_exception(f"Invalid anchor return type ID supplied: {anchorReturnTypeString}")
        self._id, self._period = _RETURN_TYPES[anchorReturnTypeString.lower()], returnPeriod
        if self._id != AnchorReturnTypeId.EveryN:
            if returnPeriod is not None:
                raise popart_exception(_NO_PERIOD)
        elif returnPeriod is None:
            raise popart_exception("Must specify return period with option 'EVERYN'")
        elif returnPeriod < 1:
            raise popart_exception("Anchor return period must be greater than zero")

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        if self._period is None:
            raise popart_exception(_NO_PERIOD)
        return self._period

    def _mode(self) -> OutputMode:
        kind: Any = self._id.name.lower()
        return OutputMode("every", self._period) if self._period else OutputMode(kind)


class DataFlow:
    """How many batches one run takes, and which tensors, the anchors, it returns."""

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        if isinstance(anchorTensors, str):
            raise TypeError(f"DataFlow takes a list of tensor names or a dict, such as [{anchorTensors!r}].")
        if not isinstance(anchorTensors, Mapping):
            anchorTensors = dict.fromkeys([*anchorTensors, *anchorIds], anchorReturnType or AnchorReturnType("All"))
        for name, kind in anchorTensors.items():
            if not isinstance(name, str) or not isinstance(kind, AnchorReturnType):
                raise TypeError(f"An anchor is a tensor's name with an AnchorReturnType, not {name!r} with {kind!r}.")
        self._anchors = dict(sorted(anchorTensors.items()))
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, batchesPerStep: int) -> None:
        count = operator.index(batchesPerStep)
        if count < 1:
            raise popart_exception("'Batches per step' must be greater than zero")
        for period in (kind._period or 1 for kind in self._anchors.values()):
            if period > count:
                raise popart_exception("Return period must be <= to the number of batches per step")
            if count % period:
                raise popart_exception("Return period must be a factor of the number of batches per step")
        self._batches = count

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        return id in self._anchors

    def art(self, anchorId: str) -> AnchorReturnType:
        if anchorId not in self._anchors:
            raise popart_exception(f"Tensor {anchorId} is not an anchor")
        return self._anchors[anchorId]


class InputSettings(_Stream):
    """How an input reaches the replicas: each gets data of its own, or all get the same (`Broadcast`)."""

    # The keyword is spelt as in the SDK.
    def __init__(
        self, *args: Any, relicatedStreamMode: ReplicatedStreamMode = ReplicatedStreamMode.Replicate, **kwargs: Any
    ) -> None:
        if args and isinstance(args[0], ReplicatedStreamMode):
            relicatedStreamMode, args = args[0], args[1:]
        super().__init__(*args, **kwargs)
        self._stream_mode = relicatedStreamMode

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        return self._stream_mode


class InputShapeInfo:
    """Types and shapes of inputs, for a model that leaves them open."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, id: str, info: TensorInfo) -> None:
        self._infos[id] = info

    def has(self, id: str) -> bool:
        return id in self._infos

    def get(self, id: str) -> TensorInfo:
        if id not in self._infos:
            raise popart_exception(f"No TensorId {id} in InputShapeInfo, which has {sorted(self._infos)}.")
        return self._infos[id]
