"""Turns kernels into C++. Only numbers reach the source: none of the user's names or text does."""

from importlib import resources
from typing import NamedTuple

from abele.backends.native import costs
from abele.backends.native.emit.function import Function
from abele.backends.native.emit.loops import write_loops
from abele.backends.native.emit.products import write_product
from abele.backends.native.kernel import Contraction, Kernel, join_loops, split_loops
from abele.backends.native.scalar import Buffer
from abele.backends.native.target import Target

#: Below this many cycles, sharing a kernel among threads costs more than it saves.
_WORTH_SHARING = 12_000


class Emitted(NamedTuple):
    symbol: str
    buffers: list[Buffer]
    tasks: int
    parallel: bool


class Source:
    """The functions of one program. Equal kernels share one."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._kernels: dict[str, str] = {}
        self._tiles: dict[str, str] = {}

    def add(self, kernel: Kernel) -> Emitted:
        function = Function(self._target.width)
        product = isinstance(kernel.core, Contraction)
        kernel = kernel if product else join_loops(split_loops(kernel))
        parallel = not kernel.ordered and costs.cycles(kernel, self._target) > _WORTH_SHARING
        if product:
            tasks = write_product(function, kernel, parallel, self._declare)
        else:
            tasks = write_loops(function, kernel, parallel)
        symbol = self._kernels.setdefault(function.body(), f"kernel{len(self._kernels)}")
        return Emitted(symbol, list(function.buffers), tasks, parallel and tasks > 1)

    def _declare(self, definition: str) -> str:
        return self._tiles.setdefault(definition, f"sum_tile{len(self._tiles)}")

    def prelude(self) -> str:
        headers = [
            resources.files(__name__).joinpath(name).read_text("utf-8") for name in ("vectors.h", "arithmetic.h")
        ]
        return "\n".join([f"#define W {self._target.width}", *headers])

    def functions(self) -> str:
        tiles = [f"static __attribute__((noinline)) void {name}{text}" for text, name in self._tiles.items()]
        kernels = [
            f'extern "C" void {name}(char* const* buffers, i64 begin, i64 end) {{\n{body}}}\n'
            for body, name in self._kernels.items()
        ]
        return "\n".join([*tiles, *kernels])
