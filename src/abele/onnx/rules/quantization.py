"""Integers that stand for real numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.onnx import integers
from abele.onnx.checks import axis_of
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import torch_dtype
from abele.onnx.integers import Bytes, are_bytes
from abele.onnx.registry import lowers, microsoft
from abele.onnx.rules.windows import Window, convolve_bytes
from abele.onnx.unsigned import signed
from abele.ops.formats import exact_product


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the tensor, for each index of an axis or for each block, made to broadcast to `x`."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    axis = axis_of(axis, x.dim())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return parameter.reshape(-1, *[1] * (x.dim() - axis - 1))


def saturated(x: Tensor, zero: Tensor | int, dtype: torch.dtype) -> Tensor:
    return (x.float().round() + zero).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@lowers("QuantizeLinear", unsigned=True)
@microsoft("QuantizeLinear", unsigned=True)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = torch_dtype(output_dtype) if output_dtype else torch.uint8 if zero is None else zero.dtype
    working = torch_dtype(precision) if precision else scale.dtype
    steps = x.to(working) / _spread(scale, x, axis, block_size).to(working)
    return saturated(steps, 0 if zero is None else _spread(signed(zero), x, axis, block_size), dtype)


@lowers("DequantizeLinear", pure=False)  # Folding would put floats in the place of narrow weights.
@microsoft("DequantizeLinear", pure=False)
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    steps = x.float() if zero is None else x.float() - _spread(zero, x, axis, block_size)
    return (steps * _spread(scale, x, axis, block_size)).to(torch_dtype(output_dtype) if output_dtype else scale.dtype)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.min().clamp_max(0), x.max().clamp_min(0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = saturated(-low / scale, 0, torch.uint8)
    return saturated(x / scale, zero, torch.uint8), scale, zero


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """In float32, which every device can multiply."""
    if zero is None:
        return x.float()
    return x.float() - (zero if zero.dim() > 1 else _spread(zero, x, axis))


@lowers("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None, *, call: NodeContext
) -> Tensor:
    if a.shape[-1] != b.shape[max(b.dim() - 2, 0)]:
        raise AbeleError(f"The shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied.")
    has_one_zero = a_zero is None or a_zero.numel() == 1
    if b.dim() == 2 and are_bytes(a, b) and has_one_zero and (b_zero is None or b_zero.dim() < 2):
        return integers.product(Bytes.of(call, a, a_zero, False), Bytes.of(call, b, b_zero, True))
    return exact_product(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@lowers("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    *,
    call: NodeContext,
) -> Tensor:
    a_scale = a_scale.unsqueeze(-1) if a_scale.dim() == 1 and a_scale.numel() > 1 else a_scale
    sums = matmul_integer(a, b, a_zero, b_zero, call=call)
    return saturated(sums.float() * (a_scale * b_scale / scale), zero, zero.dtype)


@lowers("ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    call: NodeContext,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    if (
        x.dtype not in integers.BYTES
        or weight.dtype not in integers.BYTES
        or (x_zero is not None and x_zero.numel() > 1)
    ):
        raise AbeleError("The input and the weights must be int8 or uint8, and the input has one zero point.")
    window = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    image, filters = Bytes.of(call, x, x_zero, False), Bytes.of(call, weight, weight_zero, True)
    return convolve_bytes(image, filters, window, group, True)


@lowers("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    call: NodeContext,
    **window: Any,
) -> Tensor:
    sums = conv_integer(x, weight, x_zero, weight_zero, call=call, **window)
    sums = sums if bias is None else sums + _spread(bias, sums, 1)
    return saturated(sums.float() * (x_scale * _spread(weight_scale, sums, 1) / scale), zero, zero.dtype)
