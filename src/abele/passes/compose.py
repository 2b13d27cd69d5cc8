"""Making routines from others, without tracing them again."""

import dataclasses
from collections.abc import Container, Iterator, Mapping

from torch import fx

from abele.ir import Routine, bodies


def renamed(routine: Routine, writes: Mapping[str, str], reads: Mapping[str, str] | None = None) -> Routine:
    """The routine with some of its slots under other names."""
    return dataclasses.replace(
        routine,
        reads=tuple((reads or {}).get(slot, slot) for slot in routine.reads),
        writes=tuple(writes.get(slot, slot) for slot in routine.writes),
    )


def chain(name: str, routines: list[Routine], passing: Container[str]) -> Routine:
    """One routine that does the work of these in order. The `passing` slots go from one to another, and no further."""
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
    writes = tuple({slot: None for routine in routines for slot in routine.writes if slot not in passing})
    graph.output(tuple(values[slot] for slot in writes))
    return Routine(name, graph, tuple(reads), writes)


def all_nodes(routine: Routine) -> Iterator[fx.Node]:
    """The routine's nodes, and those of the routines that its control flow calls."""
    for node in routine.graph.nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body)
