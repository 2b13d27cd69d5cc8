"""Floating-point exceptions: an operation that makes a NaN or an infinity out of ordinary numbers is an error."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import fx

from abele import backends
from abele.backends.interpreter import store
from abele.errors import AbeleError
from abele.ir import Routine, Tensors, TensorSpec, spec_of
from abele.ir.program import Run, Work
from abele.ir.routine import emit
from abele.ir.step import GRADIENT
from abele.ir.trees import Args, Kwargs, leaves
from abele.ops.host import finite
from abele.passes.draft import Draft
from abele.torch_compat.modes import DispatchMode
from abele.torch_compat.schemas import OpOverload, written_arguments

_Result = TypeVar("_Result")
aten = torch.ops.aten
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
#: A NaN or an infinity anywhere in an operand of these leaves one in the result.
_SPREADING = frozenset(
    """add addmm bmm cat clone expand mean mm mul neg permute reshape squeeze stack sub sum t transpose
    unsqueeze""".split()  # noqa: SIM905
)
_MASKING = {"add", "clone", "masked_fill", "where", "_to_copy"}
_NAN = "Anomaly detection has found NaN in a gradient. It came in with an input or a weight."


def watch_floats(draft: Draft) -> None:
    """Have a micro-batch stop if it meets a NaN or an infinity, so that it can be run again under the checks."""
    is_watched = draft.config.float_checks and not draft.op_by_op
    if not draft.routine or not (is_watched or draft.anomalies):
        return
    routine = draft.routine = draft.routine.copy()
    suspects = _suspects(routine) if is_watched else {}
    if draft.anomalies:
        gradients = [node for slot, node in routine.write_nodes.items() if slot.startswith(GRADIENT)]
        suspects = dict.fromkeys(gradients, True) | suspects
    graph, first = routine.graph, next(node for node in routine.graph.nodes if node.op != "placeholder")
    for node, may_be_infinite in suspects.items():
        flags = TensorSpec(spec_of(node).shape, torch.bool)
        with graph.inserting_before(first if node.op == "placeholder" else node.next):
            if may_be_infinite:
                fine = emit(graph, node, aten.eq.Tensor, flags, node, node)
            else:
                size = emit(graph, node, aten.abs.default, spec_of(node), node)
                fine = emit(graph, node, aten.lt.Scalar, flags, size, math.inf)
            emit(graph, node, finite, [], fine, _NAN)


def _suspects(routine: Routine) -> dict[fx.Node, bool]:
    """The values that may be the last to show a NaN or an infinity, and whether each is meant to hold the latter."""
    masks: set[fx.Node] = set()
    suspects = {}
    for node in routine.graph.nodes:
        spec, name = node.meta.get("spec"), _name(node)
        if not isinstance(spec, TensorSpec) or not spec.dtype.is_floating_point or not spec.numel:
            continue
        is_given = any(map(math.isinf, leaves(node.args, float))) or not masks.isdisjoint(node.all_input_nodes)
        if node.meta.get("known") or (is_given and (name in _MASKING or getattr(node.target, "is_view", False))):
            masks.add(node)
        users = set(map(_name, node.users))
        if users & _COMPARISONS if node.op == "placeholder" else not (users & _SPREADING or node.meta.get("known")):
            suspects[node] = node in masks or node.op == "placeholder"
    return suspects


def _name(node: fx.Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def check_floats(draft: Draft) -> None:
    """Run each micro-batch op by op, under the checks."""
    for turn in draft.turns if draft.op_by_op else ():
        (first,) = turn.body
        work = _replayed(first, draft) if isinstance(first, Run) else first
        assert isinstance(work, Work)
        checked = functools.partial(_checked, draft.host[work.function])
        turn.body = [dataclasses.replace(work, function=draft.named(checked))]


def _replayed(run: Run, draft: Draft) -> Work:
    routine, function = run.routine, backends.as_function(run.routine, draft.device)

    def call(slots: Tensors, *_: object) -> Tensors:
        values = function(*(slots[slot] for slot in routine.reads))
        return store(slots, {slot: value.clone() for slot, value in zip(routine.writes, values, strict=True)})

    return Work(routine.name, draft.named(call), list(routine.specs), run.refs)


def _checked(function: Callable[..., _Result], *arguments: object) -> _Result:
    with FloatChecks():
        return function(*arguments)


class FloatChecks(DispatchMode):
    """Checks each operation's results. NaNs and infinities that were given to it may pass through,
    except that a comparison, which would hide a NaN, refuses one."""

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        given, name = _floats((args, kwargs)), func.overloadpacket.__name__
        # The operands of an op that leaves them alone need a look only if its results are not all finite.
        before = _unusual(given) if name in _COMPARISONS or written_arguments(func) else None
        if name in _COMPARISONS and before and before[0]:
            raise _exception(func, "a NaN was compared")
        result = func(*args, **(kwargs or {}))
        if func.is_view or "empty" in name:
            return result
        has_nan, has_infinity = _unusual(_floats(result))
        if has_nan or has_infinity:
            had_nan, had_infinity = before or _unusual(given)
            if has_nan and not had_nan:
                raise _exception(func, "an invalid operation gave NaN")
            if not had_nan and not had_infinity:
                raise _exception(func, "an overflow or a division by zero gave infinity")
        return result


def _unusual(values: list[float | torch.Tensor]) -> tuple[bool, bool]:
    """Whether there is a NaN, and an infinity. A finite sum rules both out in one pass."""
    suspects = [
        x for x in values if not math.isfinite(x if isinstance(x, float) else x.detach().sum(dtype=torch.float32))
    ]
    return _any(suspects, torch.isnan, math.isnan), _any(suspects, torch.isinf, math.isinf)


def _floats(tree: object) -> list[float | torch.Tensor]:
    return [x for x in leaves(tree, float | torch.Tensor) if isinstance(x, float) or x.is_floating_point()]


def _any(
    values: list[float | torch.Tensor],
    of_tensor: Callable[[torch.Tensor], torch.Tensor],
    of_number: Callable[[float], bool],
) -> bool:
    return any(of_number(value) if isinstance(value, float) else of_tensor(value).any() for value in values)


def _exception(func: object, what: str) -> AbeleError:
    return AbeleError(
        f"Floating point exception in {func}: {what}. "
        "Check that operation's inputs, or turn floating-point exceptions off to let such values through."
    )
