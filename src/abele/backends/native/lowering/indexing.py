"""Ops that follow indices held in tensors. Every index is checked, and clamped as well, before it is followed."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from abele.backends.native.index import Index
from abele.backends.native.lowering.elementwise import fits
from abele.backends.native.lowering.reductions import guarded, reduce
from abele.backends.native.lowering.registry import Rule, aten, lowers, require
from abele.backends.native.lowering.scans import scan
from abele.backends.native.lowering.shapes import iota
from abele.backends.native.scalar import COMPUTED_AS, Scalar, const
from abele.backends.native.tensor import (
    Assembly,
    Map,
    Piece,
    Point,
    Tensor,
    along,
    cast,
    crop,
    expand,
    full,
    pointwise,
    reshape,
)
from abele.ir import TensorSpec

Locate = Callable[[Point], Point]


def _lowers_along(*targets: object) -> Callable[[Rule], Rule]:
    """For ops along an axis of their first argument. To them, a tensor with no axes has one of one element."""

    def register(rule: Rule) -> Rule:
        @lowers(*targets)
        def with_axes(out: TensorSpec, *args: object, **kwargs: object) -> Tensor:
            given = (reshape(x, x.shape or [1]) if isinstance(x, Tensor) else x for x in args)
            return reshape(rule(TensorSpec(out.shape or (1,), out.dtype), *given, **kwargs), out.shape)

        return rule

    return register


def _first_along(x: Tensor, axes: Sequence[int]) -> Tensor:
    return crop(x, [range(1 if axis in axes else size) for axis, size in enumerate(x.shape)])


def _checked(indices: Tensor, size: int, error: type[Exception] = IndexError, negative: bool = False) -> Tensor:
    require(indices.dtype in (torch.int32, torch.int64))
    if indices.constant_along:
        return expand(_checked(_first_along(indices, indices.constant_along), size, error, negative), indices.shape)
    if (size, negative) not in indices.checked:
        bad = pointwise(lambda i: (i < (-size if negative else 0)) | (i >= size), indices, dtype=torch.bool)
        message = f"index out of range: it is out of bounds for an axis of size {size}"
        indices.checked[size, negative] = guarded(indices, bad, error, message)
    indices = indices.checked[size, negative]
    return pointwise(lambda i: (i < 0).where(i + size, i), indices) if negative else indices


def _gathered(out: TensorSpec, x: Tensor, lookups: Sequence[Tensor], locate: Locate) -> Tensor:
    is_slice = all(lookup.numel == 1 for lookup in lookups)
    return Map(out.shape, x.dtype, [x, *lookups], lambda index: x.at(locate(index)), free=is_slice, repeats=True)


def _scattered(base: Tensor, value: Tensor, lookups: Sequence[Tensor], locate: Locate, accumulate: str) -> Tensor:
    require(not accumulate or base.dtype.is_floating_point or base.dtype in (torch.int32, torch.int64))
    pieces = [Piece(base, lambda index: index), Piece(value, locate, lookups, accumulate)]
    return Assembly(base.shape, COMPUTED_AS[base.dtype], pieces, disjoint=False)


def _rows(indices: Tensor, x_shape: Sequence[int], axis: int) -> Locate:
    """For results in which the axes of `indices` stand in place of `axis`."""
    end = axis + indices.ndim
    return lambda i: [*i[:axis], indices.at(i[axis:end]).as_index(x_shape[axis]), *i[end:]]


def _elements(indices: Tensor, x_shape: Sequence[int], axis: int) -> Locate:
    """For results with the shape of `indices`."""
    return lambda i: [*i[:axis], indices.at(i).as_index(x_shape[axis]), *i[axis + 1 :]]


def picked(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`gather`, for indices that need no check."""
    return _gathered(TensorSpec(indices.shape, x.dtype), x, [indices], _elements(indices, x.shape, axis))


def added_at(base: Tensor, axis: int, indices: Tensor, value: Tensor) -> Tensor:
    """`scatter_add`, for indices that need no check."""
    return _scattered(base, value, [indices], _elements(indices, base.shape, axis), "add")


