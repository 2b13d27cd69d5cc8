"""Finding the tensors in nested arguments and results, putting others in their places, and comparing the rest."""

import argparse
import copy
import copyreg
import dataclasses
import enum
import functools
import sys
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from abele.trace import untraced

_Entry = TypeVar("_Entry")


class Parser(NamedTuple):
    """Takes apart and rebuilds a type of container."""

    tensors: Callable[[Any], Iterable[torch.Tensor]]
    rebuild: Callable[[Any, Iterator[torch.Tensor]], Any]
    #: What each call must have in common with the first, with the tensors in the same order.
    fixed: Callable[[Any], Any]


#: Each serves its type's subclasses too.
PARSERS: dict[type, Parser] = {}


def registered_for(value: object, table: Mapping[type, _Entry]) -> _Entry | None:
    if not table:
        return None
    inherited = (entry for kind, entry in table.items() if isinstance(value, kind))
    return table.get(type(value)) or next(inherited, None)


#: The classes of Python's own library that are made to hold a user's data.
_HOLDERS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
_SEQUENCES, _TABLES = (tuple, list, deque), (dict, types.MappingProxyType)
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})


class Opaque:
    """What stands in for a value in a trace, and is not looked into."""


@functools.lru_cache(maxsize=4096)
def has_attributes(kind: type) -> bool:
    if issubclass(kind, Opaque):
        return False
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    standard = packages <= sys.stdlib_module_names and not dataclasses.is_dataclass(kind)
    return kind in _HOLDERS or not (standard or issubclass(kind, type | types.ModuleType | enum.Enum | torch.Tensor))


def attributes_of(value: object) -> dict[str, object]:
    """An object's own attributes, in slots too. Objects of Python's library, such as loggers, count as having none."""
    kind: type = type(value)
    if kind in _PLAIN or not has_attributes(kind):
        return {}
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        own = {}
    slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    return own | {name: getattr(value, name) for name in slots if hasattr(value, name)} if slots else own


def set_attribute(value: object, name: str, item: object) -> None:
    """Set what `attributes_of` gives, whatever the class does on assignment."""
    if name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        object.__setattr__(value, name, item)
    else:
        vars(value)[name] = item


def _is_code(value: object) -> bool:
    """A graph's `Data` can be called, but is a collection."""
    return isinstance(value, torch.nn.Module) or callable(value) and not isinstance(value, Collection)


def tensors_in(value: object, whole: Container[int] = ()) -> list[torch.Tensor]:
    """The tensors in containers, registered types and the attributes of objects, depth first.

    Modules and other callables are not looked into, nor are the objects whose `id` is in `whole`.
    """
    return [leaf for leaf in leaves_of(value, whole) if isinstance(leaf, torch.Tensor)]


def leaves_of(value: object, whole: Container[int] = ()) -> list[object]:
    """Those tensors, and the objects that hold none."""
    found: list[object] = []
    _collect(value, whole, found, set(), True)
    return found


def _collect(value: object, whole: Container[int], found: list[object], seen: set[int], outermost: bool) -> None:
    """Within one object, whose parts may refer to each other in any way, each other object counts once."""
    if isinstance(value, torch.Tensor):
        found.append(value)
    elif type(value) in _PLAIN or id(value) in seen or id(value) in whole or isinstance(value, weakref.ref):
        pass
    elif parser := registered_for(value, PARSERS):
        found += parser.tensors(value)
    elif isinstance(value, _SEQUENCES + _TABLES):
        seen.add(id(value))
        for item in value.values() if isinstance(value, _TABLES) else value:
            _collect(item, whole, found, seen, outermost)
        seen.remove(id(value))
    else:
        start, seen = len(found), set(seen) if outermost else seen
        seen.add(id(value))
        for item in () if _is_code(value) else attributes_of(value).values():
            _collect(item, whole, found, seen, False)
        if not any(isinstance(leaf, torch.Tensor) for leaf in found[start:]):
            found[start:] = [value]


def with_tensors(template: Any, tensors: Iterable[Any], whole: Container[int] = ()) -> Any:
    """A copy of `template` with `tensors` where `tensors_in` found its own."""
    return _fill(template, iter(tensors), whole, {}, True)


