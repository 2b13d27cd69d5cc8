"""The Python state that a forward pass can reach: a record of it, to see what a trace has changed and to undo that."""

import collections
import contextlib
import dis
import functools
import gc
import operator
import os
import pickle
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from abele.capture.structure import attributes_of, has_attributes, matching, set_attribute, tensors_in
from abele.capture.weights import plain
from abele.collector import collector_paused
from abele.torch_compat.modes import no_modes
from abele.torch_compat.modules import TABLES
from abele.trace.lines import is_users

#: The value of a place that does not exist.
ABSENT: Any = object()
#: A longer container is data. It is recorded, but its items are not looked into.
_LONGEST = 10_000
_CONTAINERS = (collections.OrderedDict, dict, list, tuple, collections.deque, set)
_THREADING = (type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Event, threading.Condition)
_LEAVES = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})


#: Tells a place from all others: the ids of its owner and of its `Access`, and its key there.
Key = tuple[int, int, Any]


class Access(NamedTuple):
    """One way in which objects hold others."""

    #: What an object holds, by key.
    table: Callable[[Any], Mapping[Any, Any]]
    put: Callable[[Any, Any, Any], Any]
    remove: Callable[[Any, Any], Any] = delattr


def _set_attribute(owner: object, name: str, value: object) -> None:
    (setattr if isinstance(owner, type) else set_attribute)(owner, name, value)


def _remove_attribute(owner: object, name: str) -> None:
    (type if isinstance(owner, type) else object).__delattr__(owner, name)


def _attributes(owner: object) -> Mapping[str, object]:
    return vars(owner) if issubclass(type(owner), type | types.FunctionType) else attributes_of(owner)


def _cell(cell: types.CellType) -> Mapping[str, object]:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def _base(container: object) -> object:
    own = type(container)
    return own if own in _CONTAINERS else next((kind for kind in _CONTAINERS if issubclass(own, kind)), None)


def _plainly(method: str, container: Any, *args: Any) -> Any:
    """Call a container's method as Python's own class has it. Looking must not run what a subclass has added."""
    return getattr(_base(container), method)(container, *args)


def _items(table: object) -> Mapping[object, object]:
    return table if type(table) is dict else dict(_plainly("items", table)) if issubclass(type(table), dict) else {}


def _indexed(items: object) -> Mapping[int, object]:
    return dict(enumerate(_plainly("__iter__", items))) if _base(items) else {}


def _refill(container: object, _: None, items: list[object]) -> None:
    _plainly("clear", container)
    _plainly("update" if isinstance(container, set) else "extend", container, items)


def _draws(generator: Any) -> Mapping[None, Any]:
    if isinstance(generator, torch.Generator):
        with no_modes():
            return {None: generator.get_state().numpy().tobytes()}
    return {None: generator.getstate() if isinstance(generator, random.Random) else generator.state}


