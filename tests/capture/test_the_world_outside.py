"""A step may depend on more than the attributes of its objects. None of it may give a wrong number in silence."""

import array
import contextvars
import multiprocessing
import os
import sys
import threading
import time
import types
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F

import abele
import poptorch

#: Each gives a step and a change. The first kind is followed by another program, and the second runs as Python.
FOLLOWED, AS_PYTHON = [], []


def among(cases):
    return lambda case: cases.append(case) or case


class Holder:
    factor = 1.0


@among(FOLLOWED)
def environment(patch, folder):
    patch.setenv("FACTOR", "1")
    return lambda x: x * float(os.environ["FACTOR"]), lambda: patch.setenv("FACTOR", "2")


@among(FOLLOWED)
def new_variable(patch, folder):
    return lambda x: x * float(os.getenv("FACTOR", "1")), lambda: patch.setenv("FACTOR", "2")


def settings_module(patch):
    patch.setitem(sys.modules, "own_settings", module := types.ModuleType("own_settings"))
    module.factor = 1.0
    return module


@among(FOLLOWED)
def import_within_the_step(patch, folder):
    def step(x):
        import own_settings

        return x * own_settings.factor

    module = settings_module(patch)
    return step, lambda: setattr(module, "factor", 2.0)


@among(FOLLOWED)
def computed_name(patch, folder):
    module = settings_module(patch)
    return lambda x: x * getattr(module, "FACTOR".lower()), lambda: setattr(module, "factor", 2.0)


@among(FOLLOWED)
def patched_function(patch, folder):
    return lambda x: torch.nn.functional.softplus(x), lambda: patch.setattr(F, "softplus", F.gelu)


@among(FOLLOWED)
def patched_layer(patch, folder):
    layer = torch.nn.Tanh()
    return lambda x: layer(x), lambda: patch.setattr(torch.nn.Tanh, "forward", lambda _, x: x * 3)


@among(FOLLOWED)
def reloaded_function(patch, folder):
    def helper(x):
        return x * 2

    return lambda x: helper(x), lambda: setattr(helper, "__code__", (lambda x: x * 3).__code__)


@among(FOLLOWED)
def thread_local(patch, folder):
    local = threading.local()
    local.factor = 1.0
    return lambda x: x * local.factor, lambda: setattr(local, "factor", 2.0)


@among(FOLLOWED)
def weak_reference(patch, folder):
    reference = weakref.ref(holder := Holder())
    return lambda x: x * reference().factor, lambda: setattr(holder, "factor", 2.0)


@among(FOLLOWED)
def view_of_a_dict(patch, folder):
    values = (table := {"factor": 1.0}).values()
    return lambda x: x * sum(values), lambda: table.update(factor=2.0)


@among(AS_PYTHON)
def clock(patch, folder):
    deadline = time.monotonic() + 1000
    return lambda x: x * (2 if time.monotonic() > deadline else 1), lambda: None


@among(AS_PYTHON)
def file(patch, folder):
    path = str(folder / "flag")
    return lambda x: x * (2 if os.path.exists(path) else 1), (folder / "flag").touch


@among(AS_PYTHON)
def event(patch, folder):
    flag = threading.Event()
    return lambda x: x * (2 if flag.is_set() else 1), flag.set


@among(AS_PYTHON)
def context_variable(patch, folder):
    factor = contextvars.ContextVar("factor", default=1.0)
    return lambda x: x * factor.get(), lambda: factor.set(2.0)


@among(AS_PYTHON)
def shared_number(patch, folder):
    factor = multiprocessing.RawValue("d", 1.0)
    return lambda x: x * factor.value, lambda: setattr(factor, "value", 2.0)


@among(AS_PYTHON)
def buffer(patch, folder):
    factors = array.array("f", [1])
    return lambda x: x * factors[0], lambda: factors.__setitem__(0, 2)


@pytest.mark.parametrize("case", FOLLOWED + AS_PYTHON, ids=lambda case: case.__name__)
def test_a_compiled_function_gives_eagers_results(case, monkeypatch, tmp_path):
    step, change = case(monkeypatch, tmp_path)
    compiled = abele.compile(step, backend="replay")
    with warnings.catch_warnings(record=True, action="always") as said:
        for turn in range(7):
            change() if turn == 3 else None
            torch.testing.assert_close(compiled(x := torch.randn(4)), step(x))
    assert (abele.report(compiled).backend, len(said)) == (("replay", 0) if case in FOLLOWED else ("python", 1))


@pytest.mark.filterwarnings("error")
def test_a_finaliser_that_happens_to_run_is_not_the_steps_doing():
    def step(x):
        return x * len([[] for _ in range(100_000)])

    compiled = abele.compile(step, backend="replay")
    for _ in range(3):
        garbage = [multiprocessing.Pipe()]
        garbage.append(garbage)
        del garbage
        assert compiled(torch.ones(())) == 100_000


def test_poptorch_warns_that_a_clock_is_read_once(monkeypatch, tmp_path):
    with pytest.warns(UserWarning, match=r"outside.py:\d+: this calls time.monotonic\. .* do not call it again"):
        poptorch.inferenceModel(clock(monkeypatch, tmp_path)[0])(torch.ones(2))


def test_poptorch_warns_of_a_changed_environment(monkeypatch, tmp_path):
    step, change = environment(monkeypatch, tmp_path)
    model = poptorch.inferenceModel(step)
    model(torch.ones(2))
    change()
    with pytest.warns(UserWarning, match="os.environ.* has changed since the model was compiled"):
        model(torch.ones(2))


@pytest.mark.filterwarnings("error")
def test_a_host_op_may_ask_what_it_likes(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.op = poptorch.CPU(lambda x: x * len(os.listdir(tmp_path)), "count")

        def forward(self, x):
            return self.op(x) + 1

    model = poptorch.inferenceModel(Model())
    for count in range(3):
        assert model(torch.ones(1)) == count + 1
        (tmp_path / str(count)).touch()
