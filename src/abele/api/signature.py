"""What a program has fixed of the values that a call gives it, and the tensors and numbers that it takes from them."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abele.api.numbers import EXACT
from abele.api.world import is_data
from abele.capture.places import ABSENT, Place
from abele.capture.structure import Opaque, leaves_of, matching, swapped, tensors_in, with_tensors, without_values
from abele.errors import Untraceable
from abele.ir.trees import Args, Kwargs


class Unread(Opaque):
    """Takes the place of a value in a trace, to show that the step does nothing with it."""

    def __init__(self, kind: type, on_read: Callable[[], None]) -> None:
        object.__setattr__(self, "held", (kind, on_read))

    def __getattribute__(self, name: str) -> object:
        return object.__getattribute__(self, "held")[0] if name == "__class__" else _read(self)


def _read(probe: Unread, *_: object, **__: object) -> object:
    object.__getattribute__(probe, "held")[1]()
    raise Untraceable("it reads a value that keeps changing")


for _name in "setattr delattr getitem setitem delitem iter next len contains bool call eq ne hash repr format".split():  # noqa: SIM905
    setattr(Unread, f"__{_name}__", _read)


def unread_name(position: int) -> str:
    """Of the class that stands at this position, for errors to give away."""
    return f"Unread{position}_"


def is_plain_number(value: object) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < EXACT)


def numbers_in(value: Any) -> list[Any]:
    return _without_numbers(value)[1]


def _without_numbers(value: object) -> tuple[object, list[object]]:
    """A copy that has each number's type in its place, and those numbers."""
    found: list[object] = []
    return swapped(value, lambda x: found.append(x) or _KINDS[isinstance(x, float)] if is_plain_number(x) else x), found  # type: ignore[func-returns-value]


_KINDS = (Opaque(), Opaque())


def objects_in(value: object) -> list[object]:
    """What a step is given as it is: objects that hold no tensor, and those that hold a part of a model."""
    found: list[object] = []

    def look(item: object) -> object:
        if not isinstance(item, Tensor | list | tuple | dict):
            parts = leaves_of(item)
            is_whole = any(isinstance(part, torch.nn.Module | torch.nn.Parameter) for part in parts)
            found.extend([item] if is_whole else (part for part in parts if not is_data(part)))
        return item

    swapped(value, look)
    return found


#: A container with more numbers is a table, not some settings.
_MOST_NUMBERS = 64
_TENSOR, _NUMBER, _UNREAD, _WITH_NUMBERS, _OTHER = range(5)


class Signature:
    def __init__(
        self,
        count: int,
        keywords: Sequence[str],
        places: Sequence[Place],
        values: Sequence[object],
        varying: Container[int],
        unread: Container[int],
    ) -> None:
        """`values` are the arguments, and then what the places hold. The containers have positions among them."""
        self.count, self.keywords, self.places = count, tuple(keywords), places
        self._getters = [_getter(place) for place in places]
        self._parts: list[tuple[int, object, int]] = []
        self._whole = {
            id(each): each for i, value in enumerate(values) if i not in unread for each in objects_in(value)
        }
        for position, value in enumerate(values):
            if isinstance(value, Tensor):
                self._parts.append((_TENSOR, None, 1))
            elif position in varying and is_plain_number(value):
                self._parts.append((_NUMBER, type(value), 0))
            elif position in unread:
                self._parts.append((_UNREAD, type(value), 0))
            else:
                takes = position in varying and len(numbers_in(value)) <= _MOST_NUMBERS
                kind, value = (_WITH_NUMBERS, _without_numbers(value)[0]) if takes else (_OTHER, value)
                record = swapped(value, lambda x: x.copy() if isinstance(x, np.ndarray) else x)
                self._parts.append((kind, without_values(record, self._whole), len(tensors_in(value, self._whole))))
        #: The numbers, by position among all, that the program has taken for constants after all.
        self.fixed: list[tuple[int, float]] = []
        #: Whether objects must be the same ones, not only equal.
        self.needs_identity = False

    def values(self, args: Args, kwargs: Kwargs) -> list[object] | None:
        if len(args) != self.count or tuple(kwargs) != self.keywords:
            return None
        return [*args, *kwargs.values(), *[get() for get in self._getters]]

    def match(self, values: list[Any]) -> tuple[list[Tensor], list[float]] | None:
        """The tensors and the numbers, if all else is as it was. Plain tensors are not looked at."""
        tensors, numbers = [], []
        for value, (kind, first, count) in zip(values, self._parts, strict=True):
            if kind == _TENSOR:
                if not isinstance(value, Tensor):
                    return None
                tensors.append(value)
            elif kind == _NUMBER:
                if type(value) is not first or (first is int and abs(value) >= EXACT):
                    return None
                numbers.append(value)
            elif kind == _UNREAD:
                if type(value) is not first:
                    return None
            elif value is not first:
                value, own = _without_numbers(value) if kind == _WITH_NUMBERS else (value, [])
                found = matching(first, value)
                if found is None or len(found) != count or not self._has_the_objects(value):
                    return None
                tensors += found
                numbers += own
        for position, number in self.fixed:
            if numbers[position] != number:
                return None
        return tensors, numbers

    def _has_the_objects(self, value: object) -> bool:
        return not self.needs_identity or all(id(each) in self._whole or each in _KINDS for each in objects_in(value))

    def filled(
        self, values: list[object], tensors: Iterator[Tensor], numbers: Iterator[object], on_read: Callable[[int], None]
    ) -> list[object]:
        """The values for a trace. Containers, and objects that hold tensors, are copies."""
        filled: list[object] = []
        for position, (value, (kind, _, _)) in enumerate(zip(values, self._parts, strict=True)):
            if kind == _UNREAD:
                probe = type(unread_name(position), (Unread,), {})
                filled.append(probe(type(value), functools.partial(on_read, position)))
            else:
                value = with_tensors(value, tensors, self._whole)
                takes = kind in (_NUMBER, _WITH_NUMBERS)
                filled.append(swapped(value, lambda x: next(numbers) if is_plain_number(x) else x) if takes else value)
        return filled


def _getter(place: Place) -> Callable[[], object]:
    return functools.partial(place.root.get, place.path[0][1], ABSENT) if type(place.root) is dict else place.get
