"""Writes products of packed operands. A task has one register tile's columns, for a block of rows."""

import torch

from abele.backends.native.blocking import pieces
from abele.backends.native.costs import Lanes
from abele.backends.native.emit.function import Function, type_of
from abele.backends.native.emit.loops import name_total, with_total
from abele.backends.native.index import ZERO, Index, Var
from abele.backends.native.kernel import Contraction, Kernel, rewritten, volume
from abele.backends.native.packing import PANEL
from abele.backends.native.scalar import Rewriter
from abele.backends.native.target import Target

#: The share of the cache for a block of rows, and the most that it has.
_ROWS, _MOST_ROWS = 0.4, 192
#: With so many rows and small weights, the blocks are even in number. Each core then keeps its rows from step to step.
_FEWEST_SHARED = 32


def write_narrow_product(f: Function, kernel: Kernel, target: Target) -> int:
    """Returns the number of tasks."""
    core = kernel.core
    assert isinstance(core, Contraction) and core.packing and core.tile
    packing, (high, wide), rows = core.packing, core.tile, [var for var in kernel.vars if var is not core.lane]
    height, steps, width, lanes = volume(rows), volume(core.vars), wide * f.width, Lanes.of(core.lane, f.width)
    fitting = int(target.cache * _ROWS) // (4 * steps * packing.row)
    most = pieces(height, max(min(fitting, _MOST_ROWS), high), high)
    if height > most or (height >= _FEWEST_SHARED and core.operands[1].args[0].nbytes <= target.cache):
        most = -(-height // (-(-height // (2 * most)) * 2 * high)) * high
    block, tile = Var(-(-height // most)), Var(-(-core.lane.size // width))
    (left, address), right = core.operands[0].args, f.pointer(core.operands[1].args[0])
    start = Rewriter(dict.fromkeys(core.vars, ZERO))(address)
    walk = [f"{var.size}, {address.stride(var) * left.dtype.itemsize // 4}" for var in core.vars[::-1]] or ["1, 0"]
    accesses = dict.fromkeys([*(part.args for part in kernel.loads), *(store[:2] for store in kernel.stores)])
    far = [
        (buffer, Rewriter({core.lane: Index.of(tile) * width})(own))
        for buffer, own in accesses
        if own.stride(core.lane) == 1 and not own.operands and buffer.nbytes > target.cache
    ]
    last_wide = -(-(core.lane.size - (tile.size - 1) * width) // PANEL) * PANEL // f.width

    counts = f"{steps}, {-(-most // high)}, {', '.join(walk)}"

    def either(condition: str, first: str, second: str) -> str:
        return first if first == second else f"({condition} ? {first} : {second})"

    f.line(f"alignas(64) f32 sums[{high * width}];")
    with f.loop([block, tile], "begin", "end"):
        top, at = f.define("i64", f.index(Index.of(block) * most)), f.define("i64", f.index(Index.of(tile)))
        bottom = f.define("i64", f"least({top} + {most}, {height})")
        with f.block(f"for (i64 m = {top}, turn = 0; m < {bottom}; m += {high}, ++turn)"):
            f.line(f"const i64 last = least(m + {high}, {bottom});")
            functions = [
                either(f"{at} < {tile.size - 1}", *(f"narrow_tile<{packing.name}, {m}, {n}, {counts}>" for n in widths))
                for m in (high, height % high or high)
                for widths in [(wide if tile.size > 1 else last_wide, last_wide)]
            ]
            f.line(f"const i32* rows[{high}];")
            with f.loop(rows, "m", "last") as row:
                f.line(f"rows[{row} - m] = (const i32*)({f.pointer(left)} + ({f.index(start)}));")
                for buffer, own in far:
                    for offset in range(0, width, 64 // buffer.dtype.itemsize):
                        f.line(f"__builtin_prefetch({f.pointer(buffer)} + ({f.index(own + offset)}));")
            operands = f"rows, {right} + {at} * {width * steps * packing.column}"
            f.line(f"{either(f'last - m == {high}', *functions)}({operands}, sums, {width}, turn);")
            end = f"least(({at} + 1) * {wide}, {lanes.block.size})"
            with f.loop(rows, "m", "last") as row, f.loop([lanes.block], f"{at} * {wide}", end) as vector:
                f.enter_lanes(lanes, core.lane.size)
                cast = "" if packing.total == torch.float32 else "(i32*)"
                sums = f"load({cast}sums + ({row} - m) * {width} + {vector} * {f.width} - {at} * {width})"
                result = name_total(f, packing.total, f.define(type_of(packing.total, True), sums))
                f.store(with_total(rewritten(kernel.stores, Rewriter({core.lane: lanes.position})), result))
    return block.size * tile.size
