"""Whatever is done with a trainer or its optimizer, training goes on as in eager PyTorch."""

import copy
import gc
import io
import pickle
import weakref
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from poptorch_models import Apply, assert_same_state, batch, options, train_eagerly, twins
from torch import nn
from torch.testing import assert_close

import poptorch
from poptorch import optim

#: The class's name, the settings of both families, and those that only PopTorch's has.
KINDS = {
    "sgd": ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, {"loss_scaling": 100.0}),
    "combined": ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, {"use_combined_accum": True, "velocity_scaling": 3.0}),
    "adam": ("Adam", {"weight_decay": 0.1, "eps": 1e-4}, {"loss_scaling": 8.0}),
    "adamw": ("AdamW", {"eps": 1e-4}, {}),
    "rmsprop": ("RMSprop", {"momentum": 0.5, "centered": True, "eps": 1e-3}, {"loss_scaling": 8.0}),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
both_families = pytest.mark.parametrize("family", [optim, torch.optim], ids=["poptorch", "torch"])
ROUNDING = {"atol": 2e-5, "rtol": 1e-4}


def make(family, kind, model, **more):
    name, shared, own = KINDS[kind]
    groups = [{"params": model.layers[0].parameters(), "lr": 0.02}, {"params": model.layers[2].parameters()}]
    return getattr(family, name)(groups, lr=0.01, **shared | (own if family is optim else {}) | more)


def through_a_file(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


class Run:
    """A trainer, and the same training in eager PyTorch. Each public method is something that a user may do."""

    def __init__(self, family, kind):
        self.family, self.kind = family, kind
        self.model, self.twin = twins()
        self.optimizer, self.eager = make(family, kind, self.model), make(torch.optim, kind, self.twin)
        self._wrap()

    def _wrap(self):
        self.trainer = poptorch.trainingModel(self.model, optimizer=self.optimizer)

    def _both(self):
        return (self.model, self.optimizer), (self.twin, self.eager)

    def step(self):
        data = batch()
        self.trainer(*data)
        train_eagerly(self.twin, self.eager, data)
        assert_same_state(self.model, self.twin, **ROUNDING)

    def read(self):
        for ours, theirs in zip(self.model.parameters(), self.twin.parameters(), strict=True):
            assert_close(self.optimizer.state.get(ours, {}), self.eager.state.get(theirs, {}), **ROUNDING)

    def save(self):
        assert_close(self.optimizer.state_dict()["state"], self.eager.state_dict()["state"], **ROUNDING)

    def edit(self):
        for model, optimizer in self._both():
            for key, value in optimizer.state[model.layers[0].weight].items():
                value.data.mul_(1 if key == "step" else 0.5)

    def forget_one(self):
        for model, optimizer in self._both():
            optimizer.state.pop(model.layers[2].bias, None)

    def reset(self):
        for _, optimizer in self._both():
            optimizer.state = defaultdict(dict)

    def rewrap(self):
        self.trainer.destroy()
        self._wrap()

    def step_on_the_host(self):
        self.trainer.destroy()
        data = batch()
        for model, optimizer in self._both():
            train_eagerly(model, optimizer, data)

    def toggle(self):
        for model, _ in self._both():
            model.layers[0].weight.requires_grad ^= True
        self.trainer.setOptimizer(self.optimizer)

    def _copy(self, copier):
        self.trainer, self.optimizer = copier((self.trainer, self.optimizer))
        self.model = self.trainer.model

    def deepcopy(self):
        self._copy(copy.deepcopy)

    def pickle(self):
        self._copy(lambda pair: pickle.loads(pickle.dumps(pair)))

    def torch_save(self):
        self._copy(lambda pair: through_a_file(pair, weights_only=False))

    def copy_the_optimizer(self):
        self.optimizer = copy.copy(self.optimizer)
        self.trainer.setOptimizer(self.optimizer)

    def lend_to_a_shallow_copy(self):
        original, self.trainer = self.trainer, copy.copy(self.trainer)
        self.step()
        self.trainer = original

    def reload(self):
        self.optimizer.load_state_dict(through_a_file(self.optimizer.state_dict()))

    def change_family(self):
        saved = through_a_file(self.optimizer.state_dict())
        self.family = optim if self.family is torch.optim else torch.optim
        self.optimizer = make(self.family, self.kind, self.model)
        self.optimizer.load_state_dict(saved)
        self.rewrap()


ACTIONS = [name for name in vars(Run) if name[0] != "_"]


@both_families
@pytest.mark.parametrize("action", ACTIONS)
def test_one_action(family, action):
    run = Run(family, "adam")
    for name in ("step", "step", action, "step", action, "step", "read"):
        getattr(run, name)()


@settings(max_examples=40)
@given(
    st.sampled_from([optim, torch.optim]), st.sampled_from(list(KINDS)), st.lists(st.sampled_from(ACTIONS), max_size=8)
)
def test_any_actions(family, kind, actions):
    torch.manual_seed(0)
    run = Run(family, kind)
    for name in ("step", *actions, "step", "save"):
        getattr(run, name)()


@every_kind
@pytest.mark.parametrize(("first", "second"), [(optim, torch.optim), (torch.optim, optim)], ids=["to torch", "back"])
def test_a_scheduled_run_moves_between_the_families(kind, first, second):
    def set_up(family, model):
        optimizer = make(family, kind, model)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)

    def train(model, optimizer, schedule, batches):
        on_device = isinstance(optimizer, optim.Optimizer) and poptorch.trainingModel(model, optimizer=optimizer)
        for data in batches:
            on_device(*data) if on_device else train_eagerly(model, optimizer, data)
            schedule.step()
            if on_device:
                on_device.setOptimizer(optimizer)
        return through_a_file([model.state_dict(), optimizer.state_dict(), schedule.state_dict()])

    (model, twin), resumed, batches = twins(), twins()[0], [batch() for _ in range(5)]
    saved = train(model, *set_up(first, model), batches[:3])
    parts = resumed, *set_up(second, resumed)
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    ours, theirs = train(*parts, batches[3:]), train(twin, *set_up(torch.optim, twin), batches)
    assert_close([ours[0], ours[1]["state"]], [theirs[0], theirs[1]["state"]], **ROUNDING)


