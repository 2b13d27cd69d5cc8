"""Ops that make, view and rearrange tensors."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from abele.backends.native.index import ZERO, Index, dot, flatten
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.scalar import Buffer, position
from abele.backends.native.tensor import (
    Assembly,
    Map,
    Piece,
    Point,
    Stored,
    Tensor,
    along,
    cast,
    crop,
    expand,
    from_boxes,
    full,
    move_axis,
    pad,
    permute,
    pointwise,
    reshape,
    view,
    within,
)
from abele.ir import TensorSpec
from abele.trace.memory import strided_read, strided_write

prims = torch.ops.prims


def iota(shape: Sequence[int], axis: int | None = None) -> Tensor:
    """Each element's position along `axis`, or in the flattened tensor."""
    count = TensorSpec(tuple(shape), torch.int32).numel if axis is None else shape[axis]
    dtype = torch.int32 if count < 2**31 else torch.int64
    return Map(shape, dtype, [], lambda i: position(flatten(i, shape) if axis is None else i[axis], dtype), free=True)


def known(value: torch.Tensor) -> Tensor:
    """A constant."""
    return Stored(value.shape, Buffer(value.numel(), value.dtype, "constant", True, value.contiguous()))


def as_rows(x: Tensor, axis: int) -> Tensor:
    """A matrix whose rows run along `axis`."""
    length = x.shape[axis] if x.ndim else 1
    return reshape(move_axis(x, axis, -1) if x.ndim else x, [x.numel // length, length])


def from_rows(rows: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """The inverse of `as_rows` for a tensor of `shape`, but the rows may have another length."""
    if not shape:
        return reshape(rows, ())
    others = [size for a, size in enumerate(shape) if a != axis % len(shape)]
    return move_axis(reshape(rows, [*others, rows.shape[1]]), -1, axis)


def _worked_out_now(*ops: object) -> None:
    """For ops that take no tensor."""
    for op in ops:
        lowers(op)(lambda out, *args, op=op, **_: known(op(*args, dtype=out.dtype, device="cpu")))


_worked_out_now(aten.linspace.default, aten.logspace.default, aten.tril_indices.default, aten.triu_indices.default)
for _window in (aten.bartlett_window, aten.blackman_window, aten.hamming_window, aten.hann_window):
    _worked_out_now(_window.default, _window.periodic)


@lowers(aten.eye.default, aten.eye.m)
def _eye(out: TensorSpec, *_: object, **__: object) -> Tensor:
    return pointwise(lambda row, column: row.eq(column), iota(out.shape, 0), iota(out.shape, 1), dtype=torch.bool)


@lowers(aten.full.default)
def _full(out: TensorSpec, shape: Sequence[int], value: float, **_: object) -> Tensor:
    return full(out.shape, value, out.dtype)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(out: TensorSpec, *bounds: Any, **_: Any) -> Tensor:
    if not all(type(bound) is int for bound in bounds) or out.dtype not in (torch.int32, torch.int64):
        return known(torch.arange(*bounds, dtype=out.dtype, device="cpu"))
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return Map(out.shape, out.dtype, [], lambda index: position(index[0] * step + start, out.dtype), free=True)


@lowers(aten.clone.default, aten.alias.default, aten.detach.default, aten._to_copy.default, aten.lift_fresh.default)
@lowers(
    aten.lift_fresh_copy.default,
    aten.alias_copy.default,
    aten.to.dtype,
    aten.to.device,
    aten.to.dtype_layout,
    prims.convert_element_type.default,
)
def _same(out: TensorSpec, x: Tensor, *_: object, **__: object) -> Tensor:
    return x


@lowers(aten.reshape.default, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
@lowers(aten.view_copy.default, aten.unsqueeze_copy, aten.squeeze_copy)
def _reshape(out: TensorSpec, x: Tensor, *_: object) -> Tensor:
    return reshape(x, out.shape)


@lowers(aten.permute.default, aten.permute_copy.default)
def _permute(out: TensorSpec, x: Tensor, order: Sequence[int]) -> Tensor:
    return permute(x, order)


@lowers(aten.t.default, aten.transpose.int, aten.t_copy.default, aten.transpose_copy.int)
def transpose(out: TensorSpec | None, x: Tensor, first: int = -2, second: int = -1) -> Tensor:
    if x.ndim < 2:
        return x
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return permute(x, order)


@lowers(aten.expand.default, aten.expand_copy.default)
def _expand(out: TensorSpec, x: Tensor, *_: object, **__: object) -> Tensor:
    return expand(x, out.shape)


def _slice_of(shape: Sequence[int], axis: int, start: int | None, end: int | None, step: int) -> list[range]:
    span = range(shape[axis])[start:end:step]
    return along(shape, axis, span if step > 1 else range(span.start, span.start + len(span)))


def _one_of(shape: Sequence[int], axis: int, index: int) -> list[range]:
    return _slice_of(shape, axis, index % shape[axis], index % shape[axis] + 1, 1)


@lowers(aten.slice.Tensor)
def _slice(
    out: TensorSpec, x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return x if out.shape == x.shape else crop(x, _slice_of(x.shape, axis, start, end, step))


@lowers(aten.narrow_copy.default)
def _narrow(out: TensorSpec, x: Tensor, axis: int, start: int, length: int) -> Tensor:
    start %= x.shape[axis]
    return _slice(out, x, axis, start, start + length)


@lowers(aten.select.int)
def _select(out: TensorSpec, x: Tensor, axis: int, index: int) -> Tensor:
    axis %= x.ndim
    return view(x, out.shape, lambda i: [*i[:axis], Index.of(index % x.shape[axis]), *i[axis:]])


@lowers(aten.unbind.int, aten.unbind_copy.int)
def _unbind(outs: list[TensorSpec], x: Tensor, axis: int = 0) -> list[Tensor]:
    return [_select(out, x, axis, index) for index, out in enumerate(outs)]


def _spans(parts: Sequence[Tensor | TensorSpec], axis: int) -> list[range]:
    ends = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [range(start, end) for start, end in itertools.pairwise(ends)]


@lowers(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
@lowers(aten.split_with_sizes_copy.default)
def _split(outs: list[TensorSpec], x: Tensor, sizes: Sequence[int] | int, axis: int = 0) -> list[Tensor]:
    return [crop(x, along(x.shape, axis, span)) for span in _spans(outs, axis)]


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    spans = _spans(parts, axis)
    shape = [len(span) for span in along(parts[0].shape, axis, range(spans[-1].stop))]
    boxes = [(along(shape, axis, span), part) for span, part in zip(spans, parts, strict=True)]
    return parts[0] if len(parts) == 1 else from_boxes(shape, parts[0].dtype, boxes)


@lowers(aten.cat.default)
def _cat(out: TensorSpec, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate([cast(part, out.dtype) for part in parts if part.numel], axis)


_cat.takes_empty = True  # type: ignore[attr-defined]


@lowers(aten.stack.default)
def _stack(out: TensorSpec, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    shape = [len(span) for span in along(out.shape, axis, range(1))]
    return _cat(out, [reshape(part, shape) for part in parts], axis)


@lowers(aten.constant_pad_nd.default)
def _pad(out: TensorSpec, x: Tensor, margins: Sequence[int], value: float = 0) -> Tensor:
    return pad(x, list(zip(margins[::2], margins[1::2], strict=True))[::-1], value)


@lowers(aten.slice_backward.default)
def _slice_backward(
    out: TensorSpec, grad: Tensor, shape: Sequence[int], axis: int, start: int, end: int, step: int
) -> Tensor:
    if grad.shape == out.shape:
        return grad
    return from_boxes(out.shape, out.dtype, [(_slice_of(out.shape, axis, start, end, step), grad)])


_slice_backward.takes_empty = True  # type: ignore[attr-defined]


@lowers(aten.select_backward.default)
def _select_backward(out: TensorSpec, grad: Tensor, shape: Sequence[int], axis: int, index: int) -> Tensor:
    box = _one_of(out.shape, axis, index)
    return from_boxes(out.shape, out.dtype, [(box, reshape(grad, map(len, box)))])


def _written_over(x: Tensor, value: Tensor, target: Callable[[Point], Point]) -> Tensor:
    pieces = [Piece(x, lambda index: index), Piece(cast(value, x.dtype), target)]
    return Assembly(x.shape, x.dtype, pieces, disjoint=False)


@lowers(aten.slice_scatter.default)
def _slice_scatter(
    out: TensorSpec,
    x: Tensor,
    value: Tensor,
    axis: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    box = _slice_of(x.shape, axis, start, end, step)
    require(value.shape == tuple(map(len, box)))
    return _written_over(x, value, lambda index: within(box, index))


@lowers(aten.select_scatter.default)
def _select_scatter(out: TensorSpec, x: Tensor, value: Tensor, axis: int, index: int) -> Tensor:
    box = _one_of(x.shape, axis, index)
    require(value.numel == math.prod(map(len, box)))
    return _written_over(x, reshape(value, map(len, box)), lambda index: within(box, index))


def _on_diagonal(rank: int, offset: int = 0, first: int = 0, second: int = 1) -> Callable[[Point], Point]:
    """Where each element of a diagonal lies. The diagonal is its last axis."""

    def locate(index: Point) -> Point:
        ends = {first % rank: index[-1] + max(-offset, 0), second % rank: index[-1] + max(offset, 0)}
        others = iter(index)
        return [ends[axis] if axis in ends else next(others) for axis in range(rank)]

    return locate


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def _diagonal(out: TensorSpec, x: Tensor, *which: int) -> Tensor:
    return view(x, out.shape, _on_diagonal(x.ndim, *which))


@lowers(aten.diagonal_scatter.default)
def _diagonal_scatter(out: TensorSpec, x: Tensor, value: Tensor, *which: int) -> Tensor:
    require(value.shape == torch.empty(x.shape, device="meta").diagonal(*which).shape)
    return _written_over(x, value, _on_diagonal(x.ndim, *which))


@lowers(aten.diag_embed.default)
def _diag_embed(out: TensorSpec, x: Tensor, offset: int = 0, first: int = -2, second: int = -1) -> Tensor:
    return _diagonal_scatter(out, full(out.shape, 0, out.dtype), x, offset, first, second)


@lowers(aten.diagonal_backward.default)
def _diagonal_backward(out: TensorSpec, grad: Tensor, shape: Sequence[int], *which: int) -> Tensor:
    return _diag_embed(out, grad, *which)


class BoxSum(Assembly):
    """The boxes of two tensors together. In a long chain of sums, only the one that is used is put together."""

    def __init__(self, first: Assembly, second: Assembly) -> None:
        Tensor.__init__(self, first.shape, first.dtype)
        del self.sources
        self.terms, self.order, self.frozen = (first, second), None, first.frozen and second.frozen
        self.hull = _around([_hull(first), _hull(second)])

    @cached_property
    def _whole(self) -> object:
        return from_boxes(self.shape, self.dtype, _boxes(self))

    def __getattr__(self, name: str) -> Any:
        if name in ("sources", "pieces", "disjoint"):
            return getattr(self._whole, name)
        raise AttributeError(name)


def _boxes(tensor: Assembly) -> list[tuple[Sequence[range], Tensor]]:
    boxes, pending = [], [tensor]
    while pending:
        if isinstance(term := pending.pop(), BoxSum):
            pending += term.terms[::-1]
        else:
            boxes += term.boxes
    return boxes


def _around(boxes: Sequence[Sequence[range]]) -> list[range]:
    return [range(min(s[0] for s in spans), max(s[-1] for s in spans) + 1) for spans in zip(*boxes, strict=True)]


def _hull(tensor: Assembly) -> list[range]:
    return tensor.hull if isinstance(tensor, BoxSum) else _around([ranges for ranges, _ in tensor.boxes])


def _meet(one: Sequence[range], other: Sequence[range]) -> bool:
    return all(a[0] <= b[-1] and b[0] <= a[-1] for a, b in zip(one, other, strict=True))


def add_boxes(first: Any, second: Any) -> Tensor | None:
    """The sum of two tensors that are zero but for boxes which do not meet, as the gradients of slices are."""
    if not all(isinstance(x, BoxSum) or isinstance(x, Assembly) and x.boxes for x in (first, second)):
        return None
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return None
    if _meet(_hull(first), _hull(second)):
        pairs = itertools.product(_boxes(first), _boxes(second))
        if any(_meet(one, other) for (one, _), (other, _) in pairs):
            return None
    return BoxSum(first, second)


@lowers(aten.flip.default)
def _flip(out: TensorSpec, x: Tensor, axes: Sequence[int]) -> Tensor:
    flipped = {axis % max(x.ndim, 1) for axis in axes}
    return crop(x, [range(size)[:: -1 if axis in flipped else 1] for axis, size in enumerate(x.shape)])


@lowers(aten.repeat.default)
def _repeat(out: TensorSpec, x: Tensor, counts: Sequence[int]) -> Tensor:
    added = len(counts) - x.ndim

    def locate(index: Point) -> Point:
        return [i % n if n > 1 else ZERO for i, n in zip(index[added:], x.shape, strict=True)]

    return view(x, out.shape, locate, divides=True)


@lowers(aten.unfold.default, aten.unfold_copy.default)
def _unfold(out: TensorSpec, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    require(x.ndim)
    axis %= x.ndim
    return view(x, out.shape, lambda i: [*i[:axis], i[axis] * step + i[-1], *i[axis + 1 : -1]])


@lowers(aten.tril.default)
def _tril(out: TensorSpec, x: Tensor, diagonal: int = 0) -> Tensor:
    require(abs(diagonal) < 2**31)
    return pointwise(lambda v, row, col: (col - row <= diagonal).where(v, 0), x, iota(x.shape, -2), iota(x.shape, -1))


@lowers(aten.triu.default)
def _triu(out: TensorSpec, x: Tensor, diagonal: int = 0) -> Tensor:
    require(abs(diagonal) < 2**31)
    return pointwise(lambda v, row, col: (col - row >= diagonal).where(v, 0), x, iota(x.shape, -2), iota(x.shape, -1))


def _strided(flat: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Callable[[Point], Point]:
    require(0 <= offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) < flat.numel)

    def locate(index: Point) -> Point:
        return [dot(index, strides, offset)]

    return locate


@lowers(strided_read)
def _strided_read(out: TensorSpec, flat: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return view(flat, shape, _strided(flat, shape, strides, offset))


@lowers(strided_write)
def _strided_write(out: TensorSpec, flat: Tensor, value: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    reach = 0
    for stride, size in sorted(zip(strides, value.shape, strict=True)):
        require(size == 1 or stride > reach)  # Otherwise elements may overlap.
        reach += stride * (size - 1)
    return _written_over(flat, value, _strided(flat, value.shape, strides, offset))
