"""A whole step under `abele.compile`, against the same step in eager PyTorch."""

import copy
import io
import logging
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from compiled_twins import agree, batch, mlp, trained
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import abele
from abele.backends.native.twister import quick_coin_flips
from abele.trace.in_order import coin_flips

both = pytest.mark.parametrize("backend", ["replay", "native"])
OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "nesterov": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda p: optim.Adam(p, 0.01, amsgrad=True, weight_decay=0.1),
    "adamw": lambda p: optim.AdamW(p, 0.01),
    "foreach": lambda p: optim.AdamW(p, 0.01, foreach=True),
    "fused": lambda p: optim.AdamW(p, 0.01, fused=True),
    "tensor rate": lambda p: optim.Adam(p, torch.tensor(0.01)),
    "adadelta": optim.Adadelta,
    "adafactor": optim.Adafactor,
    "adagrad": lambda p: optim.Adagrad(p, lr_decay=0.1),
    "adamax": optim.Adamax,
    "asgd": optim.ASGD,
    "nadam": optim.NAdam,
    "radam": optim.RAdam,
    "rmsprop": lambda p: optim.RMSprop(p, momentum=0.5, centered=True),
    "rprop": optim.Rprop,
}


def everything(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"], [p.grad for p in model.parameters()]


@pytest.mark.parametrize(("name", "backend"), [*((name, "replay") for name in OPTIMIZERS), ("adamw", "native")])
def test_each_optimizer_with_a_scheduler_outside(name, backend):
    def program(compile):
        model = mlp(6, 5, 3)
        optimizer = OPTIMIZERS[name](model.parameters())
        step, scheduler = compile(trained(model, optimizer)), optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        return [(step(*batch()), scheduler.step())[0] for _ in range(10)], everything(model, optimizer)

    agree(program, backend)


@both
def test_random_numbers_clipping_and_a_short_batch(backend):
    def program(compile):
        model = nn.Sequential(mlp(6, 8, 8, dropout=0.3), nn.BatchNorm1d(8), nn.Linear(8, 3))
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @compile
        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x + torch.randn_like(x) * torch.rand(())), y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.item(), norm

        return [step(*batch(size)) for size in (8, 8, 8, 3) * 3], everything(model, optimizer)

    agree(program, backend, programs=2)


def test_a_scheduler_that_changes_the_momentum_and_one_within_the_step():
    def program(compile):
        model = mlp(6, 5, 3)
        one, two = optim.Adam(model[0].parameters()), optim.SGD(model[3].parameters(), 0.1)
        outer, inner = optim.lr_scheduler.OneCycleLR(one, 0.1, 40), optim.lr_scheduler.StepLR(two, 3, 0.5)

        @compile
        def step(x, y):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            one.step(), two.step(), inner.step()

        for _ in range(25):
            step(*batch()), outer.step()
        return model.state_dict(), inner.get_last_lr(), inner.last_epoch

    agree(program)


@both
def test_numbers_that_change_cost_no_more_programs(backend):
    def program(compile):
        settings = SimpleNamespace(beta=0.5, count=0)

        @compile
        def step(x, index, scale=1.0):
            settings.count += 1
            y = (x * scale + settings.beta / 2).clamp(max=scale) - index
            return y if index % 1000 else -y, scale**2, index // 2

        results = []
        for index in range(1, 30):
            settings.beta += 0.1
            results.append(step(torch.randn(3), index, scale=index / 7))
        return results, settings.count

    assert len(agree(program, backend)[0].programs) <= 2


@both
def test_all_that_may_happen_between_calls(backend):
    def program(compile):
        model = mlp(6, 5, 3, dropout=0.5)
        optimizer = optim.Adam(model.parameters(), 0.01)
        step, losses = compile(trained(model, optimizer)), []
        first = copy.deepcopy(model.state_dict())
        changes = [
            model.eval,
            model.train,
            lambda: model.load_state_dict(first),
            lambda: model[0].weight.data.mul_(0.5),
            lambda: setattr(model[0].bias, "data", torch.ones(5)),
            optimizer.zero_grad,
        ]
        if backend == "replay":
            changes += [
                lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
                lambda: optimizer.param_groups[0].update(lr=0.1, eps=0.1),
                lambda: model[0].weight.requires_grad_(False),
                lambda: model[0].bias.register_hook(lambda gradient: gradient * 0),
                lambda: model[0].bias.register_hook(lambda gradient: gradient + 1),
                lambda: model[0].register_forward_hook(lambda module, inputs, result: result * 2),
                lambda: model.__setitem__(1, nn.ReLU()),
                lambda: setattr(model[2], "p", 0.1),
                lambda: model[3].__setattr__("bias", nn.Parameter(torch.ones(3))),
            ]
        for change in changes:
            losses += [step(*batch()) for _ in range(3)]
            change()
        return losses, [step(*batch()) for _ in range(3)], everything(model, optimizer)

    agree(program, backend)


