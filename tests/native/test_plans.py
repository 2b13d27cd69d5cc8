"""A long routine compiles in pieces, and its plan is kept for as long as nothing that it depends on changes."""

from unittest import mock

import psutil
import pytest
import torch
from tracing import Compiled, record

import abele
from abele.backends.native import compiler, emit, plans, target, toolchain
from abele.backends.native.lowering import RULES
from abele.errors import CompileError

X, WEIGHT, ROWS = torch.linspace(-1, 1, 48).view(6, 8), torch.linspace(1, -1, 64).view(8, 8), torch.tensor([5, 0, 2])


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """Counts the routines that go through the stages. Here even a short one is kept."""
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(plans, "_LONG", 0)
    with mock.patch.object(compiler, "Unit", side_effect=compiler.Unit) as spy:
        yield spy


def function(factor=2.0, table=X):
    """It has a product, a constant, a check, and a call of torch's kernel."""
    return lambda x, weight, rows: torch.linalg.svdvals(((x * factor + table) @ weight)[rows])


def check(function, *args, **settings):
    compiled = Compiled(record(function, *args), **settings)
    result = torch.empty(3)
    compiled.bind({f"x{i}": x for i, x in enumerate(args)} | {"y0": result}).run({}, 1)
    torch.testing.assert_close(result, function(*args), rtol=1e-4, atol=1e-4)
    return compiled


def test_a_kept_plan_runs_raises_and_describes_itself(planned):
    first, second = (check(function(), x, WEIGHT, ROWS.clone(), frozen=["x1"]) for x in (X, X.cos()))
    assert planned.call_count == 1
    second.state["x2"][0] = 6
    with pytest.raises(IndexError):
        second.run({}, 1)
    assert second.stages == first.stages and "product" in second.stages["schedule"]


def test_any_change_is_planned_afresh(planned, monkeypatch):
    changes = [
        lambda: check(function(), X, WEIGHT, ROWS),
        lambda: check(function(factor=3.0), X, WEIGHT, ROWS),
        lambda: check(function(table=X.sin()), X, WEIGHT, ROWS),
        lambda: check(function(), X, WEIGHT[:, :5].contiguous(), ROWS),
        lambda: check(function(), X, WEIGHT, ROWS, frozen=["x1"]),
    ]
    for change in changes * 2:
        change()
    assert planned.call_count == len(changes)
    rule = RULES[torch.ops.aten.mm.default]
    patches = [
        mock.patch.object(target, "host", lambda: target.PORTABLE._replace(registers=12)),
        mock.patch.object(plans, "_own_source", lambda: "another release"),
        mock.patch.object(toolchain, "identity", lambda command: "another compiler"),
        mock.patch.dict(RULES, {torch.ops.aten.mm.default: lambda *args: rule(*args)}),
    ]
    for count, patch in enumerate(patches, len(changes) + 1):
        with patch:
            changes[0]()
        assert planned.call_count == count


def test_source_that_was_edited_after_the_import_has_no_key(monkeypatch):
    monkeypatch.setattr(abele, "_IMPORTED", 0)
    assert plans._own_source.__wrapped__() is None


@pytest.mark.parametrize("suffix", [".plan", ".so"])
def test_a_plan_needs_both_its_entries(planned, tmp_path, suffix):
    for count in (1, 2):
        check(function(), X, WEIGHT, ROWS)
        assert planned.call_count == count
        for entry in list(tmp_path.rglob("*" + suffix)):
            start = entry.read_bytes()[:500]
            entry.unlink()  # This process may have it mapped.
            entry.write_bytes(start)


def test_pieces_are_linked_into_one_library(planned, monkeypatch):
    monkeypatch.setattr(emit, "_PIECE", 1500)
    with mock.patch.object(toolchain, "_start", side_effect=toolchain._start) as started:
        check(lambda x, w: ((x @ w).tanh() @ w).softmax(1)[:3].amax(1), X, WEIGHT)
    assert sum("-c" in call.args[0] for call in started.call_args_list) > 1


def test_a_piece_that_fails_stops_the_others(tmp_path):
    endless = "constexpr long f(long n) { return n ? f(n - 1) + f(n - 1) : 1; } long x = f(60);"
    before = psutil.Process().children()
    with pytest.raises(CompileError, match="nonsense"), toolchain.Build() as build:
        build.add("nonsense")
        build.finish("", endless, tmp_path / "library.so")
    assert psutil.Process().children() == before
