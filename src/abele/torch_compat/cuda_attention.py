"""Torch's fused kernels for attention on a GPU, each with its gradient, which needs what that very kernel saved.

They are called as `scaled_dot_product_attention` and its autograd formulas call them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
#: The query, the key, the value, and a mask in their dtype with four axes.
Operands = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Settings(NamedTuple):
    chance: float
    causal: bool
    scale: float | None


class Kernel(NamedTuple):
    name: str
    #: Gives the result, and then what the gradient needs.
    forward: Callable[[Operands, Settings], Sequence[Tensor]]
    #: Takes the result's gradient, and all that `forward` took and gave.
    backward: Callable[[Tensor, Operands, Settings, Sequence[Tensor]], Sequence[Tensor]]
    #: Whether several heads may share a key and a value.
    shares_heads: bool = True
    #: Whether the seed of its dropout always lies on the GPU. If not, both directions must be in one CUDA graph.
    keeps_seed: bool = True

    def takes(self, operands: Operands, settings: Settings) -> bool:
        """Torch's own opinion, which knows the GPU, the libraries' versions and the user's `sdpa_kernel`."""
        query, key, value, mask = operands
        query, key, value = (x.detach().requires_grad_() for x in (query, key, value))
        shares = query.shape[1] != key.shape[1]
        with torch.enable_grad():
            call = torch.backends.cuda.SDPAParams(query, key, value, mask, settings.chance, settings.causal, shares)
            return getattr(torch.backends.cuda, f"can_use_{self.name}_attention")(call)


def _cudnn(operands: Operands, settings: Settings) -> Sequence[Tensor]:
    found = aten._scaled_dot_product_cudnn_attention.default(*operands, True, *settings[:2], scale=settings.scale)
    return found[0], found[1], found[6], found[7]


def _cudnn_backward(grad: Tensor, operands: Operands, settings: Settings, saved: Sequence[Tensor]) -> Sequence[Tensor]:
    return aten._scaled_dot_product_cudnn_attention_backward.default(
        grad, *operands[:3], *saved, operands[3], *_lengths(operands), *settings[:2], scale=settings.scale
    )


def _flash(operands: Operands, settings: Settings) -> Sequence[Tensor]:
    found = aten._scaled_dot_product_flash_attention.default(*operands[:3], *settings[:2], scale=settings.scale)
    return found[0], found[1], found[6], found[7]


def _flash_backward(grad: Tensor, operands: Operands, settings: Settings, saved: Sequence[Tensor]) -> Sequence[Tensor]:
    return aten._scaled_dot_product_flash_attention_backward.default(
        grad, *operands[:3], *saved[:2], *_lengths(operands), *settings[:2], *saved[2:], scale=settings.scale
    )


def _lengths(operands: Operands) -> tuple[None, None, int, int]:
    """All sequences are equally long, so there are no tables of where they start."""
    return None, None, operands[0].shape[2], operands[1].shape[2]


def _with_aligned_mask(operands: Operands) -> Operands:
    query, key, value, mask = operands
    if mask is None:
        return operands
    if spare := -key.shape[2] % 8:
        mask = torch.nn.functional.pad(mask, (0, spare))[..., :-spare]
    return query, key, value, mask.expand(*query.shape[:3], key.shape[2])


def _efficient(operands: Operands, settings: Settings) -> Sequence[Tensor]:
    found = aten._scaled_dot_product_efficient_attention.default(
        *_with_aligned_mask(operands), True, *settings[:2], scale=settings.scale
    )
    return found if settings.chance else found[:2]


def _efficient_backward(
    grad: Tensor, operands: Operands, settings: Settings, saved: Sequence[Tensor]
) -> Sequence[Tensor]:
    seeds = saved[2:] or [grad.new_empty((), dtype=torch.int64)] * 2  # Without dropout they are not read.
    chance, causal, scale = settings
    return aten._scaled_dot_product_efficient_attention_backward.default(
        grad, *_with_aligned_mask(operands), *saved[:2], *seeds, chance, [True, True, True, False], causal, scale=scale
    )[:3]


#: The fastest first.
KERNELS = (
    Kernel("cudnn", _cudnn, _cudnn_backward),
    Kernel("flash", _flash, _flash_backward),
    Kernel("efficient", _efficient, _efficient_backward, shares_heads=False, keeps_seed=False),
)
