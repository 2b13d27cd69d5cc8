"""Trained weights stay on the GPU, and yet every way to look at the module's finds the trained values."""

import copy
import gc
import io
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from gpu.simulator import log, logged
from hypothesis import given, settings
from hypothesis import strategies as st
from poptorch_models import assert_same_state, batch, sgd, train_eagerly, twins
from torch import nn
from torch.testing import assert_close

import abele
import poptorch
from abele.ir.trees import leaves


def trained(look=lambda model: None, calls=2):
    """A model, its trainer, its twin, and what `look` took from the model between two calls."""
    model, twin = twins(nn.BatchNorm1d(5))
    trainer, seen = poptorch.trainingModel(model), None
    for call in range(calls):
        seen = look(model) if call == 1 else seen
        trainer(*(data := batch()))
        train_eagerly(twin, sgd(twin), data)
    return model, trainer, twin, seen


@pytest.mark.filterwarnings("error")
def test_a_call_copies_no_weight_to_the_host(backend):
    model, trainer, twin, _ = trained(lambda model: model.layers[0].weight.detach().numpy().sum())
    state = {tensor.data_ptr() for tensor in trainer._abele_engine().state.replicas[0].values()}
    log.clear()
    for _ in range(10):
        trainer(*(data := batch()))
        train_eagerly(twin, sgd(twin), data)
        trainer.setOptimizer(optimizer := poptorch.optim.SGD(model.parameters(), lr=0.01))
        optimizer.zero_grad()
        assert sum(p.numel() for p in model.parameters() if isinstance(p, nn.Parameter) and p.requires_grad) == 42
    assert logged("download") and state.isdisjoint(address for (address,) in logged("download"))
    assert_same_state(model, twin)
    assert {type(p) for p in model.parameters()} == {nn.Parameter} and not vars(model.layers[0].weight)


def saved(weight):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_a_child(weight):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os._exit(os.write(writing, pickle.dumps(type(weight) is nn.Parameter and weight.tolist())) * 0)
    os.waitpid(child, 0)
    return torch.tensor(pickle.loads(os.read(reading, 10_000)))


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x * 2)


LOOKS = {
    "operator": lambda w: 0 + w,
    "function": lambda w: torch.stack(tensors=[w])[0],
    "data": lambda w: w.data,
    "numpy": lambda w: torch.from_numpy(w.detach().numpy()),
    "constructor": torch.tensor,
    "op": torch.ops.aten.clone.default,
    "dlpack": lambda w: torch.from_dlpack(w.data),
    "Parameter": lambda w: nn.Parameter(w).detach(),
    "its type": lambda w: type(w)(w.data).detach(),
    "as_subclass": lambda w: w.as_subclass(torch.Tensor),
    "storage": lambda w: torch.empty(0).set_(w.untyped_storage()).view(5, 3),
    "list": lambda w: torch.tensor(w.tolist()),
    "inference": torch.inference_mode()(torch.clone),
    "vmap": torch.vmap(torch.clone),
    "thread": lambda w: ThreadPoolExecutor(1).submit(torch.clone, w).result(),
    "script": lambda w: torch.jit.trace(torch.clone, torch.ones(5, 3))(w),
    "copy_": lambda w: torch.empty(5, 3).copy_(w),
    "rows": lambda w: torch.stack(list(w)),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "save": saved,
    "Function": lambda w: Doubled.apply(w) / 2,
    "fork": in_a_child,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LOOKS)
