"""Bad indices and failures."""

import pytest
import torch
import torch.nn.functional as F
from tracing import Compiled, record, traced

from abele.errors import AbeleError

FOLLOWERS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "scatter": lambda x, i: x.scatter_add(1, i[:, None], x),
    "index_put": lambda x, i: x.index_put((i,), x[:3], accumulate=True),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:3], i),
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_an_index_out_of_range_is_an_error_and_changes_no_state(name):
    def step(x, i):
        x.add_(1)
        return FOLLOWERS[name](x, i)

    x, i = torch.randn(5, 5), torch.tensor([4, 0, 4])
    expected = step(x.clone(), i)
    state = {"x0": x, "x1": i, "y0": torch.empty_like(expected)}
    bound, before = Compiled(record(step, x, i)).bind(state), x.clone()
    for bad in (5, -6, 2**31, 2**32 + 1, -(2**63)):
        i[1] = bad
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            bound.run({}, 1)
        assert torch.equal(x, before)
    i[1] = 0
    bound.run({}, 1)
    torch.testing.assert_close(state["y0"], expected)


def test_integer_division_by_zero_is_an_error():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        traced(torch.floor_divide, torch.tensor([1, 2]), torch.tensor([1, 0]))


def test_streams_are_checked_before_they_are_followed():
    bound = Compiled(record(torch.neg, torch.zeros(2, 3)), streamed=["x0", "y0"]).bind({})
    x, y = torch.randn(4, 2, 3), torch.zeros(4, 2, 3)
    for bad in (x[:3], x.double(), x.mT, torch.zeros(4, 3, 2).mT):
        with pytest.raises(AbeleError, match="x0 must"):
            bound.run({"x0": bad, "y0": y}, 4)
    bound.run({"x0": x, "y0": y}, 4)
    assert torch.equal(y, -x)


def test_frozen_slots_are_taken_up_on_refresh():
    x, weight, y = torch.randn(7, 40), torch.randn(50, 40), torch.empty(7, 50)
    routine = record(lambda x, w: F.linear(x, w.tanh()), x, weight)
    bound = Compiled(routine, frozen=["x1"]).bind({"x0": x, "x1": weight, "y0": y})
    for _ in range(2):
        bound.run({}, 1)
        torch.testing.assert_close(y, F.linear(x, weight.tanh()))
        weight.normal_()
        bound.refresh()
