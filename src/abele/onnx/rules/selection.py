"""Ops whose result has a shape that depends on values, which must therefore be known while compiling."""

import numpy as np
import torch
from torch import Tensor

from abele.onnx.checks import StaticFloat, StaticInt, axis_of, scalar
from abele.onnx.evaluate import NodeContext
from abele.onnx.registry import lowers


@lowers("NonZero", static=["x"])
def non_zero(x: StaticFloat, *, call: NodeContext) -> Tensor:
    return call.constant(np.argwhere(x).T, torch.int64)


@lowers("Compress", static=["condition"])
def compress(x: Tensor, condition: list[bool], *, call: NodeContext, axis: int | None = None) -> Tensor:
    kept = call.constant(np.flatnonzero(condition), torch.int64)
    return x.flatten().index_select(0, kept) if axis is None else x.index_select(axis_of(axis, x.dim()), kept)


@lowers("Unique", static=["x"])
def unique(x: StaticFloat, *, call: NodeContext, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    array = np.reshape(x, call.inputs[0].shape)
    values, first, inverse, counts = np.unique(array, True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    indices = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    distinct = call.constant(values.take(order, axis or 0), call.inputs[0].dtype)
    return distinct, *(call.constant(entry, torch.int64) for entry in indices)


def _overlaps(corners: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The intersection over union of one box with many, each as [low corner, high corner]."""
    common = (np.minimum(corners[:, 1], box[1]) - np.maximum(corners[:, 0], box[0])).clip(0).prod(-1)
    union = (corners[:, 1] - corners[:, 0]).prod(-1) + (box[1] - box[0]).prod() - common
    return np.divide(common, union, out=np.zeros_like(common), where=union > 0)


@lowers("NonMaxSuppression", static=["boxes", "scores", "limit", "overlap", "threshold"])
def non_max_suppression(
    boxes: list[list[list[float]]],
    scores: list[list[list[float]]],
    limit: StaticInt = 0,
    overlap: StaticFloat = 0.0,
    threshold: StaticFloat | None = None,
    *,
    call: NodeContext,
    center_point_box: int = 0,
) -> Tensor:
    points = np.array(boxes, np.float32).reshape(*call.inputs[0].shape[:2], 2, 2)
    if center_point_box:
        points = points[:, :, :1] + points[:, :, 1:] * np.array([[-0.5], [0.5]], np.float32)
    corners, table, kept = np.sort(points, axis=2), np.reshape(scores, call.inputs[1].shape), []
    for batch, kind in np.ndindex(table.shape[:2]):
        left = np.argsort(-table[batch, kind], kind="stable")
        left = left if threshold is None else left[table[batch, kind, left] > scalar(threshold)]
        for _ in range(min(scalar(limit or 0), len(left))):
            if len(left):
                kept.append((batch, kind, left[0]))
                left = left[1:][_overlaps(corners[batch, left[1:]], corners[batch, left[0]]) <= scalar(overlap or 0)]
    return call.constant(np.reshape(kept, (-1, 3)), torch.int64)
