"""Ops that make tensors, or move elements about in a way that is fixed while compiling."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from abele.errors import AbeleError
from abele.onnx.checks import StaticFloat, axes_of, axis_of, listed, scalar, spaced
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import checked_shape, torch_dtype
from abele.onnx.registry import Verbatim, graphcore, lowers
from abele.sdk.popart_enums import DataType


@lowers("Constant")
def constant(
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    given = [tensor for tensor in (value, sparse_value) if tensor is not None]
    given += [torch.tensor(v, dtype=torch.float32) for v in (value_float, value_floats) if v is not None]
    given += [torch.tensor(v, dtype=torch.int64) for v in (value_int, value_ints) if v is not None]
    if len(given) != 1:
        found = "Found more than one" if given else "Could not find the"
        raise AbeleError(f"{found} 'value' attribute on the constant node.")
    return given[0]


@lowers("ConstantOfShape", static=["shape"])
def constant_of_shape(shape: list[int], *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(checked_shape(listed(shape)))


@lowers("Range", static=["start", "limit", "delta"])
def range_(
    start: StaticFloat, limit: StaticFloat, delta: StaticFloat, *, call: NodeContext, stash_type: int = 1
) -> Tensor:
    start, limit, delta = scalar(start), scalar(limit), scalar(delta)
    dtype = call.inputs[0].dtype
    count = math.ceil((limit - start) / delta) if dtype.is_floating_point else -((start - limit) // delta)
    steps = torch.arange(*checked_shape([max(int(count), 0)]), dtype=torch.float64 if dtype.is_floating_point else None)
    return (start + steps * delta).to(dtype)


@lowers("EyeLike", unsigned=True)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (rows[:, None] + k == columns).to(x.dtype if dtype is None else torch_dtype(dtype))


@graphcore("Init")
def init(*, shape: list[int], data_type: int, init_type: int, tensor_type: int = 0, batch_axis: int = -1) -> Tensor:
    """Zeros, which also serve where the contents are left undefined. The type has PopART's number, not ONNX's."""
    dtype = torch_dtype(TensorProto.DataType.Value(DataType(data_type).name))
    return torch.zeros((), dtype=dtype).expand(checked_shape(shape))


@graphcore("Zeros")
def zeros(*, shape: list[int], dtype: int = 1) -> Tensor:
    return torch.zeros((), dtype=torch_dtype(dtype)).expand(checked_shape(shape))


@graphcore("ZerosLike")
@graphcore("UnaryZeroGrad")
def zeros_like(x: Tensor) -> Tensor:
    return torch.zeros_like(x)


@lowers("Shape", unsigned=True)
def shape_(x: Tensor, *, call: NodeContext, start: int = 0, end: int | None = None) -> Tensor:
    return call.constant(list(x.shape[start:end]), torch.int64)


@lowers("Size", unsigned=True)
def size_(x: Tensor, *, call: NodeContext) -> Tensor:
    return call.constant(x.numel(), torch.int64)


@lowers("Identity", unsigned=True)
@graphcore("Nop", unsigned=True)
@graphcore("AutoLossScaleProxy", unsigned=True)
def identity(x: Tensor | list[Tensor] | None) -> Tensor | list[Tensor] | None:
    return x


@graphcore("TensorRemap", unsigned=True)
def tensor_remap(x: Tensor, reference: Tensor | None = None, *, remap_type: int = 0) -> Tensor:
    return x


@graphcore("Detach", unsigned=True)
def detach(x: Tensor, *, call: NodeContext) -> Tensor:
    return call.run.alias(x.detach(), x)


@lowers("Reshape", static=["shape"])
@graphcore("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    shape = listed(shape)
    if shape.count(-1) > 1:
        raise AbeleError("shape input to ReshapeOp can only use -1 to specify one unknown dimension")
    if min(shape, default=0) < -1:
        raise AbeleError(f"Dimension, {min(shape)}, of new shape for Reshape cannot be smaller than -1.")
    if not allowzero:
        shape = [x.shape[axis] if size == 0 and axis < x.dim() else size for axis, size in enumerate(shape)]
    count, attempt = abs(math.prod(shape)), f"Trying to reshape from {spaced(x.shape)} to {spaced(shape)}."
    if -1 in shape and (not count or x.numel() % count):
        raise AbeleError(f"Incompatible inferred dimension, not whole number. {attempt}")
    if -1 not in shape and count != x.numel():
        raise AbeleError(
            f"{attempt} The number of elements of the input is {x.numel()}, while the number of elements of the "
            f"output is {count}. The number of elements cannot change for a ReshapeOp"
        )
    return x.reshape(shape)


@lowers("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if abs(axis) > x.dim():
        raise AbeleError(f"invalid axis {axis} in flattenOpFactory: the input has rank {x.dim()}.")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@lowers("Squeeze", static=["axes"])
def squeeze(x: Tensor, axes: list[int] | None = None, *, call: NodeContext) -> Tensor:
    if axes is None or (axes == [] and call.node.opset < 13):
        return x.squeeze()
    axes = axes_of(axes, x.dim())
    if any(x.shape[axis] != 1 for axis in axes):
        raise AbeleError(f"The axes {axes} of the shape {list(x.shape)} do not all have size 1.")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


@lowers("Unsqueeze", static=["axes"])
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted(axes_of(axes, x.dim() + len(listed(axes)))):
        x = x.unsqueeze(axis)
    return x


@lowers("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    if perm and len(perm) != x.dim():
        raise Verbatim(
            f"Rank of permutation tensor {spaced(perm)}, rank {len(perm)} must be equal to rank of input tensor, "
            f"shape {spaced(x.shape)}, rank {x.dim()}."
        )
    if perm and len({axis_of(axis, x.dim()) for axis in perm}) < len(perm):
        raise AbeleError(f"perm is {perm}, but must name each axis once.")
    return x.permute(perm or list(reversed(range(x.dim()))))


@lowers("Expand", static=["shape"])
def expand(x: Tensor, shape: list[int]) -> Tensor:
    shape = listed(shape)
    if any(m != n and 1 not in (m, n) for m, n in zip(reversed(x.shape), reversed(shape), strict=False)):
        raise AbeleError(
            f"{list(x.shape)} cannot become {shape}. "
            "Expand shape constraint: corresponding dimensions must have the same value or one of them must be 1"
        )
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@lowers("Tile", static=["repeats"])
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    checked_shape([size * count for size, count in zip(x.shape, repeats, strict=True)])
    return x.repeat(repeats)


@lowers("Concat")
def concat(*tensors: Tensor, axis: int) -> Tensor:
    if not tensors:
        raise AbeleError("Cannot concat zero tensors")
    types = {tensor.dtype for tensor in tensors}
    if len(types) > 1 and types != {torch.int32, torch.int64}:
        raise AbeleError("All input tensor types to a concat operation must be equal.")
    rank = tensors[0].dim()
    if not -rank <= axis < rank:
        raise AbeleError(f"Attribute 'axis' of ConcatOp, {axis}, is outside of acceptable range [{-rank}, {rank - 1}]")
    axis %= rank
    first, *others = ([size for i, size in enumerate(tensor.shape) if i != axis] for tensor in tensors)
    for index, other in enumerate(others, 1):
        if other != first and tensors[index].numel() and tensors[0].numel():
            if tensors[index].dim() != rank:
                raise AbeleError(
                    f"Input {index} of {len(tensors)} to concat does not have matching output rank. "
                    f"It has rank {tensors[index].dim()}, and the first has rank {rank}."
                )
            raise AbeleError(
                f"Input {index} to concat does not have matching shape. It is {list(tensors[index].shape)}, "
                f"but the first is {list(tensors[0].shape)} and the axis {axis}."
            )
    return torch.cat(tensors, axis)


@lowers("Split", static=["split"])
def split_(
    x: Tensor, split: list[int] | None = None, *, call: NodeContext, axis: int = 0, num_outputs: int = 0
) -> tuple:
    if not -x.dim() <= axis < x.dim():
        raise AbeleError(f"Axis {axis} is out of range for tensor with {x.dim()} dims")
    size, parts = x.shape[axis], num_outputs or call.outputs
    if parts != call.outputs or (split and len(split) != parts):
        raise AbeleError("Number of outputs does not match number of requested splits")
    if not split:
        if size % parts and not num_outputs:
            raise AbeleError(f"A size of {size} may not be split into equally sized parts along axis {axis}")
        chunk = -(-size // parts)
        split = [min(chunk, max(size - index * chunk, 0)) for index in range(parts)]
    if sum(split) != size:
        raise AbeleError(f"The parts are {spaced(split)}: splits {sum(split)} invalid for dimension of size {size}")
    return tuple(x.split(split, axis))


@lowers("Slice", static=["starts", "ends", "axes", "steps"])
@graphcore("Slice")
def slice_(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    starts, ends = listed(starts), listed(ends)
    axes = axes_of(list(range(len(starts))) if axes in (None, []) else axes, x.dim())
    steps = [1] * len(starts) if steps in (None, []) else listed(steps)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        # Unlike Python, ONNX clamps the start of a backward slice to the first element.
        picked = range(size)[max(start, -size) : end : step]
        if not picked:
            x = x.narrow(axis, 0, 0)
            continue
        low, high = sorted((picked[0], picked[-1]))
        x = x[(slice(None),) * axis + (slice(low, high + 1, min(abs(step), size)),)]
        x = x.flip(axis) if step < 0 else x
    return x


@graphcore("Subsample")
def subsample(x: Tensor, *, strides: list[int]) -> Tensor:
    if 0 in strides:
        raise Verbatim(f"Strides invalid. 0 stride at index {strides.index(0)}")
    return x[tuple(slice(None, None, stride) for stride in strides)]


@graphcore("Reverse")
def reverse(x: Tensor, *, dimensions: list[int]) -> Tensor:
    for axis in dimensions:
        if axis < 0:
            raise AbeleError(f"invalid dimension '{axis}'. Only positive dimensions are supported")
        if axis >= x.dim():
            raise AbeleError(f"invalid dimension '{axis}' for input tensor of rank {x.dim()}")
        if dimensions.count(axis) > 1:
            raise AbeleError(f"Dimension {axis} appears multiple times in the list of dimensions of ReverseOp.")
    return x.flip(dimensions)


def torch_pads(before: list[int], after: list[int]) -> list[int]:
    """Paddings in the order that `F.pad` takes."""
    return [amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair]


@lowers("Pad", static=["pads", "axes"], fixed=["value"])
def pad(
    x: Tensor,
    pads: list[int],
    value: Any = None,
    axes: list[int] | None = None,
    *,
    call: NodeContext,
    mode: str = "constant",
) -> Tensor:
    axes = list(range(x.dim())) if axes is None else axes_of(axes, x.dim())
    if len(pads) != 2 * len(axes):
        raise AbeleError(f"Expected pads to be exactly 2x the number of axes, {len(axes)}, but they are {pads}.")
    before, after = [0] * x.dim(), [0] * x.dim()
    for index, axis in enumerate(axes):
        before[axis], after[axis] = pads[index], pads[index + len(axes)]
    checked_shape([sum(sizes) for sizes in zip(before, x.shape, after, strict=True)])
    amounts = torch_pads(before, after)
    added, removed = [max(amount, 0) for amount in amounts], [min(amount, 0) for amount in amounts]
    if mode == "constant":
        number = call.as_python(value) if isinstance(value, Tensor) else value or 0
        if number is not None:
            x = F.pad(x, added, value=scalar(number or 0))
        else:
            inside = F.pad(torch.ones_like(x, dtype=torch.bool), added)
            x = torch.where(inside, F.pad(x, added), value.detach().reshape(()))
        return F.pad(x, removed) if any(removed) else x
    x = F.pad(x, removed) if any(removed) else x
    for axis, size in enumerate(x.shape):
        if before[axis] > 0 or after[axis] > 0:
            positions = torch.arange(-max(before[axis], 0), size + max(after[axis], 0), device=x.device)
            x = x.index_select(axis, _source_of(positions, size, mode))
    return x


def _source_of(positions: Tensor, size: int, mode: str) -> Tensor:
    if mode == "wrap":
        return positions % size
    if mode == "edge" or size == 1:
        return positions.clamp(0, size - 1)
    return size - 1 - (positions % (2 * size - 2) - (size - 1)).abs()


@lowers("DepthToSpace")
@graphcore("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    if mode == "DCR":
        x = x.reshape(n, blocksize, blocksize, c // blocksize**2, h, w).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, c // blocksize**2, blocksize, blocksize, h, w).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(n, c // blocksize**2, h * blocksize, w * blocksize)


@lowers("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, c, h, w = x.shape
    x = x.reshape(n, c, h // blocksize, blocksize, w // blocksize, blocksize)
    x = x.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(n, c * blocksize**2, h // blocksize, w // blocksize)


@lowers("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    diagonal = columns - rows[:, None] - (0 if k is None else k.reshape(()))
    return x.masked_fill(diagonal < 0 if upper else diagonal > 0, 0)
