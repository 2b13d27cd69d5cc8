import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from abele.backends.replay import as_function
from abele.errors import Untraceable
from abele.ir import RANDOM_KEY, TensorSpec
from abele.trace import inline, subtrace, trace


def traced(function, **slots):
    routine = trace(function, {name: TensorSpec.of(value) for name, value in slots.items()})
    slots[RANDOM_KEY] = torch.tensor([3, 0])
    return dict(zip(routine.writes, as_function(routine)(*(slots[name] for name in routine.reads)), strict=True))


def write_through_views(x):
    y = x * 2
    column = y[:, 1]
    y.t()[2] += 5
    y[1:].mul_(y[0].clone())
    return y + column.sum()


def rotate_in_place(x):
    y = x.clone()
    y.t_()
    y.unsqueeze_(0)
    return y.relu_()[0, ::2]


def index_and_fill(x):
    y = torch.zeros(3, 4)
    y[torch.tensor([0, 2])] = x[:2]
    y[y > 0] = 3.0
    return y * int(torch.arange(4).sum()) + x


LSTM, ENCODER = torch.nn.LSTM(4, 5), torch.nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)


@pytest.mark.parametrize(
    "function", [write_through_views, rotate_in_place, index_and_fill, lambda x: LSTM(x)[0], ENCODER]
)
def test_values_and_gradients_match_eager(function):
    def step(slots):
        x = slots["x"].requires_grad_()
        y = function(x)
        return {"y": y, "dx": torch.autograd.grad(y.sin().sum(), x)[0]}

    x = torch.randn(3, 4)
    torch.testing.assert_close(traced(step, x=x.clone()), step({"x": x.clone()}))


def test_a_slot_changed_in_place_is_written():
    x, mean, variance = torch.randn(8, 3), torch.zeros(3), torch.ones(3)
    got = traced(lambda s: {"y": F.batch_norm(s["x"], s["m"], s["v"], training=True)}, x=x, m=mean, v=variance)
    assert not mean.any()
    torch.testing.assert_close(got, {"y": F.batch_norm(x, mean, variance, training=True), "m": mean, "v": variance})


def test_out_arguments():
    x = torch.randn(5)
    got = traced(lambda s: {"y": torch.add(s["x"], 1, out=torch.empty(0))}, x=x)
    torch.testing.assert_close(got["y"], x + 1)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: torch.tensor(x.numpy()),
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: x if x.sum() > 0 else -x,
    ],
)
def test_a_value_is_never_frozen(read):
    with pytest.raises(Untraceable, match=r"test_trace\.py:\d+"):
        traced(lambda s: {"y": read(s["x"])}, x=torch.randn(4))


def test_checkpoint_redraws_the_same_mask():
    def step(slots):
        x = slots["x"].requires_grad_()
        y = checkpoint(F.dropout, x, use_reentrant=False)
        return {"y": y, "dx": torch.autograd.grad(y.sum(), x)[0], "other": F.dropout(x), "normal": torch.randn(9999)}

    got = traced(step, x=torch.ones(9999))
    assert torch.equal(got["y"], got["dx"])
    assert abs(got["y"].mean() - 1) < 0.05 and abs((got["y"] == got["other"]).float().mean() - 0.5) < 0.03
    assert abs(got["normal"].std() - 1) < 0.05
    assert got[RANDOM_KEY].tolist() == [3, 1]


def test_subtrace_lifts_what_it_closes_over():
    def step(slots):
        scale = slots["x"].t() + 1
        body, captured = subtrace(lambda a: [a @ scale], [slots["x"]])
        return {"y": inline(body, {"argument/0": slots["x"] * 2, **captured})["result/0"]}

    x = torch.randn(2, 3)
    torch.testing.assert_close(traced(step, x=x)["y"], x * 2 @ (x.t() + 1))
