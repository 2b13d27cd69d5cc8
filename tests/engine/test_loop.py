"""The loop of a call: output modes, gradients, buffers, replicas, failures and the choice of backend."""

import dataclasses
import re
import signal
import threading
import warnings

import pytest
import torch
from engine_models import INPUTS, batches, first_weights, gradients, mlp, optimizer, predict, train_eagerly
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import abele
from abele.errors import AbeleError, CompileError
from abele.ir import CHANGED, Grouping, Model, OutputMode, Result, StepConfig, TensorSpec, Watch
from abele.optim import Group, OptimizerSpec
from abele.passes import collectives
from abele.runtime import Engine, saved

only_native = pytest.mark.parametrize("backend", ["native"], indirect=True)
VECTOR = {"x": TensorSpec((2,), torch.float32)}


def sgd(*weights, **values):
    return OptimizerSpec("sgd", (Group(weights, {"lr": 1.0} | values),))


def check_against_eager(iterations, accumulation, replicas, reduction, mode):
    config = StepConfig(iterations, accumulation, replicas, reduction, mode)
    data = batches(iterations, accumulation * replicas)
    engine = Engine(mlp(), config, optimizer("sgd", {"lr": 0.05, "momentum": 0.5}))
    found = engine.run(data)["loss"]
    weights, losses = train_eagerly(lambda p: torch.optim.SGD(p, 0.05, 0.5), data, mean=reduction == "mean")
    losses = losses.view(-1, 1, replicas)
    expected = {
        "all": losses.view(iterations, accumulation, replicas),
        "final": losses[-1:],
        "sum": losses.sum(0, keepdim=True),
        "every": losses[mode.period - 1 :: mode.period],
    }
    assert_close(found, expected[mode.kind])
    assert_close(engine.read_state(), weights)


MODES = [OutputMode("all"), OutputMode("final"), OutputMode("sum"), OutputMode("every", 2)]


@given(
    st.integers(2, 4), st.integers(1, 3), st.integers(1, 3), st.sampled_from(["mean", "sum"]), st.sampled_from(MODES)
)
def test_any_loop_matches_eager(iterations, accumulation, replicas, reduction, mode):
    check_against_eager(iterations, accumulation, replicas, reduction, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("accumulation", "replicas"), [(1, 1), (3, 2)])
@only_native
def test_native_loops_match_eager(accumulation, replicas, mode, backend):
    check_against_eager(4, accumulation, replicas, "mean", mode)


def test_inference_notices_new_weights(backend):
    engine, data = Engine(mlp(), StepConfig(2, 1, 2)), batches(2, 1, 2)
    first = engine.run(data)["out"]
    weights = {name: weight * 2 for name, weight in first_weights().items()}
    engine.write_state(weights)
    assert_close(engine.run(data)["out"], predict(weights, data["x"]))
    assert_close(first, predict(first_weights(), data["x"]))
    assert engine.written == []


def test_gradients_of_inputs_weights_and_intermediates():
    def forward(state, inputs):
        hidden = inputs["x"] * state["w"]
        wanted = {"dx": inputs["x"], "dw": state["w"], "dh": hidden, "idle": state["idle"]}
        return Result({}, (hidden**2).sum(), wanted)

    x, w = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])
    model = Model(forward, {"w": w, "idle": w}, VECTOR, wants_grad=("x",))
    engine = Engine(model, StepConfig(), dataclasses.replace(sgd("w", "idle", weight_decay=0.5), loss_scaling=4))
    found = {name: value[0, 0, 0] for name, value in engine.run({"x": x}).items()}
    assert_close(found, {"dx": 8 * x * w * w, "dw": 8 * x * x * w, "dh": 8 * x * w, "idle": 0 * w})
    assert engine.trained == ["w"]
    assert_close(engine.read_state()["idle"], w)


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoints(reentrant):
    def forward(state, inputs):
        return Result(
            {}, checkpoint(lambda h: (h * state["b"]).sin(), inputs["x"] * state["a"], use_reentrant=reentrant)
        )

    a, b, x = torch.randn(3, 2)
    engine = Engine(Model(forward, {"a": a, "b": b}, VECTOR), StepConfig(), sgd("a", "b"))
    engine.run({"x": x})
    assert_close(engine.read_state(), {"a": a - (a * b * x).cos() * b * x, "b": b - (a * b * x).cos() * a * x})


def summing(reads_values=False):
    def forward(state, inputs):
        before = state["total"].clone()
        if not reads_values or inputs["x"][0] >= 0:
            state["total"].add_(inputs["x"])
            inputs["x"].neg_()
        return Result({"before": before})

    return Model(forward, {"total": torch.zeros(2)}, VECTOR)


