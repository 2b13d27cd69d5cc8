"""Resizing. Along each axis in turn, an element of the result is a weighted sum of those that a table names."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from abele.backends.native.index import Index
from abele.backends.native.lowering.reductions import reduce
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.lowering.shapes import known
from abele.backends.native.scalar import COMPUTED_AS, Scalar
from abele.backends.native.tensor import Map, Point, Tensor, in_memory, reshape, view
from abele.ir import TensorSpec

#: Up to this many terms are written out one by one.
_MOST_UNROLLED = 10
#: With this many channels, vectors run along them.
_ENOUGH_CHANNELS = 4


class Taps(NamedTuple):
    """For each element along an axis of the result, a column of terms. A position of -1 stands for no term."""

    positions: torch.Tensor
    weights: torch.Tensor | None = None

    def transposed(self, size: int) -> "Taps":
        """Those of the gradient, for a source of `size` elements."""
        columns, terms = (self.positions.T >= 0).nonzero().unbind(1)
        sources, order = self.positions[terms, columns].sort(stable=True)
        counts = sources.bincount(minlength=size)
        places = torch.arange(len(sources)) - (counts.cumsum(0) - counts)[sources], sources
        positions = torch.full((max(int(counts.max()), 1), size), -1).index_put_(places, columns[order])
        if self.weights is None:
            return Taps(positions)
        weights = self.weights.expand(self.positions.shape)[terms, columns][order]
        return Taps(positions, weights.new_zeros(positions.shape).index_put_(places, weights))


def spans(starts: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """The positions from each start to its end."""
    positions = starts + torch.arange(int((ends - starts).max()))[:, None]
    return positions.where(positions < ends, -1)


def layout(x: Tensor, rank: int) -> list[int]:
    """The order in memory that suits looking up positions along the last `rank` axes."""
    channels, order = x.ndim - rank - 1, list(range(x.ndim))
    return [*order[:channels], *order[channels + 1 :], channels] if x.shape[channels] >= _ENOUGH_CHANNELS else order


def resample(x: Tensor, tables: Sequence[Taps | None]) -> Tensor:
    """Apply a table to each of the last axes."""
    order = layout(x, len(tables))
    by_axis = {axis: taps for axis, taps in enumerate(tables, x.ndim - len(tables)) if taps}
    # Looking up along the last axis may cost most, so that is done when the tensor is smallest.
    growth = {axis: taps.positions.shape[1] / x.shape[axis] for axis, taps in by_axis.items()} | {x.ndim - 1: 1}
    for axis in sorted(by_axis, key=growth.__getitem__):
        x = _along(in_memory(x, order), axis, by_axis[axis], order)
    return x


def _along(x: Tensor, axis: int, taps: Taps, order: Sequence[int]) -> Tensor:
    require(x.shape[axis] < 2**31)
    (count, size), has_gaps = taps.positions.shape, bool((taps.positions < 0).any())
    positions = known(taps.positions.int())
    weights = [] if taps.weights is None else [known(taps.weights.to(x.dtype).expand(count, size))]
    shape, sources = [*x.shape[:axis], size, *x.shape[axis + 1 :]], [x, positions, *weights]

    def term(row: Index, index: Point) -> Scalar:
        where = positions.at([row, index[axis]])
        value = x.at([*index[:axis], where.as_index(x.shape[axis]), *index[axis + 1 :]])
        value = (where >= 0).where(value, 0) if has_gaps else value
        return value * weights[0].at([row, index[axis]]) if weights else value

    def summed(index: Point) -> Scalar:
        return functools.reduce(operator.add, (term(Index.of(row), index) for row in range(count)))

    if count <= _MOST_UNROLLED:
        return Map(shape, x.dtype, sources, summed, repeats=True, order=order)
    terms = Map([count, *shape], x.dtype, sources, lambda index: term(index[0], index[1:]), repeats=True)
    return reshape(reduce(terms, [0]), shape)


def resample_gradient(grad: Tensor, shape: Sequence[int], tables: Sequence[Taps | None]) -> Tensor:
    sizes = shape[-len(tables) :]
    return resample(grad, [taps and taps.transposed(size) for taps, size in zip(tables, sizes, strict=True)])


def enlarge(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeat each element, to a shape whose sizes are multiples of those of `x`."""
    factors = [large // small for large, small in zip(shape, x.shape, strict=True)]
    return view(x, shape, lambda index: [i // factor for i, factor in zip(index, factors, strict=True)])


def block_sums(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of `enlarge`."""
    split = [n for large, small in zip(x.shape, shape, strict=True) for n in (small, large // small)]
    return reshape(reduce(reshape(x, split), range(1, len(split), 2)), shape)


class _Axis(NamedTuple):
    size: int
    new_size: int
    factor: float | None
    aligned: bool
    #: The type in which torch works out positions. Its rounding decides which element is nearest.
    dtype: torch.dtype

    @property
    def step(self) -> torch.Tensor:
        if self.aligned:
            return torch.tensor(self.size - 1, dtype=self.dtype) / max(self.new_size - 1, 1) * (self.new_size > 1)
        if self.factor:
            return torch.tensor(1 / self.factor, dtype=self.dtype)
        return torch.tensor(self.size, dtype=self.dtype) / self.new_size

    def scaled(self, shift: float, back: float = 0) -> torch.Tensor:
        """`(i + shift) * step - back` for each element of the result, rounded once."""
        return ((torch.arange(self.new_size, dtype=torch.float64) + shift) * self.step.double() - back).to(self.dtype)

    @property
    def centres(self) -> torch.Tensor:
        return self.scaled(0) if self.aligned else self.scaled(0.5, 0.5)


def _nearest(axis: _Axis, shift: float = 0) -> Taps:
    positions = axis._replace(dtype=torch.float32).scaled(shift).long().clamp(max=axis.size - 1)
    exact = axis.scaled(shift).float().long().clamp(max=axis.size - 1)
    doubles = not shift and axis.new_size == 2 * axis.size
    halved = torch.arange(axis.new_size) // 2
    require(positions.equal(halved if doubles else exact), "torch's kernels disagree on which element is nearest")
    return Taps(positions[None])


def _linear(axis: _Axis) -> Taps:
    centres = axis.centres.clamp(min=0)
    first = centres.long().clamp(max=axis.size - 1)
    share = (centres - first).clamp(0, 1)
    return Taps(torch.stack([first, (first + 1).clamp(max=axis.size - 1)]), torch.stack([1 - share, share]))


def _cubic_weights(distance: torch.Tensor, a: float) -> torch.Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near.where(distance < 1, (((distance - 5) * distance + 8) * distance - 4) * a * (distance < 2))


def _cubic(axis: _Axis) -> Taps:
    first, offsets = axis.centres.floor().long().clamp(max=axis.size - 1), torch.arange(-1, 3)[:, None]
    distances = ((axis.centres - first).clamp(0, 1).double() - offsets).abs()
    return Taps((first + offsets).clamp(0, axis.size - 1), _cubic_weights(distances, -0.75))


def _antialiased(axis: _Axis, reach: int) -> Taps:
    """A linear or cubic filter, which reaches 1 or 2 elements, stretched to the step."""
    stretch, centres = max(float(axis.step), 1), axis.scaled(0.5).double()
    starts, ends = ((centres + side * reach * stretch + 0.5).long().clamp(0, axis.size) for side in (-1, 1))
    require((starts < ends).all())
    positions = spans(starts, ends)
    distances = (positions + 0.5 - centres).abs() / stretch
    weights = ((1 - distances).clamp(min=0) if reach == 1 else _cubic_weights(distances, -0.5)) * (positions >= 0)
    totals = weights.sum(0)
    return Taps(positions, weights / totals.where(totals != 0, 1))


def _upsampling(name: str, table: Callable[[_Axis], Taps], blends: bool = True) -> None:
    def tables(x: Any, result: Any, rank: int, settings: Sequence[Any]) -> list[Taps | None]:
        require(x.dtype.is_floating_point or (x.dtype == torch.uint8 and not blends))
        aligned, *factors = settings if blends else (False, *settings)
        dtype = torch.promote_types(COMPUTED_AS[x.dtype], torch.float32)
        sizes = zip(x.shape[2:], result.shape[2:], [*factors, *[None] * rank][:rank], strict=True)
        axes = [_Axis(*each, aligned, dtype) for each in sizes]
        require(all(axis.size != axis.new_size or axis.factor in (None, 1) for axis in axes))
        return [None if axis.size == axis.new_size else table(axis) for axis in axes]

    def only_repeats(found: Sequence[Taps | None], shape: Sequence[int]) -> bool:
        return not blends and all(
            not taps or taps.positions[0].equal(torch.arange(size).repeat_interleave(taps.positions.shape[1] // size))
            for taps, size in zip(found, shape[2:], strict=True)
        )

    @lowers(getattr(aten, name).default)
    def forward(out: TensorSpec, x: Tensor, size: Sequence[int], *settings: object) -> Tensor:
        found = tables(x, out, len(size), settings)
        return enlarge(x, out.shape) if only_repeats(found, x.shape) else resample(x, found)

    @lowers(getattr(aten, name + "_backward").default)
    def backward(out: TensorSpec, grad: Tensor, size: Sequence[int], _: object, *settings: object) -> Tensor:
        found = tables(out, grad, len(size), settings)
        if only_repeats(found, out.shape):
            return block_sums(grad, out.shape)
        return resample_gradient(grad, out.shape, found)


for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _upsampling(f"upsample_nearest{_rank}d", _nearest, blends=False)
    _upsampling(f"_upsample_nearest_exact{_rank}d", functools.partial(_nearest, shift=0.5), blends=False)
    _upsampling(f"upsample_{_linear_name}{_rank}d", _linear)
_upsampling("upsample_bicubic2d", _cubic)
_upsampling("_upsample_bilinear2d_aa", functools.partial(_antialiased, reach=1))
_upsampling("_upsample_bicubic2d_aa", functools.partial(_antialiased, reach=2))
