import itertools
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tracing import assert_as_eager, execute, record, targets, traced, with_gradients

from abele import ops
from abele.errors import AbeleError
from abele.ir import TensorSpec, spec_of


@given(st.integers(-2, 1), st.integers(0, 3), st.integers(1, 4), st.integers(1, 3))
def test_dynamic_slice_and_update(dim, start, size, step):
    def model(x, start):
        piece = ops.dynamic_slice(x, dim, start, size) * 2
        return ops.dynamic_slice(x, dim, start, size, step), ops.dynamic_update(x, piece, dim, start)

    def reference(x, _):
        piece = x.narrow(dim, start, size)
        return piece[::step] if dim % 2 == 0 else piece[:, ::step], x.slice_scatter(piece * 2, dim, start, start + size)

    args = torch.randn(7, 8), torch.tensor([start], dtype=torch.int32)
    assert_as_eager(with_gradients(model), *args, reference=with_gradients(reference))


@pytest.mark.parametrize(
    "model", [lambda x, at: ops.dynamic_slice(x, 0, at, 2), lambda x, at: ops.dynamic_update(x, x[:2], 0, at)]
)
def test_a_start_out_of_range_is_an_error(model, backend):
    for start in (-1, 3):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            traced(model, torch.ones(4), torch.tensor(start))


@given(st.integers(0, 4), st.integers(0, 2))
def test_ctc_search_finds_the_exact_best_when_the_beam_is_wide(length, blank):
    log_probs = torch.randn(4, 1, 3, dtype=torch.float64).log_softmax(2)
    exact = defaultdict(float)
    for path in itertools.product(range(3), repeat=length):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        exact[labels] += log_probs[range(length), 0, list(path)].sum().exp().item()
    best = sorted(exact, key=exact.get, reverse=True)[:3]
    model = lambda *args: ops.ctc_beam_search(*args, blank, 100, 3)  # noqa: E731
    scores, lengths, labels = (result[0] for result in traced(model, log_probs, torch.tensor([length])))
    assert [tuple(labels[rank, : lengths[rank]].tolist()) for rank in range(len(best))] == best
    assert scores.exp().tolist() == pytest.approx([exact[path] for path in best] + [0] * (3 - len(best)))


def test_printing(capsys):
    style = ops.PrintStyle(4, 1, 80, 2, "fixed", ", ", "(", ")")
    model = lambda x: torch.autograd.grad(ops.print_tensor(x.requires_grad_(), "a[0]", style).sum(), x)  # noqa: E731
    traced(model, torch.arange(5.0) / 3)
    assert capsys.readouterr().err == "a[0]: (0.00, ..., 1.33)\na[0]_gradient: (1.00, ..., 1.00)\n"


def test_host_calls_run_in_order_on_copies_even_if_unused(backend):
    seen = []

    def note(x):
        seen.append(x.tolist())
        return x.zero_()

    def model(x):
        for _ in range(2):
            ops.host_call(note, [x], "note")
        ops.host_call(note, [x + 1], "note")
        return x * 2

    routine = record(model, torch.ones(1))
    seen.clear()
    assert execute(routine, torch.tensor([3.0]))[0].tolist() == [6]
    assert seen == [[3], [3], [4]]


def test_a_failed_check_stops_the_run():
    model = lambda x: (ops.check(x > 0, "not positive"), x)[1]  # noqa: E731
    assert traced(model, torch.ones(2))[0].tolist() == [1, 1]
    with pytest.raises(AbeleError, match="not positive"):
        traced(model, torch.tensor([1.0, 0.0]))


def peak_elements(routine):
    last_use = {source: node for node in routine.graph.nodes for source in node.all_input_nodes}
    live, peak = {}, 0
    for node in routine.graph.nodes:
        if node.op == "call_function" and isinstance(spec_of(node), TensorSpec):
            live[node] = spec_of(node).numel
        peak = max(peak, sum(live.values()))
        live = {other: size for other, size in live.items() if last_use.get(other) is not node}
    return peak


def deep_model(mark):
    def model(x, w, mean, variance):
        for _ in range(5):
            for _ in range(5):
                x = torch.dropout((x @ w).tanh(), 0.1, True)
            x = mark(torch.nn.functional.batch_norm(x, mean.detach(), variance.detach(), training=True))
        return x

    return with_gradients(model)


def test_checkpoints_save_memory_and_change_no_result():
    args = torch.randn(256, 4), torch.randn(4, 4), torch.zeros(4), torch.ones(4)
    plain, marked = (record(deep_model(mark), *args) for mark in (lambda x: x, ops.checkpoint))
    assert peak_elements(marked) < 0.4 * peak_elements(plain)
    assert not any("checkpoint" in name for name in targets(marked))
    ours, theirs = ([x.clone() for x in args] for _ in range(2))
    torch.testing.assert_close([execute(marked, *ours), ours], [execute(plain, *theirs), theirs], rtol=0, atol=0)
