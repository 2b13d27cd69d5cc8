"""Lets programs on one state share what their set-ups make alike, such as packed weights."""

import hashlib
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from abele.backends.native.emit import Source
from abele.backends.native.kernel import Contraction, Kernel
from abele.backends.native.scalar import Buffer
from abele.backends.native.units import KEPT, Unit

#: Whoever holds one of these also holds the tensors at the addresses in its key.
_MADE: "weakref.WeakValueDictionary[Hashable, torch.Tensor]" = weakref.WeakValueDictionary()


class Recipe(NamedTuple):
    """The code that fills a buffer, and the frozen slots that it starts from."""

    digest: bytes
    slots: tuple[str, ...]


def recipes(unit: Unit, source: Source) -> dict[Buffer, Recipe]:
    """For the kept buffers that one kernel fills. Each program fills them again, with the bytes that they have."""
    known = {buffer: Recipe(b"", (slot,)) for slot, buffer in unit.slots.items() if buffer.frozen}
    written: set[Buffer] = set()
    repeated: set[Buffer] = set()
    for step in unit.steps:
        repeated.update(written.intersection(step.writes))
        written.update(step.writes)
    for step in unit.set_up:
        # A product's body only names its tiles.
        if not isinstance(step, Kernel) or isinstance(step.core, Contraction):
            continue
        if all(buffer in known for buffer in step.reads):
            emitted = source.emitted[step]
            parts = [known.get(buffer, Recipe(b"", ())) for buffer in emitted.buffers]
            text = repr((source.width, source.body(step), emitted.tasks, [part.digest for part in parts]))
            slots = tuple(slot for part in parts for slot in part.slots)
            for position, buffer in enumerate(emitted.buffers):
                if buffer in step.writes and buffer not in repeated:
                    known[buffer] = Recipe(hashlib.sha256(f"{text}{position},{buffer.nbytes}".encode()).digest(), slots)
    return {buffer: recipe for buffer, recipe in known.items() if buffer in unit.arenas[KEPT].offsets and recipe.slots}


def shared(digest: bytes, sources: Sequence[torch.Tensor], own: torch.Tensor) -> torch.Tensor:
    """The memory that another program has for this recipe, or else `own`, which the caller must hold."""
    return _MADE.setdefault((digest, *(source.data_ptr() for source in sources)), own)
