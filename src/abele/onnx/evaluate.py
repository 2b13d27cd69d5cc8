"""Runs a graph as torch calls, on real tensors or under a trace."""

from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import torch
from onnx import helper

from abele.errors import AbeleError
from abele.onnx import unsigned
from abele.onnx.checks import not_implemented, type_name
from abele.onnx.constraints import enforce
from abele.onnx.files import checked_shape, onnx_dtype, to_numpy
from abele.onnx.graph import Graph, Node, Parser, parameter_name, resolve
from abele.onnx.registry import LAST_POPART_OPSET, MICROSOFT, ONNX, Rule, Unknown, Verbatim, find_schema
from abele.ops.recomputation import checkpoint
from abele.ops.updates import holding
from abele.trace import constant_value, is_tracing, untraced

#: A tensor, a sequence of tensors, or an optional that is empty.
Value = Any

#: The opset in which one rule calls another op.
_STANDARD_OPSET = 21
#: Attributes that only tuned the IPU or describe a node. So do those that start with two underscores.
_INERT = frozenset({"available_memory_proportion", "availableMemoryProportion", "partialsType", "consumed_inputs"})
#: The ops for which PopART had a phrase of their own when an input, {}, was not known while compiling.
_NOT_CONSTANT = {
    "CumSum": "For CumSum op, the axis tensor {} does not have data. ",
    "OneHot": "The depth Tensor `{}' does not have data. ",
    "Tile": "The 'Repeats' Tensor `{}' must be of type Constant. ",
    "Upsample": "Scales tensor has no data. ",
}


@dataclass(frozen=True)
class Settings:
    #: Whether the model is being trained, which turns dropout on and moves running statistics.
    training: bool = False
    replicas: int = 1
    #: Whether a group of ai.graphcore.GroupNormalization takes every n-th channel instead of neighbours.
    strided_groups: bool = False


