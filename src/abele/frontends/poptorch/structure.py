"""Finding the tensors in nested arguments and results, and putting others in their places."""

import abc
import copy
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


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in tuples, lists, dicts and registered types, depth first."""
    if isinstance(value, torch.Tensor):
        return [value]
    if parser := parser_for(value):
        return list(parser.yieldTensors(value))
    if isinstance(value, dict | tuple | list):
        return [
            tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(item)
        ]
    return []


def with_tensors(template: Any, tensors: Iterable[Any]) -> Any:
    """A copy of `template` with `tensors` where `tensors_in` found its own."""
    return _fill(template, iter(tensors))


def _fill(value: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if parser := parser_for(value):
        return parser.reconstruct(value, tensors)
    if isinstance(value, dict):
        # Subclasses have constructors of their own (defaultdict, transformers' outputs), which copying respects.
        filled = copy.copy(value)
        for key, item in value.items():
            filled[key] = _fill(item, tensors)
        return filled
    if isinstance(value, tuple | list):
        items = [_fill(item, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
    return value
