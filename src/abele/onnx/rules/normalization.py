"""Normalisation layers."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.errors import AbeleError
from abele.onnx.checks import axes_of, axis_of, one_of, spaced
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import torch_dtype
from abele.onnx.registry import graphcore, lowers


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _statistics(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The batch normalised by its own statistics, with its mean and its biased variance."""
    y = torch.native_batch_norm(x, scale, bias, None, None, True, 0.0, epsilon)[0] if x.numel() else x
    variance, mean = torch.var_mean(_precise(x.detach()), [0, *range(2, x.dim())], correction=0)
    return y, mean, variance


def _check_batch_norm(x: Tensor, spatial: int, **parameters: Tensor) -> None:
    expected, part = (x.shape[1:2], "dimension 1") if spatial else (x.shape[1:], "all but the first dimension")
    for name, parameter in parameters.items():
        if parameter.shape != expected:
            raise AbeleError(
                f"expected shape of batch norm input tensor {name} ({spaced(parameter.shape)}) to be "
                f"{spaced(expected)} to match {part} of X ({spaced(x.shape)})"
            )


@lowers("BatchNormalization", updates=["mean", "var"])
@graphcore("BatchNormalization", updates=["mean", "var"])
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    call: NodeContext,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
    training_mode: int = 0,
    unbiased_variance: int = 1,
) -> Tensor | tuple[Tensor, ...]:
    """Before opset 14, a node is in training mode if it has more than one output.

    PopART's running variance is unbiased, even where its own builder sets `unbiased_variance` to 0.
    """
    if x.dim() < 3:
        call.needs_later_opset(f"batch norm requires X to have a rank >= 3. x has rank {x.dim()}.")
    _check_batch_norm(x, spatial, scale=scale, B=bias, mean=mean, var=var)
    flat = x if spatial else x.flatten(1)
    dtype = x.dtype if {p.dtype for p in (scale, bias, mean, var)} == {x.dtype} else _precise(x).dtype
    weight, shift, old_mean, old_var = (p.flatten().to(dtype) for p in (scale, bias, mean.detach(), var.detach()))
    if not (training_mode or call.outputs > 1):
        y = F.batch_norm(flat.to(dtype), old_mean, old_var, weight, shift, eps=epsilon) if x.numel() else x
        return y.to(x.dtype).reshape(x.shape)
    y, batch_mean, batch_var = _statistics(flat.to(dtype), weight, shift, epsilon)
    count = math.prod(flat.shape[:1] + flat.shape[2:])
    if call.legacy and count > 1:
        batch_var = batch_var * (count / (count - 1))
    batch_mean, batch_var = batch_mean.reshape(mean.shape), batch_var.reshape(var.shape)
    new_mean = (momentum * _precise(mean.detach()) + (1 - momentum) * batch_mean).to(mean.dtype)
    new_var = (momentum * _precise(var.detach()) + (1 - momentum) * batch_var).to(var.dtype)
    if call.settings.training:
        call.update(3, new_mean)
        call.update(4, new_var)
    return y.to(x.dtype).reshape(x.shape), new_mean, new_var, batch_mean.to(mean.dtype), batch_var.to(var.dtype)


def _group_norm(x: Tensor, scale: Tensor, bias: Tensor, groups: int, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    if x.dim() < 2 or groups < 1 or x.shape[1] % groups:
        raise AbeleError(f"The channels of the shape {list(x.shape)} do not divide into {groups} groups.")
    if not scale.numel() == bias.numel() == x.shape[1]:
        raise AbeleError(
            f"The scale and the bias have {scale.numel()} and {bias.numel()} values, not one for each of "
            f"{x.shape[1]} channels."
        )
    scale, bias = (parameter.reshape(x.shape[1]).to(x.dtype) for parameter in (scale, bias))
    sizes = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    return torch.native_group_norm(x.contiguous(), scale, bias, *sizes, groups, epsilon)


@lowers("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _group_norm(x, scale, bias, x.shape[1], epsilon)[0]


@lowers("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    call: NodeContext,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if call.node.opset < 21 and scale.numel() == num_groups:
        scale, bias = (parameter.repeat_interleave(x.shape[1] // num_groups) for parameter in (scale, bias))
    return _group_norm(x, scale, bias, num_groups, epsilon)[0]


@graphcore("GroupNormalization")
def group_norm_with_statistics(
    x: Tensor, scale: Tensor, bias: Tensor, *, call: NodeContext, num_groups: int, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    def regroup(tensor: Tensor, axis: int, parts: tuple[int, int]) -> Tensor:
        if not call.settings.strided_groups:
            return tensor
        return tensor.unflatten(axis, parts).transpose(axis, axis + 1).flatten(axis, axis + 1)

    if x.numel() == 0:
        return x, x.new_zeros(x.shape[0] * num_groups), x.new_zeros(x.shape[0] * num_groups)
    parts = (-1, num_groups)
    y, mean, inverse_deviation = _group_norm(
        regroup(x, 1, parts), regroup(scale, 0, parts), regroup(bias, 0, parts), num_groups, epsilon
    )
    return regroup(y, 1, (num_groups, -1)), *(s.detach().flatten().to(x.dtype) for s in (mean, inverse_deviation))  # type: ignore[return-value]


@lowers("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    shape = x.shape[axis_of(axis, x.dim()) :]
    if all(parameter is None or parameter.shape == shape for parameter in (scale, bias)):
        y, mean, inverse_deviation = torch.native_layer_norm(x, shape, scale, bias, epsilon)
    else:
        y, mean, inverse_deviation = torch.native_layer_norm(x, shape, None, None, epsilon)
        y = y * scale if bias is None else y * scale + bias
    return y, mean.to(torch_dtype(stash_type)), inverse_deviation.to(torch_dtype(stash_type))


@lowers("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis_of(axis, x.dim()) :]), eps=epsilon).to(scale.dtype) * scale


@lowers("LRN")
@graphcore("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if size < 1:
        raise AbeleError(f"LRN requires size to be >= 1. size is {size}")
    squares = F.pad(_precise(x).square().movedim(1, -1), ((size - 1) // 2, size // 2))
    return (x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** beta).to(x.dtype)


@lowers("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, one_of("p", p, (1, 2)), axis_of(axis, x.dim()), keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


@lowers("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    variance, mean = torch.var_mean(_precise(x), axes_of(axes, x.dim()), correction=0, keepdim=True)
    return ((x - mean) / (variance.sqrt() + epsilon)).to(x.dtype)


@graphcore("NormalizeImage")
def normalize_image(image: Tensor, offsets: Tensor, scales: Tensor, *, scale: float = 1.0) -> Tensor:
    """Normalises three channels at the end, and adds a fourth of zeros."""
    if any(tensor.shape[-1:] != (3,) for tensor in (image, offsets, scales)):
        raise AbeleError("The op requires the inner dimension to be 3.")
    if scale <= 0:
        raise AbeleError("scale should be greater than 0.")
    result = (_precise(image) * scale - offsets.flatten()) * scales.flatten()
    return F.pad(result.to(image.dtype if image.is_floating_point() else torch.float16), (0, 1))
