"""A checked graph: its nodes in running order, with attributes decoded and model-local functions resolved."""

import heapq
import keyword
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import AttributeProto, helper

from abele import ops
from abele.applications import lookup
from abele.errors import AbeleError
from abele.onnx.checks import FROM_THE_SOURCE
from abele.onnx.files import sparse_to_tensor, to_tensor
from abele.onnx.registry import (
    GRAPHCORE,
    GUESTS,
    MICROSOFT,
    ONNX,
    RULES,
    Rule,
    Unknown,
    canonical,
    find_rule,
    find_schema,
    has_body,
)
from abele.spelling import meant

#: How deep subgraphs and function calls may nest.
MAX_DEPTH = 24
#: The most nodes that a model may have, with every function call expanded.
MAX_NODES = 1_000_000

_DEQUANTIZING = ("DequantizeLinear", "GatherBlockQuantized")

#: The inputs that decide a shape, of the ops that run through ONNX's own definition.
STATIC_IN_BODY = {"CenterCropPad": [1], "AffineGrid": [1], "Unpack": [1]} | {
    f"{name}Window": [0] for name in ("Blackman", "Hamming", "Hann")
}


@dataclass(eq=False)
class Node:
    op: str
    domain: str
    opset: int
    name: str
    #: An empty name stands for an optional input or output that is left out.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    rule: Rule | None = None
    custom: ops.CustomOp | None = None
    #: What the node stands for, if it calls a function of the model.
    function: "Graph | None" = None
    subgraphs: tuple["Graph", ...] = ()
    #: How many nodes use its results.
    readers: int = 0

    @property
    def identifier(self) -> str:
        """As PopART writes it, with the opset in which the op last changed."""
        schema = find_schema(self.domain, self.op, self.opset)
        return f"{self.domain}.{self.op}:{schema.since_version if schema else self.opset}"

    @property
    def reads(self) -> list[str]:
        """The inputs, and the outer tensors that its subgraphs use."""
        return [*filter(None, self.inputs), *(name for graph in self.subgraphs for name in graph.captures)]

    @property
    def callee(self) -> "Graph | None":
        """The graph that runs in the node's place, with the same inputs and outputs."""
        is_call = (self.domain, self.op) == (GRAPHCORE, "Call") and self.subgraphs
        return self.subgraphs[0] if is_call else self.function

    @property
    def effect(self) -> bool:
        inner = (*self.subgraphs, *filter(None, [self.function]))
        own = (self.rule and self.rule.effect) or (self.custom and self.custom.updates)
        return bool(own) or any(graph.effect for graph in inner)

    def __str__(self) -> str:
        name = f"{self.name} ({self.identifier})" if self.name else self.identifier
        inputs, outputs = (", ".join(filter(None, names)) for names in (self.inputs, self.outputs))
        return f"Op({name}, inputs=[{inputs}], outputs=[{outputs}])"


@dataclass(eq=False)
class Graph:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    initializers: dict[str, torch.Tensor]
    nodes: list[Node]
    #: The tensors of outer graphs that this one uses.
    captures: tuple[str, ...]
    #: The rank of each input that declares its shape.
    ranks: dict[str, int] = field(default_factory=dict)
    effect: bool = False
    size: int = 0
    depth: int = 0
    #: Tensors whose values decide a shape, and variables that the graph rewrites.
    static: set[str] = field(default_factory=set)
    updated: set[str] = field(default_factory=set)

    def ancestors(self, names: Iterable[str], effects: bool = False) -> tuple[set[str], list[Node]]:
        """The tensors that `names` depend on, with themselves, and the nodes that compute them."""
        needed, nodes = set(names), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs) or (effects and node.effect):
                needed.update(node.reads)
                nodes.append(node)
        return needed, nodes[::-1]


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {canonical(entry.domain): entry.version for entry in imports}


