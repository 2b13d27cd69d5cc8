"""What `item()` gives in a trace. A number that is only compared need not be the same in every run."""

import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abele.capture.structure import Opaque
from abele.ir.trees import Args, Kwargs
from abele.torch_compat.modes import no_function_modes
from abele.trace.recorder import Recorder


class Number(Opaque):
    """A comparison becomes a guard on its outcome. Any other use becomes a guard on the number itself."""

    def __init__(self, tensor: Tensor, recorder: Recorder, made: "list[weakref.ref[Number]]") -> None:
        """`made` has all the numbers of the trace."""
        self._recorder, self._made, self._known = recorder, made, None
        made.append(weakref.ref(self))
        self._tensor = (
            tensor.detach().reshape(()).to(torch.float64 if tensor.is_floating_point() else torch.int64, copy=True)
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self._tensor.is_floating_point() else int

    def _value(self) -> object:
        if self._known is None:
            with no_function_modes():
                self._known = self._recorder.read(self._tensor)
        return self._known

    def _compared(self, compare: Callable[[Any, Any], Any], other: Any) -> Any:
        own, other = self._tensor, other._tensor if is_number(other) else other
        is_exact = type(other) is float or (type(other) in (int, bool) and abs(other) < 2**53)
        if self._known is not None or not (is_exact or isinstance(other, Tensor) and not other.dim()):
            return compare(self._value(), other)
        with no_function_modes():
            return self._recorder.read(compare(own.double() if type(other) is float else own, other))

    def __bool__(self) -> bool:
        return self != 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value(), name) if hasattr(self.__class__, name) else object.__getattribute__(self, name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy

        return numpy.asarray(self._value(), dtype)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        args, kwargs = plain((args, kwargs or {}))
        return function(*args, **kwargs)


def is_number(value: object) -> bool:
    return issubclass(type(value), Number)


def plain(value: Any) -> Any:
    """The arguments of a call, with Python's own numbers."""
    if is_number(value):
        return value._value()
    if type(value) is slice:
        return slice(*plain((value.start, value.stop, value.step)))
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if type(value) in (list, tuple) else value


def _forward(name: str, function: Callable[..., object], is_reflected: bool = False) -> None:
    def method(self: Number, *others: object) -> object:
        operands = plain((self, *others))
        return function(*operands[:: -1 if is_reflected else 1])

    setattr(Number, f"__{name}__", method)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", functools.partialmethod(Number._compared, getattr(operator, _name)))
for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    _forward(_name, getattr(operator, f"__{_name}__"))
    _forward(f"r{_name}", getattr(operator, f"__{_name}__"), is_reflected=True)
for _function in (abs, complex, divmod, float, format, hash, int, repr, round, str, math.ceil, math.floor, math.trunc):
    _forward(_function.__name__, _function)  # type: ignore[arg-type]
for _name in ("index", "invert", "neg", "pos"):
    _forward(_name, getattr(operator, _name))
