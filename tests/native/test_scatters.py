"""Gathers and scatters: every reduction, any number of threads, and what they keep in memory."""

import math
import re

import pytest
import torch
from tracing import assert_as_eager, with_gradients

import abele
import poptorch
from abele.backends.native import target

REDUCTIONS = ("sum", "mean", "prod", "amax", "amin")
pytestmark = pytest.mark.filterwarnings("ignore:.*(is in beta|reduce argument of torch.scatter)")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def stage(run, kind):
    return "\n".join(text for name, text in abele.stages(run).items() if kind in name)


@pytest.mark.parametrize("include_self", [False, True])
def test_every_reduction_and_its_gradient(include_self):
    def reductions(x, values, rows, elements):
        options, spread = {"include_self": include_self}, rows[:, None].expand(-1, 11)
        return [
            *(x.scatter_reduce(0, spread, values, how, **options) for how in REDUCTIONS),
            *(x.scatter_reduce(1, elements, values[:6, :9], how, **options) for how in ("mean", "amin")),
            *(x.t().index_reduce(1, rows, values.t(), how, **options) for how in ("mean", "amax")),
        ]

    # Whole numbers give ties and zeros. Some rows receive nothing.
    x, values = torch.randint(-2, 3, (7, 11)).float(), torch.randint(-2, 3, (13, 11)).float()
    assert_as_eager(with_gradients(reductions), x, values, torch.randint(5, (13,)), torch.randint(11, (6, 9)))


@pytest.mark.parametrize("width", [target.AVX512, target.AVX2, target.PORTABLE])
def test_extremes_of_integers_and_of_special_numbers(width, monkeypatch):
    def extremes(floats, integers, index):
        options = {"include_self": False}
        pairs = [(v, how) for v in (floats, integers, floats.double()) for how in ("amax", "amin")]
        compared = [op(v, v.flip(0)) for v in (integers, floats.double()) for op in (torch.lt, torch.ge, torch.ne)]
        product = floats.scatter(0, index, 2.0, reduce="multiply")
        return [product, *compared, *(v[:9].scatter_reduce(0, index, v, how, **options) for v, how in pairs)]

    monkeypatch.setattr(target, "host", lambda: width)
    floats = torch.tensor([math.nan, 1, -math.inf, -math.inf, 2, math.nan, math.inf, *range(12)])
    integers = torch.randint(-3, 4, (19,)) * 2**40 + torch.randint(2, (19,))
    assert_as_eager(extremes, floats, integers, torch.arange(19) // 2 % 8)


def test_threads_share_scatters_and_do_not_change_them(threads):
    def scatters(x, edges, elements):
        source, sink = edges
        messages = x[source] * x[sink]
        return (
            x.index_add(0, sink, messages),
            x.scatter_reduce(0, sink[:, None].expand_as(messages), messages, "amax"),
            x.index_put((sink,), messages),
            x.view(2, -1, 44).index_add(1, sink // 2, messages.expand(2, -1, -1)),
            x.scatter_add(1, elements, x),
        )

    # Most edges go to a few nodes.
    inputs = torch.randn(3000, 44), (torch.rand(2, 5003) ** 4 * 3000).long(), torch.randint(44, (3000, 44))
    threads(1)
    run, expected = poptorch.inferenceModel(Calling(scatters)), scatters(*inputs)
    for team in (1, 2, 3, 7):
        threads(team)
        torch.testing.assert_close(run(*inputs), expected, rtol=0, atol=0)
    assert "call " not in stage(run, "schedule") and stage(run, "C++").count("count += ") == 4


def test_attention_stores_nothing_of_edges_by_features():
    def attend(x, edges):
        (source, sink), zeros = edges, x.new_zeros(len(x))
        near = x.index_select(0, source)
        scores = (near * x.index_select(0, sink)).sum(1) / 24
        scores = (scores - zeros.scatter_reduce(0, sink, scores.detach(), "amax", include_self=False)[sink]).exp()
        shares = scores / zeros.index_add(0, sink, scores)[sink]
        return torch.zeros_like(x).index_add(0, sink, near * shares[:, None])

    class Model(torch.nn.Linear):
        def forward(self, x, edges):
            return poptorch.identity_loss(attend(super().forward(x), edges).square(), "mean")

    model, inputs = Model(24, 24), (torch.randn(50, 24), torch.randint(50, (2, 401)))
    expected = model.weight - torch.autograd.grad(model(*inputs), model.weight)[0]
    train = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))
    train(*inputs)
    torch.testing.assert_close(model.weight, expected)
    # A scatter reads what it writes.
    over_edges = re.findall(r"(.*) = loops \[401, 24\].*\((.*)\)", stage(train, "schedule"))
    assert over_edges and all(written.strip() in read.split(", ") for written, read in over_edges)


def test_repeated_index_arithmetic_is_done_once():
    def degrees(edges):
        counts = [torch.zeros(9).index_add(0, edges[row], torch.ones(31)) for row in (0, 1, 0, 1)]
        return *counts, edges * 1, edges * 1.0, edges * 0.0, 1 / (edges * -0.0), torch.rand(9) == torch.rand(9)

    run, edges = poptorch.inferenceModel(Calling(degrees)), torch.randint(9, (2, 31))
    torch.testing.assert_close(run(edges), degrees(edges), check_dtype=False)
    assert stage(run, "schedule").count("check:") == 2
