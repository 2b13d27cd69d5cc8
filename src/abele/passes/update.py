"""The passes after the backward pass: accumulate, reduce, update. Only native code needs them as routines."""

import torch

from abele.ir import Routine, Tensors, TensorSpec
from abele.ir.step import ACCUM, GRADIENT
from abele.optim.plan import Plan, widened
from abele.trace import trace


def accumulate(gradients: dict[str, TensorSpec], device: torch.device) -> Routine:
    """Add one micro-batch's gradients to the accumulators. Replicas that share a weight share its accumulator."""

    def run(slots: Tensors) -> Tensors:
        return {ACCUM + name: slots[ACCUM + name] + slots[GRADIENT + name] for name in gradients}

    reads = {GRADIENT + name: spec for name, spec in gradients.items()}
    reads |= {ACCUM + name: spec._replace(dtype=widened(spec.dtype)) for name, spec in gradients.items()}
    return trace(run, reads, "accumulate", device)


def reduce(accumulators: dict[str, TensorSpec], device: torch.device) -> Routine:
    """Hand on the sums over micro-batches, replicas and processes, and start them again from zero."""

    def run(slots: Tensors) -> Tensors:
        writes = {GRADIENT + name: slots[ACCUM + name] for name in accumulators}
        return writes | {ACCUM + name: torch.zeros_like(slots[ACCUM + name]) for name in accumulators}

    return trace(run, {ACCUM + name: spec for name, spec in accumulators.items()}, "reduce", device)


def update(plan: Plan, state: dict[str, TensorSpec], gradients: dict[str, TensorSpec], device: torch.device) -> Routine:
    """Change the weights and the optimizer's state."""

    def run(slots: Tensors) -> Tensors:
        return dict(plan.update(slots, {name: slots[GRADIENT + name] for name in gradients}))

    return trace(run, state | {GRADIENT + name: spec for name, spec in gradients.items()}, "update", device)
