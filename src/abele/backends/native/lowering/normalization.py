"""Softmax and the norms, with their gradients."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from abele.backends.native.lowering.reductions import mean, moments, reduce
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.scalar import Scalar
from abele.backends.native.tensor import Tensor, in_memory, pointwise, reshape, view
from abele.ir import TensorSpec


def exponentials(x: Tensor, axis: int, safe: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """`exp(x - peak)`, its sum along `axis`, and `peak`. If `safe`, a row of -inf gives zeros, 1 and 0."""
    peak = reduce(x, [axis], "max")
    if safe:
        peak = pointwise(lambda p: p.eq(-math.inf).where(0, p), peak)
    powers = pointwise(lambda v, p: (v - p).unary("exp"), x, peak)
    total = reduce(powers, [axis])
    return powers, pointwise(lambda t: t.eq(0).where(1, t), total) if safe else total, peak


def _softmax(x: Tensor, axis: int, safe: bool) -> Tensor:
    powers, total, _ = exponentials(x, axis, safe)
    return pointwise(operator.mul, powers, pointwise(lambda t: 1 / t, total))


@lowers(aten._softmax.default)
def _plain_softmax(out: TensorSpec, x: Tensor, axis: int, widen: bool) -> Tensor:
    return _softmax(x, axis, safe=False)


@lowers(aten._safe_softmax.default)
def _safe_softmax(out: TensorSpec, x: Tensor, axis: int, dtype: torch.dtype | None = None) -> Tensor:
    require(x.dtype == out.dtype)
    return _softmax(x, axis, safe=True)


@lowers(aten._log_softmax.default)
def _log_softmax(out: TensorSpec, x: Tensor, axis: int, widen: bool) -> Tensor:
    _, total, peak = exponentials(x, axis)
    return pointwise(lambda v, p, log: v - p - log, x, peak, pointwise(lambda t: t.unary("log"), total))


@lowers(aten._softmax_backward_data.default)
def _softmax_backward(out: TensorSpec, grad: Tensor, y: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return pointwise(lambda g, v, s: (g - s) * v, grad, y, reduce(pointwise(operator.mul, grad, y), [axis]))


@lowers(aten._log_softmax_backward_data.default)
def _log_softmax_backward(out: TensorSpec, grad: Tensor, y: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return pointwise(lambda g, v, s: g - v.unary("exp") * s, grad, y, reduce(grad, [axis]))


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return pointwise(lambda v: 1 / (v + eps).unary("sqrt"), variance)


def _normalize(
    x: Tensor, centre: Tensor, scale: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    def normalized(v: Scalar, c: Scalar, s: Scalar, w: Scalar | None, b: Scalar | None) -> Scalar:
        y = (v - c) * s if w is None else (v - c) * s * w
        return y if b is None else y + b

    return pointwise(normalized, x, centre, scale, weight, bias)


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else pointwise(operator.mul, x, factor)


def _input_gradient(grad: Tensor, x: Tensor, centre: Tensor, scale: Tensor, along_x: Tensor, level: Tensor) -> Tensor:
    """The gradient through normalising, given the means of `grad * normalized` and of `grad`."""
    return pointwise(lambda g, v, c, s, a, m: (g - m - (v - c) * s * a) * s, grad, x, centre, scale, along_x, level)


@lowers(aten.native_layer_norm.default)
def _layer_norm(
    outs: list[TensorSpec], x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    centre, variance = moments(x, range(x.ndim - len(shape), x.ndim))
    scale = _inverse_deviation(variance, eps)
    return [_normalize(x, centre, scale, weight, bias), centre, scale]


@lowers(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    outs: list[TensorSpec | None],
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    centre: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    *_: object,
) -> list[Tensor]:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    # Each use has a recipe of its own, since computing these again is cheaper than storing them.
    along_x = mean(_times(_times(grad, weight), _normalize(x, centre, scale)), inner)
    level = mean(_times(grad, weight), inner)
    return [
        _input_gradient(_times(grad, weight), x, centre, scale, along_x, level),
        reshape(reduce(_times(grad, _normalize(x, centre, scale)), outer), shape),
        reshape(reduce(grad, outer), shape),
    ]


def _per_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    return [vector and reshape(vector, [1, x.shape[1], *[1] * (x.ndim - 2)]) for vector in vectors]


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


@lowers(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_fixed(outs: list[TensorSpec], x: Tensor, *rest: Any) -> list[Tensor | None]:
    weight, bias, centre, variance = _per_channel(x, *rest[:4])
    scale = _times(_inverse_deviation(variance, rest[5]), weight)
    return [_normalize(x, centre, scale, None, bias), None, None]


@lowers(aten.native_batch_norm.default, aten._native_batch_norm_legit_functional.default)
def _batch_norm(outs: list[TensorSpec], x: Tensor, *rest: Any) -> list[Tensor]:
    weight, bias, running_centre, running_variance = _per_channel(x, *rest[:4])
    training, momentum, eps = rest[4:]
    count = x.numel // x.shape[1]
    require(training and count > 1)
    centre, variance = moments(x, _all_but_channels(x))
    vectors = [centre, _inverse_deviation(variance, eps)]
    y = _normalize(x, centre, _times(vectors[1], weight), None, bias)
    if len(outs) > 3:
        for old, new, factor in ((running_centre, centre, 1), (running_variance, variance, count / (count - 1))):
            vectors.append(pointwise(lambda a, b, f: a * (1 - momentum) + b * (f * momentum), old, new, factor))
    return [y, *(reshape(vector, [x.shape[1]]) for vector in vectors)]


@lowers(aten.native_batch_norm_backward.default)
def _batch_norm_backward(outs: list[Any], grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> list[Tensor]:
    training, eps = rest[4:6]
    require(grad.numel and x.numel)
    weight, centre, scale = _per_channel(x, weight, *(rest[2:4] if training else rest[:2]))
    scale = scale if training else _inverse_deviation(scale, eps)
    sums = [reduce(part, _all_but_channels(x)) for part in (_times(grad, _normalize(x, centre, scale)), grad)]
    if training:
        along_x, level = (pointwise(lambda v: v / (x.numel // x.shape[1]), part) for part in sums)
        through = _input_gradient(grad, x, centre, scale, along_x, level)
    else:
        through = _times(grad, scale)
    return [_times(through, weight), *(reshape(part, [x.shape[1]]) for part in sums)]


_batch_norm_backward.takes_empty = True  # type: ignore[attr-defined]


def _by_group(x: Tensor, groups: int) -> Tensor:
    """`[batch, groups]`, the means over each group. Each channel is summed first, which suits either layout."""
    means = reshape(mean(x, range(2, x.ndim)), [x.shape[0], groups, x.shape[1] // groups])
    return reshape(mean(means, [2]), means.shape[:2])


def _for_channels(x: Tensor, by_group: Tensor) -> Tensor:
    each, shape = x.shape[1] // by_group.shape[1], [*x.shape[:2], *[1] * (x.ndim - 2)]
    return in_memory(view(by_group, shape, lambda i: [i[0], i[1] // each]), range(x.ndim))


@lowers(aten.native_group_norm.default)
def _group_norm(outs: list[TensorSpec], x: Tensor, *rest: Any) -> list[Tensor]:
    (weight, bias), (batch, channels, _, groups, eps) = _per_channel(x, *rest[:2]), rest[2:]
    require(x.shape[:2] == (batch, channels))
    centre = _for_channels(x, by_group := _by_group(x, groups))
    scale = _inverse_deviation(_by_group(pointwise(lambda v, c: (v - c) * (v - c), x, centre), groups), eps)
    return [_normalize(x, centre, _times(_for_channels(x, scale), weight), None, bias), by_group, scale]


@lowers(aten.native_group_norm_backward.default)
def _group_norm_backward(outs: list[Any], grad: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    (centre, scale), (weight,), groups = (
        (_for_channels(x, each) for each in rest[:2]),
        _per_channel(x, rest[2]),
        rest[6],
    )
    require(x.shape[:2] == rest[3:5] and grad.shape == x.shape)
    means = [mean(part, range(2, x.ndim)) for part in (_times(grad, _normalize(x, centre, scale)), grad)]
    along_x, level = (_for_channels(x, _by_group(_times(part, weight), groups)) for part in means)
    sums = (pointwise(lambda v: v * math.prod(x.shape[2:]), reduce(part, [0])) for part in means)
    through = _input_gradient(_times(grad, weight), x, centre, scale, along_x, level)
    return [through, *(reshape(part, [x.shape[1]]) for part in sums)]
