"""Pooling. Small windows over batches of images are written out, and all others are looked up in tables."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from abele.backends.native.index import Index, strides_of
from abele.backends.native.lowering.convolution import Window, channels_last, padded, slide, windows_of
from abele.backends.native.lowering.indexing import added_at
from abele.backends.native.lowering.reductions import reduce
from abele.backends.native.lowering.registry import Rule, aten, lowers, require
from abele.backends.native.lowering.resampling import (
    Taps,
    block_sums,
    enlarge,
    layout,
    resample,
    resample_gradient,
    spans,
)
from abele.backends.native.lowering.shapes import known
from abele.backends.native.scalar import COMPUTED_AS, Scalar, const, position
from abele.backends.native.tensor import Map, Point, Tensor, full, in_memory, pointwise, reshape
from abele.ir import TensorSpec

#: A window's elements are written out one by one, up to this many.
_LARGEST_WINDOW = 49


def _windows(rank: int, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *_: Any) -> Any:
    return windows_of(size, stride or size, padding, dilation, rank=rank)


def _are_small(x: Tensor, windows: Sequence[Window]) -> bool:
    is_image = (x.ndim, len(windows)) == (4, 2) and x.dtype.is_floating_point and x.numel < 2**31
    return is_image and math.prod(w.size for w in windows) <= _LARGEST_WINDOW and all(w.dilation == 1 for w in windows)


def _covered(window: Window, size: int, count: int) -> torch.Tensor:
    """The positions in each of `count` windows, with -1 for padding."""
    positions = torch.arange(count) * window.stride + torch.arange(window.size)[:, None] * window.dilation
    positions -= window.padding
    return positions.where((positions >= 0) & (positions < size), -1)


def _adaptive(size: int, count: int) -> torch.Tensor:
    return spans(torch.arange(count) * size // count, -(-torch.arange(1, count + 1) * size // count))


def _largest(x: Tensor, tables: Sequence[torch.Tensor]) -> list[Tensor]:
    """The largest element of each window, and its position: that of the last NaN, or else of the first such element."""
    rank = len(tables)
    sizes, x = x.shape[-rank:], in_memory(x, layout(x, rank))
    require(math.prod(sizes) < 2**31 and all((table >= 0).any(0).all() for table in tables))
    # To look at an element twice does no harm.
    lookups = [known(table.where(table >= 0, table.amax(0)).int()) for table in tables]
    result = [*x.shape[:-rank], *(table.shape[1] for table in tables)]
    shape = [*(len(table) for table in tables), *result]

    def places(index: Point) -> list[Scalar]:
        return [lookup.at([index[axis], index[axis - rank]]) for axis, lookup in enumerate(lookups)]

    def value(index: Point) -> Scalar:
        return x.at([*index[rank:-rank], *map(Scalar.as_index, places(index), sizes)])

    best = reshape(reduce(Map(shape, x.dtype, [x, *lookups], value, repeats=True), range(rank), "max"), result)

    def claim(index: Point) -> Scalar:
        first, *rest = map(operator.mul, places(index), strides_of(sizes))
        where, v = sum(rest, first), value(index)
        return v.ne(v).where(where, v.eq(best.at(index[rank:])).where(~where, -(2**31)))

    claims = reduce(Map(shape, torch.int32, [x, best, *lookups], claim, repeats=True), range(rank), "max")
    return [best, reshape(pointwise(lambda c: (c < 0).where(~c, c), claims), result)]


def _to_largest(out: TensorSpec, grad: Tensor, indices: Tensor, rank: int) -> Tensor:
    planes = math.prod(out.shape[:-rank])
    grad, indices = (reshape(x, [planes, grad.numel // planes]) for x in (grad, indices))
    return reshape(added_at(full([planes, out.numel // planes], 0, out.dtype), 1, indices, grad), out.shape)


def _max_pool(rank: int, outs: list[TensorSpec], x: Tensor, *settings: object) -> list[Tensor]:
    windows, shape = _windows(rank, *settings), outs[0].shape
    if not _are_small(x, windows):
        return _largest(x, list(map(_covered, windows, x.shape[-rank:], shape[-rank:])))
    patches = slide(padded(x, windows, shape[2:], -math.inf), windows, shape[2:])

    def search(index: Point) -> tuple[Scalar, Scalar]:
        top, left = (i * w.stride - w.padding for i, w in zip(index[2:], windows, strict=True))
        best = const(-math.inf, COMPUTED_AS[x.dtype])
        where = position(top.clamp(x.shape[2]) * x.shape[3] + left.clamp(x.shape[3]))
        for row, column in itertools.product(*(range(window.size) for window in windows)):
            value = patches.at([*index, Index.of(row), Index.of(column)])
            better = (value > best) | value.ne(value)
            best = better.where(value, best)
            where = better.where(position((top + row) * x.shape[3] + left + column), where)
        return best, where

    order = channels_last(x)
    return [
        Map(shape, x.dtype, [patches], lambda index: search(index)[0], order=order),
        Map(shape, torch.int32, [patches], lambda index: search(index)[1], order=order),
    ]


def _gather_windows(
    x: Tensor, sources: Sequence[Tensor], windows: Sequence[Window], share: Callable[[Point, Point], Scalar]
) -> Tensor:
    """For each element of `x`, the sum of `share(element, window)` over the windows that hold it."""

    def summed(index: Point) -> Scalar:
        by_axis = []
        for i, window, count in zip(index[2:], windows, sources[0].shape[2:], strict=True):
            shifted = i + window.padding
            candidates = [shifted // window.stride - back for back in range(-(-window.size // window.stride))]
            by_axis.append(
                [(c.clamp(count), _holds(c, count, shifted - c * window.stride, window)) for c in candidates]
            )
        parts = [
            (row_holds & column_holds).where(share(index, [*index[:2], row, column]), 0)
            for (row, row_holds), (column, column_holds) in itertools.product(*by_axis)
        ]
        return sum(parts[1:], parts[0])

    return Map(x.shape, COMPUTED_AS[x.dtype], sources, summed, repeats=True)


def _holds(candidate: Index, count: int, offset: Index, window: Window) -> Scalar:
    return (position(candidate) >= 0) & (position(candidate) < count) & (position(offset) < window.size)


def _max_pool_backward(rank: int, out: TensorSpec, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    windows, indices = _windows(rank, *settings), settings[-1]
    if not _are_small(x, windows):
        return _to_largest(out, grad, indices, rank)
    grad = in_memory(grad, channels_last(x))

    def share(element: Point, window: Point) -> Scalar:
        chosen = indices.at(window).to(torch.int32).eq(position(element[2] * x.shape[3] + element[3]))
        return chosen.where(grad.at(window), 0)

    return _gather_windows(x, [grad, indices], windows, share)


class _Average:
    def __init__(self, rank: int, x: Tensor, shape: Sequence[int], *settings: Any) -> None:
        require(x.dtype.is_floating_point)
        self.windows, self._sizes, self._counts = _windows(rank, *settings[:3]), x.shape[-rank:], shape[-rank:]
        defaults: list[Any] = [False, True, None]
        ceil, self._counts_padding, self._given = [*settings[3:], *defaults[len(settings[3:]) :]]
        self.divisor = self._given or math.prod(window.size for window in self.windows)
        is_even = not ceil and (self._counts_padding or not any(window.padding for window in self.windows))
        self.is_plain = is_even and _are_small(x, self.windows)

    def tables(self) -> list[Taps]:
        tables: list[Taps] = []
        for window, size, count in zip(self.windows, self._sizes, self._counts, strict=True):
            counted = positions = _covered(window, size, count)
            if self._counts_padding:
                counted = _covered(window._replace(padding=0), size + 2 * window.padding, count)
            divisors = torch.tensor(1 if tables else self._given) if self._given else (counted >= 0).sum(0).clamp(min=1)
            tables.append(Taps(positions, 1 / divisors.double()))
        return tables


def _avg_pool(rank: int, out: TensorSpec, x: Tensor, *settings: object) -> Tensor:
    pool = _Average(rank, x, out.shape, *settings)
    if not pool.is_plain:
        return resample(x, pool.tables())
    patches = slide(padded(x, pool.windows, out.shape[2:]), pool.windows, out.shape[2:])
    return pointwise(lambda v: v / pool.divisor, reshape(reduce(patches, [4, 5]), out.shape))


def _avg_pool_backward(rank: int, out: TensorSpec, grad: Tensor, x: Tensor, *settings: object) -> Tensor:
    pool = _Average(rank, x, grad.shape, *settings)
    if not pool.is_plain:
        return resample_gradient(grad, x.shape, pool.tables())
    shares = in_memory(pointwise(lambda g: g / pool.divisor, grad), channels_last(x))
    return _gather_windows(x, [shares], pool.windows, lambda _, window: shares.at(window))


def _adaptive_means(rank: int, x: Tensor, shape: Sequence[int]) -> list[Taps] | None:
    """`None` if the windows are equal blocks."""
    require(x.dtype.is_floating_point)
    if not any(map(operator.mod, x.shape, shape)):
        return None
    return [Taps(table, 1 / (table >= 0).sum(0).double()) for table in map(_adaptive, x.shape[-rank:], shape[-rank:])]


def _adaptive_avg_pool(rank: int, out: TensorSpec, x: Tensor, size: Sequence[int]) -> Tensor:
    if tables := _adaptive_means(rank, x, out.shape):
        return resample(x, tables)
    return pointwise(lambda v: v / (x.numel // out.numel), block_sums(x, out.shape))


def _adaptive_avg_pool_backward(rank: int, out: TensorSpec, grad: Tensor, x: Tensor) -> Tensor:
    if tables := _adaptive_means(rank, x, grad.shape):
        return resample_gradient(grad, x.shape, tables)
    return enlarge(pointwise(lambda g: g / (x.numel // grad.numel), grad), x.shape)


def _adaptive_max_pool(rank: int, outs: list[TensorSpec], x: Tensor, size: Sequence[int]) -> list[Tensor]:
    return _largest(x, list(map(_adaptive, x.shape[-rank:], outs[0].shape[-rank:])))


def _adaptive_max_pool_backward(rank: int, out: TensorSpec, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _to_largest(out, grad, indices, rank)


def _pool(name: str, *rules: Rule) -> None:
    """The rules of the op and of its gradient take the rank first."""
    for rank, (suffix, rule) in itertools.product((2, 3), zip(("", "_backward"), rules, strict=True)):
        lowers(getattr(aten, name.format(rank) + suffix).default)(lambda *args, r=rank, f=rule: f(r, *args))


_pool("max_pool{}d_with_indices", _max_pool, _max_pool_backward)
_pool("avg_pool{}d", _avg_pool, _avg_pool_backward)
_pool("_adaptive_avg_pool{}d", _adaptive_avg_pool, _adaptive_avg_pool_backward)
_pool("adaptive_max_pool{}d", _adaptive_max_pool, _adaptive_max_pool_backward)