def test_the_rate_is_followed_after_an_equal_state_is_loaded():
    def program(compile):
        model = mlp(6, 3)
        optimizer = optim.SGD(model.parameters(), 0.1)
        step, losses = compile(trained(model, optimizer)), []
        for rate in range(1, 25):
            losses += [step(*batch()) for _ in range(3)]
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.param_groups[0]["lr"] = 1 / rate
        return losses

    agree(program)


@both
def test_gradients_that_are_kept_or_accumulated(backend):
    def program(compile):
        model, kept = mlp(6, 5, 3), []
        optimizer = optim.SGD(model.parameters(), 0.1)
        step, add = compile(trained(model, optimizer)), compile(lambda x: model(x).sum().backward())
        for index in range(9):
            step(*batch())
            kept += [[], [model[0].weight.grad], [model[0].bias.grad.detach()]][index % 3]
        for index in range(9):
            add(batch()[0])
            if index % 3 == 2:
                optimizer.step(), optimizer.zero_grad()
        return kept, model.state_dict()

    agree(program, backend)


def test_two_networks_and_a_moving_average():
    def program(compile):
        maker, critic = mlp(2, 5, 6), mlp(6, 5, 1)
        average = copy.deepcopy(maker).requires_grad_(False)
        optimizers = [optim.Adam(net.parameters(), 0.01) for net in (maker, critic)]

        @compile
        def step(real):
            fake = maker(torch.randn(8, 2))
            critic.zero_grad()
            (critic(fake.detach()) - critic(real)).mean().backward()
            optimizers[1].step()
            critic.requires_grad_(False)
            maker.zero_grad()
            (-critic(fake)).mean().backward()
            critic.requires_grad_(True)
            optimizers[0].step()
            for own, new in zip(average.parameters(), maker.parameters(), strict=True):
                own.data = own.data * 0.9 + new.data * 0.1

        old = []
        for _ in range(6):
            step(batch()[0])
            old.append(average[0].bias.data)
        return old, average.state_dict(), critic.state_dict()

    agree(program, programs=1)


@both
def test_wide_dtypes_are_kept(backend):
    def program(compile):
        weight = torch.randn(3, dtype=torch.float64)
        step = compile(lambda x, n: (weight.add_(x * 1e-12) + 0, n * 2**40 + 1))
        return [step(torch.randn(3, dtype=torch.float64), torch.randint(99, (2,))) for _ in range(3)]

    agree(program, backend, rtol=1e-14, atol=0)


@both
def test_a_branch_on_a_value_and_an_error_take_their_course(backend):
    def program(compile):
        table = nn.Embedding(4, 3)
        optimizer = optim.SGD(table.parameters(), 0.1, momentum=0.5)

        @compile
        def step(ids, scale):
            optimizer.zero_grad()
            loss = (table(ids) * scale * torch.rand(3)).sum()
            loss.backward()
            if loss.isfinite():
                optimizer.step()
            return loss.detach()

        losses = [step(torch.tensor([1, 2]), torch.tensor(scale)) for scale in (1.0, 2.0, 3.0, torch.inf) * 3]
        with pytest.raises(IndexError):
            step(torch.tensor([1, 9]), torch.tensor(1.0))
        return losses, step(torch.tensor([0, 3]), torch.tensor(1.0)), everything(table, optimizer)

    agree(program, backend)


@both
def test_a_guard_that_fails_after_the_update_leaves_one_update(backend):
    def program(compile):
        weight = torch.zeros(2000)

        @compile
        def step(x):
            weight[:5] += x
            weight.mul_(1.5)
            return weight * 2 if weight.sum() > 0 else weight * 3

        return [step(torch.tensor(value)) for value in (1.0, 1.0, -50.0, 1.0, 500.0, 1.0)], weight

    agree(program, backend)


