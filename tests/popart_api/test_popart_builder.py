import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from popart_models import Classifier, Reference, close, data, first_weights, floats, run, start, weights_of

import abele
import popart


def building(opset=11, **inputs):
    builder = popart.Builder(opsets={"ai.onnx": opset, "ai.graphcore": 1})
    for name, array in inputs.items():
        builder.addInputTensor(popart.TensorInfo(array), name)
    return builder


def agrees_with_onnx_runtime(builder, outputs, feed):
    for name in outputs:
        builder.addOutputTensor(name)
    # Before opset 9 ONNX had no integer constants, which PopART's `reshape_const` makes all the same.
    onnx.checker.check_model(onnx.load_from_string(builder.getModelProto()), full_check=builder.aiOnnx.version >= 9)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    expected = onnxruntime.InferenceSession(builder.getModelProto(), options).run(outputs, feed)
    anchors = run(start(builder, outputs), feed)
    for name, value in zip(outputs, expected, strict=True):
        close(anchors[name], value, 1e-4)
        assert builder.getTensorShape(name) == list(value.shape)
        assert builder.getTensorDtypeString(name) == value.dtype.name


def weight(builder, *shape):
    return builder.addInitializedInputTensor(floats(*shape, seed=len(shape)))


LAYERS = [
    lambda b, x, shape: b.aiOnnx.tanh([x]),
    lambda b, x, shape: b.aiOnnx.leakyrelu([x], alpha=0.2),
    lambda b, x, shape: b.aiOnnx.softmax([x], axis=2),
    lambda b, x, shape: b.aiOnnx.add([x, weight(b, shape[-1])]),
    lambda b, x, shape: b.aiOnnx.matmul([x, weight(b, shape[-1], 3)]),
    lambda b, x, shape: b.aiOnnx.conv([x, weight(b, 3, shape[1], 3, 3)], pads=[1, 1, 1, 1], strides=[2, 1]),
    lambda b, x, shape: b.aiOnnx.maxpool([x], 1, kernel_shape=[2, 2], pads=[0, 0, 1, 1])[0],
    lambda b, x, shape: b.aiOnnx.transpose([x], perm=[0, 3, 1, 2]),
    lambda b, x, shape: b.aiOnnx.concat([x, x], axis=1),
    lambda b, x, shape: b.aiOnnx.globalaveragepool([x]),
    lambda b, x, shape: b.aiOnnx.split([b.aiOnnx.concat([x, x], axis=2)], 2, axis=2)[1],
    lambda b, x, shape: b.reshape_const(b.aiOnnx, [x], [0, -1, shape[1], 1]),
]


@given(st.sampled_from([7, 8, 9, 10, 11, 13, 17, 21]), st.lists(st.sampled_from(LAYERS), min_size=1, max_size=5))
def test_random_models_are_real_onnx(opset, layers):
    feed = {"x": floats(2, 3, 5, 4)}
    builder, y = building(opset, **feed), "x"
    for layer in layers:
        y = layer(builder, y, builder.getTensorShape(y))
    agrees_with_onnx_runtime(builder, [y], feed)


def test_the_opset_decides_a_methods_parameters_and_cannot_change():
    builder, x = popart.Builder(), floats(4)
    builder.addInputTensor(popart.TensorInfo(x), "x")
    y = builder.aiOnnxOpset6.clip(["x"], max=0.3, min=-0.1)
    close(run(start(builder, [y]), {"x": x})[y], x.clip(-0.1, 0.3))
    with pytest.raises(RuntimeError, match="already defined as 6"):
        builder.aiOnnxOpset11  # noqa: B018
    with pytest.raises(TypeError, match="'max' is not a parameter"):
        building(x=x).aiOnnx.clip(["x"], max=0.3)


@pytest.mark.parametrize("condition", [True, False])
def test_if(condition):
    feed = {"x": floats(3), "condition": np.array(condition)}
    builder = building(**feed)
    branches = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    for branch, op in zip(branches, ("sin", "exp"), strict=True):
        branch.addInputTensorFromParentGraph("x")
        branch.addOutputTensor(getattr(branch.aiOnnxOpset11, op)(["x"]))
    agrees_with_onnx_runtime(builder, builder.aiOnnx.logical_if(["condition"], 1, *branches), feed)


