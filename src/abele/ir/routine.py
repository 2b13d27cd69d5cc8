"""A routine: one pure graph that reads and writes named slots."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from abele.ir.primitive import Primitive, primitive
from abele.ir.trees import Args, Kwargs

#: The slot of the random stream, int64 `[seed, count]`. A routine that draws numbers reads it and adds 1 to `count`.
RANDOM_KEY = "abele/random"


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


#: Of a node's results: None where there is no tensor, and a list where `getitem` nodes pick them apart.
Specs = TensorSpec | Sequence["Specs"] | None
#: Gives a node's value from those of its arguments.
Apply = Callable[[fx.Node, Args, Kwargs], object]


@primitive(TensorSpec.of)
def constant(value: torch.Tensor) -> torch.Tensor:
    """A tensor that is fixed while compiling."""
    return value


def spec_of(node: fx.Node) -> Any:
    """A node's `TensorSpec`, or a list of them (and of `None`) if `getitem` nodes pick its results apart."""
    return node.meta["spec"]


def bodies(node: fx.Node) -> list["Routine"]:
    """The routines that a loop or a branch calls."""
    arguments: Args = (*node.args, *node.kwargs.values())
    return [argument for argument in arguments if isinstance(argument, Routine)]


def has_effect(node: fx.Node) -> bool:
    """Whether the node must run although nothing uses its result. A primitive inherits this from its routines."""
    if not isinstance(node.target, Primitive):
        return node.op == "call_function" and node.meta.get("spec") is None
    return node.target.effect or any(has_effect(inner) for body in bodies(node) for inner in body.graph.nodes)


def shows(node: fx.Node) -> bool:
    """Whether running the node can be seen outside, other than by an error. ATen's ops that give nothing are checks."""
    if not isinstance(node.target, Primitive):
        return has_effect(node) and getattr(node.target, "namespace", "") != "aten"
    is_seen = node.target.effect and not node.target.only_raises
    return is_seen or not all(body.is_repeatable for body in bodies(node))


def ancestors(starts: Iterable[fx.Node], passable: Callable[[fx.Node], bool] = lambda _: True) -> set[fx.Node]:
    """`starts` and all that they are computed from, as far as the nodes are `passable`."""
    found, pending = set(), list(starts)
    while pending:
        node = pending.pop()
        if node not in found and passable(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def emit(
    graph: fx.Graph, origin: fx.Node, target: Callable[..., object], spec: Specs, /, *args: Any, **kwargs: Any
) -> fx.Node:
    """A new node, which has the user's line of `origin`."""
    node = graph.create_node("call_function", target, args, kwargs, name=target.__name__.split(".")[0].strip("_"))
    node.meta.update(spec=spec, line=origin.meta.get("line"))
    return node


def call(node: fx.Node, args: Args, kwargs: Kwargs) -> object:
    """Within a trace, this records the node again."""
    return args[0] if node.target is constant else node.target(*args, **kwargs)  # type: ignore[operator]


def interpret(
    nodes: Iterable[fx.Node],
    values: dict[fx.Node, Any],
    apply: Apply = call,
    keep: Container[fx.Node] | None = None,
) -> dict[fx.Node, Any]:
    """Add to `values` what `apply` gives for each call among the nodes. Given what to `keep`, drop the rest early."""
    calls = [node for node in nodes if node.op == "call_function"]
    last_use = (
        {}
        if keep is None
        else {source: node for node in calls for source in node.all_input_nodes if source not in keep}
    )
    for node in calls:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = apply(node, args, cast(Kwargs, kwargs))
        for source in node.all_input_nodes if last_use else ():
            if last_use.get(source) is node:
                del values[source]
    return values


def evaluate(goals: Sequence[fx.Node], read: Callable[[fx.Node], torch.Tensor] | None = None) -> list[torch.Tensor]:
    """The real values of some nodes. `read` gives those of placeholders."""
    needed = ancestors(goals)
    nodes = [node for graph in dict.fromkeys(goal.graph for goal in goals) for node in graph.nodes if node in needed]
    with torch.no_grad():
        values = interpret(nodes, {n: read(n) for n in nodes if read and n.op == "placeholder"}, keep=set(goals))
    return [values[goal] for goal in goals]


@dataclass(eq=False)
class Routine:
    """A graph with a placeholder for each of `reads`, which returns a tuple with a value for each of `writes`.

    Nodes call ATen overloads, primitives and `operator.getitem`. None changes an argument, and none depends on how
    its arguments lie in memory, so a backend is free to choose layouts. All reads happen before any write.
    `node.meta` holds `spec`, and `line` where the user's source line is known.
    """

    name: str
    graph: fx.Graph
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    @property
    def read_nodes(self) -> dict[str, fx.Node]:
        return dict(zip(self.reads, self.graph.find_nodes(op="placeholder"), strict=True))

    @property
    def write_nodes(self) -> dict[str, fx.Node]:
        return dict(zip(self.writes, self.graph.output_node().args[0], strict=True))  # type: ignore[arg-type]

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """The spec of every slot."""
        return {slot: spec_of(node) for slot, node in (self.read_nodes | self.write_nodes).items()}

    @property
    def is_repeatable(self) -> bool:
        """Whether a run that stops can be made again, with nobody the wiser."""
        return not any(map(shows, self.graph.nodes))

    def copy(self) -> "Routine":
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return Routine(self.name, graph, self.reads, self.writes)

    def set_writes(self, writes: Mapping[str, fx.Node]) -> None:
        self.writes = tuple(writes)
        self.graph.erase_node(self.graph.output_node())
        self.graph.output(tuple(writes.values()))
        self.drop_dead_code()

    def drop_reads(self, slots: Iterable[str]) -> None:
        """Stop reading those of these slots that nothing uses."""
        unused = {slot: node for slot in slots if not (node := self.read_nodes[slot]).users}
        for node in unused.values():
            self.graph.erase_node(node)
        self.reads = tuple(slot for slot in self.reads if slot not in unused)

    def drop_dead_code(self) -> None:
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users and not has_effect(node):
                self.graph.erase_node(node)

    def __repr__(self) -> str:
        return f"<routine {self.name}>"

    def __str__(self) -> str:
        """The routine as Python, for reading."""
        lines = [f"def {self.name}(slots):"]
        lines += [f"    {node}: {spec_of(node)} = slots[{slot!r}]" for slot, node in self.read_nodes.items()]
        inner = []
        for node in self.graph.nodes:
            if node.op == "call_function":
                arguments = [*map(_show, node.args), *(f"{key}={_show(arg)}" for key, arg in node.kwargs.items())]
                target = "getitem" if getattr(node.target, "__name__", "") == "getitem" else node.target
                lines.append(f"    {node}: {spec_of(node)} = {target}({', '.join(arguments)})")
                inner += bodies(node)
        lines += [f"    slots[{slot!r}] = {node}" for slot, node in self.write_nodes.items()]
        return "\n\n".join([*map(str, inner), "\n".join(lines)])


def _show(argument: object) -> str:
    if isinstance(argument, torch.Tensor):
        return repr(argument.tolist()) if argument.numel() <= 8 else "..."
    return argument.name if isinstance(argument, Routine) else repr(argument)
