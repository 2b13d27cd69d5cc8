"""`builder.aiOnnx`: a method for each op of an ONNX opset, derived from onnx's schemas."""

import functools
import keyword
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
from onnx.defs import OpSchema

from abele.frontends.popart import signatures as sig
from abele.frontends.popart.draft import Draft
from abele.frontends.popart.errors import popart_exception
from abele.frontends.popart.signatures import NewNode, Op, Opset, Parameter
from abele.frontends.popart.tensor_info import spaced

_CONVERTERS: dict[str, sig.Converter] = {
    "INT": sig.integer,
    "INTS": sig.integers,
    "FLOAT": sig.real,
    "FLOATS": sig.reals,
    "STRING": sig.text,
    "STRINGS": sig.texts,
    "TENSOR": np.asarray,
    "GRAPH": sig.subgraph,
}
#: PopART's builder has no parameter for these attributes.
_HIDDEN = ("auto_pad", "consumed_inputs", "num_outputs")
_UNBOUNDED = 2**31 - 1


def check_window(
    shape: Sequence[int] | None, kernel: Sequence[int] | None, attributes: Mapping[str, Sequence[int]]
) -> None:
    """Check the strides, padding and dilations of a convolution or a pool against its input."""
    if shape is None:
        return
    rank = len(shape) - 2
    if rank < 1:
        raise popart_exception("Input tensor has no spatial dimensions")
    for name in ("strides", "dilations", "inDilations"):
        if len(values := attributes.get(name) or [1] * rank) != rank:
            raise popart_exception(f"Length of {name} vector {len(values)} != number of spatial dimensions {rank}")
        if min(values) < 1:
            raise popart_exception(f"The {name} must be 1 or more, and are {spaced(values)}.")
    if len(pads := attributes.get("pads") or [0] * 2 * rank) != 2 * rank:
        raise popart_exception(
            f"Padding vector (length {len(pads)}) does not have 2 values for each spatial dimension {rank}"
        )
    if kernel and len(kernel) == rank and not attributes.get("inDilations") and not attributes.get("outPads"):
        strides, dilations = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
        sizes = [
            (shape[2 + axis] + sum(pads[axis::rank]) - dilations[axis] * (kernel[axis] - 1) - 1) // strides[axis] + 1
            for axis in range(rank)
        ]
        if min(sizes) < 0:
            raise popart_exception(
                f"Window parameter values combine to give invalid spatial output shape: {spaced(sizes)}"
            )


def check_convolution(call: NewNode) -> None:
    for name in call.inputs[:2]:
        call.draft.require(name)
    shape, weight = map(call.draft.shape_of, call.inputs[:2])
    kernel = weight and list(weight[2:])
    if kernel and call.attributes.get("kernel_shape", kernel) != kernel:
        raise popart_exception(
            f"kernel_shape, {spaced(call.attributes['kernel_shape'])}, does not match inferred shape "
            f"from weight input '{call.inputs[1]}', {spaced(kernel)}"
        )
    check_window(shape, kernel or None, call.attributes)


def _check_pool(call: NewNode) -> None:
    call.draft.require(call.inputs[0])
    check_window(call.draft.shape_of(call.inputs[0]), call.attributes["kernel_shape"], call.attributes)


def _check_pad(call: NewNode) -> None:
    call.draft.require(call.inputs[0])
    shape, pads = call.draft.shape_of(call.inputs[0]), call.attributes.get("pads")
    if shape and pads is not None and len(pads) != 2 * len(shape):
        raise popart_exception(
            f"Padding vector (length {len(pads)}) doesn't contain 2 entries per input dimension {len(shape)}"
        )


def _capture_in_branches(call: NewNode) -> None:
    """PopART lists the outer tensors that a branch uses as its inputs. ONNX wants a branch without inputs."""
    for side in ("then_branch", "else_branch"):
        branch = onnx.GraphProto()
        branch.CopyFrom(call.attributes[side])
        for index in reversed(range(len(branch.input))):
            if call.draft.has(branch.input[index].name):
                del branch.input[index]
        call.attributes[side] = branch


def _dense_constant(call: NewNode) -> NewNode:
    """Opset 11 put a flag before the name, which `reshape_const` and older programs do not pass."""
    sparse = call.attributes.pop("is_value_sparse")
    if sparse and not isinstance(sparse, str):
        raise popart_exception("Attributes of type `sparse_tensor' are currently not supported.")
    return call._replace(name=sparse or call.name)


