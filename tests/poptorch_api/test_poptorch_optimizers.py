"""The optimizers as a user sets, schedules, saves and restores them, and half precision."""

import copy
import io

import pytest
import torch
from poptorch_models import Apply, assert_same_state, batch, options, train_eagerly, twins
from torch import nn
from torch.testing import assert_close

import poptorch
from poptorch import optim


@pytest.mark.parametrize(
    ("name", "shared", "extra"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}, {"loss_scaling": 64.0}),
        ("SGD", {"momentum": 0.9}, {"use_combined_accum": True, "velocity_scaling": 8.0, "loss_scaling": 4.0}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9)}, {"loss_scaling": 16.0}),
        ("AdamW", {"weight_decay": 0.1, "eps": 1e-3}, {}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "eps": 1e-3}, {}),
    ],
)
@pytest.mark.parametrize("family", [optim, torch.optim])
def test_groups_and_a_scheduler_match_torch_with_one_trace(family, name, shared, extra):
    def set_up(module, family, **extra):
        groups = [{"params": module.layers[0].parameters(), "lr": 0.05}, {"params": module.layers[2].parameters()}]
        optimizer = getattr(family, name)(groups, lr=0.01, **shared, **extra)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    model, twin = twins()
    traces = []
    model.register_forward_hook(lambda *_: traces.append(1))
    (ours, our_schedule), (theirs, their_schedule) = (
        set_up(model, family, **(extra if family is optim else {})),
        set_up(twin, torch.optim),
    )
    trainer = poptorch.trainingModel(model, options(2, 2), ours)
    for _ in range(3):
        data = batch(8)
        trainer(*data)
        train_eagerly(twin, theirs, data, 2, 2)
        our_schedule.step(), their_schedule.step()
        trainer.setOptimizer(ours)
    assert_same_state(model, twin)
    assert len(traces) == 1


def sloped(start, dtype=torch.float32):
    """A model whose one weight has the input as its gradient."""
    weight = nn.Parameter(torch.as_tensor(start, dtype=dtype))
    return Apply(lambda m, x: poptorch.identity_loss(m.w * x, "sum"), w=weight)


@pytest.mark.parametrize("on_host", [False, True])
def test_lamb_follows_its_formula(on_host):
    w, g = torch.tensor([3.0, -4.0]), torch.tensor([0.5, 2.0])
    model = sloped(w.clone())
    lamb = optim.LAMB(model.parameters(), lr=0.1, weight_decay=0.5, max_weight_norm=2.0)
    train_eagerly(model, lamb, [g]) if on_host else poptorch.trainingModel(model, optimizer=lamb)(g)
    direction = g.sign() + 0.5 * w
    assert_close(model.w, w - 0.1 * 2.0 * direction / direction.norm())


def test_max_grad_norm_applies_to_the_unscaled_mean():
    model = sloped([0.0, 0.0])
    optimizer = optim.SGD(model.parameters(), lr=1.0, max_grad_norm=1.0, loss_scaling=32.0)
    poptorch.trainingModel(model, options(accumulation=2), optimizer)(torch.tensor([6.0, 0, 0, 8]))
    assert_close(model.w, torch.tensor([-0.6, -0.8]))


def test_a_change_waits_for_set_optimizer_which_takes_a_new_one_too():
    model, one = sloped([0.0]), torch.ones(1)
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(one)
    optimizer.param_groups[0]["lr"] = 100.0
    trainer(one)
    trainer.setOptimizer(optim.SGD(model.parameters(), lr=0.25))
    trainer(one)
    assert model.w.item() == -2.25


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("compiled_first", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.SGD(p, 0.1, momentum=0.9, use_combined_accum=True),
        optim.LAMB,
        lambda p: optim.RMSprop(p, momentum=0.5),
        torch.optim.AdamW,
    ],
)
def test_training_resumes_from_state_dicts(make, compiled_first):
    (model, resumed), data = twins(), batch()
    optimizer, restored = make(model.parameters()), make(resumed.parameters())
    trainer, second = (poptorch.trainingModel(m, options(2), o) for m, o in ((model, optimizer), (resumed, restored)))
    trainer(*data)
    weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
    if compiled_first:
        second(*batch())
    second.load_state_dict(weights)
    restored.load_state_dict(state)
    assert_close(second(*data), trainer(*data), atol=0, rtol=0)
    assert_same_state(resumed, model, atol=0, rtol=0)


def test_a_torch_optimizer_carries_its_state_to_the_device_and_back():
    (model, twin), data = twins(), batch()
    ours, theirs = torch.optim.Adam(model.parameters(), 0.1), torch.optim.Adam(twin.parameters(), 0.1)
    train_eagerly(model, ours, data)
    trainer = poptorch.trainingModel(model, optimizer=ours)
    trainer(*data)
    trainer.destroy()
    train_eagerly(model, ours, data)
    for _ in range(3):
        train_eagerly(twin, theirs, data)
    assert_same_state(model, twin)


