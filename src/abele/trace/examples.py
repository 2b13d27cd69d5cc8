"""The values that a trace's tensors have for one real micro-batch, worked out only when Python asks for one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from abele.errors import NeedsValue
from abele.ir import ancestors, interpret, shows
from abele.ir.routine import Apply
from abele.ir.trees import leaves
from abele.torch_compat.modes import no_modes

#: The latest values are kept for the next reading, and so is any of at most this many elements.
_RECENT, _SMALL = 64, 1024


class Examples:
    def __init__(self, read: Callable[[fx.Node], torch.Tensor], run: Apply) -> None:
        """`read` gives the value of a placeholder, and `run` that of a call."""
        self._read, self._run = read, run
        self._values: dict[fx.Node, Any] = {}

    def of(self, goal: fx.Node) -> torch.Tensor:
        missing = sorted(ancestors([goal], lambda node: node not in self._values))
        if any(map(shows, missing)):
            raise NeedsValue("it reads a value that comes from the host or from another replica")
        given = {node: self._read(node) for node in missing if node.op == "placeholder"}
        values = self._values | given
        with no_modes(), torch.no_grad():
            interpret(missing, values, self._run, keep={*self._values, *missing[-_RECENT:], goal})
        recent = {goal, *list(values)[-_RECENT:]}
        self._values = {
            node: value
            for node, value in values.items()
            if node in recent or sum(tensor.numel() for tensor in leaves(value, torch.Tensor)) <= _SMALL
        }
        return values[goal]
