"""Calls on simulated GPUs."""

import copy
import warnings

import gpu_checks
import pytest
import torch
import torch.backends.cudnn.rnn
from gpu import simulator
from gpu.simulator import launched, log, logged
from poptorch_models import Apply, assert_same_state, batch, options, sgd, train_eagerly, twins
from torch import nn
from torch.testing import assert_close

import abele
import poptorch
from abele.backends import cuda
from abele.backends.cuda import kernels, windows
from abele.torch_compat import inductor


def infer(function, iterations=1, **members):
    return poptorch.inferenceModel(Apply(function, **members), options(iterations))


def trains_as_eager(backend):
    model, twin = twins()
    trainer, data = abele.configure(poptorch.trainingModel(model, options(3)), backend=backend), batch(6)
    trainer(*data)
    train_eagerly(twin, sgd(twin), data, 3)
    assert_same_state(model, twin)
    return trainer


@pytest.mark.parametrize("name", gpu_checks.CHECKS)
def test_the_checks_of_the_report(name, backend):
    gpu_checks.verify(name, "cuda:1", backend)


def test_the_simulator_refuses_what_a_gpu_does():
    x, graph = torch.ones(2, 2, device="cuda:1"), torch.cuda.CUDAGraph()
    for other in ("cpu", "cuda:0"):
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(2, device=other)
    with pytest.raises(NotImplementedError):
        x.long() @ x.long()
    with torch.cuda.stream(torch.cuda.Stream(1)):
        graph.capture_begin()
        x += 1
        with pytest.raises(RuntimeError, match="capturing"):
            x.sum().item()
        with pytest.raises(RuntimeError, match="previous error"):
            graph.capture_end()
    assert x.sum() == 4


@pytest.mark.parametrize("index", [0, 1])
def test_a_call_is_one_graph_on_its_own_gpu_whichever_is_current(index):
    model = abele.configure(infer(lambda m, x: x.sin() * 2, 2), device=f"cuda:{index}")
    with torch.cuda.device(1 - index):
        for x in torch.randn(3, 2, 4):
            assert_close(model(x), x.sin() * 2)
        assert torch.cuda.current_stream() is simulator.DEFAULT_STREAMS[1 - index]
    assert logged("capture") == [(index, "thread_local")] and logged("replay") == [(index,)] * 2
    kinds = [entry[0] for entry in log]
    assert kinds[kinds.index("capture") - 2 :].count("workspace freed") == 2


def test_python_copies_no_state():
    trainer = trains_as_eager("native")
    state = trainer._abele_engine().state.shared
    addresses = {slot: tensor.data_ptr() for slot, tensor in state.items()}
    launched.clear()
    log.clear()
    trainer._abele_engine().run(dict(zip(trainer._abele_engine().inputs, batch(6), strict=True)))
    assert addresses == {slot: tensor.data_ptr() for slot, tensor in state.items()}
    # The inputs go up together, and the three steps are one graph.
    assert [entry[0] for entry in log] == ["upload", "replay", "download"] and not launched["mm"]


def test_inputs_go_up_on_another_stream_between_the_steps():
    model, x = infer(lambda m, x: x.sum(1), 5), torch.randn(5, 2**18)
    model(x)
    log.clear()
    assert_close(model(-x), -x.sum(1))
    assert [entry[0] for entry in log if entry[0] != "wait"] == ["upload", "replay", "download"] * 5
    (copies,) = {stream for stream, _ in logged("upload")}
    assert [stream is copies for (stream,) in logged("wait")] == [True, False] and not logged("capture")


@pytest.mark.filterwarnings("error")
def test_inputs_and_attributes_that_are_already_on_a_gpu(backend):
    mask, x = torch.rand(3), torch.randn(2, 3)
    model = infer(lambda m, x: x.to("cuda:1") * m.mask + torch.ones(3, device="cuda"), 2, mask=mask.to("cuda:0"))
    assert_close(model(x), x * mask + 1)
    engine = model._abele_engine()
    (result,) = engine.run(dict.fromkeys(engine.inputs, x.to("cuda:0") + 1)).values()
    assert_close(result.view(2, 3), (x + 1) * mask + 1)


