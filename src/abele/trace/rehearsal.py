"""Runs that only check a trace. Nothing that they do may be seen outside."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Value = TypeVar("_Value")
_rehearsing: ContextVar[bool] = ContextVar("rehearsing", default=False)
_answers: ContextVar[dict[Hashable, object] | None] = ContextVar("answers", default=None)


@contextmanager
def _setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def rehearsing() -> AbstractContextManager[None]:
    return _setting(_rehearsing, True)


def is_rehearsal() -> bool:
    return _rehearsing.get()


def remembering_answers() -> AbstractContextManager[None]:
    return _setting(_answers, {})


def answers() -> dict[Hashable, object]:
    """What the host's functions gave while they were traced. A rehearsal takes that, and does not call them."""
    return {} if (known := _answers.get()) is None else known
