"""As on an IPU, a compiled model does not follow later changes to its module. Each kind of change gives one warning."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping

from torch import Tensor

from abele.backends.interrupts import InterruptGuard
from abele.capture.forward import autocast_dtype
from abele.capture.places import Change, Key
from abele.capture.premises import Premises
from abele.capture.structure import matching, tensors_in
from abele.frontends.poptorch.ownership import Ownership
from abele.frontends.poptorch.weights import ModuleWeights
from abele.ir import Tensors
from abele.torch_compat.modules import TABLES, training_of, version_of
from abele.trace.random import GENERATOR_LOCK

#: A place whose changes have left the graph as it is this often is looked at only now and then.
_CHANCES = 3
_AGAIN = "As on an IPU, the compiled model goes on as it was. To compile it again, call destroy() on it."


class Staleness:
    def __init__(self, weights: ModuleWeights, ownership: Ownership) -> None:
        self._weights, self._paths, self._ownership = weights, weights.paths, ownership
        ownership.programs.add(self._paths)
        self._calls, self._next = 0, 2
        self._chances: Counter[Key] = Counter()
        #: The changes that are known to leave the graph as it is.
        self._harmless: dict[Key, object] = {}
        self._said: set[str] = set()
        #: The attributes that the user's module had when it was wrapped. The wrapper may have been given others since.
        self.wrapped: Mapping[str, object] = {}
        self._premises: Premises | None = None
        self.note_weights()

    def note_weights(self) -> None:
        """The module's weights have been copied, one way or the other."""
        self._tensors = [tensor for tensor in self._weights.tensors.values() if not tensor.is_inference()]
        self.note_versions()

    def note_versions(self) -> None:
        self._versions = list(map(version_of, self._tensors))

    def check(self, first: Callable[[], Tensors]) -> None:
        """Before a call, whose `first` micro-batch this gives."""
        paths = self._paths
        premises, self._calls = paths.path.settler.premises, self._calls + 1
        if premises is not self._premises:
            self._premises, self._roles = premises, self._roles_now()
        is_quiet = premises.is_quiet() and autocast_dtype() is paths.given.autocast
        is_quiet = is_quiet and (not self._roles or self._roles_now() == self._roles)
        if is_quiet and self._calls < self._next and list(map(version_of, self._tensors)) == self._versions:
            return
        with InterruptGuard() as guard:  # A Ctrl-C must not leave the lock taken.
            guard.whole(lambda: self._look_if_alone(premises, is_quiet, first))

    def _look_if_alone(self, premises: Premises, is_quiet: bool, first: Callable[[], Tensors]) -> None:
        """While another thread traces the module, it is not as the user has it."""
        if GENERATOR_LOCK.acquire(blocking=False):
            try:
                self._look(premises, is_quiet, first)
            finally:
                GENERATOR_LOCK.release()

    def _roles_now(self) -> list[object]:
        return list(map(training_of, self._tensors)) if self._paths.given.training else []

    def _look(self, premises: Premises, is_quiet: bool, first: Callable[[], Tensors]) -> None:
        paths = self._paths
        # A write through `.data` leaves no mark, so now and then some of the values are compared.
        is_due = self._calls >= self._next
        self._next = self._next if not is_due else self._calls + 1 if self._calls < 8 else 2 * self._calls
        marked = {id(t) for t, version in zip(self._tensors, self._versions, strict=True) if version_of(t) != version}
        roles = self._roles_now()
        if "weights" not in self._said and (name := self._weights.first_stale({*map(id, self._tensors)} - marked)):
            what = f"{name} has changed in the module. As on an IPU, the compiled model has a copy of its own"
            self._say("weights", f"{what}: call copyWeightsToDevice() on it.")
        if roles != self._roles:
            what = "A parameter's requires_grad or its hooks have changed. As on an IPU, the model trains as it did"
            self._say("roles", f"{what}. Call setOptimizer() for the former, and destroy() for the latter.")
        self.note_weights()
        self._roles = self._roles_now()
        if is_quiet and not (is_due and self._calls.bit_length() % 3 == 0 and _CHANCES in self._chances.values()):
            return
        if autocast_dtype() is not paths.given.autocast:
            self._say("autocast", f"This call is under another torch.autocast than the first. {_AGAIN}")
        changes = {
            key: change for key, change in premises.changes().items() if _matters(change) and not self._is_old(change)
        }
        fresh = [key for key, change in changes.items() if self._harmless.get(key, self) is not change.after]
        if any(other is not paths and other.changes_the_module() for other in self._ownership.programs):
            theirs = [key for key in fresh if tensors_in((changes[key].before, changes[key].after))]
            if theirs or premises.changed_constants():
                paths.follow([changes[key] for key in theirs], first())
                if premises is not paths.path.settler.premises:
                    return self.note_weights()
                fresh = [key for key in fresh if key not in theirs]
        if premises.changed_constants():
            self._say(
                "premise", f"A tensor that forward reads has been changed, and is no parameter or buffer. {_AGAIN}"
            )
        if fresh and "premise" not in self._said and self._leads_elsewhere(list(changes.values()), first):
            self._say("premise", f"{changes[fresh[0]].place.label} has changed since the model was compiled. {_AGAIN}")
        self._harmless = {key: change.after for key, change in changes.items()}
        self._chances.update(key for key in fresh if self._chances[key] < _CHANCES)
        premises.note(key for key, count in self._chances.items() if count == _CHANCES or "premise" in self._said)

    def _is_old(self, change: Change) -> bool:
        is_users = change.owner is self._paths.given.users_module is not self._paths.given.module
        return is_users and self.wrapped.get(change.place.path[-1][1], self) is change.after

    def _leads_elsewhere(self, changes: list[Change], first: Callable[[], Tensors]) -> bool:
        paths = self._paths
        if paths.path.is_traced:
            return paths.would_differ(changes, first())
        # Python follows all but the attributes of the user's module, of which it has a shallow copy.
        given, own = paths.given, vars(paths.given.module)
        news = {change.place.path[-1][1]: change.after for change in changes if change.owner is given.users_module}
        names = (news.keys() & own.keys()) - given.mirrored - {"training"}
        return any(own[name] is not news[name] and not tensors_in((own[name], news[name])) for name in names)

    def _say(self, kind: str, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            warnings.warn(text, stacklevel=9)


def _matters(change: Change) -> bool:
    """Not the method that a trainer puts on its module, nor another value of a weight."""
    is_weight = (
        isinstance(change.after, Tensor)
        and matching(change.before, change.after)
        and any(key in TABLES.values() for _, key in change.place.path[-2:-1])
    )
    return not (is_weight or change.place.path[-1][1] == "destroy")
