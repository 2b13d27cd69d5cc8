"""onnx's own cases for each op, through `InferenceSession`. Each also runs on a fake CUDA device."""

import re
import warnings

import numpy as np
import onnx
import pytest
from gpu.fake_device import also_on_a_fake_gpu  # noqa: F401
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx_models import infer, onnxruntime_results, session_of, step

from abele.onnx import Network

pytestmark = pytest.mark.usefixtures("also_on_a_fake_gpu")
TYPES = {
    getattr(TensorProto, name)
    for name in "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 FLOAT DOUBLE".split()  # noqa: SIM905
}
ROUNDING = "The result is off by a rounding error, where the case allows none"
DRAWS = "It expects the numbers that NumPy draws"
#: Patterns of the names of the cases that fail, and why.
EXPECTED_FAILURES = {
    r"test_logsoftmax_small_log_probability_float(16.*(_-1|_expanded|_ver18)|(32|64).*(?<!ver29))": ROUNDING,
    r"test_sce_small_loss_float(16.*_expanded|(32|64).*)": ROUNDING,
    r"test_(dft_inverse(_opset19)?|basic_deform_conv_with_padding|attention_4d_causal_fp16_expanded)": ROUNDING,
    r"test_geglu(_approximate_none)?(_expanded)?": ROUNDING,  # In PyTorch's GELU for AVX-512.
    r"test_bernoulli(_double)?(_expanded)?": DRAWS,
    r"test_bernoulli_seed.*|test_training_dropout(_default)?(_mask)?": "PopART refuses the attribute `seed`",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the overhang of ceil_mode as padding, which ONNX Runtime and torch do not"
    ),
    r"test_(adagrad|adam|(nesterov_)?momentum)(_multiple)?": "ai.onnx.preview.training is not implemented",
    r"test_ai_onnx_ml_.*": "ai.onnx.ml is not implemented",
    r"test_dequantizepacked_.*": "DequantizePacked is not implemented",
    r"test_image_decoder_.*": "ImageDecoder is not implemented: its result has no fixed shape",
    r"test_tfidfvectorizer_.*": "TfIdfVectorizer is not implemented",
}


def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in load_model_tests(kind="node"):
            if all(v.type.tensor_type.elem_type in TYPES for v in (*case.model.graph.input, *case.model.graph.output)):
                yield case


def reason_for(case):
    return next((why for names, why in EXPECTED_FAILURES.items() if re.fullmatch(names, case.name)), "")


def marked(case):
    reason = reason_for(case)
    return pytest.param(case, id=case.name, marks=pytest.mark.xfail(bool(reason), reason=reason, strict=True))


CASES = list(cases())


def as_array(value):
    return np.array(numpy_helper.to_array(value) if isinstance(value, TensorProto) else value, order="C")


def model_and_inputs(case, arguments):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs = {value.name: as_array(array) for value, array in zip(model.graph.input, arguments, strict=True)}
    for name in Network(model).shape_inputs:
        model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    return model, inputs


def check(case, slack=0):
    """`slack` allows an absolute error of that many of the type's rounding steps at 1."""
    for arguments, expected in case.data_sets:
        for ours, theirs in zip(infer(*model_and_inputs(case, arguments)), map(as_array, expected), strict=True):
            if theirs.dtype.kind == "f":
                atol = case.atol + slack * float(np.finfo(theirs.dtype).eps)
                np.testing.assert_allclose(ours, theirs, case.rtol, atol, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("case", [marked(case) for case in CASES if reason_for(case) not in (ROUNDING, DRAWS)])
def test_node_case(case):
    check(case)


@pytest.mark.parametrize("case", [case for case in CASES if reason_for(case) == ROUNDING], ids=lambda case: case.name)
def test_rounding_is_all_that_is_wrong(case):
    check(case, slack=4)


@pytest.mark.parametrize("case", [case for case in CASES if reason_for(case) == DRAWS], ids=lambda case: case.name)
def test_draws_have_the_right_mean(case):
    """ONNX expands Bernoulli to `uniform > p`, which is 1 with the opposite chance."""
    ((arguments, expected),) = case.data_sets
    model, inputs = model_and_inputs(case, arguments)
    name = model.graph.output[0].name
    session = session_of(model, [name])
    draws = np.stack([step(session, inputs)[name].copy() for _ in range(400)])
    assert (draws.dtype, draws.shape[1:]) == (expected[0].dtype, expected[0].shape)
    np.testing.assert_allclose(draws.mean(0), 1 - arguments[0] if "expanded" in case.name else arguments[0], atol=0.1)


def test_nine_in_ten_are_expected_to_pass():
    assert sum(not reason_for(case) for case in CASES) >= 0.9 * len(CASES) > 1000


def test_onnxruntime_pools_the_overhang_as_we_do():
    (case,) = (case for case in CASES if "overhang" in reason_for(case))
    inputs = {"x": case.data_sets[0][0][0]}
    np.testing.assert_allclose(infer(case.model, inputs), onnxruntime_results(case.model, inputs), atol=1e-6)
