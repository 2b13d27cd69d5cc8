"""Checks without assertions. Indices are clamped, a failure is noted on the GPU, and nothing more is written."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from abele.backends.blame import blame
from abele.backends.cuda.graphs import Values, before
from abele.ir import Primitive, Routine, TensorSpec, primitive, spec_of
from abele.ir.trees import map_leaves
from abele.ops.host import check, finite
from abele.ops.parts import write_part
from abele.torch_compat.schemas import OpOverload, argument_position, named_arguments
from abele.trace import memory, untraced
from abele.trace.guards import guard, with_shapes
from abele.trace.indices import Range, rule_for
from abele.trace.random import seeded
from abele.trace.recorder import on_copies

aten = torch.ops.aten
#: Two more places of a plan, each an int64. The first is zero until a check fails. It then holds the number of that
#: check plus the second, by which a graph of many micro-batches tells which of them it was.
FAULT, ORIGIN = "abele/fault", "abele/origin"
NUMBER = TensorSpec((), torch.int64)
#: Origins are multiples of this.
STRIDE = 1 << 32


@primitive(lambda *_: [], effect=True, keeps=False, only_raises=True)
def require(condition: Tensor, message: str, error: type[Exception] = RuntimeError) -> list[Tensor]:
    if not condition.all():
        raise error(message)
    return []


def is_check(node: fx.Node) -> bool:
    return node.target in (require, check, finite, guard)


def add_checks(routine: Routine) -> None:
    """Put a check before each op that a GPU would assert in, and give that op values that are in range."""
    values, made = Values(routine), dict[tuple[int, Range], fx.Node]()

    def safe(index: fx.Node, allowed: Range, user: fx.Node) -> fx.Node:
        if (key := (values.number[index], allowed)) in made:
            return made[key]
        spec = spec_of(index)
        if index.target is aten.expand.default:
            result = before(user, index.target, spec, safe(index.all_input_nodes[0], allowed, user), *index.args[1:])
        elif _is_always_within(values.fixed(index), allowed):
            result = index
        else:
            holds = before(user, _holds, spec._replace(dtype=torch.bool), index, list(allowed[:2]), allowed.ignored)
            before(user, require, [], holds, allowed.message, allowed.error)
            result = before(user, _or_zero, spec, index, holds)
        return made.setdefault(key, result)

    for node in list(routine.graph.nodes):
        if node.target in (aten._assert_async.msg, aten._assert_async.default):
            node.target, node.args = require, (*node.args, "A check of a tensor's values has failed")[:2]
        for position, place, allowed in list(_needs(node)):
            given: Any = node.args[position]
            if place is None:
                node.update_arg(position, safe(given, allowed, node))
            else:
                node.update_arg(position, [*given[:place], safe(given[place], allowed, node), *given[place + 1 :]])


def _holds(x: Tensor, ends: Sequence[float], ignored: int | None) -> Tensor:
    return Range(ends[0], ends[1], Exception, "", ignored).holds(x)


def _or_zero(x: Tensor, holds: Tensor) -> Tensor:
    return x.where(holds, 0)


def _is_always_within(value: Tensor | None, allowed: Range) -> bool:
    with untraced():
        return value is not None and bool(allowed.holds(value).all())


def _needs(node: fx.Node) -> Iterator[tuple[int, int | None, Range]]:
    """The ranges of a node's arguments, by their positions, also where a primitive wraps the op."""
    op, skipped, args = node.target, 0, map_leaves(spec_of, node.args, fx.Node)
    if op is seeded:
        op, skipped = args[2], 3
    if op is with_shapes:
        op, skipped = args[0], 2
    if op is on_copies:
        op, skipped = args[skipped], skipped + 1
    if op is write_part:
        op, skipped = args[2], 2
        args = (*args[:2], args[0] if args[1] is None else TensorSpec(tuple(args[1][0]), args[0].dtype), *args[3:])
    if isinstance(op, OpOverload) and (rule := rule_for(op)):
        for name, place, allowed in rule(named_arguments(op, args[skipped:], node.kwargs)):
            yield skipped + argument_position(op, name), place, allowed


class Faults:
    """Numbers the checks of one program, and raises what they would have."""

    def __init__(self) -> None:
        self._numbers: dict[fx.Node, int] = {}

    def number(self, node: fx.Node) -> int:
        return self._numbers.setdefault(node, len(self._numbers) + 1)

    def report(self, fault: int) -> NoReturn:
        node = list(self._numbers)[fault % STRIDE - 1]
        assert isinstance(node.target, Primitive)
        try:
            node.target.run(torch.zeros((), dtype=torch.bool, device="cpu"), *node.args[1:], **node.kwargs)
        except Exception as error:
            raise blame(error, node.meta.get("line")) from None
        raise AssertionError(f"{node.target} did not raise.")


def _put(ok: Tensor, x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> Tensor:
    harmless = value.new_zeros(()) if accumulate else aten.index(x, indices)
    return aten.index_put(x, indices, value.where(ok, harmless), accumulate)


def _copy(ok: Tensor, x: Tensor, axis: int, index: Tensor, value: Tensor) -> Tensor:
    return x.index_copy(axis, index, value.where(ok, x.index_select(axis, index)))


def _add(ok: Tensor, x: Tensor, axis: int, index: Tensor, value: Tensor, alpha: float = 1) -> Tensor:
    return x.index_add(axis, index, value.where(ok, value.new_zeros(())), alpha=alpha)


def _scatter(ok: Tensor, x: Tensor, axis: int, index: Tensor, value: Tensor) -> Tensor:
    return x.scatter(axis, index, value[tuple(map(slice, index.shape))].where(ok, x.gather(axis, index)))


def _strided(ok: Tensor, flat: Tensor, value: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    return _put(ok, flat, [positions(flat, value.shape, strides, offset)], value)


def positions(flat: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    found = torch.full((), offset, device=flat.device)
    for size, stride in zip(shape, strides, strict=True):
        found = found.unsqueeze(-1) + torch.arange(size, device=flat.device) * stride
    return found


#: The ops that write a part of a tensor, in forms that change nothing unless their first argument is true.
IF_OK: dict[object, Callable[..., Tensor]] = {
    aten.index_put.default: _put,
    aten.index_copy.default: _copy,
    aten.index_add.default: _add,
    aten.scatter.src: _scatter,
    memory.strided_write: _strided,
}


def part_writers(last: fx.Node, first: object) -> list[fx.Node] | None:
    """The nodes by which `last` is `first` with some parts written, if it is."""
    writers = []
    while last is not first and (last.target in IF_OK or last.target in (aten.reshape.default, aten.clone.default)):
        writers += [last] * (last.target in IF_OK)
        last = last.all_input_nodes[0]
    return writers if last is first else None
