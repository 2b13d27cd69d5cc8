"""Output modes: which micro-batches' values a call returns."""

from collections.abc import Callable

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.ir import CHANGED, KEPT, REBOUND, OutputMode, StepConfig, Tensors, TensorSpec
from abele.optim.plan import widened

Deliver = Callable[[str, int, Tensor], None]


def mode_of(name: str, config: StepConfig) -> OutputMode:
    if name.startswith(KEPT):
        return OutputMode("final")
    return (
        OutputMode("all") if name.startswith((CHANGED, REBOUND)) else config.output_modes.get(name, config.output_mode)
    )


def leading_shape(mode: OutputMode, config: StepConfig) -> tuple[int, int, int]:
    """The dimensions that a call's result has before those of one micro-batch's output."""
    if mode.kind == "all":
        return config.iterations, config.accumulation, config.replicas
    rows = config.iterations * config.accumulation // mode.period if mode.kind == "every" else 1
    return rows, 1, config.replicas


def apply_mode(mode: OutputMode, values: Tensor) -> Tensor:
    """What a call returns of all micro-batches' values, which are [iterations, accumulation, replicas, ...]."""
    if mode.kind == "sum":
        return values.sum((0, 1), keepdim=True).to(values.dtype)
    return values.flatten(0, 1)[mode.period - 1 :: mode.period, None].contiguous()


class Outputs:
    """Takes each output of each micro-batch, and delivers those that are due."""

    def __init__(
        self, config: StepConfig, deliver: Deliver | None = None, unchanged: Callable[[str], Tensor] | None = None
    ) -> None:
        """Without `deliver`, they are kept in `results`. `unchanged` gives all of an input's values."""
        self.config, self.deliver, self.unchanged = config, deliver, unchanged
        self.names: set[str] | None = None
        self.last = config.iterations * config.accumulation - 1
        self.sums: dict[tuple[str, int], Tensor] = {}
        self.results: Tensors = {}
        self._rows: Tensors = {}

    def check_names(self, names: set[str]) -> None:
        """A forward pass that runs as Python is free to return something else each time."""
        if self.names not in (None, names):
            raise AbeleError("The forward pass returns different outputs for different micro-batches of one call.")
        self.names = names

    def add(self, name: str, index: int, replica: int, value: Tensor) -> None:
        mode, row = mode_of(name, self.config), index
        if mode.kind == "sum":
            value = self._sum(name, replica, value) if index < self.last else self._sum(name, replica, value).to(value)
        if mode.kind == "every":
            row, phase = divmod(index, mode.period)
            if phase != mode.period - 1:
                return
        elif mode.kind != "all":
            row = 0
            if index != self.last:
                return
        if self.deliver:
            self.deliver(name, replica, value.to("cpu", copy=True))
            return
        if name not in self.results:
            self._start(name, mode, value)
        rows = self._rows[name]
        target = rows[row * self.config.replicas + replica]
        _check_fixed(name, target, value)
        target.copy_(value)

    def _sum(self, name: str, replica: int, value: Tensor) -> Tensor:
        if value.is_floating_point():
            value = value.to(widened(value.dtype))
        if (name, replica) not in self.sums:
            self.sums[name, replica] = torch.zeros_like(value)
        _check_fixed(name, self.sums[name, replica], value)
        return self.sums[name, replica].add_(value)

    def _start(self, name: str, mode: OutputMode, value: Tensor) -> None:
        leading = leading_shape(mode, self.config)
        result = self.results[name] = torch.empty((*leading, *value.shape), dtype=value.dtype, device="cpu")
        self._rows[name] = result.flatten(0, 2)
        if self.unchanged and name.startswith(CHANGED):
            # A forward pass that runs as Python need not change its input in every micro-batch.
            result.copy_(self.unchanged(name.removeprefix(CHANGED)).view(result.shape))


def _check_fixed(name: str, earlier: Tensor, value: Tensor) -> None:
    if value.shape != earlier.shape or value.dtype != earlier.dtype:
        raise AbeleError(
            f"Output {name!r} is {TensorSpec.of(earlier)} in one micro-batch and {TensorSpec.of(value)} in another, so "
            "they cannot be returned together. Pad it to a fixed shape, or return only the final micro-batch."
        )
