"""Tensors inside arguments, tensors that share memory, and strides."""

import collections
import dataclasses
import types
import weakref

import pytest
import torch
from capture_oracle import infer_as_eager, is_compiled, train_as_eager, warned
from poptorch_models import Apply, options
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import abele
import poptorch


class Encoding(collections.UserDict):
    """Like a tokenizer's result, it keeps something of its own for each batch."""

    def __init__(self, x):
        super().__init__(x=x)
        self._offsets = [object()]


class ReadOnly(collections.abc.Mapping):
    def __init__(self, x):
        self._items = {"x": x}

    __getitem__ = lambda self, key: self._items[key]  # noqa: E731
    __iter__ = lambda self: iter(self._items)  # noqa: E731
    __len__ = lambda self: 1  # noqa: E731


class Graph:
    """Its parts refer back to it."""

    def __init__(self, x):
        self.store = types.SimpleNamespace(x=x, parent=weakref.ref(self), owner=self)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


WRAPPERS = {
    "mapping": (Encoding, lambda batch: batch["x"]),
    "read-only mapping": (ReadOnly, lambda batch: batch["x"]),
    "proxy": (lambda x: types.MappingProxyType({"x": x}), lambda batch: batch["x"]),
    "deque": (lambda x: collections.deque([x]), lambda batch: batch[0]),
    "list-like": (lambda x: collections.UserList([x]), lambda batch: batch[0]),
    "slots": (Frozen, lambda batch: batch.x),
    "cycle": (Graph, lambda batch: batch.store.parent().store.owner.store.x),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_tensor_is_an_input(kind):
    wrap, unwrap = WRAPPERS[kind]
    run = poptorch.inferenceModel(lambda batch: unwrap(batch).mul_(2) + len(unwrap(batch)), options(2))
    with warned() as messages:
        for _ in range(3):
            x = torch.randn(4)
            batch = wrap(x.clone())
            assert_close(run(batch), 2 * x + 2)
            assert_close(unwrap(batch), 2 * x)
    assert is_compiled(run) and not messages
    with pytest.raises(poptorch.Error, match="Shape mismatch for batch"):
        run(wrap(torch.ones(6)))


def test_the_other_attributes_of_an_object_are_fixed():
    run = poptorch.inferenceModel(lambda batch: batch.x * batch.scale)
    batch = types.SimpleNamespace(x=torch.ones(1), scale=2)
    assert run(batch) == 2
    batch.scale = 3
    with pytest.raises(poptorch.Error, match="Value mismatch for batch.scale"):
        run(batch)


@pytest.mark.parametrize("as_python", [False, True])
def test_an_assignment_to_an_object_reaches_the_caller(as_python):
    def forward(x, cache):
        cache.total = cache.total + x + (as_python and 0 * x.sum().item())
        return x

    run, cache = poptorch.inferenceModel(forward, options(2)), types.SimpleNamespace(total=torch.zeros(2))
    with warned():
        for _ in range(3):
            run(torch.tensor([1.0, 2.0]), cache)
    assert cache.total.tolist() == [3, 6]


def test_an_assignment_to_a_dict_does_not_and_says_so():
    state = {"h": torch.zeros(1)}
    with pytest.warns(UserWarning, match="replaces a tensor in its argument state.h"):
        poptorch.inferenceModel(lambda state: state.update(h=state["h"] + 1) or state["h"])(state)
    assert state["h"] == 0


def test_an_empty_cache_that_fills_up():
    def forward(x, cache):
        cache.keys = x.clone() if cache.keys is None else torch.cat([cache.keys, x])
        return cache.keys.sum()

    run, cache = poptorch.inferenceModel(forward), types.SimpleNamespace(keys=None)
    with pytest.warns(UserWarning, match="runs as Python"):
        assert [run(torch.ones(2), cache).item() for _ in range(3)] == [2, 4, 6]


def test_a_module_as_an_argument_is_read_on_every_call(backend):
    teacher, x = nn.Linear(3, 2), torch.randn(4, 3)
    run = poptorch.inferenceModel(lambda x, module: module(x), options(2))
    for change in (lambda: None, lambda: teacher.weight.data.mul_(2), lambda: setattr(teacher, "bias", None)):
        change()
        assert_close(run(x, teacher), teacher(x))


def test_a_changed_setting_in_an_argument_is_not_ignored_in_silence():
    run, settings = poptorch.inferenceModel(lambda x, s: x * s.scale), types.SimpleNamespace(scale=2)
    run(torch.ones(1), settings)
    settings.scale = 3
    with pytest.warns(UserWarning, match="scale of an argument has changed"):
        run(torch.ones(1), settings)


def autoencode(m, x):
    return F.mse_loss(F.linear(m.encode(x).tanh(), m.back) + getattr(m, "shift", 0), x)


def transposed_parameter():
    encode = nn.Linear(3, 3)
    return Apply(autoencode, encode=encode, back=nn.Parameter(encode.weight.t()))


def same_layout():
    encode = nn.Linear(3, 3)
    return Apply(autoencode, encode=encode, back=nn.Parameter(encode.weight.data))


def overlapping_slices():
    flat, encode = torch.randn(15), nn.Linear(3, 3)
    encode.weight.data = flat[:9].view(3, 3)
    return Apply(autoencode, encode=encode, back=nn.Parameter(flat[6:].view(3, 3)), shift=flat[::5])


def held(view):
    def make():
        encode = nn.Linear(3, 3)
        return Apply(autoencode, encode=encode, back=view(encode.weight))

    return make


SHARING = {
    "transposed parameter": transposed_parameter,
    "same layout": same_layout,
    "overlapping slices": overlapping_slices,
    "buffer": held(lambda w: nn.Buffer(w.detach().t())),
    "frozen parameter": held(lambda w: nn.Parameter(w.t(), requires_grad=False)),
    "attribute": held(lambda w: w.data.t()),
    "attribute with a gradient": held(lambda w: w.t()),
    "expanded row": held(lambda w: nn.Buffer(w.detach()[0].expand(3, 3))),
}


@pytest.mark.parametrize("kind", SHARING)
def test_shared_memory_stays_shared_through_training(kind, backend):
    trainer, model, twin = train_as_eager(SHARING[kind], momentum=0.9, weight_decay=0.1)
    assert is_compiled(trainer)
    x = torch.randn(2, 3)
    assert_close(poptorch.inferenceModel(model)(x), twin(x).detach())


@pytest.mark.parametrize("kind", ["transposed parameter", "attribute", "attribute with a gradient"])
def test_shared_memory_in_a_pass_that_runs_as_python(kind):
    def make():
        module = SHARING[kind]()
        module.register_forward_pre_hook(lambda _, args: args[0] + 0 * args[0].sum().item())
        return module

    with warned():
        train_as_eager(make, torch.optim.AdamW)


@pytest.mark.parametrize("wrap", [nn.Buffer, lambda tensor: tensor])
def test_a_write_shows_through_a_view_that_is_held_elsewhere(wrap):
    def make():
        table = torch.zeros(3, 3)
        return Apply(lambda m, x: m.table[1:].add_(x) * m.column, table=nn.Buffer(table), column=wrap(table[:, 1]))

    assert is_compiled(infer_as_eager(make, iterations=2)[0])


def test_a_weight_from_a_list_is_trained_through_a_function():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return grad * w, (grad * x).sum(0)

    def make():
        w = nn.Parameter(torch.randn(3))
        return Apply(lambda m, x: F.mse_loss(Scale.apply(x * m.w, m.listed[0]), x), w=w, listed=[w])

    train_as_eager(make)


def test_inputs_that_share_memory_are_followed_from_call_to_call():
    def forward(a, b):
        a += 1
        return b * 1

    run = poptorch.inferenceModel(forward)
    for split in (lambda x: (x[:3], x[:3]), lambda x: (x[:3], x[3:]), lambda x: (x[:3], x[1:4])):
        ours, theirs = torch.arange(6.0), torch.arange(6.0)
        assert_close((run(*split(ours)), ours), (forward(*split(theirs)), theirs))


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
    "sliced": lambda x: torch.cat([x, x], 3)[..., :4],
}


