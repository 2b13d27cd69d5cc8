"""Writes matrix products. A task sums a strip of a block of the result in register tiles, and runs the stores on it."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from abele.backends.native.blocking import blocks_of, pieces
from abele.backends.native.costs import Lanes
from abele.backends.native.emit.function import Function, type_of, widen
from abele.backends.native.emit.loops import name_total, with_total
from abele.backends.native.index import ZERO, Index, Var
from abele.backends.native.kernel import Contraction, Kernel, rewritten, slope, volume
from abele.backends.native.scalar import Rewriter, Scalar
from abele.backends.native.target import Target
from abele.backends.native.tiling import LINE, roles

#: Adds a function, given its parameters and body, and returns its name.
Declare = Callable[[str], str]
#: The most rows that pass a block, if threads divide the result by its rows.
_MOST_ROWS = 192
#: A product with a single strip fetches its panels this many bytes ahead. Memory delivers one long run soonest.
_AHEAD = 16384
#: Another core may hold the lines of a result with this many bytes, so they are claimed while the sums are made.
_WRITTEN = 32768


class _Depth(NamedTuple):
    size: int
    scalars: int
    vectors: int


def _tile_function(
    rows: int, count: int, width: int, depth: list[_Depth], pitch: int, dtype: torch.dtype, fetches: int
) -> str:
    """Sums `steps` steps of the outermost depth loop into `rows` by `count` vectors.

    Each step `fetches` some lines, from where the caller says.
    """
    cells, element = list(itertools.product(range(rows), range(count))), type_of(dtype)
    lines = [f"const f32* a{m} = rows[{m}];" for m in range(rows)]
    lines += ["vf32 " + ", ".join(f"c{m}_{n} = {{}}" for m, n in cells) + ";"]
    for level, loop in enumerate(depth):
        if level == len(depth) - 1:
            lines.append(f"#pragma GCC unroll {loop.size if level and loop.size <= 4 else 2}")
        lines.append(f"for (i64 k{level} = 0; k{level} < {loop.size if level else 'steps'}; ++k{level})")
    lines.append("{")
    lines.append("  const i64 k = " + " + ".join(f"k{i} * {loop.scalars}" for i, loop in enumerate(depth)) + ";")
    lines.append("  auto* b = panel + " + " + ".join(f"k{i} * {loop.vectors}" for i, loop in enumerate(depth)) + ";")
    lines += ["  __builtin_prefetch(ahead += pace, 0, 2);"] * fetches
    scalars = {m: f"  const vf32 s{m} = splat(a{m}[k]);" for m in range(rows)}
    vectors = {n: f"  const vf32 b{n} = {widen(f'load(b + {n * width})', dtype, True)};" for n in range(count)}
    # Whichever are fewer stay in registers while the others pass through one.
    for m, n in cells if count <= rows else sorted(cells, key=lambda cell: cell[1]):
        lines += filter(None, (vectors.pop(n, ""), scalars.pop(m, "")))
        lines.append(f"  c{m}_{n} = fused(s{m}, b{n}, c{m}_{n});")
    lines.append("}")
    lines += ["if (resume) {", *(f"  c{m}_{n} += load(sums + {m * pitch + n * width});" for m, n in cells), "}"]
    lines += [f"store(sums + {m * pitch + n * width}, c{m}_{n});" for m, n in cells]
    parameters = f"const f32* const* rows, const {element}* panel, i64 steps, f32* sums, bool resume"
    parameters += ", const char* ahead, i64 pace" * bool(fetches)
    return f"({parameters}) {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


class ProductWriter:
    def __init__(self, function: Function, kernel: Kernel, parallel: bool, target: Target, declare: Declare) -> None:
        core = kernel.core
        assert isinstance(core, Contraction) and core.tile
        self._function, self._kernel, self._declare = function, kernel, declare
        self._lane, self._tile, self._copied = core.lane, core.tile, core.copied
        self._a, self._b, self._rows = roles(kernel, core.lane)
        # The rows of a tile should share lines of the first operand, unless each runs along lines of its own.
        along = not kernel.depth or self._a.args[1].stride(kernel.depth[-1]) == 1 or len(self._rows) == 1
        self._rows.sort(key=lambda var: -slope(kernel.stores[0].address if along else self._a.args[1], var))
        batch = [var for var in kernel.vars if var is not core.lane and var not in self._rows]
        batch.sort(key=lambda var: -slope(kernel.stores[0].address, var))
        self._height, length, self._width = volume(self._rows), volume(kernel.depth), core.tile[1] * target.width
        self._lanes, self._panel = Lanes.of(core.lane, target.width), Var(-(-core.lane.size // self._width))
        self._strips = -(-self._height // core.tile[0])
        depth = kernel.depth[0].size, volume(kernel.depth[1:])
        large = self._b.args[0].nbytes > target.cache // 2 or self._b.args[0].frozen
        streams = large and not core.copied[1] and self._b.args[1].stride(kernel.depth[-1]) == self._width
        # Threads divide whichever is largest between them, the result by its rows, so that each core keeps its part.
        larger = core.lane.size * length > min(self._height * length, self._a.args[0].numel)
        by_columns = core.copied[1] or length > self._height and larger
        # If all the rows stay near, each panel is used up while the next arrives.
        rows_bytes = 4 * min(self._height * length, self._a.args[0].numel)
        one_panel = streams and by_columns and not core.copied[0] and rows_bytes <= 2 * target.cache
        columns = self._width if one_panel else core.lane.size
        steps, panels, strips = blocks_of(self._height, depth, columns, core.tile, core.copied, target)
        if parallel and by_columns and volume(batch) * -(-self._panel.size // panels) % 2:
            panels = -(-self._panel.size // (-(-self._panel.size // panels) + 1))
        if not by_columns and panels < self._panel.size:
            most = pieces(self._strips, _MOST_ROWS // core.tile[0])
            strips = min(strips, -(-self._strips // (-(-self._strips // (2 * most)) * 2)))
        self._steps, self._panels, self._strip = steps, panels, Var(strips)
        self._row_block, self._column_block = Var(-(-self._strips // strips)), Var(-(-self._panel.size // panels))
        blocks = [self._column_block, self._row_block]
        self._blocks = [*batch, *(blocks if by_columns else blocks[::-1])]
        self._pitch, self._resumes = panels * self._width, steps < depth[0]
        self._depth = [_Depth(var.size, *self._strides(var)) for var in kernel.depth]
        self._dtype = torch.float32 if core.copied[1] else self._b.args[0].dtype
        #: For each step of a tile, the bytes of the panel, and how many lines of a later one it asks for.
        self._span = self._width * self._dtype.itemsize
        self._fetches = -(-self._span // (64 * strips)) * streams
        accesses = {part.args: False for part in kernel.loads} | {store[:2]: True for store in kernel.stores}
        #: What the stores read, or write, along rows of the result, if it is likely to be far away.
        self._far = [
            (buffer, address, is_written)
            for (buffer, address), is_written in accesses.items()
            if address.stride(core.lane) == 1 and not address.operands
            if buffer.nbytes > (_WRITTEN if is_written and parallel else 2 * target.cache)
        ]
        self.tasks = volume(self._blocks) * strips
        #: A part that has only some of a block's strips repeats its copying.
        self.most_parts = max(volume(self._blocks) // 2, 1) if any(core.copied) else self.tasks

    def _strides(self, var: Var) -> tuple[int, int]:
        own = [operand.args[1].stride(var) for operand in (self._a, self._b)]
        return LINE if self._copied[0] else own[0], self._width if self._copied[1] else own[1]

    def _at(self, operand: Scalar, column: Index, step: str) -> str:
        """A pointer to an operand's element."""
        buffer, address = operand.args
        start = Rewriter({**dict.fromkeys(self._kernel.depth, ZERO), self._lane: column})(address)
        stride = address.stride(self._kernel.depth[0])
        return f"{self._function.pointer(buffer)} + ({self._function.index(start)}) + {step} * {stride}"

    def write(self) -> None:
        f, high, strips, size = self._function, self._tile[0], self._strip.size, self._depth[0].size
        f.line(f"alignas(64) f32 sums[{(strips if self._resumes else 1) * high * self._pitch}];")
        for name, count, copied in zip("ab", (strips * high + LINE, self._pitch), self._copied, strict=True):
            f.line(f"alignas(64) f32 {name}[{count * self._steps}];" * copied)
        with f.block("for (i64 task = begin, count; task < end; task += count)"):
            f.line(f"count = least(end - task, {strips} - task % {strips});")
            with f.loop([*self._blocks, self._strip], "task", "task + 1"):
                top = f.define("i64", f.index((Index.of(self._row_block) * strips + Index.of(self._strip)) * high))
                bottom = f.define("i64", f"least({top} + count * {high}, {self._height})")
                left = f.define("i64", f.index(Index.of(self._column_block) * self._panels))
                right = f.define("i64", f"least({left} + {self._panels}, {self._panel.size})")
                with f.block(f"for (i64 k = 0; k < {size} && {top} < {bottom}; k += {self._steps})"):
                    f.line(f"const i64 steps = least({self._steps}, {size} - k);")
                    self._copy(top, bottom, left)
                    with f.block(f"for (i64 m = {top}; m < {bottom}; m += {high})"):
                        f.line(f"const i64 last = least(m + {high}, {bottom});")
                        f.line(f"f32* strip = sums + (m - {top}) * {self._pitch * self._resumes};")
                        self._sum_strip(top, left, right)
                        with f.block(f"if (k + steps == {size})"):
                            self._store_strip(left, right)

    def _copy(self, top: str, bottom: str, left: str) -> None:
        f, (depth, *_) = self._function, self._kernel.depth

        def copy(to: str, operand: Scalar, start: str, across: Var, panel: int, count: str) -> None:
            buffer, address = operand.args
            sizes = f"{panel}, {self._steps}, {address.stride(depth)}, {address.stride(across)}"
            widening = f"[](auto x) {{ return {widen('x', buffer.dtype, True)}; }}"
            f.line(f"copy_panels<{sizes}>({to}, {start}, steps, {count}, {widening});")

        if self._copied[0]:
            with f.loop(self._rows, top, f"{top} + 1"):
                copy("a", self._a, self._at(self._a, ZERO, "k"), self._rows[0], LINE, f"{bottom} - {top}")
        if self._copied[1]:
            start = f.define("auto*", self._at(self._b, Index.of(self._column_block) * self._pitch, "k"))
            rest = f.define("i64", f"{self._lane.size} - {left} * {self._width}")
            copy("b", self._b, start, self._lane, self._width, f"least({self._pitch}, {rest})")

    def _sum_strip(self, top: str, left: str, right: str) -> None:
        f, high, width = self._function, self._tile[0], self._width
        f.line(f"const f32* rows[{high}];")
        f.line(f"const char* far[{len(self._far)}][{high}];" * bool(self._far))
        with f.loop(self._rows, "m", "last") as row:
            own = f"a + ({row} - {top}) / {LINE} * {LINE * self._steps} + ({row} - {top}) % {LINE}"
            f.line(f"rows[{row} - m] = {own if self._copied[0] else self._at(self._a, ZERO, 'k')};")
            for number, (buffer, address, _) in enumerate(self._far):
                start = f.index(Rewriter({self._lane: ZERO})(address))
                f.line(f"far[{number}][{row} - m] = (char*)({f.pointer(buffer)} + ({start}));")
        with f.loop([self._panel], left, right) as at:
            for number, (buffer, _, is_written) in enumerate(self._far):
                span, how = width * buffer.dtype.itemsize, "1, 3" if is_written else "0, 2"
                lines = "".join(
                    f" __builtin_prefetch(far[{number}][r] + {at} * {span} + {o}, {how});" for o in range(0, span, 64)
                )
                f.line(f"if (k + steps == {self._depth[0].size}) for (i64 r = 0; r < last - m; ++r) {{{lines} }}")
            if self._copied[1]:
                f.line(f"auto* panel = b + ({at} - {left}) * {self._steps * width};")
            else:
                f.line(f"auto* panel = {self._at(self._b, Index.of(self._panel) * width, 'k')};")
            arguments = f"rows, panel, steps, strip + ({at} - {left}) * {width}, k > 0"
            f.line(f"{self._tile_at(at)}({arguments}{self._ahead(top) if self._fetches else ''});")

    def _ahead(self, top: str) -> str:
        """Each strip fetches its share of what takes this panel's place in the next block."""
        size, step = self._depth[0].size, self._depth[0].vectors
        pace = -(-self._span // (self._strip.size * self._fetches))
        if self._strips == 1:
            return f", (const char*)panel + {_AHEAD}, {pace}"
        following = f"(k + steps < {size} ? steps : {self._panels * size} - k) * {step}"
        share = f"(m - {top}) / {self._tile[0]} * {self._steps * step // self._strip.size}"
        return f", (const char*)(panel + {following} + {share}), {pace}"

    def _tile_at(self, panel: str) -> str:
        """The function for a tile, which may be short or narrow."""
        high, wide = self._tile

        def named(rows: int, count: int) -> str:
            settings = self._function.width, self._depth, self._pitch, self._dtype, self._fetches
            return self._declare(_tile_function(rows, count, *settings))

        def with_rows(rows: int) -> str:
            if narrow := self._lanes.block.size % wide:
                return f"({panel} < {self._panel.size - 1} ? {named(rows, wide)} : {named(rows, narrow)})"
            return named(rows, wide)

        short = self._height % high
        return f"(last - m == {high} ? {with_rows(high)} : {with_rows(short)})" if short else with_rows(high)

    def _store_strip(self, left: str, right: str) -> None:
        f, lanes, wide = self._function, self._lanes, self._tile[1]
        last = f"least({right} * {wide}, {lanes.block.size})"
        with f.loop(self._rows, "m", "last") as row, f.loop([lanes.block], f"{left} * {wide}", last) as block:
            f.enter_lanes(lanes, self._lane.size)
            sums = f"load(strip + ({row} - m) * {self._pitch} + {block} * {f.width} - {left} * {self._width})"
            result = name_total(f, torch.float32, f.define("vf32", sums))
            f.store(with_total(rewritten(self._kernel.stores, Rewriter({self._lane: lanes.position})), result))
