"""Sequences and optionals. Their lengths are fixed while compiling, so they are Python lists and None."""

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.onnx.checks import StaticInt, axis_of, scalar
from abele.onnx.evaluate import NodeContext
from abele.onnx.graph import Graph
from abele.onnx.registry import lowers

lowers("SequenceEmpty")(lambda *, dtype=1: [])
lowers("SequenceConstruct", unsigned=True)(lambda *tensors: list(tensors))
lowers("SequenceLength")(lambda sequence, *, call: call.constant(len(sequence), torch.int64))
lowers("SequenceAt", static=["position"])(lambda sequence, position: sequence[scalar(position)])
lowers("Optional", unsigned=True)(lambda value=None, *, type=None: value)
lowers("OptionalHasElement", unsigned=True)(lambda value=None, *, call: call.constant(value is not None, torch.bool))


@lowers("OptionalGetElement", unsigned=True)
def optional_get_element(value: Tensor | list[Tensor] | None) -> Tensor | list[Tensor]:
    if value is None:
        raise AbeleError("The optional is empty.")
    return value


@lowers("SequenceInsert", static=["position"], unsigned=True)
def sequence_insert(sequence: list[Tensor], tensor: Tensor, position: StaticInt | None = None) -> list[Tensor]:
    position = len(sequence) if position is None else scalar(position)
    if abs(position) > len(sequence):
        raise AbeleError(f"A sequence of {len(sequence)} has no position {position}.")
    return [*sequence[:position], tensor, *sequence[position:]]


@lowers("SequenceErase", static=["position"])
def sequence_erase(sequence: list[Tensor], position: StaticInt = -1) -> list[Tensor]:
    rest = list(sequence)
    del rest[scalar(position)]
    return rest


@lowers("SplitToSequence", static=["split"], unsigned=True)
def split_to_sequence(x: Tensor, split: StaticInt | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    axis = axis_of(axis, x.dim())
    return list(x.unbind(axis) if split is None and not keepdims else x.split(1 if split is None else split, axis))


@lowers("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (torch.stack if new_axis else torch.cat)(sequence, axis)


@lowers("SequenceMap", unsigned=True)
def sequence_map(
    first: list[Tensor], *others: Tensor | list[Tensor], call: NodeContext, body: Graph
) -> tuple[list[Tensor], ...]:
    rows = [
        call.inline(body, [value[index] if isinstance(value, list) else value for value in (first, *others)])
        for index in range(len(first))
    ]
    return tuple([row[index] for row in rows] for index in range(len(body.outputs)))
