"""A check, in microseconds, that the objects which a trace could reach hold the very same objects."""

import ctypes
import functools
import gc
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

from abele.capture.places import ATTRIBUTES, CELL, CONTENTS, DRAWS, ITEMS, Key, Table

_PLAIN = (dict, OrderedDict, defaultdict, list, set, deque)
#: Follows each object, so that what moves from the end of one to the start of the next is seen.
_END = (None,)


class Watch:
    """The collector lists what an object holds, whatever its class, and runs none of that class's code."""

    def __init__(self, tables: Iterable[Table], skipped: Collection[Key]) -> None:
        """It starts from the world as it is now, and overlooks the `skipped` places."""
        self._empty: list[object] = []
        self._wholes: list[object] = []
        self._parts: list[Callable[[], tuple[object, ...]]] = []
        partly = {key[:2] for key in skipped}
        for table in tables:
            whole = id(table.owner), id(table.access)
            if table.keys is not None or whole in partly:
                self._add_places(table, [key for key in table.now() if (*whole, key) not in skipped])
            elif table.access is not DRAWS:
                self._add_whole(table)
        self._held = self._now()  # Kept, so that the addresses stay theirs.
        self._size = len(self._held) * tuple.__itemsize__
        self._addresses = ctypes.string_at(id(self._held) + tuple.__basicsize__, self._size)

    def _add_whole(self, table: Table) -> None:
        owner: Any = table.owner
        if table.access is ATTRIBUTES:
            owner = _attributes(table.owner)
            if owner is None or hasattr(type(table.owner), "__slots__"):
                self._wholes += [table.owner, _END]
            if owner and len(gc.get_referents(owner)) < len(owner):  # As a class's, which is only a view.
                return self._parts.append(functools.partial(tuple, owner.values()))
        if type(owner) in _PLAIN and not owner:
            self._empty.append(owner)
        elif owner is not None:
            self._wholes += [owner, _END]
            self._parts += [functools.partial(tuple, dict.keys(owner))] if table.access is ITEMS else []

    def _add_places(self, table: Table, keys: list[object]) -> None:
        if table.access is CELL or table.access is CONTENTS or table.access is DRAWS:
            return
        live = _attributes(table.owner) if table.access is ATTRIBUTES else table.owner
        if type(live) not in _PLAIN or not all(key in live for key in keys):
            self._parts.append(lambda: (*(now := table.now()), *map(now.__getitem__, keys)))
            return
        self._parts += [functools.partial(operator.itemgetter(*keys, keys[0]), live)] if keys else []
        self._parts += [functools.partial(tuple, live)] if table.keys is None else []

    def _now(self) -> tuple[object, ...]:
        return tuple(gc.get_referents(*self._wholes, *map(operator.call, self._parts)))

    def is_quiet(self) -> bool:
        try:
            now = self._now()
        except (LookupError, RuntimeError):
            return False
        # Comparing the tuples would take equal objects for the same, and comparing their items takes far longer.
        is_alike = len(now) == len(self._held) and not any(self._empty)
        return is_alike and ctypes.string_at(id(now) + tuple.__basicsize__, self._size) == self._addresses


def _attributes(owner: object) -> Any:
    try:
        return vars(owner) if issubclass(type(owner), type) else object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None
