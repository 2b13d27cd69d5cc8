"""Ops that copy boxes of a tensor: rolling, padding with its own elements, and cutting it into patches."""

import itertools
import math
from collections.abc import Iterator, Sequence

from abele.backends.native.lowering.convolution import Window, slide, windows_of
from abele.backends.native.lowering.reductions import reduce
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.scalar import COMPUTED_AS
from abele.backends.native.tensor import (
    Assembly,
    Piece,
    Point,
    Tensor,
    along,
    crop,
    expand,
    from_boxes,
    full,
    move_axis,
    pad,
    permute,
    reshape,
    within,
)
from abele.ir import TensorSpec

#: A range of an axis of the result, and the range of the source that fills it. One element may fill it all.
Run = tuple[range, range]
Box = tuple[Sequence[range], Tensor]
#: Each box is a kernel.
_MOST_BOXES = 64


def _boxes(runs: Sequence[Sequence[Run]]) -> Iterator[tuple[list[range], list[range]]]:
    runs = [[run for run in axis if run[0]] for axis in runs]
    require(math.prod(map(len, runs)) <= _MOST_BOXES)
    for box in itertools.product(*runs):
        yield [into for into, _ in box], [source for _, source in box]


def _copied(x: Tensor, shape: Sequence[int], runs: Sequence[Sequence[Run]]) -> Tensor:
    return from_boxes(shape, x.dtype, [(into, expand(crop(x, part), map(len, into))) for into, part in _boxes(runs)])


def _summed(base: Tensor, boxes: Sequence[Box]) -> Tensor:
    """`base`, with each value added to its box."""
    require(base.dtype.is_floating_point)

    def piece(ranges: Sequence[range], value: Tensor) -> Piece:
        return Piece(value, lambda index: within(ranges, index), accumulate="add")

    pieces = [Piece(base, lambda index: index), *itertools.starmap(piece, boxes)]
    return Assembly(base.shape, COMPUTED_AS[base.dtype], pieces, disjoint=False)


@lowers(aten.roll.default)
def _roll(out: TensorSpec, x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Tensor:
    if not axes or not x.ndim:
        x, axes = reshape(x, [x.numel]), [0]
    require(len(shifts) == len(axes))
    runs = []
    for axis, size in enumerate(x.shape):
        shift = sum(shift for shift, a in zip(shifts, axes, strict=True) if a % x.ndim == axis) % size
        runs.append([(range(shift, size), range(size - shift)), (range(shift), range(size - shift, size))])
    return reshape(_copied(x, x.shape, runs), out.shape)


def _margin_runs(shape: Sequence[int], margins: Sequence[int], reflects: bool) -> list[list[Run]]:
    """The first run of each axis is its middle."""
    pairs = [(0, 0)] * (len(shape) - len(margins) // 2) + list(zip(margins[::2], margins[1::2], strict=True))[::-1]
    runs = []
    for size, (before, after) in zip(shape, pairs, strict=True):
        kept = range(max(-before, 0), size + min(after, 0))
        require(kept and (not reflects or max(before, after) < size))
        middle = range(max(before, 0), max(before, 0) + len(kept))
        left = range(before, 0, -1) if reflects else range(1)
        right = range(size - 2, size - 2 - after, -1) if reflects else range(size - 1, size)
        runs.append([(middle, kept), (range(before), left), (range(middle.stop, middle.stop + after), right)])
    return runs


def _padding(name: str, reflects: bool) -> None:
    @lowers(getattr(aten, name).default)
    def forward(out: TensorSpec, x: Tensor, margins: Sequence[int]) -> Tensor:
        return _copied(x, out.shape, _margin_runs(x.shape, margins, reflects))

    @lowers(getattr(aten, name + "_backward").default)
    def backward(out: TensorSpec, grad: Tensor, x: Tensor, margins: Sequence[int]) -> Tensor:
        middle, *borders = (
            (part, reduce(crop(grad, into), [axis for axis, span in enumerate(part) if len(span) == 1]))
            for into, part in _boxes(_margin_runs(x.shape, margins, reflects))
        )
        return _summed(middle[1] if middle[1].shape == x.shape else from_boxes(x.shape, x.dtype, [middle]), borders)


for _rank in (1, 2, 3):
    _padding(f"reflection_pad{_rank}d", reflects=True)
    _padding(f"replication_pad{_rank}d", reflects=False)


def _counts(sizes: Sequence[int], windows: Sequence[Window]) -> list[int]:
    return [(size + 2 * w.padding - w.reach(1)) // w.stride + 1 for size, w in zip(sizes, windows, strict=True)]


def _folded(patches: Tensor, axis: int, size: int, window: Window) -> Tensor:
    """Add up overlapping windows, which are counted along `axis` and whose elements lie along the last."""
    count, shape = patches.shape[axis], [*patches.shape[:axis], size, *patches.shape[axis + 1 : -1]]
    # As many elements of each window as its stride can be added at once, since they do not meet.
    together = window.stride if window.dilation == 1 else 1
    require(window.size <= together * _MOST_BOXES and patches.dtype.is_floating_point)

    def piece(first: int) -> Piece:
        def target(i: Point) -> Point:
            return [*i[:axis], i[axis] * window.stride + (i[-1] + first) * window.dilation, *i[axis + 1 : -1]]

        elements = range(first, min(first + together, window.size))
        return Piece(crop(patches, along(patches.shape, -1, elements)), target, accumulate="add")

    require(window.reach(count) <= size)
    pieces = [Piece(full(shape, 0, patches.dtype), lambda index: index), *map(piece, range(0, window.size, together))]
    return Assembly(shape, COMPUTED_AS[patches.dtype], pieces, disjoint=False)


@lowers(aten.unfold_backward.default)
def _unfold_backward(out: TensorSpec, grad: Tensor, shape: Sequence[int], axis: int, size: int, step: int) -> Tensor:
    require(out.shape)
    return _folded(grad, axis % len(out.shape), out.shape[axis], Window(size, step, 0, 1))


@lowers(aten.im2col.default)
def _unfold_image(
    out: TensorSpec,
    x: Tensor,
    size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    windows, x = windows_of(size, stride, padding, dilation, rank=2), reshape(x, [1, *x.shape][-4:])
    patches = slide(pad(x, [(w.padding, w.padding) for w in windows]), windows, _counts(x.shape[2:], windows))
    return reshape(permute(patches, [0, 1, 4, 5, 2, 3]), out.shape)


@lowers(aten.col2im.default)
def _fold_image(
    out: TensorSpec,
    x: Tensor,
    sizes: Sequence[int],
    size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    rows, columns = windows = windows_of(size, stride, padding, dilation, rank=2)
    x = reshape(x, [math.prod(out.shape[:-2]), rows.size, columns.size, *_counts(sizes, windows)])
    x = _folded(move_axis(x, 1, -1), 2, sizes[0] + 2 * rows.padding, rows)
    x = _folded(move_axis(x, 1, -1), 2, sizes[1] + 2 * columns.padding, columns)
    return reshape(pad(x, [(-w.padding, -w.padding) for w in windows]), out.shape)
