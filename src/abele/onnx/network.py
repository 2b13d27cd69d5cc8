"""What the front ends see of an ONNX model."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
import torch

from abele.errors import AbeleError
from abele.ir import TensorSpec
from abele.onnx.evaluate import Evaluator, Settings
from abele.onnx.exports import exported_constants
from abele.onnx.files import checked_shape, torch_dtype
from abele.onnx.graph import Node, Parser, is_built_in, opsets_of, resolve
from abele.onnx.registry import LAST_POPART_OPSET, ONNX, RULES, Unknown, canonical, has_body
from abele.passes.collectives import replicas
from abele.trace import trace

#: What exporters write for a size that is left open. Two such sizes have nothing to do with each other.
_UNNAMED = re.compile(r"[\W\d_]*|none|null|any|unk(nown)?_*|undefined|dyn(amic)?(_?(dim|size))?", re.IGNORECASE)
_NO_GRADIENT = frozenset({"ArgMax", "ArgMin", "Detach", "Equal", "Greater", "Less", "Shape", "Size"})


class Declared(NamedTuple):
    """What a model says of an input. A size is a number, a symbol's name, or None where it is left open."""

    shape: tuple[int | str | None, ...] | None
    dtype: torch.dtype | None


class Evaluation(NamedTuple):
    tensors: dict[str, torch.Tensor]
    #: The new value of each variable that the forward pass rewrites.
    state: dict[str, torch.Tensor]


