"""What passes and backends ask of a node that runs other routines: a loop or a branch."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import fx

from abele.ir import Routine, TensorSpec
from abele.ops.branches import run_branch
from abele.ops.loops import run_loop

REGIONS = (run_loop, run_branch)
#: For estimates of a loop whose count is not known.
_USUAL_TRIPS = 16
_Tensor = TypeVar("_Tensor")


class LoopCall(NamedTuple, Generic[_Tensor]):
    """The arguments of `run_loop`, with whatever stands for a tensor where they are read."""

    body: Routine
    limit: _Tensor
    go: _Tensor
    carried: Sequence[_Tensor]
    constants: Sequence[_Tensor]
    items: Sequence[TensorSpec]

    @property
    def carried_slots(self) -> tuple[str, ...]:
        return self.body.reads[1 : 1 + len(self.carried)]

    @property
    def constant_slots(self) -> tuple[str, ...]:
        return self.body.reads[1 + len(self.carried) :]


def loop_call(node: fx.Node) -> LoopCall[fx.Node]:
    arguments: Any = node.args
    return LoopCall(*arguments)


def constant_operands(node: fx.Node) -> Sequence[fx.Node]:
    """What the last slots of each body hold, on every run of it."""
    if node.target is run_loop:
        return loop_call(node).constants
    return cast(Sequence[fx.Node], node.args[-1]) if node.target is run_branch else []


def _filled_with(node: fx.Node) -> int | None:
    value = node.args[1] if node.target is torch.ops.aten.full.default else None
    return int(value) if isinstance(value, int | float) else None


def always_goes_on(node: fx.Node) -> bool:
    """Whether only its count ends a loop."""
    loop = loop_call(node)
    return all(map(_filled_with, (loop.go, loop.body.write_nodes[loop.body.writes[0]])))


def expected_runs(node: fx.Node) -> float:
    """About how often each of its bodies runs."""
    if node.target is not run_loop:
        return 0.5
    count = _filled_with(loop_call(node).limit)
    return _USUAL_TRIPS if count is None else count if always_goes_on(node) else min(count, _USUAL_TRIPS)
