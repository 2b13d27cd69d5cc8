"""Seeded random modules with caches, shared memory, state, odd layouts, branches and transforms, against eager PyTorch.

RANDOM_MODULES sets how many are tried.
"""

import functools
import os
import random

import pytest
import torch
from capture_oracle import pair, warned
from poptorch_models import options
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import abele
import poptorch

SIZE = 4
SEEDS = range(int(os.environ.get("RANDOM_MODULES", "24")))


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


class Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.requires_grad_()).backward(grad)
        return x.grad, None


def through_data(m, x):
    full, m.a.weight.data = m.a.weight.data, m.a.weight.data * 0.5
    y = m.a(x)
    m.a.weight.data = full
    return y


def inner_backward(m, x):
    if not torch.is_grad_enabled():
        return x
    m.b(x.detach()).sin().mean().backward()
    return m.a(x)


def handled(m, x):
    try:
        if x[0, 0] > 0.5:
            raise ValueError
        return m.a(x) * float(torch.linalg.cholesky(x[1:2, 1:2].detach() + 1).sign())
    except (ValueError, torch.linalg.LinAlgError):
        return m.b(x)


def in_cond(m, x):
    return poptorch.cond(x[0, 1] > 0, lambda y: [m.a(y)], [x], lambda y: [m.b(y) if m.both else y], [x])[0]


def in_torch_cond(m, x):
    if poptorch.isRunningOnIpu():
        return torch.cond(x[1, 0] > 0, m.a, m.b, (x,))
    return (m.a if x[1, 0] > 0 else m.b)(x)


def in_a_loop(m, x):
    return poptorch.for_loop(2, lambda y, _: [in_cond(m, y).tanh(), (m.b(y) * 0).norm()], [x, x.sum().detach()])[0]


def remembering(m, x):
    if x[2, 2] > 0:
        m.level = m.level * 0.5 + x.detach()
    return x + m.level


HABITS = [
    lambda m, x: x / x.norm() if x.norm() > 3 else m.a(x),
    lambda m, x: (m.a if x.mean().item() > 0 else m.b)(x),
    lambda m, x: m.a(x).roll(x[0].argmax().item(), 1),
    lambda m, x: x + m.a(x)[x > 0].sum() / 9,
    lambda m, x: x / (1 + x.abs().max().item()),
    lambda m, x: torch.func.grad(lambda y: m.a(y).sin().sum())(x),
    lambda m, x: torch.func.vmap(torch.func.jacrev(lambda y: m.a(y).tanh()))(x).sum(1),
    lambda m, x: Again.apply(x, m.a),
    lambda m, x: m.a(x) if type(x) is torch.Tensor else m.b(x),
    *(through_data, inner_backward, handled, in_cond, in_torch_cond, in_a_loop, remembering),
]


class Habit(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.a, self.b, self.level = nn.Linear(SIZE, SIZE), nn.Linear(SIZE, SIZE), torch.zeros(SIZE, SIZE)
        self.habit, self.both = rng.choice(HABITS), rng.random() < 0.5

    def forward(self, x):
        return self.habit(self, x).tanh() + x


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.first = nn.Parameter(odd(torch.randn(SIZE, SIZE) / 2, rng))
        weights = [self.first]
        self.parts = nn.Sequential(*(Part(rng, weights) for _ in range(rng.randint(1, 4))))
        for _ in range(rng.randint(0, 2)):
            self.parts.insert(rng.randint(0, len(self.parts)), Habit(rng))
        self.reads_memory, self.penalty = rng.random() < 0.1, rng.random() < 0.3

    def forward(self, x):
        if self.reads_memory:
            x = x + 0 * x.numpy().sum()
        out = self.parts(x @ self.first)
        return out, F.mse_loss(out, x) + (0.1 * self.first.square().sum() if self.penalty else 0)


# 215: a guard in a loop fails on the second trip. 436 and 1350: one wrapper changes what the other took for a constant.
# 1045 and 1382: a pass that assigns to a buffer goes over to Python.
@pytest.mark.parametrize("seed", sorted({*SEEDS, 215, 436, 1045, 1350, 1382}))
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
    assert_close(*([part.get() for part in m.parts if isinstance(part, Part)] for m in (model, twin)), **close)
    assert_close(list(model.parameters()), list(twin.parameters()), **close)


@pytest.mark.filterwarnings("ignore:.*runs as Python")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_compiled_step_and_a_compiled_module_agree_with_eager(seed):
    def program(compile):
        torch.manual_seed(seed)
        model, rng, found = Net(seed), random.Random(seed), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5, weight_decay=0.1)

        def step(x, forward=model):
            optimizer.zero_grad()
            out, loss = forward(x)
            loss.backward()
            optimizer.step()
            return out.detach(), loss.item()

        whole, behind_autograd = compile(step), compile(model)
        for run in (whole, whole, lambda x: step(x, behind_autograd)) * 3:
            found.append(run(odd(torch.randn(SIZE, SIZE), random.Random(rng.randrange(2)))))
        parts = [part.get() for part in model.parts if isinstance(part, Part)]
        return found, parts, [(p, p.grad) for p in model.parameters()]

    compile = functools.partial(abele.compile, backend="native" if seed % 8 == 0 else "replay")
    assert_close(program(compile), program(lambda step: step), atol=2e-4, rtol=1e-3)
