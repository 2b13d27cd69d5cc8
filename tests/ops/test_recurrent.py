"""torch's recurrent layers, which are traced as loops, against eager PyTorch."""

import copy
import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import abele
import poptorch

pytestmark = pytest.mark.filterwarnings("error:.*(Python|cannot be compiled)")
KINDS = [nn.LSTM, nn.GRU, nn.RNN, lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options)]


def program_of(model):
    return list(abele.stages(model).values())[0]


def assert_steps_as_eager(layer, loss_of, *args):
    """Gives the compiled step. It must leave eager's gradients, from eager's random numbers."""

    def step_of(layer):
        def step(*tensors):
            layer.zero_grad()
            tensors = [tensor.detach().requires_grad_() for tensor in tensors]
            loss = loss_of(layer, *tensors)
            loss.backward()
            return loss.detach(), [tensor.grad for tensor in tensors]

        return step

    twin = copy.deepcopy(layer)
    compiled, eager = abele.compile(step_of(layer)), step_of(twin)
    for seed in range(4):
        results = []
        for step, module in ((compiled, layer), (eager, twin)):
            torch.manual_seed(seed)
            results.append((step(*(x + seed / 8 for x in args)), [weight.grad for weight in module.parameters()]))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert abele.report(compiled).backend == os.environ["ABELE_BACKEND"]
    return compiled


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=int(os.environ.get("RANDOM_PROGRAMS", 2)), suppress_health_check=list(HealthCheck))
@given(st.integers(1, 2), st.integers(4, 9), st.integers(1, 3), st.sampled_from([1, 5, 19]), *[st.booleans()] * 5)
def test_values_and_gradients(backend, kind, layers, length, batch, width, bias, first, both_ways, drops, ends):
    options = {"bias": bias, "batch_first": first, "bidirectional": both_ways, "dropout": 0.3 * (drops and layers > 1)}
    layer = kind(3, width, layers, **options)
    states = [torch.randn(layers * (1 + both_ways), batch, width) for _ in range(1 + (kind is nn.LSTM))]

    def loss_of(layer, x, *states):
        y, last = layer(x, states if len(states) > 1 else states[0])
        return sum((each + 1).square().sum() for each in (last if ends else [y if kind is nn.LSTM else y.mul_(2)]))

    x = torch.randn(batch, length, 3) if first else torch.randn(length, batch, 3)
    assert "run_loop" in program_of(assert_steps_as_eager(layer, loss_of, x, *states))


def penalised(layer, x):
    (slope,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
    return slope.square().sum()


def checkpointed(layer, x):
    return checkpoint(lambda x: layer(x)[0], x, use_reentrant=False).square().sum()


@pytest.mark.parametrize("loss_of", [penalised, checkpointed])
def test_other_ways_to_differentiate(loss_of, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    assert_steps_as_eager(nn.GRU(3, 4), loss_of, torch.randn(6, 2, 3))


def test_the_program_does_not_grow_with_the_sequence():
    layer, sizes = nn.LSTM(3, 4, 2), set()
    for length in (10, 300):
        model, x = poptorch.inferenceModel(layer), torch.randn(length, 2, 3)
        torch.testing.assert_close(model(x), layer(x))
        sizes.add(program_of(model).count("\n"))
    assert len(sizes) == 1
