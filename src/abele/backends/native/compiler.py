"""Takes each routine of a program through every stage, from ATen to a loaded library."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from abele.backends.interface import Options, Unbound
from abele.backends.native import cache, packed, plans, target, toolchain
from abele.backends.native.assembler import Planned
from abele.backends.native.emit import Source
from abele.backends.native.estimate import estimate
from abele.backends.native.executable import Code, Executable
from abele.backends.native.units import Unit
from abele.collector import collector_paused
from abele.ir import Routine
from abele.ir.program import Program, Run, statements

_LONG_SECONDS = 2
#: The function of `driver.cpp`, by the folder of the cache.
_DRIVERS: dict[Path | None, Callable[[int], None]] = {}


class _Settings(NamedTuple):
    """All that the stages are given beside the routine."""

    streamed: list[str]
    frozen: list[str]
    machine: target.Target
    fuses: bool


@collector_paused()
def compile_for_cpu(program: Program, options: Options) -> Unbound:
    routines = program.routines
    # Tqdm shows the bar only on a terminal.
    shown = options.progress and sum(estimate(routine)[0] for routine in routines) > _LONG_SECONDS
    style = {"leave": False, "mininterval": 0, "bar_format": "{l_bar}{bar}| {elapsed}"}
    toolchain.flags()  # Without a compiler, this fails before any work is done.
    with contextlib.ExitStack() as stack:
        driver = _start_driver(stack, options.cache_dir)
        bar = stack.enter_context(
            tqdm(desc="Graph compilation", total=3 * len(routines), disable=None if shown else True, **style)
        )
        started, code = {}, {}
        for routine in routines:
            build = stack.enter_context(toolchain.Build())
            started[routine] = _start(routine, _settings(program, routine, options.fuse), build, options)
            bar.update(2)
        for routine, finish in started.items():
            code[routine] = finish()
            bar.update(1)
        return Unbound(program, functools.partial(Executable, program, code, options, driver()))


def _start_driver(stack: contextlib.ExitStack, folder: Path | None) -> Callable[[], Callable[[int], None]]:
    source = resources.files(__package__).joinpath("driver.cpp").read_text("utf-8")
    build = stack.enter_context(toolchain.Build(flags := [toolchain.openmp()]))
    if folder not in _DRIVERS and not cache.has_library(source, folder, flags):
        build.add(source)

    def finish() -> Callable[[int], None]:
        if folder not in _DRIVERS:
            function = cache.library(source, folder, flags, functools.partial(build.finish, source, "")).drive
            function.argtypes, function.restype = [ctypes.c_void_p], None
            _DRIVERS[folder] = function
        return _DRIVERS[folder]

    return finish


def _settings(program: Program, routine: Routine, fuses: bool) -> _Settings:
    runs = [run for run in statements(program.body) if isinstance(run, Run) and run.routine is routine]
    refs = {slot: {run.ref(slot) for run in runs} for slot in routine.specs}
    both = set(routine.reads).intersection(routine.writes)
    streamed = [slot for slot, own in refs.items() if slot not in both and program.state.keys().isdisjoint(own)]
    frozen = [slot for slot, own in refs.items() if len(own) == 1 and own <= program.frozen]
    return _Settings(streamed, frozen, target.host(), fuses)


@collector_paused()
def _written(
    routine: Routine, settings: _Settings, take: Callable[[str], None] | None = None, linkage: str = "C"
) -> tuple[Unit, Source]:
    unit = Unit(routine, set(settings.streamed), set(settings.frozen), settings.machine, settings.fuses)
    runs = dict(unit.kernels())
    return unit, Source(settings.machine, list(runs), runs, take, linkage)


def sources(program: Program, routine: Routine, machine: target.Target, fuses: bool) -> tuple[Planned, list[str]]:
    """A routine's plan for any processor, and the pieces of its source, which may be put in a namespace."""
    pieces: list[str] = []
    with target.assuming(machine):
        unit, source = _written(routine, _settings(program, routine, fuses), pieces.append, "C++")
    return Planned(unit, source.emitted, packed.recipes(unit, source)), [*pieces, source.rest()]


def _start(routine: Routine, settings: _Settings, build: toolchain.Build, options: Options) -> Callable[[], Code]:
    """Runs the stages in Python, while the compiler works on what they have written. The result waits for it."""
    folder, key = options.cache_dir, plans.key(routine, settings)

    def kept(data: bytes, library: ctypes.CDLL) -> Code:
        return Code(
            plans.loads(data, routine), library, functools.cache(functools.partial(_written, routine, settings))
        )

    if key and (found := cache.find_plan(key, folder)):
        return functools.partial(kept, *found)
    unit, source = _written(routine, settings, build.add)
    plan = Planned(unit, source.emitted, packed.recipes(unit, source))
    text, stored = source.prelude() + source.functions(), key and plans.dumps(plan, routine)

    def finish() -> Code:
        library = cache.library(text, folder, build=lambda path: build.finish(text, source.rest(), path))
        if not key or not stored:
            return Code(plan, library, lambda: (unit, source))
        cache.keep_plan(key, stored, text, folder)
        return kept(stored, library)  # This holds far less memory than its kernels.

    return finish
