"""Whole training runs against eager PyTorch: the loop, replicas, losses and what a forward pass may do."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from poptorch_models import Apply, assert_same_state, batch, options, sgd, train_eagerly, twins
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import abele
import poptorch
from poptorch import CommGroupType, OutputMode, VariableRetrievalMode


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_hundred_steps_match_eager(backend, accumulation):
    model, twin = twins()
    trainer = poptorch.trainingModel(model, options(10, accumulation), poptorch.optim.AdamW(model.parameters()))
    optimizer = torch.optim.AdamW(twin.parameters())
    for _ in range(10):
        data = batch(10 * accumulation * 4)
        assert_close(trainer(*data), train_eagerly(twin, optimizer, data, 10, accumulation)[-1])
    assert_same_state(model, twin)
    assert abele.report(trainer).backend == backend


@settings(max_examples=12)
@given(*[st.integers(1, 3)] * 4, st.booleans(), st.sampled_from([OutputMode.All, OutputMode.Final, OutputMode.Sum]))
def test_any_loop_and_output_mode(iterations, accumulation, replicas, rows, mean, mode):
    model, twin = twins()
    opts = options(iterations, accumulation, replicas).outputMode(mode)
    if not mean:
        opts.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    data = batch(iterations * accumulation * replicas * rows)
    out, _ = poptorch.trainingModel(model, opts)(*data)
    results = train_eagerly(twin, sgd(twin), data, iterations, accumulation * replicas, mean)
    steps = torch.cat([result[0] for result in results]).view(-1, replicas * rows, 2)
    assert_close(out, {OutputMode.All: steps.flatten(0, 1), OutputMode.Final: steps[-1]}.get(mode, steps.sum(0)))
    assert_same_state(model, twin)


def test_inference_returns_every_iteration_or_every_nth():
    x = torch.arange(6.0)
    assert_close(poptorch.inferenceModel(torch.neg, options(6))(x), -x)
    assert poptorch.inferenceModel(torch.neg, options(6).outputMode(OutputMode.EveryN, 3))(x).tolist() == [-2, -5]


def tied():
    model = Apply(lambda m, x: F.cross_entropy(m.out(m.table(x)), x), table=nn.Embedding(5, 3), out=nn.Linear(3, 5))
    model.out.weight = model.table.weight
    return model, (torch.randint(5, (8,)),)


def recurrent():
    lstm = nn.LSTM(3, 1, 2, bidirectional=True)
    return Apply(lambda m, x, y: F.l1_loss(m.lstm(x)[0], y), lstm=lstm), batch(8)


def normalised():
    return twins(nn.BatchNorm1d(5), nn.ReLU(inplace=True))[0], batch(8)


def partly_frozen():
    model = twins()[0]
    model.layers[0].requires_grad_(False)
    return model, batch(8)


def with_module_hooks():
    model = twins()[0]
    model.layers[0].register_forward_hook(lambda module, inputs, output: output * 2)
    model.layers[2].register_full_backward_hook(lambda module, given, _: (given[0] * -3,))
    return model, batch(8)


def weight_normalised():
    model = twins()[0]
    nn.utils.parametrizations.weight_norm(model.layers[0])
    return model, batch(8)


def weights_in_a_list():
    model = Apply(lambda m, x, y: F.mse_loss(x @ m.listed[0].T + m.fc.bias, y), fc=nn.Linear(3, 2))
    model.listed = [model.fc.weight]
    return model, batch(8)


@pytest.mark.parametrize(
    "make", [tied, recurrent, normalised, partly_frozen, with_module_hooks, weight_normalised, weights_in_a_list]
)
def test_models_train_as_in_eager(make):
    model, data = make()
    twin = copy.deepcopy(model)
    poptorch.trainingModel(model, options(2), sgd(model, 0.3))(*data)
    train_eagerly(twin, sgd(twin, 0.3), data, 2)
    assert_same_state(model, twin)


def test_a_hook_on_a_parameter_changes_its_gradient():
    model, twin = twins()
    for each in (model, twin):
        each.layers[0].weight.register_hook(lambda gradient: gradient.clamp(min=0))
    data = batch()
    poptorch.trainingModel(model)(*data)
    train_eagerly(twin, sgd(twin), data)
    assert_same_state(model, twin)


def test_a_forward_pass_may_read_values():
    def forward(self, x, y):
        out = self.fc(x)
        return F.mse_loss(out * x[0, 0].item() if x.sum() > 0 else -out, y)

    model, data = Apply(forward, fc=nn.Linear(3, 2)), batch(16)
    twin = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="test_poptorch_training.py"):
        poptorch.trainingModel(model, options(8))(*data)
    train_eagerly(twin, sgd(twin), data, 8)
    assert_same_state(model, twin)


@pytest.mark.parametrize(
    ("returned", "trained"),
    [
        (lambda out, y: (F.mse_loss(out, y), out)[1], F.mse_loss),
        (lambda out, y: F.mse_loss(out, y) * 5, F.mse_loss),
        (lambda out, y: (F.l1_loss(out.detach(), y), F.mse_loss(out, y)), F.mse_loss),
        (lambda out, y: F.mse_loss(out, y, reduction="none"), lambda out, y: (out - y).square().sum()),
        (
            lambda out, y: poptorch.identity_loss(F.mse_loss(out, y) + 2 * F.l1_loss(out, y), "none"),
            lambda out, y: F.mse_loss(out, y) + 2 * F.l1_loss(out, y),
        ),
    ],
    ids=["not returned", "scaled afterwards", "beside a metric", "unreduced", "joined"],
)
def test_the_loss_is_found_in_the_graph(returned, trained):
    layer, (x, y) = nn.Linear(3, 2), batch()
    expected = layer.weight - 0.01 * torch.autograd.grad(trained(layer(x), y), layer.weight)[0]
    poptorch.trainingModel(Apply(lambda m, x, y: returned(m.fc(x), y), fc=layer))(x, y)
    assert_close(layer.weight, expected)


@pytest.mark.parametrize(("broadcast", "expected"), [(True, [1, 2, 4, 5]), (False, [1, 2, 4, 6])])
def test_replicas_buffers(broadcast, expected):
    model = Apply(lambda m, x: m.total.add_(x).clone(), total=nn.Buffer(torch.zeros(1)))
    run = poptorch.inferenceModel(model, options(2, replicas=2).broadcastBuffers(broadcast))
    assert run(torch.tensor([1.0, 2, 3, 4])).tolist() == expected


def test_inputs_and_weights_grouped_by_replica():
    weights, x = torch.tensor([[1.0], [10.0]]), torch.tensor([2.0, 3.0])
    model = Apply(lambda m, x: poptorch.identity_loss(m.w * x, "sum"), w=nn.Parameter(weights.clone()))
    opts = options(replicas=4).inputReplicaGrouping(2, CommGroupType.Consecutive)
    trainer = poptorch.trainingModel(model, opts, sgd(model, 1.0))
    trainer.w.replicaGrouping(CommGroupType.Orthogonal, 2, VariableRetrievalMode.OnePerGroup)
    assert trainer(x).tolist() == [2, 20, 3, 30]
    assert_close(model.w, weights - x.sum() / 4)  # Each shard sums its two replicas, and the mean is over all four.


def test_random_numbers_follow_the_seed_and_can_be_replayed():
    def noise(seed):
        return poptorch.inferenceModel(lambda x: F.dropout(x) + torch.rand(32), options(2).randomSeed(seed))

    x, run = torch.ones(64), noise(1)
    first = run(x)
    assert not torch.equal(first[:32], first[32:])
    assert torch.equal(first, noise(1)(x)) and not torch.equal(first, noise(2)(x))
    state, second = run.rng_state, run(x)
    run.rng_state = state
    assert torch.equal(run(x), second) and not torch.equal(first, second)
