"""Cuts a routine that has a forward and a backward pass in two, for autograd to run at different times."""

import operator
from collections.abc import Container

import torch
from torch import fx

from abele.errors import Untraceable
from abele.ir import Routine, TensorSpec, ancestors, has_effect, spec_of
from abele.ir.routine import emit
from abele.ir.step import INPUT, OUTPUT
from abele.trace.guards import guards_of

aten = torch.ops.aten
#: Inputs: the gradients of the results. Outputs: those of the sources, and what the backward pass needs.
SEED, SLOPE, SAVED = INPUT + "seed/", OUTPUT + "slope/", OUTPUT + "saved/"


def split(routine: Routine, early: Container[fx.Node], passing: Container[str]) -> tuple[Routine, Routine]:
    """`early` are the nodes from before the backward pass began. The `passing` slots may be changed before it runs.

    The backward routine reads seeds, slots that the forward one reads and leaves alone, and those that it saves.
    """
    reads, writes = routine.read_nodes, routine.write_nodes
    results = {slot: node for slot, node in writes.items() if not slot.startswith(SLOPE)}
    slopes = {slot: node for slot, node in writes.items() if slot.startswith(SLOPE)}
    effects = [node for node in routine.graph.nodes if has_effect(node)]
    seeds = {node for slot, node in reads.items() if slot.startswith(SEED)}
    first = ancestors([*results.values(), *(node for node in effects if node in early)])
    late = [*slopes.values(), *(node for node in effects if node not in early)]
    second = ancestors(late, lambda node: node.op != "placeholder" and (node not in early or _is_free(node)))
    needed = {source for node in second for source in node.all_input_nodes}.union(late) - second
    slots = {node: slot for slot, node in reads.items() if slot not in passing}
    borders = [node for node in routine.graph.nodes if node in needed]
    saved = {f"{SAVED}{index}": node for index, node in enumerate(borders) if node not in slots}
    slots |= {node: slot for slot, node in saved.items()}
    given = {slot: node for slot, node in reads.items() if node not in seeds}
    forward = _part(routine, "forward", given, first | ancestors(saved.values()), results | saved)
    backward = _part(routine, "backward", {slots[node]: node for node in borders}, second, slopes)
    if guards_of(backward):
        raise Untraceable("its backward pass reads a tensor's value", guards_of(backward)[0].meta.get("line", ""))
    return forward, backward


def _is_free(node: fx.Node) -> bool:
    """Whether to work it out again costs less than to store it."""
    if node.target is operator.getitem:
        return _is_free(node.all_input_nodes[0])
    return bool(node.meta.get("known")) or node.target is aten.reshape.default or getattr(node.target, "is_view", False)


def _part(
    routine: Routine, name: str, reads: dict[str, fx.Node], nodes: Container[fx.Node], writes: dict[str, fx.Node]
) -> Routine:
    graph, copies = fx.Graph(), {}
    for node in reads.values():
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["spec"] = spec_of(node)
    for node in routine.graph.nodes:
        if node in nodes and node.op == "call_function":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in writes.values()))
    return Routine(name, graph, tuple(reads), tuple(writes))


def without_seeds(backward: Routine, missing: Container[str]) -> Routine:
    """As autograd does, skip all that only the missing seeds lead to. Some sources then have no gradient."""
    routine = backward.copy()
    seeds = {node: slot in missing for slot, node in routine.read_nodes.items() if slot.startswith(SEED)}
    for node in list(routine.graph.nodes):
        flags = [seeds[source] for source in node.all_input_nodes if source in seeds]
        if flags and node.op == "call_function":
            seeds[node] = all(flags)
            if any(flags) and not all(flags):
                _go_without(node, [source for source in node.all_input_nodes if seeds.get(source)])
    routine.set_writes({slot: node for slot, node in routine.write_nodes.items() if not seeds.get(node)})
    for node in reversed(routine.graph.nodes):
        if seeds.get(node) and node.op == "call_function":
            routine.graph.erase_node(node)
    routine.drop_dead_code()
    routine.drop_reads(routine.reads)
    return routine


def _go_without(node: fx.Node, absent: list[fx.Node]) -> None:
    with node.graph.inserting_before(node):
        for source in absent:
            spec: TensorSpec = spec_of(source)
            zeros = emit(node.graph, node, aten.full.default, spec, list(spec.shape), 0, dtype=spec.dtype)
            node.replace_input_with(source, zeros)
