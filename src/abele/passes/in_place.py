"""Lets a routine write a part of its state, or of a value that a loop carries, where it lies."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from abele.ir import Primitive, Routine, spec_of
from abele.ir.routine import emit
from abele.ops.loops import run_loop
from abele.ops.parts import WRITERS, write_part
from abele.ops.regions import loop_call
from abele.trace.memory import strided_read, strided_write

aten = torch.ops.aten
#: A smaller tensor is copied sooner than the way back is noted.
_SMALL = 1024


def in_place(routine: Routine, pairs: Mapping[str, str]) -> tuple[Routine, list[str]]:
    """`pairs` has the read slot that each written one replaces. Also gives the read slots that are now changed."""
    has_loops = bool(routine.graph.find_nodes(op="call_function", target=run_loop))
    reads, writes = routine.read_nodes, routine.write_nodes
    pairs = {write: read for write, read in pairs.items() if read in reads and _spine(writes[write], reads[read])}
    if not pairs and not has_loops:
        return routine, []
    routine, owned = routine.copy(), []
    for write, read in pairs.items():
        for node in _spine(routine.write_nodes[write], routine.read_nodes[read]):
            _as_part(node)
    routine.drop_dead_code()
    for write, read in pairs.items():
        spine = _spine(routine.write_nodes[write], routine.read_nodes[read])
        if _can_own(routine, [routine.read_nodes[read], *spine]):
            owned.append(read)
            for node in spine:
                if node.target is write_part:
                    node.update_kwarg("own", True)
                elif node.target is aten.clone.default:
                    node.replace_all_uses_with(node.all_input_nodes[0])
    for node in routine.graph.find_nodes(op="call_function", target=run_loop):
        loop = loop_call(node)
        body, changed = in_place(loop.body, dict(zip(loop.body.writes[1:], loop.carried_slots, strict=False)))
        node.update_arg(0, body)
        node.update_kwarg("owned", [loop.carried_slots.index(slot) for slot in changed])
    routine.drop_dead_code()
    return routine, owned


def _spine(last: fx.Node, first: fx.Node) -> list[fx.Node]:
    """The nodes after `first` by which `last` is the same tensor with some parts written. None if it is not."""
    spine, writers = [], (strided_write, write_part, *WRITERS)
    while last.op == "call_function" and last.target in (*writers, aten.reshape.default, aten.clone.default):
        spine.append(last)
        last = last.all_input_nodes[0]
    is_written = any(node.target in writers for node in spine)
    return spine[::-1] if last is first and is_written and spec_of(first).numel >= _SMALL else []


def _as_part(node: Any) -> None:
    graph, (x, *rest) = node.graph, node.args
    value: Any
    if node.target in WRITERS:
        arguments, kwargs, value = (None, node.target, *rest), node.kwargs, None
    elif node.target is strided_write:
        value, strides, offset = rest
        view = (list(spec_of(value).shape), strides, offset)
        if node.meta.get("updates") and value.target in WRITERS:
            arguments, kwargs = (view, value.target, *value.args[1:]), value.kwargs
        else:
            arguments, kwargs, value = (view, None, value), {}, None
    else:
        return
    with graph.inserting_before(node):
        new = emit(graph, node, write_part, spec_of(node), x, *arguments, **kwargs)
        if value:
            value.replace_all_uses_with(emit(graph, node, strided_read, spec_of(value), new, *view))
    node.replace_all_uses_with(new)


def _can_own(routine: Routine, spine: list[fx.Node]) -> bool:
    """Whether nothing looks at the tensor as it was once a part is written, and no other result is that tensor."""
    position = {node: index for index, node in enumerate(routine.graph.nodes)}
    version: list[fx.Node] = []
    for node in spine:
        if node.target is write_part:
            if any(position[user] > position[node] for alias in _aliases(version, node) for user in alias.users):
                return False
            version = []
        version.append(node)
    aliases = _aliases(version, None)
    return sum(node in aliases for node in routine.write_nodes.values()) == 1


def _aliases(nodes: list[fx.Node], writer: fx.Node | None) -> set[fx.Node]:
    """These, and all but `writer` that may share memory with them."""
    found, pending = set(nodes), list(nodes)
    while pending:
        for user in pending.pop().users:
            passes_on = (
                isinstance(user.target, Primitive) and not user.target.computes or user.target is operator.getitem
            )
            if user not in found and user is not writer and (passes_on or getattr(user.target, "is_view", False)):
                found.add(user)
                pending.append(user)
    return found
