"""`SessionOptions`, its groups of settings, and `Patterns`. Their fields are the rows of `abele.sdk.popart_options`."""

import copy
import numbers
import operator
import os
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np

from abele.frontends.popart.errors import popart_exception, translated
from abele.frontends.popart.replicas import CommGroup
from abele.sdk.fates import nearest
from abele.sdk.popart_enums import Choice, PatternsLevel, ReplicatedTensorSharding, TensorStorage, TileSet
from abele.sdk.popart_options import MANDATORY_PATTERNS, PATTERNS, SESSION_OPTIONS


def _converted(value: Any, default: Any) -> Any:
    """`value` as the type of `default`; a copy if it can be changed."""
    if default is None:
        return copy.copy(value)
    if isinstance(default, str):
        return os.fspath(value)
    if isinstance(value, str) or isinstance(value, Choice) and type(value) is not type(default):
        raise TypeError
    if isinstance(default, bool | float) and not isinstance(value, numbers.Real | np.bool_ | None):
        raise TypeError
    if type(default) is int:
        return operator.index(value)
    if isinstance(default, _Record | CommGroup):
        if type(value) is not type(default):
            raise TypeError
        return copy.deepcopy(value)
    return type(default)(value)


def _copied(fields: dict[str, object]) -> dict[str, object]:
    fixed = int | float | str | Choice | None
    return {name: value if isinstance(value, fixed) else copy.deepcopy(value) for name, value in fields.items()}


class _Record:
    """An object with a fixed set of typed fields, which the constructor takes in order or by name."""

    _defaults: ClassVar[dict[str, object]]
    #: What the names of its rows in the table of session options start with.
    _prefix: ClassVar[str] = ""

    def __init__(self, *args: object, **kwargs: object) -> None:
        if len(args) > len(self._defaults):
            raise TypeError(f"{type(self).__name__} takes only {', '.join(self._defaults)}.")
        vars(self).update(_copied(self._defaults))
        for name, value in (dict(zip(self._defaults, args, strict=False)) | kwargs).items():
            setattr(self, name, value)

    def __deepcopy__(self, memo: object) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(_copied(vars(self)))
        return twin

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'.{nearest(name, vars(self))}")

    @translated
    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._defaults:
            self.__getattr__(name)
        try:
            value = _converted(value, self._defaults[name])
        except (TypeError, ValueError):
            kind = type(self._defaults[name]).__name__
            raise TypeError(f"{type(self).__name__}.{name} takes a {kind}, not {value!r}.") from None
        if self._prefix + name in SESSION_OPTIONS:
            SESSION_OPTIONS.check(self._prefix + name, value)
        vars(self)[name] = value

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def __repr__(self) -> str:
        changed = [f"{name}={value!r}" for name, value in vars(self).items() if value != self._defaults[name]]
        return f"{type(self).__name__}({', '.join(changed)})"


class TensorLocation(_Record):
    """Where an IPU would keep a tensor."""

    _defaults = {
        "storage": TensorStorage.OnChip,
        "loadTileSet": TileSet.Compute,
        "storageTileSet": TileSet.Compute,
        "replicatedTensorSharding": ReplicatedTensorSharding.Off,
        "shardingDomain": CommGroup(),
    }

    def __init__(self, *args: object, **kwargs: object) -> None:
        if len(args) > 1 and not isinstance(args[1], TileSet):
            args = (args[0], TileSet.Compute, TileSet.Compute, *args[1:])
        super().__init__(*args, **kwargs)

    def _serialized(self) -> list[int]:
        *choices, domain = vars(self).values()
        return [*map(int, choices), int(domain.type), domain.replicaGroupSize]


class TensorLocationSettings(_Record):
    """Where an IPU kept a kind of tensor, and from what size. It has no effect here."""

    _defaults = {
        "location": TensorLocation(),
        "minElementsForOffChip": 2,
        "minElementsForReplicatedTensorSharding": 8192,
    }

    def __init__(
        self, location: object = None, *args: object, storage: object = TensorStorage.OnChip, **kwargs: object
    ) -> None:
        location = location or storage
        super().__init__(TensorLocation(location) if isinstance(location, TensorStorage) else location, *args, **kwargs)


class _Settings(_Record):
    """The session options whose names start with `field` and a dot."""

    def __init_subclass__(cls, field: str, first: Iterable[str] = ()) -> None:
        cls._prefix = f"{field}."
        rows = [name.removeprefix(cls._prefix) for name in SESSION_OPTIONS if name.startswith(cls._prefix)]
        cls._defaults = {name: SESSION_OPTIONS[cls._prefix + name].default for name in (*first, *rows)}


class AccumulateOuterFragmentSettings(_Settings, field="accumulateOuterFragmentSettings", first=["schedule"]):
    """How a pipeline scheduled its weight updates. It has no effect here."""


class AutodiffSettings(_Settings, field="autodiffSettings"):
    """How PopART joined a subgraph to its gradient. It has no effect here."""


