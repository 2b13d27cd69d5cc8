"""What keeps float16 training alive: loss scaling and stochastic rounding."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from abele.ir import Tensors
from abele.optim.spec import AutoScale

LOSS_SCALING = "hyper/loss_scaling"
FACTOR = "optimizer/loss_scale_factor"
COUNTER = "optimizer/loss_scale_counter"
#: Counts of small and of large gradient elements. They are accumulated and reduced like a weight's gradient.
HISTOGRAM = "abele/histogram"

_HALF = torch.finfo(torch.float16)
#: Automatic scaling stays within this factor of 1, far from the ends of float32.
_WIDEST = 2.0**64
_EXPONENT_BITS = 0x7F800000


def loss_scale(slots: Mapping[str, Tensor], limit: float | None) -> Tensor:
    """What the loss is multiplied by. `limit` is the most that the loss's dtype holds."""
    scale = slots[LOSS_SCALING] * slots[FACTOR] if FACTOR in slots else slots[LOSS_SCALING]
    return scale if limit is None else scale.clamp(max=limit)


def histogram(gradients: Iterable[Tensor], settings: AutoScale) -> Tensor:
    """How many elements lie below the bin edge, and how many do not."""
    edge = settings.bin_edge * _HALF.max
    total, small = 0, []
    for gradient in gradients:
        total += gradient.numel()
        small.append((gradient.float().abs() < edge).sum())
    below = torch.stack(small).sum()
    return torch.stack([below, total - below]).float()


def next_scale(
    slots: Mapping[str, Tensor], counts: Tensor, finite: Tensor, settings: AutoScale, limit: float | None
) -> Tensors:
    """The automatic scale's state after an update. An overflow halves the scale without waiting for the period."""
    factor, counter = slots[FACTOR], slots[COUNTER]
    scale = slots[LOSS_SCALING] * factor
    due = counter % settings.period == 0
    crowded = counts[1] > settings.threshold * counts.sum()
    lower = ((due & crowded) | ~finite) & (scale > 1 / _WIDEST)
    higher = due & ~crowded & finite & (scale * 2 <= (limit or _WIDEST))
    return {FACTOR: torch.where(lower, factor / 2, torch.where(higher, factor * 2, factor)), COUNTER: counter + 1}


def round_stochastically(x: Tensor, noise: Tensor) -> Tensor:
    """One of the two float16 neighbours of each element, so chosen that the expected result is `x`."""
    size = x.float().abs().clamp(_HALF.smallest_normal, _HALF.max)
    spacing = (size.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) * _HALF.eps
    steps = x / spacing
    below = steps.floor()
    return (torch.where(noise < steps - below, below + 1, below) * spacing).half()
