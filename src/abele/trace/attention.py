"""Attention as primitives, for which each backend has kernels of its own.

With dropout, torch on a CPU would spell it as steps that each store every score.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from abele.ir import TensorSpec, primitive
from abele.ir.trees import map_leaves
from abele.torch_compat import cpu_attention
from abele.torch_compat.autograd import Context, in_a_transform
from abele.torch_compat.modes import run_body
from abele.torch_compat.schemas import fast_call, named_arguments
from abele.trace.random import random_source, uniform

_TORCHS = functional.scaled_dot_product_attention
#: A mode is off within a function that it has seen, and these may attend: a backward pass runs checkpoints again.
_CALLERS = (functional.multi_head_attention_forward, Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_FORWARD, _BACKWARD = fast_call(cpu_attention.FORWARD), fast_call(cpu_attention.BACKWARD)


def _result_specs(query: Tensor, *_: object) -> list[TensorSpec]:
    return [TensorSpec.of(query), TensorSpec(tuple(query.shape[:3]), torch.promote_types(query.dtype, torch.float32))]


def _in_rows(x: Tensor) -> Tensor:
    """Torch's kernels take the last axis to be contiguous, without looking."""
    return x if x.stride(-1) == 1 else x.contiguous()


@primitive(_result_specs, keeps=False, computes=True)
def attention(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None, scale: float | None
) -> list[Tensor]:
    """The result, and for each query the logarithm of the sum of exp(score)."""
    return list(_FORWARD(*map(_in_rows, (query, key, value)), 0.0, causal, attn_mask=mask, scale=scale))


