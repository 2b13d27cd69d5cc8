"""Drops what a loop collects and nothing uses, above all the history that a gradient would have needed."""

from typing import Any

from abele.ir import Routine, bodies, spec_of
from abele.ops.loops import run_loop


def pruned(routine: Routine) -> Routine:
    if not any(map(bodies, routine.graph.nodes)):
        return routine
    routine = routine.copy()
    for node in reversed(routine.graph.nodes):
        if node.target is run_loop:
            _drop_unused_items(node)
        if bodies(node):
            node.args = tuple(pruned(argument) if isinstance(argument, Routine) else argument for argument in node.args)
    routine.drop_dead_code()
    return routine


def _drop_unused_items(loop: Any) -> None:
    body, *operands, items = loop.args
    first = len(body.writes) - len(items)
    used = {user.args[1] for user in loop.users if user.users}
    kept = [position for position in range(len(body.writes)) if position < first or position in used]
    for user in list(loop.users):
        user.update_arg(1, kept.index(user.args[1])) if user.users else loop.graph.erase_node(user)
    body = body.copy()
    writes = list(body.write_nodes.items())
    body.set_writes(dict(writes[position] for position in kept))
    loop.args = (body, *operands, [items[position - first] for position in kept[first:]])
    loop.meta["spec"] = [spec_of(loop)[position] for position in kept]
