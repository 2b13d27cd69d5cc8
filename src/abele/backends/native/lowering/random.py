"""Random ops, with the draws that replay makes: our own hash for `uniform`, and torch's generator for `seeded`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from abele.backends.native.index import ZERO, Index
from abele.backends.native.lowering.reductions import guarded, reduce
from abele.backends.native.lowering.registry import RULES, aten, lowers, require
from abele.backends.native.lowering.shapes import concatenate, iota
from abele.backends.native.lowering.sorting import topk
from abele.backends.native.scalar import COMPUTED_AS, Scalar, const
from abele.backends.native.tensor import Handwritten, Map, Tensor, along, cast, crop, pointwise, reshape
from abele.ir import TensorSpec
from abele.torch_compat.schemas import named_arguments
from abele.trace import random
from abele.trace.recorder import on_copies

#: The Mersenne Twister has this many words of state. Torch turns uniform numbers into normal ones in blocks.
_STATES, _BLOCK = 624, 16
#: By op: a function of the seed, the result's spec, and the op's arguments by name.
_DISTRIBUTIONS: dict[object, Callable[..., Tensor]] = {}


def _mixed(key: Tensor, site: int) -> Tensor:
    def mixed(_: object) -> Scalar:
        return Scalar("mix", torch.int64, key.at([ZERO]), key.at([Index.of(1)]), const(site, torch.int64))

    return Map((), torch.int64, [key], mixed, repeats=True)


@lowers(random.uniform)
def _hashed(out: TensorSpec, key: Tensor, site: int, shape: Sequence[int]) -> Tensor:
    def draw(count: Scalar, bits: Scalar) -> Scalar:
        x = count.to(torch.int32) + bits.to(torch.int32)
        for shift, factor, salted in random.HASH_ROUNDS:
            x ^= x.binary("shift_right", shift)
            x = (x + bits.binary("shift_right", 32).to(torch.int32) if salted else x) * factor
        return x.binary("shift_right", 8).to(torch.float32) * 2.0**-24

    return pointwise(draw, iota(out.shape), _mixed(key, site), dtype=torch.float32)


@lowers(random.seeded)
def _seeded(out: Any, key: Tensor, site: int, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if op is on_copies:
        return [_seeded(out[0], key, site, *args, **kwargs)] * len(out)
    distribution = _DISTRIBUTIONS.get(getattr(op, "overloadpacket", None))
    require(distribution, f"{op} has no lowering rule")
    assert distribution
    if out.dtype in (torch.float16, torch.bfloat16):
        require(torch.__version__ >= "2.13", "this torch may draw half precision in another way")
    return reshape(distribution(_mixed(key, site), out, named_arguments(op, args, kwargs)), out.shape)


def _draws(*ops: object) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def register(distribution: Callable[..., Tensor]) -> Callable[..., Tensor]:
        _DISTRIBUTIONS.update(dict.fromkeys(ops, distribution))
        return distribution

    return register


def _words(seed: Tensor, count: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """The generator's first words, of 32 or 64 bits."""
    if dtype == torch.int64:
        words = _words(seed, 2 * count)
        halves = (cast(crop(words, [range(start, 2 * count, 2)]), dtype) for start in (0, 1))
        return pointwise(lambda high, low: high.binary("shift_left", 32) | (low & 0xFFFFFFFF), *halves)
    length = _STATES + -(-count // _BLOCK) * _BLOCK
    kernel = Handwritten(
        "random.h", "twister_states", [length], numbers=[seed], results=[([length], dtype)], tasks=1, cycles=length
    )

    def tempered(x: Scalar) -> Scalar:
        x ^= x.binary("shift_right", 11)
        x ^= x.binary("shift_left", 7) & 0x9D2C5680
        x ^= x.binary("shift_left", 15) & 0xEFC60000
        return x ^ x.binary("shift_right", 18)

    return pointwise(tempered, crop(kernel.results[0], [range(_STATES, _STATES + count)]))


def _fractions(seed: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1), with every digit of the type in which `dtype` is computed."""
    require(dtype.is_floating_point)
    wide = COMPUTED_AS[dtype]
    words, steps = (torch.int64, 2**53) if wide == torch.float64 else (torch.int32, 2**24)
    return pointwise(lambda word: (word & steps - 1).to(wide) * (1 / steps), _words(seed, count, words), dtype=wide)


@_draws(aten.randint, aten.randint_like, aten.random)
def _integers(seed: Tensor, out: TensorSpec, given: dict[str, Any]) -> Tensor:
    low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to", 0))
    require(isinstance(high, int) and 0 < high - low < 2**62)
    if out.dtype.is_floating_point:
        require(max(-low, high) <= 2 / torch.finfo(out.dtype).eps)
    elif out.dtype == torch.bool:
        require(low >= 0 and high <= 2)
    else:
        require(torch.iinfo(out.dtype).min <= low and high - 1 <= torch.iinfo(out.dtype).max)
    span = high - low

    def number(word: Scalar) -> Scalar:
        # The word has no sign, so its last bit is dealt with apart.
        even = word.binary("shift_right", 1).binary("remainder", span) * 2 + (word & 1)
        return (even >= span).where(even - span, even).to(torch.int64) + low

    words = _words(seed, out.numel, torch.int64 if span >= 2**28 else torch.int32)
    return pointwise(number, words, dtype=torch.int64)


@_draws(aten.randperm)
def _permutation(seed: Tensor, out: TensorSpec, given: dict[str, object]) -> Tensor:
    require(out.dtype in (torch.int32, torch.int64) and out.numel < 2**32 // 20)
    words, results = _words(seed, out.numel), [(out.shape, torch.int32)]
    kernel = Handwritten("random.h", "shuffled", out.shape, numbers=[words], results=results, tasks=1, cycles=out.numel)
    return kernel.results[0]


@_draws(aten.rand, aten.rand_like, aten.uniform)
def _uniform(seed: Tensor, out: TensorSpec, given: dict[str, Any]) -> Tensor:
    fractions, limit = _fractions(seed, out.numel, out.dtype), torch.finfo(out.dtype).max
    low, high = (const(given.get(*entry), fractions.dtype) for entry in (("from", 0), ("to", 1)))
    require(-limit / 2 <= low.args[0] <= high.args[0] <= limit / 2)

    def number(fraction: Scalar) -> Scalar:
        value = (fraction * (high - low) + low).to(out.dtype)
        return value.eq(high.to(out.dtype)).where(low, value)

    return pointwise(number, fractions)


def _box_muller(for_radius: Tensor, for_angle: Tensor) -> Tensor:
    """Normal numbers from uniform ones: those by the cosine, then those by the sine, along the second axis."""
    radius = pointwise(lambda u: ((1 - u).unary("log") * -2).unary("sqrt"), for_radius)
    angle = pointwise(lambda u: u * math.tau, for_angle)
    pair = [pointwise(lambda r, a, name: r * a.unary(name), radius, angle, name) for name in ("cos", "sin")]
    return reshape(concatenate(pair, 1), [2 * radius.numel])


def _standard_normal(seed: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    require(dtype.is_floating_point)
    if count < _BLOCK:
        pairs = reshape(_fractions(seed, count + count % 2, torch.float64), [-(-count // 2), 2])
        angle, radius = (crop(pairs, along(pairs.shape, 1, range(start, start + 1))) for start in (0, 1))
        return crop(_box_muller(radius, angle), [range(count)])
    fractions = _fractions(seed, count + _BLOCK, dtype)

    def blocks(start: int, length: int) -> Tensor:
        rows = reshape(crop(fractions, [range(start, start + length)]), [length // _BLOCK, _BLOCK])
        halves = range(_BLOCK // 2), range(_BLOCK // 2, _BLOCK)
        return _box_muller(*(crop(rows, along(rows.shape, 1, half)) for half in halves))

    whole = blocks(0, count - count % _BLOCK)
    # If some are left over, the last block is drawn afresh. In half precision, they were not drawn before.
    last = blocks(count if COMPUTED_AS[dtype] == dtype else whole.numel, _BLOCK)
    return concatenate([crop(whole, [range(count - _BLOCK)]), last], 0) if count % _BLOCK else whole


@_draws(aten.randn, aten.randn_like, aten.normal, aten.normal_, aten.normal_functional)
def _normal(seed: Tensor, out: TensorSpec, given: dict[str, Any]) -> Tensor:
    mean, deviation = given.get("mean", 0), given.get("std", 1)
    standard = reshape(_standard_normal(seed, out.numel, out.dtype), out.shape)
    if isinstance(deviation, Tensor):
        negative = pointwise(lambda s: ~(s >= 0), deviation, dtype=torch.bool)
        deviation = guarded(deviation, negative, RuntimeError, "normal expects all elements of std >= 0.0")
    else:
        require(deviation >= 0)
    return pointwise(lambda z, s, m: z * s + m, standard, deviation, mean)


@_draws(aten.exponential)
def _exponential(seed: Tensor, out: TensorSpec, given: dict[str, Any]) -> Tensor:
    rate, wide = given.get("lambd", 1), COMPUTED_AS[out.dtype]
    require(out.dtype.is_floating_point and rate > 0)

    def number(u: Scalar) -> Scalar:
        if wide == torch.float64:
            return (-u).unary("log1p") * (-1 / rate)
        return (u < 0.5).where((-u).to(wide).unary("log1p"), (1 - u).to(wide).unary("log")) * (-1 / rate)

    return pointwise(number, _fractions(seed, out.numel, torch.float64), dtype=wide)


@_draws(aten.bernoulli)
def _bernoulli(seed: Tensor, out: TensorSpec, given: dict[str, Any]) -> Tensor:
    chance = given.get("p", given["self"])
    require(isinstance(chance, Tensor))
    fractions = reshape(_fractions(seed, out.numel, chance.dtype), out.shape)
    bad = pointwise(lambda p: ~((p >= 0) & (p <= 1)), chance, dtype=torch.bool)
    chance = guarded(chance, bad, RuntimeError, "Expected p_in >= 0 && p_in <= 1: bernoulli takes probabilities")
    return pointwise(operator.lt, fractions, chance, dtype=torch.bool)


@_draws(aten.multinomial)
def _multinomial(seed: Tensor, out: TensorSpec, given: dict[str, Any]) -> Tensor:
    """Each class waits an exponential time, at the rate of its weight. The first to finish are drawn."""
    weights, count = given["self"], given["num_samples"]
    require(weights.ndim in (1, 2) and count <= weights.shape[-1] <= 2**24 and (count == 1 or not given["replacement"]))
    waits = reshape(_exponential(seed, TensorSpec(weights.shape, weights.dtype), {}), weights.shape)
    bad = pointwise(lambda w: ~((w >= 0) & (w < math.inf)), weights, dtype=torch.bool)
    weights = guarded(weights, bad, RuntimeError, "probability tensor contains either `inf`, `nan` or element < 0")
    bad = pointwise(lambda w: w.eq(0), reduce(weights, [-1], "max"), dtype=torch.bool)
    weights = guarded(weights, bad, RuntimeError, "invalid multinomial distribution (sum of probabilities <= 0)")
    speeds = cast(pointwise(operator.truediv, weights, cast(waits, weights.dtype)), weights.dtype)
    return RULES[aten.argmax.default](out, speeds, -1) if count == 1 else topk(None, speeds, count)[1]
