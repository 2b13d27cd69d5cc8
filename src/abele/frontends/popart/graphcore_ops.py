"""`builder.aiGraphcore`: the ops that Graphcore added to ONNX."""

import math
from collections.abc import Callable, Sequence

from abele.frontends.popart import names
from abele.frontends.popart.diagnostics import DebugContext, debug_name
from abele.frontends.popart.errors import popart_exception
from abele.frontends.popart.onnx_ops import check_convolution
from abele.frontends.popart.replicas import CommGroup
from abele.frontends.popart.signatures import (
    ARGS,
    DEBUG,
    NUM_OUTPUTS,
    NewNode,
    Op,
    Opset,
    Prepare,
    add_methods,
    integer,
    integers,
    list_of,
    real,
    reals,
    subgraph,
    text,
    texts,
    type_code,
)
from abele.frontends.popart.signatures import Parameter as P
from abele.sdk.popart_enums import ReductionType, ScatterReduction


def _loss_reduction(value: ReductionType) -> str:
    return ("Sum", "Mean", "None")[ReductionType(value)]


def _scatter_reduction(value: ScatterReduction) -> str:
    return ("sum", "max", "min", "mul", "none")[ScatterReduction(value)]


def _comm_group(group: CommGroup) -> list[int]:
    return [int(group.type), group.replicaGroupSize] if isinstance(group, CommGroup) else integers(group)


def _one_or_list(value: object) -> list[str]:
    return texts([value] if isinstance(value, str) else value)


def _biased_variance(call: NewNode) -> None:
    call.attributes["unbiased_variance"] = 0


def _check_call(call: NewNode) -> None:
    callee = call.attributes["callee"]
    for kind, given, taken in ("input", len(call.inputs), callee.input), ("output", call.outputs, callee.output):
        if given != len(taken):
            raise popart_exception(
                f"For CallOp '{call.name}', number of {kind}s ({given}) does not match that of the callee subgraph "
                f"({len(taken)})"
            )


def _check_variable(call: NewNode) -> None:
    if len(call.inputs) != 2:
        raise popart_exception("copyvarupdate should have two args.")
    if call.inputs[0] not in call.draft.initializers:
        raise popart_exception("The first arg of copyvarupdate should be an initalised tensor.")


def _check_strides(call: NewNode) -> None:
    if 0 in (strides := call.attributes["strides"]):
        raise popart_exception(f"Strides invalid. 0 stride at index {strides.index(0)}")


#: The settings of a convolution, each with its default for one spatial dimension.
_WINDOW = {"dilations": [1], "inDilations": [1], "pads": [0, 0], "outPads": [0, 0], "strides": [1]}
_PER_CONVOLUTION = {
    "availableMemoryProportions": names.AVAILABLE_MEMORY,
    "partialsTypes": names.PARTIALS_TYPE,
    "enableConvDithering": names.CONV_DITHERING,
}


def _flatten_convolutions(call: NewNode) -> NewNode:
    """Check each convolution, then lay their inputs and parameters end to end."""
    count, attributes, op = len(call.inputs), call.attributes, f"MultiConvOp '{call.name}'"
    if not count:
        raise popart_exception(f"{op} has no input tensors. Provide at least one set of inputs")
    if min(map(len, call.inputs)) < 2:
        raise popart_exception(f"Each convolution of {op} must have at least two inputs - data and weights")
    if max(map(len, call.inputs)) > 3:
        raise popart_exception(f"Each convolution of {op} can have at most three inputs - data, weights, and bias")
    for name in (*_WINDOW, *_PER_CONVOLUTION):
        if (sets := len(attributes.get(name, call.inputs))) != count:
            raise popart_exception(
                f"For {op}, number of {name} parameter sets ({sets}) does not match the number of input sets ({count})"
            )
    windows = {name: attributes.pop(name) for name in _WINDOW if name in attributes}
    for index, inputs in enumerate(call.inputs):
        check_convolution(call._replace(inputs=inputs, attributes={k: sets[index] for k, sets in windows.items()}))
    ranks = [len(call.draft.type_of(inputs[1]).tensor_type.shape.dim[2:]) for inputs in call.inputs]
    flat = {
        name: [value for each, rank in zip(sets, ranks, strict=True) for value in each or _WINDOW[name] * rank]
        for name, sets in windows.items()
        if any(sets)
    }
    return call._replace(
        inputs=[name for inputs in call.inputs for name in [*inputs, ""][:3]],
        outputs=count,
        attributes={_PER_CONVOLUTION.get(k, k): v for k, v in attributes.items()} | flat | {"numConvs": count},
    )


