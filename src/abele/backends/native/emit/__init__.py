"""Turns kernels into C++. Only numbers reach the source: none of the user's names or text does."""

from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import NamedTuple

from abele.backends.native import costs
from abele.backends.native.emit.function import Function
from abele.backends.native.emit.loops import write_loops
from abele.backends.native.emit.narrow import write_narrow_product
from abele.backends.native.emit.products import ProductWriter
from abele.backends.native.emit.scatters import write_scatter
from abele.backends.native.emit.templates import write_template
from abele.backends.native.kernel import Contraction, Kernel, Template, join_loops, split_loops
from abele.backends.native.scalar import Buffer
from abele.backends.native.target import Target

#: Below this many cycles, sharing a kernel among threads costs more than it saves.
_WORTH_SHARING = 12_000
#: A program shorter than this stays on one core, with its data in that core's cache.
_WORTH_THREADS = 150_000
#: Threads balance their work in parts of about this many cycles, and at most this many parts each.
_PART, _MOST_PARTS = 60_000, 16
#: The source goes to the compiler in pieces of about this many characters, so that several processes can work on it.
_PIECE = 40_000


class Emitted(NamedTuple):
    symbol: str
    buffers: list[Buffer]
    tasks: int
    #: Into how many parts each thread cuts its share of the tasks, or 0 if one thread does them all.
    parts: int
    cycles: float


class Source:
    """The functions of one program. Equal kernels share one."""

    def __init__(
        self,
        target: Target,
        kernels: Sequence[Kernel],
        runs: Mapping[Kernel, float],
        take: Callable[[str], None] | None = None,
        linkage: str = "C",
    ) -> None:
        """`runs` has about how often each kernel runs. `take` is given each piece but the last, once it is written."""
        self._target, self.width, self._linkage = target, target.width, linkage
        #: How many of the tiles and of the kernels have been taken.
        self._taken = 0, 0
        self._kernels: dict[str, str] = {}
        self._tiles: dict[str, str] = {}
        self._headers = dict.fromkeys(("vectors.h", "arithmetic.h"))
        joined = {k: k if isinstance(k.core, Contraction | Template) else join_loops(split_loops(k)) for k in kernels}
        cycles = {kernel: costs.cycles(loops, target) for kernel, loops in joined.items()}
        threads = sum(cycles[kernel] * runs[kernel] for kernel in kernels if not kernel.frozen) > _WORTH_THREADS
        self.emitted: dict[Kernel, Emitted] = {}
        for kernel in kernels:
            self.emitted[kernel] = self._add(joined[kernel], cycles[kernel], threads)
            waiting = [*list(self._tiles)[self._taken[0] :], *list(self._kernels)[self._taken[1] :]]
            if take and sum(map(len, waiting)) > _PIECE:
                take(self.rest())
                self._taken = len(self._tiles), len(self._kernels)

    def _add(self, kernel: Kernel, cycles: float, threads: bool) -> Emitted:
        function = Function(self._target.width)
        parallel, most_parts = threads and cycles > _WORTH_SHARING, _MOST_PARTS
        if isinstance(kernel.core, Template):
            self._headers |= dict.fromkeys(kernel.core.header.split())
            tasks = write_template(function, kernel)
        elif kernel.ordered:
            tasks, most_parts = write_scatter(function, kernel, parallel), 1
        elif isinstance(kernel.core, Contraction) and kernel.core.packing:
            self._headers["narrow.h"] = None
            tasks = write_narrow_product(function, kernel, self._target)
        elif isinstance(kernel.core, Contraction):
            self._headers |= dict.fromkeys(["panels.h"] * any(kernel.core.copied))
            writer = ProductWriter(function, kernel, parallel, self._target, self._declare)
            writer.write()
            tasks, most_parts = writer.tasks, min(most_parts, writer.most_parts)
        else:
            tasks = write_loops(function, kernel, parallel)
        symbol = self._kernels.setdefault(function.body(), f"kernel{len(self._kernels)}")
        parts = int(min(cycles / _PART + 1, most_parts)) if parallel and tasks > 1 else 0
        return Emitted(symbol, list(function.buffers), tasks, parts, cycles)

    def _declare(self, definition: str) -> str:
        return self._tiles.setdefault(definition, f"sum_tile{len(self._tiles)}")

    def prelude(self) -> str:
        headers = [resources.files(__name__).joinpath(name).read_text("utf-8") for name in self._headers]
        return "\n".join([f"#define W {self._target.width}", *headers])

    def body(self, kernel: Kernel) -> str:
        return next(body for body, name in self._kernels.items() if name == self.emitted[kernel].symbol)

    def rest(self) -> str:
        """The piece that has not been taken."""
        return self.prelude() + self.functions(*self._taken)

    def functions(self, first_tile: int = 0, first_kernel: int = 0) -> str:
        """Earlier tiles are only declared."""
        # Not static: GCC would specialise a tile to its one caller, and may then keep the sums in memory.
        # No folding: GCC 12 takes functions to be identical if only the types of their masked loads differ.
        prefix = '__attribute__((noinline, no_icf, visibility("hidden"))) void'
        tiles = [
            f"{prefix} {name}{text if number >= first_tile else text.partition(' {')[0] + ';'}"
            for number, (text, name) in enumerate(self._tiles.items())
        ]
        prefix = f'extern "{self._linkage}" __attribute__((no_icf)) void'
        kernels = [
            f"{prefix} {name}(char* const* buffers, i64 begin, i64 end) {{\n{body}}}\n"
            for body, name in list(self._kernels.items())[first_kernel:]
        ]
        return "\n".join([*tiles, *kernels])
