"""A node with a bad bound, shape, type or attribute is refused, with the phrase that PopART's callers match on."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import declare, model_of, session_of, step

import popart
from abele.onnx.constraints import CONSTRAINTS
from abele.onnx.registry import RULES


class Fed(NamedTuple):
    """An input of the model. Any other operand is an initializer."""

    array: np.ndarray


def F(*shape, dtype=np.float32):
    return Fed(np.ones(shape, dtype))


def H(*shape):
    return F(*shape, dtype=np.float16)


def N(*shape):
    return Fed(np.zeros(shape, np.int32))


def op(kind, *operands, opset=11, outputs=1, **attributes):
    """A model of one node, and its inputs. A kind that starts with a dot is Graphcore's."""
    names = ["" if operand is None else f"in{index}" for index, operand in enumerate(operands)]
    given = {name: operand for name, operand in zip(names, operands, strict=True) if name}
    inputs = {name: operand.array for name, operand in given.items() if isinstance(operand, Fed)}
    constants = {name: operand for name, operand in given.items() if name not in inputs}
    results, domain = [f"y{index}" for index in range(outputs)], "ai.graphcore" if kind[0] == "." else ""
    node = helper.make_node(kind.lstrip("."), names, results, "culprit", domain=domain, **attributes)
    return model_of([node], inputs, results[:1], opset, constants), inputs


def run(case):
    model, inputs = case
    return step(session_of(model, ["y0"]), inputs)["y0"]


def body(*inputs, nodes=None, outputs=("out",)):
    declared = [declare(f"arg{index}", each.array) for index, each in enumerate(inputs)]
    nodes = nodes or [helper.make_node("Softmax", ["arg0"], ["out"])]
    return helper.make_graph(nodes, "body", declared, list(map(helper.make_empty_tensor_value_info, outputs)))


f32 = np.float32
IMAGE, KERNEL = F(1, 2, 4, 4), F(2, 2, 3, 3)
ROIS = F(1, 4), N(1)
LENGTHS = N(2), N(2)
LSTM, GRU, RNN = ((F(3, 2, 5), F(1, 4 * gates, 5), F(1, 4 * gates, 4)) for gates in (4, 3, 1))
SPLINE = F(3, 2), F(4, 2, 5), F(3, 2), N(3, 2)
CHANNELS = F(2), F(2), F(2), F(2)
MULTI = IMAGE, KERNEL, None

