"""Writes kernels whose stores may coincide.

Each element of the result belongs to one task, which applies its updates in their order. So threads need no atomics,
and their number does not change the result.
"""

from contextlib import ExitStack

from abele.backends.native.costs import Lanes
from abele.backends.native.emit.function import Function
from abele.backends.native.emit.prefetch import AHEAD, Row, looked_up_rows, prefetch
from abele.backends.native.index import Clamped, Index, Var
from abele.backends.native.kernel import Kernel, rewritten, volume
from abele.backends.native.scalar import Rewriter, loads

#: A task picks its own updates out of this many at a time, without a branch that would be mispredicted.
_PICKED = 1024
#: With fewer, rows divide the work more evenly.
_ENOUGH_SLABS = 32


def write_scatter(function: Function, kernel: Kernel, parallel: bool) -> int:
    """Returns the number of tasks. They should not be cut finer than the threads need, since each reads every index."""
    (store,) = kernel.stores
    loops, lanes = list(kernel.vars), None
    if loops:
        lanes = Lanes.of(loops[-1], function.width)
        (store,) = rewritten([store], Rewriter({loops[-1]: lanes.position}))
        loops[-1] = lanes.block
    parallel = parallel and all(part.args[0] is not store.buffer for part in kernel.loads)
    with ExitStack() as stack:
        tasks, entered, row = 1, 0, _row(store.address, loops[:-1])
        slabs = loops[0].size if len(loops) > 1 and _has_slabs(store.address, loops[0]) else 0
        if parallel and slabs >= (min(row.size, _ENOUGH_SLABS) if row else 2):
            stack.enter_context(function.loop(loops[:1], "begin", "end"))
            tasks, entered = loops[0].size, 1
        elif parallel and row:
            tasks, entered = row.size, 1 + max(map(loops.index, row.vars))
            accesses = [store, *(part.args for part in loads([store.value]))]
            _enter_owned(function, stack, loops[:entered], row, looked_up_rows(accesses, loops[:entered]))
        else:
            stack.enter_context(function.loop([], "begin", "end"))
        for var in loops[entered:]:
            stack.enter_context(function.loop([var], unrolled=var is loops[-1] and len(loops) > 1))
        if lanes:
            function.enter_lanes(lanes, kernel.vars[-1].size)
        function.store([store])
    return tasks


def _has_slabs(address: Index, var: Var) -> bool:
    """Whether each step of `var` writes a range of its own, as each row does in a scatter along the last axis."""
    stride = address.terms.get(var, 0)
    low, high = (address - Index({var: stride})).bounds
    return high - low < stride


def _row(address: Index, outer: list[Var]) -> Clamped | None:
    """The longest axis of the result whose index is looked up, and only in the outer loops."""
    rows = [atom for atom in address.terms if isinstance(atom, Clamped) and atom.vars and atom.vars <= set(outer)]
    return max(rows, key=lambda row: row.size, default=None)


def _enter_owned(function: Function, stack: ExitStack, loops: list[Var], row: Clamped, rows: list[Row]) -> None:
    """Loop over those points of `loops` at which `row` lies from `begin` to `end`."""
    points = volume(loops)
    stack.enter_context(function.block(f"for (i64 first = 0; first < {points}; first += {_PICKED})"))
    function.line(f"i64 owned[{_PICKED}], count = 0;")
    with function.loop(loops, "first", f"least(first + {_PICKED}, {points})") as point:
        is_owned = f"u64({function.index(Index.of(row))} - begin) < u64(end - begin)"
        function.line(f"owned[count] = {point}, count += {is_owned};")
    stack.enter_context(function.block("for (i64 next = 0; next < count; ++next)"))
    if rows:
        prefetch(function, rows, loops, f"owned[least(next + {AHEAD}, count - 1)]")
    stack.enter_context(function.loop(loops, "owned[next]", "owned[next] + 1"))
