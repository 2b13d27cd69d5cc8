"""A routine as launches on tensors that never move, since a CUDA graph holds their addresses."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from abele.backends.cuda.checks import FAULT, NUMBER, ORIGIN, is_check
from abele.backends.cuda.kernels import why_apart
from abele.backends.cuda.segments import Apart, Context, Fused, Segment, fusable
from abele.backends.interpreter import Action
from abele.errors import AbeleError
from abele.ir import Routine, TensorSpec, bodies, constant, spec_of
from abele.ir.routine import Specs
from abele.ir.trees import leaves, map_leaves
from abele.ops.branches import run_branch
from abele.ops.host import as_specs
from abele.ops.regions import always_goes_on
from abele.torch_compat.fake import results_of
from abele.trace.frame import spec_tree

aten = torch.ops.aten
#: A loop with more nodes than this in all its trips is launched trip by trip.
_LARGEST_GRAPH = 50_000
#: The nodes of the trips that are compiled as one.
_LONGEST_ROUND = 100
Places = Mapping[Hashable, Tensor]


class Launch(NamedTuple):
    run: Action
    #: Whether it can be in a CUDA graph.
    fits: bool = True


class _Piece(Protocol):
    #: How many nodes it would add to a CUDA graph, or None if it cannot be in one.
    size: int | None

    def bind(self, places: Places) -> list[Launch]: ...


@dataclass
class _Straight:
    segment: Segment
    size: int | None

    def bind(self, places: Places) -> list[Launch]:
        run = functools.partial(self.segment, *(places[place] for place in self.segment.places))
        if self.size is not None:
            return [Launch(run)]
        # Python must see nothing of a micro-batch that has failed.
        return [Launch(_in_turn([lambda: self.segment.context.raise_fault(places.get(FAULT)), run]), False)]


class Plan:
    """Compiles a routine that is `for_gpu`. Only its last launch writes slots, so one that raises has changed none.

    Once a check has failed on the GPU, it no longer changes the slots that are `held`.
    """

    def __init__(self, routine: Routine, context: Context, held: Collection[str] = ()) -> None:
        self.routine, self.context = routine, context
        self._specs: dict[Hashable, Any] = {**routine.specs} | {n: spec_of(n) for n in routine.read_nodes.values()}
        self._specs |= dict.fromkeys((FAULT, ORIGIN), NUMBER)
        #: The constants, and a buffer for each value that passes from one piece to another.
        self._own: dict[Hashable, Tensor] = {}
        self._pieces: list[_Piece] = []
        groups = self._groups()
        for nodes in groups[:-1]:
            inside = set(nodes)
            leaving = [node for node in nodes if not inside.issuperset(node.users)]
            self._own |= {node: context.buffer(self._specs[node]) for node in leaving}
            self._add(nodes, {node: node for node in leaving})
        reads = routine.read_nodes
        writes = {reads.get(slot, slot): node for slot, node in routine.write_nodes.items()}
        results: dict[Hashable, fx.Node] = {place: node for place, node in writes.items() if place is not node}
        self._add(groups[-1], results, results.keys() & {reads.get(slot, slot) for slot in held})
        sizes = [piece.size for piece in self._pieces]
        self.size: int | None = None if None in sizes else sum(leaves(sizes))

    def _groups(self) -> list[list[fx.Node]]:
        """Nodes that can be fused, and each other one by itself. The last group can be fused, and may be empty."""
        groups: list[list[fx.Node]] = [[]]
        group_of: dict[fx.Node, list[fx.Node]] = {}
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
                self._specs[node] = [] if is_check(node) else self._spec_here(node)
        return groups

    def _spec_here(self, node: fx.Node) -> Specs:
        """What an op saves for its gradient may have another shape or dtype than on the CPU that it was traced for."""
        traced = spec_of(node)
        if not isinstance(traced, list) and all(self._specs[n] == spec_of(n) for n in node.all_input_nodes):
            return traced
        device = self.context.options.device

        def run() -> object:
            def stand_in(source: fx.Node) -> Tensor:
                return torch.empty(self._specs[source].shape, dtype=self._specs[source].dtype, device=device)

            args, kwargs = fx.map_arg((node.args, node.kwargs), stand_in)
            return fusable(node)(*args, **kwargs)

        return spec_tree(results_of(run))

    def _add(self, nodes: list[fx.Node], results: dict[Hashable, fx.Node], held: Collection[Hashable] = ()) -> None:
        if nodes and bodies(nodes[0]):
            region = _Branch if nodes[0].target is run_branch else _Loop
            self._pieces.append(region(nodes, self._own, self.context))
        elif nodes and why_apart(nodes[0]):
            self._pieces.append(_Straight(Apart(nodes, results, self.context), None))
        elif results or any(map(is_check, nodes)):
            segment = Fused(nodes, results, self.context, held)
            segment.compile(self._specs)
            self._pieces.append(_Straight(segment, len(nodes) + len(results)))

    def bind(self, slots: Mapping[str, Tensor]) -> list[Launch]:
        """The launches that run the routine on these tensors. A program with checks also gives `FAULT` and `ORIGIN`."""
        reads = ((node, slots[slot]) for slot, node in self.routine.read_nodes.items())
        places = dict[Hashable, Tensor]((*slots.items(), *self._own.items(), *reads))
        return [launch for piece in self._pieces for launch in piece.bind(places)]


def has_checks(routine: Routine) -> bool:
    return any(is_check(node) or any(map(has_checks, bodies(node))) for node in routine.graph.nodes)


def _bind_body(plan: Plan, tensors: Sequence[Tensor], places: Places) -> list[Launch]:
    noted = {place: places[place] for place in (FAULT, ORIGIN) if place in places}
    return plan.bind(dict(zip(plan.routine.specs, tensors, strict=True)) | noted)


def _in_turn(actions: Sequence[Action]) -> Callable[[], None]:
    def run() -> None:
        for action in actions:
            action()

    return run


class Graph:
    """Runs its launches once, which loads and tunes their kernels, and from then on replays them as a CUDA graph."""

    def __init__(self, launches: Iterable[Launch], context: Context) -> None:
        self._launch, self._context = _in_turn([launch.run for launch in launches]), context
        self._replay: Callable[[], None] | None = None

    @property
    def is_captured(self) -> bool:
        return self._replay not in (None, self._launch)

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


def as_graphs(launches: Sequence[Launch], context: Context) -> list[Action]:
    """The same work, with each stretch that a CUDA graph can hold in one."""
    actions: list[Action] = []
    for fits, stretch in itertools.groupby(launches, lambda launch: launch.fits):
        runs = list(stretch)
        actions += [Graph(runs, context)] if fits else [launch.run for launch in runs]
    return actions


class _Region:
    """A node with bodies, which write its results to their buffers."""

    size: int | None = None

    def __init__(self, nodes: list[fx.Node], own: dict[Hashable, Tensor], context: Context) -> None:
        self.node: Any = nodes[0]
        self.context = context
        picked = {node.args[1]: node for node in nodes[1:] if node in own}
        self.results = [
            own[picked[position]] if position in picked else context.buffer(spec)
            for position, spec in enumerate(spec_of(self.node))
        ]
        own |= {node: self.results[position] for node in nodes[1:] for position in leaves(node.args, int)}


class _Branch(_Region):
    def __init__(self, nodes: list[fx.Node], own: dict[Hashable, Tensor], context: Context) -> None:
        super().__init__(nodes, own, context)
        context.depart(self.node, "the host reads its condition")
        self._plans = [Plan(body, context) for body in bodies(self.node)]

    def bind(self, places: Places) -> list[Launch]:
        predicate, tensors = places[self.node.args[0]], [*map(places.__getitem__, self.node.args[3]), *self.results]
        then, otherwise = (_in_turn(as_graphs(_bind_body(plan, tensors, places), self.context)) for plan in self._plans)
        return [Launch(lambda: then() if predicate else otherwise(), False)]


class _Loop(_Region):
    """A round of one or more trips changes the index, the carried values and rows of the tables in place."""

    def __init__(self, nodes: list[fx.Node], own: dict[Hashable, Tensor], context: Context) -> None:
        super().__init__(nodes, own, context)
        body, count, _, carried, _, items = self.node.args
        self.rows = items[0][0][0] if items else None
        self.go = None if always_goes_on(self.node) else context.buffer(TensorSpec((), torch.bool))
        is_fixed = self.go is None and count.target is aten.full.default
        self.trips = count.args[1] if is_fixed and count.args[1] <= (self.rows or count.args[1]) else None
        self.counts = self.trips is None or bool(items or next(iter(body.read_nodes.values())).users)
        # A trip cannot write over what it is still reading, so each round ends with a copy. Short trips share one.
        is_short = self.trips and not any(map(why_apart, body.graph.nodes))
        most = _LONGEST_ROUND // len(body.graph.nodes) if is_short else 0
        self.in_round = max(n for n in range(1, max(most, 1) + 1) if (self.trips or 1) % n == 0)
        self.plan = Plan(_round(body, len(carried), items, self.in_round, self.counts, self.go is not None), context)
        if self.trips is None:
            context.depart(self.node, "the host reads its count or its condition")
        elif self.plan.size is not None and (size := self.trips // self.in_round * self.plan.size) <= _LARGEST_GRAPH:
            self.size = size + len(self.results)

    def bind(self, places: Places) -> list[Launch]:
        count, go, carried, constants = map_leaves(places.__getitem__, self.node.args[1:5], fx.Node)
        changing, tables = self.results[: 1 + len(carried)], self.results[1 + len(carried) :]
        flags = [] if self.go is None else [self.go]
        launches = _bind_body(self.plan, [*changing, *constants, *tables, *flags], places)

        def start() -> None:
            changing[0].fill_(0 if self.counts else max(self.trips or 0, 0))
            for table in tables:
                table.zero_()
            for tensor, first in zip((*changing[1:], *flags), (*carried, go), strict=False):
                tensor.copy_(first)

        if self.size is not None and self.trips is not None:
            return [Launch(start), *launches * (self.trips // self.in_round)]
        one_round = _in_turn(as_graphs(launches, self.context))

        def repeat() -> None:
            # After a failed check, the count and the condition may be anything.
            fault = places.get(FAULT)
            self.context.raise_fault(fault)
            for done in range(0, int(count) if self.trips is None else self.trips, self.in_round):
                if self.go is not None:
                    self.context.raise_fault(fault)
                    if not self.go:
                        break
                if done == self.rows:
                    raise AbeleError(f"A loop has room for the values of {done} iterations, but it runs for longer.")
                one_round()

        return [Launch(start), Launch(repeat, False)]


def _round(body: Routine, carried: int, items: Sequence[Any], trips: int, counts: bool, tests: bool) -> Routine:
    """Reads what the body does and then the tables. Writes all but the constants, and if it `tests`, "go"."""
    graph = fx.Graph()

    def emit(target: Callable[..., object], spec: TensorSpec, *args: Argument) -> fx.Node:
        node = graph.call_function(target, args)
        node.meta["spec"] = spec
        return node

    values = {slot: graph.node_copy(node) for slot, node in body.read_nodes.items()}
    tables = [f"table_{number}" for number in range(len(items))]
    for table, spec in zip(tables, as_specs(items), strict=True):
        values[table] = graph.placeholder(table)
        values[table].meta["spec"] = spec
    counter, *changing = body.reads[: 1 + carried]
    for _ in range(trips):
        copies = {node: values[slot] for slot, node in body.read_nodes.items()}
        go, *results = cast(Sequence[fx.Node], graph.graph_copy(body.graph, copies))
        row = emit(aten.reshape.default, TensorSpec((1,), torch.int64), values[counter], [1])
        for table, item in zip(tables, results[carried:], strict=True):
            value = emit(aten.unsqueeze.default, spec_of(item)._replace(shape=(1, *spec_of(item).shape)), item, 0)
            values[table] = emit(aten.index_copy.default, spec_of(values[table]), values[table], 0, row, value)
        values |= zip(changing, results, strict=False)
        values[counter] = emit(aten.add.Tensor, NUMBER, values[counter], 1) if counts else values[counter]
    writes = {slot: values[slot] for slot in (counter, *changing, *tables)} | ({"go": go} if tests else {})
    graph.output(tuple(writes.values()))
    routine = Routine(body.name, graph, (*body.reads, *tables), tuple(writes))
    routine.drop_dead_code()
    return routine
