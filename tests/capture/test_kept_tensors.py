"""Tensors that a forward pass leaves behind, for its next run or for its caller."""

import collections
import copy
import functools
import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from capture_oracle import infer_as_eager, is_compiled, line_of, pair, train_as_eager, warned
from poptorch_models import Apply, options
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch


class Box:
    def __init__(self, value=None):
        self.value = value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def attribute(m, x):
    m.h = 0.5 * m.h + x
    return m.h


def in_place(m, x):
    m.h += x
    return m.h * 2


def through_data(m, x):
    m.h.data.mul_(0.5).add_(x)
    return m.h + 0


def lazily(m, x):
    if m.h is None:
        m.h = torch.zeros_like(x)
    return attribute(m, x)


def lazily_in_place(m, x):
    if not hasattr(m, "h"):
        m.h = torch.ones(2, 3)
    return in_place(m, x)


def by_flag(m, x):
    if not m.ready:
        m.h, m.ready = torch.ones(2, 3), True
    return attribute(m, x)


def from_the_first_input(m, x):
    m.h = x.clone() if m.h is None else 0.9 * m.h + 0.1 * x
    return m.h


def boxed(m, x):
    m.box.value = m.box.value.tanh() + x
    return m.box.value


def boxed_anew(m, x):
    m.box = Box(x + (m.box.value if m.box else torch.zeros(2, 3)))
    return m.box.value


def tabled(m, x):
    m.table["h"] = m.table["h"] + x
    m.table["rows"][1] = m.table["rows"][1] - x
    return m.table["h"] * m.table["rows"][1]


def shifting(m, x):
    out = m.older - m.old
    m.older, m.old = m.old, x + 0
    return out


def windowed(m, x):
    m.window.append(x + 0)
    return sum(m.window)


def growing(m, x):
    m.h = torch.cat([m.h, x])
    return m.h[-2:] + m.h.sum(0)


def counting_in_a_tensor(m, x):
    m.h = m.h + 1
    return x * m.h


def counting_in_python(m, x):
    m.h[m.at % 2] = x[0]
    m.at += 1
    return m.h + 0


def recurrent(m, x):
    out, m.h = m.lstm(x[None], m.h)
    return out[0]


def in_a_closure():
    total = torch.zeros(2, 3)

    def forward(m, x):
        nonlocal total
        total = total + x
        return total

    return Apply(forward)


def on_the_class():
    class Shared(nn.Module):
        total = torch.zeros(2, 3)

        def forward(self, x):
            Shared.total = Shared.total + x
            return Shared.total

    return Shared()


TOTALS = {}


def in_a_global(m, x):
    TOTALS[m.key] = TOTALS[m.key] + x
    return TOTALS[m.key]


def with_a_global():
    TOTALS[key := len(TOTALS)] = torch.zeros(2, 3)
    return Apply(in_a_global, key=key)


def zeros():
    return torch.zeros(2, 3)


