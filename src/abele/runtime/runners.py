"""The ways to run a micro-batch and a weight update: as Python, by replay, or as native code."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Protocol

import torch

from abele.backends import replay
from abele.ir import CHANGED, RANDOM_KEY, Routine, StepConfig, Tensors
from abele.ir.step import ACCUM, GRADIENT, INPUT, OUTPUT, STATE
from abele.optim.inplace import InPlaceUpdate
from abele.passes.differentiate import MicroStep
from abele.runtime import distributed
from abele.runtime.float_checks import FloatChecks
from abele.runtime.state import DeviceState
from abele.torch_compat.optimizers import add_all, times_changed
from abele.trace.random import mix

#: Takes a micro-batch's outputs, by slot, and copies those that it wants to keep.
Collect = Callable[[Tensors], None]

#: Native code comes back to Python about this often, in seconds, so that Ctrl-C is noticed.
_CHUNK_SECONDS = 0.25


class Runner(Protocol):
    name: str

    def micro_batch(self, replica: int, inputs: Tensors, collect: Collect) -> None: ...

    def update(self) -> None:
        """Update the weights from the gradients since the last update, which have been reduced."""

    def refresh(self) -> None:
        """Notice that the host has changed the model's state."""

    def abandon(self) -> None:
        """Forget the gradients since the last update."""


class Replay:
    """Runs the traced micro-batch on torch's kernels, and the update in place."""

    name = "replay"

    def __init__(self, step: MicroStep, state: DeviceState) -> None:
        self.step, self.state = step, state
        self.apply = InPlaceUpdate(state.plan, state.shared) if state.plan else None
        self.checks = FloatChecks if state.config.float_checks else nullcontext
        self.gradients: Tensors = {}
        self.changing = {_memory(state.replicas[0][STATE + name]) for name in (*step.trained, *step.written)}
        self.function = replay.as_function(step.routine) if step.routine else None

    def _evaluate(self, slots: Tensors, inputs: Tensors) -> Tensors:
        routine = self.step.routine
        assert routine and self.function
        values = self.function(*[inputs[slot] if slot in inputs else slots[slot] for slot in routine.reads])
        return dict(zip(routine.writes, values, strict=True))

    def micro_batch(self, replica: int, inputs: Tensors, collect: Collect) -> None:
        slots = self.state.replicas[replica]
        with self.checks():
            writes = self._evaluate(slots, inputs)
        outputs, gradients, changed = {}, {}, {}
        for slot, value in writes.items():
            if slot.startswith(GRADIENT):
                gradients[slot.removeprefix(GRADIENT)] = value
            elif slot.startswith(OUTPUT):
                outputs[slot] = value
            else:
                changed[slot] = value
        collect(outputs)
        self._keep(replica, gradients)
        if changed:
            replay.store([slots[slot] for slot in changed], changed.values())

    def _keep(self, replica: int, gradients: Tensors) -> None:
        if not self.state.buckets:
            # A custom backward pass may return a weight itself, and weights are updated in place.
            self.gradients = {name: g.clone() if _memory(g) in self.changing else g for name, g in gradients.items()}
        elif gradients:
            slots = self.state.replicas[replica]
            add_all([slots[ACCUM + name] for name in gradients], list(gradients.values()))

    def _sums(self) -> Tensors:
        return self.state.accumulators or self.gradients

    def update(self) -> None:
        assert self.apply
        if sums := self._sums():
            self.apply(sums)
        self.abandon()

    def refresh(self) -> None:
        pass

    def abandon(self) -> None:
        self.gradients = {}
        self.state.clear_accumulators()


