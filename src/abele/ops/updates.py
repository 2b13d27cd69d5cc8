"""The changes that custom ops make to weights and buffers, at once or at the end of a weight update."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.torch_compat.fake import storage_id
from abele.trace.api import current_recorder

#: The slot that counts a replica's micro-batches since the last weight update, in a step that postpones changes.
ACCUMULATED = "abele/accumulated"

_state: ContextVar[Iterable[Tensor]] = ContextVar("state", default=())
_postponed: ContextVar["Postponed | None"] = ContextVar("postponed", default=None)


@contextmanager
def holding(state: Iterable[Tensor]) -> Iterator[None]:
    """Within this, these tensors and their views are the model's weights and buffers."""
    token = _state.set(list(state))
    try:
        yield
    finally:
        _state.reset(token)


def is_state(tensor: Tensor) -> bool:
    if isinstance(tensor, torch.nn.Parameter):
        return True
    memory = (storage_id(other) for other in _state.get() if other.layout is torch.strided)
    return tensor.layout is torch.strided and storage_id(tensor) in memory


class Postponed:
    """The values that tensors are to take if this micro-batch is the last before a weight update."""

    def __init__(self) -> None:
        self.changes: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}
        recorder = current_recorder()
        self._frame = recorder and recorder.frame

    def __enter__(self) -> Self:
        self._token = _postponed.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _postponed.reset(self._token)

    def add(self, target: Tensor, value: Tensor, owner: str) -> None:
        if (recorder := current_recorder()) and recorder.frame is not self._frame:
            raise AbeleError(f"{owner} acts once for each weight update, so it cannot be in a loop or a branch.")
        self.changes[_place(target)] = (target, value)

    def refuse(self, shared: Mapping[str, Tensor]) -> None:
        """Replicas take turns with one copy of a trained weight, so each would change it under the next."""
        changed = {place[0] for place in self.changes}
        for name in (name for name, weight in shared.items() if storage_id(weight) in changed):
            raise AbeleError(
                f"With replicas, a custom op cannot update {name!r}, which the optimizer trains too. "
                "Keep the op's result in a buffer, or in a weight that is not trained."
            )

    def apply(self, slots: Mapping[str, Tensor], accumulation: int) -> dict[str, Tensor]:
        """Make the changes if it is time, and give the slots to write."""
        count = (slots[ACCUMULATED] + 1) % accumulation if accumulation > 1 else None
        for target, value in self.changes.values():
            target.copy_(value if count is None else torch.where(count == 0, value, target))
        return {} if count is None else {ACCUMULATED: count}


def upcoming(tensor: Tensor) -> Tensor:
    """The value that `tensor` has after the changes that have been postponed so far."""
    postponed, tensor = _postponed.get(), tensor.detach()
    return postponed.changes.get(_place(tensor), (tensor, tensor))[1] if postponed else tensor


def assign(target: Tensor, value: Tensor, per_update: bool, owner: str) -> None:
    postponed = _postponed.get() if per_update else None
    if postponed:
        postponed.add(target.detach(), value.detach().clone(), owner)
    else:
        target.detach().copy_(value.detach())


def _place(tensor: Tensor) -> tuple[object, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
