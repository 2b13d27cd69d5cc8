"""Denormal numbers give eager PyTorch's values, and do not gather in a long run."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tracing import assert_as_eager, traced, with_gradients

import poptorch
from abele.ir import Model, Result, StepConfig, TensorSpec
from abele.optim import Group, OptimizerSpec
from abele.runtime.engine import Engine


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_denormal_constants_inputs_and_intermediates(dtype):
    tiny = torch.finfo(dtype).tiny
    small, lowest = tiny / 2, torch.tensor(tiny, dtype=torch.float64).log().item()

    def function(x, denormal):
        zero, root = x * 0, x * (tiny**0.5 / 4)
        logits = torch.stack([zero, lowest - x], -1)
        guarded = [zero.clamp(min=small).log(), zero / (zero + small), (zero + small).rsqrt()]
        given = [denormal.log(), denormal / denormal.flip(0), denormal.sign(), denormal > 0, denormal.double()]
        squares = [(root * root).sqrt(), root / (root * root).sum().sqrt(), F.normalize(root, dim=0, eps=small)]
        return [*guarded, *given, *squares, (lowest - x).exp().log(), logits.softmax(-1)[:, 1].log()]

    x = (torch.rand(21) + 1).to(dtype)
    assert_as_eager(function, x, x * (tiny / 4), rtol=2e-2 if dtype == torch.bfloat16 else 1e-5, atol=0)


def test_products_and_their_gradients_keep_denormal_numbers():
    a, b = torch.rand(9, 20) + 1, torch.rand(20, 17) + 1
    assert_as_eager(lambda a, b: [((a * 1e-20) @ (b * 1e-20)).log(), (a * 1e-39) @ (b * 1e30)], a, b, rtol=1e-4, atol=0)
    assert_as_eager(with_gradients(lambda a, b: ((a - 90).exp() @ b).log()), a, b, rtol=1e-3, atol=1e-5)


def test_a_deviation_whose_square_is_out_of_range():
    x = torch.rand(4, 19)
    assert_as_eager(lambda x: [(x * 1e-25).std(1), (x * 1e25).std(0), x.half().std()], x, rtol=1e-5, atol=0)


def test_torchs_switch_for_flushing_holds_on_every_thread(threads):
    x = torch.full((400_000,), 1e-30)
    if not torch.set_flush_denormal(True):
        pytest.skip("This processor cannot flush.")
    try:
        (flushed,) = traced(lambda x: x * 1e-10, x)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any()
    assert traced(lambda x: x * 1e-10, x)[0].all()


class Faint(torch.nn.Linear):
    def forward(self, x):
        return poptorch.identity_loss((super().forward(x) * 3e-19).sum(), "none")


@pytest.mark.parametrize("eps", [1e-38, torch.finfo().tiny])
def test_adam_with_a_tiny_epsilon(eps, backend):
    model, x = Faint(3, 2), torch.tensor([[1.0, 0.0, -2.0]])
    eager = copy.deepcopy(model)
    options = poptorch.Options().deviceIterations(300)
    poptorch.trainingModel(model, options, torch.optim.Adam(model.parameters(), eps=eps))(x.repeat(300, 1))
    optimizer = torch.optim.Adam(eager.parameters(), eps=eps)
    (F.linear(x, eager.weight, eager.bias) * 3e-19).sum().backward()
    for _ in range(300):
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("rule", "values", "accumulation"),
    [
        ("sgd", {"momentum": 0.9}, 1),
        ("adam", {"beta2": 0.95}, 1),
        ("adam", {"beta2": 0.95}, 2),
        ("rmsprop", {"alpha": 0.95, "momentum": 0.9}, 1),
    ],
)
def test_idle_state_goes_to_zero_without_becoming_denormal(rule, values, accumulation, backend):
    def forward(state, inputs):
        return Result({}, (state["w"] * inputs["g"]).sum())

    model = Model(forward, {"w": torch.ones(4)}, {"g": TensorSpec((4,), torch.float32)})
    engine = Engine(model, StepConfig(100, accumulation), OptimizerSpec(rule, (Group(("w",), values),)))
    for call in range(22):
        engine.run({"g": torch.full((100 * accumulation, 4), float(call == 0))})
        state = torch.cat([value for kind, value in engine.read_optimizer_state()["w"].items() if kind != "step"])
        assert not ((state != 0) & (state.abs() < torch.finfo().tiny)).any()
    assert not state.any()


def test_a_weight_that_decays_away_becomes_zero():
    model = Faint(2, 1)
    with torch.no_grad():
        model.weight.copy_(torch.tensor([[1e-36, torch.nan]]))
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1, weight_decay=1.0)
    poptorch.trainingModel(model, poptorch.Options().deviceIterations(256), optimizer)(torch.zeros(256, 2))
    torch.testing.assert_close(model.weight.data, torch.tensor([[0.0, torch.nan]]), rtol=0, atol=0, equal_nan=True)
