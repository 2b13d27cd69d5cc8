import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from popart_models import (
    BATCH,
    FEATURES,
    Classifier,
    Reference,
    close,
    data,
    first_weights,
    floats,
    run,
    start,
    weights_of,
)

import abele
import popart

GRADIENT = popart.reservedGradientPrefix()
counts = st.integers(1, 3)


def without_ones(*sizes):
    return [size for size in sizes if size != 1]


def test_training_matches_pytorch_over_100_steps(backend):
    model, reference, feed = Classifier(), Reference(), data(100)
    session = model.training(batches=100)
    close(run(session, feed)[model.loss], reference.train(reference.sgd(), feed), 1e-4)
    reference.check(session, 1e-4)
    assert abele.report(session).backend == backend


@given(counts, counts, counts, st.sampled_from(["All", "Final", "Sum"]), st.booleans())
def test_batches_accumulation_replicas_and_anchor_types(batches, accumulation, replicas, kind, mean):
    model, reference, feed = Classifier(), Reference(), data(batches, accumulation, replicas)
    session = model.training(
        anchors={model.loss: popart.AnchorReturnType(kind)},
        batches=batches,
        accumulation=accumulation,
        replicas=replicas,
        accumulationAndReplicationReductionType=popart.ReductionType.Mean if mean else popart.ReductionType.Sum,
    )
    losses = reference.train(reference.sgd(), feed, mean)
    expected = {"All": losses, "Final": losses[-1, -1], "Sum": losses.sum((0, 1))}[kind]
    close(run(session, feed)[model.loss], expected.reshape(without_ones(*expected.shape)))
    reference.check(session)


def test_every_nth_batch_is_returned():
    model, feed = Classifier(), data(6)
    session = start(model.proto, {model.loss: popart.AnchorReturnType("EveryN", 3)}, 6)
    close(run(session, feed)[model.loss], [Reference().loss(feed["x"][i], feed["label"][i]).item() for i in (2, 5)])


def test_gradients_of_inputs_intermediates_and_weights():
    model, reference, feed = Classifier(), Reference(), data()
    anchors = run(model.training(anchors=[GRADIENT + name for name in ("x", model.hidden, "w1")]), feed)
    x = torch.tensor(feed["x"], requires_grad=True)
    loss = reference.loss(x, feed["label"])
    expected = torch.autograd.grad(loss, [x, reference.hidden, reference.weights["w1"]])
    for name, gradient in zip(("x", model.hidden, "w1"), expected, strict=True):
        close(anchors[GRADIENT + name], gradient)


def test_a_pipeline_gives_the_same_weights():
    reference, feed = Reference(), data(2, 4)
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": 2})
    mode = popart.VirtualGraphMode.Manual
    session = Classifier().training(
        batches=2, accumulation=4, enablePipelining=True, virtualGraphMode=mode, device=device
    )
    run(session, feed)
    reference.train(reference.sgd(), feed)
    reference.check(session)


def test_collectives_work_within_their_groups():
    builder, x = popart.Builder(), floats(4, 3)
    builder.addInputTensor("FLOAT", [3], "x")
    everyone = builder.aiGraphcore.replicatedallreduce(["x"])
    pairs = builder.aiGraphcore.replicatedallreduce(
        ["x"], commGroup=popart.CommGroup(popart.CommGroupType.Consecutive, 2)
    )
    anchors = run(start(builder, [everyone, pairs], replicas=4), {"x": x})
    close(anchors[everyone], np.tile(x.sum(0), (4, 1)))
    close(anchors[pairs], x.reshape(2, 2, 3).sum(1).repeat(2, 0))


def test_grouped_weights_and_broadcast_inputs():
    builder, x, w = popart.Builder(), floats(3), floats(2, 3, seed=1)
    shared = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    builder.addInputTensor(popart.TensorInfo(x), shared, "x")
    builder.addInitializedInputTensor(
        w, popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Orthogonal, 2)), "w"
    )
    y = builder.aiOnnx.mul(["x", "w"])
    close(run(start(builder, [y], replicas=4), {"x": x})[y], (x * w)[[0, 1, 0, 1]])


def test_a_stepio_keeps_the_callers_arrays():
    model, feed = Classifier(), data()
    session = start(model.proto, [model.loss])
    anchors = session.initAnchorArrays()
    stepio = popart.PyStepIO(feed, anchors)
    for seed in range(2):
        feed["x"][:] = floats(BATCH, FEATURES, seed=seed)
        session.run(stepio)
        close(anchors[model.loss], Reference().loss(**feed))


