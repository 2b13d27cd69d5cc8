"""What `configure`, `report`, `profile` and `stages` see of a compiled function: the program of its last call."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from abele.api.program import BoundPlan
from abele.backends.interface import Event
from abele.errors import AbeleError
from abele.runtime.report import Report
from abele.runtime.settings import Settings
from abele.runtime.single import SingleEngine

if TYPE_CHECKING:
    from abele.api.compiled import Compiled


class Described:
    def __init__(self, compiled: "Compiled") -> None:
        self._compiled = compiled

    def program(self) -> BoundPlan | None:
        compiled = self._compiled
        if compiled.last is None:
            raise AbeleError("The function has not been compiled yet. Call it once.")
        if compiled.first_run:
            (args, kwargs), compiled.first_run = compiled.first_run, None
            with contextlib.suppress(Exception):
                compiled.last = compiled.make(args, kwargs)
        return compiled.last if isinstance(compiled.last, BoundPlan) else None

    def _engine(self) -> SingleEngine | None:
        program = self.program()
        if program:
            program.prepare().compile()
        return program.engine if program else None

    def configure(self, settings: Settings) -> None:
        if settings.device.type != "cpu":
            raise AbeleError(f"abele.compile runs on the CPU, and the device is {settings.device}. Set device='cpu'.")
        self._compiled.forget()

    def report(self) -> Report:
        compiled = self._compiled
        if engine := self._engine():
            return dataclasses.replace(engine.report(), calls=compiled.calls)
        is_asked = Settings.of(**compiled._abele_settings).backend == "eager"
        return Report("eager" if is_asked else "python", str(compiled.last), "cpu", compiled.calls, {}, {})

    @property
    def stages(self) -> dict[str, str]:
        return engine.stages if (engine := self._engine()) else {}

    def warm_up(self, call: Callable[[], object]) -> None:
        """A program runs only once a call in eager PyTorch has borne it out."""
        compiled = self._compiled
        while compiled.last is None or compiled.first_run or not getattr(compiled.last, "is_checked", True):
            call()

    @contextlib.contextmanager
    def profiling(self) -> Iterator[list[Event]]:
        if not (engine := self._engine()):
            raise AbeleError(f"There is no native code to profile, because {self._compiled.last}. Use torch.profiler.")
        with engine.profiling() as events:
            yield events
