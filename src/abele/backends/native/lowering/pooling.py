"""Pooling and nearest-neighbour upsampling of images."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from abele.backends.native.index import Index
from abele.backends.native.lowering.convolution import Window, channels_last, padded, slide, windows_of
from abele.backends.native.lowering.reductions import mean, reduce
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.scalar import COMPUTED_AS, Scalar, const, position
from abele.backends.native.tensor import Map, Point, Tensor, cast, in_memory, pointwise, reshape, view
from abele.ir import TensorSpec

#: A window's elements are written out one by one, up to this many.
_LARGEST_WINDOW = 49


def _windows(x: Tensor, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *_: Any) -> Any:
    require(x.ndim == 4 and x.dtype.is_floating_point and x.numel < 2**31)
    windows = windows_of(size, stride or size, padding, dilation, rank=2)
    require(math.prod(window.size for window in windows) <= _LARGEST_WINDOW)
    return windows


@lowers(aten.max_pool2d_with_indices.default)
def _max_pool(outs: list[TensorSpec], x: Tensor, *settings: Any) -> list[Tensor]:
    windows, shape = _windows(x, *settings), outs[0].shape
    require(all(window.dilation == 1 for window in windows))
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


@lowers(aten.max_pool2d_with_indices_backward.default)
def _max_pool_backward(out: TensorSpec, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    windows, indices = _windows(x, *settings), settings[-1]
    require(all(window.dilation == 1 for window in windows))
    grad = in_memory(grad, channels_last(x))

    def share(element: Point, window: Point) -> Scalar:
        chosen = indices.at(window).to(torch.int32).eq(position(element[2] * x.shape[3] + element[3]))
        return chosen.where(grad.at(window), 0)

    return _gather_windows(x, [grad, indices], windows, share)


def _average(x: Tensor, size: Any, stride: Any = (), padding: Any = (0,), *settings: Any) -> tuple[Any, int]:
    ceil, count_padding, divisor = [*settings, *[False, True, None][len(settings) :]][:3]
    require(not ceil and (count_padding or not any(padding)))
    windows = _windows(x, size, stride, padding)
    return windows, divisor or math.prod(window.size for window in windows)


@lowers(aten.avg_pool2d.default)
def _avg_pool(out: TensorSpec, x: Tensor, *settings: Any) -> Tensor:
    windows, divisor = _average(x, *settings)
    patches = slide(padded(x, windows, out.shape[2:]), windows, out.shape[2:])
    return pointwise(lambda v: v / divisor, reshape(reduce(patches, [4, 5]), out.shape))


@lowers(aten.avg_pool2d_backward.default)
def _avg_pool_backward(out: TensorSpec, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    windows, divisor = _average(x, *settings)
    shares = in_memory(pointwise(lambda g: g / divisor, grad), channels_last(x))
    return _gather_windows(x, [shares], windows, lambda _, window: shares.at(window))


def _blocks(fine: Tensor, coarse: Sequence[int]) -> Tensor:
    """`fine` as `[batch, channels, rows, block height, columns, block width]`."""
    require(fine.ndim == 4 and fine.shape[2] % coarse[2] == 0 and fine.shape[3] % coarse[3] == 0)
    return reshape(fine, [*coarse[:3], fine.shape[2] // coarse[2], coarse[3], fine.shape[3] // coarse[3]])


def _enlarge(x: Tensor, shape: Sequence[int], scales: Sequence[float | None] = (None, None)) -> Tensor:
    require(x.ndim == 4 and shape[2] % x.shape[2] == 0 and shape[3] % x.shape[3] == 0)
    height, width = shape[2] // x.shape[2], shape[3] // x.shape[3]
    require(all(scale in (None, factor) for scale, factor in zip(scales, (height, width), strict=False)))
    return view(x, shape, lambda i: [*i[:2], i[2] // height, i[3] // width])


@lowers(aten._adaptive_avg_pool2d.default)
def _adaptive_avg_pool(out: TensorSpec, x: Tensor, size: Any) -> Tensor:
    return reshape(mean(_blocks(x, out.shape), [3, 5]), out.shape)


@lowers(aten._adaptive_avg_pool2d_backward.default)
def _adaptive_avg_pool_backward(out: TensorSpec, grad: Tensor, x: Tensor) -> Tensor:
    return _enlarge(pointwise(lambda g: g / (x.numel // grad.numel), grad), x.shape)


@lowers(aten.upsample_nearest2d.default)
def _upsample(out: TensorSpec, x: Tensor, size: Any, *scales: float | None) -> Tensor:
    require(_doubles(x.shape, out.shape))
    return cast(_enlarge(x, out.shape, scales), out.dtype)


@lowers(aten.upsample_nearest2d_backward.default)
def _upsample_backward(out: TensorSpec, grad: Tensor, size: Any, input_size: Any, *scales: float | None) -> Tensor:
    require(_doubles(out.shape, grad.shape))
    blocks = _blocks(grad, out.shape)
    require(all(scale in (None, factor) for scale, factor in zip(scales, blocks.shape[3::2], strict=False)))
    return reshape(reduce(blocks, [3, 5]), out.shape)


def _doubles(small: Sequence[int], large: Sequence[int]) -> bool:
    """Torch finds the nearest element in floating point, which is exact for these factors."""
    return all(b / a in (1, 2, 4, 8, 16) for a, b in zip(small[2:], large[2:], strict=True))
