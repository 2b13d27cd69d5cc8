"""Sorting, the largest elements, and searches in what is sorted."""

import torch

from abele.backends.native.lowering.elementwise import common_dtype
from abele.backends.native.lowering.indexing import picked
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.lowering.shapes import as_rows, from_rows
from abele.backends.native.scalar import COMPUTED_AS, Scalar
from abele.backends.native.tensor import Handwritten, Tensor, cast, full, pointwise, reshape
from abele.ir import TensorSpec

#: As `Ordering` in sorting.h.
_STABLE, _UNSTABLE, _LEAST_IN_ORDER, _LEAST = range(4)
#: From this length on, torch sorts a vector of integers upwards by radix, which is stable.
_RADIX_LENGTH = 32768
#: Each task has a workspace, so there are no more than this.
_MOST_TASKS = 128


def _keys(x: Tensor, descending: bool) -> Tensor:
    """Integers in the order of `x`. NaN is the largest number, and the two zeros are equal."""
    dtype = torch.int64 if COMPUTED_AS[x.dtype].itemsize == 8 else torch.int32
    top = torch.iinfo(dtype).max

    def key(value: Scalar) -> Scalar:
        if value.dtype.is_floating_point:
            bits = (value + 0.0).bits()
            value = value.ne(value).where(top, (bits < 0).where(bits ^ top, bits))
        return ~value.to(dtype) if descending else value.to(dtype)

    return pointwise(key, x, dtype=dtype)


def _ranked(x: Tensor, axis: int, count: int | None, descending: bool, how: int) -> list[Tensor]:
    """The first `count` elements in order, and their positions."""
    rows = as_rows(x, axis)
    keys, (height, length) = _keys(rows, descending), rows.shape
    require(length < 2**31)
    count, tasks = count or length, min(height, _MOST_TASKS)
    room = tasks * length * (keys.dtype.itemsize // 4) * (2 if how == _STABLE else 1)
    kernel = Handwritten(
        "sorting.h",
        "rank_rows",
        [how, height, length, count, tasks],
        vectors=[keys],
        results=[((height, count), torch.int32), ((room,), torch.int64)],
        tasks=tasks,
        cycles=x.numel * (3 if count * 64 <= length else 25),
    )
    positions = from_rows(kernel.results[0], x.shape, axis)
    return [picked(x, axis % x.ndim, positions) if x.ndim else x, positions]


@lowers(aten.sort.default, aten.sort.stable)
def _sort(
    outs: list[TensorSpec], x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False
) -> list[Tensor]:
    by_radix = x.ndim == 1 and x.numel >= _RADIX_LENGTH and not (descending or x.dtype.is_floating_point)
    return _ranked(x, dim, None, descending, _STABLE if stable or by_radix else _UNSTABLE)


@lowers(aten.topk.default)
def topk(
    outs: list[TensorSpec], x: Tensor, count: int, axis: int = -1, largest: bool = True, in_order: bool = True
) -> list[Tensor]:
    require(x.dtype != torch.bool)
    return _ranked(x, axis, count, largest, _LEAST_IN_ORDER if in_order else _LEAST)


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search(
    out: TensorSpec,
    edges: Tensor,
    x: Tensor | float,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    **_: object,
) -> Tensor:
    """A binary search, with every element at the same step."""
    require(edges.ndim and sorter is None and side in (None, "right", *["left"] * (not right)))
    dtype, right = common_dtype(edges, x), right or side == "right"
    edges, x = as_rows(cast(edges, dtype), -1), cast(x, dtype) if isinstance(x, Tensor) else full((), x, dtype)
    require(edges.shape[1] < 2**30)
    x = reshape(x, [edges.shape[0], x.numel // edges.shape[0]])
    low, high = (full(x.shape, bound, torch.int32) for bound in (0, edges.shape[1]))

    def passes(edge: Scalar, value: Scalar, start: Scalar, end: Scalar) -> Scalar:
        return ~(edge > value if right else edge >= value) & (start < end)

    for _step in range(edges.shape[1].bit_length()):
        middle = pointwise(lambda start, end: (start + end).binary("shift_right", 1), low, high)
        onwards = pointwise(passes, picked(edges, 1, middle), x, low, high, dtype=torch.bool)
        low = pointwise(lambda start, half, on: on.where(half + 1, start), low, middle, onwards)
        high = pointwise(lambda end, half, on: on.where(end, half), high, middle, onwards)
    return reshape(low, out.shape)


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(out: TensorSpec, x: Tensor | float, edges: Tensor, **options: object) -> Tensor:
    require(edges.ndim == 1)
    return _search(out, edges, x, **options)