class AutomaticLossScalingSettings(
    _Settings, field="automaticLossScalingSettings", first=["enabled", "toTrackTensors"]
):
    """Whether the loss scale follows the float16 gradients, which ones, and how often."""


class BatchSerializationSettings(_Settings, field="batchSerializationSettings"):
    """How an IPU split a micro-batch to save memory. It has no effect here."""


class ExecutionPhaseSettings(_Settings, field="executionPhaseSettings"):
    """The number of phases, which is checked, and their schedule, which has no effect here."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        if "optimizerSchedule" in kwargs:
            kwargs["schedule"] = kwargs.pop("optimizerSchedule")
        super().__init__(*args, **kwargs)


class ExperimentalSettings(_Settings, field="experimentalSettings"):
    """Trial features of PopART's compiler. They have no effect here."""


class ReplicatedCollectivesSettings(_Settings, field="replicatedCollectivesSettings"):
    """Which messages between replicas were merged. It has no effect here."""


class NumIOTiles(int):
    """A count of an IPU's tiles."""


class SessionOptions(_Record):
    """The options of a session, which takes a copy of them. docs/popart-options.md gives the fate of each."""

    _defaults = {
        **{name: row.default for name, row in SESSION_OPTIONS.items() if "." not in name},
        **{name: TensorLocationSettings() for name in SESSION_OPTIONS if name.endswith("TensorLocationSettings")},
        **{group._prefix[:-1]: group() for group in _Settings.__subclasses__()},
    }
    del _defaults["enableExplicitIR"]
    _ALIASES: ClassVar = {
        "defaultPrefetchBufferingDepth": "defaultBufferingDepth",
        "prefetchBufferingDepthMap": "bufferingDepthMap",
    }

    def __init__(self) -> None:
        super().__init__()
        if folder := os.environ.get("POPXL_CACHE_DIR") or os.environ.get("POPART_CACHE_DIR"):
            self.enableEngineCaching, self.cachePath = True, folder

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        for pair in self._ALIASES.items():
            if name in pair:
                vars(self).update(dict.fromkeys(pair, vars(self)[name]))

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    def getGlobalReplicationFactor(self) -> int:
        return self.globalReplicationFactor if self.enableDistributedReplicatedGraphs else self._replicas()

    def _replicas(self) -> int:
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1

    def _accumulation(self) -> int:
        return self.accumulationFactor if self.enableGradientAccumulation else 1


def _switch(name: str) -> property:
    return property(lambda self: self.isPatternEnabled(name), lambda self, on: self.enablePattern(name, on))


class Patterns:
    """Which of PopART's graph rewrites are on. Abele keeps the switches and optimises in its own way."""

    __slots__ = ("_checked", "_enabled")

    InPlace = _switch("InPlace")
    MatMulLhsGradOp = _switch("MatMulLhsGradOp")
    MatMulOp = _switch("MatMulOp")
    MatMulRhsGradOp = _switch("MatMulRhsGradOp")
    MulArgGradOp = _switch("MulArgGradOp")
    NlllWithSoftMaxGradDirect = _switch("NlllWithSoftmaxGradDirect")
    OpToIdentity = _switch("OpToIdentity")
    PostNRepl = _switch("PostNRepl")
    PreUniRepl = _switch("PreUniRepl")
    SoftMaxGradDirect = _switch("SoftmaxGradDirect")
    SubtractArg1GradOp = _switch("SubtractArg1GradOp")

    def __init__(
        self, level: PatternsLevel | Iterable[str] = PatternsLevel.Default, *, patterns: Iterable[str] | None = None
    ) -> None:
        chosen = level if patterns is None else patterns
        if isinstance(chosen, PatternsLevel):
            usual = [name for name, row in PATTERNS.items() if row.default]
            chosen = ([], MANDATORY_PATTERNS, usual, PATTERNS)[chosen]
        self._checked = True
        self._enabled = set(map(_known_pattern, chosen))

    def isPatternEnabled(self, pattern: str) -> bool:
        return _known_pattern(pattern) in self._enabled

    def enablePattern(self, pattern: str, enable: bool) -> "Patterns":
        if enable:
            self._enabled.add(_known_pattern(pattern))
        elif pattern in MANDATORY_PATTERNS:
            raise popart_exception(f"Pattern '{pattern}' is mandatory and cannot be disabled")
        else:
            self._enabled.discard(_known_pattern(pattern))
        return self

    def enableRuntimeAsserts(self, enable: bool) -> "Patterns":
        """With False, a session accepts patterns that lack a mandatory one."""
        self._checked = enable
        return self

    def _check(self) -> None:
        if self._checked and (missing := MANDATORY_PATTERNS - self._enabled):
            raise popart_exception(f"Pattern '{min(missing)}' must be enabled")

    def __repr__(self) -> str:
        return " ".join(sorted(self._enabled))


def _known_pattern(name: str) -> str:
    if name not in PATTERNS:
        raise popart_exception(f"Unknown pattern {name}.{nearest(name, PATTERNS)}")
    return name
