"""Where PopTorch's numbers are the SDK's rather than the obvious ones, and where they stay PyTorch's."""

import copy

import pytest
import torch
from poptorch_models import Apply, assert_same_state, batch, options, twins
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch
from poptorch import CommGroupType, MeanReductionStrategy, optim

GROUPS = {CommGroupType.Consecutive: [[0, 1], [2, 3]], CommGroupType.Orthogonal: [[0, 2], [1, 3]]}


def grouped(kind, opts, **settings):
    """On each replica, the gradients of a weight with two groups and of a shared one are the input's two halves."""
    weights = {"own": nn.Parameter(torch.zeros(2, 2)), "shared": nn.Parameter(torch.zeros(2))}
    model = Apply(lambda m, x: poptorch.identity_loss(torch.cat([m.own, m.shared]) * x, "sum"), **weights)
    optimizer = optim.SGD(model.parameters(), lr=1.0, loss_scaling=8.0, **settings)
    trainer = poptorch.trainingModel(model, opts, optimizer)
    trainer.own.replicaGrouping(kind, 2, poptorch.VariableRetrievalMode.OnePerGroup)
    return trainer, optimizer


@pytest.mark.parametrize(
    ("strategy", "settings", "divisor"),
    [
        (MeanReductionStrategy.Post, {}, 12),
        (MeanReductionStrategy.Running, {}, 6),
        (MeanReductionStrategy.Post, {"accum_type": torch.half}, 6),
    ],
)
def test_a_running_mean_is_over_the_weights_own_group(backend, strategy, settings, divisor):
    opts, x = options(accumulation=3, replicas=4), torch.randn(3, 4, 4)
    opts.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    trainer, _ = grouped(CommGroupType.Orthogonal, opts, **settings)
    trainer(x.view(12, 4))
    sums = torch.stack([x[:, members, :2].sum((0, 1)) for members in GROUPS[CommGroupType.Orthogonal]])
    assert_close(trainer.state_dict(), {"own": -sums / divisor, "shared": -x[..., 2:].mean((0, 1))})


@pytest.mark.parametrize("kind", GROUPS)
def test_each_replica_clips_what_it_holds(backend, kind):
    opts, x = options(replicas=4), torch.randn(4, 4)
    opts.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    trainer, _ = grouped(kind, opts, max_grad_norm=0.5)
    trainer(x)
    held = torch.stack([torch.cat([x[members, :2].sum(0), x[:, 2:].sum(0)]) for members in GROUPS[kind]])
    clipped = held * (0.5 / held.norm(dim=1, keepdim=True)).clamp(max=1)
    assert_close(trainer.state_dict(), {"own": -clipped[:, :2], "shared": -clipped[0, 2:]})


def test_grouped_weights_resume_from_either_layout():
    x = torch.randn(4, 4)
    trainers = [grouped(CommGroupType.Consecutive, options(replicas=4))[0] for _ in range(3)]
    optimizers = [optim.Adam(trainer.model.parameters(), 0.1) for trainer in trainers]
    for trainer, optimizer in zip(trainers, optimizers, strict=True):
        trainer.setOptimizer(optimizer)
    trainers[0](x)
    saved = optimizers[0].state_dict()
    optimizers[1].load_state_dict(saved | {"state": {}})
    optimizers[2].load_state_dict({key: saved[key] for key in ("state", "param_groups")})
    for trainer in reversed(trainers):
        trainer.load_state_dict(trainers[0].state_dict())
        trainer(x.flip(0))
    assert_close([trainer.state_dict() for trainer in trainers[1:]], [trainers[0].state_dict()] * 2)


def gradient_on_each_replica(name, size, factors, attributes):
    """The gradient that reaches a collective's input, if that of its result is the replica's row of `factors`."""

    def forward(model, factor):
        (result,) = poptorch.custom_op([model.w], name, "ai.graphcore", 1, [factor[0]], attributes)
        return poptorch.identity_loss(result * factor[0], "sum")

    model, opts = Apply(forward, w=nn.Parameter(torch.zeros(4, size))), options(replicas=4)
    opts.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    trainer = poptorch.trainingModel(model, opts, optim.SGD(model.parameters(), lr=1.0))
    trainer.w.replicaGrouping(CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup)
    trainer(factors)
    return -model.w.detach()


@pytest.mark.parametrize("kind", GROUPS)
@pytest.mark.parametrize("op", ["all-gather", "local scatter", "summing scatter", "all-reduce"])
def test_the_gradients_of_collectives(backend, kind, op):
    name, operator, sizes, gradient = {
        "all-gather": ("ReplicatedAllGather", None, (3, 6), lambda rows, rank: rows[rank].view(2, 3)[rank]),
        "local scatter": ("ReplicatedReduceScatter", 8, (5, 3), lambda rows, rank: rows.flatten()[:5]),
        "summing scatter": ("ReplicatedReduceScatter", 0, (5, 3), lambda rows, rank: rows.flatten()[:5]),
        "all-reduce": ("ReplicatedAllReduce", 0, (3, 3), lambda rows, rank: rows.sum(0)),
    }[op]
    attributes = {"collectiveCommGroup": [int(kind), 2]} | (
        {} if operator is None else {"collectiveOperator": operator}
    )
    factors = torch.randn(4, sizes[1])
    found = gradient_on_each_replica(name, sizes[0], factors, attributes)
    for members in GROUPS[kind]:
        for rank, replica in enumerate(members):
            assert_close(found[replica], gradient(factors[members], rank))


@pytest.mark.parametrize(
    ("name", "shared"),
    [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adam", {"eps": 1e-3})],
    ids=["sgd", "momentum", "adam"],
)
def test_max_grad_norm_clips_the_true_gradient_before_decay_and_momentum(backend, name, shared):
    model, twin = twins()
    settings = {"lr": 0.1, "weight_decay": 0.5} | shared
    ours = getattr(optim, name)(model.parameters(), **settings, max_grad_norm=0.1, loss_scaling=16.0)
    trainer = poptorch.trainingModel(model, options(accumulation=2), ours)
    theirs = getattr(torch.optim, name)(twin.parameters(), **settings)
    for _ in range(3):
        data = batch()
        trainer(*data)
        theirs.zero_grad()
        twin(*data)[1].backward()
        assert nn.utils.clip_grad_norm_(twin.parameters(), 0.1) > 0.1
        theirs.step()
    assert_same_state(model, twin)


def test_a_batch_mean_divergence_trains_on_the_mean(backend):
    def forward(model, target):
        return F.kl_div(model.w.log_softmax(1), target, reduction="batchmean")

    model, target = Apply(forward, w=nn.Parameter(torch.randn(5, 3))), torch.randn(5, 3).softmax(1)
    twin = copy.deepcopy(model)
    loss = poptorch.trainingModel(model, optimizer=optim.SGD(model.parameters(), lr=1.0))(target)
    expected = twin(target)
    assert_close((loss, model.w), (expected, twin.w - torch.autograd.grad(expected, twin.w)[0]))


def test_gelu_is_the_form_that_is_asked_for(backend):
    def both_forms(x):
        return F.gelu(x), F.gelu(x, approximate="tanh")

    x = torch.linspace(-4, 4, 33)
    exact, approximate = both_forms(x)
    assert (exact - approximate).abs().max() > 1e-4
    assert_close(poptorch.inferenceModel(both_forms)(x), (exact, approximate))