def test_read_only_and_int64_arrays_are_taken():
    model, feed = Classifier(), data()
    feed["x"].flags.writeable = False
    anchors = run(start(model.proto, [model.loss]), feed | {"label": feed["label"].astype(np.int64)})
    close(anchors[model.loss], Reference().loss(**data()))


def test_callbacks_come_once_for_each_micro_batch():
    model, reference, feed, events = Classifier(), Reference(), data(3), []
    rows, losses = {name: iter(array) for name, array in feed.items()}, np.zeros((3, 1), np.float32)
    slots = iter(losses)
    stepio = popart.PyStepIOCallback(
        lambda name, _: next(rows[name]), events.append, lambda _: next(slots), events.append
    )
    model.training(batches=3).run(stepio)
    close(losses[:, 0], reference.train(reference.sgd(), feed))
    assert events == ["x", "label", model.loss] * 3


def test_a_callbacks_exception_reaches_the_caller():
    def fail(*arguments):
        raise IndexError("no more data")

    with pytest.raises(IndexError, match="no more data"):
        Classifier().training().run(popart.PyStepIOCallback(fail, fail, fail, fail))


def test_weights_move_only_when_asked():
    session, first = Classifier().training(), first_weights()
    run(session, data())
    stale = {"w2": np.empty_like(first["w2"])}
    session.readWeights(popart.PyWeightsIO(stale))
    close(stale["w2"], first["w2"])
    assert not np.allclose(weights_of(session, first)["w2"], first["w2"])
    session.writeWeights(popart.PyWeightsIO({name: 2 * value for name, value in first.items()}))
    session.weightsFromHost()
    close(weights_of(session, first)["w2"], 2 * first["w2"])


def test_inference_takes_new_weights_unless_they_are_constant(backend):
    model, feed, reference = Classifier(), data(), Reference()
    new = popart.PyWeightsIO({"w2": -first_weights()["w2"]})
    session = start(model.proto, [model.logits], constantWeights=False)
    reference.loss(**feed)
    close(run(session, feed)[model.logits], reference.logits)
    session.writeWeights(new)
    session.weightsFromHost()
    close(run(session, feed)[model.logits], -reference.logits)
    with pytest.raises(popart.popart_exception, match="constantWeights"):
        start(model.proto, [model.logits]).writeWeights(new)


def test_inference_weights_are_state_that_no_run_writes():
    model = Classifier()
    engine = start(model.proto, [model.logits])._abele_engine()
    assert set(engine.read_state()) == set(first_weights()) and not engine.written


@pytest.mark.parametrize("way", ["new session", "reset", "executable"])
def test_saved_training_resumes_exactly(way, tmp_path):
    model, feed, path = Classifier(), data(3), str(tmp_path / "saved")
    with popart.DeviceManager().acquireAvailableDevice(1) as device:
        first, second = (model.training(popart.Adam({}), batches=3, device=device) for _ in range(2))
        run(first, feed)
        if way == "executable":
            first.saveExecutable(path)
            second.loadExecutable(path)
        else:
            first.modelToHost(path)
            onnx.checker.check_model(onnx.load(path))
            second.resetHostWeights(path)
        if way == "new session":
            second = start(path, [model.loss], 3, model.loss, popart.Adam({}))
        second.weightsFromHost()
        close(run(second, feed)[model.loss], run(first, feed)[model.loss], 0)


def test_running_statistics_are_saved_with_the_model(tmp_path):
    builder, x, path = popart.Builder(), floats(8, 3, 2), str(tmp_path / "model.onnx")
    builder.addInputTensor(popart.TensorInfo(x), "x")
    values = {"scale": 1, "shift": 0, "mean": 0, "variance": 1}
    weights = [builder.addInitializedInputTensor(np.full(3, v, np.float32), name) for name, v in values.items()]
    loss = builder.aiGraphcore.l1loss(builder.aiOnnx.batchnormalization(["x", *weights], 5)[:1], 1.0)
    session, norm = start(builder, [loss], 1, loss, popart.ConstSGD(0.1)), torch.nn.BatchNorm1d(3)
    run(session, {"x": x})
    session.modelToHost(path)
    norm(torch.tensor(x))
    saved = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
    close(saved["mean"], norm.running_mean)
    close(saved["variance"], norm.running_var)


def noise(**options):
    builder = popart.Builder()
    y = builder.aiOnnx.randomuniform([100])
    session = start(builder, [y], 2, **options)
    return session, lambda: run(session, {})[y]


