"""The constraints of each op. A message starts with PopART's phrase, if it had one, spelt as callers match it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from abele.onnx.checks import Complaint, StaticInt, info, listed, spaced, type_name
from abele.onnx.constraints import Constraint, at_least, choice, constrain, integers, rank
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import torch_dtype
from abele.onnx.registry import ONNX
from abele.onnx.rules.arithmetic import check_broadcast
from abele.onnx.rules.indexing import SCATTER_REDUCTIONS
from abele.onnx.rules.resize import ROUNDINGS


def _broadcast(first: str, second: str) -> Constraint:
    return Constraint(("call", first, second), check_broadcast)


# Activations and arithmetic

constrain(
    "LogSoftmax",
    lambda x, axis: (
        not -x.dim() <= axis < x.dim()
        and f"LogSoftmax axis, {axis}, is outside of acceptable range [{-x.dim()}, {x.dim() - 1}]."
    ),
)
constrain("BitwiseNot", integers("x"))
constrain("BitwiseAnd BitwiseOr BitwiseXor BitwiseXnor", integers("a"), integers("b"))
constrain("Where", _broadcast("condition", "a"), _broadcast("condition", "b"))
constrain("ScaledAdd", _broadcast("a", "b"))
constrain("IncrementMod", lambda modulus: modulus == 0 and "The modulus cannot be 0.")
constrain(
    "Clip",
    lambda call: (
        any(bound is not None and bound.numel() != 1 for bound in call.inputs[1:])
        and "Each bound must have one element. For a bound per element, use Min and Max."
    ),
)

# Products and windows


def _no_float8_scale(operands: int) -> Callable[[NodeContext], Complaint]:
    return lambda call: (
        len(call.inputs) == operands + 1
        and f"Log2 scale input tensor not accepted for non-FLOAT8 input types. Give the op at most {operands} inputs."
    )


def _window_settings(spatial: int, **settings: Sequence[int]) -> str | None:
    for name, values in settings.items():
        kind = next(kind for kind in ("stride", "pad", "dilation") if kind in name.lower())
        if values and len(values) != (count := spatial * (2 if kind == "pad" else 1)):
            return (
                f"Unexpected number of {kind} parameters for convolution op: '{name}' is {spaced(values)}, "
                f"but {spatial} spatial dimensions need {count} values."
            )
    return None


def _multi_conv_settings(
    call: NodeContext,
    strides: Sequence[int],
    pads: Sequence[int],
    outPads: Sequence[int],
    dilations: Sequence[int],
    inDilations: Sequence[int],
) -> Complaint:
    spatial = sum(x.dim() - 2 for x in call.inputs[::3])
    return _window_settings(
        spatial, strides=strides, pads=pads, outPads=outPads, dilations=dilations, inDilations=inDilations
    )


def _bias_size(bias: Tensor, channels: int) -> Complaint:
    return bias.numel() != channels and f"The bias has {bias.numel()} values, not one for each of {channels} channels."


constrain("MatMul", _no_float8_scale(2), choice("output_type", ("", "FLOAT", "FLOAT16")))
constrain("Gemm", lambda call: len(call.inputs) not in (2, 3) and "Number of Gemm inputs can be 2 or 3.")
constrain("Conv", _no_float8_scale(3))
constrain(
    "Conv ConvTranspose",
    lambda x: x.dim() < 3 and f"Input tensor has no spatial dimensions: its shape is {spaced(x.shape)}.",
    lambda call, group: group < 1 and f"group attribute in {call.node} must be greater than zero",
    lambda x, strides, pads, dilations: _window_settings(x.dim() - 2, strides=strides, pads=pads, dilations=dilations),
    lambda weight, group: (
        len(weight) % group
        and f"Invalid value for group ({group}). It must divide the first dimension of the weights, {len(weight)}."
    ),
    lambda call, weight, kernel_shape: (
        kernel_shape
        and list(kernel_shape) != list(weight.shape[2:])
        and f"kernel_shape, {spaced(kernel_shape)}, does not match inferred shape from weight input "
        f"'{call.node.inputs[1]}', {spaced(weight.shape[2:])}."
    ),
)
constrain("Conv", lambda weight, bias: _bias_size(bias, len(weight)))
constrain(
    "ConvTranspose",
    lambda x, weight: (
        x.shape[1] != len(weight)
        and f"Unexpected number of channels in the input tensor: {x.shape[1]}. Weights of shape {spaced(weight.shape)} "
        f"need {len(weight)}."
    ),
    lambda weight, bias, group: bias.numel() > 1 and _bias_size(bias, weight.shape[1] * group),
    lambda x, output_shape: (
        0 < len(output_shape) < x.dim() - 2
        and f"output_shape {spaced(output_shape)} lacks a size for each of {x.dim() - 2} spatial dimensions."
    ),
)
constrain("MultiConv", _multi_conv_settings)
constrain("MaxPool AveragePool LpPool", at_least("kernel_shape", 1))
constrain(
    "Conv ConvTranspose MaxPool AveragePool LpPool",
    choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "Invalid auto_pad provied: {}"),
)

# Shapes


def _integer_list(name: str) -> Constraint:
    """Of an input that is known while compiling, where the opset makes it an input and not an attribute."""

    def complaint(call: NodeContext, _: object) -> str | None:
        tensor_name, tensor = call.operand(name)
        if tensor is not None and tensor.numel() and tensor.is_floating_point():
            return f"the tensor `{tensor_name}` is not the correct type, it is {type_name(tensor)}. Cast it to INT64."
        if tensor is not None and tensor.dim() > 1:
            return f"the rank of tensor `{tensor_name}` is greater than 1. Give '{name}' as a flat list."
        return None

    return Constraint(("call", name), complaint)


def _repeats(call: NodeContext, x: Tensor, repeats: list[int]) -> str | None:
    name, tensor = call.node.inputs[1], call.inputs[1]
    if tensor.numel() and tensor.is_floating_point():
        return f"'Repeats' tensor `{name}' is not INT64, it is {type_name(tensor)}."
    if tensor.dim() != 1:
        return f"'Repeats' tensor `{name}' should be rank 1 in TileOp constructor, but is {info(tensor)}."
    if len(repeats) != x.dim():
        return f"'Repeats' tensor `{name}' should have one element for each dimension of the data tensor, {info(x)}."
    if (count := min(repeats, default=0)) < 0:
        return f"'Repeats' tensor `{name}' has invalid value `{count}' at index {repeats.index(count)}."
    return None


def _axis_from_end(op: str, call: NodeContext, x: Tensor, axis: int) -> Complaint:
    tensor = call.node.inputs[0]
    return axis < -x.dim() and f"{op} op input tensor {tensor}, rank {x.dim()}, axis {axis} is out of range."


def _slice_axes(call: NodeContext, x: Tensor, axes: StaticInt) -> Complaint:
    axes = listed(axes) or [0]
    if max(axes) >= x.dim() > 0:
        return f"The input has rank {x.dim()}, but axis = {max(axes)}. axis must be less than the input shape's rank."
    return x.dim() > 0 and _axis_from_end("slice", call, x, min(axes))


def _as_long_as_starts(name: str) -> Constraint:
    return Constraint(
        ("starts", name),
        lambda starts, other: (
            len(listed(other)) not in (0, len(listed(starts)))
            and f"'starts' is {starts} and '{name}' is {other}, but they must have the same length."
        ),
    )


constrain("Reshape Expand", _integer_list("shape"))
constrain("Tile", _repeats)
constrain("Split", lambda call, x, axis: _axis_from_end("Split", call, x, axis), at_least("split", 0))
constrain(
    "Slice",
    *map(_integer_list, ("starts", "ends", "axes", "steps")),
    *map(_as_long_as_starts, ("ends", "axes", "steps")),
    _slice_axes,
    lambda steps: 0 in listed(steps) and f"Invalid 'step' value, 0, in {steps}.",
)
constrain(
    "Subsample",
    lambda x, strides: len(strides) > x.dim() and f"Attribute strides has incorrect size for {info(x)}: {strides}.",
    lambda strides: min(strides, default=0) < 0 and f"Strides invalid. {strides} has a negative one.",
)
constrain("Pad", choice("mode", ("constant", "reflect", "edge", "wrap"), "Invalid pad mode `{}'"))
constrain(
    "DepthToSpace SpaceToDepth",
    at_least("blocksize", 1, "Blocksize must be positive"),
    rank("x", 4, "Input tensor must be 4-dimensional"),
    choice("mode", ("DCR", "CRD"), "Unrecognised DepthToSpaceMode {}"),
)
constrain(
    "DepthToSpace",
    lambda x, blocksize: (
        x.shape[1] % blocksize**2
        and f"The square of the blocksize, {blocksize}, must divide the number of channels, {x.shape[1]}."
    ),
)
constrain(
    "SpaceToDepth",
    lambda x, blocksize: (
        any(size % blocksize for size in x.shape[2:])
        and f"The blocksize, {blocksize}, must divide the height and the width, {spaced(x.shape[2:])}."
    ),
)

# Indexing

constrain("GroupedGather ScatterReduce", at_least("group_size", 1, "group_size = {} is not valid: must be > 0"))
constrain(
    "GroupedGather",
    lambda x, group_size: (
        group_size > 1
        and len(x) != group_size
        and f"The data, {info(x)}, must have an entry along its first axis for each of {group_size} groups."
    ),
    lambda indices, group_size: (
        group_size > 1
        and indices.shape[:1] != (group_size,)
        and f"The indices, {info(indices)}, must have an entry along their first axis for each of {group_size} groups."
    ),
)
constrain(
    "ScatterReduce",
    at_least("axis_size", 1, "ScatterReduceOp axis_size = {} is not valid: must be > 0"),
    choice(
        "enable_index_broadcast",
        (0, 1),
        "ScatterReduceOp enable_index_broadcast = {} is not valid: must be either 0 or 1",
    ),
    lambda reduction: (
        reduction.lower() not in ("none", *SCATTER_REDUCTIONS)
        and f"Unknown ScatterReduction '{reduction}'. Acceptable values are {['none', *SCATTER_REDUCTIONS]}."
    ),
)
constrain(
    "OneHot",
    lambda call, depth: call.inputs[1].numel() != 1 and f"The depth tensor should be rank 0 in OneHot, not {depth}.",
    lambda values: values.numel() != 2 and f"'values' must have two elements, off and on, but is {info(values)}.",
)
constrain(
    "SequenceSlice",
    lambda lengths, source_starts, target_starts: (
        not lengths.numel() == source_starts.numel() == target_starts.numel()
        and f"The lengths and both lists of offsets must have the same shape, not {spaced(lengths.shape)}, "
        f"{spaced(source_starts.shape)} and {spaced(target_starts.shape)}."
    ),
)

# Sorting and counting

_NOT_A_BOOL = "Can not convert int {} to bool. Value needs to be 0 or 1"

constrain(
    "TopK Sort",
    lambda x: x.dim() == 0 and "BaseSortOp input rank must be greater than 0: a scalar cannot be sorted.",
    lambda x, axis: axis >= x.dim() and f"Cannot compute BaseSortOp on axis {axis} when input rank is {x.dim()}.",
)
constrain("TopK", choice("largest", (0, 1), _NOT_A_BOOL))
constrain("Sort", choice("descending", (0, 1), _NOT_A_BOOL))
constrain(
    "Bucketize",
    rank(
        "boundaries", 1, "BucketizeOp::setup The boundaries tensor is not a 1-D tensor. The boundaries tensor rank = {}"
    ),
    lambda x, boundaries: (
        x.dtype != boundaries.dtype
        and "BucketizeOp::setup The input and boundaries tensors have different data types: "
        f"{type_name(x)} and {type_name(boundaries)}. Cast one of them."
    ),
    choice("right", (0, 1), "BucketizeOp right = {} is not valid: must be either 0 or 1"),
)
constrain("Histogram", lambda x: x.dtype == torch.bool and "HistogramOp input type BOOL is not supported. Cast it.")

# Losses


def _ctc_input(name: str, described: str) -> Constraint:
    """The targets, which have a row for each sample, or lengths, which have an entry."""

    def complaint(call: NodeContext, log_probs: Tensor, x: Tensor) -> str | None:
        where, batch = (
            f"input {call.position(name)} of {call.node} (expected a '{described}' tensor",
            log_probs.shape[1],
        )
        if x.dim() != 1 + (name == "targets") or len(x) != batch:
            wanted = f"rank 2 with {batch} rows" if name == "targets" else f"shape [{batch}]"
            return f"Unsupported shape for {where} of {wanted}, got {spaced(x.shape)})."
        if x.is_floating_point():
            return f"Unsupported data type for {where} of type UINT32 or type INT32, got {type_name(x)})."
        return None

    return Constraint(("call", "log_probs", name), complaint)


def _log_probs(call: NodeContext, log_probs: Tensor) -> str | None:
    where = f"input 0 of {call.node} (expected a 'logarithmized probabilities' tensor"
    if log_probs.dim() != 3:
        return f"Unsupported shape for {where} of rank 3, got a tensor with shape {spaced(log_probs.shape)})."
    if not log_probs.is_floating_point():
        return f"Unsupported data type for {where} comprised of floating point data, got {type_name(log_probs)})."
    return None


constrain(
    "IdentityLoss L1 Nll Ctc", choice("reduction", ("Sum", "Mean", "None"), "Unexpected ReductionType string, {}")
)
constrain(
    "Nll",
    lambda probabilities, inputIsLogProbability: (
        not (probabilities.is_floating_point() or inputIsLogProbability)
        and f"The probabilities must hold floats, but are {info(probabilities)}."
    ),
)
constrain("Ctc CtcBeamSearchDecoder", _log_probs)
constrain("CtcBeamSearchDecoder", _ctc_input("lengths", "data lengths"))
constrain(
    "Ctc",
    _ctc_input("targets", "targets"),
    _ctc_input("input_lengths", "input lengths"),
    _ctc_input("target_lengths", "target lengths"),
    lambda call, outDataType: (
        outDataType
        and not isinstance(outDataType, str)
        and not torch_dtype(outDataType).is_floating_point
        and f"Unsupported data type for output 0 of {call.node} (expected a floating point type). Change outDataType."
    ),
    lambda log_probs, blank: (
        not 0 <= blank < log_probs.shape[2]
        and f"The blank class is {blank}, but there are {log_probs.shape[2]} classes."
    ),
)

# Recurrent layers


def _layer_shapes(call: NodeContext, x: Tensor, recurrence: Tensor, layout: int) -> str | None:
    """A state may have one row for the whole batch."""
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[call.node.op]
    count, size = 1 + (call.node.attributes.get("direction") == "bidirectional"), recurrence.shape[-1]
    states: list[tuple[int, ...]] = [
        (batch, count, size) if layout else (count, batch, size) for batch in (x.shape[1 - layout], 1)
    ]
    if count == 1 and not layout:
        states.append((1, size))
    allowed: dict[tuple[str, str], list[tuple[int, ...]]] = {
        ("W", "weights"): [(count, gates * size, x.shape[2])],
        ("R", "recurrence"): [(count, gates * size, size)],
        ("B", "bias"): [(count, 2 * gates * size)],
        ("initial_h", "initial_h"): states,
        ("initial_c", "initial_c"): states,
        ("P", "peepholes"): [(count, 3 * size)],
    }
    for (name, parameter), shapes in allowed.items():
        if (tensor := call.operand(parameter)[1]) is not None and tensor.shape not in shapes:
            return f"Bad {name} shape {spaced(tensor.shape)}, should be {spaced(shapes[0])}."
    return None


constrain(
    "RNN GRU LSTM",
    rank("x", 3, "Bad input shape: it must have an axis each for time, batch and features"),
    choice("direction", ("forward", "reverse", "bidirectional", "backward"), "Attribute `direction' cannot be '{}'"),
    lambda recurrence, hidden_size: (
        hidden_size != recurrence.shape[-1]
        and f"hidden_size attribute ({hidden_size}) does not match hidden size calculated from recurrenceWeights "
        f"tensor ({recurrence.shape[-1]})."
    ),
    lambda weights, direction: (
        direction == "bidirectional"
        and len(weights) == 1
        and "With weights for one direction, the op only supports `forward' or `reverse' direction."
    ),
    _layer_shapes,
    lambda lengths: lengths.dim() != 1 and f"Invalid rank for sequence length tensor : {lengths.dim()} != 1.",
    lambda call, x, lengths: (
        len(lengths) != (batch := x.shape[0 if call.node.attributes.get("layout") else 1])
        and f"Incorrect sequence len shape : {spaced(lengths.shape)} != [{batch}]. Give one length for each sample."
    ),
)
constrain("GRU", choice("input_forget", (0,), "GRUOp attribute `input_forget' must be set to 0"))

# Resampling


def _resize_targets(call: NodeContext) -> str | None:
    if call.node.opset < 11 or call.node.domain != ONNX:
        return None
    given = [tensor for tensor in call.inputs[2:] if tensor is not None]
    if not given:
        return "Resize op has no input for `size` or `scales`. Give one of them."
    filled = sum(tensor.numel() > 0 for tensor in given)
    if filled == 2:
        return "Resize op has inputs for `sizes` and `scales`. Only one of these tensors should be present."
    return None if filled else "Of the inputs `sizes` and `scales`, none of them have data. Fill one."


def _spline_types(name: str) -> Constraint:
    """The input times the basis is multiplied by the weights, and only there must the types agree."""

    def complaint(x: Tensor, weight: Tensor, basis: Tensor) -> Complaint:
        other = weight if name == "weight" else basis
        return (torch.result_type(x, basis) != weight.dtype and x.dtype != other.dtype) and (
            f"SplineWeightingOp::setup: The input and {name} tensors have different data types: "
            f"{type_name(x)} and {type_name(other)}. Cast one of them."
        )

    return Constraint(("x", "weight", "basis"), complaint)


def _spline_rank(op: str, parameter: str, name: str, wanted: int) -> Constraint:
    return rank(parameter, wanted, f"{op}Op::setup: {name} tensor is not a {wanted}-D tensor")


constrain(
    "Resize",
    choice("mode", ("nearest", "linear", "cubic"), "Unrecognised resize mode {}"),
    choice("nearest_mode", ROUNDINGS, "Unrecognised resize nearest mode {}"),
    _resize_targets,
)
constrain(
    "Upsample",
    choice("mode", ("nearest", "linear", "bilinear", "cubic"), "Unrecognised upsample mode {}"),
    lambda x, scales: (
        len(scales) not in (0, x.dim())
        and f"There should be at exactly {x.dim()} elements in upsample op inputs, scales, but they are {scales}."
    ),
)
constrain(
    "RoiAlign",
    rank("x", 4, "The size of input data must be 4"),
    rank("rois", 2, "The size of input rois must be 2"),
    rank("batch_indices", 1, "The size of input batch_index must be 1"),
    lambda rois, batch_indices: (
        (rois.shape[1] != 4 or len(batch_indices) not in (1, len(rois)))
        and f"Each region needs four coordinates and a batch index, not {info(rois)} and {info(batch_indices)}."
    ),
    at_least("sampling_ratio", 0),
    at_least("output_height", 1),
    at_least("output_width", 1),
)
constrain(
    "SplineBasis",
    _spline_rank("SplineBasis", "pseudo", "pseudo", 2),
    _spline_rank("SplineBasis", "kernel_size", "kernelSize", 1),
    _spline_rank("SplineBasis", "is_open", "isOpenSpline", 1),
    choice("degree", range(4), "SplineBasisOp degree = {} is not valid: must be between 0 and 3"),
)
constrain(
    "SplineWeighting",
    _spline_rank("SplineWeighting", "x", "input", 2),
    _spline_rank("SplineWeighting", "weight", "weight", 3),
    _spline_rank("SplineWeighting", "basis", "basis", 2),
    _spline_rank("SplineWeighting", "indices", "weightIndex", 2),
    _spline_types("weight"),
    _spline_types("basis"),
)

# Subgraphs and effects

constrain(
    "Loop",
    lambda call, trips: (
        trips.is_floating_point()
        and call.peek(trips) is not None
        and f"[LoopOp] unsupported trip count data type {type_name(trips)}. Cast it to INT64."
    ),
)
constrain(
    "CopyVarUpdate",
    lambda variable, value: (
        (value.shape, value.dtype) != (variable.shape, variable.dtype)
        and "CopyVarUpdateOpx needs the tensors to be the same rank, shape and type, "
        f"but the variable is {info(variable)} and its new value {info(value)}."
    ),
)
constrain("PrintTensor", choice("floatFormat", range(4)))