def test_loop():
    feed = {"x": floats(3)}
    builder = building(**feed)
    count, true = (builder.aiOnnx.constant(np.array(value)) for value in (4, True))
    body = builder.createSubgraphBuilder()
    body.addInputTensor("INT64", [])
    body.addOutputTensor(body.aiOnnx.identity([body.addInputTensor("BOOL", [])]))
    body.addOutputTensor(body.aiOnnx.mul([body.addInputTensor("FLOAT", [3]), "x"]))
    (y,) = builder.aiOnnx.loop([count, true, "x"], 1, body)
    close(run(start(builder, [y]), feed)[y], feed["x"] ** 5)


def test_scan():
    feed = {"first": floats(3), "rows": floats(5, 3, seed=1)}
    builder = building(**feed)
    body = builder.createSubgraphBuilder()
    total = body.aiOnnx.add([body.addInputTensor("FLOAT", [3]) for _ in range(2)])
    body.addOutputTensor(total)
    body.addOutputTensor(body.aiOnnx.tanh([total]))
    agrees_with_onnx_runtime(builder, builder.aiOnnx.scan(list(feed), 2, body, 1), feed)


def test_a_weight_trains_through_two_calls_of_a_subgraph():
    x, w = floats(2, 3), torch.tensor(floats(3, 3, seed=1), requires_grad=True)
    builder = building(x=x)
    builder.addInitializedInputTensor(w.detach().numpy(), "w")
    layer, y = builder.createSubgraphBuilder(), "x"
    layer.addOutputTensor(layer.aiOnnx.matmul([layer.addUntypedInputTensor() for _ in range(2)]))
    for _ in range(2):
        (y,) = builder.aiGraphcore.call([y, "w"], 1, layer)
    assert builder.getTensorShape(y) == [2, 3]
    loss = builder.aiGraphcore.l1loss([y], 0.5)
    session = start(builder, [loss], 1, loss, popart.ConstSGD(1))
    run(session, {"x": x})
    (0.5 * (torch.tensor(x) @ w @ w).abs().mean()).backward()
    close(weights_of(session, ["w"])["w"], w - w.grad)


def test_a_custom_op_has_its_attributes_and_its_own_gradient():
    abele.register_op(
        "test.popart", "Gain", 1, lambda x, gain: x * gain, lambda grads, inputs, outputs, gain: [-gain * grads[0]]
    )
    builder, x = building(x=floats(3)), floats(3)
    y = builder.customOp("Gain", 1, "test.popart", [builder.aiOnnx.add(["x", weight(builder, 3)])], {"gain": 3.0})[0]
    loss, gradient = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum), "Gradient___x"
    anchors = run(start(builder, [y, gradient], 1, loss, popart.ConstSGD(1)), {"x": x})
    close(anchors[y], 3 * (x + floats(3, seed=1)))
    close(anchors[gradient], np.full(3, -3))


def test_names_follow_scopes_and_never_clash():
    builder = building(x=floats(2))
    with builder.nameScope("a"), builder.nameScope("b"):
        names = [builder.aiOnnx.relu(["x"]) for _ in range(2)] + [builder.addInputTensor("FLOAT", [1], "größe")]
    assert names == ["a/b/Relu:0", "a/b/Relu:0/1", "a/b/größe"]
    assert builder.addInputTensor("FLOAT", [1], "x") == "x/1"


def test_annotations_nest_and_survive_saving():
    builder = building(x=floats(2))
    with builder.virtualGraph(1), builder.pipelineStage(2):
        with builder.virtualGraph(3):
            inner = builder.aiOnnx.relu(["x"])
        outer = builder.aiOnnx.relu([inner])
    builder.recomputeOutputInBackwardPass(outer)
    assert not builder.hasVirtualGraph()
    loaded = popart.Builder(builder.getModelProto())
    assert [loaded.getVirtualGraph(name) for name in (inner, outer)] == [3, 1]
    assert loaded.getRecomputeOutputInBackwardPass(outer)
    assert loaded.getInt64NodeAttribute("__pipeline_stage", {inner}) == 2


