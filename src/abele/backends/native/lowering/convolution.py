"""Convolutions of any rank, and their gradients, as products of windows. Channels lie innermost in memory."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from abele.backends.native.index import Index
from abele.backends.native.lowering import depthwise, large_tiles, winograd
from abele.backends.native.lowering.narrow import bytes_in_memory, multiply_bytes, multiply_steps
from abele.backends.native.lowering.products import check_precision, contract
from abele.backends.native.lowering.reductions import reduce
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.packing import PANEL, STEP
from abele.backends.native.scalar import COMPUTED_AS
from abele.backends.native.tensor import (
    Point,
    Tensor,
    cast,
    crop,
    from_boxes,
    in_memory,
    move_axis,
    pad,
    permute,
    pointwise,
    reshape,
    view,
)
from abele.ir import TensorSpec
from abele.ops.formats import byte_convolution

#: The gradient of a strided convolution is one product for each phase of the stride, up to this many.
_MOST_PHASES = 16
_MANY_CHANNELS = 256
#: An image with so few is read a plane at a time, as it mostly comes. No vector could move it to another order.
_FEW_CHANNELS = 4
#: So many products of a signed byte with another add up exactly in float32.
_EXACT_BYTES = 512


class Window(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    padding: int
    dilation: int

    def reach(self, count: int) -> int:
        """How much of the padded axis `count` windows span."""
        return (count - 1) * self.stride + (self.size - 1) * self.dilation + 1


def windows_of(*settings: Sequence[int], rank: int) -> list[Window]:
    return [Window(*axis) for axis in zip(*(list(s) * (rank // len(s)) for s in settings), strict=True)]


def channels_last(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim), 1]


def padded(
    x: Tensor, windows: Sequence[Window], counts: Sequence[int], fill: float = 0, order: Sequence[int] | None = None
) -> Tensor:
    axes = zip(windows, counts, x.shape[2:], strict=True)
    margins = [(w.padding, max(w.reach(count) - w.padding - size, 0)) for w, count, size in axes]
    return pad(x, margins, fill, order or channels_last(x))


def slide(x: Tensor, windows: Sequence[Window], counts: Sequence[int]) -> Tensor:
    """`[batch, channels, *counts, *window sizes]`, from a tensor that is already padded."""
    rank = len(windows)

    def locate(i: Point) -> list[Index]:
        return [*i[:2], *(i[2 + a] * w.stride + i[2 + rank + a] * w.dilation for a, w in enumerate(windows))]

    return view(x, [*x.shape[:2], *counts, *(window.size for window in windows)], locate)


def _grouped(x: Tensor, axis: int, groups: int) -> Tensor:
    """Split the groups off `axis`, and put them first."""
    return move_axis(reshape(x, [*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]]), axis, 0)


def _correlate(
    x: Tensor, filters: Tensor, windows: Sequence[Window], counts: Sequence[int], backwards: bool = False
) -> Tensor:
    """Multiply the windows of a padded `x` by filters `[groups, outputs, inputs, *sizes]`, perhaps last tap first."""
    groups, outputs, rank = *filters.shape[:2], filters.ndim - 3
    patches = slide(x, windows, counts)
    if backwards:
        patches, filters = _backwards(patches, rank), _backwards(filters, rank)
    filters = move_axis(filters, 1, -1)
    if outputs == 1 and groups > 1:  # Depthwise: the vectors run along the groups.
        filters = in_memory(filters, [*range(1, filters.ndim), 0])
    result = contract(move_axis(_grouped(patches, 1, groups), 2, 2 + rank), filters, 1)
    result = permute(result, [1, 0, rank + 2, *range(2, rank + 2)])
    return reshape(result, [result.shape[0], groups * outputs, *result.shape[3:]])


def _by_tiles(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, counts: Sequence[int], turned: bool
) -> Tensor | None:
    """By one of Winograd's methods, if any pays."""
    padding = [2 - window.padding if turned else window.padding for window in windows]
    methods = (large_tiles, winograd) if winograd.fits(groups, windows) else ()
    return next(
        (each.convolve(x, weight, padding, counts, turned) for each in methods if each.pays(x, weight, counts)), None
    )


