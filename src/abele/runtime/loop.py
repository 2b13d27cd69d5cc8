"""The loop of one call: over iterations, accumulated micro-batches and replicas."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from abele.backends.interface import TIMES
from abele.errors import AbeleError
from abele.ir import CHANGED, OutputMode, StepConfig, Tensors, TensorSpec, Watch, has_effect
from abele.ir.step import ACCUM, INPUT, OUTPUT, STATE
from abele.optim import scaling
from abele.optim.plan import ROUNDING_KEY
from abele.passes.compose import all_nodes
from abele.passes.differentiate import MicroStep
from abele.runtime import distributed
from abele.runtime.collectives import Lockstep
from abele.runtime.denormals import Flusher
from abele.runtime.interrupts import InterruptGuard
from abele.runtime.outputs import Deliver, Outputs, apply_mode, leading_shape, mode_of
from abele.runtime.report import MESSAGES, UPDATES
from abele.runtime.runners import Native, Runner
from abele.runtime.state import DeviceState
from abele.runtime.timeline import Timeline

#: Native code keeps every value of an output that is summed or thinned out, if that takes at most this many bytes.
_MOST_SPARE_BYTES = 1 << 24


class _Block(NamedTuple):
    """An output of a whole call of native code."""

    name: str
    slot: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The shape and strides of one replica's values, and how far apart the replicas' are. If only the final value is
    #: wanted, all rows lie in one place.
    rows: tuple[int, ...]
    strides: tuple[int, ...]
    column: int
    mode: OutputMode


class Loop:
    """Feeds a runner. Native code takes whole blocks of micro-batches, unless something must happen between them."""

    def __init__(
        self,
        step: MicroStep,
        state: DeviceState,
        inputs: dict[str, TensorSpec],
        config: StepConfig,
        seconds: defaultdict[str, float],
        timeline: Timeline,
    ) -> None:
        """The time that updates and messages take is added to `seconds`."""
        self.step, self.state, self.config, self.seconds, self.timeline = step, state, config, seconds, timeline
        self.count = config.iterations * config.accumulation
        #: For each input: its slot, its dtype, its shape for a call, and which of its columns each replica takes.
        self.inputs = {}
        for name, (shape, dtype) in inputs.items():
            grouping = config.input_groups.get(name)
            columns = [grouping.group_of(replica) if grouping else replica for replica in range(config.replicas)]
            self.inputs[name] = (INPUT + name, dtype, (self.count, max(columns) + 1, *shape), columns)
        self.outputs = {name: (OUTPUT + name, mode_of(name, config), spec) for name, spec in step.outputs.items()}
        nodes = list(all_nodes(step.routine)) if step.routine else []
        self.lockstep = step.has_collectives
        several = config.replicas > 1 or config.distributed
        self.broadcast = [name for name in step.written if config.broadcast_buffers and several]
        spare = sum(
            spec.numel * spec.dtype.itemsize for _, mode, spec in self.outputs.values() if mode.kind in ("sum", "every")
        )
        self.in_blocks = not (
            self.lockstep
            or config.watch
            or spare * self.count * config.replicas > _MOST_SPARE_BYTES
            or (config.replicas > 1 and any(map(has_effect, nodes)))
        )
        self.flusher = state.plan and Flusher(state.plan, state.shared)
        optimizer = state.optimizer_slots()
        self.watched = {name: self._reader(watch, optimizer) for name, watch in config.watch.items()}

    def run(self, runner: Runner, inputs: Tensors) -> Tensors:
        self.timeline.begin()
        given = {slot: self._check(name, inputs, dtype, shape) for name, (slot, dtype, shape, _) in self.inputs.items()}
        if self.in_blocks and isinstance(runner, Native):
            results = self._run_blocks(runner, given)
        else:
            results = self._run_given(runner, given)
        self.timeline.end()
        return results

    def _run_given(self, runner: Runner, given: Tensors) -> Tensors:
        columns = {slot: columns for slot, _, _, columns in self.inputs.values()}
        outputs = Outputs(self.config, unchanged=lambda name: given[INPUT + name][:, columns[INPUT + name]])
        self._run_singly(runner, lambda i, r: {slot: t[i, columns[slot][r]] for slot, t in given.items()}, outputs)
        return outputs.results

    def run_stepwise(self, runner: Runner, fetch: Callable[[str, int], Tensor], deliver: Deliver) -> None:
        current: dict[tuple[str, int], Tensor] = {}

        def inputs(index: int, replica: int) -> Tensors:
            for name, (slot, dtype, shape, columns) in self.inputs.items():
                if columns.index(columns[replica]) == replica:
                    given = {name: fetch(name, replica)}
                    current[slot, columns[replica]] = self._check(name, given, dtype, shape[2:]).clone()
            return {slot: current[slot, columns[replica]] for slot, _, _, columns in self.inputs.values()}

        self.timeline.begin()
        self._run_singly(runner, inputs, Outputs(self.config, deliver))
        self.timeline.end()

    def _check(self, name: str, inputs: Tensors, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        tensor = inputs.get(name)
        if tensor is None:
            raise AbeleError(f"No value was given for the input {name!r}.")
        if tensor.dtype != dtype:
            raise AbeleError(f"The input {name!r} was compiled as {dtype}, and is now {tensor.dtype}.")
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        if tensor.device != self.state.device:
            tensor = tensor.to(self.state.device, non_blocking=self.state.device.type == "cuda")
        try:
            return tensor.contiguous().view(shape)
        except RuntimeError:
            raise AbeleError(
                f"The input {name!r} must have the elements of shape {list(shape)}, and has shape {list(tensor.shape)}."
            ) from None

    # Micro-batch by micro-batch

    def _run_singly(self, runner: Runner, inputs: Callable[[int, int], Tensors], outputs: Outputs) -> None:
        config, readings, now = self.config, self.timeline.readings, time.perf_counter

        def collect(index: int, replica: int, asked: float, given: float, values: Tensors) -> None:
            computed = now()
            if not self.step.routine:
                outputs.check_names({slot for slot in values if not slot.startswith(OUTPUT + CHANGED)})
            for slot, value in values.items():
                outputs.add(slot.removeprefix(OUTPUT), index, replica, value)
            readings[replica, index] = asked, given, computed, now()

        def micro_batch(index: int, replica: int) -> None:
            asked, own = now(), inputs(index, replica)
            runner.micro_batch(replica, own, partial(collect, index, replica, asked, now()))

        def watch(index: int, moment: str) -> None:
            for name, read in self.watched.items():
                if self._moment(name) == moment:
                    for replica in range(config.replicas):
                        outputs.add(name, index, replica, read(replica))

        with InterruptGuard() as guard:
            for index in range(self.count):
                watch(index, "start")
                if self.lockstep:
                    gather = distributed.gather if config.distributed else lambda stacked: stacked
                    Lockstep(config.replicas, gather).run(partial(micro_batch, index))
                else:
                    for replica in range(config.replicas):
                        micro_batch(index, replica)
                watch(index, "before update")
                if (index + 1) % config.accumulation == 0:
                    self._finish_iteration(runner, guard)
                watch(index, "after update")

    def _finish_iteration(self, runner: Runner, guard: InterruptGuard) -> None:
        state = self.state
        if state.buckets:
            totals, *others = state.buckets
            for buckets in others:
                for total, bucket in zip(totals, buckets, strict=True):
                    total.add_(bucket)
                    bucket.zero_()
            if self.config.distributed:
                start = time.perf_counter()
                distributed.add_up(totals)
                if state.plan and state.plan.spec.stochastic_rounding:
                    # Processes may have been seeded differently, and must still round alike.
                    distributed.broadcast([state.shared[ROUNDING_KEY]])
                self.seconds[MESSAGES] += time.perf_counter() - start
        if state.buckets or (state.plan and not isinstance(runner, Native)):
            start = time.perf_counter()
            guard.whole(runner.update)
            self.seconds[UPDATES] += time.perf_counter() - start
        if self.flusher:
            self.flusher.flush()
        if self.broadcast:
            if self.config.distributed:
                alike = [name for name in self.broadcast if name not in self.config.state_groups]
                distributed.broadcast(state.shared[STATE + name] for name in alike)
            state.spread(self.broadcast)

    def _moment(self, name: str) -> str:
        """When in a micro-batch a watched value is read."""
        kind = self.config.watch[name].kind
        if kind == "loss_scale":
            return "start"
        accumulating = self.config.accumulation > 1 and mode_of(name, self.config).kind != "final"
        return "before update" if kind == "accum" or accumulating else "after update"

    def _reader(self, watch: Watch, optimizer: dict[str, dict[str, list[str]]]) -> Callable[[int], Tensor]:
        """A function that gives the watched value on a replica."""
        (kind, weight), state = watch, self.state
        if kind == "weight" and weight in state.specs:
            return lambda replica: state.replicas[replica][STATE + weight]
        if kind == "accum" and ACCUM + weight in state.replicas[0]:
            return lambda replica: state.replicas[replica][ACCUM + weight]
        if kind == "loss_scale" and state.plan:
            return lambda replica: scaling.loss_scale(state.shared, self.step.scale_limit).float()
        if kind not in optimizer.get(weight, {}):
            raise AbeleError(f"There is no {kind} to return for {weight or 'the optimizer'!r}.")
        slots = dict(zip(state.copies(weight), optimizer[weight][kind], strict=True))

        def read(replica: int) -> Tensor:
            value = state.shared[slots[state.copy_of(weight, replica)]]
            return value.float() if kind == "step" or not weight else value

        return read

    # In blocks

    @cached_property
    def _blocks(self) -> list[_Block]:
        config, blocks = self.config, []
        for name, (slot, mode, (shape, dtype)) in self.outputs.items():
            final = mode.kind == "final"
            leading = leading_shape(mode if final else OutputMode("all"), config)
            _, row, column, *inner = torch.empty((*leading, *shape), device="meta").stride()
            rows = (self.count, *shape), (0 if final else row, *inner)
            blocks.append(_Block(name, slot, (*leading, *shape), dtype, *rows, column, mode))
        return blocks

    def _run_blocks(self, runner: Native, given: Tensors) -> Tensors:
        config, count, device = self.config, self.count, self.state.device
        results = {block.name: torch.empty(block.shape, dtype=block.dtype, device=device) for block in self._blocks}
        streams = []
        for replica in range(config.replicas):
            own = {slot: given[slot].select(1, columns[replica]) for slot, _, _, columns in self.inputs.values()}
            for name, slot, _, _, rows, strides, column, _ in self._blocks:
                own[slot] = results[name].as_strided(rows, strides, replica * column)
            own[TIMES] = self.timeline.streams[replica]
            streams.append(own)
        if self.state.buckets or self.broadcast:
            self._run_iterations(runner, streams)
        elif self.flusher:
            self._run_updates(runner, streams[0], self.flusher)
        else:
            for replica, own in enumerate(streams):
                runner.stream(replica, own, count)
        for block in self._blocks:
            if block.mode.kind in ("sum", "every"):
                results[block.name] = apply_mode(block.mode, results[block.name])
        return results if device.type == "cpu" else {name: result.cpu() for name, result in results.items()}

    def _run_updates(self, runner: Native, streams: Tensors, flusher: Flusher) -> None:
        """For one replica, whose every micro-batch is an update."""
        start = 0
        while start < self.count:
            left = flusher.updates_left()
            size = min(left, self.count - start)
            runner.stream(0, _from(start, streams), size)
            if size == left:
                flusher.flush()
            start += size

    def _run_iterations(self, runner: Native, streams: list[Tensors]) -> None:
        size = self.config.accumulation
        with InterruptGuard() as guard:
            for start in range(0, self.count, size):
                for replica, own in enumerate(streams):
                    runner.stream(replica, _from(start, own), size)
                self._finish_iteration(runner, guard)


def _from(start: int, streams: Tensors) -> Tensors:
    return {slot: rows[start:] for slot, rows in streams.items()} if start else streams