def test_accumulator_types_are_those_asked_for():
    model = sloped([1.0], torch.half)
    optimizer = optim.Adam(model.parameters(), first_order_momentum_accum_type=torch.half, accum_type=torch.half)
    poptorch.trainingModel(model, optimizer=optimizer)(torch.full([1], 2.0).half())
    state = copy.deepcopy(optimizer).state_dict()["ipu_state"]
    assert_close(state["Accl1___w"], torch.tensor([0.2]).half())
    assert_close(state["Accl2___w"], torch.tensor([0.004]))


@pytest.mark.parametrize(("stochastic", "expected"), [(False, 1.0), (True, 0.99)])
def test_small_half_updates_need_stochastic_rounding(stochastic, expected):
    model, opts = sloped(torch.ones(200), torch.half), options(100)
    opts.Precision.enableStochasticRounding(stochastic)
    poptorch.trainingModel(model, opts, optim.SGD(model.parameters(), lr=1e-4))(torch.ones(100).half())
    assert model.w.float().mean().item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("scale", "expected"), [(1.0, 0.0), (1024.0, -1.0)])
def test_loss_scaling_saves_a_gradient_that_would_underflow(scale, expected):
    model = sloped([0.0], torch.half)
    model.function = lambda m, x: poptorch.identity_loss(m.w * x * x, "sum")
    optimizer = optim.SGD(model.parameters(), lr=2.0**26, loss_scaling=scale)
    poptorch.trainingModel(model, optimizer=optimizer)(torch.tensor([2.0**-13]).half())
    assert model.w.item() == expected


def test_automatic_loss_scaling_raises_a_small_scale():
    model, opts = sloped(torch.zeros(4), torch.half), options(6)
    opts.Training.setAutomaticLossScaling(True)
    opts.anchorTensor("scale", "finalLossScale", poptorch.OutputMode.All)
    trainer = poptorch.trainingModel(model, opts, optim.SGD(model.parameters(), lr=1.0))
    trainer(torch.full([6], 0.125).half())
    assert trainer.getAnchoredTensor("scale").flatten().tolist() == [1, 2, 4, 8, 16, 32]
    assert model.w.tolist() == [-0.75] * 4


def test_half_inputs_meet_float_weights_and_partials_stay_wide():
    # In float16 the partial sums overflow, or lose the ones, in whichever order they are taken.
    x = torch.tensor([2.0**15] * 64 + [1.0] * 64 + [-(2.0**15)] * 64)[None]
    layer, opts = nn.Linear(192, 1, bias=False), options()
    nn.init.ones_(layer.weight)
    opts.Precision.setPartialsType(torch.half)
    assert_close(poptorch.inferenceModel(layer, opts)(x.half()), torch.tensor([[64.0]]).half())
    assert_close(poptorch.inferenceModel(lambda a, b: a @ b.T)(x.half(), layer.weight.detach()), torch.tensor([[64.0]]))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_take_half_inputs_with_float_weights(kind):
    layer, x = kind(3, 2), torch.randn(2, 1, 3).half()
    assert_close(poptorch.inferenceModel(layer)(x)[0], layer(x.float())[0].half())
    with pytest.raises(ValueError, match="dtype"):
        layer(x)


def test_a_loss_that_torch_lacks_in_half():
    w, target = torch.randn(1, 3).half().float().requires_grad_(), torch.tensor([1])
    model = sloped(w.detach(), torch.half)
    model.function = lambda m, target: nn.functional.multi_margin_loss(m.w, target, margin=5)
    loss = poptorch.trainingModel(model, optimizer=optim.SGD(model.parameters(), lr=1.0))(target)
    expected = nn.functional.multi_margin_loss(w, target, margin=5)
    assert_close((loss, model.w), (expected.half(), (w - torch.autograd.grad(expected, w)[0]).half()))


def test_floating_point_exceptions():
    opts = options()
    opts.Precision.enableFloatingPointExceptions(True)
    run = poptorch.inferenceModel(torch.reciprocal, opts)
    with pytest.raises(poptorch.Error, match="reciprocal"):
        run(torch.zeros(1))
    assert run(torch.tensor([4.0])).item() == 0.25


@pytest.mark.parametrize(
    ("make", "kind", "phrase"),
    [
        (torch.optim.LBFGS, AssertionError, "Unsupported optimizer type LBFGS"),
        (torch.optim.SparseAdam, AssertionError, "Unsupported optimizer type SparseAdam"),
        (list, AssertionError, "Unsupported optimizer type list"),
        (lambda p: optim.SGD(p, 0.1, loss_scaling=float("nan")), ValueError, "NaN"),
        (lambda p: optim.SGD(p, 0.1, max_grad_norm=float("nan")), poptorch.Error, "norm of gradients cannot be NaN"),
        (lambda p: optim.Adam(nn.Linear(1, 1).parameters()), poptorch.Error, "not in the model"),
    ],
)
def test_optimizers_that_cannot_be_compiled(make, kind, phrase):
    model = twins()[0]
    with pytest.raises(kind, match=phrase):
        poptorch.trainingModel(model, optimizer=make(model.parameters()))(*batch())
