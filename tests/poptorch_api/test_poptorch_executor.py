"""The executor's life, the movement of weights, arguments and results, anchors and saved files."""

import collections
import copy
import dataclasses
import pickle

import pytest
import torch
from poptorch_models import Apply, Regressor, assert_same_state, batch, options, sgd, train_eagerly, twins
from torch import nn
from torch.testing import assert_close

import poptorch


def test_compile_attach_detach_and_destroy():
    (model, twin), data = twins(), batch()
    trainer = poptorch.trainingModel(model)
    assert not trainer.isCompiled() and not trainer.isAttachedToDevice()
    trainer.compile(*data)
    assert trainer.isAttachedToDevice()
    assert_same_state(model, twin)
    with pytest.raises(poptorch.Error, match="already attached"):
        trainer.attachToDevice()
    for interrupt in (trainer.detachFromDevice, trainer.destroy, model.destroy):
        interrupt()
        assert not trainer.isAttachedToDevice()
        assert_close(trainer(*data), train_eagerly(twin, sgd(twin), data)[0])
    assert_same_state(model, twin)


def test_a_module_has_one_trainer_at_a_time():
    model = Regressor()
    trainer = poptorch.trainingModel(model)
    with pytest.raises(RuntimeError, match="already been wrapped"):
        poptorch.trainingModel(model)
    trainer.destroy()
    assert poptorch.trainingModel(model).model is model


def test_one_model_holds_an_ipu_at_a_time():
    first, second = (poptorch.inferenceModel(torch.neg, options().useIpuId(3)) for _ in range(2))
    first(torch.ones(1))
    with pytest.raises(poptorch.Error, match="Failed to acquire"):
        second(torch.ones(1))
    first.detachFromDevice()
    assert second(torch.ones(1)) == -1


def test_device_weights_are_a_snapshot():
    layer, x = nn.Linear(3, 2), torch.randn(1, 3)
    run = poptorch.inferenceModel(layer)
    before = run(x)
    nn.init.normal_(layer.weight)
    assert_close(run(x), before)
    run.copyWeightsToDevice()
    assert_close(run(x), layer(x))


def test_buffers_move_only_when_asked():
    buffers = {name: nn.Buffer(torch.zeros(1)) for name in ("count", "offset")}
    model = Apply(lambda m, x: m.count.add_(x) + m.offset, **buffers)
    run, one = poptorch.inferenceModel(model, options().updatableNamedBuffers(["offset"])), torch.ones(1)
    run(one)
    assert model.count == 0
    model.offset += 10
    run.copyNamedBuffersToDevice()
    assert run(one) == 12
    run.copyWeightsToHost()
    assert model.count == 2


def test_an_inference_model_keeps_up_with_training():
    model, (x, y) = Regressor(), batch()
    run, trainer = poptorch.inferenceModel(model), poptorch.trainingModel(model)
    for _ in range(2):
        before = run(x)
        trainer(x, y)
        assert_close(run(x), model(x))
        assert not torch.equal(run(x), before)


def test_the_module_stays_ordinary():
    model, data = Regressor(), batch()
    trainer = poptorch.trainingModel(model)
    trainer(*data)
    assert type(model) is Regressor and type(model.layers[0].weight) is nn.Parameter
    assert trainer.layers is model.layers and trainer.state_dict().keys() == model.state_dict().keys()
    assert b"abele" not in pickle.dumps(model) and b"poptorch." not in pickle.dumps(model)
    twin = copy.deepcopy(model)
    assert_close(poptorch.trainingModel(twin)(*data), trainer(*data))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    value: torch.Tensor
    label: str


def test_nested_arguments_and_results():
    def forward(pair, table, *rest, scale=2, **named):
        return {"sum": [pair.left + pair.right, None], "pair": Pair(table["a"] - table["b"], rest[0] * scale)}, Record(
            named["record"].value.neg(), "out"
        )

    run = poptorch.inferenceModel(forward)
    for keys in ("ab", "ba"):
        a, b, c = torch.randn(3, 2)
        arguments = (Pair(a, b), dict(zip(keys, (b, c), strict=True)), c)
        (table, record), expected = (call(*arguments, record=Record(a, "in")) for call in (run, forward))
        assert_close(table, expected[0])
        assert isinstance(table["pair"], Pair) and record.label == "out" and torch.equal(record.value, -a)


def test_a_custom_argument_parser():
    class Box:
        def __init__(self, content):
            self.content = content

    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.content

        def reconstruct(self, original_structure, tensor_iterator):
            return Box(next(tensor_iterator))

    poptorch.registerCustomArgParser(Box, Parser())
    run = poptorch.inferenceModel(lambda box: Box(box.content + 1))
    assert [run(Box(torch.tensor([value]))).content.item() for value in (1, 5)] == [2, 6]
    poptorch.registerCustomArgParser(Box, None)


def test_wide_results_are_narrowed_and_never_wrap():
    run = poptorch.inferenceModel(lambda n, x: (n * 2, x * 2))
    n, x = torch.tensor([3]), torch.ones(1).double()
    assert_close(run(n, x), (torch.tensor([6]).int(), torch.tensor([2.0])))
    with pytest.raises(poptorch.Error, match="does not fit in int32"):
        run(n + 2**30, x)
    with pytest.raises(poptorch.Error, match="does not fit in float32"):
        run(n, x * 1e300)