@pytest.mark.parametrize("broadcast", [False, True])
def test_buffers_and_changed_inputs(broadcast, backend):
    engine = Engine(summing(), StepConfig(2, 1, 2, broadcast_buffers=broadcast))
    x = torch.arange(8.0).view(2, 1, 2, 2)
    found = engine.run({"x": x})
    assert_close(found[CHANGED + "x"], -torch.arange(8.0).view(2, 1, 2, 2))
    assert_close(found["before"][1, 0, 1], x[0, 0, 0 if broadcast else 1])
    assert_close(engine.read_state(replica=1)["total"], x[:, 0, 0 if broadcast else 1].sum(0))


def test_a_forward_pass_that_reads_values_runs_as_python():
    with pytest.warns(UserWarning, match=r"engine_models.py:\d+") as caught:
        engine = Engine(mlp(reads_values=True), StepConfig(4, 2), optimizer("adam"))
        data = batches(4, 2)
        engine.run(data)
    assert len(caught) == 1 and engine.report().backend == "python"
    assert_close(engine.read_state(), train_eagerly(torch.optim.Adam, data)[0])


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
def test_python_follows_each_micro_batchs_branch():
    engine = Engine(summing(reads_values=True), StepConfig(3))
    found = engine.run({"x": torch.tensor([[-1.0, 1], [2, 2], [3, 3]])})
    assert found[CHANGED + "x"].flatten().tolist() == [-1, 1, -2, -2, -3, -3]
    assert engine.read_state()["total"].tolist() == [5, 5]

    def forward(state, inputs):
        return Result({}, (state["a" if inputs["x"][0] > 0 else "b"] * inputs["x"]).sum())

    model = Model(forward, {"a": torch.ones(2), "b": torch.ones(2)}, VECTOR)
    engine = Engine(model, StepConfig(2, 2), OptimizerSpec("adam", (Group(("a", "b")),)))
    engine.run({"x": torch.tensor([1.0, 1, 1, -1]).repeat_interleave(2)})
    assert [kinds["step"] for kinds in engine.read_optimizer_state().values()] == [2, 1]


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
@pytest.mark.parametrize(
    ("outputs", "phrase"),
    [(lambda x: {"y": x[x > 0]}, "fixed shape"), (lambda x: {"y": x} if x[0] else {}, "different")],
)
def test_python_outputs_that_cannot_be_joined(outputs, phrase):
    engine = Engine(Model(lambda _, inputs: Result(outputs(inputs["x"])), {}, VECTOR), StepConfig(2))
    with pytest.raises(AbeleError, match=phrase):
        engine.run({"x": torch.tensor([1.0, 1, 0, 1])})


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
@pytest.mark.parametrize("reads_values", [False, True])
def test_each_replica_has_a_random_stream_that_can_be_replayed(reads_values):
    engine = Engine(mlp(0.5, reads_values), StepConfig(2, 1, 2, seed=3))
    data = {name: value.expand(4, -1, -1) for name, value in batches(1).items()}
    users, start = torch.get_rng_state(), engine.read_random_state()
    first = engine.run(data)["loss"]
    assert len(first.unique()) == 4 and torch.equal(users, torch.get_rng_state())
    assert not torch.equal(engine.run(data)["loss"], first)
    engine.write_random_state(start)
    assert torch.equal(engine.run(data)["loss"], first)
    engine.seed(3)
    assert torch.equal(engine.run(data)["loss"], first)


