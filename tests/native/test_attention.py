"""Fused attention against the formula in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from tracing import Compiled, assert_as_eager, execute, record, targets, traced, with_gradients

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def formula(q, k, v, mask=None, causal=False, kept=1):
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT / q.shape[-1] ** 0.5
    if causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    blind = scores.isneginf().all(-1, keepdim=True)
    return ((scores.masked_fill(blind, 0).softmax(-1) * ~blind * kept) @ v).to(q.dtype)


def mask_of(kind, queries, keys):
    rows, columns = torch.arange(queries)[:, None], torch.arange(keys)
    return {
        "random": torch.rand(2, 1, queries, keys) > (rows % 5 == 4) * 0.7 + 0.3,
        "window": (columns - rows * keys // queries).abs() < 20,
        "padding": columns < torch.tensor([keys, keys // 3]).view(2, 1, 1, 1),
        "added": torch.randn(1, 4, queries, keys) * 3,
    }.get(kind)


def check(queries, keys, size, shared, kind, batch=2):
    mask, causal = mask_of(kind, queries, keys), kind == "causal"
    mask = mask[-batch:] if mask is not None and mask.dim() == 4 else mask
    args = torch.randn(batch, 4, queries, size), *torch.randn(2, batch, shared, keys, size)
    ours = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, mask, is_causal=causal, enable_gqa=True))
    assert_as_eager(ours, *args, reference=with_gradients(lambda *x: formula(*x, mask, causal)), **CLOSE)


@settings(max_examples=10)
@given(
    st.sampled_from([1, 3, 4, 23, 49, 64, 261]),
    st.sampled_from([1, 7, 64, 77, 300, 531]),
    st.sampled_from([1, 10, 24, 64, 136]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["none", "causal", "random", "window", "padding", "added"]),
)
def test_shapes_and_masks(queries, keys, size, shared, kind):
    check(queries, keys, size, shared, kind)


@pytest.mark.parametrize(
    ("queries", "kind"), [(1, "padding"), (3, "window"), (6, "random"), (9, "causal"), (2, "none")]
)
def test_few_queries_share_out_the_keys(queries, kind):
    """Some parts of the keys are wholly hidden, and some queries see none."""
    check(queries, 531, 24, 2, kind, batch=1)


@pytest.mark.parametrize("case", [(301, 301, 20, 2, "causal"), (1, 290, 64, 4, "padding")])
def test_every_width_on_two_threads(every_width, threads, case):
    check(*case)


@pytest.mark.parametrize("kind", ["causal", "random"])
def test_dropout_has_the_gradient_of_the_mask_that_it_drew(backend, kind):
    mask, causal = mask_of(kind, 35, 70), kind == "causal"
    q, k, v = torch.randn(2, 4, 35, 70), *torch.randn(2, 2, 2, 70, 70)

    def attend(*x):
        return F.scaled_dot_product_attention(*x, mask, 0.25, causal, enable_gqa=True)

    routine = record(with_gradients(attend), q, k, v)
    assert "dropped_attention_backward" in targets(routine)
    kept = (execute(routine, q, k, torch.eye(70).expand_as(v).contiguous())[0] != 0) / 0.75
    seen = formula(q, k, torch.eye(70).expand_as(v), mask, causal) != 0
    assert kept[seen].mean() == pytest.approx(1, abs=0.03)
    expected = with_gradients(lambda *x: formula(*x, mask, causal, kept))(q, k, v)
    torch.testing.assert_close(execute(routine, q, k, v), expected, **CLOSE)


@pytest.mark.parametrize("can_redispatch", [False, True])
def test_attention_is_caught_without_a_patch(can_redispatch, monkeypatch):
    if not can_redispatch:
        monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    layer, imported = torch.nn.MultiheadAttention(8, 2, 0.5).requires_grad_(False), F.scaled_dot_product_attention

    def attend(x):
        assert F.scaled_dot_product_attention is imported
        x = layer(x, x, x, need_weights=False)[0][None]
        return imported(x, x, x, dropout_p=0.1)

    def gradients(x):
        x = x.detach().requires_grad_()
        checkpoint(attend, x, use_reentrant=False).sum().backward()
        return x.grad, *torch.autograd.grad(checkpoint(attend, x, use_reentrant=False).sum(), x)

    text = str(record(gradients, torch.randn(9, 2, 8)))
    assert text.count("abele.dropped_attention_backward(") == 4 and "softmax" not in text


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(reentrant):
    layer = torch.nn.MultiheadAttention(8, 2, 0.5).requires_grad_(False)

    def gradient(x, wrap):
        x = x.detach().requires_grad_()
        wrap(lambda x: layer(x, x, x, need_weights=False)[0], x).square().sum().backward()
        return x.grad

    x = torch.randn(9, 2, 8)
    again = traced(lambda x: gradient(x, lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), x)
    torch.testing.assert_close(again, traced(lambda x: gradient(x, lambda f, x: f(x)), x), **CLOSE)


def test_a_gradient_through_dropout_has_a_gradient():
    def penalty(attend):
        def run(x):
            (slope,) = torch.autograd.grad(attend(x).square().sum(), x, create_graph=True)
            return slope

        return with_gradients(run)

    ours = penalty(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=1e-9))
    assert_as_eager(ours, torch.randn(1, 2, 5, 4), reference=penalty(lambda x: formula(x, x, x)), **CLOSE)


def test_a_nan_reaches_the_queries_that_see_it():
    q, k, v = torch.randn(3, 1, 1, 40, 8)
    k[0, 0, 21, 3] = torch.nan
    (result,) = traced(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), q, k, v)
    assert result[0, 0].isnan().all(-1).tolist() == [False] * 21 + [True] * 19


def test_scratch_memory_is_linear_in_the_length():
    def scratch(length):
        attend = with_gradients(lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.1, True))
        return sum(Compiled(record(attend, torch.empty(1, 6, length, 64))).executable().memory.values())

    assert 9 < scratch(20480) / scratch(2048) < 11


@pytest.mark.parametrize("queries", [1, 30])
def test_layers_share_a_long_mask_and_stop_where_it_ends(queries):
    def layers(query, key, lengths):
        mask = (torch.arange(1100) < lengths + torch.arange(queries)[:, None]) & (torch.arange(1100) > 2)
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(query, key, key, mask), key, key, mask)

    args = torch.randn(4, 2, queries, 8), torch.randn(4, 2, 1100, 8), torch.tensor([0, 224, 225, 1100]).view(4, 1, 1, 1)
    assert_as_eager(layers, *args)
    assert Compiled(record(layers, *args)).stages["schedule"].count("max over [1100]") == 1
