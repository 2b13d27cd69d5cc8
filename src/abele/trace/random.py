"""Random numbers as pure functions of a key, so that every backend draws the same ones.

The key is `[seed, count]`, where `count` goes up once a micro-batch. A *site* tells apart the random ops of one graph.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from abele.ir import TensorSpec, primitive
from abele.ir.trees import map_leaves
from abele.torch_compat.fake import is_fake
from abele.torch_compat.inductor import stored
from abele.torch_compat.modes import active_modes

_MASK = 2**64 - 1
#: The rounds of `uniform`'s hash: a shift, a factor, and whether the upper half of the mixed key is added.
HASH_ROUNDS = ((16, 0x21F0AAAD, False), (15, 0x735A2D97, True), (15, 0x846CA68B, False))
#: Held while we borrow torch's generator, which belongs to the whole process.
GENERATOR_LOCK = threading.RLock()


def mix(key: torch.Tensor, site: int) -> int:
    """64 well-mixed bits, by three rounds of SplitMix64. The native backend's `arithmetic.h` must match."""
    bits = 0
    for word in (*key.tolist(), site):
        bits = (bits + word + 0x9E3779B97F4A7C15) & _MASK
        bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _MASK
        bits ^= bits >> 31
    return bits


def _int32(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31


def _logical_shift(x: torch.Tensor, shift: int) -> torch.Tensor:
    return (x >> shift) & (2 ** (64 - shift) - 1)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def hashed(key: torch.Tensor, site: int, shape: Sequence[int]) -> torch.Tensor:
    """The 24 bits behind each number of `uniform`, by tensor arithmetic alone, so that the key may stay on a GPU."""
    bits = torch.zeros_like(key)  # Twice over, since Inductor would not store a single number.
    for word in (key[0], key[1], site):
        bits = bits + word + _signed(0x9E3779B97F4A7C15)
        bits = (bits ^ _logical_shift(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
        bits = (bits ^ _logical_shift(bits, 27)) * _signed(0x94D049BB133111EB)
        bits = stored(bits ^ _logical_shift(bits, 31))
    bits = bits[0]
    # In int64, masked to 32 bits, because Inductor may assume that positions do not overflow.
    x = (torch.arange(math.prod(shape), device=key.device) + (bits & 0xFFFFFFFF)) & 0xFFFFFFFF
    for shift, factor, salted in HASH_ROUNDS:
        x = x ^ (x >> shift)
        x = ((x + _logical_shift(bits, 32) if salted else x) * factor) & 0xFFFFFFFF
    return (x >> 8).view(tuple(shape))


@primitive(lambda key, site, shape: TensorSpec(tuple(shape), torch.float32))
def uniform(key: torch.Tensor, site: int, shape: Sequence[int]) -> torch.Tensor:
    """float32 numbers in [0, 1): a keyed hash of each element's position."""
    if not key.is_cpu or is_fake(key):
        return hashed(key, site, shape).float() * 2.0**-24
    bits = mix(key, site)
    x = torch.arange(math.prod(shape), dtype=torch.int32, device=key.device).add_(_int32(bits))
    for shift, factor, salted in HASH_ROUNDS:
        x ^= (x >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        if salted:
            x += _int32(bits >> 32)
        x *= _int32(factor)
    return x.bitwise_right_shift_(8).bitwise_and_(2**24 - 1).float().mul_(2.0**-24).view(tuple(shape))


@primitive()
def seeded(key: torch.Tensor, site: int, op: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call one of torch's random ops with its generator seeded from the key, and leave the generator as it was."""
    # An op fills its argument in the order of memory, which differs between backends.
    args = map_leaves(torch.Tensor.contiguous, args, torch.Tensor)
    on_gpu = key.device.type == "cuda"
    generator = torch.cuda.default_generators[key.device.index] if on_gpu else torch.default_generator
    with GENERATOR_LOCK:
        state = generator.get_state()
        generator.manual_seed(mix(key, site))
        try:
            return op(*args, **kwargs)
        finally:
            generator.set_state(state)


class RandomSource(Protocol):
    """A dispatch mode that gives random ops their numbers."""

    #: Whether it draws from torch's generator, as eager PyTorch does, and not by the key.
    in_order: bool

    def random_key(self) -> torch.Tensor: ...

    def new_site(self) -> int: ...


def random_source() -> RandomSource | None:
    return next((mode for mode in active_modes() if hasattr(mode, "random_key")), None)


def random_key() -> torch.Tensor:
    """The key of the routine that is being traced."""
    source = random_source()
    assert source, "random_key is for use within a trace"
    return source.random_key()