def _op(
    type: str,
    inputs: int | tuple[int, float],
    *parameters: P,
    debug: str = DEBUG.name,
    outputs: float = 1,
    prepare: Prepare | None = None,
) -> Op:
    """An op that takes `args`, then these parameters, then a name."""
    named = DEBUG._replace(name=debug, attribute=DEBUG.name)
    return Op(
        type, [ARGS, *parameters, named], (inputs, inputs) if isinstance(inputs, int) else inputs, outputs, prepare
    )


_ANY = (0, math.inf)
_AXES_AND_SIZES = P("axes", integers), P("sizes", integers)
_NO_OVERLAP = P("noOverlap", integer, 0)
_EPSILON = P("epsilon", real, 1e-5)
_REDUCTION = P("reduction", _loss_reduction, ReductionType.Mean)
_SCATTER = P("axis_size", integer), P("axis", integer, -1), P("reduction", _scatter_reduction, ScatterReduction.Sum)
_GROUP_SIZE, _INDEX_BROADCAST = P("group_size", integer, 1), P("enable_index_broadcast", integer, 1)
_COLLECTIVE = (
    P("collectiveOperator", integer, None, "__collectiveOperator"),
    P("commGroup", _comm_group, None, names.COMM_GROUP),
)
_UNARY = ("BitwiseNot", "Detach", "Expm1", "Gelu", "GeluErf", "Log1p", "NearbyInt", "Nop", "Round", "Swish")
_BINARY = ("Atan2", "BitwiseAnd", "BitwiseOr", "BitwiseXnor", "BitwiseXor", "Fmod", "Remainder")

