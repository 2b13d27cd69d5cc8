"""An engine for one routine that runs once a call, on the caller's own memory."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.ir import Model, Result, Routine, StepConfig, Tensors
from abele.ir.step import INPUT, OUTPUT, STATE
from abele.passes.differentiate import MicroStep
from abele.passes.streams import MOMENTS, TIMES
from abele.runtime.engine import Engine
from abele.runtime.variant import Compiled

_address = Tensor.data_ptr


class Stopped(AbeleError):
    """A run has raised its `__cause__`, and has left the state as it was."""


class SingleEngine(Engine):
    def __init__(
        self, routine: Routine, state: Mapping[str, Tensor], settings: Mapping[str, Any], frozen: Collection[str] = ()
    ) -> None:
        """The `state` is contiguous. After a change to any that is `frozen`, it must be given to `borrow` again."""
        specs, step = routine.specs, MicroStep.of(routine, None)
        inputs = {slot.removeprefix(INPUT): specs[slot] for slot in routine.reads if slot.startswith(INPUT)}
        aliases = {name: _alias(tensor) for name, tensor in state.items()}
        model = Model(_nothing, aliases, inputs, borrowed=aliases.keys())
        super().__init__(model, StepConfig(settings={**settings, "device": "cpu"}), None, step)
        self.state.borrowed.difference_update(frozen)
        #: The inputs and then the outputs, in the order in which `run_on` takes them.
        self.slots = [*(INPUT + name for name in inputs), *(OUTPUT + name for name in step.outputs)]
        self._times_taken = torch.empty(1, 1, len(MOMENTS), dtype=torch.float64)
        self._compiled: Compiled | None = None
        self._direct: Callable[[Iterable[int]], None] | None = None

    def borrow(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in state.items():
            self.state.shared[STATE + name].data = _alias(tensor)
        self._refresh()

    def run_on(self, tensors: Sequence[Tensor], is_autocast: bool) -> None:
        """They are contiguous, and as their slots have it. `is_autocast`: the caller may be autocasting."""
        variant = self.variant
        compiled = variant.compiled
        if compiled is not self._compiled or not compiled or variant.micro_batches + 1 >= (variant.switch_at or 0):
            compiled = self._choose()
        self._calls, variant.micro_batches, start = self._calls + 1, variant.micro_batches + 1, time.perf_counter()
        try:
            if self._direct and not is_autocast and self._events is None:
                self._direct(map(_address, tensors))
            else:
                with torch.no_grad(), torch.autocast("cpu", enabled=False):
                    streams = {slot: tensor[None, None] for slot, tensor in zip(self.slots, tensors, strict=True)}
                    compiled.executable.run(streams | {TIMES: self._times_taken}, None, self._events)
        except Exception as error:
            if compiled.executable.position is None:
                raise
            raise Stopped(str(error)) from error
        finally:
            compiled.seconds += time.perf_counter() - start

    def _choose(self) -> Compiled:
        with self.own_tensors():
            compiled = self.compiler.choose(self.variant)
        if compiled is not self._compiled:
            direct = getattr(compiled.executable, "at_addresses", None)
            self._compiled, self._direct = compiled, direct and direct(self.slots, {TIMES: self._times_taken})
        return compiled


def _alias(tensor: Tensor) -> Tensor:
    """One that may be written whether or not the tensor was made in inference mode."""
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype)
        return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _nothing(state: Tensors, inputs: Tensors) -> Result:
    raise AbeleError("This step has been traced already.")