class Python(Replay):
    """Calls the forward pass itself on every micro-batch. As in PyTorch, a weight with no gradient is not updated."""

    name = "python"

    def __init__(self, step: MicroStep, state: DeviceState) -> None:
        super().__init__(step, state)
        self.reached: set[str] = set()

    def _evaluate(self, slots: Tensors, inputs: Tensors) -> Tensors:
        assert self.step.function
        given, inputs = inputs, {slot: value.clone() for slot, value in inputs.items()}
        before = {slot: times_changed(value) for slot, value in inputs.items()}
        key, device = slots[RANDOM_KEY], self.state.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        users = generator.get_state()
        generator.manual_seed(mix(key, -1))
        try:
            # Through aliases, so that changing a buffer in place ties no autograd graph to the state itself.
            writes = self.step.function({slot: value.detach() for slot, value in slots.items()} | inputs)
        finally:
            generator.set_state(users)
        for slot, value in inputs.items():
            # Not every kernel counts its writes.
            if times_changed(value) != before[slot] or not _same_bits(value, given[slot]):
                writes[OUTPUT + CHANGED + slot.removeprefix(INPUT)] = value.detach()
        key[1] += 1
        if self.state.plan:
            # Only a run shows the dtype of the loss.
            self.state.plan.scale_limit = self.step.scale_limit = self.step.function.scale_limit
        return writes

    def _keep(self, replica: int, gradients: Tensors) -> None:
        super()._keep(replica, gradients)
        self.reached.update(gradients)

    def _sums(self) -> Tensors:
        state = self.state
        if not state.accumulators:
            return self.gradients
        reached = torch.tensor([name in self.reached for name in state.trained], dtype=torch.int32)
        if state.config.distributed:
            distributed.add_up([reached])
        missed = [name for name, count in zip(state.trained, reached.tolist(), strict=True) if not count]
        idle = {copy for name in missed for copy in state.copies(name)}
        return {copy: total for copy, total in state.accumulators.items() if copy not in idle}

    def abandon(self) -> None:
        super().abandon()
        self.reached.clear()


class Native:
    """Runs compiled routines. If nothing is accumulated, the micro-batch routine also holds the update."""

    name = "native"

    def __init__(self, routines: list[Routine], step: MicroStep, state: DeviceState, config: StepConfig) -> None:
        from abele.backends import native

        micro, *rest = routines
        self.state = state
        specs = micro.specs
        self.inputs = [slot for slot in micro.reads if slot.startswith(INPUT)]
        self.outputs = {slot: specs[slot] for slot in micro.writes if slot.startswith(OUTPUT)}
        changing = {STATE + name for name in (*step.trained, *step.written)}
        frozen = [slot for slot in micro.reads if slot.startswith(STATE) and slot not in changing]
        streamed = [*self.inputs, *self.outputs]
        build = partial(
            native.compile_routine, device=state.device, cache_dir=config.cache_dir, progress=config.progress_bar
        )
        self.executables = [build(micro, streamed=streamed, frozen=frozen), *map(build, rest)]
        self.bound = [self.executables[0].bind(_slots_of(micro, state.shared | slots)) for slots in state.replicas]
        self.bound_update = self.executables[1].bind(_slots_of(rest[0], state.shared)) if rest else None
        self.chunk = 1

    def stream(self, replica: int, streams: Tensors, count: int) -> None:
        """Run `count` micro-batches. How they are cut into chunks depends on the clock, and changes no result."""
        bound, done = self.bound[replica], 0
        while done < count:
            size = min(self.chunk, count - done)
            part = streams if size == count else {slot: rows[done : done + size] for slot, rows in streams.items()}
            start = time.perf_counter()
            bound.run(part, size)
            self.chunk = int(size * _CHUNK_SECONDS / (time.perf_counter() - start + 1e-9)) or 1
            done += size

    def micro_batch(self, replica: int, inputs: Tensors, collect: Collect) -> None:
        device = self.state.device
        outputs = {
            slot: torch.empty(shape, dtype=dtype, device=device) for slot, (shape, dtype) in self.outputs.items()
        }
        streams = {slot: inputs[slot].contiguous()[None] for slot in self.inputs}
        self.bound[replica].run(streams | {slot: output[None] for slot, output in outputs.items()}, 1)
        collect(outputs)

    def update(self) -> None:
        if self.bound_update:
            self.bound_update.run({}, 1)

    def refresh(self) -> None:
        for bound in self.bound:
            bound.refresh()

    def abandon(self) -> None:
        self.state.clear_accumulators()


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(*(tensor.detach().reshape(-1).view(torch.uint8) for tensor in (one, other)))


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _slots_of(routine: Routine, slots: Tensors) -> Tensors:
    return {slot: slots[slot] for slot in (*routine.reads, *routine.writes) if slot in slots}
