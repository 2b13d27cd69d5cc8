"""The Python objects that a step can reach. They are premises, but for the places that have been seen to change."""

import array
import contextlib
import functools
import mmap
import operator
import queue
import socket
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abele.capture.places import ABSENT, ATTRIBUTES, CELL, CONTENTS, DRAWS, ITEMS, Change, Key, Place, Snapshot, Table
from abele.capture.structure import attributes_of, leaves_of
from abele.capture.watch import Watch
from abele.errors import Untraceable
from abele.torch_compat.checks import global_hooks, role_of

#: A longer container of data is compared on each call only if the step reads it.
_LONGEST = 1_000
_CONTAINERS = (list, tuple, dict, deque)
_STREAMS = (Iterator, socket.socket, queue.Queue, queue.SimpleQueue, bytearray, memoryview, array.array, mmap.mmap)
_SHARED_MEMORY = ("multiprocessing.", "ctypes")
_SETTABLE = (ATTRIBUTES, ITEMS, CELL)
_VALUES = frozenset({int, float, complex, str, bytes, torch.dtype, torch.device})


def key_of(place: Place) -> Key:
    """Of a place whose root is its owner."""
    return id(place.root), id(place.path[0][0]), place.path[0][1]


def pinned(change: Change) -> Place:
    return Place(change.owner, change.place.path[-1:], change.place.label)


def is_data(value: object) -> bool:
    """Whether it is numbers, text, arrays and tensors, but no part of a model."""
    if isinstance(value, dict) and any(isinstance(key, Tensor) for key in value):
        return False
    kinds = Tensor | np.ndarray | np.generic
    return all(isinstance(x, kinds) and not isinstance(x, torch.nn.Parameter) for x in leaves_of(value))


def _is_an_object(value: object) -> bool:
    """One that a step may never look at, as a model's trainer is."""
    return (
        not isinstance(value, (*_CONTAINERS, torch.optim.Optimizer))
        and not callable(value)
        and bool(attributes_of(value))
    )


def differences(tables: Iterable[Table]) -> dict[Key, Change]:
    """The places that hold another object now. An equal list counts, since it may be changed later."""
    found: dict[Key, Change] = {}
    for table in tables:
        (place, owner, access, before, _), now = table, table.now()
        if len(before) == len(now) and all(map(operator.is_, chain(before, before.values()), chain(now, now.values()))):
            continue
        if access not in (*_SETTABLE, CONTENTS):
            found |= table.differences()
            continue
        for key in before | now:
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            if not (_are_same(old, new) if access is CONTENTS else _is_same(old, new)):
                found[id(owner), id(access), key] = Change(place.step(access, key), owner, old, new)
    return found


def _are_same(old: Any, new: Any) -> bool:
    return len(old) == len(new) and all(map(_is_same, old, new))


def _is_same(old: object, new: object) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    return _are_same(old, new) if isinstance(old, tuple) else type(old) in _VALUES and old == new


