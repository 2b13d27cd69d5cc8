"""Complex numbers as two real tensors, for the ops that rotary position embeddings use.

An op with a complex result is still lowered as a call, which is dropped if all that follows reads only the parts.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from abele.backends.native.index import flatten
from abele.backends.native.lowering.registry import RULES, Decline, aten, require
from abele.backends.native.lowering.shapes import concatenate
from abele.backends.native.scalar import Scalar
from abele.backends.native.tensor import Map, Point, Tensor, along, cast, crop, full, pointwise, reshape
from abele.ir import TensorSpec
from abele.ir.trees import leaves, map_leaves

Parts = tuple[Tensor, Tensor]
#: These act on each part by itself.
_BY_PART = {
    getattr(aten, name)
    for name in """
    add alias cat clone detach expand index index_select neg permute reshape select select_backward slice
    slice_backward squeeze stack sub sum transpose unsqueeze
    """.split()  # noqa: SIM905
}


def _interleaved(z: Parts) -> Tensor:
    return concatenate([reshape(part, [*part.shape, 1]) for part in z], -1)


def _apart(x: Tensor) -> Parts:
    real, imaginary = (reshape(crop(x, along(x.shape, -1, range(i, i + 1))), x.shape[:-1]) for i in (0, 1))
    return real, imaginary


def _times(z: Parts, w: Parts) -> Parts:
    return pointwise(lambda a, b, c, d: a * c - b * d, *z, *w), pointwise(lambda a, b, c, d: a * d + b * c, *z, *w)


def _polar(size: Tensor, angle: Tensor) -> Parts:
    real, imaginary = (pointwise(lambda r, a, name: r * a.unary(name), size, angle, name) for name in ("cos", "sin"))
    return real, imaginary


class Complexes:
    def __init__(self) -> None:
        #: The parts of those complex tensors that have been worked out in native code.
        self._parts: dict[Tensor, Parts] = {}
        self._rules: dict[Any, Callable[..., Any]] = {
            aten.view_as_real.default: lambda z: _interleaved(self._of(z)),
            aten.view_as_complex.default: _apart,
            aten.polar.default: _polar,
            aten.mul.Tensor: lambda z, w: _times(self._of(z), self._of(w)),
            aten._conj.default: lambda z: (self._of(z)[0], pointwise(operator.neg, self._of(z)[1])),
        }

    def instead_of(self, called: Any, op: Any, args: Any, kwargs: Any) -> Any:
        """Takes the result of the op as a call. Gives a real result's recipe, or notes the parts of a complex one."""
        with contextlib.suppress(Decline):
            result = self._lower(op, called, args, kwargs)
            if isinstance(result, Tensor):
                return result
            self._parts[called] = result
        return called

    def parts_of(self, result: object) -> Sequence[Tensor]:
        return self._parts.get(result, ()) if isinstance(result, Tensor) else ()

    def _lower(self, op: Any, out: Any, args: Any, kwargs: Any) -> Parts | Tensor:
        require(isinstance(out, Tensor) and out.numel and not leaves((args, kwargs), complex))
        require(all(x.numel for x in leaves(args, Tensor)))
        if op in self._rules:
            require(out.dtype == (torch.float32 if op is aten.view_as_real.default else torch.complex64))
            return self._rules[op](*args)
        require(out.dtype == torch.complex64 and op in RULES and getattr(op, "overloadpacket", None) in _BY_PART)
        if op.overloadpacket in (aten.add, aten.sub, aten.cat, aten.stack, aten.sum):
            require(all(x.dtype == out.dtype for x in leaves(args, Tensor)))
            require(op.overloadpacket not in (aten.add, aten.sub) or isinstance(args[1], Tensor))

        def part(which: int) -> Tensor:
            given = map_leaves(lambda x: self._of(x)[which] if x.dtype.is_complex else x, args, Tensor)
            return RULES[op](TensorSpec(out.shape, torch.float32), *given, **kwargs)

        return part(0), part(1)

    def _of(self, z: Any) -> Parts:
        if not isinstance(z, Tensor):
            return full((), z, torch.float32), full((), 0, torch.float32)
        if not z.dtype.is_complex:
            return cast(z, torch.float32), full(z.shape, 0, torch.float32)
        require(z.dtype == torch.complex64)

        def read(index: Point) -> Scalar:
            assert z.place
            return Scalar("load", torch.float32, z.place.buffer, flatten(index, [*z.shape, 2]))

        return self._parts.get(z) or _apart(Map([*z.shape, 2], torch.float32, [z], read, free=True))
