"""The update rules, against torch.optim where it has the same formula and against the formula where it does not."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from engine_models import batches, first_weights, gradients, mlp, optimizer, train_eagerly
from hypothesis import given
from hypothesis import strategies as st
from torch import optim
from torch.testing import assert_close

from abele.errors import AbeleError
from abele.ir import Model, Result, StepConfig, TensorSpec, Watch
from abele.optim import AutoScale, Clip, Group, OptimizerSpec
from abele.optim.inplace import InPlaceUpdate
from abele.optim.scaling import round_stochastically
from abele.runtime import Engine, saved

SGD = {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.05}
ADAM = {"lr": 0.02, "eps": 1e-6, "weight_decay": 0.05}
RMS = {"lr": 0.01, "alpha": 0.9, "eps": 1e-4, "weight_decay": 0.05, "momentum": 0.5}
PAIRS = {
    "sgd": (optimizer("sgd", {"lr": 0.1, "weight_decay": 0.1}), lambda p: optim.SGD(p, 0.1, weight_decay=0.1)),
    "momentum": (optimizer("sgd", SGD | {"velocity_scaling": 4}, loss_scaling=8), lambda p: optim.SGD(p, **SGD)),
    "combined": (optimizer("sgd", SGD | {"velocity_scaling": 4}, combined=True), lambda p: optim.SGD(p, **SGD)),
    "nesterov": (optimizer("sgd", SGD | {"velocity_scaling": 2}, True), lambda p: optim.SGD(p, nesterov=True, **SGD)),
    "combined nesterov": (optimizer("sgd", SGD, True, combined=True), lambda p: optim.SGD(p, nesterov=True, **SGD)),
    "adam": (optimizer("adam", ADAM, loss_scaling=16), lambda p: optim.Adam(p, **ADAM)),
    "scaled adam": (optimizer("adam", ADAM, loss_scaling=16, scaled_state=True), lambda p: optim.Adam(p, **ADAM)),
    "adamw": (optimizer("adam", ADAM, decay="decoupled"), lambda p: optim.AdamW(p, **ADAM)),
    "adamax": (optimizer("adamax", ADAM | {"eps": 0}), lambda p: optim.Adamax(p, **ADAM | {"eps": 0})),
    "rmsprop": (optimizer("rmsprop", RMS), lambda p: optim.RMSprop(p, **RMS)),
    "centered": (optimizer("rmsprop", RMS, centered=True), lambda p: optim.RMSprop(p, centered=True, **RMS)),
    "adagrad": (optimizer("adagrad", ADAM), lambda p: optim.Adagrad(p, **ADAM)),
    "adadelta": (optimizer("adadelta", ADAM | {"alpha": 0.8}), lambda p: optim.Adadelta(p, rho=0.8, **ADAM)),
}


@pytest.fixture(params=["kernels", "formulas"])
def either_update(request, monkeypatch):
    """Replay has fused kernels for some rules. Native code always has the formulas."""
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    if request.param == "formulas":
        monkeypatch.setattr(InPlaceUpdate, "fused", property(lambda _: False, lambda *_: None), raising=False)


def trained(spec, data, **config):
    engine = Engine(mlp(), StepConfig(*data["x"].shape[:2], **config), spec)
    engine.run(data)
    return engine


@pytest.mark.parametrize("name", PAIRS)
def test_rule_matches_torch(name, either_update):
    spec, reference = PAIRS[name]
    data = batches(6, 2)
    assert_close(trained(spec, data).read_state(), train_eagerly(reference, data)[0], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_hundred_steps_match_torch(backend, accumulation):
    spec, reference = PAIRS["adamw"]
    data = batches(100, accumulation)
    assert_close(trained(spec, data).read_state(), train_eagerly(reference, data)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_clipping_matches_torch(name, either_update):
    spec, reference = PAIRS[name]
    data = batches(5, 2)
    found = trained(dataclasses.replace(spec, clips=(Clip(0.05),)), data).read_state()
    assert_close(found, train_eagerly(reference, data, max_norm=0.05)[0], atol=2e-5, rtol=1e-4)


def test_each_clip_limits_its_own_weights(either_update):
    spec = optimizer("sgd", {"lr": 1}, clips=(Clip(0.001, ("w1", "b1")), Clip(0.002, ("w2",))))
    data, before = batches(1, 1), first_weights()
    moved = {name: before[name] - weight for name, weight in trained(spec, data).read_state().items()}
    assert torch.cat([moved["w1"].flatten(), moved["b1"]]).norm().item() == pytest.approx(0.001, rel=1e-3)
    assert moved["w2"].norm().item() == pytest.approx(0.002, rel=1e-3)
    assert_close(moved["gain"], gradients(before, data["x"][0, 0], data["y"][0, 0])["gain"])


def by_formula(data, step):
    """Train with `step(t, w, g, state) -> w` in NumPy."""
    weights, states = first_weights(), {name: {} for name in first_weights()}
    for t, (x, y) in enumerate(zip(data["x"][:, 0], data["y"][:, 0], strict=True), start=1):
        for name, g in gradients(weights, x, y).items():
            new = step(t, weights[name].double().numpy(), g.double().numpy(), states[name])
            weights[name] = torch.tensor(new).float()
    return weights


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("limit", [0.0, 1.0, 100.0])
def test_lamb(corrected, limit):
    def step(t, w, g, s):
        m = s["m"] = 0.9 * s.get("m", 0) + 0.1 * g
        v = s["v"] = 0.999 * s.get("v", 0) + 0.001 * g * g
        if corrected:
            m, v = m / (1 - 0.9**t), v / (1 - 0.999**t)
        u = m / (np.sqrt(v) + 1e-6) + 0.05 * w
        return w - 0.02 * u * (min(np.linalg.norm(w), limit) / np.linalg.norm(u) if limit else 1)

    spec = optimizer("lamb", ADAM | {"max_weight_norm": limit}, decay="decoupled", bias_correction=corrected)
    data = batches(5, 1)
    assert_close(trained(spec, data).read_state(), by_formula(data, step))


def test_tensorflow_rmsprop():
    def step(t, w, g, s):
        g = g + 0.05 * w
        s["square"] = 0.9 * s.get("square", 1) + 0.1 * g * g
        s["velocity"] = 0.5 * s.get("velocity", 0) + 0.01 * g / np.sqrt(s["square"] + 1e-4)
        return w - s["velocity"]

    data = batches(5, 1)
    assert_close(trained(optimizer("rmsprop", RMS, tf_variant=True), data).read_state(), by_formula(data, step))


@pytest.mark.parametrize("combined", [False, True])
def test_a_combined_velocity_takes_a_new_momentum_one_step_late(combined, either_update):
    def step(t, w, g, s):
        s["v"] = (0.9 if t <= 2 + combined else 0.2) * s.get("v", 0) + 0.7 * g
        return w - 0.1 * s["v"]

    data = batches(4, 1)
    engine = Engine(mlp(), StepConfig(2), optimizer("sgd", {"momentum": 0.9, "dampening": 0.3}, combined=combined))
    engine.run({name: value[:2] for name, value in data.items()})
    engine.set_optimizer(optimizer("sgd", {"momentum": 0.2, "dampening": 0.3}, combined=combined))
    engine.run({name: value[2:] for name, value in data.items()})
    assert_close(engine.read_state(), by_formula(data, step))


def test_new_values_need_no_new_code(backend):
    engine, data = Engine(mlp(), StepConfig(), optimizer("sgd", {"lr": 0.5})), batches(4, 1)
    for t in range(1, 5):
        engine.set_optimizer(optimizer("sgd", {"lr": 0.5 / t}, loss_scaling=2.0**t))
        engine.run({name: value[t - 1] for name, value in data.items()})
        if t == 1:
            spent = engine.report().seconds
    assert_close(engine.read_state(), by_formula(data, lambda t, w, g, s: w - 0.5 / t * g))
    once = ("tracing", "compiling") if backend == "native" else ("tracing",)
    assert [engine.report().seconds[what] for what in once] == [spent[what] for what in once]


def test_momentum_can_be_turned_on_and_weights_added():
    only = OptimizerSpec("sgd", (Group(("w2",)),))
    engine, data = Engine(mlp(), StepConfig(), only), batches(1, 1)
    engine.run(data)
    assert_close(engine.read_state(["w1"])["w1"], first_weights()["w1"])
    before = engine.read_state()
    engine.set_optimizer(optimizer("sgd", {"momentum": 0.5}))
    engine.run(data)
    velocities = {name: kinds["accl1"] for name, kinds in engine.read_optimizer_state().items()}
    assert_close(velocities, gradients(before, data["x"][0, 0], data["y"][0, 0]))


def test_state_moves_between_engines_even_with_unequal_steps():
    spec, data = PAIRS["adamw"][0], batches(3, 1)
    first = trained(spec, data)
    second = Engine(mlp(), StepConfig(3), spec)
    second.write_state(first.read_state())
    second.write_optimizer_state(first.read_optimizer_state())
    assert_close(second.run(data), first.run(data), rtol=0, atol=0)
    second.write_optimizer_state({"b1": {"step": torch.tensor(50.0)}})
    assert_close(second.read_optimizer_state()["w1"], first.read_optimizer_state()["w1"])
    second.run(data)
    assert [kinds["step"].item() for kinds in second.read_optimizer_state().values()] == [9, 53, 9, 9]
    with pytest.raises(AbeleError, match="shape"):
        second.write_optimizer_state({"w1": {"accl1": torch.zeros(7, 5)}})
    with pytest.raises(AbeleError, match="accl3"):
        second.write_optimizer_state({"w1": {"accl3": torch.zeros(5, 7)}})


def linear(weight):
    """The gradient of the weight is the input."""

    def forward(state, inputs):
        return Result({}, (state["w"] * inputs["g"]).sum())

    return Model(forward, {"w": weight}, {"g": TensorSpec.of(weight)})


def test_idle_state_never_becomes_denormal(backend):
    engine = Engine(linear(torch.ones(4)), StepConfig(1000), OptimizerSpec("adam", (Group(("w",)),)))
    engine.run({"g": torch.cat([torch.ones(1, 4), torch.zeros(999, 4)])})
    assert not engine.read_optimizer_state()["w"]["accl1"].any()


@pytest.mark.parametrize("stochastic", [False, True])
def test_small_half_updates_survive_only_stochastic_rounding(stochastic, backend):
    spec = OptimizerSpec("sgd", (Group(("w",), {"lr": 1e-4}),), stochastic_rounding=stochastic)
    engine = Engine(linear(torch.full((512,), 1.5).half()), StepConfig(100), spec)
    engine.run({"g": torch.ones(100, 512).half()})
    assert engine.read_state()["w"].float().mean().item() == pytest.approx(1.49 if stochastic else 1.5, abs=5e-4)


@given(st.floats(-60000, 60000, width=32))
def test_stochastic_rounding_picks_neighbours_without_bias(x):
    rounded = round_stochastically(torch.full((1024,), x), torch.arange(1024) / 1024).double()
    nearest = np.float16(x)
    low, high = (float(np.nextafter(nearest, np.float16(side))) for side in (-np.inf, np.inf))
    assert set(rounded.tolist()) <= {low, float(nearest), high}
    assert abs(rounded.mean().item() - x) <= (high - low) / 1024


@pytest.mark.parametrize(
    ("period", "gradient", "scales"),
    [(1, 1.0, [1024, 2048, 4096, 8192, 4096, 8192]), (2, 0.01, [1024, 2048, 2048, 4096, 4096, 8192])],
)
def test_automatic_loss_scale(period, gradient, scales):
    spec = OptimizerSpec("sgd", (Group(("w",), {"lr": 0.125}),), 1024, auto_scale=AutoScale(period=period))
    engine = Engine(linear(torch.zeros(4).half()), StepConfig(6, 2, watch={"scale": Watch("loss_scale")}), spec)
    assert engine.run({"g": torch.full((6, 2, 4), gradient).half()})["scale"][:, 1, 0].tolist() == scales
    assert_close(engine.read_state()["w"], torch.full((4,), -0.75 * gradient).half())


def test_an_overflow_under_automatic_scaling_skips_the_update(backend):
    spec = OptimizerSpec("adam", (Group(("w",), {"lr": 0.5}),), 1024, auto_scale=AutoScale(period=100))
    engine = Engine(
        linear(torch.zeros(4).half()), StepConfig(2), dataclasses.replace(spec, dtypes={"accl2": "float32"})
    )
    engine.run({"g": torch.full((2, 4), 100.0).half()})
    state = engine.read_optimizer_state()
    assert (state["w"]["step"], state[""]["loss_scale_factor"]) == (1, 0.5)
    assert engine.read_state()["w"].tolist() == [-0.5] * 4


def test_a_spec_is_plain_data():
    spec = optimizer(
        "lamb", ADAM, clips=(Clip(1), Clip(2, ("w1",))), auto_scale=AutoScale(), dtypes={"accl1": "float16"}
    )
    assert OptimizerSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec


@pytest.mark.parametrize("name", ["momentum", "adamw", "centered"])
def test_complex_weights_are_trained_and_saved(name, tmp_path):
    def loss(w, x):
        return ((w * x - 1).abs() ** 2).sum()

    spec, reference = PAIRS[name]
    spec = dataclasses.replace(spec, groups=(Group(("w",), spec.groups[0].values),), clips=(Clip(1.0),))
    w, x = torch.randn(3, dtype=torch.complex128), torch.randn(3)
    model = Model(lambda state, inputs: Result({}, loss(state["w"], inputs["x"])), {"w": w}, {"x": TensorSpec.of(x)})
    engine, eager = Engine(model, StepConfig(), spec), reference([w.requires_grad_()])
    for _ in range(2):
        engine.run({"x": x})
        saved.save(tmp_path / "run", engine, "test")
        engine = saved.load(tmp_path / "run", "test").engine()
        eager.zero_grad()
        loss(w, x).backward()
        torch.nn.utils.clip_grad_norm_(w, 1.0)
        eager.step()
    assert_close(engine.read_state()["w"], w, atol=1e-5, rtol=0)


def test_a_gradient_that_is_itself_a_weight():
    class Dot(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(b, a)
            return a @ b

        @staticmethod
        def backward(ctx, _):
            return ctx.saved_tensors

    model = Model(lambda s, _: Result({}, Dot.apply(s["a"], s["b"])), {"a": torch.ones(1), "b": 2 * torch.ones(1)}, {})
    engine = Engine(model, StepConfig(), OptimizerSpec("sgd", (Group(("a", "b"), {"lr": 0.25}),)))
    engine.run({})
    assert [weight.item() for weight in engine.read_state().values()] == [0.5, 1.75]


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
@pytest.mark.parametrize("reads_values", [False, True])
def test_a_loss_scale_beyond_float16(reads_values):
    def forward(state, inputs):
        return Result({}, (state["w"] * (inputs["g"].item() if reads_values else inputs["g"])).sum())

    model = Model(forward, {"w": torch.zeros(1).half()}, {"g": TensorSpec((1,), torch.float16)})
    engine = Engine(model, StepConfig(), OptimizerSpec("sgd", (Group(("w",), {"lr": 1}),), loss_scaling=2.0**20))
    engine.run({"g": torch.tensor([0.25]).half()})
    assert engine.read_state()["w"].item() == -0.25
