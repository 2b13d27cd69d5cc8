"""Recomputation saves memory and changes no result."""

import contextlib

import numpy as np
import pytest
import torch
from popart_models import floats, run, start, weights_of

import abele
import popart

LAYERS, ROWS, WIDTH = 12, 256, 8
Mode = popart.RecomputationType
X, LABELS = floats(ROWS, WIDTH), np.arange(ROWS, dtype=np.int32) % WIDTH
WEIGHTS = {f"w{layer}": floats(WIDTH, WIDTH, seed=layer) / 3 for layer in range(LAYERS)}


def train(mode=Mode.NoRecompute, manual=False, marked=False, dropout=0.0):
    """The loss and the weights after one step, and the bytes that the step holds."""
    builder = popart.Builder()
    x, op = builder.addInputTensor("FLOAT", [ROWS, WIDTH], "x"), builder.aiOnnx
    builder.addInputTensor("INT32", [ROWS], "label")
    ones, zeros = (builder.aiOnnx.constant(np.full(WIDTH, value, np.float32)) for value in (1, 0))
    for layer, (name, value) in enumerate(WEIGHTS.items()):
        builder.addInitializedInputTensor(value, name)
        again = manual and layer % 4 != 3
        with builder.recomputeOutput(popart.RecomputeType.Recompute) if again else contextlib.nullcontext():
            normal = builder.aiGraphcore.groupnormalization([x, ones, zeros], 1)[0]
            hidden = op.tanh([op.matmul([normal, name])])
            x = op.add([x, op.dropout([hidden], 1, dropout)[0] if dropout else hidden])
        if marked and layer % 4 == 3:
            (x,) = builder.checkpointOutput([x])
    loss = builder.aiGraphcore.nllloss([op.softmax([x]), "label"])
    session = start(builder, [loss], 1, loss, popart.ConstSGD(0.5), autoRecomputation=mode)
    session.setRandomSeed(1)
    results = [run(session, {"x": X, "label": LABELS})[loss], *weights_of(session, WEIGHTS).values()]
    memory = abele.report(session).memory
    return list(map(torch.tensor, results)), memory.get("native scratch") or memory["intermediates"]


def by_autograd():
    x, weights = torch.tensor(X), [torch.tensor(value, requires_grad=True) for value in WEIGHTS.values()]
    for weight in weights:
        x = x + (torch.nn.functional.group_norm(x, 1) @ weight).tanh()
    loss = torch.nn.functional.cross_entropy(x, torch.tensor(LABELS).long())
    return [loss, *(w - 0.5 * g for w, g in zip(weights, torch.autograd.grad(loss, weights), strict=True))]


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        ("replay", {"mode": Mode.Standard}),
        ("native", {"mode": Mode.NormOnly}),
        ("replay", {"mode": Mode.RecomputeAll, "marked": True}),
        ("replay", {"manual": True}),
        ("native", {"mode": Mode.Standard}),
    ],
    indirect=["backend"],
)
def test_it_holds_less_and_trains_as_autograd(backend, settings):
    results, size = train(**settings)
    torch.testing.assert_close(results, by_autograd(), rtol=1e-4, atol=1e-5)
    assert size < 0.85 * train()[1]


def test_dropout_draws_the_same_mask_again():
    torch.testing.assert_close(train(Mode.Standard, dropout=0.3)[0], train(dropout=0.3)[0])
