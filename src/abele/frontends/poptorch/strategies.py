"""Stages, phases and execution strategies. They are checked as on an IPU; on one device the blocks run in order."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Self

from abele.frontends.poptorch.enums import AutoStage, Liveness
from abele.frontends.poptorch.settings import require, require_type
from abele.sdk.fates import nearest


class Placing:
    """The part of a forward pass that a strategy sets."""

    strategy: "ExecutionStrategy | None" = None


placing: ContextVar[Placing | None] = ContextVar("poptorch_placing", default=None)


class Stage:
    """Blocks, named by their `user_id`, that share an IPU."""

    def __init__(self, *block_ids: str) -> None:
        require(
            all(isinstance(block, str) for block in block_ids),
            f"Block IDs are supposed to be strings but got {block_ids}.",
        )
        self._blocks = block_ids
        self._stage_id = -1
        self._phase_id = -1
        self._ipu: int | None = None

    @property
    def blocks(self) -> tuple[str, ...]:
        return self._blocks

    def ipu(self, ipu: int) -> Self:
        """Put the stage on this IPU, whatever its blocks ask for."""
        require_type("ipu", ipu, int)
        self._ipu = ipu
        return self


class Phase:
    """Stages that run side by side. Block IDs in place of stages make up a single stage."""

    def __init__(self, *arg: Any) -> None:
        require(
            any(all(isinstance(item, kind) for item in arg) for kind in (Stage, str)),
            f"All arguments must either be block IDs (strings) or Stages: {list(map(type, arg))}",
        )
        self.stages: Sequence[Stage] = arg if all(isinstance(item, Stage) for item in arg) else [Stage(*arg)]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> None:
        """Give each stage its IPU."""
        require(
            len(ipus) == len(self.stages),
            f"Phase contains {len(self.stages)} stages but you provided {len(ipus)} ipus.",
        )
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)


class ExecutionStrategy:
    """Which stage each block belongs to."""

    _mode: int

    def __init__(self, stages: Sequence[Stage], auto_stage: AutoStage = AutoStage.SameAsIpu) -> None:
        self._auto_stage = auto_stage
        self._block_map: dict[str, Stage] = {}
        for stage in stages:
            for block in stage.blocks:
                require(block not in self._block_map, f"{block} associated with more than one stage.")
                self._block_map[block] = stage

    def stage(self, block_id: str) -> Stage:
        """The stage that holds this block."""
        known = self._block_map
        require(
            block_id in known,
            f"Unknown Block '{block_id}' list of expected Blocks: {list(known)}.{nearest(block_id, known)}",
        )
        return known[block_id]

    def onStartTracing(self) -> None:
        """Called before each forward pass: from here on, blocks are placed by this strategy."""
        if this := placing.get():
            this.strategy = self

    def onEndTracing(self) -> None:
        if this := placing.get():
            this.strategy = None

    def backendOptions(self) -> dict[str, object]:
        return {"execution_mode": self._mode}


class PipelinedExecution(ExecutionStrategy):
    """Stages form a pipeline. Give stages, block IDs or lists of them in order, or one `AutoStage`."""

    _mode = 0

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], AutoStage):
            super().__init__([], args[0])
            return
        for arg in args:
            require(isinstance(arg, Stage | Iterable), f"Give stages, block IDs or one AutoStage alone, not {arg!r}.")
        stages = [a if isinstance(a, Stage) else Stage(a) if isinstance(a, str) else Stage(*a) for a in args]
        for index, stage in enumerate(stages):
            stage._stage_id = index
        super().__init__(stages)


class ShardedExecution(PipelinedExecution):
    """Stages run one after another, so any number of micro-batches will do."""

    _mode = 1


class PhasedExecution(ExecutionStrategy):
    """Blocks run in phases. Each is a `Phase`, or a list of stages or of block IDs."""

    _mode = 2
    _serial: bool

    def __init__(self, *phases: object) -> None:
        require(phases, "There is currently no AutoStage for PhasedExecution. Give the phases.")
        self._phases = [p if isinstance(p, Phase) else Phase(*p) if isinstance(p, list) else Phase(p) for p in phases]
        for index, phase in enumerate(self._phases):
            for stage in phase.stages:
                stage._phase_id = index
        self._tensors_liveness = Liveness.AlwaysLive
        self._separate_backward_phase = False
        super().__init__([stage for phase in self._phases for stage in phase.stages])

    def phase(self, phase: int) -> Phase:
        require(
            phase in range(len(self._phases)),
            f"Phases are identified by positive integers or 0. There is no phase {phase!r} of {len(self._phases)}.",
        )
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        require_type("use", use, bool)
        self._separate_backward_phase = use
        return self

    def backendOptions(self) -> dict[str, object]:
        return super().backendOptions() | {
            "separate_backward_phase": self._separate_backward_phase,
            "tensors_liveness": self._tensors_liveness.value,
            "serial_phases_execution": self._serial,
        }


class ParallelPhasedExecution(PhasedExecution):
    """Even phases run on even IPUs, and odd phases on odd ones."""

    _serial = False

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        require_type("off_chip", off_chip, bool)
        self._tensors_liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self


class SerialPhasedExecution(PhasedExecution):
    """Every phase runs on the same IPUs."""

    _serial = True

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        require_type("liveness", liveness, Liveness)
        self._tensors_liveness = liveness
        return self