def _forward(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, counts: Sequence[int]) -> Tensor:
    if result := _by_tiles(x, weight, windows, groups, counts, False):
        return result
    if depthwise.fits(x, groups, weight.shape[0], windows):
        return depthwise.convolve(x, weight, windows, counts)
    order = range(x.ndim) if x.shape[1] <= _FEW_CHANNELS and groups == 1 else None
    return _correlate(padded(x, windows, counts, 0, order), _grouped(weight, 0, groups), windows, counts)


def _weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    rank, counts = len(windows), grad.shape[2:]
    if winograd.fits(groups, windows) and winograd.pays(x, weight, counts):
        return winograd.weight_gradient(x, grad, [window.padding for window in windows])
    if depthwise.fits(x, groups, grad.shape[1], windows):
        return depthwise.weight_gradient(x, grad, windows)
    x, grad = padded(x, windows, counts), in_memory(grad, channels_last(grad))
    patches = _grouped(slide(x, windows, counts), 1, groups)
    patches = permute(patches, [0, 2, *range(3 + rank, 3 + 2 * rank), 1, *range(3, 3 + rank)])
    grads = move_axis(_grouped(grad, 1, groups), 2, -1)
    result = move_axis(contract(patches, grads, 1), -1, 1)
    return reshape(result, [grad.shape[1], *result.shape[2:]])


class _Phase(NamedTuple):
    """Along one axis, the inputs that are a multiple of the stride apart, and the taps that reach them."""

    inputs: range
    taps: range
    #: The first input is reached by tap `taps[t]` of window `first + t * spacing`.
    first: int
    spacing: int