class Restless:
    """The places whose values a step takes as it takes arguments, or else is shown not to read."""

    def __init__(self) -> None:
        self._places: dict[Key, Place] = {}
        #: Those whose own value has changed, not only something within it, and those that the step reads.
        self._given: set[Key] = set()
        self.read: set[Key] = set()
        #: Those that hold what no trace may touch, since that could not be undone.
        self.streams: set[Key] = set()

    def note(self, change: Change) -> Place | None:
        """Gives the place that is an argument from now on, if any."""
        place, owner, holders = change.place, change.place.root, []
        for access, key in place.path:
            holders += [Place(owner, ((access, key),), place.label)] * (access in _SETTABLE)
            owner = Place(owner, ((access, key),), "").get()
        self._places |= {key_of(each): each for each in holders if _is_an_object(each.get())}
        if not holders or change.before is ABSENT or _is_a_switch(value := holders[-1].get()):
            return None
        return self._give(holders[-1]) if is_data(value) else None

    def _give(self, place: Place) -> Place:
        self._places[key_of(place)] = place
        self._given.add(key_of(place))
        return place

    @contextlib.contextmanager
    def blanked(
        self, roots: dict[str, object], inputs: list[Tensor]
    ) -> Iterator[tuple[Snapshot, list[Place], list[object]]]:
        """Inside, the places hold None. Gives a record of the rest, with those that can be reached and their values."""
        self._foresee(_snapshot(roots, inputs))
        taken = [(place, value) for place in self._places.values() if self._takes(place, value := place.get())]
        try:
            for place, _ in taken:
                place.set(None)
            snapshot = _snapshot(roots, inputs)
            owners = {id(table.owner) for table in snapshot.tables}
            for place, value in taken:
                if id(place.root) not in owners:
                    place.set(value)
            reached = [(place, value) for place, value in taken if id(place.root) in owners]
            yield snapshot, [place for place, _ in reached], [value for _, value in reached]
        finally:
            for place, value in taken:
                place.set(value)

    def _takes(self, place: Place, value: object) -> bool:
        key = key_of(place)
        if key in self.streams and key in self.read and not _is_a_switch(value):
            raise Untraceable(f"it uses {place.label}, which is an iterator, a file, a buffer or the like")
        return not _is_a_switch(value) and (is_data(value) if key in self._given else key not in self.read)

    def _foresee(self, snapshot: Snapshot) -> None:
        """Learning rates change, and a change within an array or a long container would not be seen."""
        recorded = {id(table.owner) for table in snapshot.tables}
        self._places = {key: place for key, place in self._places.items() if key[0] in recorded}
        for optimizer in snapshot.objects.values():
            for group in optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else ():
                if isinstance(group.get("lr"), float):
                    self._give(Place(group, ((ITEMS, "lr"),), "the learning rate"))
        for place, owner, access, held, _ in snapshot.tables:
            for key, value in held.items() if access in _SETTABLE and len(held) <= _LONGEST else ():
                if type(value) in _VALUES or str(key).startswith("__"):
                    continue
                if _holds(_is_bulk, value) and is_data(value):
                    self._give(Place(owner, ((access, key),), place.step(access, key).label))
                elif _holds(functools.partial(is_stream, recorded=recorded), value):
                    found = Place(owner, ((access, key),), place.step(access, key).label)
                    self._places[key_of(found)] = found
                    self.streams.add(key_of(found))


def _is_a_switch(value: object) -> bool:
    """Code tells these apart by identity, which nothing can stand in for."""
    return value is None or value is ABSENT or type(value) is bool


def _holds(is_one: Callable[[Any], bool], value: Any) -> bool:
    """Whether it is one, or a sequence with one, which has no place of its own there."""
    if type(value) in (list, tuple, deque) and len(value) <= _LONGEST:
        return any(_holds(is_one, item) for item in value if item is not value)
    return is_one(value)


def _is_bulk(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (type(value) in _CONTAINERS and len(value) > _LONGEST)


def is_stream(value: object, recorded: Container[int]) -> bool:
    """That includes a library's object with a lock or a thread, such as a writer of logs, which is not `recorded`."""
    if issubclass(type(value), _STREAMS) or type(value).__module__.startswith(_SHARED_MEMORY):
        return True
    return id(value) not in recorded and not callable(value) and bool(attributes_of(value))


def _snapshot(roots: dict[str, object], inputs: list[Tensor]) -> Snapshot:
    snapshot = Snapshot(roots | {"torch's hooks": tuple(global_hooks())})
    for tensor, place in [*snapshot.tensors.values(), *((tensor, None) for tensor in inputs)]:
        attributes = vars(tensor) if place else None
        snapshot.extend(place.label if place else "an argument", (*role_of(tensor)[1:], attributes))
    return snapshot


class Assumptions:
    """What the objects that a trace could reach held."""

    def __init__(self, tables: Iterable[Table], own: Collection[Key]) -> None:
        """The `own` places are left out."""
        self._tables, self._own = [table for table in tables if table.access is not DRAWS], own
        self.note()

    def note(self) -> None:
        """Take the present objects, which are equal to those of the trace, for them."""
        self.hold = Watch(self._tables, self._own).is_quiet

    def changes(self) -> list[Change]:
        return [change for key, change in differences(self._tables).items() if key not in self._own]
