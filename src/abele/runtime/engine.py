"""The engine under both front ends."""

import dataclasses
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from abele.backends import pages
from abele.backends.interface import Event
from abele.backends.interpreter import Interpreter
from abele.backends.interrupts import InterruptGuard
from abele.errors import AbeleError, GuardFailed, NotFinite
from abele.ir import Model, StepConfig, Tensors, TensorSpec
from abele.ir.program import Position
from abele.optim import OptimizerSpec
from abele.optim.plan import real
from abele.passes.differentiate import MicroStep, Rehearsed, Tracer
from abele.passes.lockstep import exchanges
from abele.passes.streams import MOMENTS, TIMES, watched
from abele.runtime import distributed, store
from abele.runtime.advice import suggest_a_gpu
from abele.runtime.call import Call, Deliver, Fetch, moments
from abele.runtime.compiling import Compiler
from abele.runtime.report import Report, departures
from abele.runtime.settings import Settings
from abele.runtime.state import DeviceState
from abele.runtime.variant import Compiled, Needs, Variant
from abele.torch_compat.modes import set_grad_enabled

#: Is given the error of a micro-batch that has written nothing, and its place in a call. Either raises, or has the
#: engine use another variant, and says whether that is Python for this micro-batch alone.
Detour = Callable[[Exception, Position, Call], bool]