MISTAKES = [
    # Activations and arithmetic
    (op("LogSoftmax", F(3)), "LogSoftmax axis, 1, is outside of acceptable range [-1, 0]"),
    (op("LogSoftmax", F(2, 3), axis=-3), "LogSoftmax axis, -3, is outside of acceptable range [-2, 1]"),
    (op("LogSoftmax", F(2, 3), axis=2, opset=13), "LogSoftmax axis, 2, is outside of acceptable range"),
    (op("Softmax", F(2, 3), axis=3), "Axis 3 is out of acceptable range"),
    (op("PRelu", F(2, 3), F(4)), "np broadcasting failed"),
    (op("Add", F(2, 3), F(4)), "np broadcasting failed"),
    (op("Mul", F(2, 3), H(2, 3)), "incompatible types FLOAT and FLOAT16"),
    (op("Where", F(4, dtype=bool), F(2, 3), F(2, 3)), "np broadcasting failed"),
    (op("Sum", F(2, 3), F(3), opset=6), "do not all the same type & shape"),
    (op(".BitwiseAnd", F(2), F(2)), "must hold integers"),
    (op(".BitwiseNot", F(2)), "must hold integers"),
    (op(".ScaledAdd", F(2, 3), F(4)), "np broadcasting failed"),
    (op(".IncrementMod", F(1), increment=1.0, modulus=0.0), "modulus"),
    (op("Clip", F(2, 3), F(3), F(3)), "one element"),
    # Products
    (op("MatMul", F(), F(3)), "doesn't support scalar tensor in0 as the lhs input"),
    (op("MatMul", F(2, 2, 3), F(3, 3, 2)), "np broadcasting failed"),
    (op("MatMul", F(2, 3), F(3, 2), N()), "Log2 scale input tensor not accepted for non-FLOAT8 input types"),
    (op("MatMul", F(2, 3), F(3, 2), output_type="HALF"), "output_type"),
    (op("Gemm", F(2, 3)), "Number of Gemm inputs can be 2 or 3"),
    (op("Gemm", F(2, 3), F(3, 2), F(3)), "np broadcasting failed"),
    # Windows
    (op("Conv", IMAGE, KERNEL, group=0), "must be greater than zero"),
    (op("Conv", IMAGE, KERNEL, group=2), "Invalid value for group (2)"),
    (op("Conv", IMAGE, F(3, 1, 3, 3), group=2), "Invalid value for group (2)"),
    (op("Conv", IMAGE, KERNEL, F(3)), "one for each of 2 channels"),
    (op("Conv", IMAGE, KERNEL, F(2), N()), "Log2 scale input tensor not accepted for non-FLOAT8 input types"),
    (op("Conv", IMAGE, KERNEL, strides=[1]), "Unexpected number of stride parameters for convolution op"),
    (op("Conv", IMAGE, KERNEL, pads=[1, 1]), "Unexpected number of pad parameters for convolution op"),
    (op("Conv", IMAGE, KERNEL, dilations=[1]), "Unexpected number of dilation parameters for convolution op"),
    (op("Conv", IMAGE, KERNEL, auto_pad="SAME"), "Invalid auto_pad provied: SAME"),
    (op("Conv", IMAGE, KERNEL, kernel_shape=[2, 2]), "does not match inferred shape from weight input"),
    (op("Conv", IMAGE, F(2, 2, 7, 7)), "invalid spatial output shape"),
    (op("Conv", F(1, 2), F(2, 2)), "Input tensor has no spatial dimensions"),
    (op("ConvTranspose", IMAGE, KERNEL, group=0), "must be greater than zero"),
    (op("ConvTranspose", IMAGE, F(3, 2, 3, 3)), "Unexpected number of channels in the input tensor: 2"),
    (op("ConvTranspose", IMAGE, KERNEL, F(3), pads=[1, 0, 0, 0]), "one for each of 2 channels"),
    (op("ConvTranspose", IMAGE, KERNEL, output_shape=[6]), "output_shape"),
    (op(".MultiConv", *MULTI, strides=[1, 1, 2]), "Unexpected number of stride parameters for convolution op"),
    (op(".MultiConv", *MULTI, pads=[0] * 5), "Unexpected number of pad parameters for convolution op"),
    (op(".MultiConv", *MULTI, outPads=[1] * 6), "Unexpected number of pad parameters for convolution op"),
    (op(".MultiConv", *MULTI, dilations=[1] * 4), "Unexpected number of dilation parameters for convolution op"),
    (op(".MultiConv", *MULTI, inDilations=[2]), "Unexpected number of dilation parameters for convolution op"),
    (op("MaxPool", IMAGE, kernel_shape=[2]), "invalid kernel_shape, not same rank as the tensor operated on"),
    (op("MaxPool", IMAGE, kernel_shape=[2, 2], auto_pad="UP"), "Invalid auto_pad provied: UP"),
    (op("MaxPool", IMAGE, kernel_shape=[0, 2]), "kernel_shape"),
    (op("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[1]), "Length of strides vector 1"),
    (op("MaxPool", IMAGE), "no attribute key kernel_shape"),
    (op("AveragePool", IMAGE, kernel_shape=[7, 7]), "invalid spatial output shape"),
    # Normalisation and randomness
    (op("BatchNormalization", IMAGE, F(3), *CHANNELS[1:]), "expected shape of batch norm input tensor scale"),
    (op("InstanceNormalization", IMAGE, F(3), F(2)), "one for each of 2 channels"),
    (op(".GroupNormalization", IMAGE, F(2), F(3), num_groups=1), "one for each of 2 channels"),
    (op(".GroupNormalization", IMAGE, F(2), F(2), num_groups=3), "do not divide into 3 groups"),
    (op("LRN", IMAGE, size=0), "LRN requires size to be >= 1. size is 0"),
    (op(".NormalizeImage", F(2, 4), F(3), F(3)), "requires the inner dimension to be 3"),
    (op(".NormalizeImage", F(2, 3), F(3), F(3), scale=0.0), "scale should be greater than 0"),
    (op("Dropout", F(2), ratio=1.0), "ratio value 1 is not valid"),
    (op(".ShapedDropout", F(2, 3), shape=[2]), "ShapedDropout: incompatible input tensor and dropout shape"),
    (op("RandomUniform", shape=[2], dtype=TensorProto.INT32), "Unsupported data type requested: INT32"),
    (op("RandomNormal", shape=[2], seed=1.0), "Optional seed attribute is not supported"),
    # Shapes
    (op("Reshape", F(2, 3), [4, -1]), "Incompatible inferred dimension, not whole number"),
    (op("Reshape", F(2, 3), f32([3, 2])), "is not the correct type, it is FLOAT"),
    (op("Reshape", F(2, 3), [[3, 2]]), "is greater than 1"),
    (op("Flatten", F(2, 3), axis=3), "invalid axis 3 in flattenOpFactory"),
    (op("Expand", F(2, 3), [2, 2]), "Expand shape constraint"),
    (op("Expand", F(2, 1), [2, -1]), "negative"),
    (op("Expand", F(2, 1), f32([2, 2])), "is not the correct type, it is FLOAT"),
    (op("Transpose", F(2, 3), perm=[0, 0]), "each axis once"),
    (op("Tile", F(2, 3), [2]), "should have one element for each dimension of the data tensor"),
    (op("Tile", F(2, 3), [[1], [2]]), "should be rank 1 in TileOp constructor"),
    (op("Tile", F(2, 3), f32([1, 2])), "'Repeats' tensor `in1' is not INT64, it is FLOAT"),
    (op("Tile", F(2, 3), [1, -2]), "'Repeats' tensor `in1' has invalid value `-2' at index 1"),
    (op("Tile", F(2, 3), F(2, dtype=np.int64)), "The 'Repeats' Tensor `in1' must be of type Constant"),
    (op("Concat", F(2, 3), F(3, 3), axis=1), "Input 1 to concat does not have matching shape"),
    (op("Relu", F(2), F(2)), "Relu has invalid number of inputs 2"),
    (op("Add", F(2)), "Add has invalid number of inputs 1"),
    (op("Concat", F(2, 3), F(2, 3)), "no attribute key axis"),
    (op("Split", F(4), outputs=2, split=[5, -1]), "the least allowed is 0"),
    (op("Split", F(4), outputs=2, split=[1, 2]), "splits 3 invalid for dimension of size 4"),
    (op("Split", F(4), outputs=2, axis=-2), "rank 1, axis -2 is out of range"),
    (op("Split", F(4), outputs=2, axis=1), "Axis 1 is out of range for tensor with 1 dims"),
    (op("Slice", F(4), [0], [2], [1]), "axis must be less than the input shape's rank"),
    (op("Slice", F(4), [0], [2], [-2]), "rank 1, axis -2 is out of range"),
    (op("Slice", F(4), [0], [2], [0], [0]), "Invalid 'step' value, 0"),
    (op("Slice", F(4, 4), [0, 0], [2]), "same length"),
    (op("Slice", F(4), f32([0]), f32([2])), "is not the correct type, it is FLOAT"),
    (op(".Subsample", F(4), strides=[1, 2]), "Attribute strides has incorrect size"),
    (op(".Subsample", F(4), strides=[-1]), "Strides invalid"),
    (op(".Reverse", F(4), dimensions=[0, 0]), "appears multiple times in the list of dimensions of ReverseOp"),
    (op("Pad", F(4), [1, 1, 1]), "Expected pads to be exactly 2x"),
    (op("Pad", F(4), [1, 1], mode="zeros"), "Invalid pad mode `zeros'"),
    (op("Pad", F(4), [-3, -3]), "negative"),
    (op("DepthToSpace", F(1, 4, 2, 2), blocksize=2, mode="RDC"), "Unrecognised DepthToSpaceMode RDC"),
    (op(".DepthToSpace", F(1, 4, 2, 2), blocksize=0), "Blocksize must be positive"),
    (op(".DepthToSpace", F(4, 2, 2), blocksize=2), "Input tensor must be 4-dimensional"),
    (op("DepthToSpace", F(1, 6, 2, 2), blocksize=2), "blocksize"),
    (op("SpaceToDepth", F(1, 1, 3, 2), blocksize=2), "blocksize"),
    (op("Constant"), "Could not find the 'value' attribute on the constant node"),
    # Indexing
    (op("Gather", F(4), N(1), axis=1), "GatherOp::setup axis = 1 is outside the acceptable range [-1, 0]"),
    (op(".GroupedGather", F(2, 4), N(4, 3), axis=1, group_size=2), "for each of 2 groups"),
    (op(".GroupedGather", F(2, 4), N(2, 3), axis=1, group_size=0), "group_size = 0 is not valid"),
    (op("OneHot", N(2), [2, 3], f32([0, 1])), "The depth tensor should be rank 0 in OneHot"),
    (op("OneHot", N(2), N(), f32([0, 1])), "The depth Tensor `in1' does not have data"),
    (op("OneHot", N(2), 3, f32([0, 1, 2])), "two elements"),
    (op(".ScatterReduce", F(4), N(4), axis_size=2, enable_index_broadcast=2), "enable_index_broadcast = 2 is not"),
    (op(".ScatterReduce", F(4), N(4), axis_size=0), "axis_size = 0 is not valid: must be > 0"),
    (op(".ScatterReduce", F(4), N(4), axis_size=2, reduction="avg"), "Unknown ScatterReduction"),
    (op(".DynamicSlice", F(4), N(1), axes=[0], sizes=[5]), "does not fit"),
    (op(".DynamicUpdate", F(4), N(1), F(3), axes=[0], sizes=[2]), "The update is [3], but the axes and sizes pick [2]"),
    (op(".SequenceSlice", F(4, 2), F(4, 2), N(2), N(1), N(2)), "same shape"),
    # Reductions and sorting
    (op("ReduceSum", F(2, 3), axes=[2]), "Axis 2 is out of acceptable range [-2, 1]"),
    (op("ReduceSum", F(), axes=[0]), "Reduce input rank must be greater than 0"),
    (op("ArgMax", F(2), axis=1), "Cannot compute ArgExtremaOp on axis 1 when input rank is 1"),
    (op("TopK", F(), [1], outputs=2), "BaseSortOp input rank must be greater than 0"),
    (op("TopK", F(3), [1], axis=1, outputs=2), "Cannot compute BaseSortOp on axis 1 when input rank is 1"),
    (op("TopK", F(3), [4], outputs=2), "Cannot take top-4 on dim of size"),
    (op("TopK", F(3), [1], largest=-1, outputs=2), "Can not convert int -1 to bool. Value needs to be 0 or 1"),
    (op(".Sort", F(3), axis=1, outputs=2), "Cannot compute BaseSortOp on axis 1 when input rank is 1"),
    (op(".Sort", F(3), descending=2, outputs=2), "Can not convert int 2 to bool. Value needs to be 0 or 1"),
    (op("CumSum", F(3), np.int32([0, 0])), "CumSum op, 'axis' tensor must have one element"),
    (op("CumSum", F(3), N()), "the axis tensor in1 does not have data"),
    (op("CumSum", F(3), np.int32(0), reverse=2), "CumSum op, 'reverse' attributes must be 0 or 1"),
    (op(".Bucketize", F(3), F(2, 2)), "BucketizeOp::setup The boundaries tensor is not a 1-D tensor"),
    (op(".Bucketize", F(3), N(2)), "BucketizeOp::setup The input and boundaries tensors have different data types"),
    (op(".Bucketize", F(3), F(2), right=2), "BucketizeOp right = 2 is not valid: must be either 0 or 1"),
    (op(".Histogram", F(3, dtype=bool), levels=[0.5]), "input type BOOL is not supported"),
    # Losses
    (op(".L1", F(), **{"lambda": 1.0}), "L1Op not valid for rank-0 tensor (scalar)"),
    (op(".IdentityLoss", F(2), reduction="sum"), "Unexpected ReductionType string, sum"),
    (op(".Nll", F(2, 3), F(2)), "Expected the label tensor NllOp to be an integer data type"),
    (op(".Nll", F(2, 3), N(3)), "must have shape [2] to match all but the final dimension"),
    (op(".Nll", N(2, 3), N(2)), "must hold floats"),
    (op(".Ctc", F(4, 2), N(2, 1), *LENGTHS), "Unsupported shape for input 0 of Op("),
    (op(".Ctc", N(4, 2, 3), N(2, 1), *LENGTHS), "tensor comprised of floating point data, got INT32"),
    (op(".Ctc", F(4, 2, 3), N(3, 1), *LENGTHS), "Unsupported shape for input 1 of Op("),
    (op(".Ctc", F(4, 2, 3), F(2, 1), *LENGTHS), "expected a 'targets' tensor of type UINT32 or type INT32, got FLOAT"),
    (op(".Ctc", F(4, 2, 3), N(2, 1), N(3), N(2)), "expected a 'input lengths' tensor of shape [2], got [3]"),
    (op(".Ctc", F(4, 2, 3), N(2, 1), N(2), F(2)), "Unsupported data type for input 3 of Op("),
    (op(".Ctc", F(4, 2, 3), N(2, 1), *LENGTHS, outDataType=TensorProto.INT32), "Unsupported data type for output 0"),
    (op(".Ctc", F(4, 2, 3), N(2, 1), *LENGTHS, blank=3), "blank"),
    (op(".CtcBeamSearchDecoder", F(4, 2), N(2)), "Unsupported shape for input 0 of Op("),
    (op(".CtcBeamSearchDecoder", F(4, 2, 3), N(3)), "expected a 'data lengths' tensor of shape [2], got [3]"),
    (op(".CtcBeamSearchDecoder", F(4, 2, 3), F(2)), "Unsupported data type for input 1 of Op("),
    # Recurrent layers
    (op("LSTM", *LSTM, hidden_size=3), "does not match hidden size calculated from recurrenceWeights tensor (4)"),
    (op("LSTM", *LSTM, activations=["Tanh"] * 4), "Too many activations (4) specified"),
    (op("LSTM", *LSTM, activations=["Cosh"]), "Activation type 'Cosh' is not supported"),
    (op("LSTM", *LSTM, direction="sideways"), "`direction'"),
    (op("LSTM", *LSTM, None, N(3)), "Incorrect sequence len shape : [3] != [2]"),
    (op("LSTM", *LSTM, F(1, 2)), "Bad B shape [1 2], should be [1 32]"),
    (op("LSTM", *LSTM, F(2, 32)), "Bad B shape [2 32], should be [1 32]"),
    (op("LSTM", *LSTM, None, None, F(2, 2, 4)), "Bad initial_h shape [2 2 4], should be [1 2 4]"),
    (op("LSTM", *LSTM, None, None, None, F(1, 2, 1)), "Bad initial_c shape [1 2 1], should be [1 2 4]"),
    (op("GRU", F(3, 2, 6), *GRU[1:]), "Bad W shape [1 12 5], should be [1 12 6]"),
    (op("GRU", *GRU, input_forget=1), "GRUOp attribute `input_forget' must be set to 0"),
    (op("RNN", *RNN, activations=["Relu"] * 3), "only supports 1 activation, 3 were specified"),
    (op("RNN", F(3, 5), *RNN[1:]), "Bad input shape"),
    (op(".LSTM", F(3, 5), F(4, 9, 4), outputs=2), "Bad input shape"),
    (op(".LSTM", F(3, 2, 5), F(4, 8, 4), outputs=2), "Bad weights shape"),
    # Resampling
    (op("Resize", IMAGE, f32([1, 1, 2, 2]), opset=10, mode="area"), "Unrecognised resize mode area"),
    (op("Resize", IMAGE, None, f32([1, 1, 1, 1]), nearest_mode="up"), "Unrecognised resize nearest mode up"),
    (op("Resize", IMAGE, None, f32([1, 1, 2, 2]), coordinate_transformation_mode="x"), "Unsupported value 'x' for"),
    (op("Resize", IMAGE, None, f32([2, 2])), "The number of dimensions of the resize op scales (2) must match"),
    (op("Resize", IMAGE, None, None, [8, 8]), "length of sizes (2) does not match the rank of input shape (4)"),
    (op("Resize", IMAGE, None, f32([1] * 4), [1] * 4), "Only one of these tensors should be present"),
    (op("Resize", IMAGE, None, f32([]), np.int64([])), "none of them have data"),
    (op("Resize", IMAGE), "Resize op has no input for `size` or `scales`"),
    (op("Upsample", IMAGE, f32([2, 2]), opset=9), "There should be at exactly 4 elements in upsample op inputs"),
    (op("Upsample", IMAGE, F(4), opset=9), "Scales tensor has no data"),
    (op("Upsample", IMAGE, f32([1, 1, 2, 2]), opset=9, mode="area"), "Unrecognised upsample mode area"),
    (op("RoiAlign", F(2, 4, 4), *ROIS), "The size of input data must be 4"),
    (op("RoiAlign", IMAGE, F(1, 5), N(1)), "four coordinates and a batch index"),
    (op("RoiAlign", IMAGE, F(1, 4), N(2)), "four coordinates and a batch index"),
    (op("RoiAlign", IMAGE, *ROIS, sampling_ratio=-1), "sampling_ratio"),
    (op(".SplineBasis", F(3), N(2), N(2), outputs=2), "pseudo tensor is not a 2-D tensor"),
    (op(".SplineBasis", F(3, 2), N(2), N(2), degree=4, outputs=2), "SplineBasisOp degree = 4 is not valid"),
    (op(".SplineWeighting", F(3), *SPLINE[1:]), "SplineWeightingOp::setup: input tensor is not a 2-D tensor"),
    (
        op(".SplineWeighting", F(3, 2), H(4, 2, 5), *SPLINE[2:]),
        "The input and weight tensors have different data types",
    ),
    (op(".SplineWeighting", H(3, 2), H(4, 2, 5), *SPLINE[2:]), "The input and basis tensors have different data types"),
    # Subgraphs and effects
    (op(".Call", F(2, 3), F(2), callee=body(F(2, 3))), "takes 1 inputs, not 2"),
    (
        op(
            "Loop",
            f32(2.5),
            True,
            F(2),
            body=body(
                N(), F(dtype=bool), F(2), nodes=[helper.make_node("Neg", ["arg2"], ["out"])], outputs=["arg1", "out"]
            ),
        ),
        "unsupported trip count data type FLOAT",
    ),
    (op(".CopyVarUpdate", f32([1, 2]), F(1, 2)), "needs the tensors to be the same rank"),
    (op(".PrintTensor", F(2), floatFormat=4), "floatFormat"),
]


@pytest.mark.parametrize(("case", "phrase"), MISTAKES, ids=[phrase[:40] for _, phrase in MISTAKES])
def test_a_mistake_is_refused_with_its_phrase_and_its_node(case, phrase):
    with pytest.raises(popart.popart_exception, match=re.escape(phrase)) as caught:
        run(case)
    assert "culprit" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


def test_every_constraint_names_parameters_that_a_rule_of_its_op_has():
    for kind, rows in CONSTRAINTS.items():
        rules = [rule for (_, name), versions in RULES.items() if name == kind for rule in versions]
        for row in rows:
            assert any(rule.keywords.union(["call"]).issuperset(row.parameters) for rule in rules), (kind, row)


@pytest.mark.parametrize(
    ("loose", "strict"),
    [
        (op("GRU", *GRU, None, None, F(1, 1, 4)), op("GRU", *GRU, None, None, F(1, 2, 4))),
        (op("GRU", *GRU, None, None, F(1, 4)), op("GRU", *GRU, None, None, F(1, 2, 4))),
        (op(".SplineWeighting", H(3, 2), *SPLINE[1:]), op(".SplineWeighting", *SPLINE)),
        (op("Tile", F(2), np.int32([2])), op("Tile", F(2), np.int64([2]))),
        (op(".Call", F(4), callee=body(F(2, 3))), op(".Call", F(4), callee=body(F(4)))),
    ],
)
def test_a_loose_node_whose_meaning_is_plain_runs(loose, strict):
    np.testing.assert_array_equal(run(loose), run(strict))


@pytest.mark.parametrize("opset", [6, 7, 10, 11])
@pytest.mark.parametrize(("kind", "attributes"), [("Dropout", {}), (".ShapedDropout", {"shape": [64]})])
def test_only_a_training_session_drops(kind, attributes, opset):
    model, inputs = op(kind, F(64), opset=opset, ratio=0.5, **attributes)
    assert run((model, inputs)).tolist() == [1] * 64
    model.graph.node.append(helper.make_node("ReduceSum", ["y0"], ["loss"], keepdims=0))
    assert set(step(session_of(model, ["y0"], "loss"), inputs)["y0"]) == {0, 2}


@pytest.mark.parametrize(("training", "values"), [(None, {1}), (False, {1}), (True, {0, 2})])
def test_from_opset_12_the_model_says_whether_to_drop(training, values):
    assert set(run(op("Dropout", F(64), f32(0.5), training, opset=13))) == values
