"""A routine as launches on tensors that never move, since a CUDA graph holds their addresses."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from abele.backends.cuda.kernels import why_apart
from abele.backends.cuda.segments import Apart, Context, Fused, fusable
from abele.errors import AbeleError
from abele.ir import Routine, TensorSpec, bodies, constant, spec_of
from abele.ir.trees import leaves, map_leaves
from abele.ops.branches import run_branch
from abele.ops.loops import always_goes_on
from abele.torch_compat.fake import results_of
from abele.trace.frame import spec_tree

aten = torch.ops.aten
#: A loop with more nodes than this in all its trips is launched trip by trip.
_LARGEST_GRAPH = 50_000
Places = Mapping[Any, Tensor]


class Launch(NamedTuple):
    run: Callable[[], Any]
    #: How many nodes it would add to a CUDA graph, or None if it cannot be in one.
    size: int | None


class Plan:
    """Compiles a routine that is `for_gpu`. Only its last launch writes slots, so one that raises has changed none."""

    def __init__(self, routine: Routine, context: Context) -> None:
        self.routine, self.context = routine, context
        self._specs: dict[Hashable, Any] = {**routine.specs} | {n: spec_of(n) for n in routine.read_nodes.values()}
        #: The constants, and a buffer for each value that passes from one piece to another.
        self._own: dict[Any, Tensor] = {}
        self._pieces: list[Callable[[Places], list[Launch]]] = []
        groups = self._groups()
        for nodes in groups[:-1]:
            inside = set(nodes)
            leaving = [node for node in nodes if not inside.issuperset(node.users)]
            self._own |= {node: context.buffer(self._specs[node]) for node in leaving}
            self._add(nodes, {node: node for node in leaving})
        reads = routine.read_nodes
        writes = {reads.get(slot, slot): node for slot, node in routine.write_nodes.items()}
        self._add(groups[-1], {place: node for place, node in writes.items() if place is not node})

    def _groups(self) -> list[list[fx.Node]]:
        """Nodes that can be fused, and each other one by itself. The last group can be fused, and may be empty."""
        groups: list[list[fx.Node]] = [[]]
        group_of: dict[Any, list[fx.Node]] = {}
        for node in self.routine.graph.nodes:
            arguments: Any = node.args
            if node.target is constant:
                self._own[node], self._specs[node] = arguments[0], spec_of(node)
            elif node.target is operator.getitem:
                self._specs[node] = self._specs[arguments[0]][arguments[1]]
                group_of[node] = group_of[arguments[0]]
                group_of[node].append(node)
            elif node.op == "call_function" and why_apart(node):
                self._specs[node], group_of[node] = spec_of(node), [node]
                groups += [group_of[node], []]
            elif node.op == "call_function":
                group_of[node] = groups[-1]
                groups[-1].append(node)
                self._specs[node] = self._spec_here(node)
        return groups

    def _spec_here(self, node: fx.Node) -> Any:
        """What an op saves for its gradient may have another shape or dtype than on the CPU that it was traced for."""
        traced = spec_of(node)
        if not isinstance(traced, list) and all(self._specs[n] == spec_of(n) for n in node.all_input_nodes):
            return traced
        device = self.context.options.device

        def run() -> Any:
            def stand_in(source: fx.Node) -> Tensor:
                return torch.empty(self._specs[source].shape, dtype=self._specs[source].dtype, device=device)

            args, kwargs = fx.map_arg((node.args, node.kwargs), stand_in)
            return fusable(node)(*args, **kwargs)

        return spec_tree(results_of(run))

    def _add(self, nodes: list[fx.Node], results: dict[Hashable, fx.Node]) -> None:
        if nodes and bodies(nodes[0]):
            region = _Branch if nodes[0].target is run_branch else _Loop
            self._pieces.append(region(nodes, self._own, self.context).bind)
        elif nodes and why_apart(nodes[0]):
            self._pieces.append(functools.partial(_launch, Apart(nodes, results, self.context), None))
        elif results:
            segment = Fused(nodes, results, self.context)
            segment.compile(self._specs)
            self._pieces.append(functools.partial(_launch, segment, len(nodes) + len(results)))

    def bind(self, slots: Mapping[str, Tensor]) -> list[Launch]:
        """The launches that run the routine on these tensors."""
        places = {**slots, **self._own} | {node: slots[slot] for slot, node in self.routine.read_nodes.items()}
        return [launch for piece in self._pieces for launch in piece(places)]


def _launch(segment: Any, size: int | None, places: Places) -> list[Launch]:
    return [Launch(functools.partial(segment, *(places[place] for place in segment.places)), size)]


def _in_turn(actions: Sequence[Callable[[], Any]]) -> Callable[[], None]:
    def run() -> None:
        for action in actions:
            action()

    return run


class _Graph:
    """Runs its launches once, which loads and tunes their kernels, and from then on replays them as a CUDA graph."""

    def __init__(self, launch: Callable[[], None], context: Context) -> None:
        self._launch, self._context = launch, context
        self._replay: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._replay:
            return self._replay()
        self._launch()
        self._replay = self._launch
        if self._context.lane and self._context.captures:
            try:
                self._replay = self._context.lane.capture(self._launch)
            except Exception as error:
                self._context.give_up("CUDA graph", "its kernels are launched one by one", error)


def as_graphs(launches: Sequence[Launch], context: Context) -> list[Callable[[], Any]]:
    """The same work, with each stretch that a CUDA graph can hold in one."""
    actions: list[Callable[[], Any]] = []
    for apart, stretch in itertools.groupby(launches, lambda launch: launch.size is None):
        runs = [launch.run for launch in stretch]
        actions += runs if apart else [_Graph(_in_turn(runs), context)]
    return actions


class _Region:
    """A node with bodies, which write its results to their buffers."""

    def __init__(self, nodes: list[fx.Node], own: dict[Any, Tensor], context: Context) -> None:
        self.node: Any = nodes[0]
        self.context = context
        picked = {node.args[1]: node for node in nodes[1:] if node in own}
        self.results = [
            own[picked[position]] if position in picked else context.buffer(spec)
            for position, spec in enumerate(spec_of(self.node))
        ]
        own |= {node: self.results[position] for node in nodes[1:] for position in leaves(node.args, int)}


class _Branch(_Region):
    @functools.cached_property
    def _plans(self) -> list[Plan]:
        self.context.depart(self.node, "the host reads its condition")
        return [Plan(body, self.context) for body in bodies(self.node)]

    def bind(self, places: Places) -> list[Launch]:
        predicate, tensors = places[self.node.args[0]], [*map(places.__getitem__, self.node.args[3]), *self.results]
        then, otherwise = (
            _in_turn(as_graphs(plan.bind(dict(zip(plan.routine.specs, tensors, strict=True))), self.context))
            for plan in self._plans
        )
        return [Launch(lambda: then() if predicate else otherwise(), None)]


class _Loop(_Region):
    """A trip changes the index, the carried values and a row of each table in place."""

    def __init__(self, nodes: list[fx.Node], own: dict[Any, Tensor], context: Context) -> None:
        super().__init__(nodes, own, context)
        body, count, _, carried, _, items = self.node.args
        self.plan, self.go = Plan(_trip(body, len(carried), items), context), context.buffer(TensorSpec((), torch.bool))
        self.rows = items[0][0][0] if items else None
        self.is_counted = always_goes_on(self.node)
        is_fixed = (
            self.is_counted and count.target is aten.full.default and count.args[1] <= (self.rows or count.args[1])
        )
        self.trips = count.args[1] if is_fixed else None
        if not is_fixed:
            context.depart(self.node, "the host reads its count or its condition")

    def bind(self, places: Places) -> list[Launch]:
        count, go, carried, constants = map_leaves(places.__getitem__, self.node.args[1:5], fx.Node)
        changing, tables = self.results[: 1 + len(carried)], self.results[1 + len(carried) :]
        tensors = [*changing, *constants, *tables, self.go]
        launches = self.plan.bind(dict(zip(self.plan.routine.specs, tensors, strict=True)))

        def start() -> None:
            for tensor in (changing[0], *tables):
                tensor.zero_()
            for tensor, first in zip((*changing[1:], self.go), (*carried, go), strict=True):
                tensor.copy_(first)

        first, sizes = Launch(start, len(self.results)), [launch.size for launch in launches]
        if self.trips is not None and None not in sizes and self.trips * sum(leaves(sizes)) <= _LARGEST_GRAPH:
            return [first, *launches * self.trips]
        trip = _in_turn(as_graphs(launches, self.context))

        def repeat() -> None:
            for done in range(int(count) if self.trips is None else self.trips):
                if not (self.is_counted or self.go):
                    break
                if done == self.rows:
                    raise AbeleError(f"A loop has room for the values of {done} iterations, but it runs for longer.")
                trip()

        return [first, Launch(repeat, None)]


def _trip(body: Routine, carried: int, items: Sequence[Any]) -> Routine:
    """Reads what the body does and then the tables. Writes all but the constants, and "go"."""
    trip = body.copy()
    graph, (go, *results) = trip.graph, trip.write_nodes.values()
    index, *_ = reads = list(trip.read_nodes.values())

    def emit(target: Any, spec: TensorSpec, *args: Any) -> fx.Node:
        with graph.inserting_before(graph.output_node()):
            node = graph.call_function(target, args)
        node.meta["spec"] = spec
        return node

    writes = dict(zip(body.reads, [emit(aten.add.Tensor, spec_of(index), index, 1), *results[:carried]], strict=False))
    row = emit(aten.reshape.default, TensorSpec((1,), torch.int64), index, [1])
    for number, ((shape, dtype), item) in enumerate(zip(items, results[carried:], strict=True)):
        with graph.inserting_after(reads[-1]):
            reads.append(table := graph.placeholder(f"table_{number}"))
        table.meta["spec"], trip.reads = TensorSpec(tuple(shape), dtype), (*trip.reads, table.name)
        value = emit(aten.unsqueeze.default, TensorSpec((1, *shape[1:]), dtype), item, 0)
        writes[table.name] = emit(aten.index_copy.default, spec_of(table), table, 0, row, value)
    trip.set_writes(writes | {"go": go})
    return trip
