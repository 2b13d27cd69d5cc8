"""3x3 convolutions of many points by Winograd's F(4x4, 3x3), which takes 36 multiplications for 144."""

import math
from collections.abc import Sequence

import torch

from abele.backends.native import target
from abele.backends.native.blocking import pieces
from abele.backends.native.tensor import Handwritten, Tensor, in_memory, move_axis, permute

#: With fewer channels the transforms cost more than they save. A task's inputs lie on its thread's stack.
_FEWEST_CHANNELS, _MOST_CHANNELS = 16, 512
#: The filters grow fourfold, and each tile pays a part of reading them, or also of making them if they change.
_FEWEST_TILES, _FEWEST_TILES_CHANGING = 36, 96
#: The most tiles of a task, and the most tiles times channels.
_MOST_TILES, _MOST_INPUTS = 24, 6144
_ENOUGH_TASKS = 16


def _tiles(images: int, counts: Sequence[int]) -> int:
    return images * math.prod(-(-count // 4) for count in counts)


def pays(x: Tensor, weight: Tensor, counts: Sequence[int]) -> bool:
    """For a 3x3 convolution of stride 1, without groups."""
    tiles, is_deep = _tiles(x.shape[0], counts), min(weight.shape[:2]) >= _FEWEST_CHANNELS
    is_full = x.shape[0] * math.prod(counts) >= 0.7 * 16 * tiles
    is_many = tiles >= (_FEWEST_TILES if weight.frozen else _FEWEST_TILES_CHANGING)
    return is_deep and is_full and is_many and x.shape[1] <= _MOST_CHANNELS


def _panel(outputs: int) -> int:
    """The columns of a register tile. A narrow one is slower, and a wide one may be partly empty."""
    widths = (64, 48, 32, 16) if target.host().width == 16 else (16,)
    return min(widths, key=lambda width: -(-outputs // width) * (width + 4))


def convolve(x: Tensor, weight: Tensor, padding: Sequence[int], counts: Sequence[int], turned: bool) -> Tensor:
    """If `turned`, by the filters that give a convolution's input gradient."""
    filters = in_memory(permute(weight, [0, 2, 3, 1] if turned else [1, 2, 3, 0]), range(4))
    (images, channels, *sides), outputs = x.shape, filters.shape[-1]
    tiles, columns = _tiles(images, counts), _panel(outputs)
    panels, each = -(-outputs // columns), 6 * pieces(-(-tiles // 6), min(_MOST_TILES, _MOST_INPUTS // channels) // 6)
    blocks = -(-tiles // each)
    groups = min(panels, -(-_ENOUGH_TASKS // blocks))
    (spread,) = Handwritten(
        "blocks.h winograd.h",
        "winograd_filters",
        (channels, outputs, columns, turned),
        memory=[filters],
        results=[((panels, 36, channels, columns), torch.float32)],
        tasks=panels * channels,
        cycles=filters.numel,
    ).results
    products = 36 * tiles * channels * outputs
    (result,) = Handwritten(
        "blocks.h winograd.h",
        "winograd",
        (images, *counts, groups, *sides, channels, outputs, *padding, each, columns, turned),
        memory=[move_axis(x, 1, -1), filters, spread],
        results=[((images, *counts, outputs), torch.float32)],
        tasks=blocks * groups,
        cycles=products / 14 + 16 * tiles * (channels + outputs),
        flops=2 * products,
        puts=True,
    ).results
    return move_axis(result, -1, 1)
