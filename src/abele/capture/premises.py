"""What a trace took for granted of the Python world, and a check of it that takes microseconds."""

import contextlib
import types
from collections.abc import Collection, Iterable, Iterator

from torch import Tensor

from abele.capture.places import ABSENT, ATTRIBUTES, CONTENTS, DRAWS, Change, Key, Table, is_installed
from abele.capture.watch import Watch
from abele.torch_compat.modules import version_of

#: A longer container is data. The tables nearest to the module count, up to this many entries in all.
_LONGEST, _MOST = 1_000, 100_000


def _counts(table: Table) -> bool:
    """What libraries keep in their classes and globals is their own affair."""
    owner = table.owner
    if table.access is DRAWS or isinstance(owner, types.FunctionType):
        return False
    if isinstance(owner, type):
        return not is_installed(owner.__module__)
    if table.keys is not None:
        return not is_installed(owner.get("__name__"))
    return len(table.held[None] if table.access is CONTENTS else table.held) <= _LONGEST


class Premises:
    """The tables that a pass can reach, as its trace left them, and the tensors that it took for constants."""

    def __init__(
        self,
        tables: Iterable[Table],
        own: Collection[Key],
        constants: Iterable[Tensor],
        copy: object,
        original: object,
    ) -> None:
        """`own` are the places that the step itself changes. For a shallow `copy`, its `original` is watched too."""
        self._tables: list[Table] = []
        self._copy, self._original, room = copy, original, _MOST
        self._own = {*own, *((id(original), *key[1:]) for key in own if key[0] == id(copy))}
        #: Places that are compared only when `changes` is asked.
        self._restless: set[Key] = set()
        is_as_wrapped = True
        for table in filter(_counts, tables):
            held = table.now()
            if table.owner is copy is not original and table.access is ATTRIBUTES:
                self._tables.append(table._replace(held=held))
                untouched = {key: value for key, value in held.items() if table.held.get(key, ABSENT) is value}
                table = table._replace(owner=original)
                held = table.now() | untouched
                is_as_wrapped = not table._replace(held=held).differences()
            if (room := room - len(held)) > 0:
                self._tables.append(table._replace(held=held))
        self._constants = [tensor for tensor in constants if not tensor.is_inference()]
        self.note()
        self._is_noted = is_as_wrapped

    def is_quiet(self) -> bool:
        """False if anything may have changed since it was last noted."""
        is_quiet = self._is_noted and self._watch.is_quiet()
        return is_quiet and (not self._constants or list(map(version_of, self._constants)) == self._versions)

    def note(self, restless: Iterable[Key] = ()) -> None:
        """Let `is_quiet` start from the world as it is now, and overlook these places."""
        self._restless.update(restless)
        self._versions = list(map(version_of, self._constants))
        self._watch, self._is_noted = Watch(self._tables, self._own | self._restless), True

    def changes(self) -> dict[Key, Change]:
        """Since the trace."""
        found = (entry for table in self._tables for entry in table.differences().items())
        return {key: change for key, change in found if key not in self._own}

    def changed_constants(self) -> list[Tensor]:
        """Since they were last noted."""
        return [t for t, version in zip(self._constants, self._versions, strict=True) if version_of(t) != version]

    def are_broken(self) -> bool:
        return not self.is_quiet() and bool(self.changed_constants() or self.changes())

    @contextlib.contextmanager
    def showing(self, changes: Iterable[Change], changed: bool) -> Iterator[None]:
        """Inside, the pass sees the world with these changes, or without them."""
        swaps = []
        for change in changes:
            if change.owner is self._original is not self._copy:
                now = vars(self._copy).get(change.place.path[-1][1], ABSENT)
                swaps += [change._replace(owner=self._copy, before=now)] * changed
            elif not changed:
                swaps.append(change._replace(before=change.after, after=change.before))
        try:
            for swap in swaps:
                swap.redo()
            yield
        finally:
            for swap in swaps:
                swap.undo()
