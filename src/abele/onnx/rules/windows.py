"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.errors import AbeleError
from abele.onnx.checks import spaced
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import checked_shape
from abele.onnx.integers import Bytes, dequantized
from abele.onnx.registry import graphcore, lowers
from abele.onnx.rules.arithmetic import same_type
from abele.onnx.rules.shapes import torch_pads
from abele.ops.formats import byte_convolution

Ints = Sequence[int]


def _per_axis(name: str, values: Ints, count: int, default: int) -> list[int]:
    if values and len(values) != count:
        raise AbeleError(f"Length of {name} vector {len(values)} != {count}, as the spatial dimensions need.")
    if default and min(values, default=1) < 1:
        raise AbeleError(f"The {name} {list(values)} must be positive.")
    return list(values) or [default] * count


def _halves(totals: Ints, auto_pad: str) -> tuple[list[int], list[int]]:
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


@dataclass
class Window:
    """How a kernel slides over the spatial dimensions of a tensor."""

    sizes: list[int]
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def over(cls, sizes: Ints, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> "Window":
        rank = len(sizes)
        if len(kernel) != rank or not rank:
            raise AbeleError(f"invalid kernel_shape, not same rank as the tensor operated on: {list(kernel)}")
        pads = _per_axis("pads", pads, 2 * rank, 0)
        strides, dilations = _per_axis("strides", strides, rank, 1), _per_axis("dilations", dilations, rank, 1)
        window = cls(list(sizes), list(kernel), strides, dilations, pads[:rank], pads[rank:])
        if auto_pad.startswith("SAME"):
            totals = [
                max((-(-size // stride) - 1) * stride + span - size, 0)
                for size, stride, span in zip(sizes, strides, window.spans, strict=True)
            ]
            window.before, window.after = _halves(totals, auto_pad)
        elif auto_pad == "VALID":
            window.before, window.after = [0] * rank, [0] * rank
        return window

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def check_fit(self, extra: Ints = ()) -> None:
        """Refuse a kernel that is wider than the padded input."""
        axes = zip(self.sizes, self.before, self.after, extra or [0] * len(self.sizes), strict=True)
        sizes = [
            (sum(axis) - span) // step + 1 for axis, span, step in zip(axes, self.spans, self.strides, strict=True)
        ]
        if min(sizes) < 1:
            raise AbeleError(
                f"Window parameter values combine to give invalid spatial output shape: {spaced(sizes)}. "
                f"The kernel spans {spaced(self.spans)} of an input of {spaced(self.sizes)}."
            )

    @property
    def symmetric(self) -> bool:
        return self.before == self.after and min(self.before) >= 0

    @property
    def fits_torch_pooling(self) -> bool:
        halves = zip(self.before, self.kernel, strict=True)
        return self.symmetric and all(2 * pad <= size for pad, size in halves) and len(self.kernel) <= 3

    def overhang(self, ceil_mode: int) -> list[int]:
        """The further padding that gives a last, partial window. One that would start in the padding is left out."""
        extra = []
        for size, span, stride, before, after in zip(
            self.sizes, self.spans, self.strides, self.before, self.after, strict=True
        ):
            room = size + before + after - span
            missing = -room % stride if ceil_mode else 0
            extra.append(missing if room + missing < size + before else 0)
        return extra

    def pad(self, x: Tensor, value: float = 0, extra: Ints = ()) -> Tensor:
        after = [sum(amounts) for amounts in zip(self.after, extra or [0] * len(self.after), strict=True)]
        return F.pad(x, torch_pads(self.before, after), value=value) if any(self.before + after) else x

    def patches(self, padded: Tensor) -> Tensor:
        """Every window, as [batch, channel, *positions, elements of the kernel]."""
        for axis, (span, stride, dilation) in enumerate(zip(self.spans, self.strides, self.dilations, strict=True), 2):
            padded = padded.unfold(axis, span, stride)[..., ::dilation]
        return padded.flatten(2 + len(self.kernel))


def _check_convolution(x: Tensor, weight: Tensor, window: Window, group: int) -> None:
    if group < 1:
        raise AbeleError("group attribute must be greater than zero")
    if x.shape[1] != weight.shape[1] * group:
        raise AbeleError(
            f"Invalid value for group ({group}): number of input channels ({x.shape[1]}) / group ({group}) should be "
            f"equal to the weight inputs second dimension ({weight.shape[1]})"
        )
    if x.numel():
        window.check_fit()


def convolve_bytes(x: Bytes, weight: Bytes, window: Window, group: int, is_exact: bool) -> Tensor:
    """In int32. `x` has one zero point, and `weight` may have one for each filter."""
    _check_convolution(x.codes, weight.codes, window, group)
    codes, filters, ones = x.codes, weight.codes, [1] * len(window.kernel)
    if any(window.before + window.after) and isinstance(x.zero, int):
        codes = window.pad(codes, x.zero)
    elif any(window.before + window.after):
        codes = (window.pad(codes.int() - x.zero) + x.zero).to(torch.uint8)

    def centred(filters: Tensor) -> Tensor:
        sums = byte_convolution(codes, filters, window.strides, window.dilations, group, is_exact)
        return sums if x.is_centred else sums - (x.zero * filters.flatten(1).sum(1, dtype=torch.int32)).view(-1, *ones)

    if weight.is_centred:
        return centred(filters)
    totals = centred(filters.new_ones(group, *filters.shape[1:])).repeat_interleave(len(filters) // group, 1)
    return centred(filters) - totals * (weight.zero if isinstance(weight.zero, int) else weight.zero.view(-1, *ones))


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, group: int) -> Tensor:
    _check_convolution(x, weight, window, group)
    rank = len(window.kernel)
    x, pads = (x, window.before) if window.symmetric else (window.pad(x), [0] * rank)
    bias = None if bias is None else bias.reshape(-1)
    return torch.convolution(x, weight, bias, window.strides, pads, window.dilations, False, [0] * rank, group)


@lowers("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    call: NodeContext,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    if (image := dequantized(call, x)) and (filters := dequantized(call, weight, 0)):
        along = (-1, *[1] * len(window.kernel))
        y = convolve_bytes(image[0], filters[0], window, group, False).float() * (image[1] * filters[1]).view(along)
        return y if bias is None else y + bias.reshape(along)
    return _convolve(*same_type(call, x, weight), bias, window, group)


@lowers("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    call: NodeContext,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    rank = len(window.kernel)
    extra = _per_axis("output_padding", output_padding, rank, 0)
    full = [
        (size - 1) * stride + span + more
        for size, stride, span, more in zip(window.sizes, window.strides, window.spans, extra, strict=True)
    ]
    if output_shape and auto_pad == "VALID":
        call.needs_later_opset("`VALID` type for auto_pad cannot be used if the `output_shape` is also set.")
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [n * stride for n, stride in zip(window.sizes, window.strides, strict=True)]
        totals = [size - target for size, target in zip(full, wanted, strict=True)]
        if call.legacy and output_shape:  # PopART crops the odd element from the other end.
            auto_pad = "SAME_LOWER" if auto_pad == "SAME_UPPER" else "SAME_UPPER"
        window.before, window.after = _halves([max(total, 0) for total in totals], auto_pad)
        window.after = [after + min(total, 0) for after, total in zip(window.after, totals, strict=True)]
    if window.symmetric and all(more < stride for more, stride in zip(extra, window.strides, strict=True)):
        return torch.convolution(x, weight, bias, window.strides, window.before, window.dilations, True, extra, group)
    y = torch.convolution(x, weight, None, window.strides, [0] * rank, window.dilations, True, [0] * rank, group)
    after = [more - amount for more, amount in zip(extra, window.after, strict=True)]
    y = F.pad(y, torch_pads([-amount for amount in window.before], after))
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


@graphcore("MultiConv")
def multi_conv(
    *tensors: Any,
    numConvs: int = 1,
    strides: Ints = (),
    pads: Ints = (),
    outPads: Ints = (),
    dilations: Ints = (),
    inDilations: Ints = (),
    planType: str = "",
    perConvReservedTiles: int = 0,
    cycleBackOff: float = 0.0,
) -> tuple[Tensor, ...]:
    """Three inputs for each convolution. Each list holds the settings of all of them, end to end."""
    tensors += (None,) * (3 * numConvs - len(tensors))
    results, start = [], 0
    for x, weight, bias in zip(tensors[::3], tensors[1::3], tensors[2::3], strict=True):
        rank = x.dim() - 2
        one, two = slice(start, start + rank), slice(2 * start, 2 * (start + rank))
        start += rank
        for axis, step in enumerate(inDilations[one], 2):
            if step > 1:
                spread = F.pad(x.movedim(axis, -1).unsqueeze(-1), (0, step - 1)).flatten(-2)
                x = spread[..., : 1 - step].movedim(-1, axis)
        window = Window.over(x.shape[2:], weight.shape[2:], strides[one], dilations[one], pads[two], "NOTSET")
        border = list(outPads[two])
        y = _convolve(x, weight, None if any(border) else bias, window, x.shape[1] // weight.shape[1])
        if any(border):
            y = F.pad(y, torch_pads(border[:rank], border[rank:]))
            y = y if bias is None else y + bias.reshape(-1, *[1] * rank)
        results.append(y)
    return tuple(results)


@lowers("MaxPool")
def max_pool(
    x: Tensor,
    *,
    call: NodeContext,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Tensor | tuple[Tensor, Tensor]:
    window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    rank, extra = len(kernel_shape), window.overhang(ceil_mode)
    window.check_fit(extra)
    if max(window.dilations) > 1:
        call.needs_later_opset("Dilations of value other than 1 are currently not supported.")
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    if x.is_floating_point() and rank <= 3 and not call.wants(1):
        pool = getattr(F, f"max_pool{rank}d")
        if window.fits_torch_pooling and not any(extra):
            return pool(x, window.kernel, window.strides, window.before, window.dilations)
        return pool(window.pad(x, lowest, extra), window.kernel, window.strides, 0, window.dilations)
    values, choice = window.patches(window.pad(x, lowest, extra)).max(-1)
    positions = torch.arange(x.numel(), device=x.device)
    if storage_order:
        positions = positions.reshape(*x.shape[:2], *reversed(x.shape[2:])).permute(0, 1, *range(rank + 1, 1, -1))
    candidates = window.patches(window.pad(positions.reshape(x.shape), -1, extra))
    # Where nothing is above the padding's value, the first element of the input wins.
    choice = torch.where(values == lowest, (candidates >= 0).byte().argmax(-1), choice)
    return values, candidates.gather(-1, choice.unsqueeze(-1)).squeeze(-1)


def _window_means(padded: Tensor, window: Window) -> Tensor:
    if len(window.kernel) > 3 or max(window.dilations) > 1 or (len(window.kernel) == 3 and padded.element_size() < 4):
        return window.patches(padded).mean(-1)
    return getattr(F, f"avg_pool{len(window.kernel)}d")(padded, window.kernel, window.strides)


@lowers("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    rank, extra = len(kernel_shape), window.overhang(ceil_mode)
    window.check_fit(extra)
    if window.fits_torch_pooling and rank < 3 and max(window.dilations) == 1 and not any(extra):
        pool = getattr(F, f"avg_pool{rank}d")
        return pool(x, window.kernel, window.strides, window.before, False, bool(count_include_pad))
    counted = window.pad(x.new_ones(1, 1, *window.sizes), count_include_pad)
    share = _window_means(F.pad(counted, torch_pads([0] * rank, extra)), window)
    # A window that holds only padding has nothing to average, and gives 0.
    return _window_means(window.pad(x, 0, extra), window) / torch.where(share == 0, 1, share)


@lowers("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return torch.linalg.vector_norm(window.patches(window.pad(x, 0, window.overhang(ceil_mode))), p, -1)


def _spatial_axes(x: Tensor) -> list[int]:
    if x.dim() < 3:
        raise AbeleError(f"The input has the shape {list(x.shape)}, but needs a batch, channels and a spatial axis.")
    return list(range(2, x.dim()))


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial_axes(x), keepdim=True)


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(_spatial_axes(x), keepdim=True)


@lowers("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, _spatial_axes(x), keepdim=True)


@lowers("MaxUnpool", static=["output_shape"])
def max_unpool(
    x: Tensor, indices: Tensor, output_shape: Ints = (), *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Tensor:
    window = Window.over(x.shape[2:], kernel_shape, strides, (), pads, "NOTSET")
    axes = zip(window.sizes, window.strides, window.kernel, window.before, window.after, strict=True)
    shape = [*x.shape[:2], *((n - 1) * stride + kernel - before - after for n, stride, kernel, before, after in axes)]
    shape = checked_shape(list(output_shape or shape))
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten().long(), x.flatten()).reshape(shape)


@lowers("Col2Im", static=["image_shape", "block_shape"])
def col2im(
    x: Tensor, image_shape: Ints, block_shape: Ints, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Tensor:
    window = Window.over(image_shape, block_shape, strides, dilations, pads, "NOTSET")
    pixels, channels = math.prod(checked_shape(list(image_shape))), x.shape[1] // math.prod(block_shape)
    # What falls on the padding is added to one spare element at the end.
    positions = window.pad(torch.arange(pixels, device=x.device).reshape(1, 1, *image_shape), pixels)
    targets = window.patches(positions).reshape(-1, math.prod(block_shape)).t().flatten()
    image = x.new_zeros(x.shape[0], channels, pixels + 1).index_add(2, targets, x.reshape(x.shape[0], channels, -1))
    return image[..., :pixels].reshape(x.shape[0], channels, *image_shape)