@pytest.mark.parametrize("grouping", [Grouping(2), Grouping(2, 2), Grouping(1), Grouping(4)])
def test_grouped_weights_and_inputs(grouping):
    def forward(state, inputs):
        return Result({"y": inputs["y"]}, (state["w"] * inputs["x"]).sum())

    groups = 4 // grouping.size
    model = Model(forward, {"w": torch.zeros(groups, 2)}, VECTOR | {"y": VECTOR["x"]})
    config = StepConfig(1, 1, 4, "sum", state_groups={"w": grouping}, input_groups={"y": grouping})
    engine, x, y = Engine(model, config, sgd("w", momentum=0.5)), torch.randn(4, 2), torch.randn(groups, 2)
    which = torch.tensor({2: [0, 1, 0, 1], 1: [r // grouping.size for r in range(4)]}[grouping.stride])
    assert_close(engine.run({"x": x, "y": y})["y"][0, 0], y[which])
    sums = torch.zeros(groups, 2).index_add(0, which, x)
    assert_close(engine.read_state()["w"], -sums)
    assert_close(engine.read_optimizer_state()["w"]["accl1"], sums)


def test_collectives_in_the_middle_of_forward_and_backward(backend):
    def forward(state, inputs):
        own = state["w"] * inputs["x"]
        total = collectives.all_reduce(own)
        outputs = {
            "pair": collectives.all_gather(own, Grouping(2, 2)),
            "share": collectives.reduce_scatter(total * own, "max"),
        }
        return Result(outputs, (total * inputs["x"]).sum())

    w, x = torch.tensor([1.0, 2.0]), torch.randn(4, 2)
    engine = Engine(Model(forward, {"w": w}, VECTOR), StepConfig(1, 1, 4, "sum"), sgd("w"))
    found = engine.run({"x": x})
    assert_close(found["pair"][0, 0], (w * x)[torch.tensor([[0, 2], [1, 3], [0, 2], [1, 3]])])
    assert_close(found["share"].flatten(), torch.cat([((w * x).sum(0) * w * x).amax(0), torch.zeros(2)]))
    assert_close(engine.read_state()["w"], w - x.sum(0) ** 2)


def test_watched_state():
    model = Model(lambda state, inputs: Result({}, (state["w"] * inputs["x"]).sum()), {"w": torch.zeros(2)}, VECTOR)
    watch = {"sum": Watch("accum", "w"), "w": Watch("weight", "w"), "last": Watch("weight", "w")}
    config = StepConfig(2, 3, 2, "sum", output_modes={"last": OutputMode("final")}, watch=watch)
    x = torch.randn(2, 3, 2, 2)
    found = Engine(model, config, sgd("w")).run({"x": x})
    assert_close(found["sum"], x.cumsum(1))
    assert_close(found["w"][1, 2, 1], -x[0].sum((0, 1)))
    assert_close(found["last"][0, 0, 1], -x.sum((0, 1, 2)))


def test_stepwise_calls_fetch_and_deliver_in_order():
    log = []
    engine = Engine(summing(), StepConfig(2, 1, 1, output_mode=OutputMode("final")))
    engine.run_stepwise(lambda name, replica: log.append(name) or torch.ones(2), lambda name, *_: log.append(name))
    assert [name for name in log if name != CHANGED + "x"] == ["x", "x", "before"]


def lookup():
    def forward(state, inputs):
        return Result({}, state["w"].index_select(0, inputs["i"]).sum())

    return Model(forward, {"w": torch.zeros(3)}, {"i": TensorSpec((1,), torch.int64)})


def test_a_failed_call_leaves_a_whole_update(backend):
    engine = Engine(lookup(), StepConfig(2, 2, reduction="sum"), sgd("w"))
    with pytest.raises((IndexError, RuntimeError)):
        engine.run({"i": torch.tensor([0, 0, 1, 7])})
    assert engine.read_state()["w"].tolist() == [-2, 0, 0]
    engine.run({"i": torch.tensor([2, 2, 2, 2])})
    assert engine.read_state()["w"].tolist() == [-2, 0, -4]


def test_ctrl_c_waits_for_the_end_of_an_update(monkeypatch):
    from abele.optim import inplace

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        real(*arguments)

    real, handler = inplace.sgd, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(inplace, "sgd", interrupted)
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    spec = OptimizerSpec("sgd", tuple(Group((name,)) for name in first_weights()))
    engine, data = Engine(mlp(), StepConfig(5), spec), batches(5)
    with pytest.raises(KeyboardInterrupt):
        engine.run(data)
    first = gradients(first_weights(), data["x"][0], data["y"][0])
    assert_close(engine.read_state(), {name: w - 0.1 * first[name] for name, w in first_weights().items()})
    assert signal.getsignal(signal.SIGINT) is handler


def test_two_threads_share_an_engine(backend):
    engine, wrong = Engine(mlp(), StepConfig(4)), []

    def work(seed):
        data = batches(4, 1, 1, seed=seed)
        expected = predict(first_weights(), data["x"])
        wrong.extend(not torch.allclose(engine.run(data)["out"], expected, atol=1e-5) for _ in range(50))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 100


def test_the_callers_modes_do_not_reach_the_engine():
    data = batches(1, 1, 1)
    with torch.inference_mode(), torch.autocast("cpu"):
        engine = Engine(mlp(), StepConfig(), optimizer())
        out = engine.run(data)["out"]
    assert_close(out, predict(first_weights(), data["x"]))
    engine.run(data)


@pytest.mark.parametrize(("x", "phrase"), [([1.0, 0.0], "division by zero"), ([1.0, -1.0], "invalid")])
def test_floating_point_exceptions(x, phrase):
    def forward(state, inputs):
        return Result({"y": (1 / inputs["x"]).sqrt().masked_fill(inputs["x"] > 1, -torch.inf).softmax(0)})

    engine = Engine(Model(forward, {}, VECTOR), StepConfig(float_checks=True))
    assert engine.run({"x": torch.tensor([1.0, 2.0])})["y"].flatten().tolist() == [1, 0]
    with pytest.raises(AbeleError, match=f"Floating point exception.*{phrase}"):
        engine.run({"x": torch.tensor(x)})


@pytest.mark.parametrize(
    ("change", "phrase"),
    [({"x": torch.zeros(2, 5)}, "shape"), ({"x": torch.zeros(3, 5).double()}, "float64"), ({"x": None}, "No value")],
)
def test_bad_inputs(change, phrase):
    with pytest.raises(AbeleError, match=phrase):
        Engine(mlp(), StepConfig()).run(batches() | change)


def test_bad_programs(monkeypatch):
    with pytest.raises(AbeleError, match="need a loss"):
        Engine(Model(lambda *_: Result({}), first_weights(), INPUTS), StepConfig(), optimizer())
    with pytest.raises(AbeleError, match="'nothing'"):
        Engine(mlp(), StepConfig(), sgd("nothing"))
    with pytest.raises(AbeleError, match="do not divide"):
        Engine(mlp(), StepConfig(replicas=4, input_groups={"x": Grouping(3)}))
    for variable in ("ABELE_BACKEND", "ABELE_DEVICE"):
        with monkeypatch.context() as patch, pytest.raises(AbeleError, match=variable):
            patch.setenv(variable, "fast")
            Engine(mlp(), StepConfig())


@pytest.fixture
def native_after_ten(backend, monkeypatch):
    from abele.backends import native

    monkeypatch.delenv("ABELE_BACKEND", raising=False)
    monkeypatch.setattr(native, "BACKEND", native.BACKEND._replace(estimate=lambda routine: (6.25, 1.0)))
    return native


@only_native
def test_auto_goes_native_when_the_steps_pay_for_it(native_after_ten):
    engine, data, used = Engine(mlp(), StepConfig(4), optimizer("adam")), batches(16, 1), []
    for start in range(0, 16, 4):
        engine.run({name: value[start : start + 4] for name, value in data.items()})
        used.append(engine.report().backend)
    assert used == ["replay", "replay", "native", "native"]
    assert_close(engine.read_state(), train_eagerly(torch.optim.Adam, data)[0])


@only_native
@pytest.mark.parametrize("error", [CompileError, MemoryError])
def test_auto_warns_once_and_replays_if_compiling_fails(error, native_after_ten, monkeypatch):
    def fail(*arguments, **options):
        raise error("there is no compiler")

    monkeypatch.setattr(native_after_ten, "BACKEND", native_after_ten.BACKEND._replace(compile=fail))
    engine = Engine(mlp(), StepConfig(10))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.run(batches(10))
        engine.run(batches(10))
    assert len(caught) == 1
    assert "replay" in str(engine.report()) and "there is no compiler" in str(engine.report())
    monkeypatch.setenv("ABELE_BACKEND", "native")
    with pytest.raises(error):
        Engine(mlp(), StepConfig(10)).run(batches(10))


@only_native
def test_a_resumed_run_goes_native_at_the_same_step(native_after_ten, tmp_path):
    engine = Engine(mlp(), StepConfig(4), optimizer("adam"))
    engine.run(batches(4))
    saved.save(tmp_path / "run", engine, "test")
    resumed = saved.load(tmp_path / "run", "test").engine()
    for used in ("replay", "native"):
        assert_close(resumed.run(batches(4)), engine.run(batches(4)), rtol=0, atol=0)
        assert resumed.report().backend == engine.report().backend == used


def test_auto_goes_native_sooner_if_the_update_is_slow_to_replay(monkeypatch):
    def switch(dtype, **settings):
        model = Model(lambda state, _: Result({}, state["w"].sum()), {"w": torch.zeros(100_000, dtype=dtype)}, {})
        engine = Engine(model, StepConfig(), dataclasses.replace(sgd("w"), **settings))
        engine.compile()
        return int(re.search(r"after (\d+)", engine.report().reason)[1])

    monkeypatch.setenv("ABELE_BACKEND", "auto")
    assert switch(torch.float32) > switch(torch.float16) > switch(torch.float16, stochastic_rounding=True)


def test_stages_and_report():
    engine = Engine(mlp(), StepConfig(1, 2), optimizer("adam"))
    assert {"differentiate", "recompute", "accumulate", "reduce", "update"} <= engine.stages.keys()
    assert "tanh_backward" in engine.stages["differentiate"] and "hyper/0/lr" in engine.stages["update"]
    memory, weights = engine.report().memory, sum(weight.nbytes for weight in first_weights().values())
    assert memory["weights and buffers"] == memory["accumulators"] == weights
    with pytest.raises(AbeleError, match="popart session"):
        abele.report(torch.nn.Linear(1, 1))
