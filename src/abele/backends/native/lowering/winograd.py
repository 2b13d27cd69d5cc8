"""3x3 convolutions and their gradients by Winograd's F(2x2, 3x3), which takes 16 multiplications for 36.

It serves where there are too few points for `large_tiles.py`, and for the filters' gradient.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from abele.backends.native.index import Index
from abele.backends.native.lowering.products import contract
from abele.backends.native.scalar import Scalar
from abele.backends.native.tensor import (
    Map,
    Point,
    Tensor,
    crop,
    from_boxes,
    in_memory,
    move_axis,
    pad,
    permute,
    reshape,
)

if TYPE_CHECKING:
    from abele.backends.native.lowering.convolution import Window

Matrix = Sequence[Sequence[float]]
_INPUTS = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
_FILTERS = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
_OUTPUTS = ((1, 1, 1, 0), (0, 1, -1, -1))
_FILTERS_BACKWARD, _OUTPUTS_BACKWARD = (tuple(zip(*matrix, strict=True)) for matrix in (_FILTERS, _OUTPUTS))
#: With fewer channels the transforms cost more than they save. Changing filters need more tiles to pay for theirs.
_FEWEST_CHANNELS, _FEWEST_TILES, _FEWEST_TILES_CHANGING = 48, 32, 128


def _combined(factors: Sequence[float], element: Callable[[int], Scalar]) -> Scalar:
    """The sum of the elements times their factors, with one multiplication for each size of factor."""
    parts = []
    for size in sorted({abs(factor) for factor in factors} - {0}):
        added, taken = ([element(i) for i, f in enumerate(factors) if f == sign * size] for sign in (1, -1))
        first = functools.reduce(operator.add, added) if added else -taken.pop()
        parts.append(functools.reduce(operator.sub, taken, first) * size)
    return functools.reduce(operator.add, parts)


def _transformed(
    source: Tensor, shape: Sequence[int], locate: Callable[[Point, int, int], Point], by: Matrix, order: Sequence[int]
) -> Tensor:
    """`[rows, columns, *shape]`: `by * square * by.T`, for a square of `source` at each point of `shape`."""

    def element(row: int, column: int) -> Tensor:
        def compute(index: Point) -> Scalar:
            return _combined(by[row], lambda r: _combined(by[column], lambda c: source.at(locate(index[2:], r, c))))

        return Map([1, 1, *shape], torch.float32, [source], compute, repeats=True)

    cells = itertools.product(range(len(by)), repeat=2)
    boxes = [([range(r, r + 1), range(c, c + 1), *map(range, shape)], element(r, c)) for r, c in cells]
    return from_boxes([len(by), len(by), *shape], torch.float32, boxes, order=order)


def fits(groups: int, windows: Sequence["Window"]) -> bool:
    are_plain = all((w.size, w.stride, w.dilation) == (3, 1, 1) and w.padding <= 2 for w in windows)
    return groups == 1 and len(windows) == 2 and are_plain


def pays(x: Tensor, weight: Tensor, counts: Sequence[int]) -> bool:
    if min(weight.shape[:2]) < _FEWEST_CHANNELS or min(counts) < 4:
        return False
    tiles = x.shape[0] * (counts[0] // 2) * (counts[1] // 2)
    return tiles >= (_FEWEST_TILES if weight.frozen else _FEWEST_TILES_CHANGING)


def _tiles(x: Tensor, padding: Sequence[int], counts: Sequence[int], by: Matrix) -> Tensor:
    """`[4, 4, batch, tiles down, tiles across, channels]`, from squares that lie two apart."""
    x = pad(x, [(before, before + count % 2) for before, count in zip(padding, counts, strict=True)], 0, [0, 2, 3, 1])

    def in_tile(i: Point, row: int, column: int) -> Point:
        return [i[0], i[3], i[1] * 2 + row, i[2] * 2 + column]

    shape = [x.shape[0], *(-(-count // 2) for count in counts), x.shape[1]]
    return _transformed(x, shape, in_tile, by, range(6))


def _in_products(i: Point, row: int, column: int) -> Point:
    return [Index.of(row), Index.of(column), *i]


def convolve(x: Tensor, weight: Tensor, padding: Sequence[int], counts: Sequence[int], turned: bool) -> Tensor:
    """If `turned`, by the filters that give a convolution's input gradient."""
    weight = in_memory(weight, [0, 2, 3, 1] if turned else [1, 2, 3, 0])

    def in_filter(i: Point, row: int, column: int) -> Point:
        return (
            [*i, Index.of(2 - row), Index.of(2 - column)] if turned else [i[1], i[0], Index.of(row), Index.of(column)]
        )

    sizes = weight.shape[:2] if turned else weight.shape[1::-1]
    left = _tiles(x, padding, counts, _INPUTS)
    products = contract(left, _transformed(weight, sizes, in_filter, _FILTERS, range(4)), 2)
    batch, down, across, outputs = shape = products.shape[2:]
    result = _transformed(products, shape, _in_products, _OUTPUTS, [2, 3, 0, 4, 1, 5])
    result = reshape(permute(result, [2, 5, 3, 0, 4, 1]), [batch, outputs, 2 * down, 2 * across])
    return crop(result, [range(batch), range(outputs), *map(range, counts)])


def weight_gradient(x: Tensor, grad: Tensor, padding: Sequence[int]) -> Tensor:
    counts = grad.shape[2:]
    left, right = _tiles(x, padding, counts, _INPUTS), _tiles(grad, [0, 0], counts, _OUTPUTS_BACKWARD)
    products = contract(move_axis(left, -1, 2), right, 2)
    result = _transformed(products, products.shape[2:], _in_products, _FILTERS_BACKWARD, [2, 0, 1, 3])
    return permute(result, [3, 2, 0, 1])
