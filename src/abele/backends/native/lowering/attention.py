"""Attention and its gradient, by the kernels of `emit/attention.h`, in memory that is linear in the length."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from abele.backends.native.lowering.products import check_precision
from abele.backends.native.lowering.reductions import reduce
from abele.backends.native.lowering.registry import RULES, lowers, require
from abele.backends.native.scalar import COMPUTED_AS, position
from abele.backends.native.tensor import Handwritten, Map, Tensor, cast, expand, full, permute, pointwise, reshape, view
from abele.ir import TensorSpec
from abele.trace.attention import attention, attention_backward, dropped_attention, dropped_attention_backward
from abele.trace.random import uniform

#: A task's blocks lie on its thread's stack, which bounds the size of a head.
_WIDEST_HEAD = 512
#: In floats, a block of keys. The most queries of a task going forward, and of a block going backward.
_KEY_BLOCK, _MOST_QUERIES, _MOST_QUERIES_BACKWARD = 16384, 240, 48
#: With fewer queries than this, the keys are read where they lie.
_FEW_QUERIES = 4
#: With this many keys, it pays to find once where a mask ends, and not in each head of each layer.
_MANY_KEYS = 512
#: The backward pass cuts the keys of a head into a few parts, for about this many tasks.
_ENOUGH_TASKS, _MOST_PARTS = 32, 4
#: So does a forward pass of so few tasks and queries, as a token's is. Small blocks share out a cache that has room.
_FEW_TASKS, _SHORT, _SMALL_BLOCK = 8, 16, 64
_SWAPPED = (0, 2, 1, 3)


def _even_pieces(size: int, most: int, unit: int) -> int:
    return -(-size // (-(-size // most) * unit)) * unit


class _Attention:
    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, causal: bool, mask: Tensor | None, scale: float | None
    ) -> None:
        (self.batch, self.heads, self.length, self.size), self.keys = query.shape, key.shape[2]
        require(COMPUTED_AS[query.dtype] == torch.float32 and self.size <= _WIDEST_HEAD)
        require(key.shape == value.shape and key.shape[0] == self.batch and self.heads % key.shape[1] == 0)
        self.shape, self.group = (self.batch, self.heads, self.length, self.keys), self.heads // key.shape[1]
        self.causal, self.masked, self.scale = causal, mask is not None, self.size**-0.5 if scale is None else scale
        self.mask: Tensor | None = mask
        self.block = _even_pieces(self.keys, max(_KEY_BLOCK // max(self.size, 64), 64), 64)
        self.products = 2 * math.prod(self.shape) * self.size
        self.operands = [
            pointwise(lambda v: v * self.scale, query),
            *map(self._for_each_head, (key, value)),
            expand(cast(mask, torch.float32), self.shape) if mask else full(self.shape, 0, torch.float32),
            full(self.shape, 1, torch.float32),
        ]

    def _for_each_head(self, x: Tensor) -> Tensor:
        return view(x, (self.batch, self.heads, *x.shape[2:]), lambda i: [i[0], i[1] // self.group, *i[2:]])

    def dropping(self, key: Tensor, site: int | None, chance: float) -> "_Attention":
        kept = key
        if site is not None:
            drawn = RULES[uniform](TensorSpec(self.shape, torch.float32), key, site, self.shape)
            kept = pointwise(lambda u: u < 1 - chance, drawn, dtype=torch.bool)
        self.operands[-1] = pointwise(lambda k: k.to(torch.float32) * (1 / (1 - chance)), kept, dtype=torch.float32)
        return self

    def _kernel(self, function: str, rows: int, last: Sequence[int], products: int, **rest: Any) -> list[Tensor]:
        constants = self.heads, self.length, self.keys, self.size, rows, self.block, self.causal, self.masked, *last
        flops = products * self.products
        cycles = flops / 24 + 2 * math.prod(self.shape) + self.batch * self.heads * self.keys * self.size / 2
        return Handwritten("blocks.h attention.h", function, constants, cycles=cycles, flops=flops, **rest).results

    def _reach(self) -> Tensor:
        """For each query, how many keys there are up to the last that the mask shows. A cache has many more."""
        mask, shape = self.mask, self.shape[:3]
        if not mask or self.keys < _MANY_KEYS or mask.shape[-1:] != (self.keys,):
            return full(shape, self.keys, torch.int32)
        if mask.reach is None:
            counts = Map([self.keys], torch.int32, [], lambda index: position(index[0] + 1), free=True)
            shown = pointwise(lambda x, count: x.eq(-math.inf).where(0, count), mask, counts, dtype=torch.int32)
            mask.reach = reshape(reduce(shown, [-1], "max"), mask.shape[:-1])
        return expand(mask.reach, shape)

    def forward(self) -> list[Tensor]:
        """The result, and for each query its highest score and the logarithm of the sum of exp(score - that)."""
        rows = _even_pieces(self.length, _MOST_QUERIES, 2 if self.length < _MOST_QUERIES else 24)
        tasks, parts = self.batch * self.heads * -(-self.length // rows), 1
        if tasks < _FEW_TASKS and self.length <= _SHORT and self.keys >= _MANY_KEYS:
            self.block, parts = _SMALL_BLOCK, _MOST_PARTS
        by_query = self.batch, parts, self.heads, self.length
        shapes = (self.batch, parts, self.length, self.heads, self.size), by_query, by_query
        result, peak, total = self._kernel(
            "attend",
            rows,
            (parts, self.length < _FEW_QUERIES),
            2,
            vectors=self.operands,
            numbers=[self._reach()],
            results=[(shape, torch.float32) for shape in shapes],
            tasks=tasks * parts,
        )
        result = permute(result, [0, 1, 3, 2, 4])
        if parts > 1:
            result, peak, total = _joined(result, peak, total)
        result, peak, total = (reshape(x, [self.batch, *x.shape[2:]]) for x in (result, peak, total))
        return [result, peak, pointwise(lambda t: t.unary("log"), total)]

    def backward(self, grad: Tensor, result: Tensor, peak: Tensor, log_total: Tensor) -> list[Tensor]:
        level = reshape(reduce(pointwise(operator.mul, grad, result), [-1]), peak.shape)
        heads = self.batch * self.heads
        parts = min(-(-self.keys // self.block), -(-_ENOUGH_TASKS // heads), _MOST_PARTS)
        by_query = self.batch, parts, self.length, self.heads, self.size
        by_key = self.batch, self.keys, self.heads // self.group, self.group, self.size
        to_query, *others = self._kernel(
            "attend_backward",
            _even_pieces(self.length, _MOST_QUERIES_BACKWARD, 2),
            [parts],
            5,
            vectors=[*self.operands, grad],
            numbers=[peak, log_total, level],
            results=[(shape, torch.float32) for shape in (by_query, by_key, by_key)],
            tasks=heads * parts,
        )
        to_query = pointwise(lambda v: v * self.scale, _summed(to_query, 1))
        return [permute(each, _SWAPPED) for each in (to_query, *(_summed(other, 3) for other in others))]


def _joined(results: Tensor, peaks: Tensor, totals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From those of each part of the keys, along the second axis. A part with no key to see has the peak -inf."""
    peak = pointwise(lambda p: p.eq(-math.inf).where(0, p), reduce(peaks, [1], "max"))
    weights = pointwise(lambda t, own, p: t * (own - p).unary("exp"), totals, peaks, peak)
    total = pointwise(lambda t: t.eq(0).where(1, t), reduce(weights, [1]))
    shares = reshape(pointwise(operator.truediv, weights, total), [*weights.shape, 1])
    return reduce(pointwise(operator.mul, results, shares), [1]), peak, total


