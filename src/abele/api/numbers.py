"""Python numbers that differ from call to call. Arithmetic on them, and their use in it, becomes part of the graph."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abele.capture.numbers import Number, is_number, plain
from abele.torch_compat.modes import no_function_modes
from abele.trace import guards

#: Whole numbers below this are exact in float64.
EXACT = 2**53
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
#: In these a number does what a tensor with no axes does, once that has the right dtype.
_ELEMENTWISE = frozenset(
    """add sub rsub subtract mul multiply div divide truediv true_divide rtruediv rdiv pow rpow radd rmul iadd isub imul
    idiv itruediv ipow lerp clamp clip clamp_min clamp_max fill masked_fill where lt le gt ge eq ne addcmul
    addcdiv""".split()  # noqa: SIM905
)


class Computed(Number):
    def _varies(self) -> bool:
        return self._known is None and not self._recorder.frame.nested

    def _with(self, op: Callable[[Any, Any], Any], is_reflected: bool, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        operands: list[Any] = [x if _varies(x) else plain(x) for x in (self, other)]
        left, right = reversed(operands) if is_reflected else operands
        is_whole = isinstance(left, int) and isinstance(right, int) and op is not operator.truediv
        fits = all(_varies(x) or isinstance(x, float) or (isinstance(x, int) and abs(x) < EXACT) for x in (left, right))
        is_odd = (is_whole and op is operator.pow) or (op in _DIVISIONS and not _varies(right) and fits and not right)
        if not fits or is_odd or not (_varies(left) or _varies(right)):
            return op(plain(left), plain(right))
        with no_function_modes():
            one, two = (x._tensor.double() if _varies(x) else float(x) for x in (left, right))
            # Torch divides a number by a tensor as a product with the reciprocal.
            result = op(one if _varies(left) else torch.full((), left, dtype=torch.float64), two)
            # Where Python would raise, or give a complex or a longer number, the call is left to it.
            if is_whole:
                guards.require(result.abs() < EXACT)
            elif (op in _DIVISIONS and _varies(right)) or (op is operator.pow and (_varies(left) or left <= 0)):
                guards.require(result.abs() < torch.inf)
            return self._like(result.long() if is_whole else result)

    def _alone(self, op: Callable[[Any], Any]) -> Any:
        with no_function_modes():
            return self._like(op(self._tensor)) if self._varies() else op(self._value())

    def _like(self, tensor: Tensor) -> "Computed":
        return Computed(tensor, self._recorder, self._made)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Computed, f"__{_name}__", functools.partialmethod(Computed._with, getattr(operator, _name), False))
    setattr(Computed, f"__r{_name}__", functools.partialmethod(Computed._with, getattr(operator, _name), True))
for _name in ("neg", "abs"):
    setattr(Computed, f"__{_name}__", functools.partialmethod(Computed._alone, getattr(operator, _name)))


def _varies(value: object) -> bool:
    return type(value) is Computed and value._varies()


def as_tensor(number: Any) -> Tensor:
    return number._tensor


def fixed_value(number: Any) -> float | None:
    """The value, if the graph holds for that one alone."""
    return number._known


def lifted(func: Callable[..., Any], name: str, args: Any, kwargs: Any, call: Callable[..., Any]) -> Any:
    """Make a call of a torch function, with tensors in place of its numbers. `NotImplemented` if it needs numbers."""
    base, operands = name.strip("_"), (*args, *kwargs.values())
    if not any(map(_varies, operands)):
        return NotImplemented
    if base in ("tensor", "as_tensor", "full", "full_like", "new_full"):
        return _filled(func, args, kwargs, call)
    tensors = [x for x in operands if isinstance(x, Tensor)][base == "where" :]
    if base not in _ELEMENTWISE or not tensors or "out" in kwargs or any(x.is_complex() for x in tensors):
        return NotImplemented
    samples = [torch.empty((1,) * min(x.dim(), 1), dtype=x.dtype, device="meta") for x in tensors]
    own = functools.reduce(torch.add, samples[: 1 if "fill" in base else None])
    dtype = torch.result_type(own, 1.0 if any(is_number(x) and isinstance(x, float) for x in operands) else 1)
    if not own.is_floating_point() and (dtype != torch.int64 and not dtype.is_floating_point or "fill" in base):
        return NotImplemented
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point and base != "lerp" else dtype

    def operand(value: Any) -> Any:
        return value._tensor.to(wide) if _varies(value) else value

    args, kwargs = list(args), dict(kwargs)
    factor = "alpha" if base in ("add", "sub") else "value" if base.startswith("addc") else ""
    if _varies(kwargs.get(factor)) and len(args) > 1 and isinstance(args[1], Tensor):
        args[1] = call(torch.mul, (call(Tensor.to, (args[1], wide), {}), operand(kwargs.pop(factor))), {})
    elif _varies(kwargs.get("alpha")) or (factor and any(map(_varies, args[2:]))) or factor == "value":
        return NotImplemented
    elif base in ("clamp", "clip"):  # Both limits are tensors, or neither is.
        args[1:] = [_constant(operand(x), wide) for x in args[1:]]
        kwargs = {key: _constant(operand(x), wide) for key, x in kwargs.items()}
    result = call(func, tuple(map(operand, args)), {key: operand(x) for key, x in kwargs.items()})
    is_wider = result.is_floating_point() and dtype.is_floating_point and result.dtype != dtype
    return result.to(dtype) if is_wider and not any(result is x for x in tensors) else result


def _constant(value: Any, dtype: torch.dtype) -> Any:
    return value if value is None or isinstance(value, Tensor) else torch.full((), plain(value), dtype=dtype)


def _filled(func: Callable[..., Any], args: Any, kwargs: Any, call: Callable[..., Any]) -> Any:
    number = kwargs.get("fill_value", args[-1] if args else None)
    if not _varies(number) or kwargs.get("requires_grad"):
        return NotImplemented
    zero = number.__class__(0)
    blank = (args, kwargs | {"fill_value": zero}) if "fill_value" in kwargs else ((*args[:-1], zero), kwargs)
    return call(func, *blank).copy_(number._tensor)