def _fill(value: Any, tensors: Iterator[Any], whole: Container[int], seen: dict[int, Any], outermost: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if type(value) in _PLAIN or id(value) in whole:
        return value
    if id(value) in seen:
        return seen[id(value)]
    if parser := registered_for(value, PARSERS):
        return parser.rebuild(value, tensors)
    if isinstance(value, _SEQUENCES + _TABLES):
        seen[id(value)] = value
        items = value.values() if isinstance(value, _TABLES) else value
        filled = _like(value, [_fill(item, tensors, whole, seen, outermost) for item in items])
        del seen[id(value)]
        return filled
    if isinstance(value, weakref.ref) and seen.get(id(value()), value()) is not value():
        return weakref.ref(seen[id(value())])
    seen, found = dict(seen) if outermost else seen, list[object]()
    _collect(value, whole, found, set(seen), False)
    filled = seen[id(value)] = value if not found or found[0] is value else copy.copy(value)
    for name, item in attributes_of(value).items() if filled is not value else ():
        set_attribute(filled, name, _fill(item, tensors, whole, seen, False))
    return filled


def swapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of some nested containers, with what `change` gives in place of each item."""
    if (new := change(value)) is not value or not isinstance(value, _SEQUENCES + _TABLES):
        return new
    return _like(value, [swapped(item, change) for item in (value.values() if isinstance(value, _TABLES) else value)])


def _like(container: Any, items: list[Any]) -> Any:
    if isinstance(container, types.MappingProxyType):
        return types.MappingProxyType(dict(zip(container, items, strict=True)))
    if isinstance(container, dict):
        # Subclasses have constructors of their own (defaultdict, transformers' outputs), which copying respects.
        filled = copy.copy(container)
        for key, item in zip(list(container), items, strict=True):
            filled[key] = item
        return filled
    if isinstance(container, deque):
        return type(container)(items, container.maxlen)
    return type(container)(*items) if hasattr(container, "_make") else type(container)(items)


def without_values(value: object, whole: Container[int] = ()) -> object:
    """A copy whose tensors have only their shapes and dtypes."""
    specs = [(tensor.shape, tensor.dtype) for tensor in tensors_in(value, whole)]
    with untraced():
        empty = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in specs]
    return with_tensors(value, empty, whole)


class Mismatch(Exception):
    """Two values differ by more than the contents of their tensors."""

    @classmethod
    def of(cls, what: str, name: str, first: object, now: object) -> "Mismatch":
        return cls(f"{what} mismatch for {name}: expected {first} but got {now}.")


def match(name: str, first: Any, now: Any, found: list[torch.Tensor], seen: dict[int, Any] | None = None) -> None:
    """Add the tensors of `now` to `found`, in the order of those of `first`."""
    if isinstance(first, torch.Tensor) and isinstance(now, torch.Tensor):
        if first.dtype is not now.dtype:
            raise Mismatch.of("Data type", name, first.dtype, now.dtype)
        if first.shape != now.shape:
            raise Mismatch.of("Shape", name, first.shape, now.shape)
        found.append(now)
    elif first is now or isinstance(first, weakref.ref) and isinstance(now, weakref.ref):
        return
    elif type(first) is not type(now):
        raise Mismatch.of("Type", name, type(first), type(now))
    elif seen and id(first) in seen:
        if seen[id(first)] is not now:
            raise Mismatch.of("Object", name, "one that occurs earlier in the argument", "another")
    elif parser := registered_for(first, PARSERS):
        match(name, parser.fixed(first), parser.fixed(now), found)
    elif isinstance(first, _SEQUENCES):
        if len(first) != len(now):
            raise Mismatch.of("Length", name, f"{len(first)} elements", len(now))
        for index, (item, other) in enumerate(zip(first, now, strict=True)):
            match(f"{name}[{index}]", item, other, found, seen)
    elif isinstance(first, _TABLES):
        match_keys(name, first, now)
        for key, item in first.items():
            match(f"{name}[{key}]", item, now[key], found, seen)
    elif attributes := _compared_attributes(first):
        seen = {} if seen is None else seen
        seen[id(first)] = now
        others = _compared_attributes(now)
        match_keys(name, attributes, others)
        for key, item in attributes.items():
            match(f"{name}.{key}", item, others[key], found, seen)
    elif not (
        np.array_equal(first, now) if isinstance(first, np.ndarray) else first == now or first != first and now != now
    ):
        raise Mismatch.of("Value", name, first, now)


def _compared_attributes(value: object) -> dict[str, object]:
    """What a mapping privately keeps beside its items, such as a tokenizer's offsets, is no part of its value."""
    if not isinstance(value, Mapping):
        return attributes_of(value) if dataclasses.is_dataclass(value) or tensors_in(value) else {}
    return {
        name: item
        for name, item in attributes_of(value).items()
        if name[0] != "_" or isinstance(item, dict) or tensors_in(item, {id(value)})
    }


def match_keys(name: str, first: Mapping[Any, Any], now: Mapping[Any, Any]) -> None:
    if first.keys() != now.keys():
        differences = {"Unexpected": now.keys() - first.keys(), "Missing": first.keys() - now.keys()}
        parts = [
            f"{kind} arguments: {', '.join(sorted(map(str, keys)))}." for kind, keys in differences.items() if keys
        ]
        raise Mismatch(f"Keys mismatch for {name}: {' '.join(parts)}")


def matching(first: object, now: object) -> list[torch.Tensor] | None:
    """The tensors of `now` in the order of those of `first`, unless the two differ in more."""
    found: list[torch.Tensor] = []
    try:
        match("", first, now, found)
    except (Mismatch, RuntimeError, ValueError):  # Not every `==` gives a truth value.
        return None
    return found
