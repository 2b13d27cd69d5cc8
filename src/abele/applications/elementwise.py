"""Copies, activations, spikes with surrogate gradients, and the moving average of a weight."""

import torch
from torch import Tensor

from abele.errors import AbeleError

Tensors = list[Tensor]


def identity(x: Tensor, **layout: object) -> Tensor:
    """The attributes said how to spread the tensor over an IPU's tiles."""
    return x


def cube(x: Tensor) -> Tensor:
    return x * x * x


def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return torch.where(x < 0, alpha * x, x)


def proxy(value: Tensor, stand_in: Tensor) -> Tensor:
    if value.shape != stand_in.shape:
        raise AbeleError(f"AutogradProxy needs inputs of one shape, not {list(value.shape)}, {list(stand_in.shape)}.")
    return value


def proxy_gradient(grads: Tensors, inputs: Tensors, outputs: Tensors) -> list[Tensor | None]:
    return [None, grads[0].to(inputs[1].dtype)]


# The three spiking ops accepted an `alpha`, and none used it.


def spike(x: Tensor, *, alpha: float = 0.0) -> Tensor:
    return (~(x < 0)).to(x.dtype)


def strict_spike(x: Tensor, *, alpha: float = 0.0) -> Tensor:
    return (x > 0).to(x.dtype)


def heaviside_gradient(grads: Tensors, inputs: Tensors, outputs: Tensors, *, alpha: float = 0.0) -> Tensor:
    return grads[0] * outputs[0]


def fast_sigmoid_gradient(grads: Tensors, inputs: Tensors, outputs: Tensors, *, alpha: float = 0.0) -> Tensor:
    return grads[0] / (1 + inputs[0].abs()) ** 2


def unchanged_gradient(grads: Tensors, inputs: Tensors, outputs: Tensors, *, alpha: float = 0.0) -> Tensor:
    return grads[0]


def moving_average(weight: Tensor, average: Tensor, factor: Tensor) -> Tensor:
    """`factor` is the share of `average` that stays."""
    if weight.shape != average.shape or factor.numel() != 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (weight, average, factor))
        raise AbeleError(f"ExpMovAvg takes a weight, its average of the same shape, and one factor, not {shapes}.")
    wide = torch.promote_types(average.dtype, torch.float32)
    kept = factor.detach().reshape(()).to(wide)
    return average.copy_(kept * average.to(wide) + (1 - kept) * weight.detach().to(wide))