@pytest.mark.parametrize(
    ("family", "kind", "more"),
    [
        *((optim, kind, {}) for kind in KINDS),
        (optim, "sgd", {"velocity_accum_type": torch.half}),
        (torch.optim, "adamw", {}),
    ],
)
def test_half_weights_resume_to_the_bit_and_looking_changes_nothing(family, kind, more):
    def set_up():
        model = copy.deepcopy(start)
        optimizer = make(family, kind, model, **more)
        return poptorch.trainingModel(model, optimizer=optimizer), optimizer

    start, data = twins()[0].half(), [x.half() for x in batch()]
    trainer, optimizer = set_up()
    for _ in range(4):
        trainer(*data)
    expected = optimizer.state_dict()["state"], trainer.state_dict()
    trainer, optimizer = set_up()
    for _ in range(4):
        trainer(*data)
        saved = through_a_file([trainer.state_dict(), optimizer.state_dict()])
        trainer, optimizer = set_up()
        optimizer.load_state_dict(saved[1])
        trainer.load_state_dict(saved[0])
    assert_close((optimizer.state_dict()["state"], trainer.state_dict()), expected, atol=0, rtol=0)
    train_eagerly(trainer.model, optimizer, data)
    assert {value.dtype for key, value in optimizer.state[trainer.layers[0].bias].items() if key != "step"} == {
        torch.half
    }


@both_families
def test_a_weight_that_leaves_the_optimizer_comes_back_with_its_state(backend, family):
    run = Run(family, "adam")
    run.step()
    left = [optimizer.param_groups[0]["params"].pop() for _, optimizer in run._both()]
    run.trainer.setOptimizer(run.optimizer)
    run.step()
    assert sorted(run.optimizer.state_dict()["state"]) == [0, 1, 2]
    for weight, (_, optimizer) in zip(left, run._both(), strict=True):
        optimizer.param_groups[0]["params"].append(weight)
        weight.grad = None
    run.trainer.setOptimizer(run.optimizer)
    run.step()
    run.read()


