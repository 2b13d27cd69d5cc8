"""The engine under both front ends."""

import dataclasses
import os
import threading
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.ir import Model, Routine, StepConfig, Tensors, TensorSpec
from abele.ir.step import ACCUM, GRADIENT, STATE
from abele.optim import OptimizerSpec
from abele.optim.inplace import native_saving
from abele.optim.plan import Plan
from abele.passes.collectives import check_grouping
from abele.passes.compose import chain
from abele.passes.differentiate import MicroStep, Tracer
from abele.passes.update import accumulate, reduce, update
from abele.runtime import distributed
from abele.runtime.interrupts import InterruptGuard
from abele.runtime.loop import Loop
from abele.runtime.outputs import Deliver
from abele.runtime.report import MESSAGES, UPDATES, Report, peak_bytes
from abele.runtime.runners import Native, Python, Replay, Runner
from abele.runtime.state import DeviceState
from abele.runtime.timeline import Timeline

T = TypeVar("T")


def chosen_backend() -> str:
    name = os.environ.get("ABELE_BACKEND") or "auto"
    if name not in ("auto", "native", "replay"):
        raise AbeleError(f"ABELE_BACKEND is {name!r}. Set it to auto, native or replay.")
    return name


class Engine:
    """A model compiled for fixed shapes, with its weights and optimizer state on the device.

    Any thread may call any method; calls take turns. One that fails leaves the weights at a whole update.
    """

    def __init__(
        self, model: Model, config: StepConfig, optimizer: OptimizerSpec | None = None, step: MicroStep | None = None
    ) -> None:
        """Trace the model, unless its `step` is given, and copy its state."""
        self.place = distributed.place() if config.distributed else distributed.Place()
        if config.distributed and self.place.size == 1:
            config = dataclasses.replace(config, distributed=False)
        self.config, self.inputs, self.optimizer = config, dict(model.inputs), optimizer
        self.device, self.backend = distributed.device(), chosen_backend()
        #: Rises whenever the state may have changed.
        self.version = 0
        #: How many micro-batches have been asked for, on all of this process's replicas together.
        self.micro_batches = 0
        self._model = dataclasses.replace(model, state={})
        self.lock = threading.RLock()
        self._calls, self._seconds = 0, defaultdict[str, float](float)
        self._joined = not config.distributed
        #: The optimizer state of weights that are not being trained, kept on the host for when they are again.
        self._resting: dict[str, Tensors] = {}
        self._check(model.state)
        self.timeline = Timeline(config, self.device)
        with self._own_tensors():
            self.step, first = (step, model.state) if step else self._trace(model.state, optimizer)
            self._lay_out(first, {})

    def _check(self, state: Tensors) -> None:
        config, total = self.config, self.config.replicas * self.place.size
        for what in ("iterations", "accumulation", "replicas"):
            if getattr(config, what) < 1:
                raise AbeleError(f"The number of {what} must be at least 1, and is {getattr(config, what)}.")
        for mode in (config.output_mode, *config.output_modes.values()):
            if mode.kind == "every" and not 0 < mode.period <= config.iterations * config.accumulation:
                raise AbeleError(f"An output's period must be between 1 and a call's micro-batches, not {mode.period}.")
        for name, grouping in config.input_groups.items():
            check_grouping(grouping, config.replicas, f"The input {name!r}")
        for name, grouping in config.state_groups.items():
            check_grouping(grouping, total, repr(name))
            if state[name].shape[:1] != (total // grouping.size,):
                raise AbeleError(
                    f"{name!r} needs a first dimension of {total // grouping.size}, one for each group of replicas, "
                    f"and has shape {list(state[name].shape)}."
                )

    @contextmanager
    def _own_tensors(self) -> Iterator[None]:
        """Take the engine's turn, unaffected by the caller's inference mode and autocasting."""
        with self.lock, torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    @contextmanager
    def _timed(self, what: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[what] += time.perf_counter() - start

    def _trace(self, state: Tensors, optimizer: OptimizerSpec | None) -> tuple[MicroStep, Tensors]:
        """The step, and the state that it turns out to have."""
        if optimizer:
            optimizer.check()
            for name, count in Counter(optimizer.weights).items():
                if name not in state or count > 1:
                    raise AbeleError(f"The optimizer must name each weight once, and only the model's: not {name!r}.")
        tracer = Tracer(self._model, optimizer, self.config, self.config.replicas * self.place.size, self.device)
        with self._timed("tracing"):
            step, state = self._model.settle(tracer, state) if self._model.settle else (tracer(state), state)
        if step.untraceable:
            advice = " Use torch.where or poptorch.cond to keep it compiled." * ("value" in step.untraceable)
            warnings.warn(
                f"{step.untraceable.rstrip('.')}. The forward pass cannot be compiled, so it runs as Python on every "
                f"micro-batch, which is slower.{advice}",
                stacklevel=2,
            )
        return step, state

    def _lay_out(self, first: Tensors, ages: Mapping[str, Hashable]) -> None:
        """Put the state on the device, and make all that depends on the optimizer's structure."""
        trained = {*self.step.trained, *(name for block in self.step.blocks for name in block)}
        private = [name for name in self.step.written if name not in trained]
        self.state = DeviceState(first, private, self.config, self.place, self.device)
        self._plan(ages)

    def _plan(self, ages: Mapping[str, Hashable]) -> None:
        config, step, state = self.config, self.step, self.state
        if self.optimizer:
            replicas, is_mean = config.replicas * self.place.size, config.reduction == "mean"
            batches = config.accumulation * replicas
            groups = config.state_groups if is_mean and config.mean_by_group else {}
            plan = Plan.make(
                self.optimizer,
                {name: state.held(name, replicas) for name in step.trained},
                ages if step.routine else {name: name for name in step.trained},
                batches if is_mean else 1,
                {name: config.accumulation * grouping.size for name, grouping in groups.items()},
                step.scale_limit,
                step.blocks,
            )
            watched = any(watch.kind == "accum" for watch in config.watch.values())
            state.install(plan, step.trained, batches > 1 or watched or bool(config.state_groups), apart=watched)
        self._loop = Loop(step, state, self.inputs, config, self._seconds, self.timeline)
        self._runner: Runner | None = None
        self._passes: dict[str, Routine] = {}
        self._switch_at: float | None = None
        self._reason = "nothing has run yet"

    # What the engine found

    @property
    def traced(self) -> bool:
        return self.step.routine is not None

    @property
    def trained(self) -> list[str]:
        """The weights that get a gradient."""
        return self.step.trained

    @property
    def written(self) -> list[str]:
        """The state that a call can change."""
        return list(dict.fromkeys([*self.step.trained, *self.step.written]))

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        """What one micro-batch gives. A forward pass that runs as Python has no fixed outputs."""
        return self.step.outputs | {name: TensorSpec.of(read(0)) for name, read in self._loop.watched.items()}

    # Running

    def run(self, inputs: Tensors) -> Tensors:
        """Run one call. An input has the elements of [iterations, accumulation, replicas, *shape], in that order."""
        return self._call(Loop.run, inputs)

    def run_stepwise(self, fetch: Callable[[str, int], Tensor], deliver: Deliver) -> None:
        """Run one call, fetching each input when a replica needs it and delivering each output when it is due."""
        self._call(Loop.run_stepwise, fetch, deliver)

    def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        with self.lock:
            runner = self._runner
            if isinstance(runner, Native) and self._joined and not torch.is_autocast_enabled(self.device.type):
                return self._run(runner, method, arguments)
            with self._own_tensors():
                self._join()
                return self._run(self._choose_runner(), method, arguments)

    def _run(self, runner: Runner, method: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        start = time.perf_counter()
        self.version += 1
        self._calls += 1
        self.micro_batches += self._loop.count * self.config.replicas
        try:
            return method(self._loop, runner, *arguments)
        except BaseException:
            runner.abandon()
            raise
        finally:
            self._seconds[runner.name] += time.perf_counter() - start

    def _join(self) -> None:
        """Before the first call, connect to the other processes and start from the first one's weights."""
        if not self._joined:
            if self.optimizer or self._loop.lockstep or self._loop.broadcast:
                distributed.join()
                self._follow_the_first_process()
            self._joined = True

    def _follow_the_first_process(self) -> None:
        """Equal gradients keep weights equal only from equal weights and equal optimizer state."""
        grouped = self.config.state_groups
        distributed.broadcast(self.state.shared[STATE + name] for name in self.trained if name not in grouped)
        values = {name: kinds for name, kinds in self.state.read_optimizer().items() if name not in grouped}
        distributed.broadcast(value for kinds in values.values() for value in kinds.values())
        self.write_optimizer_state(values)

    # Backends

    def compile(self) -> None:
        """Get ready for the next call, compiling native code now if that call would."""
        with self._own_tensors():
            self._choose_runner()

    def _choose_runner(self) -> Runner:
        if self._switch_at is None:
            self._switch_at, self._reason = self._when_to_go_native()
        upcoming = self._loop.count * self.config.replicas
        if not isinstance(self._runner, Native) and self.micro_batches + upcoming >= self._switch_at:
            try:
                with self._timed("compiling"):
                    self._runner = Native(self._native_routines(), self.step, self.state, self.config)
                if self.backend == "auto":
                    self._reason = "enough steps have been asked for to pay for compiling"
            except Exception as error:
                # Whatever went wrong, replay can go on, and a run that is hours old is worth more than its speed.
                if self.backend == "native":
                    raise
                self._switch_at, self._reason = float("inf"), f"compiling failed: {error}"
                warnings.warn(f"Abele cannot build native code and goes on with replay: {error}", stacklevel=2)
        if self._runner is None:
            self._runner = (Replay if self.traced else Python)(self.step, self.state)
        return self._runner

    def _when_to_go_native(self) -> tuple[float, str]:
        """After how many micro-batches, and why. It depends on the program alone, so that one seed gives one result."""
        if not self.step.routine:
            return float("inf"), f"the forward pass cannot be traced: {self.step.untraceable.rstrip('.')}"
        if self.config.float_checks:
            return float("inf"), "floating-point exceptions are on, and each operation's result is checked"
        if self.backend != "auto":
            return 0 if self.backend == "native" else float("inf"), f"ABELE_BACKEND is {self.backend}"
        from abele.backends.native import estimate

        cost, saving = estimate(self.step.routine)
        if self.state.plan:
            saving += native_saving(self.state.plan, self.state.shared) / (
                self.config.accumulation * self.config.replicas
            )
        if saving <= 0:
            return float("inf"), "native code would be no faster"
        return cost / saving, f"compiling pays only after {cost / saving:.0f} micro-batches"

    def _later_passes(self) -> dict[str, Routine]:
        """The routines that follow the micro-batch's. Replay does without them, so they are traced on demand."""
        routine, state = self.step.routine, self.state
        if routine and state.plan and not self._passes:
            specs = routine.specs
            gradients = {slot.removeprefix(GRADIENT): specs[slot] for slot in specs if slot.startswith(GRADIENT)}
            passes = {}
            if state.buckets:
                passes["accumulate"] = accumulate(gradients, self.device)
                gradients = {name: TensorSpec.of(total) for name, total in state.accumulators.items()}
                passes["reduce"] = reduce(gradients, self.device)
            slots = {slot: TensorSpec.of(t) for slot, t in state.shared.items() if not slot.startswith(ACCUM)}
            self._passes = passes | {"update": update(state.plan, slots, gradients, self.device)}
        return self._passes

    def _native_routines(self) -> list[Routine]:
        assert self.step.routine
        passes = self._later_passes()
        if "accumulate" not in passes:
            return [chain("step", self.step.routine, *passes.values())]
        micro = chain("micro_batch", self.step.routine, passes["accumulate"])
        return [micro, chain("update", passes["reduce"], passes["update"])]

    @property
    def stages(self) -> dict[str, str]:
        """The program after each pass, as text."""
        with self._own_tensors():
            if not self.step.routine:
                return {}
            routines = self.step.stages | {"recompute": self.step.routine} | self._later_passes()
            stages = {name: str(routine) for name, routine in routines.items()}
            if isinstance(self._runner, Native):
                for routine, executable in zip(self._native_routines(), self._runner.executables, strict=True):
                    stages[f"{routine.name}: merge"] = str(routine)
                    stages |= {f"{routine.name}: {name}": text for name, text in executable.stages.items()}
            return stages

    def report(self) -> Report:
        with self.lock:
            state, runner = self.state, self._runner
            held = {id(t): (slot, t) for slots in (*state.replicas, state.shared) for slot, t in slots.items()}
            families = {"weights and buffers": STATE, "optimizer state": "optimizer/", "accumulators": ACCUM}
            memory = {
                what: sum(tensor.nbytes for slot, tensor in held.values() if slot.startswith(family))
                for what, family in families.items()
            }
            if isinstance(runner, Native):
                micro, *rest = (executable.memory for executable in runner.executables)
                memory["native scratch"] = micro * self.config.replicas + sum(rest)
            elif self.step.routine:
                memory["intermediates"] = peak_bytes(self.step.routine)
            name = runner.name if runner else "replay" if self.traced else "python"
            seconds = dict(sorted(self._seconds.items(), key=lambda entry: entry[0] in (UPDATES, MESSAGES)))
            return Report(name, self._reason, str(self.device), self._calls, seconds, memory)

    # State

    def read_state(self, names: Iterable[str] | None = None, replica: int = 0) -> Tensors:
        with self._own_tensors():
            return {name: self.state.read(name, replica) for name in (self.state.specs if names is None else names)}

    def write_state(self, values: Mapping[str, Tensor]) -> None:
        def write() -> None:
            self.version += 1
            self.state.write(values)
            if self._runner and not values.keys() <= set(self.written):
                self._runner.refresh()

        with self._own_tensors(), InterruptGuard() as guard:
            guard.whole(write)

    def read_optimizer_state(self, whole: bool = False) -> dict[str, Tensors]:
        """What the next update reads. The `whole` state also has every count of updates, and the weights that rest."""
        with self._own_tensors():
            resting = self._resting if whole else {}
            copies = {name: {kind: t.clone() for kind, t in kinds.items()} for name, kinds in resting.items()}
            return self.state.read_optimizer(all_steps=whole) | copies

    def write_optimizer_state(self, values: Mapping[str, Mapping[str, Tensor]], complete: bool = False) -> None:
        """If the values are `complete`, whatever they leave out starts again as before the first update."""
        with self._own_tensors():
            untrained = self.state.specs.keys() - set(self.trained)
            resting = {name: kinds for name, kinds in values.items() if name in untrained}
            values = {name: kinds for name, kinds in values.items() if name not in untrained}
            for name, kinds in resting.items():
                self.state.check_resting(name, kinds)
            self.state.optimizer_writes(values)
            self.version += 1
            if complete:
                self.state.restart_optimizer()
                self._resting = {}
            for name, kinds in resting.items():
                self._resting[name] = {kind: t.detach().to("cpu", copy=True) for kind, t in kinds.items()}
            steps = {name: float(kinds["step"].max()) for name, kinds in values.items() if "step" in kinds}
            if steps and self._splits_a_cohort(steps):
                old = self.state.read_optimizer(all_steps=True)
                self._plan(_steps(old) | steps)
                self._put_optimizer_state(old)
            self._put_optimizer_state(values)

    def _splits_a_cohort(self, steps: dict[str, float]) -> bool:
        """Whether weights that share a step count are being given different ones."""
        counts: dict[str, set[float]] = {}
        for name, kinds in self.state.optimizer_slots(all_steps=True).items():
            if "step" in kinds:
                slot = kinds["step"][0]
                counts.setdefault(slot, set()).add(steps.get(name, float(self.state.shared[slot])))
        return any(len(distinct) > 1 for distinct in counts.values())

    def _put_optimizer_state(self, values: Mapping[str, Mapping[str, Tensor]]) -> None:
        for slot, value in self.state.optimizer_writes(values).items():
            self.state.shared[slot].copy_(value)

    def set_optimizer(self, spec: OptimizerSpec) -> None:
        """New numbers take effect at once. Any other change builds the update again and keeps the state that fits."""
        spec.check()
        with self.lock:
            plan = self.state.plan
            if not plan:
                raise AbeleError("This model was compiled for inference, so it has no optimizer to change.")
            if not plan.fits(spec):
                self._rebuild(
                    spec, set(plan.spec.weights) != set(spec.weights) or plan.spec.auto_scale != spec.auto_scale
                )
                return
            old = plan.values()
            self.optimizer = plan.spec = spec
            for slot, value in plan.values().items():
                if value != old[slot]:
                    self.state.shared[slot].fill_(value)

    def trace_again(self) -> None:
        """Follow a change in what the forward pass does, and keep the state that it still has."""
        self._rebuild(self.optimizer, True)

    def _rebuild(self, new: OptimizerSpec | None, trace: bool) -> None:
        with self._own_tensors():
            old = self.optimizer
            same_formula = old and new and (old.rule, old.scaled_state) == (new.rule, new.scaled_state)
            kept = self.read_optimizer_state(whole=True) if same_formula else {}
            if trace:
                self.step, first = self._trace(self.read_state(), new)
                before, self.optimizer = self.state, new
                self._lay_out(first, _steps(kept))
                self.state.take_replicas(before)
            else:
                self.optimizer = new
                self._plan(_steps(kept))
            slots = self.state.optimizer_slots(all_steps=True)
            self._put_optimizer_state(
                {name: {k: v for k, v in kinds.items() if k in slots.get(name, {})} for name, kinds in kept.items()}
            )
            self._resting = {name: kinds for name, kinds in kept.items() if name and name not in slots}
            self.version += 1

    def seed(self, seed: int) -> None:
        with self._own_tensors():
            self.state.seed(seed)

    def read_random_state(self) -> Tensor:
        """int64, a row for each replica and one more if rounding is stochastic."""
        with self._own_tensors():
            return self.state.read_random()

    def write_random_state(self, value: Tensor) -> None:
        with self._own_tensors():
            self.state.write_random(value)


def _steps(optimizer_state: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Hashable]:
    return {name: float(kinds["step"].max()) for name, kinds in optimizer_state.items() if "step" in kinds}
