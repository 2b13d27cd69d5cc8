"""Two-dimensional convolutions with one filter for each channel, by the kernels of `emit/depthwise.h`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from abele.backends.native.blocking import pieces
from abele.backends.native.lowering.reductions import reduce
from abele.backends.native.tensor import Handwritten, Tensor, in_memory, move_axis, reshape

if TYPE_CHECKING:
    from abele.backends.native.lowering.convolution import Window

#: The points of a band, and the longest line of one. Both bound what a task keeps on its thread's stack.
_BAND, _LONGEST_LINE = 2400, 512
_FEWEST_CHANNELS, _LONGEST_SIDE = 8, 12
#: With fewer taps, a convolution gains more from being fused with what follows it.
MANY_TAPS = 16


def fits(x: Tensor, groups: int, outputs: int, windows: Sequence["Window"]) -> bool:
    """`x` is padded, with its channels last in memory."""
    if not x.shape[1] == groups == outputs >= _FEWEST_CHANNELS or len(windows) != 2 or x.shape[3] > _LONGEST_LINE:
        return False
    return all(w.dilation == 1 and w.size <= _LONGEST_SIDE and w.stride == windows[0].stride for w in windows)


def _kernel(function: str, x: Tensor, other: Tensor, windows: Sequence["Window"], counts: Sequence[int]) -> Tensor:
    (batch, channels), (down, across), stride = x.shape[:2], (w.size for w in windows), windows[0].stride
    band = pieces(counts[0], max((_BAND // x.shape[3] - down) // stride + 1, down // stride, 1))
    bands, products = -(-counts[0] // band), batch * channels * math.prod(counts) * down * across
    shape = (batch, *counts, channels) if function == "depthwise" else (batch * bands, down, across, channels)
    return Handwritten(
        "depthwise.h",
        function,
        (*counts, channels, down, across, stride, band),
        vectors=[move_axis(x, 1, -1), other],
        results=[(shape, torch.float32)],
        tasks=batch * bands * -(-channels // 16),
        cycles=products / 12 + x.numel / 4,
        flops=2 * products,
    ).results[0]


def convolve(x: Tensor, filters: Tensor, windows: Sequence["Window"], counts: Sequence[int]) -> Tensor:
    taps = move_axis(reshape(filters, [filters.shape[0], *filters.shape[3:]]), 0, -1)
    return move_axis(_kernel("depthwise", x, in_memory(taps, range(3)), windows, counts), -1, 1)


def weight_gradient(x: Tensor, grad: Tensor, windows: Sequence["Window"]) -> Tensor:
    parts = _kernel("depthwise_filters", x, move_axis(grad, 1, -1), windows, grad.shape[2:])
    return move_axis(reduce(parts, [0]), -1, 0)
