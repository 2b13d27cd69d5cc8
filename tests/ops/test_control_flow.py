import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tracing import assert_as_eager, execute, record, targets, traced, with_gradients

from abele import ops
from abele.errors import AbeleError, Untraceable

FLAGS = [torch.tensor(True), torch.tensor([False])]
#: One count that is written out and one that stays a loop.
COUNTS = [2, 60]


def repeat(count, function, *carried):
    return ops.loop(lambda _, values: (None, function(*values), []), carried, count)[0]


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize("flag", FLAGS)
def test_branch_gradients_reach_outer_tensors_that_depend_on_each_other(flag, backend):
    def model(flag, x, w, choose=ops.cond):
        h = x @ w
        return choose(flag, lambda: [(h * x).tanh() @ w, x], lambda: [h.exp(), w * 2])

    def reference(*args):
        return model(*args, choose=lambda flag, then, otherwise: then() if flag else otherwise())

    assert_as_eager(
        with_gradients(model), flag, torch.randn(3, 3), torch.randn(3, 3), reference=with_gradients(reference)
    )


def test_only_the_chosen_branch_runs(capsys):
    def model(flag, x, index):
        return ops.cond(flag, lambda: [ops.print_tensor(x[index], "then")], lambda: [ops.print_tensor(x[:1], "else")])

    args = torch.tensor(False), torch.arange(3.0), torch.tensor([99])
    assert traced(model, *args)[0].tolist() == [0]
    assert capsys.readouterr().err == "else: [0.]\n"


def test_the_branch_not_taken_puts_no_nan_in_the_gradient():
    model = with_gradients(lambda flag, x: ops.cond(flag, lambda: [x.sqrt()], lambda: [-x]))
    assert traced(model, torch.tensor(False), torch.tensor([-1.0]))[1].isfinite().all()


@pytest.mark.parametrize("flag", FLAGS)
def test_branches_change_state_in_place(flag):
    def model(flag, a, b):
        (result,) = ops.cond(flag, lambda: [a.add_(1) * 2], lambda: [b[1:].mul_(3).sum() + a])
        return result, a + b

    assert_as_eager(model, flag, torch.randn(3), torch.randn(3))


def test_branches_must_agree():
    with pytest.raises(AbeleError, match=r"float32\[2\].*float32\[1\]"):
        record(lambda flag, x: ops.cond(flag, lambda: [x], lambda: [x[:1]]), FLAGS[0], torch.ones(2))


@pytest.mark.parametrize("count", COUNTS)
def test_recurrence_with_gradients(count, backend):
    def model(xs, h, w):
        def step(index, carried):
            new = (xs.index_select(0, index.view(1))[0] + carried[0] @ w).tanh()
            return None, [new], [new * 2]

        (last,), (outputs,) = ops.loop(step, [h @ w], count)
        return last, outputs

    def reference(xs, h, w):
        states = [h @ w]
        for x in xs:
            states.append((x + states[-1] @ w).tanh())
        return states[-1], torch.stack(states[1:]) * 2

    args = torch.randn(count, 2, 3), torch.randn(2, 3), torch.randn(3, 3) / 3
    assert_as_eager(with_gradients(model), *args, reference=with_gradients(reference), atol=1e-4, rtol=1e-4)


def test_a_long_loop_is_recorded_once():
    sizes = {
        len(targets(record(lambda x, n=n: repeat(n, lambda x: [x.sin()], x), torch.ones(2)))) for n in (10**3, 10**9)
    }
    assert len(sizes) == 1


@given(st.integers(0, 6), st.floats(0.5, 40), st.booleans())
def test_conditional_loop(count, limit, go):
    def model(x, count, go, limit):
        def step(_, carried):
            return carried[0].sum() < limit.detach(), [carried[0] * x], [carried[0]]

        (last,), (seen,) = ops.loop(step, [x], count, go, rows=6)
        return last, seen

    def reference(x, count, go, limit):
        last, seen = x, [x * 0] * 6
        for index in range(count):
            if go:
                go, last, seen[index] = last.sum() < limit, last * x, last
        return last, torch.stack(seen)

    args = torch.tensor([1.5, 2.0]), torch.tensor(count), torch.tensor(go), torch.tensor(limit)
    assert_as_eager(with_gradients(model), *args, reference=with_gradients(reference))
    torch.testing.assert_close(model(*args), reference(*args))


@pytest.mark.parametrize("count", COUNTS)
def test_nested_control_flow_keeps_custom_gradients(count):
    def model(x, w):
        def outer(x):
            (x,) = repeat(count, lambda x: [(x * w).sin()], x)
            return ops.cond(x.sum() > 0, lambda: [StraightThrough.apply(x * 5) * w], lambda: [x - w.detach()])

        return repeat(3, outer, x * w)

    assert_as_eager(with_gradients(model), torch.tensor([1.0, -0.2]), torch.tensor([1.3, 1.1]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", COUNTS)
def test_a_loop_updates_buffers_in_place(count):
    def model(x, steps):
        def step(x):
            steps.add_(1)
            return [(x + steps).sin()]

        return repeat(count, step, x)

    assert_as_eager(model, torch.randn(2), torch.tensor([3, 4]))
    assert_as_eager(with_gradients(model), torch.randn(2), torch.tensor([3, 4]))


@pytest.mark.parametrize("count", [4, 60])
def test_each_iteration_draws_anew_and_the_gradient_sees_the_same_draws(count):
    def model(x):
        x = x.detach().requires_grad_()
        (masked,) = ops.loop(lambda *_: (None, [], [torch.dropout(x, 0.5, True)]), [], count)[1]
        return masked, torch.autograd.grad(masked.sum(), x)[0]

    x = torch.ones(64)
    routine = record(model, x)
    masked, gradient = execute(routine, x)
    assert len(masked.unique(dim=0)) == count
    torch.testing.assert_close(gradient, masked.sum(0))
    assert not execute(routine, x, seed=1)[0].equal(masked)


def test_effects_in_a_body_happen_once_per_iteration(capsys):
    model = with_gradients(lambda x: repeat(60, lambda x: [ops.print_tensor(x.sin(), "x").cos()], x))
    traced(model, torch.ones(1))
    assert [line.split(":")[0] for line in capsys.readouterr().err.splitlines()] == ["x"] * 60 + ["x_gradient"] * 60


@pytest.mark.parametrize("body", [StraightThrough.apply, lambda outer: outer.mul_(2)])
def test_a_gradient_that_cannot_be_recorded_is_left_to_python(body):
    def model(flag, x):
        h = x * 2
        return ops.cond(flag, lambda: [body(h)], lambda: [h])

    with pytest.raises(Untraceable, match="outer tensor"):
        record(with_gradients(model), FLAGS[0], torch.ones(2))


def test_a_body_must_keep_its_shapes():
    with pytest.raises(AbeleError, match=r"takes \[float32\[2\]\] and returns \[float32\[4\]\]"):
        record(lambda x: repeat(3, lambda x: [x.repeat(2)], x), torch.ones(2))