def _summed(x: Tensor, axis: int) -> Tensor:
    return reshape(reduce(x, [axis]), x.shape[:axis] + x.shape[axis + 1 :])


@lowers(attention)
def _attention(
    outs: list[TensorSpec],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    if mask is None:  # Torch's kernel does not skip what a mask hides, such as the empty part of a cache.
        check_precision(query.dtype, query.shape[2], query.numel * key.shape[2])
    result, peak, log_total = _Attention(query, key, value, causal, mask, scale).forward()
    return [result, pointwise(operator.add, peak, log_total)]


@lowers(attention_backward)
def _attention_backward(
    outs: list[TensorSpec], grad: Tensor, results: list[Tensor], query: Tensor, key: Tensor, *operands: Any
) -> list[Tensor]:
    check_precision(query.dtype, query.shape[2], query.numel * key.shape[2])
    result, log_total = results
    return _Attention(query, key, *operands).backward(grad, result, log_total, full(log_total.shape, 0, torch.float32))


@lowers(dropped_attention)
def _dropped(outs: list[TensorSpec], key: Tensor, site: int | None, chance: float, *operands: Any) -> list[Tensor]:
    return _Attention(*operands).dropping(key, site, chance).forward()


@lowers(dropped_attention_backward)
def _dropped_backward(
    outs: list[TensorSpec],
    grad: Tensor,
    results: list[Tensor],
    key: Tensor,
    site: int | None,
    chance: float,
    *operands: Any,
) -> list[Tensor]:
    return _Attention(*operands).dropping(key, site, chance).backward(grad, *results)
