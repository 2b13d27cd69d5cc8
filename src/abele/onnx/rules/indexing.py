"""Ops that read or write at positions which another tensor gives."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from abele import ops
from abele.errors import AbeleError
from abele.onnx.checks import StaticFloat, axes_of, axis_of, one_of, scalar, spaced
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import checked_shape
from abele.onnx.registry import graphcore, lowers
from abele.ops.bodies import local
from abele.torch_compat.autograd import Context

SCATTER_REDUCTIONS = {"add": "sum", "sum": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_front(indices: Tensor, size: int) -> Tensor:
    """Negative indices count from the end. One out of range stays out of range, for the kernel to refuse."""
    if indices.is_floating_point():
        raise AbeleError(f"The indices must be integers, not {indices.dtype}.")
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


def _gather_axis(x: Tensor, axis: int, op: str = "GatherOp") -> int:
    if not -x.dim() <= axis < x.dim():
        raise AbeleError(f"{op}::setup axis = {axis} is outside the acceptable range [{-x.dim()}, {x.dim() - 1}]")
    return axis % x.dim()


@lowers("Gather")
def gather(x: Tensor, indices: Tensor, *, call: NodeContext, axis: int = 0) -> Tensor:
    axis = _gather_axis(x, axis)
    if indices.dim() == 0 and isinstance(index := call.as_python(indices), int):
        return x.select(axis, index)
    indices = _from_front(indices, x.shape[axis])
    if axis == 0 and x.dim() == 2 and x.is_floating_point():
        return F.embedding(indices, x)
    return x.index_select(axis, indices.flatten()).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@graphcore("GroupedGather")
def grouped_gather(x: Tensor, indices: Tensor, *, call: NodeContext, axis: int = 0, group_size: int = 1) -> Tensor:
    """With more than one group, the first dimension of both inputs picks the group."""
    if group_size == 1:
        return gather(x, indices, call=call, axis=axis)
    if (axis := _gather_axis(x, axis)) == 0:
        raise AbeleError(f"GatherOp::setup axis = {axis} indicates the dimension of the group")
    flat = _from_front(indices, x.shape[axis]).reshape(group_size, *[1] * (axis - 1), -1, *[1] * (x.dim() - axis - 1))
    picked = x.gather(axis, flat.expand(*x.shape[:axis], -1, *x.shape[axis + 1 :]))
    return picked.reshape(x.shape[:axis] + indices.shape[1:] + x.shape[axis + 1 :])


@lowers("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.dim())
    return x.gather(axis, _from_front(indices, x.shape[axis]))


def _coordinates(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, ...]:
    """One index tensor for each leading dimension of `x`, from coordinates along the last axis of `indices`."""
    batches = [
        torch.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (indices.dim() - 2 - axis))
        for axis in range(batch_dims)
    ]
    return *batches, *indices.long().unbind(-1)


@lowers("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return x[_coordinates(x, indices, batch_dims)]


def _spelt_out(indices: Tensor, target: Tensor, axis: int) -> Tensor:
    """Given broadcast indices, torch's reducing scatters write to wrong places if the target is wider than they are."""
    wider = any(size != target.shape[dim] for dim, size in enumerate(indices.shape) if dim != axis)
    return indices.contiguous() if wider else indices


@lowers("Scatter")
@lowers("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    axis = axis_of(axis, x.dim())
    indices = _from_front(indices, x.shape[axis])
    if one_of("reduction", reduction, ("none", *SCATTER_REDUCTIONS)) == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, _spelt_out(indices, x, axis), updates, SCATTER_REDUCTIONS[reduction])


