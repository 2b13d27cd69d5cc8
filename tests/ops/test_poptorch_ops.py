import pytest
import torch
from scipy.spatial.distance import cdist

import abele
import libpvti
import poptorch


class Wrapped(torch.nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *args):
        return self.function(*args)


def run(function, *args, options=None, **layers):
    return poptorch.inferenceModel(Wrapped(function, **layers), options)(*args)


def test_cpu_op_runs_on_each_micro_batch_with_its_dtypes_and_keywords(backend):
    seen = []

    def host(x, *, shift, power):
        assert not poptorch.isRunningOnIpu()
        seen.append(x.tolist())
        return {"y": torch.from_numpy(x.numpy() ** power) + shift}

    op = poptorch.CPU(host, "host")
    x = torch.arange(3, dtype=torch.int32)
    result = run(lambda x: op(x + 1, shift=x, power=2)["y"] * 2, x, options=poptorch.Options().deviceIterations(3))
    torch.testing.assert_close(result, ((x + 1) ** 2 + x) * 2)
    assert seen[-3:] == [[1], [2], [3]] and len(seen) == 4


def test_cpu_op_around_a_registered_layer():
    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    op = poptorch.CPU(layer, "layer")
    torch.testing.assert_close(run(op, x, layer=layer), layer(x))
    op.registerPersistentData()
    op.inputs[0].copy_(x)
    op.execute()
    torch.testing.assert_close(op.outputs, [layer(x)])


def test_cpu_op_errors_reach_the_caller_and_the_model_goes_on(backend):
    def host(x):
        if x.sum() < 0:
            raise KeyError("negative")
        return x

    model = poptorch.inferenceModel(Wrapped(poptorch.CPU(host, "host")))
    with pytest.raises(KeyError, match="negative"):
        model(-torch.ones(1))
    assert model(torch.ones(1)) == 1
    with pytest.raises(poptorch.Error, match="must return tensors, not float"):
        run(poptorch.CPU(lambda x: x.item(), "item"), torch.ones(1))


def test_training_through_a_cpu_op_is_refused():
    layer, op = torch.nn.Linear(2, 2), poptorch.CPU(torch.sin, "sine")
    model = Wrapped(lambda x: poptorch.identity_loss(op(layer(x)), "sum"), layer=layer)
    with pytest.raises(poptorch.Error, match="'sine'.*no gradient"):
        poptorch.trainingModel(model)(torch.ones(2))


@pytest.mark.parametrize("count", [2, 50])
def test_training_through_every_op_matches_eager(count, backend):
    abele.register_op("test.training", "Scale", 1, lambda x, by: x * by, lambda grads, *_, by: grads[0] * by)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def forward(self, x, start):
            (x,) = poptorch.for_loop(count, lambda x: self.layer(x).tanh_(), [x])
            x = poptorch.recomputationCheckpoint(self.layer(x).sigmoid() * x)
            (x,) = poptorch.cond(start > 0, self.layer, [x], torch.neg, [x])
            (x,) = poptorch.custom_op([x], "Scale", "test.training", 1, [x], {"by": 3.0})
            piece = poptorch.dynamic_slice(x, 1, start, 2, 1)
            return poptorch.identity_loss(poptorch.dynamic_update(x, piece**2, 1, start, 2), "mean")

    model, eager = Model(), Model()
    eager.load_state_dict(model.state_dict())
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    optimizer = torch.optim.SGD(eager.parameters(), 0.1)
    for start in torch.tensor([[0], [2], [1]]):
        x = torch.randn(3, 4)
        optimizer.zero_grad()
        eager(x, start).backward()
        optimizer.step()
        trainer(x, start)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_custom_op_reaches_built_in_ops():
    def model(x, index):
        (leaky,) = poptorch.custom_op([x], "LeakyRelu", "ai.onnx", 6, [x], {"alpha": 0.5})
        return poptorch.custom_op([leaky, index], "FastGatherLastDim", "poptorch.custom_ops", 1, [x])[0]

    x, index = torch.randn(2, 3), torch.tensor([[2], [0]])
    torch.testing.assert_close(run(model, x, index), torch.nn.functional.leaky_relu(x, 0.5).gather(1, index))
    with pytest.raises(poptorch.Error, match=r"no custom op my::Op \(version 1\).*abele.register_op"):
        run(lambda x: poptorch.custom_op([x], "Op", "my", 1, [x]), x)