def write_through(convert):
    def forward(x):
        y = x * 2
        convert(y).add_(1), convert(x).mul_(3)
        return y

    return forward


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1).as_strided((4, 6), (3, 1)).clone(),
        lambda x: x * x.is_contiguous() + x.stride(1),
        lambda x: F.conv2d(x, torch.ones(2, 3, 1, 1)).relu().as_strided((5,), (3,)) + 0,
        write_through(lambda x: x.reshape(-1)),
        write_through(lambda x: x.flatten(2)),
        write_through(torch.Tensor.contiguous),
    ],
)
def test_strides_are_eagers_and_may_change_between_calls(function):
    run = poptorch.inferenceModel(function)
    for lay_out in LAYOUTS.values():
        x = torch.randn(2, 3, 4, 4)
        ours, theirs = lay_out(x.clone()), lay_out(x.clone())
        assert_close((run(ours), ours), (function(theirs), theirs))
    assert is_compiled(run)


def test_a_pass_that_cannot_tell_layouts_apart_is_traced_once():
    traces = []
    run = poptorch.inferenceModel(lambda x: x.flatten(1).exp().relu_())
    with poptorch.registerPreCompileHook(lambda: traces.append(1)):
        for lay_out in (lambda x: x[:1].expand(2, -1, -1, -1), *LAYOUTS.values()):
            x = lay_out(torch.randn(2, 3, 4, 4))
            assert_close(run(x), x.flatten(1).exp())
    assert len(traces) == 1


def test_weights_and_constants_keep_their_strides():
    def make():
        forward = lambda m, x: x * (m.w.t().view(-1) + m.table.t().view(-1) + m.w.as_strided((6,), (1,))).view(2, 3)  # noqa: E731
        return Apply(forward, w=nn.Parameter(torch.randn(2, 3).t()), table=torch.randn(2, 3).t())

    assert is_compiled(infer_as_eager(make)[0])


def test_any_input_can_be_viewed_as_on_an_ipu():
    x = torch.randn(3, 2).t()
    assert_close(poptorch.inferenceModel(lambda x: x.view(-1))(x), x.reshape(-1))


def test_a_gradient_uses_the_value_that_was_later_overwritten(backend):
    class Model(torch.nn.Linear):
        def forward(self, x, in_place):
            hidden = super().forward(x).relu()
            hidden = hidden.sub_(0.5) if in_place else hidden - 0.5
            bounded = hidden.tanh()
            return poptorch.identity_loss(bounded.mul_(hidden) if in_place else bounded * hidden, "sum")

    model, x = Model(3, 4), torch.randn(5, 3)
    (expected,) = torch.autograd.grad(model(x, False), model.weight)
    before = model.weight.detach().clone()
    trainer = poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), lr=1.0))
    trainer(x, True)
    torch.testing.assert_close(before - model.weight, expected)
    assert abele.report(trainer).backend == backend