STATEFUL = {
    "attribute": (True, lambda: Apply(attribute, h=zeros())),
    "attribute of a submodule": (True, lambda: nn.Sequential(Apply(attribute, h=zeros()), nn.Tanh())),
    "buffer": (True, lambda: Apply(attribute, h=nn.Buffer(zeros()))),
    "buffer that takes its shape": (True, lambda: Apply(attribute, h=nn.Buffer(torch.zeros(1)))),
    "in place": (True, lambda: Apply(in_place, h=zeros())),
    "through data": (True, lambda: Apply(through_data, h=zeros())),
    "made lazily": (True, lambda: Apply(lazily, h=None)),
    "made lazily, then in place": (True, lambda: Apply(lazily_in_place)),
    "made under a flag": (True, lambda: Apply(by_flag, h=zeros(), ready=False)),
    "object": (True, lambda: Apply(boxed, box=Box(zeros()))),
    "object with slots": (True, lambda: Apply(boxed, box=Slotted(zeros()))),
    "namespace": (True, lambda: Apply(boxed, box=types.SimpleNamespace(value=zeros()))),
    "new object": (True, lambda: Apply(boxed_anew, box=None)),
    "dict and list": (True, lambda: Apply(tabled, table={"h": zeros(), "rows": [zeros(), zeros()]})),
    "shift register": (True, lambda: Apply(shifting, old=zeros(), older=zeros() + 1)),
    "full deque": (True, lambda: Apply(windowed, window=collections.deque([zeros(), zeros() + 1], 2))),
    "counter in a tensor": (True, lambda: Apply(counting_in_a_tensor, h=torch.tensor(0))),
    "LSTM": (True, lambda: Apply(recurrent, lstm=nn.LSTM(3, 3), h=None)),
    "closure": (True, in_a_closure),
    "class attribute": (True, on_the_class),
    "global": (True, with_a_global),
    "started by the first input": (False, lambda: Apply(from_the_first_input, h=None)),
    "filling deque": (False, lambda: Apply(windowed, window=collections.deque([], 3))),
    "growing list": (False, lambda: Apply(windowed, window=[])),
    "growing tensor": (False, lambda: Apply(growing, h=torch.zeros(0, 3))),
    "growing buffer": (False, lambda: Apply(growing, h=nn.Buffer(torch.zeros(0, 3)))),
    "position in Python": (False, lambda: Apply(counting_in_python, h=zeros(), at=0)),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_state_has_eagers_values(kind):
    compiled, make = STATEFUL[kind]
    with warned() as messages:
        run, model, twin = infer_as_eager(make, iterations=2)
    assert is_compiled(run) == compiled and len(messages) == (not compiled)
    assert all(__file__ in message for message in messages)
    x = torch.randn(2, 3)
    with torch.no_grad(), warned():
        assert_close(model(x), twin(x))
        assert_close(poptorch.inferenceModel(model)(x), twin(x))


@pytest.mark.parametrize("kind", ["attribute", "buffer", "in place", "made lazily", "LSTM"])
def test_state_in_native_code(kind, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")
    infer_as_eager(STATEFUL[kind][1], iterations=3)


@pytest.mark.parametrize("as_python", [False, True])
@pytest.mark.parametrize(
    ("kind", "reset"),
    [
        ("attribute", lambda m: setattr(m, "h", torch.ones(2, 3))),
        ("attribute", lambda m: setattr(m, "h", torch.ones(1))),
        ("attribute", lambda m: m.h.data.zero_()),
        ("buffer", lambda m: setattr(m, "h", torch.ones(2, 3))),
        ("buffer", lambda m: setattr(m, "h", torch.ones(3))),
        ("in place", lambda m: m.h.zero_()),
        ("in place", lambda m: setattr(m, "h", torch.ones(2, 3))),
        ("made lazily", lambda m: setattr(m, "h", None)),
        ("made lazily, then in place", lambda m: delattr(m, "h")),
        ("made under a flag", lambda m: setattr(m, "ready", False)),
        ("object", lambda m: setattr(m, "box", Box(torch.ones(2, 3)))),
        ("LSTM", lambda m: setattr(m, "h", None)),
    ],
)
def test_the_host_may_reset_state_between_calls(kind, reset, as_python):
    def make():
        module = STATEFUL[kind][1]()
        if as_python:
            module.register_forward_pre_hook(lambda _, args: args[0] + 0 * args[0].sum().item())
        return module

    with warned():
        run, _, _ = infer_as_eager(make, 6, between=lambda module, call: call in (2, 4) and reset(module))
    assert is_compiled(run) != as_python


def test_compiling_does_not_advance_state():
    model = Apply(attribute, h=zeros())
    run = poptorch.inferenceModel(model)
    run.compile(torch.ones(2, 3))
    assert not model.h.any()
    assert_close(run(torch.ones(2, 3)), torch.ones(2, 3))


def carry(m, x):
    h = m.cell(x, m.h)
    m.h = h.detach()
    return F.mse_loss(h, x)


def test_training_with_a_carried_hidden_state(backend):
    trainer, model, twin = train_as_eager(lambda: Apply(carry, cell=nn.GRUCell(3, 3), h=None), momentum=0.9)
    assert is_compiled(trainer)
    assert_close(model.h, twin.h)


def test_a_saved_trainer_goes_on_with_its_state(tmp_path):
    model, x = Apply(carry, cell=nn.GRUCell(3, 3), h=None), torch.randn(2, 3)
    trainer = poptorch.trainingModel(model, optimizer=poptorch.optim.Adam(model.parameters()))
    trainer(x)
    trainer.save(tmp_path / "model")
    loaded = poptorch.load(tmp_path / "model")
    assert_close([loaded(x), loaded(x)], [trainer(x), trainer(x)])


def test_state_survives_a_change_in_what_is_trained():
    model, twin = pair(lambda: Apply(carry, cell=nn.GRUCell(3, 3), h=None))
    trainer, x = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0)), torch.randn(2, 3)
    assert_close(trainer(x), twin(x).detach())
    trainer.setOptimizer(torch.optim.SGD([model.cell.bias_hh], lr=0))
    assert_close([trainer(x), trainer(x)], [twin(x).detach(), twin(x).detach()])