def test_tensors_that_are_kept_replaced_and_changed_in_place():
    def program(compile):
        own, cell = SimpleNamespace(hidden=None, noise=torch.zeros(3), last=None), nn.GRUCell(3, 3)

        @compile
        def step(data):
            with torch.no_grad():
                own.hidden = cell(data["x"] + own.noise, own.hidden)
            data["x"].mul_(2)
            data["y"] = own.hidden + 1
            return own.hidden[:1], own.hidden

        results = []
        for index in range(12):
            own.noise, data = torch.randn(3), {"x": torch.randn(3)}
            own.last = part, whole = step(data)
            part.zero_()
            results.append((whole, data))
            own.hidden = None if index % 4 == 3 else own.hidden
        return results

    agree(program)


def test_arrays_and_long_lists_that_change_within():
    def program(compile):
        own = SimpleNamespace(array=np.ones(3, np.float32), long=[0.0] * 2000, unread=np.zeros(9), log=[], name="")
        step, results = compile(lambda x: x * torch.from_numpy(own.array) + own.long[5]), []
        for index in range(40):
            own.unread += 1
            own.log.append(index)
            own.name = f"step {index}"
            if index % 10 == 9:
                own.array[0] += 1
                own.long[5] += 1
            results.append(step(torch.randn(3)))
        return results, step(torch.randn(3))

    agree(program)


def test_a_method_and_arguments_that_hold_models():
    class Trainer:
        def __init__(self):
            self.model, self.steps = mlp(6, 3), 0
            self.optimizer = optim.Adam(self.model.parameters())

        def step(self, x, y):
            return trained(self.model, self.optimizer)(x, y) * (self.steps > 10)

    def program(compile):
        class Own(Trainer):
            step = compile(Trainer.step)

        trainers, losses = [Own(), Own()], []
        for trainer in trainers * 20:
            trainer.loss = trainer.step(*batch())
            trainer.steps += 1
            losses.append(trainer.loss)
        return losses

    agree(program)


def test_layouts_and_shared_memory():
    def program(compile):
        model = nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)
        optimizer, memory = optim.Adam(model.parameters()), torch.zeros(6)
        halves = memory[:4], memory[2:]

        @compile
        def step(x):
            optimizer.zero_grad()
            F.dropout(model(x)).square().sum().backward()
            optimizer.step()
            halves[0].add_(1)
            return halves[1] * 1

        results = [step(torch.randn(2, 5, 5, 2).permute(0, 3, 1, 2)) for _ in range(5)]
        return results, memory, everything(model, optimizer), model.weight.grad.stride()

    agree(program)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_draw_the_same_masks_again(reentrant):
    def program(compile):
        first, second = nn.Linear(6, 6), mlp(6, 5, 3, dropout=0.5)
        model = nn.ModuleList([first, second])
        optimizer = optim.SGD(model.parameters(), 0.1)
        step = compile(trained(lambda x: checkpoint(second, first(x), use_reentrant=reentrant), optimizer))
        return [step(*batch()) for _ in range(4)], model.state_dict()

    agree(program)


def test_autocast_and_inference_mode():
    def program(compile):
        model = mlp(6, 5, 3)
        run, results = compile(lambda x: model(x)), []
        for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")) * 3:
            with mode():
                results.append(run(batch()[0]).detach().clone())
        return results

    agree(program, rtol=2e-2, atol=2e-2, programs=3)


def _appends(log, x):
    log.append(x.sum().item())


EFFECTS = {
    "it changes": _appends,
    "the state of `random`": lambda log, x: x.add_(random.random()),
    "it seeds": lambda log, x: torch.manual_seed(3),
    "keeps changing": lambda log, x: x.add_(float(np.exp(x.sum().item()))),
    "it prints": lambda log, x: print("a step"),
    "writes to a log": lambda log, x: logging.getLogger("a test").warning("a step"),
}


