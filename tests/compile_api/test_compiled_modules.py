"""A module under `abele.compile` or `torch.compile(backend="abele")`, with autograd and the loop left to PyTorch."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from compiled_twins import agree, batch, mlp, trained
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import abele

both = pytest.mark.parametrize("backend", ["replay", "native"])


@both
def test_it_trains_behind_autograd_and_infers_without(backend):
    def program(compile):
        model = compile(nn.Sequential(mlp(6, 8, 8, dropout=0.3), nn.BatchNorm1d(8), nn.Linear(8, 3)))
        step = trained(model, optim.SGD(model.parameters(), 0.1, momentum=0.9))
        results = []
        for _ in range(2):
            results += [model.train() and step(*batch()) for _ in range(3)]
            with torch.no_grad():
                results += [model.eval()(batch()[0]) for _ in range(2)]
        return results, model.state_dict()

    agree(program, backend, programs=2)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.used, self.unused = nn.Linear(6, 4), nn.Linear(4, 3), nn.Linear(4, 1)

    def forward(self, x):
        hidden = self.body(x)
        self.penalty = hidden.square().mean()
        return {"used": self.used(hidden), "unused": (self.unused(hidden) * 0).sqrt(), "count": (x > 0).sum()}


@both
def test_results_that_get_no_gradient_give_none(backend):
    def program(compile):
        model, found = compile(Heads()), []
        for _ in range(4):
            model.zero_grad()
            x = batch()[0].requires_grad_()
            (model(x * 2)["used"].sum() + model.penalty).backward()
            found.append([x.grad, *(p.grad for p in model.parameters())])
        return found

    agree(program, backend)


def test_many_calls_before_one_backward_pass():
    def program(compile):
        cell, hidden = compile(nn.GRUCell(3, 3)), torch.zeros(2, 3)
        for _ in range(6):
            hidden = cell(torch.randn(2, 3), hidden)
        hidden.sum().backward(retain_graph=True)
        hidden.square().sum().backward()
        return [p.grad for p in cell.parameters()]

    agree(program)


def test_hooks_on_weights_run_once():
    def program(compile):
        model, calls = compile(mlp(6, 3)), []
        model[0].weight.register_hook(lambda gradient: gradient * 2)
        for _ in range(3):
            model(batch()[0]).sum().backward()
        return model[0].weight.grad, calls

    agree(program)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    model = abele.compile(mlp(6, 5, 3), backend="replay")
    loss = [model(batch()[0]).sum() for _ in range(2)][-1]
    with torch.no_grad():
        model[3].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_gradient_penalty_runs_as_python():
    def program(compile):
        critic = compile(mlp(6, 5, 1))
        for _ in range(3):
            x = batch()[0].requires_grad_()
            torch.autograd.grad(critic(x).sum(), x, create_graph=True)[0].square().sum().backward()
        return critic[0].weight.grad

    agree(program, python="a gradient of its gradient")


@both
def test_frozen_weights_follow_all_but_writes_through_data(backend):
    def program(compile):
        model, results = compile(mlp(64, 64, 64).eval(), frozen=True), []
        for _ in range(3):
            with torch.no_grad():
                results += [model(torch.randn(16, 64)) for _ in range(2)]
            model.load_state_dict(mlp(64, 64, 64).state_dict())
        return results

    agree(program, backend, programs=1)


def test_it_is_the_module_to_all_that_look():
    module = Heads()
    model = abele.compile(module, backend="replay")
    assert isinstance(model, Heads) and type(model).__name__ == "Heads"
    assert list(model.state_dict()) == list(module.state_dict())
    assert not model.eval().training and not module.training
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    copied, loaded, x = copy.deepcopy(model), torch.load(file, weights_only=False), batch()[0]
    for other in (copied, copied, loaded):
        assert other.body.weight is not model.body.weight
        torch.testing.assert_close(other(x)["used"], module(x)["used"])
    assert type(loaded) is Heads and abele.report(copied).backend == "replay"


def test_a_compiled_module_within_a_compiled_step_is_part_of_it():
    torch.manual_seed(0)
    inner = abele.compile(mlp(6, 3))
    twin = copy.deepcopy(type(inner)._abele_compiled.inlined())
    steps = [trained(model, optim.SGD(model.parameters(), 0.1)) for model in (inner, twin)]
    steps[0] = abele.compile(steps[0], backend="replay")
    for data in [batch() for _ in range(4)]:
        torch.testing.assert_close(steps[0](*data), steps[1](*data))
    assert abele.report(steps[0]).backend == "replay"


def test_torch_finds_the_backend_by_its_name():
    script = """if True:
        import copy, gc, sys, torch
        model = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.BatchNorm1d(5), torch.nn.Tanh())
        twin = copy.deepcopy(model)
        assert "abele" not in sys.modules
        compiled = torch.compile(model, backend="abele", options={"backend": "replay"})
        for size in (4, 4, 4, 7, 7, 9, 9):
            x = torch.randn(size, 6)
            compiled(x).square().sum().backward(), twin(x).square().sum().backward()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
        torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
        from abele.api.program import BoundPlan
        print(sum(each.runs for each in gc.get_objects() if type(each) is BoundPlan))
    """
    done = subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "4", done.stderr


def test_a_checkpoint_that_counts_its_batch_twice_runs_as_python():
    def program(compile):
        norm = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2), nn.Tanh())
        run = compile(lambda x: checkpoint(norm, x, use_reentrant=False))
        for _ in range(3):
            run(batch()[0]).sum().backward()
        return norm.state_dict()

    agree(program, python="backward pass changes a tensor")


@both
def test_results_have_the_strides_of_eager_pytorch(backend):
    def program(compile):
        model = compile(nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last))
        results = [model(torch.randn(2, 2, 5, 5)).relu_() for _ in range(3)]
        sum(results).square().sum().backward()
        return results, [result.stride() for result in results], model.weight.grad

    agree(program, backend)


def test_its_inference_program_can_be_exported(tmp_path):
    model, x = abele.compile(mlp(6, 5, 3).eval()), batch()[0]
    expected = model(x).detach()
    with pytest.raises(RuntimeError, match="no_grad"):
        abele.export(model, tmp_path / "model")
    with torch.no_grad():
        model(x)
    loaded = abele.load(abele.export(model, tmp_path / "model"))
    torch.testing.assert_close(torch.from_numpy(loaded(x.numpy())), expected)
