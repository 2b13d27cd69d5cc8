"""All that one call does: the loops over iterations and micro-batches, and the routines and effects within them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from abele.ir.routine import Routine, TensorSpec


class Row(NamedTuple):
    """A place in a stream, which is a tensor `[rows, columns, ...]` that each call gives anew.

    In micro-batch i it is `stream[i // period, column]`.
    """

    stream: str
    column: int = 0
    period: int = 1

    def __repr__(self) -> str:
        return f"{self.stream}[i{f' // {self.period}' * (self.period > 1)}, {self.column}]"


#: Where a statement finds a slot. A name that is not in the program's state is a temporary, which is read once.
Ref = str | Row


@dataclass
class Run:
    """Calls a routine. One that several statements call is compiled once."""

    routine: Routine
    #: A slot that is not here goes by its own name.
    refs: Mapping[str, Ref] = field(default_factory=dict)

    def ref(self, slot: str) -> Ref:
        return self.refs.get(slot, slot)


@dataclass
class Work:
    """Calls Python."""

    name: str
    #: The name of the `HostFunction`, among those that the program is bound to.
    function: str
    slots: Sequence[str] = ()
    refs: Mapping[str, Ref] = field(default_factory=dict)
    #: Whether Ctrl-C must wait for its end.
    whole: bool = False
    #: Why native code leaves it to Python.
    reason: str = "the pass that compiles it is off"

    def ref(self, slot: str) -> Ref:
        return self.refs.get(slot, slot)


@dataclass
class Repeat:
    count: int
    body: list["Statement"]


@dataclass
class When:
    """Runs its body if a bool of the state is true."""

    flag: str
    body: list["Statement"]


@dataclass
class Timed:
    """Adds the time that its body takes to the executable's `seconds`."""

    name: str
    body: list["Statement"]


@dataclass
class Advance:
    """Begins the next micro-batch."""


@dataclass
class Mark:
    """Begins a replica's work on a micro-batch, or with `None` ends it. A call can be taken up at a beginning."""

    replica: int | None


class Position(NamedTuple):
    """A `Mark` in one micro-batch of a call."""

    batch: int
    replica: int


@dataclass
class Stamp:
    """Writes the time to an element of a row of float64."""

    row: Row
    moment: int


Nest = Repeat | When | Timed
Statement = Run | Work | Nest | Advance | Mark | Stamp


class Stream(NamedTuple):
    rows: int
    columns: int
    spec: TensorSpec


@dataclass
class Program:
    """It has specs and names in place of state and host functions, which a backend's `bind` is given."""

    body: list[Statement]
    #: What stays between calls, and is changed in place. A `Run` that raises has changed none of it.
    state: Mapping[str, TensorSpec]
    streams: Mapping[str, Stream] = field(default_factory=dict)
    #: The state that changes only ahead of a `refresh`, so that work on it alone can be done once.
    frozen: frozenset[str] = frozenset()

    @property
    def routines(self) -> list[Routine]:
        return list(dict.fromkeys(s.routine for s in statements(self.body) if isinstance(s, Run)))

    def __str__(self) -> str:
        return "\n".join(["def call():", *_lines(self.body, "    ")])


def body_of(statement: Statement) -> Sequence[Statement]:
    return statement.body if isinstance(statement, Nest) else ()


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    """Those within regions too."""
    for statement in body:
        yield statement
        yield from statements(body_of(statement))


def trips_before(loop: Repeat, batch: int) -> int:
    """How many trips of a loop over micro-batches are over when that one begins."""
    return batch // _batches_in(loop.body) % loop.count


def _batches_in(body: Sequence[Statement]) -> int:
    return sum(s.count * _batches_in(s.body) if isinstance(s, Repeat) else isinstance(s, Advance) for s in body)


def rewritten(body: list[Statement], change: Callable[[list[Statement]], list[Statement]]) -> list[Statement]:
    """With `change` applied to this list of statements and to each one within it."""
    return change([dataclasses.replace(s, body=rewritten(s.body, change)) if isinstance(s, Nest) else s for s in body])


def _lines(body: Sequence[Statement], indent: str) -> Iterator[str]:
    for statement in body:
        match statement:
            case Run(routine, refs):
                yield f"{indent}{routine.name}({_arguments([s for s in routine.specs if s in refs], refs)})"
            case Work(name, _, slots, refs):
                yield f"{indent}python {name}({_arguments(slots, refs)})"
            case Repeat(count):
                yield f"{indent}repeat {count}:"
            case When(flag):
                yield f"{indent}if {flag}:"
            case Timed(name):
                yield f"{indent}timed as {name!r}:"
            case Advance():
                yield f"{indent}i += 1"
            case Mark(replica):
                yield f"{indent}{'end' if replica is None else f'begin replica {replica}'}"
            case Stamp(row, moment):
                yield f"{indent}{row}[{moment}] = clock()"
        yield from _lines(body_of(statement), indent + "    ")


def _arguments(slots: Sequence[str], refs: Mapping[str, Ref]) -> str:
    return ", ".join(slot if refs.get(slot, slot) == slot else f"{slot}={refs[slot]}" for slot in slots)
