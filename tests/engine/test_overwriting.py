"""Replay writes over large operands that nothing else needs, and over no others."""

import pytest
import torch
from poptorch_models import Apply
from torch.testing import assert_close

import abele
import poptorch

PASSES = {
    "a chain": lambda m, x, rows: (x * (x + 1) - m.table).relu() / 3,
    "an operand that is used again": lambda m, x, rows: (y := x * 2).add(1) * y,
    "an operand with a view": lambda m, x, rows: (y := x * 2).t().sum(0, keepdim=True).t() + (y + 1),
    "an operand that is returned": lambda m, x, rows: (y := x + m.table, y * 3),
    "one operand twice": lambda m, x, rows: (y := x + 1) * y,
    "rows that are left out": lambda m, x, rows: torch.where(rows[:, None], x / 0, x.new_zeros(())),
}


@pytest.mark.parametrize("name", PASSES)
def test_results_inputs_and_constants_are_eagers(name):
    module, x, rows = Apply(PASSES[name], table=torch.randn(256)), torch.randn(300, 256), torch.rand(300) < 0.5
    run = abele.configure(poptorch.inferenceModel(module), backend="replay")
    for given in (x, x + 1, x + 2):
        before, expected = given.clone(), module(given, rows)
        assert_close(run(given, rows), expected)
        assert torch.equal(given, before)
    assert abele.report(run).backend == "replay"