@primitive(lambda grad, results, *operands: [TensorSpec.of(x) for x in operands[:3]], keeps=False, computes=True)
def attention_backward(
    grad: Tensor,
    results: list[Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    operands = map(_in_rows, (grad, query, key, value, results[0]))
    return list(_BACKWARD(*operands, results[1], 0.0, causal, attn_mask=mask, scale=scale))


def name_attention(graph: fx.Graph) -> None:
    """Put the primitives in place of the CPU's ops, which a trace meets and which earlier releases saved."""
    for op in (cpu_attention.FORWARD, cpu_attention.BACKWARD):
        for node in graph.find_nodes(op="call_function", target=op):
            given = named_arguments(op, node.args, node.kwargs)
            if not given["dropout_p"]:  # The CPU refuses any.
                operands = [given[name] for name in ("query", "key", "value", "is_causal", "attn_mask", "scale")]
                first = [given["grad_out"], [given["out"], given["logsumexp"]]] if "grad_out" in given else []
                with graph.inserting_before(node):
                    new = graph.call_function(attention_backward if first else attention, (*first, *operands))
                new.meta = node.meta
                node.replace_all_uses_with(new)
                graph.erase_node(node)


def _for_each_head(query: Tensor, x: Tensor) -> Tensor:
    group = query.shape[1] // x.shape[1]
    return x.float().repeat_interleave(group, 1) if group > 1 else x.float()


def _scores(query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """The scores less the highest of each row, and that."""
    scores = (query.float() * scale) @ _for_each_head(query, key).mT
    if mask is not None:
        scores = scores + mask
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    peak = scores.detach().amax(-1, keepdim=True)
    peak = peak.masked_fill(peak == -torch.inf, 0)
    return scores - peak, peak


def _weights(scores: Tensor) -> tuple[Tensor, Tensor]:
    powers = scores.exp()
    total = powers.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)  # A query that sees no key gives zeros.
    return powers / total, total


def _kept(seed: Tensor, site: int | None, chance: float, like: Tensor) -> Tensor:
    kept = seed if site is None else uniform(seed, site, list(like.shape)) < 1 - chance
    return kept * like.new_full((), 1 / (1 - chance))


def _specs(seed: Tensor, site: int | None, chance: float, query: Tensor, *_: object) -> list[TensorSpec]:
    return [TensorSpec.of(query), *[TensorSpec(tuple(query.shape[:3]), torch.float32)] * 2]


@primitive(_specs)
def dropped_attention(
    seed: Tensor,
    site: int | None,
    chance: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float,
) -> list[Tensor]:
    """The result, and for each query its highest score and the logarithm of the sum of exp(score - that).

    Without a `site`, `seed` is no key of a hash. It is a bool for each score, which says whether that is kept.
    """
    scores, peak = _scores(query, key, causal, mask, scale)
    weights, total = _weights(scores)
    result = (weights * _kept(seed, site, chance, weights)) @ _for_each_head(query, value)
    return [result.to(query.dtype), peak[..., 0], total[..., 0].log()]


@primitive(lambda grad, results, seed, site, chance, *operands: [TensorSpec.of(x) for x in operands[:3]])
def dropped_attention_backward(
    grad: Tensor, results: list[Tensor], seed: Tensor, site: int | None, chance: float, *operands: Any
) -> list[Tensor]:
    query, key, value, causal, mask, scale = operands
    weights = _weights(_scores(query, key, causal, mask, scale)[0])[0]
    dropped = weights * _kept(seed, site, chance, weights)
    slopes = dropped * (grad.float() @ _for_each_head(query, value).mT)
    slopes = slopes - weights * slopes.sum(-1, keepdim=True)
    by_head = slopes.mT @ (query.float() * scale), dropped.mT @ grad.float()
    grads = slopes @ _for_each_head(query, key) * scale, *(x.unflatten(1, (key.shape[1], -1)).sum(2) for x in by_head)
    return [each.to(query.dtype) for each in grads]


class _Dropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, seed: Tensor, site: int | None, chance: float, *operands: Any) -> Tensor:
        query, key, value, causal, mask, scale = operands
        results = dropped_attention(seed, site, chance, *operands)
        ctx.save_for_backward(query, key, value, mask, *results)
        ctx.settings = seed, site, chance, causal, scale
        return results[0].clone()  # The caller may change it in place.

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (query, key, value, mask, *results), (seed, site, chance, causal, scale) = ctx.saved_tensors, ctx.settings
        # A gradient of this gradient needs its steps.
        backward = dropped_attention_backward.run if torch.is_grad_enabled() else dropped_attention_backward
        grads = backward(grad, results, seed, site, chance, query, key, value, causal, mask, scale)
        return None, None, None, *grads, None, None, None


def _is_usual(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, grouped: bool) -> bool:
    """Torch's own function takes every other call, and refuses those that are wrong."""
    if query.dim() != 4 or key.dim() != 4 or key.shape != value.shape or not query.numel() or not key.numel():
        return False
    if not query.dtype == key.dtype == value.dtype or query.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return False
    heads, shared = query.shape[1], key.shape[1]
    if query.shape[::3] != key.shape[::3] or (heads % shared if grouped else heads != shared):
        return False
    if mask is None:
        return True
    fits = all(n in (1, m) for n, m in zip(mask.shape[::-1], (key.shape[2], *query.shape[2::-1]), strict=False))
    plain = mask.dtype in (torch.bool, torch.float32, query.dtype) and not mask.requires_grad
    return fits and plain and 2 <= mask.dim() <= 4 and not causal


def _as_autocast_would(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype("cpu")) if x.is_floating_point() and x.dtype != torch.float64 else x


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None leaves the call to torch."""
    source = random_source()
    if source is None or not isinstance(dropout_p, float) or not 0 < dropout_p < 1 or not query.is_cpu:
        return None
    if in_a_transform():  # `torch.func` has no rules for `_Dropped`.
        return None
    if torch.is_autocast_enabled("cpu"):
        query, key, value, attn_mask = map_leaves(_as_autocast_would, (query, key, value, attn_mask), Tensor)
    if not _is_usual(query, key, value, attn_mask, is_causal, enable_gqa):
        return None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    draw: tuple[Tensor, int | None]
    if source.in_order:
        draw = query.new_empty((*query.shape[:3], key.shape[2]), dtype=torch.bool).bernoulli_(1 - dropout_p), None
    else:
        draw = source.random_key(), source.new_site()
    with torch.autocast("cpu", enabled=False):
        return _Dropped.apply(*draw, dropout_p, query, key, value, bool(is_causal), attn_mask, scale)


class AttentionAsOneOp(TorchFunctionMode):
    """Catches attention with dropout before torch takes it apart, which no dispatch mode can."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        # A subclass of `Tensor` with a `__torch_function__` must see the call as it was made.
        if all(kind is Tensor for kind in types):
            if func in _CALLERS:
                with self:
                    return run_body(func, args, kwargs)
            if func is _TORCHS and (result := _attention(*args, **kwargs)) is not None:
                return result
        return func(*args, **kwargs)
