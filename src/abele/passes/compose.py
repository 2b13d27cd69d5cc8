"""Joining routines without tracing them again."""

import dataclasses
from collections.abc import Iterator, Mapping

from torch import fx

from abele.ir import Routine
from abele.ir.step import GRADIENT


def renamed(routine: Routine, writes: Mapping[str, str]) -> Routine:
    """The routine with some of its results going to other slots."""
    return dataclasses.replace(routine, writes=tuple(writes.get(slot, slot) for slot in routine.writes))


def chain(name: str, *routines: Routine) -> Routine:
    """One routine that does the work of these in order. Gradients pass between them and are not written."""
    graph = fx.Graph()
    values: dict[str, fx.Node] = {}
    reads: list[str] = []
    known: set[str] = set()
    for routine in routines:
        for slot, node in routine.read_nodes.items():
            if node.users and slot not in known:
                values[slot] = graph.placeholder(node.name)
                values[slot].meta = dict(node.meta)
                reads.append(slot)
                known.add(slot)
        known.update(routine.writes)
    for routine in routines:
        copies = {node: values[slot] for slot, node in routine.read_nodes.items() if node.users}
        for node in routine.graph.nodes:
            if node.op == "call_function":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        values |= {slot: copies[node] for slot, node in routine.write_nodes.items()}
    writes = tuple({slot: None for routine in routines for slot in routine.writes if not slot.startswith(GRADIENT)})
    graph.output(tuple(values[slot] for slot in writes))
    return Routine(name, graph, tuple(reads), writes)


def all_nodes(routine: Routine) -> Iterator[fx.Node]:
    """The routine's nodes, and those of the routines that its control flow calls."""
    for node in routine.graph.nodes:
        yield node
        for argument in (*node.args, *node.kwargs.values()):
            if isinstance(argument, Routine):
                yield from all_nodes(argument)