def _phases(window: Window, size: int) -> list[_Phase]:
    common = math.gcd(window.stride, window.dilation)
    phases = []
    for start in range(min(window.stride, size)):
        taps = [t for t in range(window.size) if (start + window.padding - t * window.dilation) % window.stride == 0]
        if taps:
            first = (start + window.padding - taps[-1] * window.dilation) // window.stride
            backwards = range(taps[-1], taps[0] - 1, -window.stride // common)
            phases.append(_Phase(range(start, size, window.stride), backwards, first, window.dilation // common))
    return phases


def _backwards(x: Tensor, axes: int) -> Tensor:
    return crop(x, [range(size)[:: -1 if axis >= x.ndim - axes else 1] for axis, size in enumerate(x.shape)])


def _from_patches(grad: Tensor, weight: Tensor, shape: Sequence[int]) -> Tensor:
    """For windows that lie side by side. One product gives each its whole patch."""
    rank, sizes, counts = grad.ndim - 2, weight.shape[2:], grad.shape[2:]
    filters = reshape(move_axis(weight, 1, -1), [weight.shape[0], weight.numel // weight.shape[0]])
    patches = reshape(contract(move_axis(grad, 1, -1), filters), [shape[0], *counts, *sizes, shape[1]])
    paired = permute(patches, [0, -1, *(axis for a in range(1, rank + 1) for axis in (a, a + rank))])
    covered = reshape(paired, [*shape[:2], *map(operator.mul, counts, sizes)])
    margins = [(0, whole - part) for whole, part in zip(shape, covered.shape, strict=True)]
    return pad(covered, margins, 0, channels_last(covered))


def _input_gradient(
    grad: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, shape: Sequence[int]
) -> Tensor:
    if tiled := _by_tiles(grad, weight, windows, groups, shape[2:], True):
        return tiled
    if all(w.size == w.stride > 1 == w.dilation and not w.padding for w in windows) and groups == 1:
        return _from_patches(grad, weight, shape)
    by_axis = [_phases(window, size) for window, size in zip(windows, shape[2:], strict=True)]
    require(0 < math.prod(map(len, by_axis)) <= _MOST_PHASES)
    margins = []
    for phases, size in zip(by_axis, grad.shape[2:], strict=True):
        end = max(p.first + len(p.inputs) + (len(p.taps) - 1) * p.spacing for p in phases)
        margins.append((max(0, -min(p.first for p in phases)), max(0, end - size)))
    wider = pad(grad, margins, 0, channels_last(grad))
    filters = move_axis(_grouped(weight, 0, groups), 2, 1)
    boxes = []
    for phase in itertools.product(*by_axis):
        starts = [range(p.first + before, n) for p, (before, _), n in zip(phase, margins, wider.shape[2:], strict=True)]
        shifted = crop(wider, [*map(range, grad.shape[:2]), *starts])
        own = crop(filters, [*map(range, filters.shape[:3]), *(p.taps for p in phase)])
        steps, counts = [Window(len(p.taps), 1, -p.first, p.spacing) for p in phase], [len(p.inputs) for p in phase]
        if depthwise.fits(grad, groups, shape[1], steps):
            result = depthwise.convolve(grad, own, steps, counts)
        else:  # Large filters are copied sooner in their own order.
            result = _correlate(shifted, own, steps, counts, backwards=own.shape[2] >= _MANY_CHANNELS)
        boxes.append(([*map(range, shape[:2]), *(p.inputs for p in phase)], result))
    if boxes[0][1].shape == tuple(shape):
        return boxes[0][1]
    return from_boxes(shape, torch.float32, boxes, order=channels_last(grad))


def _check_types(x: Tensor, weight: Tensor, other: Tensor | None, outputs: int) -> None:
    require(COMPUTED_AS[x.dtype] == torch.float32 and all(each.dtype == x.dtype for each in (weight, other) if each))
    check_precision(x.dtype, weight.shape[1], outputs * weight.numel // weight.shape[0])


@lowers(aten.convolution.default)
def _convolution(out: TensorSpec, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = settings
    _check_types(x, weight, bias, out.numel)
    require(x.ndim == weight.ndim)
    windows = windows_of(weight.shape[2:], stride, padding, dilation, rank=x.ndim - 2)
    if transposed:
        result = _input_gradient(x, weight, windows, groups, out.shape)
    else:
        result = _forward(x, weight, windows, groups, out.shape[2:])
    return pointwise(operator.add, result, reshape(bias, [bias.numel, *[1] * len(windows)])) if bias else result


@lowers(byte_convolution)
def _of_bytes(out: TensorSpec, x: Tensor, filters: Tensor, *settings: Any) -> Tensor:
    """Windows of whole steps are read in place, and others are copied. With few channels, float32 is faster."""
    (stride, dilation, groups, is_exact), counts, depth = settings, out.shape[2:], filters.numel // filters.shape[0]
    windows = windows_of(filters.shape[2:], stride, [0], dilation, rank=x.ndim - 2)
    if groups > 1 or (x.shape[1] % PANEL and depth <= _EXACT_BYTES):
        require(depth <= _EXACT_BYTES or not is_exact)
        x = padded(cast(x, torch.float32), windows, counts)
        return _correlate(x, _grouped(cast(filters, torch.float32), 0, groups), windows, counts)
    patches = move_axis(slide(bytes_in_memory(x, channels_last(x)), windows, counts), 1, -1)
    columns = move_axis(reshape(move_axis(filters, 1, -1), [filters.shape[0], depth]), 0, 1)
    if x.shape[1] % STEP or all(window.size == window.stride == 1 for window in windows):
        sums = multiply_bytes(None, reshape(patches, [patches.numel // depth, depth]), columns)
    else:
        steps = reshape(patches, [*patches.shape[:-1], x.shape[1] // STEP, STEP])
        sums = multiply_steps(steps, columns, len(windows) + 1)
    return move_axis(reshape(sums, [x.shape[0], *counts, filters.shape[0]]), -1, 1)


@lowers(aten.convolution_backward.default)
def _convolution_backward(outs: list[Any], grad: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> list[Any]:
    _, stride, padding, dilation, transposed, _, groups, wanted = settings
    _check_types(x, weight, grad, grad.numel)
    windows = windows_of(weight.shape[2:], stride, padding, dilation, rank=x.ndim - 2)
    grad = in_memory(grad, channels_last(grad))
    results: list[Tensor | None] = [None] * 3
    if outs[0] and transposed:
        results[0] = _forward(grad, weight, windows, groups, x.shape[2:])
    elif outs[0]:
        results[0] = _input_gradient(grad, weight, windows, groups, x.shape)
    results[1] = _weight_gradient(*((grad, x) if transposed else (x, grad)), weight, windows, groups)
    results[2] = reshape(reduce(grad, [0, *range(2, grad.ndim)]), [grad.shape[1]])
    return results
