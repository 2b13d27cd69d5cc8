"""Containers of the user's own among a model's arguments and results."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from abele.capture.structure import PARSERS, Parser, registered_for
from abele.frontends.poptorch.errors import Error


class ICustomArgParser(abc.ABC):
    """Teaches PopTorch to take apart and rebuild a container type of the user's own."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]:
        """Yield each tensor in `struct`, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """A new object like `original_structure`, whose tensors are drawn from the iterator in that order."""

    def _fixed(self, struct: object) -> object:
        """What each call must have in common with the first, with the tensors in the order that they are yielded."""
        return list(self.yieldTensors(struct))


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Set the parser for a type and its subclasses, or with `None` remove it."""
    if arg_parser is None:
        _parsers.pop(arg_data_type, None)
        PARSERS.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        _parsers[arg_data_type] = arg_parser
        PARSERS[arg_data_type] = Parser(arg_parser.yieldTensors, arg_parser.reconstruct, arg_parser._fixed)
    else:
        raise Error(f"arg_parser must inherit from ICustomArgParser, which {type(arg_parser).__name__} does not.")


def parser_for(value: object) -> ICustomArgParser | None:
    """The parser that is registered for a value's type, if any."""
    return registered_for(value, _parsers)