@lowers("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    if one_of("reduction", reduction, ("none", *SCATTER_REDUCTIONS)) in ("none", "add"):
        return x.index_put(_coordinates(x, indices), updates, accumulate=reduction == "add")
    rows = torch.arange(math.prod(x.shape[:depth]), device=x.device).reshape(x.shape[:depth])
    updates = updates.reshape(-1, math.prod(x.shape[depth:]))
    targets = rows[_coordinates(x, indices)].reshape(-1, 1).expand_as(updates)
    return (
        x.reshape(rows.numel(), -1).scatter_reduce(0, targets, updates, SCATTER_REDUCTIONS[reduction]).reshape(x.shape)
    )


def _aligned_indices(indices: Tensor, source: Tensor, axis: int, grouped: bool, broadcast: bool) -> Tensor:
    """The indices at the rank of the source. A vector of them, or one for each group, lies along the axis."""
    if indices.dim() > source.dim():
        raise AbeleError(
            f"Invalid rank for indices input. Indices rank {indices.dim()} must be <= data input rank {source.dim()}."
        )
    shape = list(indices.shape)
    if indices.dim() - grouped == 1:
        shape[grouped:grouped] = [1] * (axis - grouped)
    shape += [1] * (source.dim() - len(shape))
    if any(size > limit for size, limit in zip(shape, source.shape, strict=True)):
        raise AbeleError(
            f"Failed to expand 'indices' shape {spaced(indices.shape)} to match 'src' shape {spaced(source.shape)} "
            f"using reduction axis = {axis}."
        )
    spread = any(size != 1 for dim, size in enumerate(shape) if dim != axis and dim >= grouped)
    if broadcast and shape != list(source.shape) and spread:
        raise AbeleError("Partial broadcasting of indices is not currently supported.")
    return indices.long().reshape(shape).expand(source.shape if broadcast else shape)


@graphcore("ScatterReduce")
def scatter_reduce(
    source: Tensor,
    indices: Tensor,
    initial: Tensor | None = None,
    *,
    axis_size: int,
    axis: int = -1,
    reduction: str = "sum",
    group_size: int = 1,
    enable_index_broadcast: int = 1,
) -> Tensor:
    """Without initial values, a position that nothing is scattered to holds 0, or 1 for a product."""
    axis = _gather_axis(source, axis, "ScatterReduceOp")
    indices = _aligned_indices(indices, source, axis, group_size > 1, bool(enable_index_broadcast))
    source = source[tuple(slice(size) for size in indices.shape)]
    reduction = reduction.lower()
    shape = checked_shape([*indices.shape[:axis], axis_size, *indices.shape[axis + 1 :]])
    base = source.new_full(shape, int(reduction == "mul")) if initial is None else initial
    indices = _spelt_out(indices, base, axis)
    if reduction == "none":
        return base.scatter(axis, indices, source)
    if reduction in ("add", "sum"):
        return base.scatter_add(axis, indices, source)
    if reduction == "mul":
        return base.scatter_reduce(axis, indices, source, "prod")
    return _ScatteredExtreme.apply(
        *local([base, source]), indices, axis, SCATTER_REDUCTIONS[reduction], initial is not None
    )


class _ScatteredExtreme(torch.autograd.Function):
    """The whole gradient goes to each element that equals the result, where torch shares it out."""

    @staticmethod
    def forward(
        context: Context, base: Tensor, source: Tensor, indices: Tensor, axis: int, kind: str, keep: bool
    ) -> Tensor:
        result = base.scatter_reduce(axis, indices, source, kind, include_self=keep)
        context.save_for_backward(base, source, indices, result)
        context.axis = axis
        return result

    @staticmethod
    def backward(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        base, source, indices, result = context.saved_tensors
        won = source == result.gather(context.axis, indices)
        to_source = torch.where(won, gradient.gather(context.axis, indices), 0)
        return torch.where(base == result, gradient, 0), to_source, None, None, None, None


@lowers("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = axis_of(axis, cache.dim())
    positions = _along(update, axis)
    if starts is not None:
        positions = positions + starts.reshape(-1, *[1] * (cache.dim() - 1))
    if one_of("mode", mode, ("linear", "circular")) == "circular":
        positions = positions % cache.shape[axis]
    return cache.scatter(axis, positions.expand_as(update), update)


def _along(x: Tensor, axis: int) -> Tensor:
    """Each element's index along an axis, in a shape that broadcasts to that of `x`."""
    return torch.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (x.dim() - axis - 1))


@lowers("OneHot", static=["depth"])
def one_hot(indices: Tensor, depth: StaticFloat, values: Tensor, *, call: NodeContext, axis: int = -1) -> Tensor:
    depth, axis = int(scalar(depth)), axis_of(axis, indices.dim() + 1)
    checked_shape([*indices.shape, depth])
    classes = torch.arange(depth, device=indices.device).reshape(-1, *[1] * (indices.dim() - axis))
    # Negative indices count from the end since opset 11. Before, they give no hot element.
    indices = _from_front(indices.long(), depth if call.node.opset >= 11 else 0)
    return torch.where(indices.unsqueeze(axis) == classes, values.flatten()[1], values.flatten()[0])


@lowers("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    times, lengths = _along(x, time_axis), lengths.long().reshape(-1, *[1] * (x.dim() - batch_axis - 1))
    return x.gather(time_axis, torch.where(times < lengths, lengths - 1 - times, times).expand_as(x))


def _block(x: Tensor, starts: Tensor, axes: list[int], sizes: list[int]) -> list[tuple[int, Tensor, int]]:
    if not len(axes) == len(sizes) == starts.numel():
        raise AbeleError(f"The axes {axes}, the sizes {sizes} and the index of {starts.numel()} differ in length.")
    return list(zip(axes_of(axes, x.dim()), starts.flatten().unbind(), sizes, strict=True))


@graphcore("DynamicSlice")
def dynamic_slice(
    x: Tensor, starts: Tensor, like: Tensor | None = None, *, axes: list[int], sizes: list[int], noOverlap: int = 0
) -> Tensor:
    for axis, start, size in _block(x, starts, axes, sizes):
        x = ops.dynamic_slice(x, axis, start, size)
    return x if like is None else x.reshape(like.shape)


def _write_block(x: Tensor, source: Tensor | None, block: list[tuple[int, Tensor, int]], add: bool) -> Tensor:
    """Write `source`, or zeros, into the block. Over several axes, that is one slab within another."""
    if not block:
        if source is not None and source.numel() != x.numel():
            raise AbeleError(f"The update is {spaced(source.shape)}, but the axes and sizes pick {spaced(x.shape)}.")
        source = torch.zeros_like(x) if source is None else source.reshape(x.shape)
        return x + source if add else source
    (axis, start, size), *inner = block
    return ops.dynamic_update(x, _write_block(ops.dynamic_slice(x, axis, start, size), source, inner, add), axis, start)


@graphcore("DynamicUpdate")
def dynamic_update(
    x: Tensor, starts: Tensor, source: Tensor, *, axes: list[int], sizes: list[int], noOverlap: int = 0
) -> Tensor:
    block = _block(x, starts, axes, sizes)
    if not (noOverlap and x.requires_grad):
        return _write_block(x, source, block, add=False)
    return _WholeGradient.apply(_write_block(x.detach(), source, block, add=False), *local([x]))


class _WholeGradient(torch.autograd.Function):
    """With the promise that updates do not overlap, PopART does not clear the overwritten part of the gradient."""

    @staticmethod
    def forward(context: Context, result: Tensor, before: Tensor) -> Tensor:
        return result.view_as(result)

    @staticmethod
    def backward(context: Context, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


@graphcore("DynamicAdd")
def dynamic_add(
    x: Tensor, starts: Tensor, source: Tensor, *, axes: list[int], sizes: list[int], noOverlap: int = 0
) -> Tensor:
    return _write_block(x, source, _block(x, starts, axes, sizes), add=True)


@graphcore("DynamicZero")
def dynamic_zero(x: Tensor, starts: Tensor, *, axes: list[int], sizes: list[int], noOverlap: int = 0) -> Tensor:
    return _write_block(x, None, _block(x, starts, axes, sizes), add=False)


def copy_runs(source: Tensor, target: Tensor, lengths: Tensor, source_starts: Tensor, target_starts: Tensor) -> Tensor:
    """`target`, with runs of rows of `source` copied into it."""
    offsets = torch.arange(len(target), device=target.device)[:, None] - target_starts.long()
    inside = (offsets >= 0) & (offsets < lengths.long())
    rows = source.index_select(0, torch.where(inside, offsets + source_starts.long(), 0).amax(1))
    return torch.where(inside.any(1).reshape(-1, *[1] * (target.dim() - 1)), rows.reshape(target.shape), target)


@graphcore("SequenceSlice")
def sequence_slice(
    source: Tensor,
    target: Tensor,
    lengths: Tensor,
    source_starts: Tensor,
    target_starts: Tensor,
    *,
    zeroUnused: int = 0,
) -> Tensor:
    return copy_runs(source, torch.zeros_like(target) if zeroUnused else target, lengths, source_starts, target_starts)
