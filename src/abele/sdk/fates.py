"""Options as data: each is a row that says what becomes of it away from an IPU."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from abele.errors import AbeleError
from abele.spelling import meant


class Fate(enum.Enum):
    #: It does what the SDK's manual says.
    HONOURED = "honoured"
    #: It only tuned the IPU's memory or scheduling, so it is accepted and has no effect.
    INERT = "inert"
    #: It would change results in a way that Abele cannot reproduce, so only its default is accepted.
    REFUSED = "refused"


@dataclass(frozen=True)
class Option:
    name: str
    default: object
    fate: Fate
    #: What it does here, or for a refused option the reason and the remedy. One or two full sentences.
    note: str = ""
    #: Which values besides the default a refused option still accepts.
    accepts: Callable[..., bool] | None = None

    def refuses(self, value: object) -> bool:
        if self.fate is not Fate.REFUSED or value == self.default:
            return False
        return not (self.accepts and self.accepts(value))


def honoured(name: str, default: object = None, note: str = "") -> Option:
    return Option(name, default, Fate.HONOURED, note)


def inert(name: str, default: object = None, note: str = "") -> Option:
    return Option(name, default, Fate.INERT, note)


def refused(name: str, default: object, note: str, accepts: Callable[..., bool] | None = None) -> Option:
    return Option(name, default, Fate.REFUSED, note, accepts)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the known name that was probably meant; empty if there is none."""
    match = meant(str(name), known)
    return f" Did you mean '{match}'?" if match else ""


class OptionTable(Mapping[str, Option]):
    """The rows of one family of options, such as "session option", by name."""

    def __init__(self, kind: str, rows: Iterable[Option]) -> None:
        self.kind = kind
        self._rows: dict[str, Option] = {}
        for row in rows:
            if self._rows.setdefault(row.name, row) is not row:
                raise ValueError(f"There are two rows for the {kind} {row.name}.")

    def __getitem__(self, name: str) -> Option:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def check(self, name: str, value: object) -> Option:
        """The row of `name`. Raises `AbeleError` if there is none, or if it refuses `value`."""
        if name not in self:
            raise AbeleError(f"Unknown {self.kind} '{name}'.{nearest(name, self._rows)}")
        row = self[name]
        if row.refuses(value):
            raise AbeleError(f"The {self.kind} {name}={value!r} is not supported. {row.note}")
        return row

    def markdown(self) -> str:
        """The table for the docs, with honoured options first."""
        rows = [row for fate in (Fate.HONOURED, Fate.REFUSED, Fate.INERT) for row in self.values() if row.fate is fate]
        lines = [f"| `{row.name}` | `{_show(row.default)}` | {row.fate.value} | {row.note} |" for row in rows]
        return "\n".join(["| Name | Default | Fate | Note |", "|---|---|---|---|", *lines]) + "\n"


def _show(value: object) -> str:
    return value.name if isinstance(value, enum.Enum) else repr(value)