def test_common_random_ops_stay_in_the_graph_and_agree_with_replay():
    def draws(m, x):
        normal = torch.distributions.Normal(x, 2.0).rsample()
        return (
            normal,
            torch.randn(3),
            torch.rand_like(x.half()),
            torch.bernoulli(x),
            torch.randperm(9),
            torch.normal(x, x),
        )

    results = {}
    for backend in ("replay", "native"):
        model = abele.configure(poptorch.inferenceModel(Apply(draws), options(2).randomSeed(3)), backend=backend)
        results[backend] = model(torch.full((2, 50), 0.5))
    assert_close(results["native"], results["replay"])
    assert len(logged("capture")) == 1 and not abele.report(model).outside_native
    first, second = results["native"][4].view(2, 9).tolist()
    assert first != second and sorted(first) == list(range(9))


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (lambda x: torch.linalg.inv_ex(x)[0], "waits for the GPU"),
        (lambda x: (x.long() @ x.long()).float(), "no CUDA kernel"),
        (lambda x: torch.histogram(x, 3)[0], "no CUDA kernel"),
        (lambda x: x.index_put([x > 2], x[0, 0]), "waits for the GPU"),
        (poptorch.CPU(torch.exp, "exp"), "as Python"),
    ],
)
@pytest.mark.filterwarnings("error:Abele")
def test_what_a_graph_cannot_hold_runs_between_two(op, reason):
    model = infer(lambda m, x: op(x * 2) + 1)
    for x in torch.rand(2, 3, 3) + torch.eye(3):
        assert_close(model(x), op(x * 2) + 1)
    (departure,) = abele.report(model).outside_native
    assert reason in departure.reason and "calls.py" in departure.line
    assert len(logged("capture")) == len(logged("replay")) == 2


@pytest.mark.filterwarnings("error")
def test_a_number_that_an_op_makes_a_tensor_of_is_part_of_the_graph(backend):
    model = infer(lambda m, x: x * torch.ops.aten._to_copy(0.5, dtype=torch.float32))
    for x in torch.randn(2, 3):
        assert_close(model(x), x / 2)


def test_abele_compile_leaves_a_model_on_a_gpu_to_pytorch():
    def train(compile):
        torch.manual_seed(0)
        weight = torch.randn(3, 2).to("cuda:1").requires_grad_()
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)

        def step(x, y):
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(x.to("cuda:1") @ weight, y.to("cuda:1"))).backward()
            optimizer.step()
            return loss.detach()

        step = compile(step)
        return [tensor.cpu() for tensor in (*(step(*batch()) for _ in range(4)), weight.detach())]

    with pytest.warns(UserWarning, match="runs as Python"):
        assert_close(train(abele.compile), train(lambda step: step))


@pytest.mark.parametrize("step", [lambda x: x.to("cuda:1") * 2, lambda x: torch.ones(2, device="cuda:1")])
def test_abele_compile_leaves_a_step_that_makes_a_gpus_tensors_to_pytorch(step):
    compiled = abele.compile(step)
    with pytest.warns(UserWarning, match="on a GPU"):
        for x in torch.randn(3, 2):
            assert (result := compiled(x)).is_cuda and torch.equal(result, step(x))


def test_a_counted_loop_is_part_of_the_graph():
    model, x = infer(lambda m, x: poptorch.for_loop(5, lambda h: h.cos() + x, [x])[0]), torch.zeros(3)
    model(x + 1)
    assert_close(model(x), x.cos().cos().cos().cos().cos())
    assert len(logged("replay")) == 1


@pytest.mark.parametrize("trips", [0, 1, 13, 24])
def test_short_trips_are_compiled_several_at_once_and_have_gradients(trips):
    def step(m, x):
        return poptorch.identity_loss(poptorch.for_loop(trips, lambda h: (h * m.w).cos(), [x])[0] * m.w, "sum")

    twin, x = copy.deepcopy(model := Apply(step, w=nn.Parameter(torch.rand(3)))), torch.randn(3)
    poptorch.trainingModel(model)(x)
    train_eagerly(twin, sgd(twin), [x])
    assert_same_state(model, twin)


