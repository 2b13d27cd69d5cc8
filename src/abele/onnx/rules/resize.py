"""Resize and Upsample. Each axis is a weighted sum of a few neighbours, worked out while compiling."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.onnx.checks import axes_of, one_of
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import checked_shape
from abele.onnx.registry import graphcore, lowers

#: More than the rounding error of a weighted sum of integers.
_SLACK = 1e-6
#: From the sources, and how far rounding may have moved each from a tie, the nearest elements.
ROUNDINGS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x, error: np.ceil(x - 0.5 - error),
    "round_prefer_ceil": lambda x, error: np.floor(x + 0.5 + error),
    "floor": lambda x, _: np.floor(x),
    "ceil": lambda x, _: np.ceil(x),
    "pytorch": lambda x, _: np.floor(x),
}


def _sources(mode: str, size: int, new_size: int, scale: np.floating, roi: Sequence[float]) -> np.ndarray:
    """Where in the input each element of the output lies, computed in the type of `scale`."""
    at, exact = np.arange(new_size, dtype=scale.dtype), scale * size
    last = new_size - 1
    centred = (at + 0.5) / scale - 0.5
    modes = {
        "half_pixel": lambda: centred,
        "half_pixel_symmetric": lambda: size / 2 * (1 - new_size / exact) + (at.astype(float) + 0.5) / scale - 0.5,
        "pytorch_half_pixel": lambda: centred if last > 0 else 0 * at,
        "tf_half_pixel_for_nn": lambda: centred + 0.5,
        "asymmetric": lambda: at / scale,
        "align_corners": lambda: at * (size - 1) / last if last else at,
        "tf_crop_and_resize": lambda: (size - 1) * (roi[0] + (roi[1] - roi[0]) * (at / last if last else at + 0.5)),
    }
    return modes[one_of("coordinate_transformation_mode", mode, modes)]().astype(scale.dtype)


def _taps(sources: np.ndarray, cubic: float | None, shrink: float) -> tuple[np.ndarray, np.ndarray]:
    """The neighbours of each source, and their weights. `shrink` below 1 widens the kernel against aliasing."""
    reach = math.ceil((1 if cubic is None else 2) / shrink)
    indices = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(indices - sources[:, None]) * shrink
    if cubic is None:
        return indices, np.maximum(1 - d, 0)
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
    return indices, np.where(d <= 1, near, np.where(d < 2, far, 0))


def _targets(old: list[int], scales: Any, sizes: Any, policy: str) -> tuple[list[float], list[int]]:
    if sizes and len(sizes) != len(old):
        raise AbeleError(f"The length of sizes ({len(sizes)}) does not match the rank of input shape ({len(old)})")
    if not sizes and len(scales) != len(old):
        raise AbeleError(
            f"The number of dimensions of the resize op scales ({len(scales)}) "
            f"must match the number of dimensions of the input ({len(old)})"
        )
    if scales:
        return scales, [
            math.floor(np.float32(size) * np.float32(scale)) for size, scale in zip(old, scales, strict=True)
        ]
    scales = [new / size for new, size in zip(sizes, old, strict=True)]
    if one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller")) == "stretch":
        return scales, sizes
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [scale] * len(old), [math.floor(scale * size + 0.5) for size in old]


@lowers("Resize", since=11, static=["roi", "scales", "sizes"])
def resize(
    x: Tensor,
    roi: Any = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    call: NodeContext,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    axes, dtype = axes_of(axes or list(range(x.dim())), x.dim()), x.dtype
    precision = 2.0**-23 if scales else 2.0**-48  # A model stores its scales in float32.
    scales, sizes = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    nearest = mode == "nearest"
    placement = "asymmetric" if nearest and nearest_mode == "pytorch" else coordinate_transformation_mode
    crop = placement == "tf_crop_and_resize"
    roi, outside = roi if crop else [0] * len(axes) + [1] * len(axes), []
    whole = not nearest and not dtype.is_floating_point
    # As in ONNX Runtime, a filter rounds integers after each axis, from the last one. Plain interpolation truncates.
    filters = whole and (antialias or mode == "cubic")
    x = x if nearest else x.to(torch.float64 if whole else torch.promote_types(dtype, torch.float32))
    for axis, index, scale, new_size in sorted(zip(axes, itertools.count(), scales, sizes), reverse=bool(filters)):
        size, trailing = x.shape[axis], [1] * (x.dim() - axis - 1)
        checked_shape([*x.shape[:axis], new_size, *x.shape[axis + 1 :]])
        # Rounding errors decide a floor or a ceiling, so those are found in float32, as in PopART and ONNX Runtime.
        factor = np.float32(scale) if nearest and not nearest_mode.startswith("round") else np.float64(scale)
        sources = _sources(placement, size, new_size, factor, roi[index :: len(axes)])
        if new_size == size and np.array_equal(sources, np.arange(size)):
            continue
        if crop:
            outside.append(call.constant(((sources < 0) | (sources > size - 1)).reshape(-1, *trailing), torch.bool))
        if nearest:
            picked = ROUNDINGS[nearest_mode](sources, (np.abs(sources) + 1) * precision)
            x = x.index_select(axis, call.constant(picked.clip(0, size - 1), torch.int64))
            continue
        indices, weights = _taps(sources, cubic_coeff_a if mode == "cubic" else None, min(scale, 1) if antialias else 1)
        weights = weights * ((indices >= 0) & (indices < size)) if exclude_outside else weights
        totals = weights.sum(1, keepdims=True)
        shares = call.constant((weights / np.where(totals == 0, 1, totals)).reshape(*indices.shape, *trailing), x.dtype)
        neighbours = x.index_select(axis, call.constant(indices.clip(0, size - 1).ravel(), torch.int64))
        x = (neighbours.unflatten(axis, indices.shape) * shares).sum(axis + 1)
        if filters:
            x = (x + (0.5 + _SLACK)).floor().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for mask in outside:
        x = x.masked_fill(mask, extrapolation_value)
    return (x + _SLACK * x.sign() if whole else x).to(dtype)


@lowers("Resize", since=10, static=["scales"])
@graphcore("Resize", static=["scales"])
def resize_by_scales(
    x: Tensor,
    scales: list[float],
    *,
    call: NodeContext,
    mode: str = "nearest",
    nearest_mode: str = "pytorch",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    placement = coordinate_transformation_mode
    return resize(
        x, None, scales, call=call, mode=mode, nearest_mode=nearest_mode, coordinate_transformation_mode=placement
    )


@lowers("Upsample", static=["scales"])
def upsample(
    x: Tensor,
    scales: list[float] | None = None,
    *,
    call: NodeContext,
    mode: str = "nearest",
    height_scale: float = 1,
    width_scale: float = 1,
) -> Tensor:
    scales, mode = scales or [1, 1, height_scale, width_scale], mode.replace("bilinear", "linear")
    return resize_by_scales(x, scales, call=call, mode=mode, coordinate_transformation_mode="asymmetric")
