"""A check, in microseconds, that the objects which a trace could reach hold the very same objects."""

import ctypes
import functools
import gc
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from abele.capture.places import ATTRIBUTES, CELL, CONTENTS, DRAWS, ITEMS, Key, Table

_PLAIN = (dict, OrderedDict, defaultdict, list, set, deque)
#: Follows each object, so that what moves from the end of one to the start of the next is seen.
_END = (None,)
#: What reads the versions, what they were, the tables that have none, and each table's dict.
_Noted = tuple[Callable[[], np.ndarray], bytes, "_Contents", list[object]]


class Watch:
    """A model has thousands of dicts, which each call finds outside the cache. So their versions are read first."""

    def __init__(self, tables: Iterable[Table], skipped: Collection[Key]) -> None:
        """It starts from the world as it is now, and overlooks the `skipped` places."""
        self._tables, self._skipped = list(tables), skipped
        self._all = _Contents(self._tables, skipped)
        self._noted = self._split([_dict_of(table) if _has_versions() else None for table in self._tables])

    def _split(self, dicts: list[object]) -> _Noted:
        """Each table has a dict whose version stands for it, or else None."""
        read = _version_reader([each for each in dicts if each is not None])
        others = [table for table, each in zip(self._tables, dicts, strict=True) if each is None]
        return read, read().tobytes(), _Contents(others, self._skipped), dicts

    def is_quiet(self) -> bool:
        read, versions, others, dicts = self._noted
        if (now := read()).tobytes() == versions:
            return others.are_same()
        if not self._all.are_same():
            return False
        # Such a dict is likely to be written again, as a script's globals are.
        is_same = iter(now == np.frombuffer(versions, np.uint64))
        noted = self._split([each if each is not None and next(is_same) else None for each in dicts])
        if is_quiet := self._all.are_same():  # Another thread may have written meanwhile.
            self._noted = noted
        return is_quiet


def _dict_of(table: Table) -> object:
    """The one that holds all of the table, if there is one."""
    owner = table.owner
    if table.access is ITEMS:
        return None if issubclass(type(owner), OrderedDict) and table.held else owner  # Its order is kept apart.
    if table.access is not ATTRIBUTES or hasattr(type(owner), "__slots__"):
        return None
    return gc.get_referents(vars(owner))[0] if issubclass(type(owner), type) else _attributes(owner)


def _version_reader(dicts: Sequence[object]) -> Callable[[], np.ndarray]:
    """Up to Python 3.13, the word after a dict's length changes with each write. The caller keeps the dicts alive."""
    words = np.array([id(each) + object.__basicsize__ + 8 for each in dicts or [_PLAIN]], np.intp) // 8
    memory = (ctypes.c_uint64 * int(np.ptp(words) + 1)).from_address(int(words.min()) * 8)
    return functools.partial(np.frombuffer(memoryview(memory), np.uint64).__getitem__, words - words.min())


@functools.cache
def _has_versions() -> bool:
    probe = type("Probe", (), {})()
    read, seen = _version_reader([vars(probe)]), set()
    for probe.number in range(100):  # Enough for the interpreter to take its shortcuts.
        seen.add(read().tobytes())
    return len(seen) == 100


class _Contents:
    """The collector lists what an object holds, whatever its class, and runs none of that class's code."""

    def __init__(self, tables: Iterable[Table], skipped: Collection[Key]) -> None:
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
            if hasattr(type(table.owner), "__slots__"):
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

    def are_same(self) -> bool:
        if not (self._wholes or self._parts):
            return not any(self._empty)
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