class Parser:
    """Turns the protos of one model into graphs."""

    def __init__(self, functions: Iterable[onnx.FunctionProto] = (), folder: Path | None = None) -> None:
        self.functions = {(canonical(f.domain), f.name, f.overload): f for f in functions}
        self.folder = folder
        self.bodies: dict[tuple, Graph] = {}
        self.depth = self.count = 0

    def graph(
        self, proto: onnx.GraphProto, opsets: Mapping[str, int], bound: Mapping[str, AttributeProto] | None = None
    ) -> Graph:
        # Torch has no integers of four bits. Those that are only dequantized can be held in bytes.
        used = {name for node in proto.node if node.op_type not in _DEQUANTIZING for name in node.input}
        initializers = {t.name: to_tensor(t, self.folder, widen=t.name not in used) for t in proto.initializer}
        initializers |= {s.values.name: sparse_to_tensor(s, self.folder) for s in proto.sparse_initializer}
        if len(initializers) != len(proto.initializer) + len(proto.sparse_initializer):
            raise AbeleError(f"Graph '{proto.name}' has two initializers of the same name.")
        inputs = [value.name for value in proto.input if value.name not in initializers]
        nodes = self._nodes(proto.name, proto.node, opsets, bound or {})
        graph = _link(proto.name, inputs, [value.name for value in proto.output], initializers, nodes)
        types = {value.name: value.type.tensor_type for value in proto.input}
        graph.ranks = {name: len(tensor.shape.dim) for name, tensor in types.items() if tensor.HasField("shape")}
        return graph

    def function(self, proto: onnx.FunctionProto, opsets: Mapping[str, int], given: Iterable[AttributeProto]) -> Graph:
        """A function's body, with the attributes of one call in place."""
        bound = {attribute.name: attribute for attribute in (*proto.attribute_proto, *given)}
        nodes = self._nodes(proto.name, proto.node, {**opsets, **opsets_of(proto.opset_import)}, bound)
        body = _link(proto.name, proto.input, proto.output, {}, nodes)
        if body.captures:
            raise AbeleError(f"Function '{proto.name}' uses the tensor '{body.captures[0]}', which it does not define.")
        return body

    def node(
        self, proto: onnx.NodeProto, opsets: Mapping[str, int], bound: Mapping[str, AttributeProto] | None = None
    ) -> Node:
        domain = canonical(proto.domain)
        if domain == ONNX and ONNX not in opsets:
            raise AbeleError(f"Node '{proto.name}' ({proto.op_type}) has no meaning: the model names no ONNX opset.")
        inputs = list(proto.input)
        while inputs and not inputs[-1]:
            inputs.pop()
        node = Node(proto.op_type, domain, opsets.get(domain, 1), proto.name, tuple(inputs), tuple(proto.output), {})
        attributes = _bind(proto.attribute, bound or {})
        key = (domain, proto.op_type, proto.overload)
        if key in self.functions:
            key_of_call = (*key, *(attribute.SerializeToString() for attribute in attributes))
            if key_of_call not in self.bodies:
                self.bodies[key_of_call] = self.function(self.functions[key], opsets, attributes)
            node.function = self.bodies[key_of_call]
            return node
        node.attributes = {a.name: self._attribute(node, a, opsets, bound) for a in attributes}
        node.subgraphs = tuple(value for value in node.attributes.values() if isinstance(value, Graph))
        resolve(node)
        return node

    def _nodes(
        self,
        name: str,
        protos: Sequence[onnx.NodeProto],
        opsets: Mapping[str, int],
        bound: Mapping[str, AttributeProto],
    ) -> list[Node]:
        self.depth += 1
        self.count += len(protos)
        _check_limits(name, self.depth - 1, self.count)
        nodes = [self.node(proto, opsets, bound) for proto in protos]
        self.depth -= 1
        return nodes

    def _attribute(
        self,
        node: Node,
        attribute: AttributeProto,
        opsets: Mapping[str, int],
        bound: Mapping[str, AttributeProto] | None,
    ) -> object:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, opsets, bound)
            case AttributeProto.TENSOR:
                return to_tensor(attribute.t, self.folder)
            case AttributeProto.SPARSE_TENSOR:
                return sparse_to_tensor(attribute.sparse_tensor, self.folder)
        try:
            value = helper.get_attribute_value(attribute)
            if attribute.type == AttributeProto.STRINGS:
                return [text.decode() for text in value]
            return value.decode() if isinstance(value, bytes) else value
        except ValueError as error:
            raise AbeleError(f"{node}: attribute '{attribute.name}' is malformed: {error}") from None


