"""3x3 convolutions by Winograd's F(2x2, 3x3), which takes 16 multiplications for 36.

Larger tiles would save more, but lose precision and let a NaN reach outputs whose windows do not hold it.
"""

import itertools
from collections.abc import Callable, Sequence

import torch

from abele.backends.native.index import Index
from abele.backends.native.lowering.products import contract
from abele.backends.native.scalar import Scalar
from abele.backends.native.tensor import Map, Point, Tensor, crop, from_boxes, in_memory, pad, permute, reshape

Transform = Callable[[Sequence[Scalar]], Sequence[Scalar]]
#: With fewer channels the transforms cost more than they save. Changing filters need more tiles to pay for theirs.
_FEWEST_CHANNELS, _FEWEST_TILES, _FEWEST_TILES_CHANGING = 48, 32, 256


def _inputs(d: Sequence[Scalar]) -> list[Scalar]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _filters(g: Sequence[Scalar]) -> list[Scalar]:
    return [g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]]


def _outputs(m: Sequence[Scalar]) -> list[Scalar]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _transformed(
    source: Tensor,
    shape: Sequence[int],
    locate: Callable[[Point, int, int], Point],
    transform: Transform,
    sides: tuple[int, int],
    order: Sequence[int],
) -> Tensor:
    """`[rows, columns, *shape]`: `transform`, along both axes, of a square of `source` for each point of `shape`."""

    def element(row: int, column: int) -> Tensor:
        def compute(index: Point) -> Scalar:
            square = [[source.at(locate(index[2:], r, c)) for c in range(sides[0])] for r in range(sides[0])]
            return transform([transform(line)[column] for line in square])[row]

        return Map([1, 1, *shape], torch.float32, [source], compute, repeats=True)

    cells = itertools.product(range(sides[1]), repeat=2)
    boxes = [([range(r, r + 1), range(c, c + 1), *map(range, shape)], element(r, c)) for r, c in cells]
    return from_boxes([sides[1], sides[1], *shape], torch.float32, boxes, order=order)


def pays(x: Tensor, weight: Tensor, counts: Sequence[int]) -> bool:
    """For a convolution with no stride, dilation or groups."""
    if weight.shape[2:] != (3, 3) or min(weight.shape[:2]) < _FEWEST_CHANNELS or min(counts) < 4:
        return False
    tiles = x.shape[0] * (counts[0] // 2) * (counts[1] // 2)
    return tiles >= (_FEWEST_TILES if weight.frozen else _FEWEST_TILES_CHANGING)


def convolve(x: Tensor, weight: Tensor, padding: Sequence[int], counts: Sequence[int]) -> Tensor:
    (batch, channels, *_), outputs = x.shape, weight.shape[0]
    tiles = [-(-count // 2) for count in counts]
    x = pad(x, [(before, before + count % 2) for before, count in zip(padding, counts, strict=True)], 0, [0, 2, 3, 1])
    weight = in_memory(weight, [2, 3, 1, 0])

    def in_tile(i: Point, row: int, column: int) -> Point:
        return [i[0], i[3], i[1] * 2 + row, i[2] * 2 + column]

    def in_filter(i: Point, row: int, column: int) -> Point:
        return [i[1], i[0], Index.of(row), Index.of(column)]

    def in_products(i: Point, row: int, column: int) -> Point:
        return [Index.of(row), Index.of(column), *i]

    left = _transformed(x, [batch, *tiles, channels], in_tile, _inputs, (4, 4), range(6))
    right = _transformed(weight, [channels, outputs], in_filter, _filters, (3, 4), range(4))
    products = contract(left, right, 2)
    result = _transformed(products, [batch, *tiles, outputs], in_products, _outputs, (4, 2), [2, 3, 0, 4, 1, 5])
    result = reshape(permute(result, [2, 5, 3, 0, 4, 1]), [batch, outputs, 2 * tiles[0], 2 * tiles[1]])
    return crop(result, [range(batch), range(outputs), *map(range, counts)])
