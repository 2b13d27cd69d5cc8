"""What a front end hands to the engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from abele.ir.routine import TensorSpec

Tensors = dict[str, torch.Tensor]


@dataclass
class Result:
    """What one forward pass over one micro-batch gives."""

    outputs: Tensors
    #: The sum of its elements is what training minimises.
    loss: torch.Tensor | None = None
    #: More outputs, by name: the gradient of the loss with respect to each of these tensors.
    gradients: Tensors = field(default_factory=dict)
    #: New values for state, such as running statistics. Changing a state tensor in place does the same.
    state: Tensors = field(default_factory=dict)


@dataclass
class Model:
    """A traceable forward pass, `forward(state, inputs)`, with the first values of its state."""

    forward: Callable[[Tensors, Tensors], Result]
    state: Tensors
    #: The inputs of one micro-batch on one replica.
    inputs: dict[str, TensorSpec]


class OutputMode(NamedTuple):
    """Which micro-batches' values of an output a call returns."""

    kind: Literal["all", "final", "sum", "every"] = "all"
    period: int = 1


@dataclass(frozen=True)
class StepConfig:
    """How one call loops: `iterations` weight updates, each from `accumulation` x `replicas` micro-batches."""

    iterations: int = 1
    accumulation: int = 1
    replicas: int = 1
    #: How gradients are combined over accumulated micro-batches and replicas.
    reduction: Literal["mean", "sum"] = "mean"
    output_mode: OutputMode = OutputMode()
    #: Outputs whose mode is not `output_mode`.
    output_modes: Mapping[str, OutputMode] = field(default_factory=dict)
    seed: int = 0
    cache_dir: Path | None = None
    progress_bar: bool = True
