"""Through poptorch, a change after the first call is not followed, as on an IPU. It warns if it matters."""

import copy
import types
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from capture_oracle import pair, warned
from poptorch_models import Apply
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch

GAIN = 1.0
X = torch.arange(12.0).view(4, 3).sin()


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


def forward(m, x):
    h = m.net(x) * m.beta * m.config.scale * m.table["rows"][0] * m.mask * GAIN
    h = h * m.slotted.scale * m.counts["a"]
    return F.mse_loss(h if m.epoch < 10 else -h, x)


def model():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 40_000), nn.Linear(40_000, 3))
    extras = {"config": types.SimpleNamespace(scale=1.0, name="a"), "table": {"rows": [1.0]}, "mask": torch.ones(3)}
    return Apply(forward, net=net, beta=1.0, epoch=0, log=[], slotted=Slotted(), counts=Counter(a=1), **extras)


CHANGES = {
    "attribute": (lambda m: setattr(m, "beta", 2.0), "self.beta has changed"),
    "object": (lambda m: setattr(m.config, "scale", 2.0), "self.config.scale"),
    "list": (lambda m: m.table["rows"].insert(0, 2.0), "self.table.rows"),
    "slot": (lambda m: setattr(m.slotted, "scale", 2.0), "self.slotted.scale"),
    "own dict": (lambda m: m.counts.update(a=1), "self.counts.a"),
    "global": (lambda m: globals().update(GAIN=2.0), "GAIN"),
    "mode": (lambda m: m.eval(), "training has changed"),
    "hook": (lambda m: m.net[0].register_forward_hook(lambda _, __, y: y.sin()), "hooks"),
    "layer": (lambda m: m.net.__setitem__(1, nn.Tanh()), "self.net.1"),
    "constant": (lambda m: m.mask.add_(1), "no parameter or buffer"),
    "other constant": (lambda m: setattr(m, "mask", torch.rand(3)), "self.mask"),
    "weights": (lambda m: m.load_state_dict(model().state_dict()), "copyWeightsToDevice"),
    "other weight": (lambda m: setattr(m.net[0], "bias", nn.Parameter(torch.ones(3))), "net.0.bias has changed"),
    "data": (lambda m: m.net[0].weight.data.clamp_(0), "net.0.weight has changed"),
    "large data": (lambda m: m.net[2].weight.data.clamp_(0), "net.2.weight has changed"),
}


@pytest.mark.parametrize("wrap", [poptorch.inferenceModel, poptorch.trainingModel])
@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_that_matters_gives_one_warning(kind, wrap, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    (change, phrase), module = CHANGES[kind], model()
    run = wrap(module)
    with warned() as messages:
        run(X), run(X)
        change(module)
        run(X), run(X)
    assert len(messages) == 1 and phrase in messages[0]


@pytest.mark.parametrize("kind", [kind for kind in CHANGES if kind != "global"])
def test_the_call_that_a_warning_names_takes_up_the_change(kind):
    run = poptorch.inferenceModel(module := model())
    with warned() as messages:
        run(X), CHANGES[kind][0](module), run(X)
    run.destroy() if "destroy()" in messages[0] else run.copyWeightsToDevice()
    with warned() as messages:
        assert_close(run(X), module(X))
    assert len(messages) == 0


@pytest.mark.parametrize("wrap", [poptorch.inferenceModel, poptorch.trainingModel])
def test_changes_that_do_not_matter_are_silent_until_one_does(wrap):
    run = wrap(module := model())
    with warned() as messages:
        for epoch in range(10):
            run(X)
            module.epoch, module.config.name = epoch, str(epoch)
            module.log.append(epoch), module.eval().train(), module.load_state_dict(copy.deepcopy(module.state_dict()))
            run.copyWeightsToDevice()
    assert not messages
    module.epoch = 10
    with pytest.warns(UserWarning, match="self.epoch"):
        for _ in range(60):
            run(X)


def test_a_trainer_and_a_reader_of_one_module_are_silent():
    module = model()
    trainer, reader = poptorch.trainingModel(module), poptorch.inferenceModel(module.eval())
    with warned() as messages:
        for _ in range(3):
            module.train(), trainer(X), module.eval()
            assert_close(reader(X), module(X))
    assert not messages


def test_a_layer_that_another_wrapper_trains():
    module = model()
    trainer, reader = poptorch.trainingModel(module), poptorch.inferenceModel(module.net[0])
    reader(X), trainer(X)
    with pytest.warns(UserWarning, match="copyWeightsToDevice"):
        reader(X)


def test_a_frozen_layer():
    module = model()
    trainer = poptorch.trainingModel(module, optimizer=(optimizer := torch.optim.SGD(module.parameters(), 1e-3)))
    trainer(X), module.net[0].requires_grad_(False)
    with pytest.warns(UserWarning, match="setOptimizer"):
        trainer(X)
    before = module.net[0].weight.clone()
    with warned() as messages:
        trainer.setOptimizer(optimizer), trainer(X)
    assert torch.equal(before, module.net[0].weight) and not messages


def test_autocast_is_that_of_the_first_call():
    run = poptorch.inferenceModel(layer := nn.Linear(3, 3))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(run(X), layer(X))
    with pytest.warns(UserWarning, match="autocast"):
        run(X)


def test_a_method_of_the_module_does_not_put_it_in_the_wrappers_place():
    run = poptorch.inferenceModel(nn.Linear(3, 3))
    assert run.eval().requires_grad_(False) is run and len(list(run.parameters())) == 2


def smoothing(m, x):
    if m.training and m.in_place:
        m.level.mul_(0.5).add_(x.mean(0))
    elif m.training:
        m.level = m.level * 0.5 + x.mean(0)
    return F.mse_loss(m.net(x - m.level), x)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_inference_model_follows_a_tensor_that_the_trainer_keeps(in_place):
    module, twin = pair(lambda: Apply(smoothing, net=nn.Linear(3, 3), level=torch.zeros(3), in_place=in_place))
    trainer = poptorch.trainingModel(module, optimizer=torch.optim.SGD(module.parameters(), lr=0))
    trainer(X), twin(X)
    run = poptorch.inferenceModel(module.eval())
    with warned() as messages:
        for step in range(4):
            assert_close(run(X), twin.eval()(X).detach())
            assert_close(trainer(X + step), twin.train()(X + step).detach())
    assert all("self.training has changed" in message for message in messages)
