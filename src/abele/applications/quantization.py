"""Rounding to small floating-point formats, and weights packed into four bits."""

from typing import Any

import torch
from torch import Tensor

from abele.errors import AbeleError

#: float16's least normal number, and how many more mantissa bits float32 has.
_LEAST_NORMAL, _SPARE_BITS = 2.0**-14, 13


def simulate(
    x: Tensor, *, exponent_bits: int, mantissa_bits: int, rounding: str, fwd: int, bwd: str, root_path: str = ""
) -> Tensor:
    if not (1 <= exponent_bits <= 5 and 0 <= mantissa_bits <= 10):
        raise AbeleError(
            f"SimulatedQuant takes 1 to 5 exponent bits and 0 to 10 mantissa bits, not {exponent_bits} and "
            f"{mantissa_bits}: its formats lie within float16."
        )
    if rounding not in ("nearest", "stochastic") or bwd not in ("quantise", "ste", "stop"):
        raise AbeleError(
            "SimulatedQuant's rounding is 'nearest' or 'stochastic', and its bwd is 'quantise', 'ste' or 'stop', "
            f"not {rounding!r} and {bwd!r}."
        )
    return _rounded(x, exponent_bits, mantissa_bits, rounding == "stochastic") if fwd else x


def simulate_gradient(
    grads: list[Tensor], inputs: list[Tensor], outputs: list[Tensor], *, bwd: str, fwd: int, **target: Any
) -> Tensor | None:
    return None if bwd == "stop" else simulate(grads[0], fwd=bwd == "quantise", bwd=bwd, **target)


def _rounded(x: Tensor, exponent_bits: int, mantissa_bits: int, stochastic: bool) -> Tensor:
    """By way of float16, as on an IPU. Ties go towards zero, and what is too large becomes the largest number."""
    top = 2 ** (exponent_bits - 1) - 1
    largest, scale = 2.0**top * (2 - 2.0**-mantissa_bits), 2.0 ** max(14 - top, 0)
    # After this the format's subnormal numbers are float16's. Lifted by the least normal one, they keep their spacing.
    magnitude = (x.abs().clamp(max=largest).half().float() / scale).half().float()
    lift = (magnitude < _LEAST_NORMAL) * _LEAST_NORMAL
    step = 2 ** (10 - mantissa_bits)
    nudge = (torch.rand(x.shape, device=x.device) * step).int() if stochastic else (step - 1) // 2
    bits = ((magnitude + lift).view(torch.int32) + nudge * 2**_SPARE_BITS) & -(step << _SPARE_BITS)
    result = ((bits.view(torch.float32) - lift) * scale).to(x.dtype)
    return torch.where(x.isnan(), x, torch.where(x < 0, -result, result))


def decompress(packed: Tensor, scale: Tensor, bias: Tensor, *, root_path: str = "") -> Tensor:
    """Four words hold sixteen values: their lowest four bits give the first four values, and so on up."""
    if packed.dim() != 3 or packed.dtype != torch.int16 or packed.numel() % 4:
        raise AbeleError(
            "GroupQuantizeDecompress takes int16 words of shape [rows, groups, words], a multiple of four in all, "
            f"not {packed.dtype} of shape {list(packed.shape)}."
        )
    rows, groups, words = packed.shape
    for name, tensor in (("scale", scale), ("bias", bias)):
        if tensor.dim() != 3 or tensor.shape[2] != 1:
            raise AbeleError(
                f"GroupQuantizeDecompress needs a {name} of {[rows, groups, 1]}, not {list(tensor.shape)}."
            )
    places = torch.tensor([[1], [16], [256], [4096]], dtype=torch.int32, device=packed.device)
    codes = ((packed.int() & 0xFFFF).reshape(-1, 1, 4) // places) & 15
    return (codes.reshape(rows, groups, 4 * words).to(scale.dtype) * scale + bias).reshape(rows, -1).to(scale.dtype)
