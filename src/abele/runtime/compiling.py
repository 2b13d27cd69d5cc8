"""Makes code for an engine's variants, and chooses the backend that runs each."""

import math
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from abele import backends
from abele.backends import pages
from abele.backends.interface import Backend, Options
from abele.passes import pipeline
from abele.passes.draft import Draft
from abele.runtime import distributed
from abele.runtime.settings import Settings
from abele.runtime.store import Store
from abele.runtime.variant import Compiled, Variant

#: In seconds. A short wait is soon forgotten, and the cache spares it from the second run on, so it hardly counts.
_UNCOUNTED, _LEAST_COST = 1.25, 0.02
#: Native code would have saved so many times its cost by then, so a run that ends just afterwards loses little.
_MARGIN = 2


class Compiler:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.store, self.config, self.settings = store, store.config, settings
        #: Whether a NaN in a gradient is an error.
        self.anomalies = False
        self.per_call = self.config.iterations * self.config.accumulation * self.config.replicas
        self._seconds = defaultdict[str, float](float)

    def draft(self, variant: Variant, op_by_op: bool = False) -> Draft:
        step, store, inputs = variant.step, self.store, variant.model.inputs
        draft = Draft(step, store.state, inputs, distributed, store.written, weights=self.settings.weights)
        draft.anomalies, draft.op_by_op = self.anomalies, op_by_op
        return draft

    def _compile(self, variant: Variant, backend: Backend, op_by_op: bool = False) -> Compiled:
        settings, config = self.settings, self.config
        draft = self.draft(variant, op_by_op)
        program = pipeline.build(draft, {*settings.passes_off, *backend.skips}, settings.check)
        options = Options(
            settings.device,
            settings.threads,
            config.cache_dir,
            config.progress_bar,
            settings.backend != "auto",
            settings.fuses,
        )
        return Compiled(backend, backend.compile(program, options).bind(draft.slots, draft.host), program.streams)

    def replayed(self, variant: Variant, op_by_op: bool) -> Compiled:
        return self._compile(variant, backends.replaying(self.settings.device), op_by_op)

    def native(self, variant: Variant) -> Compiled:
        backend, now = backends.compiling(self.settings.device), variant.compiled
        return now if now and now.backend is backend else self._compile(variant, backend)

    def choose(self, variant: Variant) -> Compiled:
        """What the variant's next call runs."""
        if variant.switch_at is None:
            variant.switch_at, variant.reason = self._when_to_go_native(variant)
        if variant.micro_batches + self.per_call >= variant.switch_at:
            self._go_native(variant)
        variant.compiled = variant.compiled or self.replayed(variant, self.config.float_checks)
        return variant.compiled

    def _go_native(self, variant: Variant) -> None:
        pages.release()
        try:
            with self.timed("compiling"):
                compiled = self.native(variant)
            self._seconds, variant.compiled = self.seconds([variant]), compiled
            if self.settings.backend == "auto" and variant.switch_at:
                variant.reason = "enough steps have been asked for to pay for compiling"
        except Exception as error:
            # Whatever went wrong, replay can go on, and a run that is hours old is worth more than its speed.
            if self.settings.backend == "native":
                raise
            # A mistake that replay cannot get past either is raised with no warning.
            variant.compiled = variant.compiled or self.replayed(variant, self.config.float_checks)
            variant.reason = f"compiling failed: {error}"
            warnings.warn(f"Abele cannot build native code and goes on with replay: {error}", stacklevel=2)
        variant.switch_at = math.inf

    def why_not_native(self, variant: Variant) -> str:
        if cause := variant.step.untraceable:
            return f"the forward pass cannot be traced: {str(cause).rstrip('.')}"
        if not variant.step.routine:
            return f"{self.settings.source} is eager"
        is_checked = self.config.float_checks and not variant.step.routine.is_repeatable
        return "floating-point exceptions are on, and the step acts on the host" * is_checked

    def _when_to_go_native(self, variant: Variant) -> tuple[float, str]:
        """After how many micro-batches, and why. It depends on the program alone, so that one seed gives one result."""
        backend, config, state = self.settings.backend, self.config, self.store.state
        if (reason := self.why_not_native(variant)) or not variant.step.routine:
            return math.inf, reason
        if backend != "auto":
            return 0 if backend == "native" else math.inf, f"{self.settings.source} is {backend}"
        if self.settings.weights:
            return 0, "only native code keeps weights narrow"
        if self.settings.at_once and self.settings.device.type == "cpu":
            return 0, "the steps of a large model's generate are compiled at once"
        compiler = backends.compiling(self.settings.device)
        cost, saving = compiler.estimate(variant.step.routine)
        if state.plan:
            saving += compiler.update_saving(state.plan, state.shared) / (config.accumulation * config.replicas)
        if saving <= 0:
            return math.inf, "native code would be no faster"
        count = _MARGIN * max(cost - _UNCOUNTED, _LEAST_COST) / saving
        return count, f"compiling pays only after {count:.0f} micro-batches"

    def stages(self, variant: Variant) -> dict[str, str]:
        if not variant.step.routine:
            return {}
        stages, compiled = {"differentiate": str(variant.step.routine)}, variant.compiled
        skips = (compiled.backend if compiled else backends.replaying(self.settings.device)).skips
        pipeline.build(self.draft(variant), {*self.settings.passes_off, *skips}, False, stages)
        return stages | dict(compiled.executable.stages if compiled else {})

    def forget(self, variants: Iterable[Variant]) -> None:
        """Drop their compiled code."""
        for variant in variants:
            self._seconds = self.seconds([variant])
            variant.forget()

    @contextmanager
    def timed(self, what: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[what] += time.perf_counter() - start

    def seconds(self, variants: Iterable[Variant]) -> defaultdict[str, float]:
        """All that has been timed, with the time that these variants' code has run."""
        seconds = self._seconds.copy()
        for variant in variants:
            if (compiled := variant.compiled) and compiled.seconds:
                for what, taken in {variant.backend_name: compiled.seconds, **compiled.executable.seconds}.items():
                    seconds[what] += taken
        return seconds
