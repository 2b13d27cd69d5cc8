"""Conditions on a node's inputs and attributes, as rows that are tried before its rule runs."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from abele.onnx.checks import Complaint, StaticFloat, info, spaced
from abele.onnx.graph import Node
from abele.onnx.registry import Verbatim


@dataclass(frozen=True)
class Constraint:
    #: The parameters of the rule that it looks at. `call` is always one. A row is passed over if another is missing.
    parameters: tuple[str, ...]
    #: From their values, the message if they are wrong, and anything false if not.
    complaint: Callable[..., Complaint]


CONSTRAINTS: dict[str, list[Constraint]] = defaultdict(list)


def constrain(ops: str, *rows: Constraint | Callable[..., Complaint]) -> None:
    """Add rows to some ops, in any domain. A function is a row whose parameters are named after the rule's."""
    for row in rows:
        row = row if isinstance(row, Constraint) else Constraint(tuple(inspect.signature(row).parameters), row)
        for op in ops.split():
            CONSTRAINTS[op].append(row)


def enforce(node: Node, arguments: Mapping[str, object]) -> None:
    """Raise the first complaint. It starts with the phrase that callers match on, so the node's name follows it."""
    for row in CONSTRAINTS.get(node.op, ()):
        values = [arguments.get(name) for name in row.parameters]
        if all(value is not None for value in values) and (message := row.complaint(*values)):
            raise Verbatim(message if str(node) in message else f"{message} In {node}.")


# The common kinds of row. In a phrase, {} stands for the value.


def choice(name: str, choices: Collection[object], phrase: str = "") -> Constraint:
    phrase = phrase or f"Unsupported value '{{}}' for attribute '{name}'"
    return Constraint(
        (name,), lambda value: value not in choices and f"{phrase.format(value)}. Acceptable values are {[*choices]}."
    )


def at_least(name: str, least: int, phrase: str = "") -> Constraint:
    """Of a number, or of each in a list."""
    start = f"{phrase}. " if phrase else ""

    def complaint(value: StaticFloat | tuple[float, ...]) -> Complaint:
        low = (min(value, default=least) if isinstance(value, list | tuple) else value) < least
        return low and f"{start.format(value)}'{name}' is {value}, but the least allowed is {least}."

    return Constraint((name,), complaint)


def rank(name: str, wanted: int, phrase: str) -> Constraint:
    """The value is the tensor's rank."""
    return Constraint(
        (name,), lambda x: x.dim() != wanted and f"{phrase.format(x.dim())}. Its shape is {spaced(x.shape)}."
    )


def integers(name: str) -> Constraint:
    return Constraint(
        (name,), lambda x: x.is_floating_point() and f"The op's inputs must hold integers, not {info(x)}."
    )
