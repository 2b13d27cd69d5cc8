"""A call like the last one takes a shorter way. Whatever differs must still be noticed."""

import copy

import pytest
import torch
from poptorch_models import Apply
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import abele
import poptorch


def branching(m, x, index):
    y = m.net(x if x.sum() > -50 else -x)
    return {"y": y[index], "best": y.argmax(1)}


def test_later_calls_of_other_kinds_give_eagers_results():
    module = Apply(branching, net=nn.Linear(4, 4))
    run = abele.configure(poptorch.inferenceModel(module), backend="native")
    x, index = torch.randn(4, 4), torch.tensor([1, 0])
    for given in (x, x + 1, x.t(), x, x - 20, x, x + 2, torch._neg_view(x), x.clone().requires_grad_(), x):
        expected = module(given, index)
        assert_close(run(given, index), {"y": expected["y"].detach(), "best": expected["best"].int()})
    with pytest.raises(IndexError):
        run(x, index + 9)
    with pytest.raises(poptorch.Error, match="Shape mismatch"):
        run(x[:2], index)
    first, second = run(x, index), run(x + 1, index)
    assert_close(first["y"], module(x, index)["y"].detach())
    assert_close(second["y"], module(x + 1, index)["y"].detach())
    assert run.getLatency()[0] > 0


def test_training_follows_a_new_rate_and_new_weights_and_counts_its_calls():
    module = Apply(lambda m, x: F.mse_loss(m.net(x), x), net=nn.Linear(4, 4))
    twin, first = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (module, twin))
    trainer = abele.configure(poptorch.trainingModel(module, optimizer=ours), backend="native")
    served = abele.configure(poptorch.inferenceModel(module), backend="native")
    for step in range(8):
        if step == 3:
            ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.01
            trainer.setOptimizer(ours)
        if step == 5:
            trainer.load_state_dict(first), twin.load_state_dict(first)
        theirs.zero_grad()
        (loss := twin(x := torch.randn(2, 4))).backward()
        theirs.step()
        assert_close(trainer(x), loss.detach())
        assert_close(served(x), twin(x).detach())
        assert_close(module.state_dict(), twin.state_dict())
    assert abele.report(trainer).calls == 8