@dataclass
class Evaluator:
    """One evaluation of a model, with its subgraphs."""

    settings: Settings
    #: Values that are constant, or that are state, by `id`. Holding them keeps the ids unique.
    constants: dict[int, Value] = field(default_factory=dict)
    variables: dict[int, tuple[str, torch.Tensor]] = field(default_factory=dict)
    #: The call that made each tensor, by `id`, with the tensor.
    origins: dict[int, tuple["NodeContext", torch.Tensor]] = field(default_factory=dict)
    #: The new value of each variable that was rewritten.
    state: dict[str, torch.Tensor] = field(default_factory=dict)

    def constant(self, value: Value) -> Value:
        self.constants[id(value)] = value
        return value

    def nodes(
        self,
        nodes: Iterable[Node],
        scope: MutableMapping[str, Value],
        watch: Collection[str] = (),
        kept: Collection[str] = (),
    ) -> None:
        for node in nodes:
            results = self.node(node, [scope[name] if name else None for name in node.inputs], scope)
            for name, value in zip(node.outputs, results, strict=False):
                if name:
                    value = self.kept(value) if name in kept else value
                    scope[name] = self.watched(value) if name in watch else value

    def kept(self, value: Value) -> Value:
        """The same tensor, as one that recomputation starts from."""
        if not isinstance(value, torch.Tensor) or not value.requires_grad:
            return value
        marked = checkpoint(value)
        if id(value) in self.origins:
            self.origins[id(marked)] = self.origins[id(value)][0], marked
        return self.alias(marked, value)

    def watched(self, value: Value) -> Value:
        """The same tensor as a node of its own for autograd, whose gradient can then be asked for."""
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        alias = value.view_as(value) if value.requires_grad else value.clone().requires_grad_()
        return self.alias(alias, value)

    def alias(self, alias: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Note that rewriting `alias` rewrites the variable behind `value`, if there is one."""
        if id(value) in self.variables:
            self.variables[id(alias)] = (self.variables[id(value)][0], alias)
        return alias

    def graph(self, graph: Graph, arguments: Sequence[Value], outer: Mapping[str, Value]) -> list[Value]:
        scope = {name: outer[name] for name in graph.captures}
        scope |= {name: self.constant(value) for name, value in graph.initializers.items()}
        scope |= dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, arguments, strict=False))
        self.nodes(graph.ancestors(graph.outputs, effects=True)[1], scope)
        return [scope[name] for name in graph.outputs]

    def node(self, node: Node, inputs: list[Value], scope: Mapping[str, Value]) -> list[Value]:
        try:
            results = self._dispatch(node, inputs, scope)
            for result in results:
                if isinstance(result, torch.Tensor):
                    checked_shape(result.shape)
        except Verbatim as error:
            if not hasattr(error, "__notes__") and str(node) not in str(error):
                error.add_note(f"In {node}.")
            raise
        except AbeleError as error:
            raise Verbatim(f"{node}: {error}") from None
        except (RuntimeError, ArithmeticError, LookupError, ValueError, TypeError, AttributeError, AssertionError) as e:
            given = ", ".join(describe(value) for value in inputs)
            raise Verbatim(f"{node} does not accept its attributes or inputs ({given}): {e}") from e
        if any(node.outputs[len(results) :]):
            raise Verbatim(f"{node} names {len(node.outputs)} outputs, but the op gives {len(results)}.")
        return results

    def _dispatch(self, node: Node, inputs: list[Value], scope: Mapping[str, Value]) -> list[Value]:
        if node.function:
            return self.graph(node.function, inputs, {})
        if node.rule:
            call = NodeContext(self, node, inputs, scope)
            known = all(value is None or id(value) in self.constants for value in inputs)
            if not (known and node.rule.pure and not node.subgraphs):
                results = call.apply(node.rule)
                if len(results) == 1 and all(results[0] is not value for value in inputs) and is_tracing():
                    self.origins[id(results[0])] = call, results[0]
                return results
            with untraced():
                return [self.constant(result) for result in call.apply(node.rule)]
        if custom := node.custom:
            given = {key: value for key, value in node.attributes.items() if custom.built_in or key[:2] != "__"}
            # A constant stays one: it may be shared, and while shapes are inferred it stands for a variable.
            fixed = [index for index in custom.updates if index < len(inputs) and id(inputs[index]) in self.constants]
            with holding(variable for _, variable in self.variables.values()):
                return custom([value.clone() if index in fixed else value for index, value in enumerate(inputs)], given)
        return self.graph(_standard_body(node, inputs), inputs, {})


@dataclass
class NodeContext:
    """What a rule can ask about the node that it serves."""

    run: Evaluator
    node: Node
    inputs: list[Value]
    scope: Mapping[str, Value]

    @property
    def settings(self) -> Settings:
        return self.run.settings

    @property
    def outputs(self) -> int:
        return len(self.node.outputs)

    @property
    def legacy(self) -> bool:
        """Whether PopART knew this op, so that its meaning holds."""
        return self.node.opset <= LAST_POPART_OPSET if self.node.domain == ONNX else self.node.domain != MICROSOFT

    def needs_later_opset(self, refusal: str) -> None:
        """Refuse, in the opsets that PopART knew, something that it refused."""
        if self.legacy:
            raise AbeleError(f"{refusal} As in PopART, that holds up to opset {LAST_POPART_OPSET}. Use a later one.")

    def wants(self, output: int) -> bool:
        return output < self.outputs and bool(self.node.outputs[output])

    def operand(self, parameter: str) -> tuple[str, Value]:
        """The name and the tensor that the node gives for an input of the rule; "" and None if it gives none."""
        index = self.position(parameter)
        return (self.node.inputs[index], self.inputs[index]) if index < len(self.inputs) else ("", None)

    def position(self, parameter: str) -> int:
        assert self.node.rule
        return self.node.rule.inputs.index(parameter)

    def origin(self, value: torch.Tensor, op: str) -> "NodeContext | None":
        """The call that computed a tensor, if it was one of this ONNX op."""
        call, _ = self.run.origins.get(id(value), (None, None))
        return call if call and (call.node.domain, call.node.op) == (ONNX, op) and call.node.opset >= 7 else None

    def peek(self, value: torch.Tensor) -> torch.Tensor | None:
        """The tensor's values, if they are known while compiling."""
        return value if id(value) in self.run.constants or not is_tracing() else constant_value(value)

    def known(self, index: int, role: str) -> torch.Tensor:
        value = self.peek(self.inputs[index])
        if value is None:
            # Callers compare the whole of this message, so the remedy is a note.
            error = Unknown(
                _NOT_CONSTANT.get(self.node.op, "").format(self.node.inputs[index])
                + f"Need the value of the {self.node.identifier} input '{role}' to determine the output shape, but was "
                "unable because [Tensor::getDataViaGraphTraversal] Could not work out tensor data for "
                f"{self.node.inputs[index]}."
            )
            error.add_note(f"Shapes are fixed while compiling, so give {self.node} a constant or an initializer.")
            raise error
        return value

    def as_python(self, value: torch.Tensor) -> Any:
        """A tensor that is known while compiling as a number or lists, and any other as None."""
        known = self.peek(value)
        with untraced():
            return None if known is None else known.tolist()

    def constant(self, values: object, dtype: torch.dtype) -> torch.Tensor:
        with untraced():
            return self.run.constant(torch.tensor(values, dtype=dtype))

    def folded(self, function: Callable[[torch.Tensor], torch.Tensor], value: torch.Tensor) -> torch.Tensor:
        """`function(value)`, which is a constant if `value` is."""
        if id(value) not in self.run.constants:
            return function(value)
        with untraced():
            return self.run.constant(function(value))

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Run a subgraph in the node's place."""
        return self._subgraph(self.run, graph, arguments)

    def body(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Run a subgraph as the body of a branch or a loop, from where no variable can be rewritten."""
        return self._subgraph(Evaluator(self.settings, self.run.constants), graph, arguments)

    def _subgraph(self, run: Evaluator, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        if len(arguments) != len(graph.inputs):
            raise AbeleError(f"Its subgraph '{graph.name}' takes {len(graph.inputs)} inputs, not {len(arguments)}.")
        return run.graph(graph, arguments, self.scope)

    def standard(self, op: str, /, *inputs: Value, **attributes: Value) -> torch.Tensor:
        """The result of one of ONNX's ops."""
        names = [f"{op}_input{index}" if value is not None else "" for index, value in enumerate(inputs)]
        while names and not names[-1]:
            names.pop()
        node = Node(op, ONNX, _STANDARD_OPSET, self.node.name, tuple(names), (f"{op}_output",), attributes)
        resolve(node)
        return self.run._dispatch(node, list(inputs[: len(names)]), {})[0]

    def by_definition(self) -> tuple[Value, ...]:
        """The node's results, from ONNX's definition of its op in terms of others."""
        return tuple(self.run.graph(_standard_body(self.node, self.inputs), self.inputs, {}))

    def update(self, index: int, value: torch.Tensor) -> bool:
        """Give the variable behind an input a new value. False if the input is no variable."""
        if id(self.inputs[index]) not in self.run.variables:
            return False
        name, old = self.run.variables[id(self.inputs[index])]
        self.run.state[name] = value.detach().reshape(old.shape).to(old.dtype)
        return True

    def apply(self, rule: Rule) -> list[Value]:
        arguments = list(self.inputs)
        static = [index for index in rule.positions(rule.static) if index < len(arguments)]
        for index in static:
            if arguments[index] is not None:
                arguments[index] = self.as_python(self.run.constant(self.known(index, rule.inputs[index])))
        keywords = {"call": self} if "call" in rule.keywords else {}
        for attribute, value in self.node.attributes.items():
            if parameter_name(attribute) in rule.keywords - {"call"}:
                keywords[parameter_name(attribute)] = value
            elif attribute.startswith("__") or attribute in _INERT:
                continue
            elif rule.passes_on:
                keywords[attribute] = value
            elif self.node.domain == MICROSOFT:
                raise not_implemented(f"the attribute '{attribute}'")
            else:
                raise AbeleError(f"The op has no attribute '{attribute}'.")
        given = dict(zip(rule.inputs, arguments, strict=False)) | keywords
        enforce(self.node, {**rule.defaults, **given, "call": self})
        self._check_complete(rule, given)
        widen = not rule.unsigned and any(map(unsigned.is_awkward, arguments))
        results = rule.run(*(unsigned.widen(self.node, arguments) if widen else arguments), **keywords)
        results = list(results) if isinstance(results, tuple) else [results]
        if results and arguments:
            results[0] = self._unpromoted(arguments[0], results[0])
        return unsigned.narrow(self.node, arguments, results) if widen else results

    def _check_complete(self, rule: Rule, given: Collection[str]) -> None:
        missing = rule.keywords.difference(given, rule.defaults)
        if (len(self.inputs) > len(rule.inputs) and not rule.variadic) or missing.difference(rule.static) & {
            *rule.inputs
        }:
            names = ", ".join(rule.inputs) or "none"
            raise AbeleError(f"{self.node.op} has invalid number of inputs {len(self.inputs)}. It takes: {names}.")
        if missing:
            raise AbeleError(f"There is no attribute key {min(missing).rstrip('_')}, which the op needs.")

    def _unpromoted(self, x: Value, y: Value) -> Value:
        """torch makes floats of the integers given to an op such as Sqrt. PopART kept their type; ONNX forbids them."""
        if all(isinstance(value, torch.Tensor) for value in (x, y)) and y.is_floating_point() > x.is_floating_point():
            schema = find_schema(self.node.domain, self.node.op, self.node.opset)
            if schema and schema.inputs[0].type_str == schema.outputs[0].type_str and not self.node.subgraphs:
                if not self.legacy:
                    raise AbeleError(f"The op takes floats, but its input is {type_name(x)}. Cast it first.")
                return y.to(x.dtype)
        return y


def describe(value: Value) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return "none" if value is None else "a sequence"


def _standard_body(node: Node, inputs: list[Value]) -> Graph:
    """ONNX's definition of an op in terms of others, for this node's attributes and input types."""
    schema: Any = find_schema(node.domain, node.op, node.opset)
    proto = helper.make_node(node.op, node.inputs, node.outputs)
    for name, value in node.attributes.items():
        if name in schema.attributes:
            value = onnx.numpy_helper.from_array(to_numpy(value)) if isinstance(value, torch.Tensor) else value
            proto.attribute.append(helper.make_attribute(name, value, attr_type=schema.attributes[name].type))
        elif not name.startswith("__") and name not in _INERT:
            raise AbeleError(f"The op has no attribute '{name}'.")
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((version for version in versions if version <= node.opset), default=min(versions))
    if schema.has_function:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [
            onnx.TypeProto() if value is None else helper.make_tensor_type_proto(onnx_dtype(value.dtype), value.shape)
            for value in inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            version, proto.SerializeToString(), [entry.SerializeToString() for entry in types]
        )
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise AbeleError("ONNX does not define the op for these attributes and inputs.")
    defaults = [spec.default_value for spec in schema.attributes.values() if spec.default_value.name]
    # A body leaves out the outputs that the node does not ask for.
    defined = {name for inner in function.node for name in inner.output}
    outputs = [name if name in defined else function.input[0] for name in function.output[: len(node.outputs)]]
    function.output[:] = outputs
    with untraced():
        return Parser().function(function, {ONNX: version}, [*defaults, *proto.attribute])
