"""Takes a routine through every stage, from ATen to a loaded library."""

from collections.abc import Collection
from pathlib import Path

from tqdm import tqdm

from abele.backends.native import cache, target
from abele.backends.native.emit import Source
from abele.backends.native.estimate import estimate
from abele.backends.native.executable import Executable, driver
from abele.backends.native.fuse import fuse
from abele.backends.native.kernel import Kernel
from abele.backends.native.listing import listing
from abele.backends.native.lowering import lower
from abele.backends.native.schedule import schedule
from abele.backends.native.tiling import tile_products
from abele.collector import collector_paused
from abele.ir import Routine

_LONG_SECONDS = 2


@collector_paused()
def compile_for_cpu(
    routine: Routine, streamed: Collection[str], frozen: Collection[str], cache_dir: Path | None, progress: bool
) -> Executable:
    run_steps, machine = driver(cache_dir), target.host()
    # Tqdm shows the bar only on a terminal.
    progress = progress and estimate(routine)[0] > _LONG_SECONDS
    options = {"leave": False, "mininterval": 0, "bar_format": "{l_bar}{bar}| {elapsed}"}
    with tqdm(desc="Graph compilation", total=100, disable=None if progress else True, **options) as bar:
        steps = schedule(lower(routine, streamed, frozen), machine)
        bar.update(10)
        # Fusing again folds the copies that tiling adds into the kernels that make their sources.
        steps = fuse(tile_products(fuse(steps, machine), machine), machine)
        bar.update(10)
        source = Source(machine, [step for step in steps if isinstance(step, Kernel)])
        bar.update(10)
        library = cache.library(source.prelude() + source.functions(), cache_dir)
    stages = {"schedule": listing(steps), "C++": source.functions()}
    return Executable(steps, source.emitted, library, run_steps, routine.specs, stages)
