import contextlib

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from popart_models import Classifier, Reference, close, data, floats, run, start

import popart


def refused(complaint):
    return pytest.raises(popart.popart_exception, match=complaint)


def model_of(*nodes, initializers=()):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, 3])
    graph = helper.make_graph(nodes, "model", [x], [], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)]).SerializeToString()


def node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs, [output], "culprit", **attributes)


def nested(depth):
    inner = node("Relu", ["x"], "y0")
    for level in range(1, depth + 1):
        branch = helper.make_graph([inner], "body", [], [helper.make_empty_tensor_value_info(inner.output[0])])
        inner = node("Call", [], f"y{level}", callee=branch, domain="ai.graphcore")
    return model_of(inner, node("Relu", [inner.output[0]]))


def array(name, value):
    return onnx.numpy_helper.from_array(np.asarray(value), name)


BAD_MODELS = {
    "cycle": (model_of(node("Relu", ["y"], "z"), node("Add", ["x", "z"])), "(?s)cycle.*culprit|culprit.*cycle"),
    "undefined": (model_of(node("Add", ["x", "ghost"])), "culprit.*ghost"),
    "unknown op": (model_of(node("Rellu", ["x"])), "(?s)Rellu.*Relu"),
    "shape": (model_of(node("MatMul", ["x", "x"])), "culprit"),
    "dtype": (model_of(node("Add", ["x", "n"]), initializers=[array("n", np.int32(1))]), "culprit"),
    "short tensor": (
        model_of(node("Add", ["x", "w"]), initializers=[TensorProto(name="w", data_type=1, dims=[3], raw_data=b"0")]),
        "'w'",
    ),
    "huge tensor": (model_of(node("ConstantOfShape", ["s"]), initializers=[array("s", [2**20] * 2)]), "limit"),
    "nesting": (nested(30), "nest"),
    "empty": (b"", "no graph"),
}


@pytest.mark.parametrize(("model", "complaint"), BAD_MODELS.values(), ids=BAD_MODELS)
def test_a_bad_model_is_refused_with_its_cause(model, complaint):
    with refused(complaint):
        start(model, ["y"])


@pytest.mark.parametrize("open_it", [popart.Builder, popart.GraphTransformer, lambda path: start(path, ["y"])])
@pytest.mark.parametrize("content", [None, Classifier().proto[:200], b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_missing_truncated_or_foreign_file_is_named(open_it, content, tmp_path):
    path = tmp_path / "broken.onnx"
    if content:
        path.write_bytes(content)
    with refused("broken.onnx"):
        open_it(str(path))


@settings(max_examples=100)
@given(st.integers(0), st.integers(0, 255))
def test_a_damaged_byte_gives_a_result_or_a_popart_exception(position, byte):
    model = Classifier()
    damaged = bytearray(model.proto)
    damaged[position % len(damaged)] = byte
    with contextlib.suppress(popart.popart_exception):
        assert popart.Builder(bytes(damaged)).getTensorShape(model.loss) == []
    with contextlib.suppress(popart.popart_exception):
        session = start(bytes(damaged), [model.loss], 1, model.loss, popart.ConstSGD(0.1))
        trained = run(session, data())[model.loss]
        # Whatever the model has become, its first training step sees the loss that inference does.
        np.testing.assert_allclose(trained, run(start(bytes(damaged), [model.loss]), data())[model.loss], 1e-5)


@pytest.mark.parametrize(
    ("location", "complaint"),
    [("gone.bin", "gone.bin"), ("../outside.bin", "outside the model's folder"), ("short.bin", "short.bin.*truncated")],
)
def test_external_data_must_be_whole_and_beside_the_model(location, complaint, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "outside.bin").write_bytes(bytes(12))
    (folder / "short.bin").write_bytes(bytes(8))
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3], data_location=TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value=location)
    (folder / "model.onnx").write_bytes(model_of(node("Add", ["x", "w"]), initializers=[weight]))
    with refused(complaint):
        start(str(folder / "model.onnx"), ["y"])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"x": floats(3, 5)}, "Tensor x. Expected 20, but received 15"),
        ({"x": np.zeros((4, 5))}, "Type discrepancy for tensor x"),
        ({"x": floats(5, 4).T}, "'x' as it is not c-contiguous"),
        ({"x": None}, "No tensor x provided"),
        ({"lable": floats(4)}, "Did you mean 'label'"),
        ({"label": np.full(4, 2**40)}, "label does not fit"),
    ],
)
def test_bad_data_is_refused_and_the_session_carries_on(change, complaint):
    model, reference, feed = Classifier(), Reference(), data(1)
    session = model.training()
    with refused(complaint):
        run(session, {name: value for name, value in (feed | change).items() if value is not None})
    close(run(session, feed)[model.loss], reference.train(reference.sgd(), feed)[0])
    reference.check(session)


def test_a_wrong_anchor_array_is_refused_before_any_training():
    model = Classifier()
    session = model.training()
    for wrong in np.zeros((), np.int32), np.zeros(2, np.float32), np.broadcast_to(np.float32(0), ()):
        with refused("Nll:0"):
            session.run(popart.PyStepIO(data(), {model.loss: wrong}))
    Reference().check(session)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"anchors": ["Tanh:1"]}, "Did you mean 'Tanh:0'"),
        ({"anchors": ["Gradient___label"]}, "Gradient___label"),
        ({"loss": "MatMul:0"}, "must be a scalar"),
        ({"loss": "loss"}, "Could not find loss tensor"),
        ({"accumulationFactor": 2}, "enableGradientAccumulation is false"),
        ({"enablePipelining": True}, "virtualGraphMode"),
        ({"aliasZeroCopy": True}, "Alias zero copy"),
        ({"enableDistributedReplicatedGraphs": True, "globalReplicaOffset": -1}, "globalReplicaOffset"),
        ({"optimizer": popart.SGD({}, [popart.ClipNormSettings.clipAllWeights(1)] * 2)}, "Multiple clip groups"),
        ({"replicas": 0}, "replicas"),
        ({"throwIfLog2ScaleTensorNotInRange": False}, "not supported"),
    ],
)
def test_a_session_refuses_bad_arguments(arguments, complaint):
    model = Classifier()
    with refused(complaint):
        start(model.proto, **{"anchors": [model.loss], "loss": model.loss, "optimizer": popart.SGD({})} | arguments)


def test_a_misspelt_option_or_pattern_gets_the_nearest_name():
    with pytest.raises(AttributeError, match="enablePipelining"):
        popart.SessionOptions().enablePipeline = True
    with refused("InPlace"):
        popart.Patterns(["Inplace"])


@pytest.mark.parametrize(
    ("mode", "good", "bad"), [("input_channels", 4, 3), ("reducing_dim", 2, 4), ("output_channels", 3, 0)]
)
def test_a_serialization_factor_must_divide_its_dimension(mode, good, bad):
    models = Classifier(), Classifier()
    for model, factor in zip(models, (good, bad), strict=True):
        model.builder.setSerializeMatMul({model.logits}, mode, factor)
    close(run(start(models[0].builder, [model.loss]), data())[model.loss], Reference().loss(**data()))
    with refused(f"Invalid serialisation factor {bad}"):
        start(models[1].builder, [model.loss])


@pytest.mark.parametrize("ratios", [[1.0], [0.5, 0.6], [1.5, -0.5]])
def test_split_ratios_must_share_out_the_ipus(ratios):
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": 2})
    with refused("virtualGraphSplitRatios"):
        Classifier().training(
            device=device, virtualGraphMode=popart.VirtualGraphMode.Auto, virtualGraphSplitRatios=ratios
        )
