"""Torch's higher-order ops: as regions of a trace, or as the Python that they stand for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abele import ops
from abele.torch_compat.compiler import dense_flex_attention, flatten, unflatten
from abele.trace.draws import Region

Body = Callable[..., Any]


def _cond(as_region: bool, predicate: object, then: Body, otherwise: Body, operands: Sequence[object]) -> object:
    if not as_region:
        taken = 0 if predicate else 1
        with Region().body(taken):
            return (then, otherwise)[taken](*operands)
    forms = []

    def flat(body: Body) -> Callable[[], list[Tensor]]:
        def run() -> list[Tensor]:
            tensors, form = flatten(body(*operands))
            forms.append(form)
            return tensors

        return run

    results = ops.cond(torch.as_tensor(predicate), flat(then), flat(otherwise))
    if forms[0] != forms[-1]:
        raise ValueError("The branches of torch.cond return different structures.")
    return unflatten(results, forms[0])


def _while_loop(as_region: bool, goes_on: Body, body: Body, carried: Sequence[Any], more: Sequence[Any]) -> Any:
    def trip(_: Any, values: Sequence[Any]) -> tuple[Any, Sequence[Any], list[Tensor]]:
        results = body(*values, *more)
        return goes_on(*results, *more), results, []

    go = goes_on(*carried, *more)
    if as_region:
        return tuple(ops.loop(trip, carried, None, go)[0])
    region, count = Region(), 0
    while go:
        with region.body(trip=torch.tensor(count)):
            go, carried, _ = trip(None, carried)
        count += 1
    return tuple(carried)


#: By the op's name. Each takes whether to make a region, and the op's arguments.
HIGHER_ORDER: dict[str, Callable[..., object]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "flex_attention": lambda _, *args, **kwargs: dense_flex_attention(*args, **kwargs),
}
