"""Hundreds of tensors, long chains and high ranks."""

import copy
import math
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tracing import Compiled, assert_as_eager, record, with_gradients

import abele
import poptorch
from abele.backends import native
from abele.backends.native.lowering import shapes


class Deep(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(135))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh() / 8
        return F.mse_loss(x, torch.ones_like(x))


@pytest.mark.parametrize(
    ("backend", "team", "width", "accumulation", "most_norm"),
    [("native", 3, 48, 1, None), ("native", 1, 3, 2, 0.5), ("auto", 2, 48, 1, 0.5)],
)
def test_training_270_tensors(monkeypatch, threads, backend, team, width, accumulation, most_norm):
    monkeypatch.setenv("ABELE_BACKEND", backend)
    monkeypatch.setattr(native, "BACKEND", native.BACKEND._replace(estimate=lambda _: (2.5, 1.0)))  # From step 3.
    model = Deep(width)
    eager, options = copy.deepcopy(model), poptorch.Options()
    options.Training.gradientAccumulation(accumulation)
    values = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}
    clipping = {"max_grad_norm": most_norm} if most_norm else {}
    ours = poptorch.optim.SGD(model.parameters(), use_combined_accum=False, **values, **clipping)
    trainer, theirs = poptorch.trainingModel(model, options, ours), torch.optim.SGD(eager.parameters(), **values)
    backends = []
    for x in torch.randn(4, 32 * accumulation, width):
        threads(team)
        trainer(x)
        threads(1)
        backends.append(abele.report(trainer).backend)
        theirs.zero_grad()
        eager(x).backward()
        norm = torch.nn.utils.clip_grad_norm_(eager.parameters(), most_norm or math.inf)
        assert norm > (most_norm or 0)
        theirs.step()
    assert backends == ["replay" if backend == "auto" else "native"] * 2 + ["native"] * 2
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def shifted_windows(x):
    windows = x.roll((-1, -1), (2, 3)).view(2, 12, 2, 3, 2, 3).permute(0, 2, 4, 3, 5, 1).reshape(-1, 9, 12)
    return windows.reshape(2, 2, 2, 3, 3, 12).permute(0, 5, 3, 1, 4, 2).reshape(x.shape)


LINKS = {
    "channel shuffle": lambda x: x.view(2, 3, 4, 6, 6).transpose(1, 2).reshape(x.shape),
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2).mT.reshape(x.shape),
    "shifted windows": shifted_windows,
    "repeat": lambda x: x.repeat(1, 2, 1, 1)[:, 5:17],
    "unfold": lambda x: x.unfold(1, 5, 1).movedim(-1, 2).flatten(1, 2)[:, 7:19],
    "both of two paths": lambda x: (x + x.transpose(1, 3).reshape(x.shape)) / 2,
}


def chain(links):
    def run(x):
        for link in links:
            x = link(x)
        return x + 1

    return run


@pytest.mark.parametrize("name", LINKS)
def test_code_grows_in_step_with_a_chain_of_views(name):
    x = torch.randn(2, 12, 6, 6)
    short, long = (Compiled(record(chain([LINKS[name]] * n), x)).stages["C++"] for n in (8, 32))
    assert len(long) < 5 * len(short) < 100_000
    assert_as_eager(chain([LINKS[name]] * 32), x)


@settings(max_examples=4)
@given(st.lists(st.sampled_from(list(LINKS)), min_size=10, max_size=14))
def test_mixed_chains_of_views_and_their_gradients(names):
    function = with_gradients(chain([LINKS[name] for name in names]))
    assert_as_eager(function, torch.randn(2, 12, 6, 6), rtol=1e-4, atol=1e-4)


def test_a_deep_expression_needs_little_of_pythons_stack():
    function, x = chain([lambda x: F.gelu(x, approximate="tanh")] * 45), torch.randn(9) + 3
    routine, limit = record(function, x), sys.getrecursionlimit()
    sys.setrecursionlimit(400)
    try:
        Compiled(routine).executable()
    finally:
        sys.setrecursionlimit(limit)
    assert_as_eager(function, x)


def test_joining_hundreds_of_tensors():
    assert_as_eager(lambda *parts: torch.stack(parts, 1).sum(1), *torch.randn(300, 3))


@pytest.mark.parametrize("rows", [range(40), [5, 0, 9, 3, 7], [1, 4, 2, 4, 30]], ids=["all", "some", "one twice"])
def test_gradients_of_many_rows_are_put_together_once(rows):
    function = with_gradients(lambda x: torch.stack([x[row] * 2 for row in rows]))
    with mock.patch.object(shapes, "from_boxes", wraps=shapes.from_boxes) as assemble:
        assert_as_eager(function, torch.randn(40, 3))
    assert sum(len(call.args[2]) for call in assemble.call_args_list) <= 3 * len(rows)


def test_a_high_rank():
    x = torch.randn([2, 3, 1] * 2 + [2, 1] * 7)
    assert_as_eager(lambda x: x.permute(*reversed(range(x.ndim))).reshape(x.shape).softmax(1).sum((0, 6)), x)
