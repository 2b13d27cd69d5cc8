"""Random ops as arithmetic on the key. Torch's generator is seeded from the host, which no CUDA graph can wait for."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from abele.ir import TensorSpec, spec_of
from abele.ir.trees import leaves
from abele.torch_compat.schemas import named_arguments
from abele.trace.random import hashed
from abele.trace.recorder import on_copies

aten = torch.ops.aten
#: An op's arguments by name. Its schema says which are numbers and which tensors.
_Given = dict[str, Any]


class _Draws:
    """Gives new random tensors of one shape. Floats are in the dtype to compute the result in."""

    def __init__(self, key: Tensor, site: int, spec: TensorSpec) -> None:
        self.key, self.site, self.spec = key, site, spec

    def bits(self) -> Tensor:
        self.site += 1
        return hashed(self.key, self.site, self.spec.shape)

    def wide_bits(self) -> Tensor:
        return self.bits() * 2**24 + self.bits()

    def uniform(self, dtype: torch.dtype) -> Tensor:
        """In [0, 1), also once it is rounded to `dtype`."""
        if dtype == torch.float64:
            return self.wide_bits().double() * 2.0**-48
        digits = 1 - round(math.log2(torch.finfo(dtype).eps))
        return (self.bits() >> 24 - digits).float() * 2.0**-digits

    def fine(self) -> Tensor:
        return self.uniform(torch.float64 if self.spec.dtype == torch.float64 else torch.float32)

    def exponential(self) -> Tensor:
        """Never zero, since samplers divide by it."""
        return -torch.log1p(-self.fine().clamp(min=2.0**-25))

    def normal(self) -> Tensor:
        return (2 * self.exponential()).sqrt() * (2 * math.pi * self.fine()).cos()


def _normal(draws: _Draws, given: _Given) -> Tensor:
    std = given.get("std", 1)
    return draws.normal() * (std.where(std >= 0, math.nan) if isinstance(std, Tensor) else std) + given.get("mean", 0)


def _uniform(draws: _Draws, given: _Given) -> Tensor:
    low, high = given.get("from", 0), given.get("to", 1)
    x = (draws.uniform(draws.spec.dtype) * (high - low) + low).to(draws.spec.dtype)
    return x.where(x < high, low)


def _integers(draws: _Draws, given: _Given) -> Tensor:
    return draws.wide_bits() % (given["high"] - given.get("low", 0)) + given.get("low", 0)


def _bernoulli(draws: _Draws, given: _Given) -> Tensor:
    return draws.fine() < given["p" if "p" in given else "self"]


_LAWS: dict[object, Callable[[_Draws, _Given], Tensor]] = {
    **dict.fromkeys((aten.randn, aten.randn_like, aten.normal, aten.normal_, aten.normal_functional), _normal),
    **dict.fromkeys((aten.rand, aten.rand_like, aten.uniform), _uniform),
    **dict.fromkeys((aten.randint, aten.randint_like), _integers),
    aten.bernoulli: _bernoulli,
    aten.exponential: lambda draws, given: draws.exponential() / given["lambd"],
    aten.randperm: lambda draws, _: draws.wide_bits().argsort(stable=True),
}


def _is_valid(given: _Given) -> bool:
    """Whether the law takes these numbers. Torch's kernel takes the others, or says what is wrong with them."""
    numbers = {name: value for name, value in given.items() if isinstance(value, int | float)}
    if "high" in given and not ("high" in numbers and 0 < given["high"] - given.get("low", 0) <= 2**32):
        return False
    in_order = numbers.get("from", 0) <= numbers.get("to", 1) and 0 <= numbers.get("p", 0) <= 1
    return in_order and numbers.get("std", 0) >= 0 and numbers.get("lambd", 1) > 0


def restated(node: fx.Node) -> Callable[..., object] | None:
    """What can take the place of a `seeded` node's target, if anything can."""
    arguments: Any = node.args
    start = 4 if arguments[2] is on_copies else 3
    op, (spec, *_) = arguments[start - 1], leaves(spec_of(node))
    law = _LAWS.get(op.overloadpacket)
    if not law or spec.dtype.is_complex or not _is_valid(named_arguments(op, arguments[start:], dict(node.kwargs))):
        return None

    def draw(key: Tensor, site: int, *args: object, **kwargs: object) -> Tensor | list[Tensor]:
        result = law(_Draws(key, site, spec), named_arguments(op, args[start - 2 :], kwargs)).to(spec.dtype)
        return [result, result] if arguments[2] is on_copies else result

    return draw