def _bind(attributes: Iterable[AttributeProto], bound: Mapping[str, AttributeProto]) -> list[AttributeProto]:
    """Replace references to a function's attributes by their values. One that has no value is left out."""
    result = []
    for attribute in attributes:
        if not attribute.ref_attr_name:
            result.append(attribute)
        elif attribute.ref_attr_name in bound:
            result.append(AttributeProto())
            result[-1].CopyFrom(bound[attribute.ref_attr_name])
            result[-1].name = attribute.name
    return result


def parameter_name(attribute: str) -> str:
    """The keyword under which a rule takes an attribute."""
    return f"{attribute}_" if keyword.iskeyword(attribute) else attribute.removeprefix("__")


def is_built_in(domain: str, op: str, opset: int) -> bool:
    schema = find_schema(domain, op, opset)
    return (find_rule(domain, op, opset) is not None and (domain != ONNX or schema is not None)) or has_body(schema)


def resolve(node: Node) -> None:
    """Find the node's rule, and refuse a node that nothing can run."""
    if node.domain != MICROSOFT and is_built_in(node.domain, node.op, node.opset):
        node.rule = find_rule(node.domain, node.op, node.opset)
    elif custom := lookup.find_op(node.domain, node.op, node.opset):
        node.custom = custom
    elif (node.domain == MICROSOFT or node.domain == ONNX and node.op in GUESTS) and (MICROSOFT, node.op) in RULES:
        node.rule = find_rule(MICROSOFT, node.op, 1)
    else:
        raise Unknown(f"No class for {node.identifier}, so {node} cannot run. {_why_missing(node)}")


def _why_missing(node: Node) -> str:
    if node.domain.startswith("ai.onnx.") and node.domain != "ai.onnx.contrib":
        what = "classical machine learning" if node.domain == "ai.onnx.ml" else "extensions"
        return f"It is one of ONNX's ops for {what}, which Abele does not implement. Register it as a custom op."
    if node.domain in ("com.microsoft.nchwc", "com.ms.internal.nhwc"):
        return (
            "ONNX Runtime wrote it for the memory layout of one processor. Save the optimised model with "
            "graph_optimization_level at ORT_ENABLE_EXTENDED or lower, or use the original."
        )
    if node.domain.startswith(("com.microsoft", "com.ms.")) or node.domain == "ai.onnx.contrib":
        return f"It is one of ONNX Runtime's own ops, which Abele does not implement. {FROM_THE_SOURCE}"
    if node.domain not in (ONNX, GRAPHCORE):
        return lookup.missing_op_message(node.domain, node.op, node.opset)
    if find_schema(node.domain, node.op, node.opset):
        return f"Abele does not implement {node.op} at opset {node.opset}. Register it as a custom op."
    if (node.domain, node.op) in RULES:
        return f"{node.op} is not part of opset {node.opset}. Build the model with a later opset."
    nearest = meant(node.op, (op for domain, op in RULES if domain == node.domain))
    hint = f"Did you mean '{nearest}'?" if nearest else "Register it as a custom op."
    return f"{node.domain} has no op named '{node.op}'. {hint}"


def _check_limits(name: str, depth: int, size: int) -> None:
    if depth > MAX_DEPTH:
        raise AbeleError(
            f"Subgraphs and functions nest more than {MAX_DEPTH} deep at '{name}', which is the limit. "
            "A function may not call itself."
        )
    if size > MAX_NODES:
        raise AbeleError(f"With its functions expanded, '{name}' takes the model past the limit of {MAX_NODES} nodes.")