@pytest.mark.parametrize("cause", EFFECTS)
def test_what_no_graph_can_do_runs_as_python(cause, capsys, caplog):
    def program(compile):
        random.seed(0)
        log, effect = [], EFFECTS[cause]
        step = compile(lambda x: (effect(log, x), x * 2)[1])
        results = [step(torch.rand(3)) for _ in range(14)]
        counts = capsys.readouterr().out.count("a step"), len(caplog.records)
        caplog.clear()
        return results, log, counts

    assert abele.report(agree(program, python=cause)[0]).backend == "python"


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Attributes(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


def _function():
    pass


@pytest.mark.parametrize("holder", [Slotted, Attributes, lambda: _function, lambda: type("Settings", (), {})])
def test_a_number_is_followed_wherever_it_is_kept(holder):
    def program(compile):
        own, counts, results = holder(), Counter(), []
        step = compile(lambda x: x * own.scale + counts["steps"])
        for index in range(12):
            own.scale, counts["steps"] = 1.0 + index // 2, index // 3
            results.append(step(torch.ones(2)))
        return results

    agree(program)


def test_a_trace_takes_nothing_from_an_iterator_and_writes_no_file():
    def program(compile):
        own = SimpleNamespace(batches=(torch.full((2,), 1.0 * index) for index in range(9)), file=io.StringIO())
        step = compile(lambda: (own.file.write("a step"), next(own.batches) * 2))
        return [step() for _ in range(5)], len(own.file.getvalue())

    agree(program, python="an iterator, a file")


def test_a_clock_is_no_constant():
    step = abele.compile(lambda x: (x * 2, time.time()))
    with pytest.warns(UserWarning, match="runs as Python"):
        assert len({step(torch.ones(2))[1] for _ in range(4)}) == 4


def test_the_witness_catches_what_a_trace_cannot_see():
    def program(compile):
        model = mlp(6, 3)
        known = {id(model[0].bias)}
        step = compile(lambda x: x * sum(id(p) in known for p in model.parameters()))
        return [step(torch.ones(2)) for _ in range(3)]

    agree(program, python="differs from eager PyTorch")


def test_past_the_limit_other_shapes_run_as_python():
    def program(compile):
        step = compile(lambda x: x.cumsum(0), shapes=3)
        return [step(torch.randn(size)) for size in (1, 2, 3, 4, 5, 1)]

    assert abele.report(agree(program, python="compiled 3 times")[0]).backend == "replay"


def test_an_argument_in_the_memory_of_the_state():
    def program(compile):
        weight = torch.ones(4)
        step = compile(lambda x: weight.add_(1)[:2] + x)
        return [step(x) for x in (torch.ones(2), torch.ones(2), weight[:2])]

    agree(program, python="shares memory")


def test_threads_take_turns():
    total = torch.zeros(())
    step = abele.compile(lambda x: total.add_(x) * 0, backend="replay")
    threads = [threading.Thread(target=lambda: [step(torch.ones(())) for _ in range(50)]) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert total == 150


def test_report_profile_and_stages():
    model = mlp(6, 3)
    step = abele.compile(trained(model, optim.AdamW(model.parameters())))
    with pytest.raises(RuntimeError, match="Call it once"):
        abele.report(step)
    assert abele.configure(step, backend="native") is step
    step(*batch())
    assert abele.report(step).backend == "native"
    assert "addmm" in abele.stages(step)["differentiate"]
    assert any("product" in kernel.name for kernel in abele.profile(step, *batch()).kernels)
    abele.configure(step, backend="eager")(*batch())
    assert abele.report(step).backend == "eager"
    with pytest.raises(RuntimeError, match="takes a function or"):
        abele.compile(nn.Linear)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 700), st.floats(0, 1)), max_size=5))
def test_quick_masks_are_torchs_from_any_place_in_its_stream(draws):
    def masks(flips):
        torch.manual_seed(0)
        return [(torch.rand(words), flips([count, 2], [1, 0], chance)) for words, count, chance in draws], torch.rand(9)

    torch.testing.assert_close(masks(quick_coin_flips()), masks(coin_flips), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_needs_one_program(kind):
    def program(compile):
        layer = kind(6, 3)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.5)
        step = compile(trained(lambda x: layer(x.expand(3, -1, -1))[0][-1], optimizer))
        return [step(*batch()) for _ in range(6)], layer.state_dict(), layer(torch.ones(2, 1, 6))[0]

    agree(program, programs=1)
