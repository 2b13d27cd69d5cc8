"""How the user's tensors lie in memory. A graph has no layouts, so code that can tell is given views that have them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))


#: Where each of some named tensors lies in one piece of memory. They may overlap.
Block = Mapping[str, View]


def laid_out(block: Block, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of `values` that lie in one new piece of memory. Where they overlap, the last one counts."""
    views = {}
    with torch.no_grad():
        memory = next(iter(values.values())).new_empty(max(view.end for view in block.values()))
        for name, value in values.items():
            views[name] = memory.as_strided(*block[name]).data
            copy_into(views[name], value)
    return views


def copy_into(target: Tensor, value: Tensor) -> None:
    """`target.copy_(value)`, also where `target` is expanded."""
    for axis, (size, step) in enumerate(zip(target.shape, target.stride(), strict=True)):
        if size > 1 and not step:
            target, value = target.narrow(axis, 0, 1), value.narrow(axis, 0, 1)
    target.copy_(value)
