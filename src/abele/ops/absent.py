"""Gradients that are absent. What the loss does not depend on has none, and that is not a gradient of zero.

A loop or a branch is differentiated before it is known which of its results the loss uses, or which branch is taken.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor, fx

from abele.ir import Routine, TensorSpec, has_effect, spec_of
from abele.ir.routine import emit
from abele.torch_compat.schemas import OpOverload
from abele.trace.api import current_recorder

aten = torch.ops.aten
FLAG = TensorSpec((), torch.bool)
#: In the `meta` of a `where` whose condition says whether a gradient is there.
_GATE = "gate"
_Key = TypeVar("_Key")


def _emit(
    graph: fx.Graph, origin: fx.Node, target: OpOverload, spec: TensorSpec, /, *args: object, **kwargs: object
) -> fx.Node:
    node = emit(graph, origin, target, spec, *args, **kwargs)
    node.meta["known"] = not node.all_input_nodes
    return node


def _downstream(graph: fx.Graph, starts: Iterable[fx.Node]) -> set[fx.Node]:
    found = set(starts)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def without(routine: Routine, absent: Collection[str]) -> Routine:
    """A gradient routine for when some of its `grad/` slots are absent. It does not write what only those lead to.

    It still reads those slots, as zeros, where an op takes one beside a gradient that is there.
    """
    routine = routine.copy()
    grads = {slot: node for slot, node in routine.read_nodes.items() if slot.startswith("grad/")}
    live = _downstream(routine.graph, (node for slot, node in grads.items() if slot not in absent))
    dead = _downstream(routine.graph, (node for slot, node in grads.items() if slot in absent)) - live
    for node in [node for node in routine.graph.nodes if node in dead and node.op == "call_function"]:
        if isinstance(spec := spec_of(node), TensorSpec) and not dead.issuperset(node.users):
            with routine.graph.inserting_after(node):
                zeros = _emit(routine.graph, node, aten.full.default, spec, list(spec.shape), 0, dtype=spec.dtype)
            node.replace_all_uses_with(zeros, lambda user: user not in dead and user.op != "output")
    for node in reversed([node for node in routine.graph.nodes if node in dead and has_effect(node)]):
        if not node.users:
            routine.graph.erase_node(node)
    routine.set_writes({slot: node for slot, node in routine.write_nodes.items() if node not in dead})
    return routine


def or_zeros(grads: Sequence[Tensor | None], specs: Sequence[TensorSpec]) -> list[Tensor]:
    return [torch.zeros(s.shape, dtype=s.dtype) if g is None else g for g, s in zip(grads, specs, strict=True)]


def present_if(gradient: Tensor, flag: Tensor) -> Tensor:
    """Within a trace, a gradient that is absent unless `flag` is true."""
    recorder, gated = current_recorder(), torch.where(flag, gradient, gradient.new_zeros(()))
    assert recorder
    recorder.node(gated).meta[_GATE] = True
    return gated


def _presence(
    graph: fx.Graph, seeds: Iterable[fx.Node], goals: Mapping[_Key, fx.Node]
) -> dict[_Key, tuple[fx.Node, fx.Node]]:
    """For each gradient of a backward pass that may be absent: itself or zeros, and whether it is there.

    An absent term is left out of each sum too, since the way from a branch to there may have made it NaN.
    """
    #: For each node of the backward pass: its flag, or None if it is always there.
    flags: dict[fx.Node, fx.Node | None] = dict.fromkeys(seeds)

    def joined(op: OpOverload, nodes: Iterable[fx.Node | None]) -> fx.Node:
        first, *others = dict.fromkeys(filter(None, nodes))
        for other in others:
            first = _emit(graph, first, op, FLAG, first, other)
        return first

    def masked(node: fx.Node) -> fx.Node:
        if flags.get(node) is None or node.meta.get(_GATE) or not isinstance(spec := spec_of(node), TensorSpec):
            return node
        zero = _emit(graph, node, aten.full.default, spec._replace(shape=()), [], 0, dtype=spec.dtype)
        return _emit(graph, node, aten.where.self, spec, flags[node], node, zero)

    for node in [node for node in graph.nodes if node.op == "call_function"]:
        with graph.inserting_before(node):
            if node.meta.get(_GATE) and node.args[1] in flags:
                flags[node] = joined(aten.logical_and.default, [flags[node.args[1]], node.args[0]])
                node.update_arg(0, flags[node])
            elif sources := [flags[source] for source in node.all_input_nodes if source in flags]:
                if len(set(sources)) > 1:
                    node.args = fx.map_arg(node.args, masked)
                flags[node] = None if None in sources else joined(aten.logical_or.default, sources)
    ends = graph.find_nodes(op="output")
    with graph.inserting_before(ends[0]) if ends else nullcontext():
        return {key: (masked(node), flag) for key, node in goals.items() if (flag := flags.get(node))}


def _has_gates(graph: fx.Graph) -> bool:
    return any(_GATE in node.meta for node in graph.find_nodes(op="call_function", target=aten.where.self, sort=False))


def with_presence(routine: Routine) -> Routine:
    """A gradient routine that also writes `present/i` for each `gradient/i` that a branch within it may leave out."""
    if not _has_gates(routine.graph):
        return routine
    routine = routine.copy()
    writes, seeds = routine.write_nodes, [node for slot, node in routine.read_nodes.items() if slot.startswith("grad/")]
    for slot, (gradient, flag) in _presence(routine.graph, seeds, writes).items():
        writes |= {slot: gradient, slot.replace("gradient/", "present/"): flag}
    routine.set_writes(writes)
    return routine


def presence(gradients: Mapping[_Key, Tensor], seed: Tensor) -> dict[_Key, tuple[Tensor, Tensor]]:
    """Within a trace, each of the gradients that may be absent: itself or zeros, and whether it is there."""
    if not (recorder := current_recorder()) or not _has_gates(recorder.frame.graph):
        return {}
    goals, found = {key: recorder.node(gradient) for key, gradient in gradients.items()}, {}
    for key, nodes in _presence(recorder.frame.graph, [recorder.node(seed)], goals).items():
        found[key] = gradient, flag = recorder.empty(spec_of(nodes[0])), recorder.empty(FLAG)
        recorder.frame.bind(gradient, nodes[0])
        recorder.frame.bind(flag, nodes[1])
    return found
