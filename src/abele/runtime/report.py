"""What a compiled model tells its user about itself, and how the user sets it up."""

import dataclasses
import functools
import inspect
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from abele.backends.interface import Event, Part
from abele.errors import AbeleError
from abele.runtime.settings import Settings

_Model = TypeVar("_Model")


@dataclass(frozen=True)
class Departure:
    """Something that native code comes back to Python for."""

    name: str
    reason: str
    line: str
    #: Of the time that native code has run, from 0 to 1.
    share: float


@dataclass(frozen=True)
class Report:
    """Which backend runs a model and why, and where its time and memory go."""

    #: "native", "replay" or "eager", or "python" for a forward pass that cannot be compiled.
    backend: str
    reason: str
    device: str
    calls: int
    #: Seconds spent so far in tracing, compiling and running on each backend.
    seconds: dict[str, float]
    #: Bytes by purpose. "intermediates" is an estimate of the most that one micro-batch holds at once.
    memory: dict[str, int]
    #: The slowest comes first.
    outside_native: list[Departure] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"Backend: {self.backend} on {self.device}, because {self.reason}.", f"Calls: {self.calls}", "Time:"]
        lines += [f"  {what:<22}{seconds:>10.3f} s" for what, seconds in self.seconds.items()]
        lines += ["Memory:", *(f"  {what:<22}{size / 2**20:>10.3f} MiB" for what, size in self.memory.items())]
        lines += ["Outside native code:"] * bool(self.outside_native)
        lines += [
            f"  {d.share:>6.1%}  {d.name}{f' at {d.line}' * bool(d.line)}: {d.reason}" for d in self.outside_native
        ]
        return "\n".join(lines)


def departures(parts: Iterable[Part], seconds: float) -> list[Departure]:
    """One for each op and line."""
    totals: dict[tuple[str, str, str], float] = {}
    for part in parts:
        totals[part.name, part.reason, part.line] = totals.get((part.name, part.reason, part.line), 0) + part.seconds
    found = [Departure(*key, total / seconds if seconds else 0.0) for key, total in totals.items()]
    return sorted(found, key=lambda departure: -departure.share)


class Profile:
    """Where the time of one call went. Printing it gives a table."""

    def __init__(self, events: list[Event], result: object) -> None:
        self.events, self.result = events, result
        parts = {id(event.part): dataclasses.replace(event.part, runs=0, seconds=0.0) for event in events}
        for part, start, end in events:
            parts[id(part)].runs += 1
            parts[id(part)].seconds += end - start
        #: The slowest comes first.
        self.kernels = sorted(parts.values(), key=lambda part: -part.seconds)
        self.seconds = sum(part.seconds for part in self.kernels)

    def table(self, rows: int | None = None) -> str:
        lines = [f"{'share':>6} {'ms':>9} {'runs':>7} {'rate':>15}  kernel and line"]
        for part in self.kernels[:rows]:
            figures = f"{part.seconds / self.seconds:>6.1%} {part.seconds * 1e3:>9.3f} {part.runs:>7}"
            lines.append(f"{figures} {_rate(part, part.seconds / part.runs):>15}  {part.name}  {part.line}".rstrip())
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file for Perfetto or chrome://tracing."""
        first = min((event.start for event in self.events), default=0.0)
        events = [
            {"name": part.name, "cat": "python" if part.reason else "native", "ph": "X", "pid": 0, "tid": 0}
            | {"ts": (start - first) * 1e6, "dur": (end - start) * 1e6}
            | {"args": {"line": part.line, "rate": _rate(part, end - start)}}
            for part, start, end in self.events
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), "utf-8")


def _rate(part: Part, seconds: float) -> str:
    amount, unit = (part.flops, "GFLOP/s") if part.flops else (part.bytes, "GB/s")
    return f"{amount / seconds / 1e9:.1f} {unit}" if amount and seconds else ""


def _runner(model: object) -> Any:
    """What `abele.compile` has made of a module or a method holds the compiled function."""
    runner = getattr(type(model), "_abele_compiled", None) or (model.__func__ if inspect.ismethod(model) else model)
    if not hasattr(type(runner), "_abele_engine"):
        raise AbeleError(f"Expected what abele.compile gives, a poptorch model or a popart session, not {type(model)}.")
    return runner


def _engine_of(model: object, compiled: bool = True) -> Any:
    engine = _runner(model)._abele_engine()
    if engine is None and compiled:
        raise AbeleError("The model has not been compiled yet. Call it once, or call compile() or prepareDevice().")
    return engine


def report(model: object) -> Report:
    """Describe a compiled function, module, `poptorch` model or `popart` session."""
    return _engine_of(model).report()


def stages(model: object) -> dict[str, str]:
    """The program of a compiled function, model or session after each pass, as text."""
    return _engine_of(model).stages


def profile(model: Any, *inputs: Any, **named: Any) -> Profile:
    """Make one call in native code, and time each kernel. A training model trains. A session takes its `stepio`."""
    if hasattr(engine := _engine_of(model, compiled=False), "warm_up"):
        engine.warm_up(functools.partial(model, *inputs, **named))
    elif engine is None:
        model.compile(*inputs, **named)
    with _engine_of(model).profiling() as events:
        return Profile(events, (model if callable(model) else model.run)(*inputs, **named))


def configure(
    model: _Model,
    *,
    backend: str | None = None,
    device: str | torch.device | None = None,
    threads: int | None = None,
    passes_off: Iterable[str] | None = None,
    shapes: int | None = None,
    weights: str | None = None,
) -> _Model:
    """Set how one compiled function, model or session runs, whatever the environment says, and return it."""
    engine = _engine_of(model, compiled=False)
    off = passes_off if passes_off is None or isinstance(passes_off, str) else tuple(passes_off)
    given = {"backend": backend, "device": device, "threads": threads, "passes_off": off, "shapes": shapes}
    given["weights"] = weights
    chosen = _runner(model)._abele_settings | {name: value for name, value in given.items() if value is not None}
    settings = Settings.of(**chosen)
    if engine:
        engine.configure(settings)
    _runner(model)._abele_settings = chosen
    return model