class Engine:
    """A model compiled for one or more sets of fixed shapes, with its weights and optimizer state on the device.

    Any thread may call any method; calls take turns. One that fails leaves the weights at a whole update.
    """

    def __init__(
        self, model: Model, config: StepConfig, optimizer: OptimizerSpec | None = None, step: MicroStep | None = None
    ) -> None:
        """Trace the model, unless its `step` is given, and take its state."""
        self.place = distributed.place() if config.distributed else distributed.Instance()
        if config.distributed and self.place.size == 1:
            config = dataclasses.replace(config, distributed=False)
        self.config = config
        self._store = store.Store(config, self.place, optimizer)
        self.compiler = Compiler(self._store, Settings.of(**config.settings))
        #: A front end names here its copies of the state, and any change to the state empties it.
        self.level_copies: set[str] = set()
        #: The one that calls run, and all of them.
        self.variant = Variant(dataclasses.replace(model, state={}))
        self.variants = [self.variant]
        self.lock = threading.RLock()
        self._calls = self._dropped = 0
        self._joined = not config.distributed
        store.check(config, self.place.size, model.state)
        self._events: list[Event] | None = None
        self._times: tuple[Tensor, float, float] | None = None
        #: Whether a call has stopped in the middle of an update.
        self._midway = False
        self._rehearsed: tuple[Variant, Rehearsed] | None = None
        with self.own_tensors():
            step, first = (step, model.state) if step else self._trace(model.state, optimizer)
            self._store.start(self._take(step, first, optimizer), first, model, self.device)
            self.compiler.forget(self.variants)
        suggest_a_gpu(step.routine, config.settings.get("device"))

    @property
    def settings(self) -> Settings:
        return self.compiler.settings

    @property
    def device(self) -> torch.device:
        return self.compiler.settings.device

    @property
    def state(self) -> DeviceState:
        return self._store.state

    @property
    def optimizer(self) -> OptimizerSpec | None:
        return self._store.optimizer

    @property
    def trained(self) -> list[str]:
        """The weights that get a gradient."""
        return self._store.trained

    @property
    def written(self) -> list[str]:
        """All the state that a call can change."""
        return self._store.written

    @contextmanager
    def own_tensors(self) -> Iterator[None]:
        """Take the engine's turn, unaffected by the caller's inference mode and autocasting."""
        with self.lock, torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            for kind in {"cpu", self.device.type}:  # A trace sees the CPU, whatever the device.
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    # Tracing

    def _trace(self, state: Tensors, optimizer: OptimizerSpec | None) -> tuple[MicroStep, Tensors]:
        """The step, and the state that it turns out to have."""
        if optimizer:
            optimizer.check()
            for name, count in Counter(optimizer.weights).items():
                if name not in state or count > 1:
                    raise AbeleError(f"The optimizer must name each weight once, and only the model's: not {name!r}.")
        model = self.variant.model
        tracer = self.tracer(optimizer)
        with self.compiler.timed("tracing"):
            if model.settle:
                return model.settle(tracer, state)
            if cause := (step := tracer(state)).untraceable:
                warnings.warn(cause.warning, stacklevel=2)
            return step, state

    def tracer(self, optimizer: OptimizerSpec | None) -> Tracer:
        count, is_eager = self.config.replicas * self.place.size, self.settings.backend == "eager"
        return Tracer(self.variant.model, optimizer, self.config, count, self.device, is_eager)

    def _take(self, step: MicroStep, state: Tensors, optimizer: OptimizerSpec | None) -> Needs:
        """Give the variant its step. The result is what it needs together with the others that can share a state."""
        needs = self.variant.take(step, state)
        self._rehearsed, step.first = step.first and (self.variant, step.first), None
        if self.config.distributed and optimizer and step.guards:
            # Each process may go its own way, and all must still exchange the same sums.
            weights = frozenset(optimizer.weights)
            needs = needs._replace(trained=weights, optional=weights, written=frozenset(state.keys() - weights))
        for other in self.variants:
            if other is not self.variant and other.needs:
                joint = needs.joined(other.needs)
                needs, other.needs, other.displaced = joint or needs, joint and other.needs, not joint
        return needs

    def trace_again(self) -> None:
        """Follow a change in what the forward pass does, and keep the state that it still has."""
        with self.own_tensors():
            step, first = self._trace(self.read_state(copy=False), self.optimizer)
            if (needs := self._take(step, first, self.optimizer)) == self._store.provides:
                self.compiler.forget([self.variant])
            else:
                self._move_state(self.optimizer, needs, first)

    def _start_over(self, optimizer: OptimizerSpec | None) -> None:
        """The other variants are traced again when they are next used."""
        step, first = self._trace(self.read_state(copy=False), optimizer)
        for variant in self.variants:
            variant.needs = None
        self._move_state(optimizer, self._take(step, first, optimizer), first)

    def _move_state(self, optimizer: OptimizerSpec | None, needs: Needs, first: Tensors) -> None:
        before = self.state
        with self._changing():
            self._store.move(optimizer, needs, first, self.variant.model, self.device)
            if self._midway and optimizer:
                self.state.take_sums(before)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Around a change to the store, which may leave the compiled code behind."""
        with self.own_tensors():
            state, plan = self.state, self.state.plan
            try:
                yield
            finally:
                self.level_copies.clear()
                if self.state is not state or state.plan is not plan:
                    self.compiler.forget(self.variants)

    # Other shapes, and other ways through the forward pass

    def add(self, model: Model) -> "Engine":
        """Trace the model for other inputs, and run that from now on."""
        with self.lock:
            before, self.variant = self.variant, Variant(dataclasses.replace(model, state={}))
            self.variants.append(self.variant)
            try:
                self.trace_again()
            except BaseException:
                self.variants.pop()
                self.variant = before
                raise
            return self

    def use(self, variant: Variant) -> None:
        with self.lock:
            before, self.variant = self.variant, variant
            if variant.needs:
                return
            if variant.displaced:
                warnings.warn(
                    "The model keeps tensors of other shapes for some inputs than for others, so each change between "
                    "them compiles it again. Sort the batches by shape.",
                    stacklevel=2,
                )
            try:
                self.trace_again()
            except BaseException:
                self.variant = before
                raise

    def drop(self, variants: Collection[Variant]) -> None:
        """None of them may be the one in use."""
        self.compiler.forget(variants)
        self._dropped += sum(variant.micro_batches for variant in variants)
        self.variants = [variant for variant in self.variants if variant not in variants]

    # What the engine found

    @property
    def step(self) -> MicroStep:
        return self.variant.step

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return self.variant.model.inputs

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        variant = self.variant
        if variant.outputs is None:
            variant.outputs = variant.step.outputs | (
                watched(self.compiler.draft(variant)) if self.config.watch else {}
            )
        return variant.outputs

    @property
    def micro_batches(self) -> int:
        """How many have been asked for, on all of this process's replicas together."""
        return self._dropped + sum([variant.micro_batches for variant in self.variants])

    @property
    def traced(self) -> bool:
        return self.step.routine is not None

    # Running

    def run(self, inputs: Tensors, detour: Detour | None = None) -> Tensors:
        """Run one call. An input has the elements of [iterations, accumulation, replicas, *shape], in that order."""
        return self._call(dict(inputs), None, detour)

    def run_stepwise(self, fetch: Fetch, deliver: Deliver) -> None:
        """Run one call, fetching each input when a replica needs it and delivering each output when it is due."""
        self._call(fetch, deliver, None)

    def run_at(
        self, compiled: Compiled, run: Callable[[Iterable[int]], None], addresses: Iterable[int], times: Tensor
    ) -> bool:
        """Run the `compiled` code for a `Direct`. False, with nothing changed, if it is not what is due, or fails."""
        with self.lock:
            is_checked = self._store.optimizer and torch.is_anomaly_enabled() != self.compiler.anomalies
            if is_checked or self._events is not None or self._ready() is not compiled:
                return False
            self.level_copies.clear()
            self._times, began = None, time.perf_counter()
            try:
                run(addresses)
            except Exception:
                if compiled.executable.position is None:
                    raise
                return False
            self._times = times, began, (ended := time.perf_counter())
            compiled.seconds += ended - began
            self._calls += 1
            self.variant.micro_batches += 1
            return True

    def _call(self, inputs: Tensors | Fetch, deliver: Deliver | None, detour: Detour | None) -> Tensors:
        # Entering all the modes takes longer than a small model runs.
        if torch.is_inference_mode_enabled() or torch.is_autocast_enabled(self.device.type):
            with self.own_tensors():
                return self._plain_call(inputs, deliver, detour)
        had_grad = torch.is_grad_enabled()
        try:
            set_grad_enabled(False)
            with self.lock:
                return self._plain_call(inputs, deliver, detour)
        finally:
            set_grad_enabled(had_grad)

    def _plain_call(self, inputs: Tensors | Fetch, deliver: Deliver | None, detour: Detour | None) -> Tensors:
        compiler = self.compiler
        if not self._joined:
            self._join()
        if self._store.optimizer and torch.is_anomaly_enabled() != compiler.anomalies:
            compiler.anomalies = not compiler.anomalies
            compiler.forget(self.variants)
        compiled = self._ready()
        self.level_copies.clear()
        self._calls, self._times = self._calls + 1, None
        self.variant.micro_batches += compiler.per_call
        try:
            call = Call(self.config, compiler.settings.device, compiled.streams, self.outputs, inputs, deliver)
            if deliver:
                self.state.stepwise.fill_(True)
            if self._rehearsed:
                self._offer(self._rehearsed, call, compiled)
            self._run(call, compiled, detour)
            results = call.results()
            self._times = (call.streams[TIMES], call.began, call.ended)
            return results
        except BaseException:
            self.state.abandon_update()
            raise
        finally:
            if deliver:
                self.state.stepwise.fill_(False)

    def _offer(self, rehearsed: tuple[Variant, Rehearsed], call: Call, compiled: Compiled) -> None:
        """Checking a trace replays one micro-batch. If the call begins with that one, it need not be replayed again."""
        (variant, (reads, writes)), self._rehearsed, config = rehearsed, None, self.config
        checks = config.float_checks or self.compiler.anomalies
        is_plain = not (config.distributed or checks or self.settings.weights) and self.device.type == "cpu"
        if is_plain and variant is self.variant and isinstance(compiled.executable, Interpreter):
            now = self.state.replicas[0] | call.inputs_at(Position(0, 0))
            if all(torch.equal(real(value), real(now[slot])) for slot, value in reads.items()):
                compiled.executable.known = writes

    def _run(self, call: Call, compiled: Compiled, detour: Detour | None) -> None:
        """Where a micro-batch fails with nothing written, another program may take up the call."""
        at: Position | None = None
        while True:
            start = time.perf_counter()
            try:
                return compiled.executable.run(call.streams, call, self._events, at)
            except Exception as error:
                if (at := compiled.executable.position) is None:
                    raise
                failure = error
            finally:
                compiled.seconds += time.perf_counter() - start
            compiled = self._go_round(failure, at, call, compiled, detour)
            del failure

    def _go_round(
        self, error: Exception, at: Position, call: Call, failed: Compiled, detour: Detour | None
    ) -> Compiled:
        config, before = self.config, self.variant
        if isinstance(error, NotFinite) and failed is not before.checked:
            before.checked = before.checked or self.compiler.replayed(before, op_by_op=True)
            return before.checked
        if not detour or not (
            isinstance(error, GuardFailed) or not self.step.routine or self.step.routine.is_repeatable
        ):
            raise error
        self._midway = bool(at.batch % config.accumulation or at.replica)
        before.micro_batches -= (left := (call.count - at.batch) * config.replicas - at.replica)
        try:
            call.python_turns = 1 if detour(error, at, call) else float("inf")
        finally:
            self._midway, self._rehearsed = False, None
        compiled = self._ready()
        self.variant.micro_batches += left
        call.take_up(compiled.streams, self.outputs, at, self.traced)
        return compiled

    def moments(self) -> dict[str, list[float]]:
        """When the last call's micro-batches took and gave their tensors. Nothing, unless it ran to its end."""
        if self._times and self.device.type != "cpu":
            raise AbeleError("Micro-batches on a GPU are not timed one by one. Use abele.report(model) or a profiler.")
        return moments(*self._times, self.config.output_mode) if self._times else {moment: [] for moment in MOMENTS}

    def _join(self) -> None:
        """Before the first call, connect to the other processes and start from the first one's weights."""
        step = self.step
        if (
            self.optimizer
            or (step.routine and exchanges(step.routine))
            or (step.written and self.config.broadcast_buffers)
        ):
            distributed.join()
            with self._changing():
                self._store.follow_the_first_process()
        self._joined = True

    # Backends

    def compile(self) -> None:
        """Get ready for the next call, compiling native code now if that call would."""
        with self.own_tensors():
            if not isinstance(self.compiler.choose(self.variant).executable, Interpreter):
                self._rehearsed = None
                pages.release()

    def configure(self, settings: Settings) -> None:
        with self.own_tensors():
            before, self.compiler.settings = self.settings, settings
            if settings.device != before.device or (settings.backend == "eager") != (before.backend == "eager"):
                self._start_over(self.optimizer)
            elif settings._replace(shapes=before.shapes) != before:
                self.compiler.forget(self.variants)

    def _ready(self) -> Compiled:
        if self._store.state.memories and self.state.set_apart(self.written):
            self._refresh()
        return self.compiler.choose(self.variant)

    def _refresh(self) -> None:
        for variant in self.variants:
            for compiled in filter(None, (variant.compiled, variant.checked)):
                compiled.executable.refresh()

    @contextmanager
    def profiling(self) -> Iterator[list[Event]]:
        """Calls inside run as native code, whatever runs the others, and add their kernels to the list."""
        if reason := self.compiler.why_not_native(self.variant):
            raise AbeleError(f"There is no native code to profile, because {reason}. Use torch.profiler.")
        with self.lock:
            with self.own_tensors():
                variant, usual = self.variant, self.compiler.choose(self.variant)
                variant.compiled = compiled = self.compiler.native(variant)
                switch_at, variant.switch_at = variant.switch_at, float("inf")
            self._events = events = list[Event]()
            try:
                yield events
            finally:
                self._events = None
                if variant.compiled is compiled:
                    variant.compiled, variant.switch_at = usual, switch_at
                    self._refresh()

    @property
    def stages(self) -> dict[str, str]:
        """The program after each pass, as text."""
        with self.own_tensors():
            return self.compiler.stages(self.variant)

    def report(self) -> Report:
        with self.lock:
            variant, compiled, memory = self.variant, self.variant.compiled, self.state.memory()
            memory |= compiled.executable.memory if compiled else {}
            outside = departures(compiled.executable.departures, compiled.seconds) if compiled else []
            times = self.compiler.seconds(self.variants)
            seconds = dict(sorted(times.items(), key=lambda entry: entry[0].startswith("of which")))
            return Report(variant.backend_name, variant.reason, str(self.device), self._calls, seconds, memory, outside)

    # State

    def read_state(self, names: Iterable[str] | None = None, replica: int = 0, copy: bool = True) -> Tensors:
        """Without `copy` they may be the state's own tensors, to be read under the lock and never changed."""
        with self.own_tensors():
            names = self.state.specs if names is None else names
            return {name: self.state.read(name, replica, copy) for name in names}

    def write_state(self, values: Mapping[str, Tensor]) -> None:
        def write() -> None:
            self.level_copies.clear()
            self._rehearsed = None if values else self._rehearsed
            if self.state.write(values) or not values.keys() <= set(self.written):
                self._refresh()

        with self.own_tensors(), InterruptGuard() as guard:
            guard.whole(write)

    def read_optimizer_state(self, whole: bool = False) -> dict[str, Tensors]:
        """What the next update reads. The `whole` state also has every count of updates, and the weights that rest."""
        with self.own_tensors():
            return self._store.read_optimizer(whole)

    def write_optimizer_state(self, values: store.OptimizerState, complete: bool = False) -> None:
        """If the values are `complete`, whatever they leave out starts again as before the first update."""
        with self._changing():
            self._store.write_optimizer(values, complete)

    def set_optimizer(self, spec: OptimizerSpec) -> None:
        """New numbers take effect at once. Any other change builds the update again and keeps the state that fits."""
        spec.check()
        with self.lock:
            plan = self.state.plan
            if not plan:
                raise AbeleError("This model was compiled for inference, so it has no optimizer to change.")
            if plan.fits(spec):
                return self._store.set_hyperparameters(spec)
            with self._changing():
                if set(plan.spec.weights) == set(spec.weights) and plan.spec.auto_scale == spec.auto_scale:
                    self._store.change_optimizer(spec)
                else:
                    self._start_over(spec)

    def close(self) -> None:
        """Free the state and the compiled code now. The engine can then only report."""
        with self.own_tensors():
            self.compiler.forget(self.variants)
            self._rehearsed = None
            self._store.free()

    def seed(self, seed: int) -> None:
        with self.own_tensors():
            self.state.seed(seed)

    def read_random_state(self) -> Tensor:
        """int64, a row for each replica and one more if rounding is stochastic."""
        with self.own_tensors():
            return self.state.read_random()

    def write_random_state(self, value: Tensor) -> None:
        with self.own_tensors():
            self.state.write_random(value)