def test_every_first_use_finds_the_trained_values(name, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    model, _, twin, weight = trained(lambda model: model.layers[0].weight)
    found = LOOKS[name](weight)
    assert_close(found, twin.layers[0].weight)
    assert type(found) in (nn.Parameter, torch.Tensor) and not vars(found).keys() - {"_is_param"}
    assert_close(weight, twin.layers[0].weight)
    assert type(weight) is nn.Parameter and weight.is_leaf and weight.grad is None and not vars(weight)
    if found.grad_fn:
        found.sum().backward()
        assert_close(weight.grad, torch.ones(5, 3))


ALIASES = {
    "data": lambda m: m.bias.data,
    "state dict": lambda m: m.state_dict()["bias"],
    "view": lambda m: m.bias[:],
    "array": lambda m: m.bias.detach().numpy(),
    "storage": lambda m: m.bias.untyped_storage(),
    "shared": lambda m: m.share_memory().bias.data,
    "scripted": lambda m: torch.jit.trace(m, torch.zeros(3)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ALIASES)
def test_an_alias_that_was_taken_earlier_follows(name):
    _, _, twin, seen = trained(lambda model: ALIASES[name](model.layers[0]))
    read = {"storage": torch.empty(0).set_, "scripted": lambda m: m(torch.zeros(3))}.get(name, torch.as_tensor)
    assert_close(read(seen), twin.layers[0].bias)


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


EXPORTS = {
    "trace": lambda module, x: reloaded(torch.jit.trace(module, x)),
    "script": lambda module, x: reloaded(torch.jit.script(module)),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "torch.compile": lambda module, x: torch.compile(module, backend="eager", fullgraph=True),
    "abele.compile": lambda module, x: abele.compile(module),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXPORTS)
def test_other_compilers_take_the_trained_module(name, monkeypatch):
    (model, trainer, twin, _), (x, y) = trained(), batch()
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    monkeypatch.setenv("ABELE_DEVICE", "cpu")
    compiled = EXPORTS[name](model.layers[0], x)
    for _ in range(3 if "compile" in name else 1):
        assert_close(compiled(x), twin.layers[0](x))
        trainer(x, y), train_eagerly(twin, sgd(twin), (x, y))


def test_what_could_not_find_the_values_refuses():
    weight = trained()[0].layers[0].weight
    with pytest.raises(RuntimeError, match="incompatible"):
        nn.Parameter(torch.ones(5, 3)).data = weight
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(weight)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"), torch._C.DisableTorchFunction():
        torch.Tensor.data_ptr(weight)


def test_the_values_outlast_the_trainer_and_the_gpus_memory_does_not():
    model, trainer, twin, _ = trained()
    on_gpu = weakref.ref(trainer._abele_engine().state.shared["state/layers.0.weight"])
    trainer.destroy()
    gc.collect()
    assert on_gpu() is None
    assert_same_state(model, twin)
    model, twin = trained()[::2]
    gc.collect()
    assert_same_state(model, twin)


def test_a_change_to_the_module_is_kept_and_can_be_sent():
    model, trainer, twin, _ = trained()
    with torch.no_grad():
        for module in (model, twin):
            module.layers[0].weight[0] *= 2
    trainer.copyWeightsToDevice()
    trainer(*(data := batch()))
    train_eagerly(twin, sgd(twin), data)
    assert_close(poptorch.inferenceModel(model.eval())(data[0]), twin.eval()(data[0]))


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_has_left_the_module_is_not_trained_on():
    model, trainer, twin, _ = trained()
    old, model.layers[0].weight = model.layers[0].weight, nn.Parameter(torch.zeros(5, 3))
    trainer(*batch())
    assert_close(old, twin.layers[0].weight)


ACTIONS = {
    "train": lambda run: run.trainer(*run.data),
    "run the module": lambda run: run.model(run.data[0]),
    "infer": lambda run: run.follower(run.data[0]),
    "wrap again": lambda run: poptorch.inferenceModel(nn.Sequential(run.model))(run.data[0]),
    "copy": lambda run: copy.deepcopy(run.model).state_dict(),
    "pickle": lambda run: pickle.loads(pickle.dumps(run.model)).state_dict(),
    "keep": lambda run: run.model.layers[0].state_dict(),
    "load": lambda run: run.trainer.load_state_dict(run.first),
    "load the module": lambda run: run.model.load_state_dict(run.first),
    "optimizer": lambda run: copy.deepcopy(run.optimizer.state_dict()["state"]),
    "widen": lambda run: run.model.double().float().layers[0].bias.clone(),
    "send": lambda run: run.trainer.isCompiled() and run.trainer.copyWeightsToDevice(),
    "fetch": lambda run: run.trainer.isCompiled() and run.trainer.copyWeightsToHost(),
    "freeze": lambda run: [run.model.layers[0].bias.requires_grad_(False).clone(), run.set(run.optimizer)],
    "destroy": lambda run: run.trainer.destroy(),
}


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=8)
@given(st.lists(st.sampled_from(list(ACTIONS)), min_size=5, max_size=8))
def test_any_history_is_as_on_the_cpu(actions):
    def history(device):
        torch.manual_seed(0)
        model = twins()[0]
        optimizer = poptorch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1, use_combined_accum=True)
        trainer, follower = poptorch.trainingModel(model, optimizer=optimizer), poptorch.inferenceModel(model)
        for wrapper in (trainer, follower):
            abele.configure(wrapper, device=device, backend="replay")
        run = SimpleNamespace(model=model, optimizer=optimizer, trainer=trainer, follower=follower, data=batch())
        run.first, run.set = copy.deepcopy(model.state_dict()), trainer.setOptimizer
        return [ACTIONS[step](run) for action in actions for step in ("train", action)], model.state_dict()

    assert_close(leaves(history("cuda:1"), torch.Tensor), leaves(history("cpu"), torch.Tensor))