def test_print_tensor_prints_each_iteration_and_nothing_on_the_host(capsys):
    x = torch.tensor([1.5, 2.0])
    poptorch.ipu_print_tensor(x, "host")
    run(lambda x: poptorch.ipu_print_tensor(x, "x"), x, options=poptorch.Options().deviceIterations(2))
    assert capsys.readouterr().err == "x: (1.5)\nx: (2.)\n"


def test_farthest_point_sampling():
    points, expected = torch.randn(90, 3), []
    for begin, end in ((0, 5), (5, 90)):
        distances, picked = cdist(points[begin:end], points[begin:end]), [0]
        while len(picked) < (end - begin) / 2:
            picked.append(distances[picked].min(0).argmax())
        expected += [begin + index for index in picked]
    assert run(lambda x: poptorch.fps(x, [0, 5, 5, 90]), points).tolist() == expected
    starts = run(lambda x: poptorch.fps(x, [0, 5, 90], 0.01, True), points)
    assert starts[0] < 5 <= starts[1]


def test_nearest_stays_within_a_batch():
    x, y = torch.randn(6, 2), torch.randn(5, 2)
    distances = cdist(x, y)
    expected = [*distances[:4, :2].argmin(1), *(2 + distances[4:, 2:].argmin(1))]
    batch_x = torch.tensor([0, 0, 0, 0, 1, 1])
    assert run(lambda *args: poptorch.nearest(*args, [0, 0, 1, 1, 1]), x, y, batch_x).tolist() == expected
    assert run(poptorch.nearest, x, y).tolist() == distances.argmin(1).tolist()
    with pytest.raises(poptorch.Error, match="Some batch indices"):
        poptorch.nearest(x, y, batch_x.tolist())


def test_hints_change_no_result_and_are_checked():
    conv, x = torch.nn.Conv1d(2, 2, 1), torch.randn(1, 2, 3)

    def model(x, scope):
        with poptorch.NameScope("scope"), scope:
            y = poptorch.set_available_memory(conv(poptorch.nop(x)), 0.1)
        return poptorch.serializedMatMul(y, x.mT, poptorch.MatMulSerializationMode.ReducingDim, 3)

    torch.testing.assert_close(run(lambda x: model(x, poptorch.MultiConv()), x, conv=conv), conv(x) @ x.mT)
    with pytest.raises(poptorch.Error, match="2 values for 1 convolutions"):
        run(lambda x: model(x, poptorch.MultiConv().availableMemoryProportions([0.1, 0.2])), x, conv=conv)
    with pytest.raises(poptorch.Error, match="not a tensor input"):
        run(lambda x: poptorch.set_overlap_for_input(x + 1, poptorch.OverlapMode.OverlapAccumulationLoop), x)


def test_trace_points_appear_in_the_profiler():
    class Data:
        def __getitem__(self, index):
            return index

        def size(self):
            return 1

    channel, off = libpvti.createTraceChannel("app"), libpvti.createTraceChannel("off")
    libpvti.disableTraceChannel(off)
    data = poptorch.profiling.Channel("data").instrument(Data(), "__getitem__", "size")
    with torch.profiler.profile() as profile, libpvti.Tracepoint(channel, "epoch"), libpvti.Tracepoint(off, "epoch"):
        assert (data[3], Data()[4], data.size()) == (3, 4, 1)
        libpvti.Graph("loss", "").addSeries("train").add(0.5)
    names = sorted(event.name for event in profile.events() if not event.name.startswith("["))
    assert names == ["app.epoch", "data.__getitem__", "data.size", "loss.train = 0.5"]


def test_a_dynamic_slice_wraps_round_but_must_start_in_range():
    class Model(torch.nn.Module):
        def forward(self, x, start):
            return poptorch.dynamic_slice(x, 0, start, 4, 2)

    model, x = poptorch.inferenceModel(Model()), torch.arange(6.0)
    for start in range(6):
        assert model(x, torch.tensor([start])).tolist() == x.roll(-start)[:4:2].tolist()
    for start in (-1, 6):
        with pytest.raises((IndexError, poptorch.Error), match="out of"):
            model(x, torch.tensor([start]))
