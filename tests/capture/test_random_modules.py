"""Seeded random modules with caches, shared memory, state and odd layouts, against eager PyTorch.

RANDOM_MODULES sets how many are tried.
"""

import os
import random

import pytest
import torch
from capture_oracle import pair, warned
from poptorch_models import options
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch

SIZE = 4


class Holder:
    pass


def odd(tensor, rng):
    """The same values in one of several layouts."""
    wide = torch.cat([tensor, tensor], 1)
    return rng.choice([tensor, tensor.t().contiguous().t(), wide[:, :SIZE], tensor.repeat_interleave(2, 1)[:, ::2]])


class Part(nn.Module):
    """Holds one tensor in one of the ways that programs do, and uses it in one of the ways that they do."""

    def __init__(self, rng, weights):
        super().__init__()
        self.use = rng.choice(["read", "read", "memoise", "assign", "assign lazily", "in place", "write only"])
        self.where = rng.choice(["attribute", "buffer", "dict", "object"] + ["parameter"] * 4 * (self.use == "read"))
        self.table, self.holder = {}, Holder()
        value = odd(torch.randn(SIZE, SIZE) / 2, rng)
        if self.use == "read" and weights and rng.random() < 0.6:
            value = rng.choice([torch.Tensor.t, torch.Tensor.detach])(rng.choice(weights).data)
        if self.use in ("memoise", "assign lazily"):
            value = None
        if self.where == "parameter":
            value = nn.Parameter(value)
            weights.append(value)
        if self.where == "buffer":
            self.register_buffer("held", value)
        self.put(value)
        self.then = rng.choice(["nothing", "transpose", "write through reshape", "strided"])

    def place(self):
        return {"dict": self.table, "object": vars(self.holder)}.get(self.where)

    def get(self):
        return self.held if self.place() is None else self.place()["held"]

    def put(self, value):
        setattr(self, "held", value) if self.place() is None else self.place().update(held=value)

    def forward(self, x):
        if self.get() is None:
            self.put(torch.arange(SIZE * SIZE).view(SIZE, SIZE).cos())
        if self.use.startswith("assign"):
            self.put(0.5 * self.get() + x.detach())
        elif self.use == "in place":
            self.get()[1:].mul_(0.5).add_(x.detach()[1:])
        elif self.use == "write only":
            self.put(x.detach().sin())
        x = (x @ self.get().clone()).tanh() + x
        if self.then == "write through reshape":
            x = x.t() * 1
            x.reshape(-1)[::3] *= 0.5
        elif self.then == "strided":
            x = (self.get() * 1 + x).as_strided((SIZE, SIZE), (1, SIZE))
        return x.t() if self.then == "transpose" else x


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.first = nn.Parameter(odd(torch.randn(SIZE, SIZE) / 2, rng))
        weights = [self.first]
        self.parts = nn.Sequential(*(Part(rng, weights) for _ in range(rng.randint(1, 4))))
        self.reads_a_value = rng.random() < 0.2

    def forward(self, x):
        if self.reads_a_value:
            x = x + 0 * x.sum().item()
        out = self.parts(x @ self.first)
        return out, F.mse_loss(out, x)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_MODULES", "24"))))
def test_two_wrappers_and_the_module_itself_agree_with_eager(seed, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native" if seed % 8 == 0 else "replay")
    (model, twin), rng, close = pair(lambda: Net(seed)), random.Random(seed), {"atol": 2e-4, "rtol": 1e-3}
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=0.01, momentum=0.5, weight_decay=0.1) for m in (model, twin))
    trainer, run = poptorch.trainingModel(model, options(2), ours), poptorch.inferenceModel(model)
    with warned():
        for _ in range(3):
            x = odd(torch.randn(2 * SIZE, SIZE), rng)
            for part in x.chunk(2):
                theirs.zero_grad()
                (expected := twin(part))[1].backward()
                theirs.step()
            assert_close(trainer(x), expected, **close)
            with torch.no_grad():
                assert_close(run(x[:SIZE]), twin(x[:SIZE]), **close)
            # A buffer that changes in place is each wrapper's own, until it is copied.
            run.copyWeightsToHost(), trainer.copyWeightsToDevice()
    with torch.no_grad():
        assert_close(model(x[:SIZE]), twin(x[:SIZE]), **close)
    assert_close([part.get() for part in model.parts], [part.get() for part in twin.parts], **close)
