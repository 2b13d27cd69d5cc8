"""Integers that stand for real numbers."""

from typing import Any

import torch
from torch import Tensor

from abele.onnx.checks import axis_of
from abele.onnx.evaluate import Call
from abele.onnx.files import torch_dtype
from abele.onnx.registry import lowers
from abele.onnx.rules.windows import Ints, conv
from abele.onnx.unsigned import signed


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the tensor, for each index of an axis or for each block, made to broadcast to `x`."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    axis = axis_of(axis, x.dim())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return parameter.reshape(-1, *[1] * (x.dim() - axis - 1))


def _saturate(x: Tensor, zero: Any, dtype: torch.dtype) -> Tensor:
    return (x.float().round() + zero).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@lowers("QuantizeLinear", unsigned=True)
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
    return _saturate(steps, 0 if zero is None else _spread(signed(zero), x, axis, block_size), dtype)


@lowers("DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    steps = x.float() if zero is None else x.float() - _spread(zero, x, axis, block_size)
    return (steps * _spread(scale, x, axis, block_size)).to(torch_dtype(output_dtype) if output_dtype else scale.dtype)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.min().clamp_max(0), x.max().clamp_min(0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = _saturate(-low / scale, 0, torch.uint8)
    return _saturate(x / scale, zero, torch.uint8), scale, zero


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """In float64, whose sums of such products are exact and which every device can multiply."""
    if zero is None:
        return x.double()
    return x.double() - (zero if zero.dim() > 1 else _spread(zero, x, axis))


@lowers("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).int()


@lowers("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    a_scale = a_scale.unsqueeze(-1) if a_scale.dim() == 1 and a_scale.numel() > 1 else a_scale
    return _saturate(matmul_integer(a, b, a_zero, b_zero).float() * (a_scale * b_scale / scale), zero, zero.dtype)


def _integer_convolution(op: str, finish: Any) -> None:
    @lowers(op)
    def rule(
        *inputs: Any,
        call: Call,
        auto_pad: str = "NOTSET",
        dilations: Ints = (),
        group: int = 1,
        kernel_shape: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
    ) -> Tensor:
        def convolve(
            x: Tensor, weight: Tensor, x_zero: Any = None, weight_zero: Any = None, bias: Any = None
        ) -> Tensor:
            operands = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0), None if bias is None else bias.double()
            return conv(
                *operands,
                call=call,
                auto_pad=auto_pad,
                dilations=dilations,
                group=group,
                kernel_shape=kernel_shape,
                pads=pads,
                strides=strides,
            ).int()

        return finish(convolve, *inputs)


def _requantized(convolve: Any, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    sums = convolve(x, weight, x_zero, weight_zero, *bias).float()
    return _saturate(sums * (x_scale * _spread(weight_scale, sums, 1) / scale), zero, zero.dtype)


_integer_convolution("ConvInteger", lambda convolve, *inputs: convolve(*inputs))
_integer_convolution("QLinearConv", _requantized)
