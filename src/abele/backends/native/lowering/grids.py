"""Sampling images and volumes at the points of a grid."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from abele.backends.native.lowering.reductions import reduce
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.lowering.resampling import layout
from abele.backends.native.lowering.shapes import concatenate
from abele.backends.native.scalar import COMPUTED_AS, Scalar, const
from abele.backends.native.tensor import (
    Assembly,
    Map,
    Piece,
    Point,
    Tensor,
    along,
    crop,
    full,
    in_memory,
    move_axis,
    pointwise,
)
from abele.ir import TensorSpec

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SHAPE = -0.75
#: Vectors run along the channels here, and along the points in torch's kernel for images.
_ENOUGH_CHANNELS, _FEW_POINTS = 8, 256


class _Tap(NamedTuple):
    """One of the elements that each point reads along an axis. Each field is `[batch, *points, 1]`."""

    #: -1 where it is outside.
    position: Tensor
    weight: Tensor
    #: The weight's derivative by the grid's coordinate.
    slope: Tensor


def _brought_inside(x: Scalar, size: int, padding: int, aligned: bool) -> tuple[Scalar, Scalar]:
    """The coordinate that stands for `x`, and its derivative."""
    slope = const(1, x.dtype)
    if padding == _REFLECTION and size > 1:
        edge, period = (0, 2 * size - 2) if aligned else (-0.5, 2 * size)
        distance = (x - edge).unary("abs")
        ahead = distance - (distance / period).unary("trunc") * period
        slope = ((x < edge) ^ (ahead > period - ahead)).where(-slope, slope)
        x = ahead.minimum(period - ahead) + edge
    if padding == _ZEROS:
        return x, slope
    return (x > 0).where(x.minimum(size - 1), 0), ((x > 0) & (x < size - 1)).where(slope, 0)


def _cubic(distance: Scalar, near: bool) -> tuple[Scalar, Scalar]:
    a, d = _CUBIC_SHAPE, distance
    if near:
        return ((a + 2) * d - (a + 3)) * d * d + 1, (3 * (a + 2) * d - 2 * (a + 3)) * d
    return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, (3 * a * d - 10 * a) * d + 8 * a


def _taps(coordinates: Tensor, size: int, mode: int, padding: int, aligned: bool) -> list[_Tap]:
    scale = (size - aligned) / 2

    def tap(coordinate: Scalar, offset: int, field: int) -> Scalar:
        x, slope = (coordinate + 1) * scale - 0.5 * (not aligned), const(1, coordinate.dtype)
        if mode != _CUBIC:
            x, slope = _brought_inside(x, size, padding, aligned)
        start = x.unary("round" if mode == _NEAREST else "floor")
        where, share = start + offset, x - start
        if mode == _CUBIC:
            where = _brought_inside(where, size, padding, aligned)[0]
            weight, slope = _cubic(offset - share if offset > 0 else share - offset, near=offset in (0, 1))
            slope = -slope if offset > 0 else slope
        elif mode == _LINEAR:
            weight, slope = (share, slope) if offset else (1 - share, -slope)
        else:
            weight, slope = const(1, x.dtype), const(0, x.dtype)
        return (((where >= 0) & (where < size)).where(where, -1), weight, slope * scale)[field]

    offsets = {_LINEAR: range(2), _NEAREST: range(1), _CUBIC: range(-1, 3)}[mode]
    dtypes = torch.int32, None, None
    return [_Tap(*(pointwise(tap, coordinates, o, f, dtype=t) for f, t in enumerate(dtypes))) for o in offsets]


class _Sampler:
    """Its tensors have their channels last."""

    def __init__(self, x: Tensor, grid: Tensor, *settings: Any) -> None:
        rank = x.ndim - 2
        require(x.dtype == grid.dtype and x.dtype.is_floating_point and max(x.shape[2:]) <= 2**24)
        require(rank == 2 or settings[0] != _CUBIC)
        self.x, self.dtype = move_axis(in_memory(x, layout(x, rank)), 1, -1), COMPUTED_AS[x.dtype]
        is_quick = rank > 2 or x.shape[1] >= _ENOUGH_CHANNELS or grid.numel <= 2 * _FEW_POINTS
        require(is_quick, "torch's kernel is faster for so few channels")
        self.shape = [*grid.shape[:-1], x.shape[1]]
        columns = [crop(grid, along(grid.shape, -1, range(axis, axis + 1))) for axis in reversed(range(rank))]
        taps = [_taps(column, size, *settings) for column, size in zip(columns, x.shape[2:], strict=True)]
        self.corners = list(itertools.product(*taps))

    def locate(self, corner: Sequence[_Tap], index: Point) -> Point:
        sizes = self.x.shape[1:-1]
        found = (_at(tap.position, index).as_index(size) for tap, size in zip(corner, sizes, strict=True))
        return [index[0], *found, index[-1]]

    def weighted(self, corner: Sequence[_Tap], index: Point, value: Scalar, by: int | None = None) -> Scalar:
        """`value` times the corner's weight, or its derivative `by` one axis."""
        inside = functools.reduce(operator.and_, (_at(tap.position, index) >= 0 for tap in corner))
        return inside.where(value, 0) * functools.reduce(operator.mul, (_at(f, index) for f in _factors(corner, by)))

    def sample(self, by: int | None = None) -> Tensor:
        def summed(index: Point) -> Scalar:
            terms = (self.weighted(c, index, self.x.at(self.locate(c, index)), by) for c in self.corners)
            return functools.reduce(operator.add, terms)

        sources = dict.fromkeys(source for corner in self.corners for source in _needs(corner, by))
        return Map(self.shape, self.dtype, [self.x, *sources], summed, repeats=True)

    def spread(self, grad: Tensor) -> Tensor:
        def piece(corner: Sequence[_Tap]) -> Piece:
            sources = [grad, *_needs(corner, None)]
            value = Map(self.shape, self.dtype, sources, lambda i: self.weighted(corner, i, grad.at(i)), repeats=True)
            return Piece(value, functools.partial(self.locate, corner), [tap.position for tap in corner], "add")

        zeros = Piece(full(self.x.shape, 0, self.dtype), lambda index: index)
        return Assembly(self.x.shape, self.dtype, [zeros, *map(piece, self.corners)], disjoint=False)


def _at(field: Tensor, index: Point) -> Scalar:
    return field.at([*index[:-1], index[-1] * 0])


def _factors(corner: Sequence[_Tap], by: int | None) -> list[Tensor]:
    return [tap.slope if axis == by else tap.weight for axis, tap in enumerate(corner)]


def _needs(corner: Sequence[_Tap], by: int | None) -> list[Tensor]:
    return [*(tap.position for tap in corner), *_factors(corner, by)]


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _sample(out: TensorSpec, x: Tensor, grid: Tensor, *settings: object) -> Tensor:
    return in_memory(move_axis(_Sampler(x, grid, *settings).sample(), -1, 1), layout(x, x.ndim - 2))


@lowers(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def _sample_backward(
    outs: list[TensorSpec | None], grad: Tensor, x: Tensor, grid: Tensor, *settings: object
) -> list[Tensor]:
    sampler = _Sampler(x, grid, *settings[:3])
    grad = move_axis(in_memory(grad, layout(x, x.ndim - 2)), 1, -1)
    slopes = [reduce(pointwise(operator.mul, sampler.sample(axis), grad), [-1]) for axis in range(x.ndim - 2)]
    return [move_axis(sampler.spread(grad), -1, 1), concatenate(slopes[::-1], -1)]
