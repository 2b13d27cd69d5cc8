"""Floating-point exceptions: an operation that makes a NaN or an infinity out of ordinary numbers is an error."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from abele.errors import AbeleError
from abele.torch_compat.modes import DispatchMode

_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}


class FloatChecks(DispatchMode):
    """Checks each operation's results. NaNs and infinities that were given to it may pass through,
    except that a comparison, which would hide a NaN, refuses one."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(_floats([args, list((kwargs or {}).values())]))
        had_nan, had_infinity = _any(given, torch.isnan, math.isnan), _any(given, torch.isinf, math.isinf)
        if had_nan and func.overloadpacket.__name__ in _COMPARISONS:
            raise _exception(func, "a NaN was compared")
        result = func(*args, **(kwargs or {}))
        if had_nan or "empty" in func.__name__:
            return result
        made = list(_floats([result]))
        if _any(made, torch.isnan, math.isnan):
            raise _exception(func, "an invalid operation gave NaN")
        if not had_infinity and _any(made, torch.isinf, math.isinf):
            raise _exception(func, "an overflow or a division by zero gave infinity")
        return result


def _floats(values: Iterable[Any]) -> Iterator[torch.Tensor | float]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _floats(value)
        elif isinstance(value, float) or (isinstance(value, torch.Tensor) and value.is_floating_point()):
            yield value


def _any(values: list[Any], of_tensor: Callable[[Any], torch.Tensor], of_number: Callable[[Any], bool]) -> bool:
    return any(of_number(value) if isinstance(value, float) else of_tensor(value).any() for value in values)


def _exception(func: Any, what: str) -> AbeleError:
    return AbeleError(
        f"Floating point exception in {func}: {what}. "
        "Check that operation's inputs, or turn floating-point exceptions off to let such values through."
    )