@pytest.mark.parametrize("as_python", [False, True])
def test_each_replica_has_its_own_reassigned_buffer(as_python):
    model = Apply(lambda m, x: attribute(m, x + (as_python and 0 * x.sum().item())), h=nn.Buffer(torch.zeros(1)))
    run = poptorch.inferenceModel(model, options(replicas=2).broadcastBuffers(False))
    with warned():
        assert [run(torch.tensor([2.0, 4.0])).tolist() for _ in range(2)] == [[2, 4], [3, 6]]


def test_replicas_share_a_plain_attribute_in_turn():
    run = poptorch.inferenceModel(Apply(attribute, h=torch.zeros(1)), options(replicas=2))
    with pytest.warns(UserWarning, match="replicas share self.h"):
        assert run(torch.tensor([2.0, 4.0])).tolist() == [2, 5]


class Neuron(nn.Module):
    """Its buffer starts empty, and takes the shape of the first input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(0), persistent=False)
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, x):
        self.level = torch.zeros_like(self.level)
        for _ in range(3):
            if self.level.shape != x.shape:
                self.level = torch.zeros_like(x)
            self.level = 0.5 * self.level + x * self.gain
        return F.mse_loss(self.level, x)


def test_a_buffer_used_as_scratch(backend):
    with warned() as messages:
        trainer, model, twin = train_as_eager(Neuron)
    assert is_compiled(trainer) and not messages
    assert_close(model.level, twin.level.detach())


@pytest.mark.parametrize("where", ["dict", "attribute", "buffer", "lru_cache", "closure"])
def test_a_memoised_table_is_a_real_constant(where):
    cached, table = functools.lru_cache(lambda n: torch.arange(n) + 1.0), {}

    def forward(m, x):
        if where == "buffer" and not hasattr(m, "ramp"):
            m.register_buffer("ramp", torch.arange(3) + 1.0)
        if where == "attribute" and not hasattr(m, "ramp"):
            m.ramp = torch.arange(3) + 1.0
        holder = m.tables if where == "dict" else table
        if where in ("dict", "closure") and 3 not in holder:
            holder[3] = torch.arange(3) + 1.0
        ramp = cached(3) if where == "lru_cache" else holder[3] if holder else m.ramp
        return x * ramp[: 3 if where == "buffer" else int(ramp[-1])]

    model = Apply(forward, tables={})
    with warned() as messages:
        for run in (poptorch.inferenceModel(model), poptorch.inferenceModel(model), model):
            out = run(torch.ones(3))
            assert type(out) is torch.Tensor and out.tolist() == [1, 2, 3]
    assert not messages


def test_a_table_memoised_from_weights_stays_compiled():
    def forward(m, x):
        if "scale" not in m.tables:
            m.tables["scale"] = m.w.exp()
        return x * m.tables["scale"]

    run, _, _ = infer_as_eager(lambda: Apply(forward, w=nn.Parameter(torch.randn(3)), tables={}))
    assert is_compiled(run)


def test_a_copy_of_the_first_weights_stays_as_it_was():
    def forward(m, x):
        if m.start is None:
            m.start = m.w.detach().clone()
        return F.mse_loss(x * m.w + m.start, x)

    assert is_compiled(train_as_eager(lambda: Apply(forward, w=nn.Parameter(torch.randn(3)), start=None))[0])


@pytest.mark.parametrize("as_python", [False, True])
def test_a_weight_that_the_pass_holds_on_to_is_trained(as_python):
    def forward(m, x):
        if not m.held:
            m.held.append(m.w)
        return F.mse_loss(x * m.held[0] + (as_python and 0 * x.sum().item()), x)

    with warned():
        train_as_eager(lambda: Apply(forward, w=nn.Parameter(torch.randn(3)), held=[]))


def test_what_a_pass_only_writes_follows_each_call(backend):
    def make():
        net, features = nn.Sequential(nn.Linear(3, 3), Apply(lambda m, x: setattr(m, "last", x.tanh()) or x)), {}
        net[0].register_forward_hook(lambda module, args, out: features.update(linear=out.detach()))
        net.features = features
        return net

    with warned() as messages:
        run, model, twin = infer_as_eager(make, iterations=2, between=lambda module, _: module.features.clear())
    assert is_compiled(run) and not messages
    assert_close((model.features, model[1].last), (twin.features, twin[1].last))
    pickle.dumps(copy.deepcopy(model[1].last))


def test_a_gradient_that_a_hook_keeps():
    def forward(m, x):
        hidden = m.fc(x)
        hidden.register_hook(lambda grad: setattr(m, "seen", grad))
        return F.mse_loss(hidden, x)

    _, model, twin = train_as_eager(lambda: Apply(forward, fc=nn.Linear(3, 3)))
    assert_close(model.seen, twin.seen)


def test_an_append_happens_once_with_real_values():
    seen, x = [], torch.randn(2, 3)

    def forward(x):
        y = x.exp()
        seen.append(y)
        return y + 1

    run = poptorch.inferenceModel(forward)
    with warned() as messages:
        run(x), run(x + 1)
    assert is_compiled(run) and type(seen[0]) is torch.Tensor
    assert_close(seen, [x.exp()])
    assert len(messages) == 1 and messages[0].startswith(line_of(forward, "seen.append"))


def test_a_failed_trace_leaves_nothing_behind():
    ramp = functools.lru_cache(lambda: torch.arange(3.0))

    def forward(m, x):
        m.log.append(x + ramp())
        m.calls += 1
        return x @ x

    model = nn.Sequential(Apply(forward, log=[], calls=0))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        poptorch.inferenceModel(model)(torch.ones(2, 3))
    assert (model[0].log, model[0].calls, ramp().tolist()) == ([], 0, [0, 1, 2])


@pytest.mark.parametrize("as_python", [False, True])
def test_another_thread_sees_the_module_itself(as_python):
    layer, x, seen = nn.Linear(3, 3), torch.randn(2, 3), []

    def look():
        layer(x).sum().backward()
        seen.append((type(layer.weight), layer.state_dict()["bias"].tolist(), copy.deepcopy(layer)(x)))

    def forward(m, x):
        x = x + (as_python and 0 * x.sum().item())
        worker = threading.Thread(target=look)
        worker.start(), worker.join()
        return m.layer(x)

    with warned():
        assert_close(poptorch.inferenceModel(Apply(forward, layer=layer))(x), layer(x))
    assert seen and layer.weight.grad is not None
    for kind, bias, out in seen:
        assert kind is nn.Parameter and bias == layer.bias.tolist()
        assert_close(out, layer(x))
    assert type(vars(layer)["_parameters"]) is dict


def test_a_pass_that_hands_work_to_threads_runs_as_python():
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="another thread"):
        train_as_eager(lambda: Apply(lambda m, x: F.mse_loss(pool.submit(m.fc, x).result(), x), fc=nn.Linear(3, 3)))


def test_a_weight_that_only_the_first_run_rescales():
    class Rescaled(nn.Linear):
        is_rescaled = False

        def forward(self, x):
            if not self.is_rescaled:
                with torch.no_grad():
                    self.weight.div_(2)
                self.is_rescaled = True
            return super().forward(x)

    model, x = Rescaled(3, 2), torch.randn(3)
    expected, run = x @ model.weight.T / 2 + model.bias, poptorch.inferenceModel(model)
    with pytest.warns(UserWarning, match="first run differs"):
        torch.testing.assert_close([run(x) for _ in range(3)], [expected] * 3)


def test_a_kept_view_of_memory_that_is_changed_afterwards():
    def forward(m, x):
        y = x * 2
        m.row = y[1]
        return y.add_(1)

    model, x = Apply(forward), torch.randn(3, 2)
    run = poptorch.inferenceModel(model)
    assert_close((run(x), model.row), (x * 2 + 1, x[1] * 2 + 1))
    assert is_compiled(run)


def reading_the_layout(m, x):
    seen = (m.h * 1).as_strided((3, 3), (1, 3))
    m.h = m.turn(x + seen)
    return seen


@pytest.mark.filterwarnings("ignore:.*runs as Python")
@pytest.mark.parametrize("by_the_user", [False, True])
def test_a_buffer_that_is_assigned_another_layout_has_that(by_the_user):
    def make():
        module = Apply(reading_the_layout, turn=torch.Tensor.contiguous if by_the_user else torch.t)
        module.register_buffer("h", torch.randn(3, 3))
        return module

    def between(module, call):
        if by_the_user and call == 2:
            module.h = module.h.t()

    infer_as_eager(make, shape=(3, 3), between=between)
