"""Checks that many rules make, and the notation of PopART's messages."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypeVar

import torch
from onnx import TensorProto

from abele.errors import AbeleError
from abele.onnx.files import onnx_dtype
from abele.onnx.registry import Verbatim

#: An input that is known while compiling. A model may give one number as a scalar or as a tensor of one element.
StaticInt = int | list[int]
StaticFloat = float | list[float]
#: What is wrong with a node, or else something false.
Complaint = str | Literal[False] | None
_Number = TypeVar("_Number", int, float)
_Choice = TypeVar("_Choice")
FROM_THE_SOURCE = "Use the model as it was before ONNX Runtime's tools rewrote it, or register a custom op."


def spaced(sizes: Iterable[int]) -> str:
    return f"[{' '.join(map(str, sizes))}]"


def dtype_name(dtype: torch.dtype) -> str:
    return TensorProto.DataType.Name(onnx_dtype(dtype))


def type_name(tensor: torch.Tensor) -> str:
    return dtype_name(tensor.dtype)


def info(tensor: torch.Tensor) -> str:
    return f"{type_name(tensor):<7} {spaced(tensor.shape)}"


def axis_of(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise Verbatim(f"Axis {axis} is out of acceptable range [{-rank}, {rank - 1}]")
    return axis % rank


def axes_of(axes: int | Sequence[int], rank: int) -> list[int]:
    result = [axis_of(axis, rank) for axis in listed(axes)]
    if len(set(result)) < len(result):
        raise AbeleError(f"The axes {axes} name one dimension twice.")
    return result


def listed(value: _Number | Sequence[_Number]) -> list[_Number]:
    """A static input as a list, although the model gave a scalar."""
    return list(value) if isinstance(value, Sequence) else [value]


def scalar(value: _Number | list[_Number]) -> _Number:
    """A static input as a number, although the model gave a tensor of one element."""
    while isinstance(value, list):
        if len(value) != 1:
            raise AbeleError(f"A single number is needed where the model gives {value}.")
        value = value[0]
    return value


def one_of(attribute: str, value: _Choice, choices: Iterable[_Choice]) -> _Choice:
    if value not in choices:
        raise AbeleError(f"Unsupported value '{value}' for attribute '{attribute}'. Acceptable values are {[*choices]}")
    return value


def not_implemented(what: str) -> AbeleError:
    return AbeleError(f"The op is one of ONNX Runtime's own, and Abele does not implement {what}. {FROM_THE_SOURCE}")