def _rewind(generator: Any, _: None, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        generator.setstate(state) if isinstance(generator, random.Random) else setattr(generator, "state", state)


ITEMS = Access(_items, functools.partial(_plainly, "__setitem__"), functools.partial(_plainly, "__delitem__"))
ATTRIBUTES = Access(_attributes, _set_attribute, _remove_attribute)
CELL = Access(_cell, setattr)
DEFINITION = Access(
    lambda f: {name: getattr(f, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}, setattr
)
#: A list, a deque or a set is one place, and so is the state of a generator of random numbers.
CONTENTS = Access(lambda items: {None: list(_plainly("__iter__", items))} if _base(items) else {}, _refill)
DRAWS = Access(_draws, _rewind)
#: Only a way through a sequence.
_INDEX = Access(_indexed, operator.setitem)


class Place(NamedTuple):
    """Where a value is held, as a path from an object that stays. It leads through whatever is there when asked."""

    root: object
    path: tuple[tuple[Access, Any], ...]
    label: str

    def owner(self) -> Any:
        owner = self.root
        for access, key in self.path[:-1]:
            owner = plain(access.table(owner).get(key, ABSENT))
        return owner

    def get(self) -> Any:
        access, key = self.path[-1]
        return plain(access.table(self.owner()).get(key, ABSENT))

    def set(self, value: object) -> None:
        if (owner := self.owner()) is not ABSENT:
            _put(owner, *self.path[-1], value)

    def step(self, access: Access, key: object) -> "Place":
        hidden = key is None or (access is ATTRIBUTES and key in (*TABLES.values(), "_modules")) or access is CELL
        text = str(key) if type(key) in (str, int) else "..."
        return Place(
            self.root, (*self.path, (access, key)), self.label if hidden else f"{self.label}.{text}".strip(".")
        )


def _put(owner: object, access: Access, key: object, value: object) -> None:
    if value is not ABSENT:
        access.put(owner, key, value)
    elif key in access.table(owner):
        access.remove(owner, key)


class Change(NamedTuple):
    place: Place
    owner: Any
    before: Any
    after: Any

    def undo(self) -> None:
        _put(self.owner, *self.place.path[-1], self.before)

    def redo(self) -> None:
        _put(self.owner, *self.place.path[-1], self.after)


class Table(NamedTuple):
    """What one object held in one way, or what it held under some `keys`."""

    place: Place
    owner: Any
    access: Access
    held: dict[Any, Any]
    keys: Iterable[Any] | None

    def now(self) -> dict[Any, Any]:
        return _copy(self.owner, self.access, self.keys)

    def differences(self) -> dict[Any, Change]:
        """Each place that holds another object now, unless that is an equal one with the very same tensors."""
        (place, owner, access, before, _), now, found = self, self.now(), {}
        if all(map(operator.is_, before.values(), now.values())) and identical(CONTENTS, [*before], [*now]):
            return {}
        for key in before | now:
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            if not identical(access, old, new) and not _is_equal(access, old, new):
                found[id(owner), id(access), key] = Change(place.step(access, key), owner, old, new)
        return found


def _is_equal(access: Access, old: object, new: object) -> bool:
    if access is DRAWS or (found := matching(old, new)) is None:
        return False
    return not found or identical(CONTENTS, found, tensors_in(old))


def identical(access: Access, one: object, other: object) -> bool:
    if access is CONTENTS and type(one) is type(other) is list:
        return len(one) == len(other) and all(map(operator.is_, one, other))
    return one is other or (access is DRAWS and pickle.dumps(one) == pickle.dumps(other))


@functools.cache
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.cache
def _operands_in(code: types.CodeType, ending: str) -> frozenset[str]:
    """The names that it gives to the instructions which end so."""
    inner = (_operands_in(constant, ending) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith(ending)).union(*inner)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def is_installed(module: object) -> bool:
    """Whether the module of this name is a library's."""
    return _is_installed(_package(module))


@functools.cache
def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names or package == "abele" or "-packages" + os.sep in file


@functools.lru_cache(maxsize=4096)
def _is_machinery(kind: type) -> bool:
    """What runs a compiled model is no part of the world that the model sees."""
    is_ours = str(kind.__module__).startswith(("abele.adapters", "abele.api", "abele.capture", "abele.runtime"))
    return (is_ours or hasattr(kind, "_abele_engine")) and not issubclass(kind, torch.nn.Module)


class Snapshot:
    """Follows attributes, containers and closures, and the methods and globals that the code on the way names.

    That code is the user's own, and that of the packages which the modules on the way come from.
    """

    @collector_paused()
    def __init__(self, roots: Mapping[str, object], code: bool = True) -> None:
        self.tensors: dict[int, tuple[torch.Tensor, Place]] = {}
        #: The objects that can change without becoming other objects. They are held, so that the ids stay theirs.
        self.objects: dict[int, object] = {}
        self.tables: list[Table] = []
        self.excused: set[Any] = set()
        self._code, self._names = code, {"forward", "__call__"}
        self._packages: set[str] = set()
        #: By `id`, the names that have been looked at in a library's modules and classes.
        self._of_libraries: dict[int, set[str]] = {}
        self._unnamed: dict[str, list[tuple[object, Place]]] = {}
        self._pending = collections.deque((root, Place(root, (), label)) for label, root in roots.items())
        if code:
            self._start("the state of `random`", random._inst)  # type: ignore[attr-defined]
            self._start("the state of `numpy.random`", np.random.get_bit_generator())  # type: ignore[attr-defined]
        self.extend("", ())

    def extend(self, label: str, root: object) -> None:
        self._start(label, root)
        while self._pending:
            self._visit(*self._pending.popleft())

    def _is_followed(self, module: object) -> bool:
        return _package(module) in self._packages or not is_installed(module)

    def _start(self, label: str, root: object) -> None:
        self._pending.append((root, Place(root, (), label)))

    def _visit(self, value: Any, place: Place) -> None:
        kind: type = type(value)
        if issubclass(kind, torch.Tensor):
            self.tensors.setdefault(id(value), (value, place))
        elif issubclass(kind, tuple):
            self._follow(place, _INDEX, _indexed(value))
        elif _is_machinery(kind):  # type: ignore[arg-type]
            if hasattr(kind, "inlined"):  # In a trace, what `abele.compile` gives is the function that it was given.
                self._start(place.label, value.inlined())
        elif id(value) not in self.objects:
            self.objects[id(value)] = value
            if issubclass(kind, dict):
                self._record(place, value, ITEMS)
            elif issubclass(kind, list | collections.deque | set):
                self._record(place, value, CONTENTS)
                self._follow(place, _INDEX, _indexed(value))
            elif (
                issubclass(kind, random.Random | np.random.BitGenerator)
                and kind is not random.SystemRandom
                or kind is torch.Generator
                and value is not torch.default_generator
            ):
                self._record(place, value, DRAWS)
            elif issubclass(kind, np.random.Generator | np.random.RandomState):
                self._start(place.label, value.bit_generator if kind is np.random.Generator else value._bit_generator)
            elif self._code:
                self._visit_code(value, place)
            if has_attributes(kind):  # type: ignore[arg-type]
                self._visit_object(value, place)

    def _visit_object(self, value: object, place: Place) -> None:
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            self._packages |= {_package(base.__module__) for base in kind.__mro__} - {"torch", "builtins", "abele"}
        followed = self._is_followed(kind.__module__)
        # A library's object with a lock or a thread, such as a writer of logs, is not ours to put back.
        if followed or not any(issubclass(type(item), _THREADING) for item in attributes_of(value).values()):
            self._record(place, value, ATTRIBUTES)
        if self._code and followed:
            self._start(kind.__name__, kind)
        elif self._code and issubclass(kind, torch.nn.Module) and id(kind) not in self._of_libraries:
            self._of_libraries[id(kind)] = {"forward"}
            self._note(Place(kind, (), kind.__name__), kind, ATTRIBUTES, ["forward"])

    def _visit_code(self, value: Any, place: Place) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._start(name, cell)
            if self._is_followed(value.__globals__.get("__name__")):
                self._visit_function(value)
        elif kind is types.CellType:
            self._record(place, value, CELL)
        elif issubclass(kind, type) and self._is_followed(value.__module__):
            self._record(Place(value, (), value.__name__), value, ATTRIBUTES, by_name=True)
            self._start("", value.__bases__)
        elif kind in _WRAPPERS:
            for name in _WRAPPERS[kind]:
                self._start(place.label, getattr(value, name))
        elif kind in _VIEWS:
            self._start(place.label, value() if kind is weakref.ref else tuple(gc.get_referents(value)))
        elif kind is threading.local:
            self._start(place.label, vars(value))
        elif kind is types.ModuleType and not is_installed(vars(value).get("__name__")):
            names = [name for name in vars(value) if not name.startswith("__")]
            self._record(Place(vars(value), (), place.label), vars(value), ITEMS, names, by_name=True)

    def _visit_function(self, function: types.FunctionType) -> None:
        names, scope = _names_in(function.__code__), function.__globals__
        self._record(Place(function, (), function.__name__), function, ATTRIBUTES)
        self._start(function.__name__, (function.__defaults__, function.__kwdefaults__))
        own = names if is_installed(scope.get("__name__")) else _operands_in(function.__code__, "_GLOBAL")
        self._record(Place(scope, (), ""), scope, ITEMS, own)
        for name in own:
            module = scope.get(name)
            if type(module) is types.ModuleType and self._is_followed(vars(module).get("__name__")):
                self._record(Place(vars(module), (), name), vars(module), ITEMS, names)
        if not is_installed(scope.get("__name__")):
            self._visit_own_function(function, names)
        for name in names - self._names:
            self._pending += self._unnamed.pop(name, ())
        self._names |= names

    def _visit_own_function(self, function: types.FunctionType, names: frozenset[str]) -> None:
        """The user may also reload it, patch what it calls of a library, or set what it reads of the environment."""
        self._note(Place(function, (), function.__name__), function, DEFINITION)
        if not names.isdisjoint(("environ", "getenv")):
            self._start("os.environ", os.environ._data)  # type: ignore[attr-defined]
        found = [(name, function.__globals__.get(name)) for name in _operands_in(function.__code__, "_GLOBAL")]
        found += [(name, sys.modules.get(name)) for name in _operands_in(function.__code__, "IMPORT_NAME")]
        for label, module in (pending := [pair for pair in found if isinstance(pair[1], types.ModuleType)]):
            scope = vars(module)
            if not is_installed(scope.get("__name__")):
                self._start(label, module)
            elif named := names.intersection(scope) - self._of_libraries.setdefault(id(module), set()):
                self._of_libraries[id(module)] |= named
                self._note(Place(scope, (), label), scope, ITEMS, {name for name in named if callable(scope[name])})
                pending += [(f"{label}.{n}", scope[n]) for n in named if isinstance(scope[n], types.ModuleType)]

    def _note(self, place: Place, owner: object, access: Access, keys: Iterable[object] | None = None) -> Table:
        """Record what it holds, without following that."""
        self.tables.append(Table(place, owner, access, _copy(owner, access, keys), keys))
        return self.tables[-1]

    def _record(
        self, place: Place, owner: object, access: Access, keys: Iterable[object] | None = None, by_name: bool = False
    ) -> None:
        table = self._note(place, owner, access, keys).held
        if by_name:
            for name, item in table.items():
                special = name.startswith("__") and name not in ("__init__", "__dict__", "__annotations__")
                queue = self._pending if special or name in self._names else self._unnamed.setdefault(name, [])
                queue.append((item, place.step(access, name)))
        elif access is not CONTENTS and access is not DRAWS:
            self._follow(place, access, table)

    def _follow(self, place: Place, access: Access, table: Mapping[Any, Any]) -> None:
        if len(table) <= _LONGEST:
            self._pending += [
                (item, place.step(access, key)) for key, item in table.items() if type(item) not in _LEAVES
            ]

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """The places that change inside are left out of `changes`."""
        before = self.differences()
        yield
        for key, change in self.differences().items():
            if key not in before or not identical(change.place.path[-1][0], before[key].after, change.after):
                self.excused.add(key)

    def changes(self) -> list[Change]:
        return [change for key, change in self.differences().items() if key not in self.excused]

    def differences(self) -> dict[object, Change]:
        return {key: change for table in self.tables for key, change in table.differences().items()}

    def restore(self) -> None:
        for change in self.differences().values():
            change.undo()


#: These show another object.
_VIEWS = {weakref.ref, types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items()))}
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _copy(owner: Any, access: Access, keys: Iterable[Any] | None) -> dict[Any, Any]:
    table = access.table(owner)
    copy = dict(table) if keys is None else {key: table[key] for key in keys if key in table}
    if access is ATTRIBUTES:
        copy.pop("__slotnames__", None)  # Copying an object leaves this on its class.
        copy |= {name: plain(copy[name]) for name in TABLES.values() if name in copy}
    return copy


@contextlib.contextmanager
def watching(probes: Mapping[object, tuple[Access, Callable[[], object]]]) -> Iterator[dict[object, str]]:
    """Gives, for each probe whose value changes inside, the line of the user's that changed it."""
    lines: dict[object, str] = {}
    values: dict[object, object] = {}
    last = [""]

    def on_line(frame: types.FrameType, event: str, _: Any) -> Any:
        for key, (access, probe) in probes.items():
            if key not in lines:
                value = probe()
                if not identical(access, values.setdefault(key, value), value):
                    lines[key] = last[0]
                    del values[key]
        while event == "return" and frame.f_back and not is_users((frame := frame.f_back).f_code.co_filename):
            pass
        last[0] = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if is_users(frame.f_code.co_filename) else None)
    try:
        yield lines
    finally:
        sys.settrace(before)
