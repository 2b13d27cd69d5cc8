"""A rough model of how long kernels take, in cycles. Choices rest on it, never on a clock, so they are repeatable."""

import math
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from abele.backends.native.index import Index, Var
from abele.backends.native.kernel import Contraction, Kernel, Template, volume
from abele.backends.native.scalar import Rewriter, Scalar, loads, walk
from abele.backends.native.target import Target

_CYCLES = {
    **dict.fromkeys(("const", "load", "total", "bits"), 0.0),
    **dict.fromkeys(("div", "sqrt"), 4.0),
    **dict.fromkeys(("exp", "log", "tanh", "erf", "log1p", "expm1"), 12.0),
    **dict.fromkeys(("sin", "cos", "tan", "log2", "log10", "exp2", "atan", "atan2", "fmod"), 20.0),
    "pow": 50.0,
    "erfc": 200.0,
}
_SIMPLE, _TRANSPOSED, _HORIZONTAL = 0.5, 3.0, 12.0
#: Weights of this many bytes are taken to come from memory, so many a cycle. That bounds a product of few rows.
_FAR, _STREAMED = 2**16, 8
_BEST: "weakref.WeakKeyDictionary[Kernel, dict[int, tuple[Var | None, float]]]" = weakref.WeakKeyDictionary()


class Lanes(NamedTuple):
    """A loop cut into vectors: its variable is `block * width + lane`."""

    block: Var
    lane: Var
    position: Index
    whole: Var

    @classmethod
    def of(cls, var: Var, width: int) -> "Lanes":
        block, lane = Var(-(-var.size // width)), Var(min(width, var.size))
        return cls(block, lane, Index.of(block) * width + Index.of(lane), var)


def lane_stride(address: Index, var: Var, width: int) -> int | None:
    """The distance between neighbouring lanes of one vector along `var`, if it is constant."""
    stride = address.stride(var)
    if stride is not None:
        return stride
    lanes = Lanes.of(var, width)
    return Rewriter({var: lanes.position})(address).stride(lanes.lane)


def transposing(address: Index, lane: Var, others: Iterable[Var], width: int) -> Var | None:
    """If a load is strided along `lane`, the loop along which it is contiguous: it can be read in square tiles."""
    if lane_stride(address, lane, width) in (0, 1, None):
        return None
    return next((var for var in others if var.size >= width // 2 and lane_stride(address, var, width) == 1), None)


def access_cycles(address: Index, lane: Var, width: int) -> float:
    stride = lane_stride(address, lane, width)
    return {0: 0.25, 1: 1.0, None: 3.0 * width}.get(stride, 1.5 * width)


def arithmetic_cycles(values: Iterable[Scalar | Index]) -> float:
    return sum(_CYCLES.get(value.op, _SIMPLE) for value in values if isinstance(value, Scalar) and value.vars)


def vectors(variables: Iterable[Var], lane: Var, width: int) -> int:
    return math.prod(-(-var.size // width) if var is lane else var.size for var in variables)


def store_cycles(kernel: Kernel, lane: Var, width: int) -> float:
    """For computing and storing the kernel's values, but not its core, with vectors along `lane`."""
    each = arithmetic_cycles(kernel.values) + sum(access_cycles(store.address, lane, width) for store in kernel.stores)
    tiles = not kernel.core and not kernel.ordered
    for load in kernel.loads:
        tiled = tiles and transposing(load.args[1], lane, kernel.vars, width)
        each += _TRANSPOSED if tiled else access_cycles(load.args[1], lane, width)
    return each * vectors(kernel.vars, lane, width)


def loop_cycles(kernel: Kernel, lane: Var, width: int) -> float:
    """For a kernel with no product."""
    cycles = store_cycles(kernel, lane, width)
    if kernel.core:
        each = 1 + arithmetic_cycles(walk(kernel.operands))
        each += sum(access_cycles(load.args[1], lane, width) for load in loads(kernel.operands))
        cycles += each * vectors([*kernel.vars, *kernel.depth], lane, width)
        cycles += _HORIZONTAL * kernel.points * (lane in kernel.depth)
    return cycles


def _best(kernel: Kernel, width: int) -> tuple[Var | None, float]:
    """Fusion asks about one kernel many times."""
    known = _BEST.setdefault(kernel, {})
    if width not in known:
        candidates = kernel.vars[-1:] if kernel.ordered else [*kernel.vars, *kernel.depth][::-1]
        costs = [(lane, loop_cycles(kernel, lane, width)) for lane in candidates]
        known[width] = min(costs, key=lambda pair: pair[1], default=(None, 1.0))
    return known[width]


def best_lane(kernel: Kernel, width: int) -> Var | None:
    return _best(kernel, width)[0]


def cycles(kernel: Kernel, target: Target) -> float:
    if isinstance(kernel.core, Template):
        return kernel.core.cycles * 8 / target.width
    if isinstance(kernel.core, Contraction):
        products = vectors(kernel.vars, kernel.core.lane, target.width) * volume(kernel.depth)
        products *= kernel.core.packing.row if kernel.core.packing else 1
        weights = [part.args[0] for part in loads(kernel.core.operands[1:]) if part.args[0].frozen]
        streamed = sum(buffer.nbytes for buffer in weights if buffer.nbytes >= _FAR) / _STREAMED
        return max(products / 2, streamed) + store_cycles(kernel, kernel.core.lane, target.width)
    return _best(kernel, target.width)[1]
