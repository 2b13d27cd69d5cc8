"""Writes matrix products. A task sums a block of the result in register tiles, then runs the kernel's stores on it."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from abele.backends.native.costs import Lanes
from abele.backends.native.emit.function import Function
from abele.backends.native.emit.loops import name_total, with_total
from abele.backends.native.index import ZERO, Index, Var
from abele.backends.native.kernel import Contraction, Kernel, rewritten, slope, volume
from abele.backends.native.scalar import Rewriter
from abele.backends.native.tiling import roles

#: In floats: the most sums that a task holds, and the most of a panel that is read before the next rows start on it.
_BLOCK, _CHUNK = 6144, 16384
_ENOUGH_TASKS, _MOST_ROWS = 32, 72
#: Adds a function, given its parameters and body, and returns its name.
Declare = Callable[[str], str]


class _Depth(NamedTuple):
    size: int
    scalars: int
    vectors: int


def _pieces(size: int, most: int) -> int:
    """The size of the fewest, most even pieces of at most `most`."""
    return -(-size // -(-size // max(most, 1)))


def _tile_function(rows: int, count: int, width: int, depth: list[_Depth], pitch: int, prefetch: bool) -> str:
    """Sums `steps` steps of the outermost depth loop into `rows` by `count` vectors."""
    cells = list(itertools.product(range(rows), range(count)))
    lines = [f"const f32* a{m} = rows[{m}] + start;" for m in range(rows)]
    lines += ["vf32 " + ", ".join(f"c{m}_{n} = {{}}" for m, n in cells) + ";"]
    for level, loop in enumerate(depth):
        if level == len(depth) - 1:
            lines.append(f"#pragma GCC unroll {loop.size if level and loop.size <= 4 else 2}")
        lines.append(f"for (i64 k{level} = 0; k{level} < {loop.size if level else 'steps'}; ++k{level})")
    lines.append("{")
    lines.append("  const i64 k = " + " + ".join(f"k{i} * {loop.scalars}" for i, loop in enumerate(depth)) + ";")
    lines.append(
        "  const f32* b = panel + " + " + ".join(f"k{i} * {loop.vectors}" for i, loop in enumerate(depth)) + ";"
    )
    lines += ["  __builtin_prefetch(ahead += pace, 0, 2);"] * prefetch
    scalars = {m: f"  const vf32 s{m} = splat(a{m}[k]);" for m in range(rows)}
    vectors = {n: f"  const vf32 b{n} = load(b + {n * width});" for n in range(count)}
    # Whichever are fewer stay in registers while the others pass through one.
    for m, n in cells if count <= rows else sorted(cells, key=lambda cell: cell[1]):
        lines += filter(None, (vectors.pop(n, ""), scalars.pop(m, "")))
        lines.append(f"  c{m}_{n} = fused(s{m}, b{n}, c{m}_{n});")
    lines.append("}")
    lines += ["if (resume) {", *(f"  c{m}_{n} += load(sums + {m * pitch + n * width});" for m, n in cells), "}"]
    lines += [f"store(sums + {m * pitch + n * width}, c{m}_{n});" for m, n in cells]
    parameters = "const f32* const* rows, i64 start, const f32* panel, i64 steps, f32* sums, bool resume"
    parameters += ", const char* ahead, i64 pace" * prefetch
    return f"({parameters}) {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def write_product(function: Function, kernel: Kernel, parallel: bool, declare: Declare) -> int:
    """Returns the number of tasks."""
    assert isinstance(kernel.core, Contraction) and kernel.core.tile
    width, lane, (tile_rows, tile_vectors) = function.width, kernel.core.lane, kernel.core.tile
    scalars, vectors, rows = roles(kernel, lane)
    (a, a_address), (b, b_address) = scalars.args, vectors.args
    rows.sort(key=lambda var: -slope(kernel.stores[0].address, var))
    batch = [var for var in kernel.vars if var is not lane and var not in rows]
    batch.sort(key=lambda var: -slope(kernel.stores[0].address, var))
    depth = [_Depth(var.size, a_address.stride(var), b_address.stride(var)) for var in kernel.depth]
    height, length, panel_width = volume(rows), volume(kernel.depth), tile_vectors * width
    lanes, panel = Lanes.of(lane, width), Var(-(-lane.size // panel_width))

    # Short sums are bound by their stores, which like long rows; long ones by reading panels, which like many rows.
    block_tiles = _pieces(-(-height // tile_rows), min(max(length // 16, 2), _MOST_ROWS // tile_rows))
    block_rows = block_tiles * tile_rows
    block_panels = _pieces(panel.size, _BLOCK // (block_rows * panel_width))
    row_block = Var(-(-height // block_rows))
    while parallel and block_panels > 1 and volume([*batch, row_block]) * panel.size < _ENOUGH_TASKS * block_panels:
        block_panels = _pieces(panel.size, block_panels // 2)
    column_block, pitch = Var(-(-panel.size // block_panels)), block_panels * panel_width
    steps = _pieces(depth[0].size, _CHUNK // (panel_width * length // depth[0].size))
    # Threads divide whichever is largest between them, the result by its rows, so that each core keeps its part cached.
    by_columns = length > height and lane.size * length > min(height * length, a.numel)
    tasks = [*batch, *((column_block, row_block) if by_columns else (row_block, column_block))]
    prefetch = b.frozen and depth[-1].vectors == panel_width

    def tile(m: int, n: int) -> str:
        return declare(_tile_function(m, n, width, depth, pitch, prefetch))

    def tile_for(m: int) -> str:
        last = lanes.block.size % tile_vectors
        return (
            f"({at} < {panel.size - 1} ? {tile(m, tile_vectors)} : {tile(m, last)})" if last else tile(m, tile_vectors)
        )

    at_start = Rewriter({**dict.fromkeys(kernel.depth, ZERO), lane: Index.of(panel) * panel_width})
    function.line(f"alignas(64) f32 sums[{block_rows * pitch}];")
    function.line(f"const f32* rows[{block_rows}];")
    with function.loop(tasks, "begin", "end"):
        top = function.define("i64", function.index(Index.of(row_block) * block_rows))
        bottom = function.define("i64", f"least({top} + {block_rows}, {height})")
        left = function.define("i64", function.index(Index.of(column_block) * block_panels))
        right = function.define("i64", f"least({left} + {block_panels}, {panel.size})")
        with function.loop(rows, top, bottom) as row:
            function.line(f"rows[{row} - {top}] = {function.pointer(a)} + ({function.index(at_start(a_address))});")
        with (
            function.loop([panel], left, right) as at,
            function.block(f"for (i64 k = 0; k < {depth[0].size}; k += {steps})"),
        ):
            start = f"{function.pointer(b)} + ({function.index(at_start(b_address))}) + k * {depth[0].vectors}"
            function.line(f"const f32* panel = {start};")
            function.line(f"const i64 steps = least({steps}, {depth[0].size} - k);")
            with function.block(f"for (i64 m = 0; m < {bottom} - {top}; m += {tile_rows})"):
                chosen = tile_for(tile_rows)
                if height % tile_rows:
                    chosen = f"({top} + m + {tile_rows} <= {height} ? {chosen} : {tile_for(height % tile_rows)})"
                arguments = f"rows + m, k * {depth[0].scalars}, panel, steps"
                arguments += f", sums + m * {pitch} + ({at} - {left}) * {panel_width}, k > 0"
                if prefetch:  # Each tile fetches its share of what is read next.
                    share = f"steps * {depth[0].vectors} * (m + {block_rows}) / {block_rows}"
                    arguments += f", (const char*)(panel + {share}), {-(-4 * panel_width // block_tiles)}"
                function.line(f"{chosen}({arguments});")
        last = f"least({right} * {tile_vectors}, {lanes.block.size})"
        with (
            function.loop(rows, top, bottom) as row,
            function.loop([lanes.block], f"{left} * {tile_vectors}", last) as block,
        ):
            function.enter_lanes(lanes, lane.size)
            sums = f"load(sums + ({row} - {top}) * {pitch} + {block} * {width} - {left} * {panel_width})"
            result = name_total(function, torch.float32, function.define("vf32", sums))
            function.store(with_total(rewritten(kernel.stores, Rewriter({lane: lanes.position})), result))
    return volume(tasks)