def test_changes_to_an_input_reach_the_caller():
    x = torch.arange(8.0).view(2, 4)
    expected = x + torch.tensor([[1.0], [0.0]])
    poptorch.inferenceModel(lambda x: x[:, 0].add_(1), options(2))(x.T)
    assert_close(x, expected)


def test_results_are_the_callers_own():
    run = poptorch.inferenceModel(Apply(lambda m, x: (x, m.w), w=nn.Parameter(torch.ones(1))))
    x = torch.zeros(1)
    for result in run(x):
        result += 5
    assert [result.item() for result in run(x)] == [0, 1]


def test_the_ipu_device_and_int32_indices():
    def forward(x, index):
        assert poptorch.isRunningOnIpu()
        return x.to("ipu").gather(0, index) + torch.ones(2, device="ipu")

    assert poptorch.inferenceModel(forward)(torch.arange(3.0), torch.tensor([2, 0]).int()).tolist() == [3, 1]
    assert not poptorch.isRunningOnIpu()


def test_compile_hooks_surround_the_trace_until_removed():
    events = []
    with (
        poptorch.registerPreCompileHook(lambda: events.append("before")),
        poptorch.registerPostCompileHook(lambda: events.append("after")),
    ):
        poptorch.inferenceModel(lambda x: events.append("trace") or x)(torch.ones(1))
    poptorch.inferenceModel(torch.neg)(torch.ones(1))
    assert events == ["before", "trace", "after"]


def test_anchors():
    (model, twin), (x, y), opts = twins(), batch(), options()
    names = ["layers/0/Linear:0", "Gradient___layers.0.weight", "UpdatedVar___layers.0.weight"]
    for name in names:
        opts.anchorTensor(name[:3], name)
    trainer = poptorch.trainingModel(model, opts)
    trainer(x, y)
    twin(x, y)[1].backward()
    expected = [twin.layers[0](x), twin.layers[0].weight.grad, model.layers[0].weight]
    assert_close([trainer.getAnchoredTensor(name[:3]) for name in names], expected)
    assert set(names) <= set(trainer.getTensorNames())


def test_an_anchored_velocity_is_scaled_like_the_loss():
    (model, twin), data = twins(), batch()
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, loss_scaling=8.0)
    trainer = poptorch.trainingModel(model, options().anchorTensor("v", "Accl1___layers.0.bias"), optimizer)
    trainer(*data)
    twin(*data)[1].backward()
    assert_close(trainer.getAnchoredTensor("v"), 8 * twin.layers[0].bias.grad)


def test_a_saved_trainer_goes_on_where_it_stood(tmp_path):
    model, data = Regressor(nn.Dropout()), batch()
    trainer = poptorch.trainingModel(model, options(2), poptorch.optim.Adam(model.parameters()))
    trainer(*data)
    trainer.save(tmp_path / "model")
    loaded = poptorch.load(tmp_path / "model")
    assert_close(loaded(*data), trainer(*data), atol=0, rtol=0)
    assert_same_state(loaded.model, model, atol=0, rtol=0)


def test_precompiling_offline_without_the_module(tmp_path):
    x, path = batch()[0], tmp_path / "model"
    offline = poptorch.inferenceModel(Regressor(), options(2).useOfflineIpuTarget())
    offline.compileAndExport(path, x, export_model=False)
    with pytest.raises(AssertionError, match="offline device"):
        offline(x)
    with pytest.raises(AssertionError, match="export_model=False"):
        poptorch.load(path)
    with pytest.raises(poptorch.Error, match=r"deviceIterations\(2\)"):
        poptorch.inferenceModel(Regressor()).loadExecutable(path)
    run = poptorch.inferenceModel(Regressor(), options(2))
    run.loadExecutable(path)
    assert run.isCompiled()
    assert_close(run(x), run.model(x))


def test_times_are_measured_and_cycles_refused():
    run = poptorch.inferenceModel(torch.neg, options(3).logCycleCount(True))
    assert run.getLatency() == (0, 0, 0)
    run(torch.ones(3))
    assert min(run.getLatency()) > 0 and len(run.getPerfCounters()["input"][0]) == 3
    with pytest.raises(poptorch.Error, match="no IPU cycles"):
        run.cycleCount()


@pytest.mark.filterwarnings("error")
def test_compiling_again_takes_the_last_change_to_either_the_module_or_its_wrapper():
    class Modal(torch.nn.Module):
        gain = 1

        def forward(self, x):
            return x * self.gain + self.training

    module, x = Modal(), torch.ones(1)
    run = poptorch.inferenceModel(module)
    run.eval()
    assert [run(x), run(x)] == [1, 1]
    module.gain = 5
    run.destroy()
    assert run(x) == 5


def test_later_native_calls_follow_keywords_and_nested_arguments(monkeypatch):
    def forward(pair, scale, *, more):
        return {"sum": pair[0] - pair[1] * scale, "rest": [more["a"] / more["b"]]}

    monkeypatch.setenv("ABELE_BACKEND", "native")
    run = poptorch.inferenceModel(forward)
    for turn in range(5):
        a, b, c, d = torch.rand(4, 3, 3) + 1
        b = b.t() if turn == 3 else b
        assert_close(run((a, b), 2, more={"a": c, "b": d}), forward((a, b), 2, more={"a": c, "b": d}))
