"""Torch's kernels that update many tensors in one call."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

add_all = torch._foreach_add_
scale_all = torch._foreach_mul_
sums = torch._foreach_add


def fused_adam(
    weights: list[Tensor],
    gradients: list[Tensor],
    firsts: list[Tensor],
    seconds: list[Tensor],
    step: Tensor,
    values: dict[str, float],
    decoupled: bool,
) -> None:
    """Adam or AdamW, in place. All tensors are contiguous, and `step` already counts this update."""
    kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
    kernel(
        weights,
        gradients,
        firsts,
        seconds,
        [],
        [step.float()] * len(weights),
        lr=values["lr"],
        beta1=values["beta1"],
        beta2=values["beta2"],
        weight_decay=values["weight_decay"],
        eps=values["eps"],
        amsgrad=False,
        maximize=False,
    )


def times_changed(tensor: Tensor) -> int:
    """A number that rises whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., object]]:
    """All that run around its `step`."""
    own = *optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()
    return [*own, *_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()]