class Network:
    """A checked model."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None = None) -> None:
        self.opsets = opsets_of(model.opset_import)
        if self.opsets.get(ONNX, 1) > onnx.defs.onnx_opset_version():
            raise AbeleError(
                f"The model uses ONNX opset {self.opsets[ONNX]}, but the installed onnx package ends at "
                f"{onnx.defs.onnx_opset_version()}. Upgrade onnx, or export the model with an older opset."
            )
        self._graph = graph = Parser(model.functions, folder).graph(model.graph, self.opsets)
        if graph.captures:
            name = graph.captures[0]
            user = next((node for node in graph.nodes if name in node.reads), "The model's list of outputs")
            raise AbeleError(f"{user} uses the tensor '{name}', which no input, initializer or node defines.")
        self.nodes, self.outputs, self.initializers = graph.nodes, list(graph.outputs), graph.initializers
        self.inputs = {
            value.name: _declared(value) for value in model.graph.input if value.name not in self.initializers
        }
        #: The inputs whose values decide a shape, which a model that is to run must give as initializers instead.
        self.shape_inputs = [name for name in self.inputs if name in graph.static]
        constants = graph.static | (exported_constants(model, self.opsets) - graph.updated)
        self.weights = {name: value for name, value in self.initializers.items() if name not in constants}
        self.updated = graph.updated.intersection(self.weights)
        self.names = {*self.inputs, *self.initializers, *(name for node in self.nodes for name in node.outputs if name)}

    def ancestors(self, names: Iterable[str]) -> set[str]:
        """The tensors that an evaluation of `names` needs, with themselves."""
        return self._graph.ancestors(names, effects=True)[0]

    def differentiable(self, loss: str) -> set[str]:
        """The tensors that the gradient of `loss` can reach, if they hold floats."""
        reached = {loss}
        for node in reversed(self.nodes):
            if node.op not in _NO_GRADIENT and not reached.isdisjoint(node.outputs):
                reached.update(node.reads)
        return reached

    def check_trainable(self, loss: str) -> None:
        """PopART refuses to train through a batch norm that uses its running statistics."""
        reached = self.differentiable(loss)
        for node in self.nodes:
            frozen = node.op == "BatchNormalization" and len(node.outputs) == 1 and node.opset <= LAST_POPART_OPSET
            if frozen and node.outputs[0] in reached:
                raise AbeleError(
                    f"{node} has 1 output, which means it is in inference mode. Give it 5 outputs to train it. "
                    "To use the BatchNorm Op in inference mode during training, it has to be detached first."
                )

    def bind(self, given: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        """The spec of every input. A symbolic size that `given` fixes in one input is fixed in all."""
        symbols: dict[str, int] = {}
        for name, spec in given.items():
            if name in self.inputs:
                _match(name, self.inputs[name], spec, symbols)
        specs = {}
        for name, (shape, dtype) in self.inputs.items():
            if name in given:
                specs[name] = given[name]
            elif shape is None or dtype is None:
                raise AbeleError(
                    f"Could not find tensor {name} in InputShapeInfo, but no shape is specified in the onnx model. "
                    "Give its shape and type through InputShapeInfo."
                )
            else:
                specs[name] = TensorSpec(tuple(_size(name, size, symbols) for size in shape), dtype)
            checked_shape(specs[name].shape, f"Input tensor '{name}'")
        return specs

    def evaluate(
        self,
        values: Mapping[str, torch.Tensor],
        wanted: Iterable[str],
        settings: Settings = Settings(),  # noqa: B008 (it is frozen)
        watch: Collection[str] = (),
        checkpoints: Collection[str] = (),
    ) -> Evaluation:
        """Compute `wanted` from the inputs and variables in `values`. Any other initializer is a constant.

        The gradient of a tensor in `watch` can be asked for afterwards. What leads up to `checkpoints` is computed
        again in the backward pass.
        """
        watch = frozenset(watch)
        wanted = {*wanted, *watch}
        if unknown := wanted - self.names:
            raise AbeleError(f"The model has no tensor named '{min(unknown)}'.")
        needed, nodes = self._graph.ancestors(wanted, effects=True)
        if missing := needed.intersection(self.inputs).difference(values):
            raise AbeleError(f"No value was given for the input tensor '{min(missing)}'.")
        run = Evaluator(settings)
        scope = {name: run.constant(value) for name, value in self.initializers.items() if name not in values}
        scope |= values
        run.variables = {id(values[name]): (name, values[name]) for name in self.initializers if name in values}
        for name in watch.intersection(scope):
            if not scope[name].requires_grad:
                scope[name] = run.watched(scope[name])
        run.nodes(nodes, scope, watch, checkpoints)
        for name in wanted:
            if not isinstance(scope[name], torch.Tensor):
                raise AbeleError(f"'{name}' is a sequence or an optional, but only tensors can leave a model.")
        return Evaluation({name: value for name, value in scope.items() if isinstance(value, torch.Tensor)}, run.state)


def _declared(value: onnx.ValueInfoProto) -> Declared:
    if value.type.WhichOneof("value") not in (None, "tensor_type"):
        raise AbeleError(f"Input '{value.name}' is not a tensor, but only tensors can enter a model.")
    tensor = value.type.tensor_type
    try:
        dtype = torch_dtype(tensor.elem_type) if tensor.elem_type else None
    except AbeleError as error:
        raise AbeleError(f"Input tensor '{value.name}': {error}") from None
    return Declared(tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None, dtype)


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return None if _UNNAMED.fullmatch(dim.dim_param) else dim.dim_param


def _match(name: str, declared: Declared, spec: TensorSpec, symbols: dict[str, int]) -> None:
    fits = declared.shape is None or len(declared.shape) == len(spec.shape)
    for size, actual in zip(declared.shape or (), spec.shape, strict=False):
        if isinstance(size, str) and symbols.setdefault(size, actual) != actual:
            raise AbeleError(f"Input tensor '{name}' is given as {spec}, but '{size}' is already {symbols[size]}.")
        fits = fits and (not isinstance(size, int) or size == actual)
    if not fits:
        raise AbeleError(
            f"Input tensor '{name}' is given as {spec}, but the model declares {list(declared.shape or ())}."
        )


def _size(name: str, size: int | str | None, symbols: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    if size is None or size not in symbols:
        raise AbeleError(
            f"Tensor shape requires unspecified parameter '{size or '?'}'. "
            f"Input tensor '{name}' must be specified in InputShapeInfo."
        )
    return symbols[size]


def infer_node(
    proto: onnx.NodeProto,
    opsets: Mapping[str, int],
    known: Mapping[str, TensorSpec | torch.Tensor],
    functions: Iterable[onnx.FunctionProto] = (),
    settings: Settings = Settings(),  # noqa: B008 (it is frozen)
) -> list[TensorSpec | torch.Tensor | None]:
    """The `TensorSpec` of each output of one node, or its value where that is constant. `known` is in the same form."""
    node = Parser(functions).node(proto, {canonical(domain): version for domain, version in opsets.items()})
    if missing := [name for name in node.reads if known.get(name) is None]:
        raise Unknown(f"{node} uses the tensor '{missing[0]}', whose shape and type are not known.")
    reads, results = {name: known[name] for name in node.reads}, []

    def run_node(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        run = Evaluator(settings)
        scope = {name: tensors[name] if name in tensors else run.constant(value) for name, value in reads.items()}
        run.variables = {id(value): (name, value) for name, value in scope.items()}
        for value in run.node(node, [scope[name] if name else None for name in node.inputs], scope)[
            : len(node.outputs)
        ]:
            if value is not None and not isinstance(value, torch.Tensor):
                raise Unknown(f"{node} gives a sequence, which has no shape.")
            results.append(value if value is None or id(value) in run.constants else TensorSpec.of(value))
        return {}

    with torch.no_grad(), replicas(settings.replicas):
        specs = {name: value for name, value in reads.items() if isinstance(value, TensorSpec)}
        trace(run_node, specs, "infer", torch.device("cpu"))
    return results + [None] * (len(node.outputs) - len(results))


def has_op(domain: str, name: str, version: int) -> bool:
    return is_built_in(canonical(domain), name, version)


def call_op(
    domain: str,
    name: str,
    version: int,
    inputs: Sequence[torch.Tensor],
    attributes: Mapping[str, object],
    outputs: int = 1,
    settings: Settings = Settings(),  # noqa: B008 (it is frozen)
) -> list[torch.Tensor]:
    """Apply one op to tensors, with the meaning that it has in opset `version` of its domain."""
    input_names = tuple(f"input{index}" if value is not None else "" for index, value in enumerate(inputs))
    output_names = tuple(f"output{index}" for index in range(outputs))
    node = Node(name, canonical(domain), version, "", input_names, output_names, dict(attributes))
    resolve(node)
    return Evaluator(settings).node(node, list(inputs), {})[:outputs]


def supported_ops() -> list[tuple[str, str, int]]:
    """The domain, name and first opset of each version of each built-in op."""
    found = {(domain, op, rule.since) for (domain, op), rules in RULES.items() if domain != ONNX for rule in rules}
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain and (has_body(schema) or is_built_in(ONNX, schema.name, schema.since_version)):
            found.add((ONNX, schema.name, schema.since_version))
    return sorted(found)
