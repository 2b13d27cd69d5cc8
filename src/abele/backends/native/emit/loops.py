"""Writes elementwise kernels and reductions."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from abele.backends.native import costs
from abele.backends.native.costs import Lanes
from abele.backends.native.emit.function import Function, literal, type_of
from abele.backends.native.emit.prefetch import AHEAD, looked_up_rows, prefetch
from abele.backends.native.index import ZERO, Index, Var
from abele.backends.native.kernel import Kernel, Reduction, Store, is_plain_load, rewritten, slope, volume
from abele.backends.native.scalar import FINISHED, Rewriter, Scalar, loads, total

#: Outer loops are joined into one range of tasks until there are this many to share among threads.
_ENOUGH_TASKS = 32
#: A reduction down this many rows takes several vectors of each: at least a few, if it can.
_MANY_ROWS, _FEW_COLUMNS, _MOST_COLUMNS = 16, 8, 64
_TOTALS = 4


def write_loops(function: Function, kernel: Kernel, parallel: bool) -> int:
    """Returns the number of tasks."""
    width = function.width
    lane = costs.best_lane(kernel, width)
    lanes = Lanes.of(lane, width) if lane else None
    outer = [var for var in kernel.vars if var is not lane]
    addresses = [part.args[1] for part in loads(kernel.operands)] + [store.address for store in kernel.stores]
    leading = max(addresses, key=lambda address: volume(address.vars))
    outer.sort(key=lambda var: -slope(leading, var))
    values = {lane: lanes.position} if lane and lanes else {}
    turned = _turned_loop(kernel, lane, width)
    tiles = Lanes.of(turned, width) if turned else None
    if turned and tiles:
        values[turned] = tiles.position
        outer = [*(var for var in outer if var is not turned), tiles.block]
    columns = _column_group(kernel, lane, width, parallel) if lane else 1
    if lanes and lane in kernel.vars:
        group = Var(-(-lanes.block.size // columns)) if columns > 1 else lanes.block
        outer.append(group)
    rewrite = Rewriter(values)
    stores = rewritten(kernel.stores, rewrite)
    shared = next((n for n in range(1, len(outer)) if not parallel or volume(outer[:n]) >= _ENOUGH_TASKS), len(outer))
    with ExitStack() as stack:
        step = stack.enter_context(function.loop(outer[:shared], "begin", "end"))
        read = loads([*map(rewrite, kernel.operands), *(store.value for store in stores)])
        if columns == 1 and (rows := looked_up_rows((part.args for part in read), outer[:shared])):
            prefetch(function, rows, outer[:shared], f"least({step} + {AHEAD}, {volume(outer[:shared]) - 1})")
        for var in outer[shared:]:
            stack.enter_context(function.loop([var]))
        if lanes and lane in kernel.vars and columns == 1:
            function.enter_lanes(lanes, lane.size)
        if lanes and columns > 1:
            first = function.define("i64", function.index(Index.of(group) * columns))
            _write_columns(function, kernel, stores, lanes, first, columns)
        elif turned and tiles:
            _write_tiles(function, stores, tiles, turned.size)
        elif isinstance(kernel.core, Reduction):
            assert lane and lanes
            function.store(with_total(stores, _write_reduction(function, kernel.core, rewrite, lane, lanes)))
        else:
            function.store(stores)
    return volume(outer[:shared])


def _turned_loop(kernel: Kernel, lane: Var | None, width: int) -> Var | None:
    if kernel.core or not lane:
        return None
    found = (costs.transposing(x.args[1], lane, kernel.vars, width) for x in kernel.loads if is_plain_load(x))
    return next(filter(None, found), None)


def _write_tiles(function: Function, stores: Sequence[Store], tiles: Lanes, size: int) -> None:
    """Read what lies across the lanes in square tiles, and work through their rows."""
    assert function.lane
    count, named = function.extent(tiles, size), {}
    for part in loads([x for store in stores for x in (store.address, store.value)]):
        buffer, address = part.args
        stride = address.stride(function.lane)
        if is_plain_load(part) and stride not in (0, 1, None) and address.stride(tiles.lane) == 1:
            corner = function.first_lane(address.substitute({tiles.lane: ZERO}))
            name = named[part] = function.fresh("tile")
            function.line(f"vf32 {name}[W];")
            function.line(
                f"load_tile({name}, {function.pointer(buffer)} + ({corner}), {stride}, {function.used}, {count});"
            )
    with function.loop([tiles.lane], end=count) as row:
        for part, name in named.items():
            function.name(part, f"{name}[{row}]")
        function.store(stores)


def _identity(op: str, dtype: torch.dtype) -> str:
    if op in ("add", "mul"):
        return literal(int(op == "mul"), dtype)
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return literal(low if op == "max" else high, dtype)


def _column_group(kernel: Kernel, lane: Var, width: int, parallel: bool) -> int:
    """How many vectors of a row a reduction down columns takes at once, so that it reads whole lines in order."""
    addresses = [part.args[1] for part in loads(kernel.operands)]
    in_rows = all(not address.operands and address.stride(lane) in (0, 1) for address in addresses)
    if lane not in kernel.vars or volume(kernel.depth) < _MANY_ROWS or not in_rows:
        return 1
    blocks, others = -(-lane.size // width), kernel.points // lane.size
    groups = max(-(-blocks // _MOST_COLUMNS), min(-(-_ENOUGH_TASKS // others), blocks // _FEW_COLUMNS) * parallel)
    return -(-blocks // groups)


def _write_columns(
    function: Function, kernel: Kernel, stores: Sequence[Store], lanes: Lanes, first: str, count: int
) -> None:
    """Reduces `count` vectors from the `first` on, side by side."""
    assert isinstance(kernel.core, Reduction)
    lane = lanes.whole
    value, op = Rewriter({lane: lanes.position})(kernel.core.operands[0]), kernel.core.op
    running, length = function.fresh("running"), str(count)
    if lanes.block.size % count:
        length = function.define("i64", f"least({count}, {lanes.block.size} - {first})")
    function.line(f"{type_of(value.dtype, True)} {running}[{count}];")
    function.line(f'_Pragma("GCC unroll 8") for (auto& each : {running}) each = splat({_identity(op, value.dtype)});')

    @contextmanager
    def each_vector(unrolled: bool) -> Iterator[str]:
        with function.loop([Var(count)], end=length, unrolled=unrolled) as at:
            function.name(lanes.block, function.define("i64", f"{first} + {at}"))
            function.enter_lanes(lanes, lane.size)
            yield f"{running}[{at}]"

    with ExitStack() as stack:
        for var in kernel.depth:
            stack.enter_context(function.loop([var]))
        with each_vector(True) as own:
            function.line(f"{own} = op_{op}({own}, {function.vector(value)});")
    with each_vector(False) as own:
        function.store(with_total(stores, name_total(function, value.dtype, own)))


def _write_reduction(function: Function, core: Reduction, rewrite: Rewriter, lane: Var, lanes: Lanes) -> Scalar:
    value, along = rewrite(core.operands[0]), lane in core.vars
    looks_up = any(part.args[1].operands for part in loads([value]))
    loops = [*(var for var in core.vars if var is not lane), *[lanes.block] * along]
    # Several totals take turns, so that no step waits for the last one's result.
    is_short = volume(loops) < 4 * _TOTALS
    totals = [function.fresh("running") for _ in range(1 if is_short else _TOTALS)]
    kind, identity = type_of(value.dtype, True), f"splat({_identity(core.op, value.dtype)})"
    function.line(f"{kind} {', '.join(f'{name} = {identity}' for name in totals)};")
    with ExitStack() as stack:
        for var in loops:
            stack.enter_context(function.loop([var], unrolled=is_short or (looks_up and var is lanes.block)))
        if along:
            function.enter_lanes(lanes, lane.size)
        if along and lane.size % function.width:
            used = f"op_where(IOTA < i32({function.used}), {function.vector(value)}, {identity})"
            text = f"op_{core.op}({totals[0]}, {used})"
        elif (core.op, value.op, value.dtype) == ("add", "mul", torch.float32):
            text = f"fused({', '.join(map(function.vector, value.args))}, {totals[0]})"
        else:
            text = f"op_{core.op}({totals[0]}, {function.vector(value)})"
        newest = function.define(kind, text)
        function.line(", ".join(f"{old} = {new}" for old, new in zip(totals, [*totals[1:], newest], strict=True)) + ";")
    running = function.define(kind, functools.reduce(lambda a, b: f"op_{core.op}({a}, {b})", totals))
    if along:
        function.lane = None
        combine = f"[](auto a, auto b) {{ return op_{core.op}(a, b); }}"
        running = function.define(type_of(value.dtype), f"across({running}, {combine})")
    return name_total(function, value.dtype, running)


def name_total(function: Function, dtype: torch.dtype, text: str) -> Scalar:
    """The core's result, which is a vector if the lanes are in use."""
    result = Scalar("total", dtype, FINISHED, Index.of(function.lane or 0))
    function.name(FINISHED, "")
    function.name(result, text)
    return result


def with_total(stores: Sequence[Store], result: Scalar) -> list[Store]:
    return rewritten(stores, Rewriter({}, {total(result.dtype): result}))