_OPS = {
    **{type.lower(): _op(type, 1) for type in _UNARY},
    **{type.lower(): _op(type, 2) for type in _BINARY},
    "abort": Op("Abort", [ARGS._replace(default=()), DEBUG], (0, 1), outputs=0),
    "batchnormalization": _op(
        "BatchNormalization", 5, NUM_OUTPUTS, _EPSILON, P("momentum", real, 0.9), outputs=5, prepare=_biased_variance
    ),
    "bucketize": _op("Bucketize", 2, P("right", integer, 0)),
    "call": _op(
        "Call", _ANY, NUM_OUTPUTS, P("callee", subgraph), debug="debugName", outputs=math.inf, prepare=_check_call
    ),
    "copyvarupdate": _op("CopyVarUpdate", _ANY, prepare=_check_variable),
    "ctcbeamsearchdecoder": _op(
        "CtcBeamSearchDecoder",
        2,
        P("blank", integer, 0),
        P("beam_width", integer, 100),
        P("top_paths", integer, 1),
        debug="debug_context",
        outputs=3,
    ),
    "ctcloss": _op(
        "Ctc",
        4,
        _REDUCTION,
        P("blank", integer, 0),
        P("outDataType", type_code, "UNDEFINED"),
        P("zeroInfinity", integer, False),
    ),
    "depthtospace": _op("DepthToSpace", 1, P("blocksize", integer), P("mode", text, "DCR")),
    "dynamicadd": _op("DynamicAdd", 3, *_AXES_AND_SIZES),
    "dynamicslice": _op("DynamicSlice", (2, 3), *_AXES_AND_SIZES, _NO_OVERLAP),
    "dynamicupdate": _op("DynamicUpdate", 3, *_AXES_AND_SIZES, _NO_OVERLAP),
    "dynamiczero": _op("DynamicZero", 2, *_AXES_AND_SIZES),
    "groupedgather": _op("GroupedGather", 2, P("axis", integer, 0), _GROUP_SIZE),
    "groupedscatterreduce": _op("ScatterReduce", (2, 3), *_SCATTER, _GROUP_SIZE, _INDEX_BROADCAST),
    "groupnormalization": _op("GroupNormalization", 3, P("num_groups", integer), _EPSILON, outputs=3),
    "identityloss": _op("IdentityLoss", 1, _REDUCTION),
    "incrementmod": _op("IncrementMod", 1, P("increment", real), P("modulus", real)),
    "_init": Op(
        "Init",
        [P("shape", integers), *(P(name, integer) for name in ("data_type", "init_type", "batch_axis")), DEBUG],
        (0, 0),
    ),
    "l1loss": _op("L1", 1, P("lambda", real), _REDUCTION),
    "lstm": _op("LSTM", (2, 5), P("outputFullSequence", integer, 1, "output_full_sequence"), outputs=2),
    "multiconv": Op(
        "MultiConv",
        [
            P("args", list_of(texts)),
            *(P(name, list_of(integers), ()) for name in _WINDOW),
            P("availableMemoryProportions", reals, ()),
            P("partialsTypes", texts, ()),
            P("planType", text, None),
            P("perConvReservedTiles", integer, None),
            P("cycleBackOff", real, None),
            P("enableConvDithering", integers, ()),
            DEBUG,
        ],
        _ANY,
        math.inf,
        _flatten_convolutions,
    ),
    "nllloss": _op("Nll", 2, _REDUCTION, P("ignoreIndex", integer, None), P("inputIsLogProbability", integer, False)),
    "normalize_image": _op("NormalizeImage", 3, P("scale", real, 1.0)),
    "packedDataBlock": _op(
        "PackedDataBlock",
        _ANY,
        P("maxSequenceLengths", integers),
        P("resultSize", integer),
        P("callbackBatchSize", integer),
        P("callback", subgraph),
        debug="debugName",
    ),
    "printtensor": Op(
        "PrintTensor",
        [
            ARGS,
            P("print_gradient", integer, 1),
            DEBUG,
            P("title", text, ""),
            P("summariseThreshold", integer, 1000),
            P("edgeItems", integer, 3),
            P("maxLineWidth", integer, 75),
            P("digits", integer, 8),
            P("floatFormat", integer, 0),
            P("separator", ord, " "),
            P("openBracket", ord, "["),
            P("closeBracket", ord, "]"),
        ],
        (1, 1),
    ),
    "reducemedian": _op("ReduceMedian", 1, P("axes", integers, None), P("keepdims", integer, 1), outputs=2),
    "replicatedallreduce": _op("ReplicatedAllReduce", 1, *_COLLECTIVE),
    "replicatedreducescatter": _op("ReplicatedReduceScatter", (1, 2), *_COLLECTIVE),
    "reshape": Op("Reshape", [P("args", _one_or_list), P("shape", integers), DEBUG], (1, 1)),
    "reverse": _op("Reverse", 1, P("dimensions", integers)),
    "scale": _op("Scale", 1, P("scale", real)),
    "scaledadd": _op("ScaledAdd", (2, 4), P("scale0", real, 1.0), P("scale1", real, 1.0)),
    "scatterreduce": _op("ScatterReduce", (2, 3), *_SCATTER, _INDEX_BROADCAST),
    "sequenceslice": _op("SequenceSlice", 5, P("zeroUnused", integer, 0)),
    "shapeddropout": _op("ShapedDropout", 1, P("shape", integers), P("ratio", real, 0.5)),
    "slice": _op("Slice", 1, P("ends", integers), P("starts", integers), P("axes", integers, ())),
    "sort": _op("Sort", 1, P("axis", integer, -1), P("descending", integer, 0), P("stable", integer, 0), outputs=2),
    "splinebasis": _op("SplineBasis", 3, P("degree", integer), outputs=2),
    "splineweighting": _op("SplineWeighting", 4),
    "subsample": _op("Subsample", 1, P("strides", integers), prepare=_check_strides),
    "tensorremap": _op("TensorRemap", (1, 2), P("remap_type", integer, 0), debug="debugPrefix"),
}
PUBLIC_TYPES = frozenset(op.type for op in _OPS.values())


class AiGraphcoreOpset1(Opset):
    """`builder.aiGraphcore`: a method for each of Graphcore's ops, which adds a node to the model."""

    domain, version = "ai.graphcore", 1
    _init: Callable[..., str]

    def init(
        self,
        shape: Sequence[int],
        data_type: int,
        init_type: int,
        batch_axis: int | DebugContext | str = -1,
        debugContext: DebugContext | str = "",
    ) -> str:
        """Add a tensor of zeros. `data_type` is a `DataType`, and the name may stand fourth."""
        if isinstance(batch_axis, DebugContext | str):
            debugContext, batch_axis = debug_name(batch_axis), -1
        return self._init(shape, data_type, init_type, batch_axis, debugContext)


add_methods(AiGraphcoreOpset1, _OPS.items())
