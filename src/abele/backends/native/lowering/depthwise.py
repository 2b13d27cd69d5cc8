"""Convolutions along one or two axes with one filter for each channel, by the kernels of `emit/depthwise.h`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from abele.backends.native import target
from abele.backends.native.blocking import pieces
from abele.backends.native.lowering.reductions import reduce
from abele.backends.native.tensor import Assembly, Handwritten, Tensor, in_memory, move_axis, reshape

if TYPE_CHECKING:
    from abele.backends.native.lowering.convolution import Window

#: The most rows and columns of the result that a task has, and the most points of its lines, which lie on the stack.
_MOST_ROWS, _MOST_COLUMNS, _MOST_POINTS = 40, 128, 1200
#: Tasks repeat the rows that their windows share, so they are cut shorter only if threads could not share them evenly.
_FEWEST_ROWS, _MANY_TASKS = 7, 15
_FEWEST_CHANNELS = 8


class _Axis(NamedTuple):
    """As `Axis` in the header."""

    size: int
    windows: int
    taps: int
    stride: int
    dilation: int
    before: int
    part: int

    @property
    def parts(self) -> int:
        return -(-self.windows // self.part)


def fits(x: Tensor, groups: int, outputs: int, windows: Sequence["Window"]) -> bool:
    if not x.shape[1] == groups == outputs >= _FEWEST_CHANNELS or len(windows) > 2:
        return False
    return math.prod(window.reach(1) for window in windows[:-1]) * windows[-1].reach(16) <= _MOST_POINTS


def _panel(channels: int) -> int:
    """Three vectors leave registers for the most points. A narrow panel is slower, and a wide one may be part empty."""
    costs = {48: 50, 64: 70, 32: 36, 16: 24} if target.host().width == 16 else {16: 1}
    return min(costs, key=lambda width: -(-channels // width) * costs[width])


def _without_padding(x: Tensor) -> tuple[Tensor, list[int]]:
    """What lies within any zeros that the model has put around the image, and where that starts."""
    if isinstance(x, Assembly) and len(x.boxes) == 1:
        ((ranges, inner),) = x.boxes
        if inner.shape[:2] == x.shape[:2] and inner.dtype == x.dtype and all(span.step == 1 for span in ranges):
            return inner, [span.start for span in ranges[2:]]
    return x, [0] * (x.ndim - 2)


def _as_images(x: Tensor) -> Tensor:
    """`[batch, rows, columns, channels]`, from any batch of lines or of images."""
    last = in_memory(move_axis(x, 1, -1), range(x.ndim))
    return reshape(last, [x.shape[0], *[1] * (4 - x.ndim), *last.shape[1:]])


def _kernel(x: Tensor, other: Tensor, windows: Sequence["Window"], counts: Sequence[int], is_forward: bool) -> Tensor:
    (x, starts), (batch, channels), columns = _without_padding(x), x.shape[:2], _panel(x.shape[1])
    axes = [
        _Axis(size, count, w.size, w.stride, w.dilation, w.padding + start, count)
        for size, count, w, start in zip(x.shape[2:], counts, windows, starts, strict=True)
    ]
    down, across = [_Axis(1, 1, 1, 1, 1, 0, 1), *axes][-2:]
    room = _MOST_POINTS // ((down.taps - 1) * down.dilation + 1) - windows[-1].reach(1)
    across = across._replace(part=pieces(across.windows, min(room // across.stride + 1, _MOST_COLUMNS)))
    others, bands = batch * across.parts * -(-channels // columns), 1
    while down.windows > bands * _MOST_ROWS or (
        down.windows >= 2 * bands * _FEWEST_ROWS and others * bands in (2, *range(1, _MANY_TASKS, 2))
    ):
        bands *= 2
    down = down._replace(part=-(-down.windows // bands))
    products = batch * channels * math.prod(counts) * down.taps * across.taps
    shape = (
        (batch, down.windows, across.windows) if is_forward else (batch * down.parts * across.parts, *_taps(windows))
    )
    return Handwritten(
        "blocks.h depthwise.h",
        "depthwise" if is_forward else "depthwise_filters",
        (*(f"Axis<{', '.join(map(str, axis))}>" for axis in (down, across)), channels, columns),
        vectors=[_as_images(x), other],
        results=[((*shape, channels), torch.float32)],
        tasks=others * down.parts,
        cycles=products / 12 + x.numel / 4,
        flops=2 * products,
        puts=is_forward,
        panel=columns * is_forward,
    ).results[0]


def _taps(windows: Sequence["Window"]) -> list[int]:
    return [1, *(window.size for window in windows)][-2:]


def convolve(x: Tensor, filters: Tensor, windows: Sequence["Window"], counts: Sequence[int]) -> Tensor:
    """`filters` has the channels first, and the taps last. The windows' padding may be negative."""
    taps = in_memory(move_axis(reshape(filters, [x.shape[1], *_taps(windows)]), 0, -1), range(3))
    return move_axis(reshape(_kernel(x, taps, windows, counts, True), [x.shape[0], *counts, x.shape[1]]), -1, 1)


def weight_gradient(x: Tensor, grad: Tensor, windows: Sequence["Window"]) -> Tensor:
    parts = _kernel(x, _as_images(grad), windows, grad.shape[2:], False)
    return reshape(move_axis(reduce(parts, [0]), -1, 0), [x.shape[1], 1, *(window.size for window in windows)])
