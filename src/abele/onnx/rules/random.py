"""Ops that draw random numbers, all from the session's one stream."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.onnx.checks import dtype_name, scalar, spaced
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import checked_shape, torch_dtype
from abele.onnx.registry import Verbatim, graphcore, lowers


def _refuse_seed(seed: float | None) -> None:
    if seed is not None:
        raise AbeleError("Optional seed attribute is not supported. Use session::setRandomSeed instead.")


def _draw(
    call: NodeContext,
    function: Callable[..., Tensor],
    shape: list[int] | tuple[int, ...],
    dtype: torch.dtype,
    scale: float,
    shift: float,
    seed: float | None,
) -> Tensor:
    _refuse_seed(seed)
    if not dtype.is_floating_point:
        raise AbeleError(f"Unsupported data type requested: {dtype_name(dtype)}. The op draws floats.")
    if dtype == torch.float64:
        call.needs_later_opset("Unsupported data type requested. The data type DOUBLE is not supported in Poplar.")
    numbers = function(checked_shape(shape), dtype=torch.promote_types(dtype, torch.float32))
    return (numbers * scale + shift).to(dtype)


@lowers("RandomNormal", pure=False)
def normal(
    *,
    call: NodeContext,
    shape: list[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _draw(call, torch.randn, shape, torch_dtype(dtype), scale, mean, seed)


@lowers("RandomNormalLike", pure=False, unsigned=True)
def normal_like(
    x: Tensor, *, call: NodeContext, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return _draw(call, torch.randn, x.shape, torch_dtype(dtype) if dtype else x.dtype, scale, mean, seed)


@lowers("RandomUniform", pure=False)
def uniform(
    *,
    call: NodeContext,
    shape: list[int],
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    return _draw(call, torch.rand, shape, torch_dtype(dtype), high - low, low, seed)


@lowers("RandomUniformLike", pure=False, unsigned=True)
def uniform_like(
    x: Tensor, *, call: NodeContext, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Tensor:
    return _draw(call, torch.rand, x.shape, torch_dtype(dtype) if dtype else x.dtype, high - low, low, seed)


@lowers("Bernoulli", pure=False)
def bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    _refuse_seed(seed)
    return (torch.rand(x.shape, device=x.device) < x).to(torch_dtype(dtype) if dtype else x.dtype)


@lowers("Multinomial", pure=False)
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    _refuse_seed(seed)
    checked_shape([len(logits), sample_size])
    return torch.multinomial(logits.detach().float().softmax(1), sample_size, replacement=True).to(torch_dtype(dtype))


def _check_ratio(ratio: float) -> None:
    if not 0 <= ratio < 1:
        raise AbeleError(f"ratio value {ratio:g} is not valid. Please use a value in the interval [0,1)")


def _drop(x: Tensor, ratio: Tensor | float, shape: Sequence[int], active: bool) -> tuple[Tensor, Tensor]:
    if not active or (not isinstance(ratio, Tensor) and ratio == 0):
        return x, torch.ones_like(x, dtype=torch.bool)
    mask = torch.rand(shape, device=x.device) >= ratio
    return torch.where(mask, x * (1 / (1 - ratio)), 0), mask


@lowers("Dropout", pure=False)
def dropout_while_training(
    x: Tensor, *, call: NodeContext, ratio: float = 0.5, is_test: int = 0
) -> tuple[Tensor, Tensor]:
    """Up to opset 11 the kind of session decides whether anything is dropped, whatever `is_test` says."""
    _check_ratio(ratio)
    return _drop(x, ratio, x.shape, call.settings.training)


@lowers("Dropout", since=12, fixed=["ratio", "training"], pure=False)
def dropout(
    x: Tensor, ratio: Any = None, training: Any = None, *, call: NodeContext, seed: float | None = None
) -> tuple[Tensor, Tensor]:
    known = 0.5 if ratio is None else call.as_python(ratio)
    if known is not None:
        _check_ratio(ratio := scalar(known))
    active = False if training is None else call.as_python(training)
    if active is None:
        ratio, active = training.reshape(()) * ratio, True
    if scalar(active) and known != 0:
        _refuse_seed(seed)
    return _drop(x, ratio, x.shape, bool(scalar(active)))


@graphcore("ShapedDropout", pure=False)
def shaped_dropout(x: Tensor, *, call: NodeContext, shape: list[int], ratio: float = 0.5) -> Tensor:
    _check_ratio(ratio)
    if len(shape) > x.dim() or any(m not in (1, n) for m, n in zip(reversed(shape), reversed(x.shape), strict=False)):
        raise Verbatim(
            f"ShapedDropout: incompatible input tensor and dropout shape. {call.node} has the shape {spaced(shape)}, "
            f"which does not broadcast to the input's {spaced(x.shape)}."
        )
    return _drop(x, ratio, shape, call.settings.training)[0]
