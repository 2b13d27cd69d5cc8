"""Fourier transforms. ONNX keeps a complex number as two elements of a last axis."""

import numpy as np
import torch
from torch import Tensor

from abele.onnx.checks import StaticFloat, StaticInt, axis_of, scalar
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import checked_shape, torch_dtype
from abele.onnx.registry import lowers


@lowers("DFT", static=["length", "axis"])
def dft(
    x: Tensor,
    length: StaticInt | None = None,
    axis: StaticInt | None = None,
    *,
    call: NodeContext,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    axis = axis_of((1 if call.node.opset < 20 else -2) if axis is None else scalar(axis), x.dim())
    length = None if length is None else checked_shape([scalar(length)])[0]
    return _transform(x, length, axis, inverse, onesided)


def _transform(x: Tensor, length: int | None, axis: int, inverse: int, onesided: int) -> Tensor:
    parts = x.to(torch.promote_types(x.dtype, torch.float32)).unbind(-1)
    signal = parts[0] if len(parts) == 1 else torch.complex(*parts)
    if inverse and onesided:
        return torch.fft.irfft(signal, length, axis).unsqueeze(-1).to(x.dtype)
    spectrum = torch.view_as_real((torch.fft.ifft if inverse else torch.fft.fft)(signal, length, axis).resolve_conj())
    return (spectrum.narrow(axis, 0, spectrum.shape[axis] // 2 + 1) if onesided else spectrum).to(x.dtype)


@lowers("STFT", static=["step", "length"])
def stft(
    x: Tensor, step: StaticInt, window: Tensor | None = None, length: StaticInt | None = None, *, onesided: int = 1
) -> Tensor:
    length = scalar(length) if length is not None else x.shape[1] if window is None else len(window)
    frames = (x if x.dim() == 3 else x.unsqueeze(-1)).unfold(1, length, scalar(step)).transpose(2, 3)
    return _transform(frames if window is None else frames * window[:, None], None, 2, 0, onesided)


@lowers("MelWeightMatrix", static=["bands", "length", "rate", "lowest", "highest"])
def mel_weights(
    bands: StaticInt,
    length: StaticInt,
    rate: StaticInt,
    lowest: StaticFloat,
    highest: StaticFloat,
    *,
    call: NodeContext,
    output_datatype: int = 1,
) -> Tensor:
    """A triangle for each band, which rises from the band below and falls to the one above."""
    bands, length, rate = scalar(bands), scalar(length), scalar(rate)
    checked_shape([length // 2 + 1, bands])
    low, high = (2595 * np.log10(1 + scalar(hertz) / 700) for hertz in (lowest, highest))
    mels = low + np.arange(bands + 2) * (high - low) / (bands + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, centre, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.where(bins < centre, rising, falling).clip(0))
    return call.constant(weights, torch_dtype(output_datatype))