def _count_parts(call: NewNode) -> None:
    """From opset 18, a Split without a list of sizes states the number of its outputs again."""
    if (call.draft.opset("") or 0) >= 18 and not any(call.inputs[1:]):
        call.attributes["num_outputs"] = call.outputs


_PREPARE: dict[str, Callable[[NewNode], NewNode | None]] = {
    "AveragePool": _check_pool,
    "Conv": check_convolution,
    "If": _capture_in_branches,
    "MaxPool": _check_pool,
    "Pad": _check_pad,
    "Split": _count_parts,
}


def _type_name(attribute: OpSchema.Attribute) -> str:
    return onnx.AttributeProto.AttributeType.Name(int(attribute.type))  # type: ignore[call-overload]


def _parameter(schema: OpSchema, attribute: OpSchema.Attribute) -> Parameter:
    convert = sig.type_code if (schema.name, attribute.name) == ("Cast", "to") else _CONVERTERS[_type_name(attribute)]
    if attribute.required:
        return Parameter(attribute.name, convert)
    default = onnx.helper.get_attribute_value(attribute.default_value) if attribute.default_value.type else None
    if isinstance(default, bytes):
        default = default.decode()
    # An empty list leaves the attribute to the schema, except that reducing over no axis is not reducing over all.
    if convert in (sig.integers, sig.reals, sig.texts):
        default = None if schema.name.startswith("Reduce") else ()
    return Parameter(attribute.name, convert, default)


def _op(schema: OpSchema) -> Op:
    if schema.name == "Constant":
        value = Parameter("value", np.asarray)
        if schema.since_version < 11:
            return Op("Constant", [value, sig.DEBUG], (0, 0))
        flag = Parameter("is_value_sparse", lambda flag: flag, False)
        return Op("Constant", [value, flag, sig.DEBUG], (0, 0), prepare=_dense_constant)
    attributes = [a for a in schema.attributes.values() if a.name not in _HIDDEN and _type_name(a) in _CONVERTERS]
    parameters = [
        *([sig.ARGS] if schema.max_input else []),
        *([sig.NUM_OUTPUTS] if schema.min_output != schema.max_output else []),
        *(_parameter(schema, each) for each in sorted(attributes, key=lambda each: (not each.required, each.name))),
        sig.DEBUG,
    ]
    inputs, outputs = (math.inf if most == _UNBOUNDED else most for most in (schema.max_input, schema.max_output))
    return Op(schema.name, parameters, (schema.min_input, inputs), outputs, _PREPARE.get(schema.name))


class _SchemaOpset(Opset):
    """Makes its methods when it is first used, so that importing `popart` does not."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        _fill(type(self))  # type: ignore[arg-type]

    @property
    def aiOnnx(self) -> "_SchemaOpset":
        return self

    def __str__(self) -> str:
        return f"AiOnnx{self.version}"


@functools.cache
def _fill(opset: type[_SchemaOpset]) -> None:
    schemas = onnx.defs.get_all_schemas_with_history()
    usable = [schema for schema in schemas if schema.domain == opset.domain and schema.since_version <= opset.version]
    newest = {schema.name.lower(): schema for schema in sorted(usable, key=lambda schema: schema.since_version)}
    sig.add_methods(opset, ((f"logical_{n}" if _is_logical(n) else n, _op(schema)) for n, schema in newest.items()))


def _is_logical(name: str) -> bool:
    return keyword.iskeyword(name) or name == "xor"


@functools.cache
def onnx_opset(version: int) -> type[Opset]:
    if not 6 <= version <= onnx.defs.onnx_opset_version():
        raise ValueError(
            f"Unsupported or unrecognized ai.Onnx version: {version}. Use 6 to {onnx.defs.onnx_opset_version()}."
        )
    doc = f"`builder.aiOnnx` at opset {version}: a method for each op, which adds a node to the model."
    return type(f"AiOnnxOpset{version}", (_SchemaOpset,), {"domain": "", "version": version, "__doc__": doc})


class AiOnnxMlOpset1(_SchemaOpset):
    domain, version = "ai.onnx.ml", 1
