"""Optimizers that have no rule, and so run their own `step`, against the same ones in eager PyTorch."""

import copy
import io
import warnings
from functools import partial

import pytest
import torch
from poptorch_models import assert_same_state, batch, options, train_eagerly, twins
from torch import nn, optim
from torch.testing import assert_close

import abele
import poptorch


class Lookahead(optim.Optimizer):
    """Counts in Python, branches on that, keeps a gradient, and rebinds `data`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                p.data = p.data - group["lr"] * (p.grad + state.get("last", 0) / 2)
                state["last"] = p.grad
                if state["count"] % 3 == 0:
                    p.data = (p.data + state.get("slow", p.data)) / 2
                    state["slow"] = p.data.clone()


class Centred(optim.Adagrad):
    """Changes the gradients, and leaves the rest to its base class."""

    def step(self):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            p.grad -= p.grad.mean()
        super().step()


MAKERS = {
    **{
        name: kind
        for name, kind in vars(optim).items()
        if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
    },
    "Muon": lambda parameters: optim.Muon([p for p in parameters if p.dim() == 2]),
    "centred RMSprop": partial(optim.RMSprop, lr=1e-3, centered=True, momentum=0.5),
    "Nesterov": partial(optim.SGD, lr=0.05, momentum=0.5, nesterov=True),
    "decoupled Adam": partial(optim.Adam, weight_decay=0.1, decoupled_weight_decay=True),
    "subclass": partial(Centred, lr=0.05),
    "amsgrad": partial(optim.Adam, amsgrad=True, lr=0.01),
    "poptorch's amsgrad": partial(poptorch.optim.AdamW, amsgrad=True, lr=0.01),
    "maximize": partial(optim.SGD, maximize=True, momentum=0.5),
    "own": Lookahead,
}


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", MAKERS)
def test_twenty_steps_match_eager_and_resume_exactly(name, backend):
    (model, twin), data = twins(), [batch(8) for _ in range(10)]
    optimizer, own = MAKERS[name](model.parameters()), MAKERS[name](twin.parameters())
    trainer = poptorch.trainingModel(model, options(2), optimizer)
    for index, inputs in enumerate(data):
        if index == 5:
            checkpoint = through_a_file([model.state_dict(), optimizer.state_dict()])
        trainer(*inputs)
        train_eagerly(twin, own, inputs, updates=2)
    assert_same_state(model, twin, atol=1e-4 if name == "Muon" else 1e-5, rtol=1e-5)  # Muon works in bfloat16.
    assert all(parameter.grad is None for parameter in model.parameters())

    resumed = twins()[0]
    again = MAKERS[name](resumed.parameters())
    resumed.load_state_dict(checkpoint[0]), again.load_state_dict(checkpoint[1])
    trainer = poptorch.trainingModel(resumed, options(2), again)
    for inputs in data[5:]:
        trainer(*inputs)
    assert_same_state(resumed, model, atol=0, rtol=0)


@pytest.mark.parametrize("backend", ["replay", "native"])
def test_with_accumulation_replicas_scaling_clipping_and_a_scheduler(backend):
    model, twin = twins()
    optimizer, own = optim.Adagrad(model.parameters(), 0.1), optim.Adagrad(twin.parameters(), 0.1)
    optimizer.loss_scaling, optimizer.max_grad_norm = 64.0, 0.1
    own.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(twin.parameters(), 0.1) is None or None)
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, own)]
    trainer = abele.configure(poptorch.trainingModel(model, options(2, 2, 2), optimizer), backend=backend)
    for _ in range(3):
        trainer(*(inputs := batch(16)))
        train_eagerly(twin, own, inputs, updates=2, parts=4)
        for scheduler in schedulers:
            scheduler.step()
        trainer.setOptimizer(optimizer)
    assert_same_state(model, twin, atol=1e-5, rtol=1e-4)
    report = abele.report(trainer)
    assert report.backend == backend and (backend == "replay" or "its own step" in str(report))


def test_changing_between_a_rule_and_an_own_step():
    model, twin = twins()
    pairs = [(kind(model.parameters()), kind(twin.parameters())) for kind in (optim.Adam, optim.NAdam, optim.Rprop)]
    trainer = poptorch.trainingModel(model, optimizer=pairs[0][0])
    for index in (0, 1, 2, 0, 1):
        trainer.setOptimizer(pairs[index][0])
        trainer(*(inputs := batch()))
        train_eagerly(twin, pairs[index][1], inputs)
    assert_same_state(model, twin)


def test_an_exported_executable_and_a_copy_go_on_alike(tmp_path):
    model = twins()[0]
    trainer, inputs = poptorch.trainingModel(model, optimizer=optim.RAdam(model.parameters(), 0.1)), batch()
    trainer(*inputs)
    trainer.save(tmp_path / "saved")
    others = poptorch.load(tmp_path / "saved"), copy.deepcopy(trainer)
    for _ in range(3):
        assert_close([other(*inputs) for other in others], [trainer(*inputs)] * 2, atol=0, rtol=0)


def test_automatic_loss_scaling_is_refused():
    model, settings = twins()[0], options()
    settings.Training.setAutomaticLossScaling(True)
    with pytest.raises(poptorch.Error, match="For automatic loss scaling, the optimizer must be"):
        poptorch.trainingModel(model, settings, optim.Adagrad(model.parameters()))(*batch())


def test_a_scheduler_without_set_optimizer_warns_once():
    model = twins()[0]
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(5):
            trainer(*batch())
            assert len(caught) == (step > 2)
            scheduler.step()
            if step < 2:
                trainer.setOptimizer(optimizer)
    assert "call setOptimizer" in str(caught[0].message) and caught[0].filename == __file__


def test_the_random_state_can_be_set_before_compiling():
    model, x = nn.Sequential(nn.Linear(3, 50)), torch.ones(3)
    model.register_forward_hook(lambda module, args, out: out * torch.rand(50))
    first, second = poptorch.inferenceModel(model), poptorch.inferenceModel(model)
    first(x)
    second.rng_state = first.rng_state
    assert second.rng_state == first.rng_state
    assert_close(second(x), first(x), atol=0, rtol=0)
