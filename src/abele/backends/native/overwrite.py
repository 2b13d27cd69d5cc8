"""Schedules an assembly in the very state that it starts from."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from abele.backends.native.index import flatten, loop_over, strides_of
from abele.backends.native.kernel import Journal, Kernel, Store
from abele.backends.native.scalar import COMPUTED_AS, Buffer, load, loads, position
from abele.backends.native.tensor import Assembly, Check, Delegated, Map, Strided, Tensor

if TYPE_CHECKING:
    from abele.backends.native.schedule import _Scheduler


def buffer_of(tensor: Tensor) -> Buffer | None:
    """The buffer whose elements are those of `tensor`, all of them and in order."""
    if tensor.dtype not in COMPUTED_AS:
        return tensor.place.buffer if tensor.place else None
    index = loop_over(tensor.shape)[1]
    value = tensor.at(index)
    if value.op != "load" or (value.args[0].numel, value.args[0].dtype) != (tensor.numel, tensor.dtype):
        return None
    return value.args[0] if value.args[1] == flatten(index, tensor.shape) else None


class Overwriting:
    def __init__(self, tensors: Sequence[Tensor], roots: Sequence[Tensor], undoable: bool) -> None:
        self.journals: list[Journal] = []
        self._tensors, self._roots = tensors, set(roots)
        raising = [tensor.serial for tensor in tensors if undoable and isinstance(tensor, Check | Delegated)]
        self._last_that_raises = max(raising, default=-1)
        self._users: dict[Tensor, list[Tensor]] = defaultdict(list)

    def write_in_place(self, tensor: Tensor, scheduler: "_Scheduler") -> bool:
        """False if `tensor` is to be scheduled as any other."""
        if not isinstance(tensor, Assembly) or not tensor.overwrites:
            return False
        whole, piece = tensor.pieces
        buffer = buffer_of(whole.value)
        if buffer is None or buffer.kind != "state":
            return False
        for reader in self._still_needed(whole.value, tensor):
            if any(part.args[0] is buffer for part in loads([reader.at(loop_over(reader.shape)[1])])):
                scheduler.store(reader)
        buffer.written_once, tensor.place = False, Strided(buffer, strides_of(tensor.shape))
        variables, index = loop_over(piece.value.shape)
        live, address = [var for var in variables if var.size > 1], tensor.place.address(piece.target(index))
        if tensor.serial < self._last_that_raises:
            journal = Journal(buffer, Buffer(piece.value.numel, torch.int64), Buffer(piece.value.numel, buffer.dtype))
            entry = flatten(index, piece.value.shape)
            notes = {journal.where: position(address, torch.int64), journal.saved: load(buffer, address)}
            scheduler.add(tensor, Kernel(live, [Store(into, entry, note) for into, note in notes.items()]))
            self.journals.append(journal)
        store = Store(buffer, address, piece.value.at(index).to(COMPUTED_AS[tensor.dtype]), piece.accumulate)
        scheduler.add(tensor, Kernel(live, [store], ordered=bool(piece.lookups)))
        return True

    def _still_needed(self, old: Tensor, writer: Assembly) -> list[Tensor]:
        """The recipes that may read the tensor as it was, and that the writer or something after it uses."""
        if not self._users:
            for user in self._tensors:
                for source in user.sources:
                    self._users[source].append(user)
        origin = old
        while isinstance(origin, Map):
            origin = origin.sources[0]
        found, pending = set[Tensor](), [origin]
        while pending:
            fresh = {u for u in self._users[pending.pop()] if isinstance(u, Map) and u.serial < writer.serial} - found
            found |= fresh
            pending += fresh
        piece = writer.pieces[1]
        needed = {*self._roots, piece.value, *piece.lookups}
        later = [r for r in (origin, *found) if r in needed or any(u.serial > writer.serial for u in self._users[r])]
        return sorted(later, key=lambda tensor: tensor.serial)
