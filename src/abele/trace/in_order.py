"""Random ops that draw from torch's own generator, in the order of the program, and so give eager PyTorch's numbers.

Whoever runs such a routine again after an error must first put the generator back.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from abele.ir import Routine, bodies, primitive
from abele.ir.trees import map_leaves


def layouts_of(args: object) -> list[list[int]]:
    """For each tensor, its axes in the order of memory."""
    found: list[list[int]] = []
    map_leaves(lambda x: found.append(sorted(range(x.dim()), key=lambda axis: -x.stride(axis))), args, Tensor)
    return found


@primitive(effect=True, keeps=False, only_raises=True)
def drawn(layouts: list[list[int]], op: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """An op draws in the order of memory, so its arguments are laid out as they were in the trace."""
    orders = iter(layouts)

    def laid_out(x: Tensor) -> Tensor:
        order = next(orders)
        return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])

    return op(*map_leaves(laid_out, args, Tensor), **kwargs)


@primitive(effect=True, keeps=False, only_raises=True)
def coin_flips(shape: list[int], order: list[int], chance: float) -> Tensor:
    """What `bernoulli_` puts into a tensor whose axes lie in this order, as booleans."""
    return torch.empty_permuted(shape, order, dtype=torch.int32).bernoulli_(chance).bool()


def draws_in_order(routine: Routine) -> bool:
    nodes = routine.graph.nodes
    return any(node.target in (drawn, coin_flips) or any(map(draws_in_order, bodies(node))) for node in nodes)
