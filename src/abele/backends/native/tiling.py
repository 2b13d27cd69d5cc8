"""Fits each product to the registers, and copies its operands into panels where reading them in place would be slow."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from abele.backends.native.costs import lane_stride, transposing
from abele.backends.native.index import Index, Var, flatten
from abele.backends.native.kernel import Contraction, Kernel, Step, Store, is_plain_load, join_loops, slope, volume
from abele.backends.native.scalar import Buffer, Rewriter, Scalar, load, loads
from abele.backends.native.target import Target

#: An operand that is read this many times, with gaps that waste this many floats of cache, is worth packing.
_OFTEN, _WASTEFUL = 48, 8192
LINE = 16
#: Packing overlapping windows may repeat each element this often.
_MOST_COPIES = 9
#: Limits on the other operand's rows, for a task to copy its own blocks. The caches that a huge matrix would fill.
_FEW_ROWS, _SOME_ROWS, _HUGE = 256, 800, 32
#: A weight this large has the panels that suit so many rows, so that programs for any number share one packed copy.
_SHARED, _USUAL_ROWS = 2**16, 128


def _tile_cycles(rows: int, count: int, target: Target) -> float:
    """One step along the depth is bound by multiplications, by loads, or by the latency of a sum.

    Vectors cost more than rows, because they come from the second-level cache. With AVX-512, tall and narrow
    tiles run slower than that alone would say.
    """
    row = 0.25 if target.width == 16 else 0.05
    return max(rows * count / 2, (rows + count) / 2, 4.5) + row * rows + 0.6 * count + 0.3


def _cuts(size: int, piece: int) -> list[tuple[int, int]]:
    return [(piece, size // piece), (size % piece, size % piece > 0)]


@functools.cache
def best_tile(rows: int, columns: int, target: Target, wide: int = 0) -> tuple[float, tuple[int, int]]:
    """The cycles for one step along the depth, and the register tile that takes the fewest, of any width or `wide`."""
    count = -(-columns // target.width)
    tiles = [
        (m, n)
        for m in range(min(rows, 10), 0, -1)
        for n in ([wide] if wide else range(min(count, 8), 0, -1))
        if m * n + min(m, n) + 1 <= target.registers
    ]

    def cycles(tile: tuple[int, int]) -> float:
        return sum(
            a * b * _tile_cycles(m, n, target) for m, a in _cuts(rows, tile[0]) for n, b in _cuts(count, tile[1])
        )

    return min(((cycles(tile), tile) for tile in tiles), key=lambda pair: pair[0])


def roles(kernel: Kernel, lane: Var) -> tuple[Scalar, Scalar, list[Var]]:
    """The operand that is broadcast, the one that is read in vectors, and the loops that only the first has."""
    first, second = kernel.operands
    scalars, vectors = (second, first) if lane in first.vars else (first, second)
    return scalars, vectors, [var for var in kernel.vars if var is not lane and var not in vectors.vars]


def possible_lanes(kernel: Kernel) -> list[Var]:
    first, second = kernel.operands
    return [var for var in kernel.vars[::-1] if var not in first.vars or var not in second.vars]


def _is_frozen(value: Scalar) -> bool:
    return all(part.args[0].frozen for part in loads([value]))


def _is_strided(value: Scalar, depth: Sequence[Var]) -> bool:
    return is_plain_load(value) and all(value.args[1].stride(var) is not None for var in depth)


def _in_vectors(value: Scalar, lane: Var, depth: Sequence[Var], width: int) -> bool:
    """Whether whole vectors can be read in place. Only scratch memory may be read past its end."""
    if not _is_strided(value, depth) or value.args[1].stride(lane) != 1:
        return False
    return lane.size % width == 0 or value.args[0].kind == "scratch"


def product_cycles(kernel: Kernel, lane: Var, target: Target) -> float:
    """For the core of a product, with any packing, if vectors run along `lane`."""
    _, vectors, rows = roles(kernel, lane)
    repeats = kernel.points // (volume(rows) * lane.size) * volume(kernel.depth)
    cycles = best_tile(volume(rows), lane.size, target)[0] * repeats
    if not _is_frozen(vectors) and not _in_vectors(vectors, lane, kernel.depth, target.width):
        addresses = [part.args[1] for part in loads([vectors])]
        quick = all(
            lane_stride(address, lane, target.width) in (0, 1) or transposing(address, lane, kernel.depth, target.width)
            for address in addresses
        )
        cycles += (0.7 if quick else 2) * repeats * lane.size
    return cycles


class Packer:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._vars: dict[tuple[int, int], Var] = {}
        self._packed: dict[Hashable, Buffer] = {}

    def pack(
        self, user: Kernel, value: Scalar, across: Var | None, panel: int, dtype: torch.dtype = torch.float32
    ) -> Scalar:
        """`value`, read from a copy laid out as `[other loops, panels of across, depth, within a panel]`."""
        others = [var for var in user.vars if var in value.vars and var is not across]
        outer, shape = [Index.of(var) for var in others], [var.size for var in others]
        inner, sizes = [Index.of(var) for var in user.depth], [var.size for var in user.depth]
        if across:
            outer, shape = [*outer, Index.of(across) // panel], [*shape, -(-across.size // panel)]
            inner, sizes = [*inner, Index.of(across) % panel], [*sizes, panel]
        address = flatten([*outer, *inner], [*shape, *sizes])
        loops = [*others, *user.depth, *([across] if across else [])]
        # With shared variables, equal copies are equal expressions.
        shared = [self._vars.setdefault((position, var.size), Var(var.size)) for position, var in enumerate(loops)]
        rename = Rewriter({old: Index.of(new) for old, new in zip(loops, shared, strict=True)})
        key = rename(value), rename(address), dtype
        if key not in self._packed:
            frozen = _is_frozen(value)
            numel = volume(map(Var, [*shape, *sizes]))
            buffer = self._packed[key] = Buffer(numel, dtype, frozen=frozen)
            self.steps.append(
                Kernel(shared, [Store(buffer, key[1], key[0])], recomputed=True, frozen=frozen, node=user.node)
            )
        return load(self._packed[key], address)


def _sparse(value: Scalar, depth: Sequence[Var], used: int) -> bool:
    """Whether following the depth leaves so much between the `used` floats that the cache holds few of them."""
    step = abs(value.args[1].stride(depth[-1])) if depth else 0
    return step > max(used, LINE) and step * volume(depth) > _WASTEFUL


def _is_matrix(value: Scalar, across: Var, depth: Sequence[Var]) -> bool:
    """Whether it lies in rows or in columns that a task can copy."""
    if value.op != "load" or len(depth) > 1 or value.args[1].operands:
        return False
    strides = [value.args[1].stride(var) or 0 for var in (across, *depth)]
    return min(strides) == 1 and not value.args[0].frozen


def _copying_pays(kernel: Kernel, vectors: Scalar, rows: int, target: Target) -> bool:
    """Copying within a task saves a pass over memory, but each task that needs a block repeats it."""
    assert isinstance(kernel.core, Contraction)
    buffer, address = vectors.args
    size = 4 * volume(address.vars)
    # A narrow block of a weight's long rows lies on as many pages as it has rows, and is slow to gather.
    scattered = buffer.kind == "state" and address.stride(kernel.core.lane) == 1 and size < _HUGE * target.cache
    return size >= 1.5 * target.cache and rows <= (_FEW_ROWS if scattered else _SOME_ROWS)


def _tile(kernel: Kernel, packer: Packer, target: Target) -> Kernel:
    assert isinstance(kernel.core, Contraction)
    lane, first = kernel.core.lane, roles(kernel, kernel.core.lane)[0]
    if is_plain_load(first):
        depth = sorted(kernel.depth, key=lambda var: -slope(first.args[1], var))
        kernel = replace(kernel, core=replace(kernel.core, vars=depth))
    kernel = join_loops(kernel, only_depth=True)
    (scalars, vectors, rows), depth, copied = roles(kernel, lane), kernel.depth, [False, False]
    is_weight = _is_frozen(vectors) and len(depth) == 1 and lane.size * volume(depth) >= _SHARED
    is_shared = is_weight and (target.width == 16 or volume(rows) > 4)  # Narrow panels would starve a few rows.
    wide = best_tile(_USUAL_ROWS, lane.size, target)[1][1] if is_shared else 0
    tile = best_tile(volume(rows), lane.size, target, wide)[1]
    panel = tile[1] * target.width
    if not _is_strided(scalars, depth):
        across = next((v for v in rows if all(x.args[1].stride(v) == 1 for x in loads([scalars]))), None)
        scalars = packer.pack(kernel, scalars, across, LINE)
    elif lane.size >= 2 * _OFTEN and _sparse(scalars, depth, 2 * LINE) and volume(rows) > 2 * LINE:
        across = next((var for var in rows if scalars.args[1].stride(var) == 1), None)
        if rows == [across] and _is_matrix(scalars, rows[0], depth) and lane.size <= _FEW_ROWS:
            copied[0] = True
        elif across and volume([*rows, *depth]) <= _MOST_COPIES * scalars.args[0].numel:
            scalars = packer.pack(kernel, scalars, across, LINE)
    reused = volume(rows) >= _OFTEN or (_is_frozen(vectors) and not kernel.frozen)
    if not _in_vectors(vectors, lane, depth, target.width) or (reused and _sparse(vectors, depth, panel)):
        if _is_matrix(vectors, lane, depth) and _copying_pays(kernel, vectors, volume(rows), target):
            copied[1] = True
        else:
            # A source that joins several axes, as a flattened image does, would be scattered over panels lane by lane.
            is_joined = any(part.args[1].stride(lane) is None for part in loads([vectors])) and not _is_frozen(vectors)
            whole = is_joined and lane.size * volume(depth) <= target.cache // 16
            vectors = packer.pack(
                kernel, vectors, lane, -(-lane.size // LINE) * LINE if whole else panel, _held_in(vectors)
            )
    core = Contraction(depth, (scalars, vectors), lane, tile, (copied[0], copied[1]))
    return join_loops(replace(kernel, core=core), only_depth=True)


def _held_in(value: Scalar) -> torch.dtype:
    """Weights of 16 bits that are packed once stay so, and are widened as they are read."""
    own = value.args[0].dtype if value.op == "load" else value.args[1] if value.op == "narrow" else None
    return own if own in (torch.float16, torch.bfloat16) and _is_frozen(value) else torch.float32


def tile_products(steps: Sequence[Step], target: Target) -> list[Step]:
    packer = Packer()
    for step in steps:
        if isinstance(step, Kernel) and isinstance(step.core, Contraction) and not step.core.packing:
            step = _tile(step, packer, target)
        packer.steps.append(step)
    return packer.steps
