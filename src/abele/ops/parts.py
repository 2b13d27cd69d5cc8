"""Writing a part of a tensor, at a cost that follows the part and not the tensor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from abele.ir import TensorSpec, primitive
from abele.torch_compat.schemas import OpOverload

aten = torch.ops.aten
Undo = list[Callable[[], object]]


def _rows(x: Tensor, axis: int, index: Tensor, *_: object) -> Callable[[], object]:
    old = x.index_select(axis, index)
    return lambda: x.index_copy_(axis, index.long(), old)


def _elements(x: Tensor, axis: int, index: Tensor, *_: object) -> Callable[[], object]:
    old = x.gather(axis, index.contiguous())
    return lambda: x.scatter_(axis, index, old)


def _indexed(x: Tensor, indices: list[Tensor | None], *_: object) -> Callable[[], object]:
    old = aten.index.Tensor(x, indices)
    return lambda: aten.index_put_(x, indices, old)


def _whole(x: Tensor, *_: object) -> Callable[[], object]:
    old = x.clone()
    return lambda: x.copy_(old)


#: For each op that changes a part of its first argument: its form in place, and a function that reads the part and
#: gives the way to put it back. A bad index raises there, before anything is written. `None` replaces the whole.
WRITERS: dict[object, tuple[OpOverload, Callable[..., Callable[[], object]]]] = {
    aten.index_copy.default: (aten.index_copy_.default, _rows),
    aten.index_add.default: (aten.index_add_.default, _rows),
    aten.scatter.src: (aten.scatter_.src, _elements),
    aten.scatter.value: (aten.scatter_.value, _elements),
    aten.scatter_add.default: (aten.scatter_add_.default, _elements),
    aten.index_put.default: (aten.index_put_.default, _indexed),
    None: (aten.copy_.default, _whole),
}


@primitive(lambda x, *_, **__: TensorSpec.of(x))
def write_part(
    x: Tensor,
    view: tuple[Sequence[int], Sequence[int], int] | None,
    op: object,
    *args: object,
    own: bool = False,
    undo: Undo | None = None,
    **kwargs: object,
) -> Tensor:
    """`x` after `op(view of x, *args)` has replaced that view, which is a shape, strides and an offset.

    With `own`, nothing needs the old `x`, so a backend may change it. `undo` collects the ways to change it back.
    """
    x = x if own else x.clone(memory_format=torch.contiguous_format)
    part = x if view is None else x.as_strided(view[0], view[1], view[2] + x.storage_offset())
    memory = x.untyped_storage().data_ptr()
    args = tuple(a.clone() if isinstance(a, Tensor) and a.untyped_storage().data_ptr() == memory else a for a in args)
    in_place, keep = WRITERS[op]
    if own and undo is not None:
        undo.append(keep(part, *args))
    in_place(part, *args, **kwargs)
    return x
