"""The one owner of weights that live both in the user's tensors and in engines.

A large weight on the CPU lies in one `SharedMemory` for all of them. Any other has a copy in each engine.
What a GPU has trained stays there until the user's tensor is used.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from abele.backends.interrupts import InterruptGuard
from abele.errors import AbeleError
from abele.ir import Tensors
from abele.optim import HOST
from abele.runtime.engine import Engine
from abele.torch_compat import lending
from abele.torch_compat.modules import copy_all
from abele.torch_compat.waiting import Waiting

Result = TypeVar("Result")


class Pairs(NamedTuple):
    """Some weights: the user's tensors, and in the same order the engine's values for them."""

    names: list[str]
    users: list[Tensor]
    values: list[Tensor]

    def without(self, is_done: Callable[[str, Tensor, Tensor], bool]) -> "Pairs":
        return self.only([at for at, row in enumerate(zip(*self, strict=True)) if not is_done(*row)])

    def only(self, left: list[int]) -> "Pairs":
        return Pairs([self.names[at] for at in left], [self.users[at] for at in left], [self.values[at] for at in left])


class Owner:
    """Knows which engines have the newest values of one set of weights. The user's tensors always read as those."""

    def __init__(self) -> None:
        self._level: weakref.WeakSet[Engine] = weakref.WeakSet()

    def is_level(self, engine: Engine) -> bool:
        return engine in self._level

    def changed(self, by: Engine | None = None) -> None:
        """The user's tensors have new values, which every other engine must be sent before it is next used."""
        if by is None or len(self._level) != 1 or by not in self._level:
            self._level = weakref.WeakSet([by] if by else [])

    def welcome(self, engine: Engine) -> None:
        """The engine has just been made from the user's tensors."""
        self._level.add(engine)

    def send(self, engine: Engine, users: Mapping[str, Tensor], values: Callable[[], Tensors], are_all: bool) -> None:
        """Give the engine the `values` of the user's tensors."""
        level = self._level  # If another thread trains meanwhile, the engine is left behind.
        lending.leave_files(users.values())
        engine.write_state(values())
        for name in users.keys() & _memories(engine).keys():
            engine.state.memories[name].lend(users[name])
        if are_all:
            level.add(engine)

    def fetch(self, engine: Engine, pairs: Pairs) -> None:
        """Give the user's tensors the engine's values."""
        if memories := _memories(engine):
            shared = {name: t for name, t, _ in zip(*pairs, strict=True) if name in memories and memories[name].lend(t)}
            torch.autograd.graph.increment_version(shared.values())
            pairs = pairs.without(lambda name, *_: name in shared)
        _copy(pairs)

    def train(self, engine: Engine, run: Callable[[], Result], written: Callable[[], Pairs]) -> Result:
        """Run a call. However it ends, the user's tensors then read as the engine's last whole update."""
        if memories := engine.state.memories:
            users = dict(zip(*written()[:2], strict=True))
            for name in memories.keys() & engine.written:
                # A tensor that no longer stands for the weight must not be trained along with it.
                if name not in users or not memories[name].is_in(users[name]):
                    memories[name].recall()
        elif engine.state.waiting and engine.state.waiting.users is not written().users:
            engine.state.end_waiting()
        try:
            result = run()
            self._publish(engine, written())
        except BaseException:
            with InterruptGuard() as guard:
                guard.whole(lambda: self._publish(engine, written()))
            raise
        return result

    def _publish(self, engine: Engine, pairs: Pairs) -> None:
        state = engine.state
        # Where Python has a part in the step, it would use the tensors at once.
        if state.device.type != "cpu" and engine.traced and not (_steps_on_host(engine) or state.config.state_groups):
            if not state.waiting or state.waiting.users is not pairs.users:
                state.end_waiting()
                state.waiting = Waiting(pairs.users, pairs.values, engine.lock)
            pairs = pairs.only(state.waiting.renew())
        self.fetch(engine, pairs)
        self.changed(engine)


def _steps_on_host(engine: Engine) -> bool:
    return engine.optimizer is not None and engine.optimizer.rule == HOST


def _memories(engine: Engine) -> Mapping[str, lending.SharedMemory]:
    """An optimizer's own step writes the user's tensors in every update, so sharing would only cost copies."""
    return {} if _steps_on_host(engine) else engine.state.memories


def _copy(pairs: Pairs) -> None:
    try:
        copy_all(pairs.users, pairs.values)
    except RuntimeError:
        for name, user, value in zip(*pairs, strict=True):
            if user.shape != value.shape:
                raise AbeleError(
                    f"{name} had shape {list(value.shape)} when the model was compiled, and now has "
                    f"{list(user.shape)}. Call destroy() before resizing a weight."
                ) from None
            # A buffer made by `expand`, or in inference mode, refuses a plain copy.
            if not torch.equal(user, value.to(user)):
                user.data = value.to(user, copy=True)
