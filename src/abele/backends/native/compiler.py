"""Takes each routine of a program through every stage, from ATen to a loaded library."""

from tqdm import tqdm

from abele.backends.interface import Options
from abele.backends.native import cache, target
from abele.backends.native.assembler import Code
from abele.backends.native.emit import Source
from abele.backends.native.estimate import estimate
from abele.backends.native.executable import Executable, driver
from abele.backends.native.listing import listing
from abele.backends.native.units import Unit
from abele.collector import collector_paused
from abele.ir import Routine
from abele.ir.program import Program, Run, statements

_LONG_SECONDS = 2


@collector_paused()
def compile_for_cpu(program: Program, options: Options) -> Executable:
    driver(options.cache_dir)
    routines, machine = program.routines, target.host()
    # Tqdm shows the bar only on a terminal.
    shown = options.progress and sum(estimate(routine)[0] for routine in routines) > _LONG_SECONDS
    style = {"leave": False, "mininterval": 0, "bar_format": "{l_bar}{bar}| {elapsed}"}
    code, stages = {}, dict[str, str]()
    with tqdm(desc="Graph compilation", total=10 * len(routines), disable=None if shown else True, **style) as bar:
        for routine in routines:
            unit = _unit(program, routine, machine)
            bar.update(2)
            runs = dict(unit.kernels())
            source = Source(machine, list(runs), runs)
            bar.update(1)
            library = cache.library(source.prelude() + source.functions(), options.cache_dir)
            bar.update(7)
            code[routine] = Code(unit, source.emitted, library)
            texts = {"merge": str(routine), "schedule": listing(unit.steps), "C++": source.functions()}
            for name, text in texts.items():
                key = f"{routine.name}: {name}"
                stages[key] = f"{stages[key]}\n\n{text}" if key in stages else text
    return Executable(program, code, options, stages)


def _unit(program: Program, routine: Routine, machine: target.Target) -> Unit:
    runs = [run for run in statements(program.body) if isinstance(run, Run) and run.routine is routine]
    refs = {slot: {run.ref(slot) for run in runs} for slot in routine.specs}
    both = set(routine.reads).intersection(routine.writes)
    streamed = {slot for slot, own in refs.items() if slot not in both and program.state.keys().isdisjoint(own)}
    frozen = {slot for slot, own in refs.items() if len(own) == 1 and own <= program.frozen}
    return Unit(routine, streamed, frozen, machine, program.fuse)