@pytest.mark.parametrize(("mode", "period"), [("All", 1), ("Final", 1), ("Sum", 1), ("EveryN", 4)])
@pytest.mark.parametrize("window", [1, 3, 4, 100])
def test_every_output_mode_in_windows_of_any_length(mode, period, window, monkeypatch):
    monkeypatch.setattr(windows, "CHUNK_BYTES", 512 * window)
    settings, found = options(5, 2, 2).outputMode(getattr(poptorch.OutputMode, mode), period), []
    for model, device in zip(twins(), ("cpu", "cuda:1"), strict=True):
        trainer = poptorch.trainingModel(model, settings)
        abele.configure(trainer, device=device, backend="replay" if device == "cpu" else "native")
        torch.manual_seed(1)
        found.append([trainer(*batch(20)), trainer(*batch(20)), model.state_dict()])
    assert_close(*found)
    assert 1 <= len(logged("capture")) <= 3


def test_an_error_on_the_host_changes_no_state():
    def step(m, x):
        m.total += x
        return poptorch.CPU(lambda x: x * (1 // int(x - 2)), "divide")(x)

    model = infer(step, total=nn.Buffer(torch.zeros(1)))
    model(torch.ones(1))
    with pytest.raises(ZeroDivisionError):
        model(torch.full((1,), 2.0))
    model(torch.ones(1))
    assert model._abele_engine().read_state()["total"] == 2


def refusing(graph, examples):
    raise RuntimeError("no Triton")


def failing_half_way(graph, examples):
    def run(*tensors):
        graph(*tensors)
        raise RuntimeError("no Triton")

    return run


@pytest.mark.parametrize("compiler", [refusing, failing_half_way])
def test_a_failure_of_inductor_is_a_warning_on_auto_and_an_error_on_native(compiler, monkeypatch):
    monkeypatch.setattr(inductor, "fused_kernels", compiler)
    monkeypatch.setattr(cuda, "BACKEND", cuda.BACKEND._replace(estimate=lambda _: (0, 1)))
    with pytest.warns(UserWarning, match="no Triton") as caught:
        trains_as_eager("auto")
    assert len(caught) == 1
    with pytest.raises(poptorch.Error, match="Inductor.*no Triton"):
        trains_as_eager("native")


def test_a_failed_capture_warns_and_the_run_goes_on(monkeypatch):
    monkeypatch.setattr(simulator, "WAITS", {"tanh"})
    with pytest.warns(UserWarning, match="launched one by one"):
        trainer = trains_as_eager("native")
    assert not logged("replay") and "not permitted" in abele.report(trainer).outside_native[0].reason


def test_an_op_without_a_kernel_that_no_list_names_replays_on_the_cpu(monkeypatch):
    monkeypatch.setattr(kernels, "CPU_ONLY", frozenset())
    model, x = abele.configure(infer(lambda m, x: torch.histogram(x, 3)[0] + 1), backend="replay"), torch.rand(9)
    assert_close(model(x), torch.histogram(x, 3)[0] + 1)


@pytest.mark.parametrize(("asked", "used"), [("highest", "ieee"), ("high", "tf32")])
def test_tf32_is_used_only_if_asked_for(asked, used, backend):
    torch.set_float32_matmul_precision(asked)
    try:
        infer(lambda m, x: m.conv(x), conv=nn.Conv1d(2, 2, 1))(torch.ones(1, 2, 3))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(logged("convolution")) == {(used,)}
    assert torch.backends.cudnn.allow_tf32 and torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_the_decision_to_compile_follows_the_gpus_costs():
    def steps(device):
        trainer = abele.configure(poptorch.trainingModel(twins()[0]), backend="auto", device=device)
        trainer(*batch())
        return trainer._abele_engine().variant.switch_at

    assert 3 * steps("cpu") < steps("cuda") < 100_000


def test_a_model_moves_between_devices_and_files(tmp_path):
    (model, twin), data = twins(nn.Dropout(0.2)), batch()
    trainers = [
        poptorch.trainingModel(m, options().randomSeed(1), poptorch.optim.Adam(m.parameters())) for m in (model, twin)
    ]
    moving, staying = (abele.configure(trainer, device="cpu", backend="replay") for trainer in trainers)
    for device in ("cpu", "cuda:0", "cuda:1", "cpu", "cuda:1"):
        assert_close(abele.configure(moving, device=device)(*data), staying(*data))
    moving.save(tmp_path / "model")
    assert_close(abele.configure(poptorch.load(tmp_path / "model"), device="cpu")(*data), staying(*data))


def test_a_saved_file_holds_each_weight_once(tmp_path):
    model, data = twins(nn.Linear(5, 256), nn.Linear(256, 256), nn.Linear(256, 5))[0], batch()
    trainer = poptorch.trainingModel(model)
    trainer(*data)
    trainer.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 1.4 * 256 * 256 * 4
    loaded = poptorch.load(tmp_path / "model")
    assert_close([loaded(*data), loaded.model.state_dict()], [trainer(*data), model.state_dict()])


def test_a_pass_that_runs_as_python_may_use_the_hosts_tensors_and_generator():
    def step(m, x, lengths):
        m.seen += x.sum().detach()
        x = nn.functional.batch_norm(x, m.mean, torch.ones(2), training=True)
        noise = torch.rand(x.shape, generator=m.generator, device=x.device)
        packed = nn.utils.rnn.pack_padded_sequence(x + noise, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(m.rnn(packed)[0])[0].sum().cpu() * m.rnn.bias_hh_l0.sum()

    model = Apply(step, rnn=nn.GRU(2, 3), seen=torch.zeros(1), mean=torch.zeros(2), generator=torch.Generator())
    twin, inputs = copy.deepcopy(model), (torch.randn(4, 2, 2), torch.tensor([2, 4]))
    with warnings.catch_warnings(action="ignore"):
        (run := poptorch.inferenceModel(model)).compile(*inputs)
        model.generator.set_state(twin.generator.get_state())
        assert_close(run(*inputs), twin(*inputs))
    assert_close([model.seen, model.mean], [twin.seen, twin.mean])


def test_recurrent_weights_stay_where_the_updates_reach_them(monkeypatch):
    """As on a GPU with cuDNN, the layer asks for its weights to be moved to one block whenever they are new to it."""

    def flatten(weights, *args):
        if torch.overrides.has_torch_function(weights):
            return torch.overrides.handle_torch_function(flatten, weights, weights, *args)
        for weight in weights:
            weight.set_(weight.clone())

    flatten.__name__ = torch._cudnn_rnn_flatten_weight.__name__
    monkeypatch.setattr(torch, flatten.__name__, flatten)
    monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda x: x.is_cuda)
    monkeypatch.setattr(torch.backends.cudnn.rnn, "get_cudnn_mode", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "device_of", lambda x: torch.cuda.device(x.device))
    gpu_checks.verify("forward_pass_as_python", "cuda:1", "replay")


def test_no_time_is_reported_for_what_was_only_launched():
    trainer = abele.configure(poptorch.trainingModel(twins()[0], options(1, 2)))
    assert abele.profile(trainer, *batch()).kernels and "of which updates" not in abele.report(trainer).seconds
    assert len(logged("wait")) > 6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_either_kind_of_autocast_applies(kind, monkeypatch):
    def step(m, x):
        with torch.autocast(kind, torch.float16):
            return x @ x

    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    assert_close(infer(step)(x := torch.randn(3, 3)), x.half() @ x.half())


def test_what_a_pass_that_runs_as_python_leaves_is_on_the_host():
    def step(m, x):
        m.seen = torch.cat([m.seen, x * m.own])
        m.parts.append(m.seen[-1:])
        return m.seen.sum()

    model = Apply(step, seen=torch.zeros(1), parts=[], own=torch.ones(1, device="cuda:1"))
    with warnings.catch_warnings(action="ignore"):
        run = poptorch.inferenceModel(model)
        assert [run(torch.tensor([n])).item() for n in (1.0, 2.0, 3.0)] == [1, 3, 6]
    assert model.own.is_cuda and all(x.is_cpu for x in (model.seen, *model.parts))
    model.parts[-1].zero_()
    assert model.seen.tolist() == [0, 1, 2, 0]