def rows_of(table: Tensor, indices: Tensor, error: type[Exception] | None) -> Tensor:
    """`table[indices]`. Without an `error` to raise, the indices are not checked."""
    indices = _checked(indices, table.shape[0], error) if error else indices
    out = TensorSpec((*indices.shape, *table.shape[1:]), table.dtype)
    return _gathered(out, table, [indices], _rows(indices, table.shape, 0))


def added_rows(base: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """`index_add`, for indices that need no check."""
    return _scattered(base, rows, [indices], _rows(indices, base.shape, 0), "add")


@lowers(aten.embedding.default)
def _embedding(out: TensorSpec, table: Tensor, indices: Tensor, *_: object) -> Tensor:
    return rows_of(table, indices, IndexError)


@lowers(aten.embedding_dense_backward.default)
def _embedding_backward(out: TensorSpec, grad: Tensor, indices: Tensor, _: int, padding: int, by_count: bool) -> Tensor:
    require(not by_count)
    if padding >= 0:
        grad = pointwise(lambda g, i: i.eq(padding).where(0, g), grad, reshape(indices, [*indices.shape, 1]))
    return added_rows(full(out.shape, 0, out.dtype), indices, grad)


def _axis_and_vector(x: Tensor, axis: int, indices: Tensor) -> tuple[int, Tensor]:
    return axis % x.ndim, _checked(reshape(indices, [indices.numel]), x.shape[axis])


@_lowers_along(aten.index_select.default)
def _index_select(out: TensorSpec, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    axis, indices = _axis_and_vector(x, axis, indices)
    return _gathered(out, x, [indices], _rows(indices, x.shape, axis))


def _write_rows(x: Tensor, axis: int, indices: Tensor, value: Tensor, accumulate: str) -> Tensor:
    axis, indices = _axis_and_vector(x, axis, indices)
    require(value.shape == tuple(map(len, along(x.shape, axis, range(indices.numel)))))
    return _scattered(x, value, [indices], _rows(indices, x.shape, axis), accumulate)


@_lowers_along(aten.index_add.default)
def _index_add(out: TensorSpec, x: Tensor, axis: int, indices: Tensor, value: Tensor, alpha: float = 1) -> Tensor:
    return _write_rows(x, axis, indices, pointwise(lambda v: v * alpha, value), "add")


@_lowers_along(aten.index_copy.default)
def _index_copy(out: TensorSpec, x: Tensor, axis: int, indices: Tensor, value: Tensor) -> Tensor:
    return _write_rows(x, axis, indices, value, "")


@_lowers_along(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(out: TensorSpec, x: Tensor, axis: int, indices: Tensor, value: Tensor | float) -> Tensor:
    require(indices.dtype == torch.int64 and (isinstance(value, Tensor) or fits(value, x.dtype)))
    value = cast(value, x.dtype) if isinstance(value, Tensor) else full((), value, x.dtype)
    return _index_put(out, x, [*[None] * (axis % x.ndim), reshape(indices, [indices.numel])], value)


@lowers(aten.take.default)
def _take(out: TensorSpec, x: Tensor, indices: Tensor) -> Tensor:
    return _index(out, reshape(x, [x.numel]), [indices])


@lowers(aten.put.default)
def _put(out: TensorSpec, x: Tensor, indices: Tensor, value: Tensor, accumulate: bool = False) -> Tensor:
    require(value.numel == indices.numel)
    flat = _index_put(out, reshape(x, [x.numel]), [indices], reshape(value, indices.shape), accumulate)
    return reshape(flat, out.shape)


def _counted(mask: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mask in one row, and how many of its elements are true up to each."""
    require(mask.dtype == torch.bool and math.prod(shape) < 2**31)
    mask = reshape(expand(mask, shape), [math.prod(shape)])
    return mask, scan(cast(mask, torch.int32), 0)


@lowers(aten.masked_scatter.default)
def _masked_scatter(out: TensorSpec, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require(source.dtype == x.dtype)
    mask, counts = _counted(mask, out.shape)
    short = pointwise(lambda n: n > source.numel, crop(counts, [range(out.numel - 1, out.numel)]), dtype=torch.bool)
    counts = guarded(counts, short, RuntimeError, "Number of elements of source < number of ones in mask")
    values = picked(reshape(source, [source.numel]), 0, pointwise(lambda n: n - 1, counts))
    return pointwise(Scalar.where, reshape(mask, out.shape), reshape(values, out.shape), x, dtype=x.dtype)


@lowers(aten.masked_scatter_backward.default)
def _masked_scatter_backward(out: TensorSpec, grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    mask, counts = _counted(mask, grad.shape)
    chosen = pointwise(lambda g, m: m.where(g, 0), reshape(grad, mask.shape), mask)
    return reshape(added_at(full([out.numel], 0, out.dtype), 0, pointwise(lambda n: n - 1, counts), chosen), out.shape)


@lowers(aten.repeat_interleave.Tensor)
def _repeated_positions(out: TensorSpec, counts: Tensor, **_: object) -> Tensor:
    """Each element's position is the number of runs that have ended by it."""
    require(counts.ndim == 1 and counts.dtype in (torch.int32, torch.int64) and counts.numel < 2**31)
    ends = scan(cast(counts, torch.int64), 0)
    total = crop(ends, [range(counts.numel - 1, counts.numel)])
    bad = pointwise(lambda n, t: (n < 0) | t.ne(out.numel), counts, total, dtype=torch.bool)
    ends = guarded(ends, bad, RuntimeError, "repeats can not be negative, and must add up to the allocated size")
    marks = added_at(full([out.numel + 1], 0, torch.int32), 0, ends, full(ends.shape, 1, torch.int32))
    return scan(crop(marks, [range(out.numel)]), 0)


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(out: TensorSpec, x: Tensor, indices: Tensor, size: Sequence[int], *_: object) -> Tensor:
    require(x.shape == indices.shape and indices.dtype == torch.int64)
    planes = out.numel // math.prod(size)
    x, indices = (reshape(each, [planes, x.numel // planes]) for each in (x, indices))
    return reshape(_scatter(full([planes, math.prod(size)], 0, x.dtype), 1, indices, x, ""), out.shape)


@lowers(aten.histc.default)
def _histogram(out: TensorSpec, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    require(x.dtype.is_floating_point and -math.inf < low < high < math.inf and x.numel < 2**31)
    # Torch works out the bin in the type of `x`, which decides what happens at the edges.
    left, right, count = (const(number, COMPUTED_AS[x.dtype]).to(x.dtype) for number in (low, high, bins))

    def place(v: Scalar) -> Scalar:
        scaled = ((v - left).to(x.dtype) * count).to(x.dtype) / (right - left).to(x.dtype)
        return ((v >= left) & (v <= right)).where(scaled.to(x.dtype).minimum(bins - 1), bins)

    places = pointwise(place, reshape(x, [x.numel]), dtype=torch.int32)
    return crop(added_at(full([bins + 1], 0, torch.int32), 0, places, full([x.numel], 1, torch.int32)), [range(bins)])


def _axis_and_elements(x: Tensor, axis: int, indices: Tensor) -> tuple[Tensor, Locate]:
    require(x.ndim == indices.ndim)
    axis %= x.ndim
    require(all(a == axis or indices.shape[a] <= x.shape[a] for a in range(x.ndim)))
    indices = _checked(indices, x.shape[axis], RuntimeError)
    return indices, _elements(indices, x.shape, axis)


@_lowers_along(aten.gather.default)
def _gather(out: TensorSpec, x: Tensor, axis: int, indices: Tensor, **_: object) -> Tensor:
    indices, locate = _axis_and_elements(x, axis, indices)
    return _gathered(out, x, [indices], locate)


def _scatter(x: Tensor, axis: int, indices: Tensor, value: Tensor | float, accumulate: str) -> Tensor:
    indices, locate = _axis_and_elements(x, axis, indices)
    if isinstance(value, Tensor):
        require(value.ndim == indices.ndim and all(map(operator.le, indices.shape, value.shape)))
        value = crop(value, list(map(range, indices.shape)))
    else:
        value = full(indices.shape, value, x.dtype)
    return _scattered(x, value, [indices], locate, accumulate)


_lowers_along(aten.scatter.src, aten.scatter.value)(lambda out, *args: _scatter(*args, ""))  # type: ignore[call-arg]
_lowers_along(aten.scatter_add.default)(lambda out, *args: _scatter(*args, "add"))  # type: ignore[call-arg]

_OPS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


@_lowers_along(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_with(out: TensorSpec, *args: Any, reduce: str) -> Tensor:
    return _scatter(*args, _OPS[reduce])  # type: ignore[call-arg]


def _identity(op: str, dtype: torch.dtype) -> float:
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return {"add": 0, "mul": 1, "max": low, "min": high}[op]


def _reduced(x: Tensor, counts: Tensor, into: Callable[[Tensor, str], Tensor], how: str, include_self: bool) -> Tensor:
    """`into(base, op)` scatters. `counts` broadcasts to `x`, and has how many values each element receives."""
    require(how in _OPS and (x.dtype.is_floating_point or how != "mean" and x.dtype in (torch.int32, torch.int64)))
    if not include_self:
        x = pointwise(lambda v, n: (n > 0).where(_identity(_OPS[how], v.dtype), v), x, counts)
    result = into(x, _OPS[how])
    return pointwise(lambda v, n: v / (n + int(include_self)).maximum(1), result, counts) if how == "mean" else result


@_lowers_along(aten.scatter_reduce.two)
def _scatter_reduce(
    out: TensorSpec, x: Tensor, axis: int, indices: Tensor, value: Tensor, how: str, include_self: bool = True
) -> Tensor:
    require(x.ndim == indices.ndim)
    alike = [a for a in indices.constant_along if a != axis % x.ndim and indices.shape[a] == x.shape[a]]
    counts = _scatter(_first_along(full(x.shape, 0, torch.int32), alike), axis, _first_along(indices, alike), 1, "add")
    return _reduced(x, counts, lambda base, op: _scatter(base, axis, indices, value, op), how, include_self)


@_lowers_along(aten.index_reduce.default)
def _index_reduce(
    out: TensorSpec, x: Tensor, axis: int, indices: Tensor, value: Tensor, how: str, include_self: bool = True
) -> Tensor:
    zeros, ones = full([x.shape[axis]], 0, torch.int32), full([indices.numel], 1, torch.int32)
    counts = reshape(_write_rows(zeros, 0, indices, ones, "add"), [zeros.numel, *[1] * (x.ndim - 1 - axis % x.ndim)])
    return _reduced(x, counts, lambda base, op: _write_rows(base, axis, indices, value, op), how, include_self)


def _advanced(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], list[Tensor], Locate]:
    """NumPy's advanced indexing: the result's shape, the index tensors, and where each element comes from."""
    given = {a: _checked(i, x.shape[a], negative=True) for a, i in enumerate(indices) if i is not None}
    require(given)
    shape = list(torch.broadcast_shapes(*(index.shape for index in given.values())))
    given = {axis: expand(index, shape) for axis, index in given.items()}
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    others = [size for axis, size in enumerate(x.shape) if axis not in given]

    def locate(index: Point) -> list[Index]:
        inner, rest = index[start : start + len(shape)], iter([*index[:start], *index[start + len(shape) :]])
        return [given[a].at(inner).as_index(n) if a in given else next(rest) for a, n in enumerate(x.shape)]

    return [*others[:start], *shape, *others[start:]], list(given.values()), locate


@lowers(aten.index.Tensor)
def _index(out: TensorSpec, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    shape, lookups, locate = _advanced(x, indices)
    require(tuple(shape) == out.shape)
    return _gathered(out, x, lookups, locate)


@lowers(aten.index_put.default, aten._index_put_impl.default)
def _index_put(
    out: TensorSpec, x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False, *_: object
) -> Tensor:
    *skipped, mask = indices
    if mask and mask.dtype == torch.bool and not any(skipped):
        return _put_where(x, len(skipped), mask, value, accumulate)
    shape, lookups, locate = _advanced(x, indices)
    require(value.dtype == x.dtype and value.ndim <= len(shape))
    require(all(have in (1, need) for have, need in zip(value.shape[::-1], shape[::-1], strict=False)))
    return _scattered(x, expand(value, shape), lookups, locate, "add" if accumulate else "")


def _put_where(x: Tensor, axis: int, mask: Tensor, value: Tensor, accumulate: bool) -> Tensor:
    """Assignment through a mask, of a value that is the same wherever that is true."""
    after = x.shape[axis + mask.ndim :]
    require(mask.shape == x.shape[axis : axis + mask.ndim] and value.dtype == x.dtype and value.ndim <= len(after) + 1)
    shape = value.shape[max(value.ndim - len(after), 0) :]
    require(
        math.prod(shape) == value.numel and all(n in (1, m) for n, m in zip(shape[::-1], after[::-1], strict=False))
    )
    operands = x, reshape(mask, [*mask.shape, *[1] * len(after)]), reshape(value, shape)
    return pointwise(lambda old, chosen, new: chosen.where(old + new if accumulate else new, old), *operands)


_NO_REDUCTION, _MEAN = 0, 1


def _class_weights(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """Each target's weight in the loss: 0 for one that is ignored."""
    if weight is None:
        return pointwise(lambda t: t.ne(ignored), target, dtype=COMPUTED_AS[x.dtype])
    found = _gathered(TensorSpec(target.shape, x.dtype), weight, [target], _rows(target, weight.shape, 0))
    return pointwise(lambda w, t: t.eq(ignored).where(0, w), found, target)


def _with_class_axis(x: Tensor, target: Tensor) -> tuple[int, Tensor]:
    axis = min(x.ndim - 1, 1)
    shape = [len(span) for span in along(x.shape, axis, range(1))]
    require(target.dtype == torch.int64 and target.numel * x.shape[axis] == x.numel)
    return axis, reshape(target, shape)


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll(
    outs: list[TensorSpec], x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> list[Tensor]:
    axis, target = _with_class_axis(x, target)
    classes = x.shape[axis]
    bad = pointwise(lambda t: ((t < 0) | (t >= classes)) & t.ne(ignored), target, dtype=torch.bool)
    target = guarded(target, bad, IndexError, f"Target is out of bounds for {classes} classes")
    weights = _class_weights(x, target, weight, ignored)
    losses = pointwise(lambda v, w, t: t.eq(ignored).where(0, -(v * w)), picked(x, axis, target), weights, target)
    if reduction == _NO_REDUCTION:
        return [reshape(losses, outs[0].shape), reshape(weights, ()) if x.ndim == 1 else full((), 0, x.dtype)]
    loss, count = (reshape(reduce(part, range(x.ndim)), ()) for part in (losses, weights))
    return [pointwise(operator.truediv, loss, count) if reduction == _MEAN else loss, count]


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_backward(
    out: TensorSpec,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    count: Tensor,
) -> Tensor:
    axis, target = _with_class_axis(x, target)
    grad = reshape(grad, target.shape) if reduction == _NO_REDUCTION else grad
    grad = pointwise(operator.truediv, grad, count) if reduction == _MEAN else grad

    def spread(g: Scalar, w: Scalar, t: Scalar, label: Scalar) -> Scalar:
        return label.eq(t.eq(ignored).where(-1, t).to(torch.int32)).where(-(g * w), 0)

    return pointwise(spread, grad, _class_weights(x, target, weight, ignored), target, iota(x.shape, axis))
