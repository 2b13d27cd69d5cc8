"""What an engine holds for each set of input shapes. All its variants run on the same state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from abele.backends.interface import Backend, Executable
from abele.ir import Model, Tensors, TensorSpec
from abele.ir.program import Stream
from abele.passes.differentiate import MicroStep


@dataclass
class Compiled:
    backend: Backend
    executable: Executable
    streams: Mapping[str, Stream]
    #: How long it has run.
    seconds: float = 0.0


@dataclass(eq=False)
class Variant:
    model: Model
    step: MicroStep = field(init=False)
    #: What the step needs of the state, or None if it must be traced again.
    needs: tuple[Any, ...] | None = None
    compiled: Compiled | None = None
    #: How many micro-batches it has been asked for, after how many it goes native, and why.
    micro_batches: int = 0
    switch_at: float | None = None
    reason: str = ""

    @property
    def backend_name(self) -> str:
        return "python" if not self.step.routine else self.compiled.backend.name if self.compiled else "replay"

    def take(self, step: MicroStep, state: Tensors) -> None:
        specs = {name: TensorSpec.of(value) for name, value in state.items()}
        self.step = step
        self.needs = specs, {*step.trained}, {*step.written}, list(step.blocks), step.scale_limit, not step.routine
