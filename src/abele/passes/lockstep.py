"""Replicas that exchange tensors, as one routine. Each runs up to the exchange, which is then an ordinary `stack`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from abele.ir import Primitive, Routine, TensorSpec, bodies, spec_of
from abele.ir.routine import emit
from abele.ops.branches import run_branch
from abele.ops.host import call_host, check
from abele.ops.loops import run_loop
from abele.ops.regions import LoopCall
from abele.passes.collectives import exchange
from abele.passes.compose import all_nodes

aten = torch.ops.aten
_APART = (
    "Some replicas reached a collective operation and others did not. "
    "Move it out of the branch or loop whose condition differs between replicas."
)
#: Extends the stacked tensors of this process's replicas by those of the other processes.
Gather = Callable[[Tensor], Tensor] | None


def exchanges(routine: Routine) -> bool:
    return any(node.target is exchange for node in all_nodes(routine))


def in_lockstep(routine: Routine, names: Sequence[Callable[[str], str]], gather: Gather) -> Routine:
    """`names` has, for each replica, what its slots are called. Replicas may read one slot."""
    joint = _Joint(routine, gather)
    reads = {name(slot): slot for name in names for slot in routine.reads}
    nodes = {name: joint.read(slot) for name, slot in reads.items()}
    results = joint.run([[nodes[name(slot)] for slot in routine.reads] for name in names])
    writes = {
        name(s): n for name, own in zip(names, results, strict=True) for s, n in zip(routine.writes, own, strict=True)
    }
    return joint.finish(list(reads), writes)


class _Joint:
    def __init__(self, routine: Routine, gather: Gather) -> None:
        self.routine, self.gather, self.graph = routine, gather, fx.Graph()
        self.placeholders = routine.read_nodes

    def read(self, slot: str) -> fx.Node:
        return self.graph.node_copy(self.placeholders[slot])

    def finish(self, reads: list[str], writes: dict[str, fx.Node]) -> Routine:
        self.graph.output(tuple(writes.values()))
        return Routine(self.routine.name, self.graph, tuple(reads), tuple(writes))

    def run(self, arguments: list[list[fx.Node]]) -> list[list[fx.Node]]:
        """From what each replica reads, what it writes."""
        values: list[dict[fx.Node, Any]] = [
            dict(zip(self.placeholders.values(), own, strict=True)) for own in arguments
        ]
        waiting: list[object] = []
        meetings: dict[object, Callable[..., Sequence[object]]] = {
            exchange: self._exchange,
            run_loop: self._loop,
            run_branch: self._branch,
        }
        for node in self.routine.graph.nodes:
            if node.target is exchange or any(map(exchanges, bodies(node))):
                self._catch_up(waiting, values)
                results = meetings[node.target](node, [fx.map_arg(node.args, own.__getitem__) for own in values])
                for own, result in zip(values, results, strict=True):
                    own[node] = result
            elif node.op == "call_function":
                waiting.append(node)
        self._catch_up(waiting, values)
        return [[own[node] for node in self.routine.write_nodes.values()] for own in values]

    def _catch_up(self, waiting: list[Any], values: list[dict[fx.Node, Any]]) -> None:
        """Each replica in turn computes the waiting nodes. The results of a joint loop or branch are already apart."""
        for own in values:
            for node in waiting:
                picks = node.target is operator.getitem and isinstance(own[node.args[0]], list)
                own[node] = own[node.args[0]][node.args[1]] if picks else self.graph.node_copy(node, own.__getitem__)
        waiting.clear()

    def _exchange(self, node: fx.Node, given: list[Sequence[fx.Node]]) -> list[fx.Node]:
        spec = spec_of(node)
        local = TensorSpec((len(given), *spec.shape[1:]), spec.dtype)
        stacked = emit(self.graph, node, aten.stack.default, local, [arguments[0] for arguments in given])
        if self.gather:
            call = emit(self.graph, node, call_host, [spec], self.gather, [stacked], "an exchange", [spec])
            stacked = emit(self.graph, node, operator.getitem, spec, call, 0)
        return [stacked] * len(given)

    def _agreed(self, origin: fx.Node, nodes: list[fx.Node]) -> fx.Node:
        """A condition or a count, which must be the same on all replicas."""
        for other in nodes[1:]:
            if not other.meta.get("known"):
                same = emit(self.graph, origin, aten.eq.Tensor, TensorSpec((), torch.bool), nodes[0], other)
                emit(self.graph, origin, check, [], same, _APART)
        return nodes[0]

    def _results(self, origin: fx.Node, target: Primitive, specs: list[TensorSpec], *args: object) -> list[fx.Node]:
        call = emit(self.graph, origin, target, specs, *args)
        return [emit(self.graph, origin, operator.getitem, spec, call, index) for index, spec in enumerate(specs)]

    def _branch(self, node: fx.Node, given: list[Any]) -> list[list[fx.Node]]:
        def joined(body: Routine) -> Routine:
            joint = _Joint(body, self.gather)
            return joint.numbered(_flat(joint.run([[joint.read(slot) for slot in body.reads] for _ in given])))

        predicate, operands = self._agreed(node, [own[0] for own in given]), _flat([own[3] for own in given])
        specs = spec_of(node) * len(given)
        return _shares(
            self._results(node, run_branch, specs, predicate, *map(joined, bodies(node)), operands), len(given)
        )

    def _loop(self, node: fx.Node, given: list[Any]) -> list[list[fx.Node]]:
        loops = [LoopCall[fx.Node](*own) for own in given]
        loop, size, count = loops[0], len(loops[0].carried), len(loops)
        joint = _Joint(loop.body, self.gather)
        index = joint.read(loop.body.reads[0])
        groups = [[list(map(joint.read, slots)) for _ in loops] for slots in (loop.carried_slots, loop.constant_slots)]
        results = joint.run([[index, *first, *second] for first, second in zip(*groups, strict=True)])
        go = joint._agreed(node, [own[0] for own in results])
        body = joint.numbered(
            [go, *_flat([own[1 : 1 + size] for own in results]), *_flat([own[1 + size :] for own in results])]
        )
        controls = self._agreed(node, [own.limit for own in loops]), self._agreed(node, [own.go for own in loops])
        operands = _flat([own.carried for own in loops]), _flat([own.constants for own in loops])
        first, *specs = spec_of(node)
        specs = [first, *specs[:size] * count, *specs[size:] * count]
        done, *nodes = self._results(node, run_loop, specs, body, *controls, *operands, list(loop.items) * count)
        shares = zip(_shares(nodes[: size * count], count), _shares(nodes[size * count :], count), strict=True)
        return [[done, *last, *stacked] for last, stacked in shares]

    def numbered(self, results: list[fx.Node]) -> Routine:
        reads = [f"argument/{index}" for index, _ in enumerate(self.graph.find_nodes(op="placeholder"))]
        return self.finish(reads, {f"result/{index}": node for index, node in enumerate(results)})


def _flat(groups: Sequence[Sequence[fx.Node]]) -> list[fx.Node]:
    return [node for group in groups for node in group]


def _shares(nodes: list[fx.Node], count: int) -> list[list[fx.Node]]:
    size = len(nodes) // count
    return [nodes[index * size : (index + 1) * size] for index in range(count)]