def test_a_seed_fixes_the_numbers_and_each_batch_and_replica_has_its_own():
    session, draw = noise(replicas=2)
    session.setRandomSeed(7)
    first, middle, second = draw(), session.getRandomSeed(), draw()
    assert len({row.tobytes() for row in np.concatenate([first, second]).reshape(8, 100)}) == 8
    for seed, expected in (7, first), (middle, second):
        session.setRandomSeed(seed)
        close(draw(), expected, 0)


def test_random_state_round_trips():
    session, draw = noise(enableLoadAndOffloadRNGState=True)
    state, expected = session.getRNGState(), draw()
    session.setRNGState(state)
    close(draw(), expected, 0)


def test_synthetic_data_needs_no_arrays():
    reference, zeros = Reference(), {name: np.zeros_like(array) for name, array in data(2).items()}
    session = Classifier().training(batches=2, syntheticDataMode=popart.SyntheticDataMode.Zeros)
    session.run(popart.PyStepIO({}, {}))
    reference.train(reference.sgd(), zeros)
    reference.check(session)


def test_symbolic_sizes_are_bound_by_input_shape_info():
    model, shapes, feed = Classifier(), popart.InputShapeInfo(), data()
    proto = onnx.load_from_string(model.proto)
    for value in proto.graph.input[:2]:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    with pytest.raises(popart.popart_exception, match="InputShapeInfo"):
        start(proto.SerializeToString(), [model.loss])
    shapes.add("x", popart.TensorInfo("FLOAT", [2, FEATURES]))
    half = {name: array[:2] for name, array in feed.items()}
    close(
        run(start(proto.SerializeToString(), [model.loss], shapes=shapes), half)[model.loss], Reference().loss(**half)
    )


def test_devices_are_held_until_they_are_detached():
    manager = popart.DeviceManager()
    with manager.acquireAvailableDevice(2) as device:
        assert device.isAttached and manager.tryAcquireDeviceById(device.id) is None
    with manager.acquireDeviceById(device.id) as again:
        assert again.driverIds == device.driverIds


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_confidently_wrong_classifier_still_learns(dtype):
    logits, labels = np.array([[0, 200, 1], [14, 0, 0], [1, 2, 3]], dtype), np.int32([0, 1, 2])
    builder = popart.Builder()
    builder.addInitializedInputTensor(logits, "logits")
    builder.addInputTensor("INT32", [3], "label")
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax(["logits"]), "label"], ignoreIndex=2)
    gradient = run(start(builder, ["Gradient___logits"], 1, loss, popart.ConstSGD(1)), {"label": labels})
    x = torch.tensor(logits, dtype=torch.float32, requires_grad=True)
    torch.nn.functional.cross_entropy(x, torch.tensor(labels).long(), ignore_index=2).backward()
    close(gradient["Gradient___logits"], x.grad, 1e-3)


def test_an_input_that_nothing_needs_may_be_absent_or_of_any_size():
    model, reference, feed = Classifier(), Reference(), data()
    session = start(model.proto, [model.logits])
    reference.loss(**feed)
    for unused in {}, {"label": np.zeros(7, np.int32)}:
        close(run(session, {"x": feed["x"]} | unused)[model.logits], reference.logits)


def test_gradients_have_names_and_shapes_without_being_anchored():
    session = Classifier().training()
    assert session.getInfo("Gradient___w1").shape() == session.getInfo("w1").shape() == [5, 6]
    assert "Gradient___Tanh:0" in session.getTensorIds()
    assert "Gradient___label" not in session.getTensorIds()


@pytest.mark.parametrize("label_type", [np.int32, np.int64])
def test_a_stepio_sees_its_arrays_refilled_and_is_checked_for_each_session(label_type):
    model, feed = Classifier(), data(3)
    session, arrays = start(model.proto, [model.loss]), data() | {"label": np.zeros(4, label_type)}
    stepio = popart.PyStepIO(arrays, anchors := session.initAnchorArrays())
    for x, label in zip(feed["x"], feed["label"], strict=True):
        arrays["x"][...], arrays["label"][...] = x, label
        session.run(stepio)
        close(anchors[model.loss], Reference().loss(x, label))
    with pytest.raises(popart.popart_exception, match="Expected 40"):
        start(model.proto, [model.loss], 2).run(stepio)


def test_an_integer_loss_warns_that_it_has_no_gradients():
    builder = popart.Builder()
    builder.addInputTensor("INT32", [2], "x")
    loss = builder.aiGraphcore.identityloss(["x"], popart.ReductionType.Sum)
    with pytest.warns(UserWarning, match="zeros: Gradient___x"):
        start(builder, ["Gradient___x"], 1, loss, popart.ConstSGD(1))
