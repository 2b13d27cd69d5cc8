"""Sums, extremes and variances."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.lowering.shapes import iota
from abele.backends.native.scalar import COMPUTED_AS, Scalar
from abele.backends.native.tensor import Check, Map, Reduce, Tensor, along, cast, crop, pointwise, reshape
from abele.ir import TensorSpec

#: Longer reductions go in two stages, which bounds the rounding error and gives threads something to share.
_LONGEST_ROW, _LONGEST_COLUMN, _SHORTEST = 2048, 128, 32


def reduce(x: Tensor, axes: Sequence[int], op: str = "add") -> Tensor:
    """Combine along `axes`, keeping them as axes of 1."""
    axes = sorted({axis % x.ndim for axis in axes if x.ndim and x.shape[axis] > 1})
    if not axes:
        return x
    if x.dtype == torch.bool:
        return cast(reduce(cast(x, torch.int32), axes, op), torch.bool)
    longest = _LONGEST_ROW if math.prod(x.shape[axes[-1] + 1 :]) == 1 else _LONGEST_COLUMN
    if math.prod(x.shape[axis] for axis in axes) <= longest:
        return Reduce(x, axes, op)
    first, *rest = axes
    size, inner = x.shape[first], math.prod(x.shape[axis] for axis in rest)
    if inner >= _SHORTEST:
        return reduce(reduce(x, rest, op), [first], op)
    most = longest // (2 * inner)
    chunk = next((n for n in range(most, max(most // 2, 1), -1) if size % n == 0), most)
    whole = size - size % chunk
    head = crop(x, along(x.shape, first, range(whole))) if whole < size else x
    chunks = reshape(head, [*x.shape[:first], whole // chunk, chunk, *x.shape[first + 1 :]])
    result = reduce(Reduce(chunks, [axis + 1 for axis in axes], op), [first], op)
    result = reshape(result, result.shape[:first] + result.shape[first + 1 :])
    if whole < size:
        tail = reduce(crop(x, along(x.shape, first, range(whole, size))), axes, op)
        result = pointwise(lambda a, b: a.binary(op, b), result, tail)
    return result


def mean(x: Tensor, axes: Sequence[int], correction: float = 0) -> Tensor:
    summed = reduce(x, axes)
    return pointwise(lambda v: v / max(x.numel // summed.numel - correction, 0), summed)


def moments(x: Tensor, axes: Sequence[int], correction: float = 0) -> tuple[Tensor, Tensor]:
    """The mean, and the variance about it."""
    centre = mean(x, axes)
    return centre, mean(pointwise(lambda v, c: (v - c) * (v - c), x, centre), axes, correction)


def guarded(x: Tensor, bad: Tensor, error: type[Exception], message: str) -> Tensor:
    """`x`, for which a run raises `error` if any of `bad` is true."""
    return Map(x.shape, x.dtype, [x, check_none(bad, error, message)], x.at, free=True)


def check_none(bad: Tensor, error: type[Exception], message: str) -> Check:
    return Check(reduce(cast(bad, torch.int32), range(bad.ndim), "max"), error, message)


def _axes(x: Tensor, axes: Sequence[int] | int | None) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(x.ndim)


def _summand(x: Tensor, out: TensorSpec) -> Tensor:
    require(out.dtype.is_floating_point or out.dtype in (torch.int32, torch.int64))
    return cast(x, out.dtype)


@lowers(aten.sum.default, aten.sum.dim_IntList)
def _sum(out: TensorSpec, x: Tensor, axes: Sequence[int] | int | None = None, *_: object, **__: object) -> Tensor:
    return reshape(reduce(_summand(x, out), _axes(x, axes)), out.shape)


@lowers(aten.prod.default, aten.prod.dim_int)
def _prod(out: TensorSpec, x: Tensor, axis: int | None = None, *_: object, **__: object) -> Tensor:
    return reshape(reduce(_summand(x, out), _axes(x, axis), "mul"), out.shape)


@lowers(aten.mean.default, aten.mean.dim)
def _mean(out: TensorSpec, x: Tensor, axes: Sequence[int] | int | None = None, *_: object, **__: object) -> Tensor:
    return reshape(mean(_summand(x, out), _axes(x, axes)), out.shape)


def _extreme(op: str, whole: Sequence[Any], located: Any, location: Any, logical: Any) -> None:
    @lowers(*whole)
    def value(out: TensorSpec, x: Tensor, axes: Sequence[int] | int | None = None, *_: object) -> Tensor:
        return reshape(reduce(x, _axes(x, axes), op), out.shape)

    @lowers(logical.default, logical.dim, logical.dims)
    def truth(out: TensorSpec, x: Tensor, axes: Sequence[int] | int | None = None, *_: object) -> Tensor:
        return value(out, cast(x, torch.bool), axes) if axes not in ([], ()) else cast(x, torch.bool)

    @lowers(located)
    def value_and_index(outs: list[TensorSpec], x: Tensor, axis: int, *_: object) -> list[Tensor]:
        x = reshape(x, x.shape or [1])
        best = reduce(x, [axis], op)

        def candidate(i: Scalar, v: Scalar, b: Scalar) -> Scalar:
            return (v.eq(b) | v.ne(v)).where(i, x.shape[axis])

        first = reduce(pointwise(candidate, iota(x.shape, axis), x, best), [axis], "min")
        return [reshape(result, outs[0].shape) for result in (best, first)]

    @lowers(location)
    def index(out: TensorSpec, x: Tensor, axis: int | None = None, *_: object) -> Tensor:
        return value_and_index([out], *((reshape(x, [x.numel]), 0) if axis is None else (x, axis)))[1]


_extreme("max", [aten.amax.default, aten.max.default], aten.max.dim, aten.argmax.default, aten.any)
_extreme("min", [aten.amin.default, aten.min.default], aten.min.dim, aten.argmin.default, aten.all)


@lowers(aten.var_mean.correction)
def _var_mean(
    outs: list[TensorSpec],
    x: Tensor,
    axes: Sequence[int] | int | None = None,
    correction: float | None = None,
    **_: object,
) -> list[Tensor]:
    """In float64, as in torch: the squares, or their sum, may lie outside the range that the result lies in."""
    results = moments(cast(x, torch.float64), _axes(x, axes), 1 if correction is None else correction)
    return [reshape(result, outs[0].shape) for result in reversed(results)]


@lowers(aten.var.correction)
def _var(out: TensorSpec, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    return _var_mean([out], x, *args, **kwargs)[0]


@lowers(aten.std.correction)
def _std(out: TensorSpec, *args: object, **kwargs: object) -> Tensor:
    return pointwise(lambda v: v.unary("sqrt"), _var(out, *args, **kwargs))


@lowers(aten.std_mean.correction)
def _std_mean(outs: list[TensorSpec], *args: object, **kwargs: object) -> list[Tensor]:
    variance, centre = _var_mean(outs, *args, **kwargs)
    return [pointwise(lambda v: v.unary("sqrt"), variance), centre]


@lowers(aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def _norm(
    out: TensorSpec,
    x: Tensor,
    power: float | None = 2,
    axes: Sequence[int] | int | None = None,
    *_: object,
    **__: object,
) -> Tensor:
    x, axes, power = cast(x, COMPUTED_AS[out.dtype]), _axes(x, axes), 2 if power is None else power
    is_extreme = abs(power) == math.inf
    if power == 0:
        return reshape(reduce(pointwise(lambda v: v.ne(0), x), axes), out.shape)
    if power == 1 or is_extreme or x.numel == out.numel:
        op = "add" if not is_extreme else "max" if power > 0 else "min"
        return reshape(reduce(pointwise(lambda v: v.unary("abs"), x), axes, op), out.shape)
    total = reduce(pointwise(lambda v: v * v if power == 2 else v.unary("abs").binary("pow", power), x), axes)
    return reshape(pointwise(lambda v: v.unary("sqrt") if power == 2 else v.binary("pow", 1 / power), total), out.shape)
