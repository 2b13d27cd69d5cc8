"""Where Python reads a tensor's value, a trace follows the value that the example gives, and each run checks it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import fx

from abele.errors import GuardFailed, NeedsValue, Untraceable
from abele.ir import Routine, TensorSpec, ancestors, bodies, primitive, shows
from abele.ir.trees import leaves
from abele.torch_compat.schemas import OpOverload

_OTHER = "The step was compiled for another value of a tensor that Python reads"


class Reading(NamedTuple):
    """What a guard stands for."""

    #: `bool`, `int` or `float`. A size is an `int`.
    kind: type
    #: What to tell the user if it keeps failing.
    cause: Untraceable
    line: str


@primitive(lambda *_: [], effect=True, keeps=False, only_raises=True)
def guard(condition: torch.Tensor, message: str = _OTHER) -> list[torch.Tensor]:
    """Stop the run unless all of `condition` holds."""
    if not condition.all():
        raise GuardFailed(message)
    return []


@primitive(
    lambda op, specs, *_, **__: [TensorSpec(*spec) for spec in specs], effect=True, keeps=False, only_raises=True
)
def with_shapes(op: OpOverload, specs: list[TensorSpec], /, *args: object, **kwargs: object) -> list[torch.Tensor]:
    """Call an op whose results' shapes depend on values, and stop the run unless they are these."""
    results = leaves(op(*args, **kwargs))
    if [tuple(result.shape) for result in results] != [tuple(shape) for shape, _ in specs]:
        raise GuardFailed(f"The step was compiled for another shape of the result of {op}")
    return results


def require(condition: torch.Tensor) -> None:
    guard(condition, _OTHER)


def guards_of(routine: Routine) -> list[fx.Node]:
    """Those of its loops and branches too."""
    return [found for node in routine.graph.nodes for found in _guards_in(node)]


def _guards_in(node: fx.Node) -> list[fx.Node]:
    if node.target is guard or node.target is with_shapes:
        return [node]
    return [found for body in bodies(node) for found in guards_of(body)]


def guards_first(routine: Routine) -> None:
    """Move the guards ahead of all that can be seen outside, which a micro-batch that runs again would do twice."""
    nodes = list(routine.graph.nodes)
    guarded = list(filter(_guards_in, nodes))
    if first := next(filter(shows, nodes), None) if guarded else None:
        for node in filter(ancestors(guarded).__contains__, nodes[nodes.index(first) :]):
            if shows(node):
                raise NeedsValue("it reads a value beside a call to the host", node.meta.get("line", ""))
            first.prepend(node)


Explainer = Callable[[NeedsValue], Untraceable]
_explainer: ContextVar[Explainer | None] = ContextVar("explainer", default=None)


@contextmanager
def explained_by(explainer: Explainer) -> Iterator[None]:
    """Inside, `explainer` is called where a value is read, and may give a cause that says more."""
    token = _explainer.set(explainer)
    try:
        yield
    finally:
        _explainer.reset(token)


def reading(kind: type, reason: str, line: str) -> Reading:
    cause, explainer = NeedsValue(reason, line), _explainer.get()
    return Reading(kind, explainer(cause) if explainer else cause, line)
