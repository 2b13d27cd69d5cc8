"""Finding the tensors in nested arguments and results, and putting others in their places."""

import abc
import copy
import dataclasses
import enum
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from abele.frontends.poptorch.errors import Error


class ICustomArgParser(abc.ABC):
    """Teaches PopTorch to take apart and rebuild a container type of the user's own."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Any:
        """Yield each tensor in `struct`, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """A new object like `original_structure`, whose tensors are drawn from the iterator in that order."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Set the parser for a type and its subclasses, or with `None` remove it."""
    if arg_parser is None:
        _parsers.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        _parsers[arg_data_type] = arg_parser
    else:
        raise Error(f"arg_parser must inherit from ICustomArgParser, which {type(arg_parser).__name__} does not.")


def parser_for(value: Any) -> ICustomArgParser | None:
    if not _parsers:
        return None
    inherited = (parser for kind, parser in _parsers.items() if isinstance(value, kind))
    return _parsers.get(type(value)) or next(inherited, None)


def fields_of(value: Any, objects: bool = False) -> dict[str, Any] | None:
    """The attributes of a dataclass, or with `objects` of any plain object; `None` for other values."""
    if isinstance(value, type | types.ModuleType | enum.Enum) or callable(value):
        return None
    return getattr(value, "__dict__", None) if objects or dataclasses.is_dataclass(value) else None


def tensors_in(value: Any, objects: bool = False) -> list[torch.Tensor]:
    """The tensors in tuples, lists, dicts, dataclasses and registered types, depth first.

    With `objects`, also those in the attributes of other objects, such as the cache in a language model's result.
    """
    found: list[torch.Tensor] = []
    _collect(value, objects, found, ())
    return found


def _collect(value: Any, objects: bool, found: list[torch.Tensor], above: tuple[int, ...]) -> None:
    if isinstance(value, torch.Tensor):
        found.append(value)
    elif parser := parser_for(value):
        found += parser.yieldTensors(value)
    elif id(value) not in above:
        items = value if isinstance(value, dict | tuple | list) else fields_of(value, objects) or ()
        for item in items.values() if isinstance(items, dict) else items:
            _collect(item, objects, found, (*above, id(value)))


def with_tensors(template: Any, tensors: Iterable[Any], objects: bool = False) -> Any:
    """A copy of `template` with `tensors` where `tensors_in` found its own."""
    return _fill(template, iter(tensors), objects, ())


def _fill(value: Any, tensors: Iterator[Any], objects: bool, above: tuple[int, ...]) -> Any:
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if parser := parser_for(value):
        return parser.reconstruct(value, tensors)
    if id(value) in above:
        return value
    above = (*above, id(value))
    if isinstance(value, tuple | list):
        items = [_fill(item, tensors, objects, above) for item in value]
        return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict):
        # Subclasses have constructors of their own (defaultdict, transformers' outputs), which copying respects.
        filled = copy.copy(value)
        for key, item in value.items():
            filled[key] = _fill(item, tensors, objects, above)
        return filled
    if (fields := fields_of(value, objects)) and tensors_in(value, objects):
        filled = copy.copy(value)
        vars(filled).update(_fill(fields, tensors, objects, above))
        return filled
    return value