def test_an_exported_model_is_loaded_extended_and_trained(tmp_path):
    module, x = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.GELU(), torch.nn.Flatten()), floats(4, 2, 5)
    path = tmp_path / "my model.onnx"
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(module, (torch.tensor(x),), path, input_names=["x"], dynamo=False)
    builder = popart.Builder(str(path))
    loss = builder.aiGraphcore.l1loss([builder.aiOnnx.tanh(builder.getOutputTensorIds())], 1.0)
    session = start(builder, [loss], 1, loss, popart.ConstSGD(1))
    run(session, {"x": x})
    module(torch.tensor(x)).tanh().abs().mean().backward()
    close(weights_of(session, ["0.weight"])["0.weight"], module[0].weight - module[0].weight.grad)


def test_external_weights_move_with_their_folder_and_are_trained_in_place(tmp_path):
    model, reference, feed, old, new = Classifier(), Reference(), data(1), tmp_path / "old", tmp_path / "new"
    old.mkdir()
    model.builder.saveInitializersExternally(["w1", "w2"], str(old / "weights.bin"))
    model.builder.saveModelProto(str(old / "model.onnx"))
    path = str(old.rename(new) / "model.onnx")
    session = start(path, [model.loss], 1, model.loss, popart.ConstSGD(0.1))
    run(session, feed)
    session.modelToHost(path)
    reference.train(reference.sgd(), feed)
    for tensor in onnx.load(path).graph.initializer:
        close(onnx.numpy_helper.to_array(tensor), reference.weights[tensor.name])
    assert (new / "weights.bin").stat().st_size == sum(first_weights()[name].nbytes for name in ("w1", "w2"))


def test_the_transformer_turns_a_model_to_half_precision():
    model, feed = Classifier(), data()
    transformer = popart.GraphTransformer(model.proto)
    transformer.convertFloatsToHalfs()
    loss = run(start(transformer.getModelProto(), [model.loss]), feed | {"x": np.float16(feed["x"])})[model.loss]
    assert loss.dtype == np.float16
    close(loss, Reference().loss(**feed), 5e-3)


def test_a_weight_turned_into_a_constant_is_not_trained():
    model, reference, feed = Classifier(), Reference(), data(3)
    transformer = popart.GraphTransformer(model.proto)
    transformer.convertInitializersToConstants(["w1"])
    session = start(transformer.getModelProto(), [model.loss], 3, model.loss, popart.ConstSGD(0.1))
    losses = reference.train(torch.optim.SGD([reference.weights[name] for name in ("b1", "w2")], 0.1), feed)
    close(run(session, feed)[model.loss], losses)


def test_a_model_with_a_symbolic_batch_is_extended_and_bound_later():
    model, reference, feed = Classifier(), Reference(), data(1)
    proto = onnx.load_from_string(model.proto)
    del proto.graph.value_info[:], proto.graph.output[:]
    for value in proto.graph.input[:2]:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    builder = popart.Builder(proto.SerializeToString())
    scaled = builder.aiGraphcore.scale([model.logits], 1.0)
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([scaled]), "label"])
    assert [builder.getTensorShape(name) for name in (scaled, loss)] == [[0, 3], []]
    assert builder.getTensorDtypeString(loss) == "float32"
    shapes = popart.InputShapeInfo()
    shapes.add("label", popart.TensorInfo("INT32", [4]))
    session = start(builder, [loss], 1, loss, popart.ConstSGD(0.1), shapes)
    close(run(session, feed)[loss], reference.train(reference.sgd(), feed)[0])
    reference.check(session)


def test_optimizer_state_follows_external_weights_in_order_of_name(tmp_path):
    model, file = Classifier(), tmp_path / "weights.bin"
    model.builder.saveInitializersExternally(["w1", "w2"], str(file))
    session = start(model.builder, [model.loss], 1, model.loss, popart.Adam({}))
    run(session, data())
    session.modelToHost(str(tmp_path / "model.onnx"))
    order = [prefix + name for prefix in ("", "Accl1___", "Accl2___", "Step___") for name in ("w1", "w2")]
    values = weights_of(session, order)
    assert file.read_bytes() == b"".join(values[name].tobytes() for name in order)
