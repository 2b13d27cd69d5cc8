"""Views and in-place writes, restated as pure operations.

A `Storage` follows one block of memory through a trace. It keeps the node that holds the block's current contents,
so that after a write through one view, every other view can be read again from that node.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from abele.errors import Untraceable
from abele.ir import TensorSpec, primitive
from abele.ir.trees import leaves, map_leaves
from abele.torch_compat.schemas import OpOverload, argument_position, written_arguments

aten = torch.ops.aten
Emit = Callable[..., fx.Node]


@primitive(lambda flat, shape, *_: TensorSpec(tuple(shape), flat.dtype))
def strided_read(flat: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """The elements of the vector `flat` at `offset + index . strides`."""
    flat = flat.contiguous()
    return flat.as_strided(shape, strides, offset + flat.storage_offset())


@primitive(lambda flat, *_: TensorSpec.of(flat))
def strided_write(flat: torch.Tensor, value: torch.Tensor, strides: Sequence[int], offset: int) -> torch.Tensor:
    """A copy of the vector `flat`, with `value` where `strided_read` would find it."""
    flat = flat.clone(memory_format=torch.contiguous_format)
    flat.as_strided(value.shape, strides, offset).copy_(value)
    return flat


@primitive()
def on_copies(op: OpOverload, /, *args: object, **kwargs: object) -> list[object]:
    """Call an op that changes its arguments, on copies of them. Gives its result and then the changed copies."""
    arguments, copies = list(args), []
    for name in written_arguments(op):
        where: Any
        where, key = (kwargs, name) if name in kwargs else (arguments, argument_position(op, name))
        where[key] = map_leaves(torch.Tensor.clone, where[key], torch.Tensor)
        copies.append(where[key])
    return [op(*arguments, **kwargs), *leaves(copies, torch.Tensor)]


class Layout(NamedTuple):
    spec: TensorSpec
    strides: tuple[int, ...]
    offset: int
    conjugate: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        lazy = tensor.is_conj() or tensor.is_neg()
        return cls(TensorSpec.of(tensor), tensor.stride(), int(tensor.storage_offset()), lazy)

    def dense_order(self, size: int) -> list[int] | None:
        """The axes from outermost to innermost, if the tensor holds each of `size` elements exactly once."""
        order = sorted(range(len(self.strides)), key=lambda axis: -self.strides[axis])
        step = 1
        for axis in reversed(order):
            if self.spec.shape[axis] != 1 and self.strides[axis] != step:
                return None
            step *= self.spec.shape[axis]
        return order if step == size and self.offset == 0 else None


@dataclass(eq=False)
class Storage:
    #: Keeps the memory alive, and with it the identity that this record is filed under.
    memory: torch.UntypedStorage
    device: torch.device
    contents: fx.Node
    layout: Layout
    #: Why a trace cannot follow a write to this memory, if it cannot.
    read_only: str = ""
    version: int = 0
    views: dict[Layout, fx.Node] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.views[self.layout] = self.contents
        self.size = self.memory.nbytes() // self.layout.spec.dtype.itemsize

    def read(self, layout: Layout, emit: Emit) -> fx.Node:
        if layout not in self.views:
            flat, spec = self._flat(layout, emit), layout.spec
            order = layout.dense_order(self.size)
            if order is None:
                node = emit(strided_read, spec, flat, list(spec.shape), list(layout.strides), layout.offset)
            else:
                stored = [spec.shape[axis] for axis in order]
                node = emit(aten.reshape.default, TensorSpec(tuple(stored), spec.dtype), flat, stored)
                if order != sorted(order):
                    node = emit(aten.permute.default, spec, node, [order.index(axis) for axis in sorted(order)])
            self.views[layout] = node
        return self.views[layout]

    def write(self, tensor: torch.Tensor, value: fx.Node, emit: Emit) -> None:
        if self.read_only:
            raise Untraceable(self.read_only)
        layout = Layout.of(tensor)
        if any(stride == 0 and size > 1 for size, stride in zip(layout.spec.shape, layout.strides, strict=True)):
            raise RuntimeError("More than one element of the written-to tensor refers to a single memory location.")
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        if layout == self.layout or layout.dense_order(size) is not None:
            self.contents, self.layout, self.size = value, layout, size
        else:
            whole = Layout(TensorSpec((self.size,), layout.spec.dtype), (1,), 0)
            flat = self._flat(layout, emit)
            self.contents = emit(strided_write, whole.spec, flat, value, list(layout.strides), layout.offset)
            self.layout = whole
        self.version += 1
        self.views = {self.layout: self.contents, layout: value}

    def _flat(self, wanted: Layout, emit: Emit) -> fx.Node:
        """The whole block as a vector, in the order of memory."""
        have, node = self.layout, self.contents
        if wanted.spec.dtype != have.spec.dtype or wanted.conjugate or have.conjugate:
            raise Untraceable("it changes a tensor in place that is also viewed as another type")
        spec = TensorSpec((self.size,), have.spec.dtype)
        order = have.dense_order(self.size)
        if order is None:
            options: dict[str, object] = {"dtype": spec.dtype, "device": self.device}
            zeros = emit(aten.full.default, spec, [self.size], 0, **options)
            return emit(strided_write, spec, zeros, node, list(have.strides), have.offset)
        if order != sorted(order):
            stored = TensorSpec(tuple(have.spec.shape[axis] for axis in order), spec.dtype)
            node = emit(aten.permute.default, stored, node, order)
        return node if len(order) == 1 else emit(aten.reshape.default, spec, node, [self.size])