@both_families
def test_a_state_dict_is_a_snapshot(family):
    run = Run(family, "adam")
    run.step()
    saved = run.optimizer.state_dict()
    run.optimizer.load_state_dict(saved)
    for dictionary in (saved, run.optimizer.state_dict()):
        dictionary["state"][0]["exp_avg"].add_(1)
    run.step()


@both_families
def test_the_state_outlives_the_trainer_and_the_engine_goes_with_the_optimizer(family):
    run = Run(family, "adam")
    run.step()
    engine = weakref.ref(run.trainer._abele_engine())
    del run.trainer
    gc.collect()
    assert type(copy.deepcopy(run.optimizer).state) is defaultdict
    run.read()
    del run.optimizer
    gc.collect()
    assert engine() is None


def sloped(dtype=torch.float32):
    """A model whose one weight has the input as its gradient."""
    return Apply(slope, w=nn.Parameter(torch.zeros(1, dtype=dtype)))


def slope(model, x):
    return poptorch.identity_loss(model.w * x, "sum")


@pytest.mark.parametrize("velocity_type", [torch.float32, torch.half])
@pytest.mark.parametrize(("parameters", "scale"), [({}, 32.0), ({"lossScaling_FLOAT": torch.tensor(4.0)}, 4.0)])
def test_the_sdks_velocity_is_times_the_loss_scale(velocity_type, parameters, scale):
    model = sloped()
    optimizer = optim.SGD(model.parameters(), 1.0, momentum=0.5, loss_scaling=32.0, velocity_accum_type=velocity_type)
    named = {"ipu_state": {"Accl1___w": torch.tensor([6 * scale], dtype=velocity_type)}, "ipu_param": parameters}
    optimizer.load_state_dict(optimizer.state_dict() | named)
    poptorch.trainingModel(model, optimizer=optimizer)(torch.ones(1))
    saved = optimizer.state_dict()
    assert (model.w.item(), saved["state"][0]["momentum_buffer"].item()) == (-4, 4)
    assert_close(saved["ipu_state"], {"Accl1___w": torch.tensor([4 * 32], dtype=velocity_type)})


def test_an_edit_under_the_sdks_names_counts():
    model = sloped()
    optimizer = optim.SGD(model.parameters(), 1.0, momentum=0.5, loss_scaling=32.0)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(torch.ones(1))
    saved = optimizer.state_dict()
    saved["ipu_state"]["Accl1___w"] *= 4
    optimizer.load_state_dict(saved)
    trainer(torch.zeros(1))
    assert model.w.item() == -3


@both_families
def test_a_copy_keeps_the_automatic_loss_scale_and_added_settings(family):
    model, opts = sloped(torch.half), options(3)
    opts.Training.setAutomaticLossScaling(True)
    opts.anchorTensor("scale", "finalLossScale", poptorch.OutputMode.All)
    optimizer = family.SGD(model.parameters(), lr=1.0)
    optimizer.loss_scaling = 4.0
    trainer, x = poptorch.trainingModel(model, opts, optimizer), torch.full([3], 0.125).half()
    trainer(x)
    twin = copy.deepcopy(trainer)
    twin(x)
    assert twin.getAnchoredTensor("scale").tolist() == [32, 64, 128]


def test_lamb_moves_between_the_host_and_the_device():
    (model, twin), data = twins(), batch()
    ours, theirs = (optim.LAMB(m.parameters(), 0.1, bias_correction=False) for m in (model, twin))
    train_eagerly(model, ours, data)
    poptorch.trainingModel(model, optimizer=ours)(*data)
    train_eagerly(model, ours, data)
    for _ in range(3):
        train_eagerly(twin, theirs, data)
    assert_same_state(model, twin)


def test_a_state_that_does_not_fit_is_refused_until_it_is_replaced():
    run = Run(optim, "adam")
    run.step()
    good, bad = run.optimizer.state_dict(), run.eager.state_dict()
    with pytest.raises(RuntimeError, match="not saved by Adam"):
        run.optimizer.load_state_dict(make(torch.optim, "sgd", run.twin).state_dict())
    run.optimizer.load_state_dict(bad | {"state": {0: bad["state"][1]}})
    for _ in range(2):
        with pytest.raises(poptorch.Error, match="layers.0.weight.*shape"):
            run.trainer(*batch())
    run.optimizer.load_state_dict(good)
    run.step()
