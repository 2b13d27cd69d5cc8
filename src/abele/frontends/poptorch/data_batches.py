"""Cutting and joining batches, whatever containers they come in."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.parsers import parser_for


def combined(
    batches: Iterable[object], count: int, drop_last: bool, dropped: Callable[[int], None]
) -> Iterator[object]:
    """Join each `count` batches into one."""
    source = iter(batches)
    while group := list(itertools.islice(source, count)):
        if len(group) < count and drop_last:
            dropped(sum(map(_rows, group)))
        else:
            yield _join(group)


def rebatched(
    batches: Iterable[object], size: int, drop_last: bool, dropped: Callable[[int], None]
) -> Iterator[object]:
    """The same rows in the same order, `size` at a time."""
    parts, held = [], 0
    for batch in batches:
        rows, start = _rows(batch), 0
        while start < rows:
            stop = min(rows, start + size - held)
            parts.append(batch if stop - start == rows else _cut(batch, start, stop))
            held, start = held + stop - start, stop
            if held == size:
                yield _join(parts)
                parts, held = [], 0
    if parts and drop_last:
        dropped(held)
    elif parts:
        yield _join(parts)


def _rows(batch: object) -> int:
    lengths: list[int] = []

    def measure(column: Sized) -> Sized:
        if getattr(column, "ndim", 1):
            lengths.append(len(column))
        return column

    _map_columns(measure, batch)
    if not lengths:
        raise Error(f"Cannot regroup a {type(batch).__name__}: it holds no tensor with a batch dimension.")
    return lengths[0]


def _cut(batch: object, start: int, stop: int) -> object:
    rows = _rows(batch)

    def cut(column: Any) -> Any:
        if getattr(column, "ndim", 1) == 0 or len(column) != rows:
            raise Error(f"Cannot split a batch of {rows} rows whose tensors differ in their first dimension.")
        return column[start:stop]

    return _map_columns(cut, batch)


def _join(batches: Sequence[object]) -> object:
    def join(*columns: Any) -> Any:
        if isinstance(columns[0], torch.Tensor):
            return torch.cat(torch.atleast_1d(columns))
        if isinstance(columns[0], np.ndarray):
            return np.concatenate([np.atleast_1d(column) for column in columns])
        return type(columns[0])(itertools.chain(*columns))

    return batches[0] if len(batches) == 1 else _map_columns(join, *batches)


def _map_columns(function: Callable[..., Any], *batches: Any) -> Any:
    """A column has an entry for each sample: an array, or a list of plain values, as collating strings gives."""
    first = batches[0]
    if isinstance(first, torch.Tensor | np.ndarray):
        return function(*batches)
    if parser := parser_for(first):
        return parser.reconstruct(first, map(function, *(parser.yieldTensors(batch) for batch in batches)))
    if isinstance(first, Mapping):
        result: Any = copy.copy(first)
        for key in first:
            result[key] = _map_columns(function, *(batch[key] for batch in batches))
        return result
    if isinstance(first, list | tuple):
        if first and all(isinstance(item, str | bytes | int | float) for item in first):
            return function(*batches)
        items = [_map_columns(function, *parts) for parts in zip(*batches, strict=True)]
        return type(first)(*items) if hasattr(first, "_make") else type(first)(items)
    if any(batch != first for batch in batches[1:]):
        raise Error(
            f"Cannot join batches that each hold a different {type(first).__name__}. "
            "Make it a tensor, or describe it with poptorch.registerCustomArgParser."
        )
    return first