def _link(
    name: str, inputs: Sequence[str], outputs: Sequence[str], initializers: dict[str, torch.Tensor], nodes: list[Node]
) -> Graph:
    producers: dict[str, int | None] = dict.fromkeys([*inputs, *initializers])
    if len(producers) != len(inputs) + len(initializers):
        twice = Counter([*inputs, *initializers]).most_common(1)[0][0]
        raise AbeleError(f"Invalid ONNX Model : repeated name: ({twice}) in input list of graph '{name}'.")
    for index, node in enumerate(nodes):
        for output in filter(None, node.outputs):
            if output in producers:
                raise AbeleError(f"{node} defines the tensor '{output}', which graph '{name}' already has.")
            producers[output] = index
    used = [*(read for node in nodes for read in node.reads), *outputs]
    captures = tuple(dict.fromkeys(read for read in used if read not in producers))
    graph = Graph(name, tuple(inputs), tuple(outputs), initializers, _in_order(nodes, producers), captures)
    inner = [body for node in nodes for body in (*node.subgraphs, node.function) if body]
    graph.effect = any(node.effect for node in nodes)
    graph.size = len(nodes) + sum(body.size for body in inner)
    graph.depth = max((body.depth + 1 for body in inner), default=0)
    _check_limits(name, graph.depth, graph.size)
    _mark_roles(graph)
    return graph


def _in_order(nodes: list[Node], producers: Mapping[str, int | None]) -> list[Node]:
    """Every node after those that it reads, and otherwise in the model's order."""
    sources = [{index for read in node.reads if (index := producers.get(read)) is not None} for node in nodes]
    users: list[list[int]] = [[] for _ in nodes]
    for index, earlier in enumerate(sources):
        for source in earlier:
            users[source].append(index)
    for node, later in zip(nodes, users, strict=True):
        node.readers = len(later)
    ready, order = [index for index, earlier in enumerate(sources) if not earlier], []
    while ready:
        order.append(heapq.heappop(ready))
        for user in users[order[-1]]:
            sources[user].remove(order[-1])
            if not sources[user]:
                heapq.heappush(ready, user)
    if len(order) < len(nodes):
        index, seen = next(index for index, earlier in enumerate(sources) if earlier), set()
        while index not in seen:
            seen.add(index)
            index = min(sources[index])
        raise AbeleError(f"The graph has a cycle: {nodes[index]} depends on its own result.")
    return [nodes[index] for index in order]


def _mark_roles(graph: Graph) -> None:
    """Trace back to their sources the values that decide a shape and the variables that are rewritten."""
    varying = _depends_on_data(graph)
    for node in reversed(graph.nodes):
        static, updated = STATIC_IN_BODY.get(node.op, []) if node.domain == ONNX else [], []
        if node.rule:
            static = node.rule.positions(node.rule.static + node.rule.fixed)
            if node.rule.effect or len(node.outputs) > 1:
                updated = node.rule.positions(node.rule.updates)
        if node.custom:
            updated = list(node.custom.updates)
        if callee := node.callee:
            static = [index for index, name in enumerate(callee.inputs) if name in callee.static]
            updated = [index for index, name in enumerate(callee.inputs) if name in callee.updated]
            graph.updated.update(callee.updated.intersection(callee.captures))
        graph.static.update(node.inputs[index] for index in static if index < len(node.inputs))
        graph.updated.update(node.inputs[index] for index in updated if index < len(node.inputs))
        for body in node.subgraphs:
            graph.static.update(body.static.intersection(body.captures))
        if node.op not in _SHAPE_ONLY and any(name in graph.static and name not in varying for name in node.outputs):
            graph.static.update(node.reads)
        if node.op == "Detach" and not graph.updated.isdisjoint(node.outputs):
            graph.updated.update(node.inputs)


_SHAPE_ONLY = ("Shape", "Size")


def _depends_on_data(graph: Graph) -> set[str]:
    """Tensors computed from an input's values. Fixing the weights behind one of these would not make it constant.

    Only a graph with initializers has weights to lose, and the inputs of other graphs may yet be constants.
    """
    varying = set(graph.inputs) if graph.initializers else set()
    for node in graph.nodes:
        if node.op not in _SHAPE_ONLY and not varying.isdisjoint(node.reads):
            varying.update(node.outputs)
    return varying
