"""The pickled copy of a dataset that an asynchronous loader's workers read.

The SDK spawned its worker, so datasets rely on what pickling does: `__getstate__` drops open files, and arrays become
contiguous. Spawning needs a `__main__` guard and a dataset that can be pickled, so workers are forked, then copy it.
"""

import contextlib
import ctypes
import io
import multiprocessing
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

import numpy as np
import torch

#: In a worker: the objects that the copy shares with the original, and the copy, which must not be finalized there.
_held: list[object] = []


def read_from_a_copy(loader: torch.utils.data.DataLoader) -> None:
    """Make the loader's workers pickle what they inherit. Those that are not forked get it pickled anyway."""
    if (loader.multiprocessing_context or multiprocessing).get_start_method() == "fork":
        loader.multiprocessing_context = _Copying((loader.dataset, loader.collate_fn, loader.worker_init_fn))


class _Copying(ForkContext):
    """Forks processes that replace these objects among their arguments. They may refer to each other."""

    def __init__(self, originals: Sequence[object]) -> None:
        self._originals = originals

    def Process(self, target: Callable[..., None], args: Sequence[object]) -> ForkProcess:  # type: ignore[override]
        return ForkProcess(target=self._run, args=(target, args))

    def _run(self, target: Callable[..., None], args: Sequence[object]) -> None:
        copies: dict[int, object] = {}
        with contextlib.suppress(Exception), io.BytesIO() as file:  # What cannot be pickled is read as it is.
            _Pickler(file, protocol=4).dump(self._originals)
            copies = dict(zip(map(id, self._originals), pickle.loads(file.getbuffer()), strict=True))
        _held.append(copies)
        target(*(copies.get(id(argument), argument) for argument in args))


class _Pickler(pickle.Pickler):
    """Leaves bulk data where it is, so that it costs no memory, and shared memory stays shared."""

    def reducer_override(self, value: Any) -> Any:
        shared = (torch.Tensor, np.memmap, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
        if isinstance(value, shared) or isinstance(value, np.ndarray) and not _worth_copying(value):
            _held.append(value)
            return _held_at, (len(_held) - 1,)
        return NotImplemented


def _held_at(index: int) -> object:
    return _held[index]


def _worth_copying(array: np.ndarray) -> bool:
    """Whether pickling would change the layout, short of spelling out a broadcast or overlapping windows."""
    span = array.itemsize + sum(abs(step) * (size - 1) for step, size in zip(array.strides, array.shape, strict=True))
    plain = array.flags.forc and min(array.strides, default=0) >= 0 and array.dtype.isnative
    return array.dtype.hasobject or not plain and array.nbytes <= span
