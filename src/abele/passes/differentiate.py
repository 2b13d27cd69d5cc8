"""The forward and backward pass over one micro-batch, as a function of slots."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from abele.errors import AbeleError, Untraceable
from abele.ir import CHANGED, Model, Result, Routine, Tensors, TensorSpec
from abele.ir.step import GRADIENT, INPUT, OUTPUT, STATE
from abele.ops import recompute
from abele.optim import OptimizerSpec, scaling
from abele.passes.collectives import REPLICA, exchange, replicas
from abele.passes.compose import all_nodes, renamed
from abele.trace import trace


@dataclass
class MicroStep:
    """Reads state and inputs; writes outputs, gradients and the state that the forward pass changes."""

    #: The weights that get a gradient. Where there is no routine, those that may.
    trained: list[str]
    #: The state that the forward pass changes. Where there is no routine, all that is not trained.
    written: list[str]
    routine: Routine | None
    #: The largest loss scale that the loss's dtype holds, if that is a real limit.
    scale_limit: float | None = None
    #: The same step as Python, and why it has no routine.
    function: "_Step | None" = None
    untraceable: str = ""
    #: The routine after each pass so far.
    stages: dict[str, Routine] = field(default_factory=dict)

    @classmethod
    def of(cls, routine: Routine, scale_limit: float | None) -> "MicroStep":
        """From the routine that differentiation gave."""
        trained = [name for name in _named(routine.writes, GRADIENT) if name != scaling.HISTOGRAM]
        written = _named(routine.writes, STATE)
        return cls(trained, written, recompute(routine), scale_limit, stages={"differentiate": routine})

    @property
    def has_collectives(self) -> bool:
        return self.routine is not None and any(node.target is exchange for node in all_nodes(self.routine))

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        specs = self.routine.specs if self.routine else {}
        return {name: specs[OUTPUT + name] for name in _named(tuple(specs), OUTPUT)}


def _named(slots: tuple[str, ...], family: str) -> list[str]:
    return [slot.removeprefix(family) for slot in slots if slot.startswith(family)]


def differentiate(
    model: Model,
    state: dict[str, TensorSpec],
    optimizer: OptimizerSpec | None,
    replica_count: int,
    device: torch.device,
) -> MicroStep:
    """Trace the model's forward pass and its gradients. `state` has the specs that one replica sees."""
    step = _Step(model, list(state), optimizer, replica_count)
    reads = {STATE + name: spec for name, spec in state.items()}
    reads |= {INPUT + name: spec for name, spec in model.inputs.items()}
    reads[REPLICA] = TensorSpec((), torch.int64)
    if optimizer:
        scales = [scaling.LOSS_SCALING] + [scaling.FACTOR] * bool(optimizer.auto_scale)
        reads |= dict.fromkeys(scales, TensorSpec((), torch.float64))
    try:
        routine = trace(step, reads, "micro_batch", device)
    except Untraceable as cause:
        weights = set(step.weights)
        others = [name for name in state if name not in weights]
        return MicroStep(step.weights, others, None, function=step, untraceable=str(cause))
    routine = renamed(routine, {INPUT + name: OUTPUT + CHANGED + name for name in model.inputs})
    return MicroStep.of(routine, step.scale_limit)


class _Step:
    """Wraps a forward pass in autograd. It is the same function whether it is traced or run on real tensors."""

    def __init__(self, model: Model, state: list[str], optimizer: OptimizerSpec | None, replica_count: int) -> None:
        self.forward, self.inputs, self.wants_grad = model.forward, list(model.inputs), model.wants_grad
        self.state, self.replica_count = state, replica_count
        self.training, self.auto_scale = bool(optimizer), optimizer.auto_scale if optimizer else None
        self.weights = optimizer.weights if optimizer else []
        self.scale_limit: float | None = None

    def __call__(self, slots: Tensors) -> Tensors:
        state = {name: slots[STATE + name] for name in self.state}
        inputs = {name: slots[INPUT + name] for name in self.inputs}
        for name in (*self.weights, *self.wants_grad):
            family = state if name in state else inputs
            if (family[name].is_floating_point() or family[name].is_complex()) and not family[name].requires_grad:
                family[name] = family[name].detach().requires_grad_()
        weights = {name: state[name] for name in self.weights}
        with (
            torch.set_grad_enabled(self.training or bool(self.wants_grad)),
            replicas(self.replica_count, slots[REPLICA]),
        ):
            result = self.forward(state, inputs)
            writes = {OUTPUT + name: value for name, value in result.outputs.items()}
            if self.training or result.gradients:
                writes |= self._backward(result, weights, slots)
        for name, value in result.state.items():
            old = slots[STATE + name]
            if value.shape != old.shape:
                raise AbeleError(
                    f"The forward pass changes the shape of {name!r} from {list(old.shape)} to {list(value.shape)}. "
                    "State keeps its shape: allocate it at full size and update a part of it."
                )
            writes[STATE + name] = value.to(old.dtype)
        return {slot: value.detach() for slot, value in writes.items()}

    def _backward(self, result: Result, weights: Tensors, slots: Tensors) -> Tensors:
        loss = result.loss
        if loss is None:
            raise AbeleError("Gradients need a loss, and the forward pass gave none.")
        if loss.dtype == torch.float16:
            self.scale_limit = torch.finfo(loss.dtype).max
        tracked = list(result.tracked) if self.auto_scale else []
        with result.during_backward():
            found = self._gradients(loss, [*weights.values(), *result.gradients.values(), *tracked], slots)
        writes = {GRADIENT + name: found[id(weight)] for name, weight in weights.items() if id(weight) in found}
        if self.auto_scale:
            watched = [found[id(tensor)] for tensor in tracked if id(tensor) in found] or list(writes.values())
            watched = [gradient for gradient in watched if gradient.dtype == torch.float16]
            counts = scaling.histogram(watched, self.auto_scale) if watched else loss.new_zeros(2, dtype=torch.float32)
            writes[GRADIENT + scaling.HISTOGRAM] = counts
        for name, tensor in result.gradients.items():
            writes[OUTPUT + name] = found[id(tensor)] if id(tensor) in found else torch.zeros_like(tensor)
        return writes

    def _gradients(self, loss: Tensor, tensors: list[Tensor], slots: Tensors) -> dict[int, Tensor]:
        """The gradient of the scaled loss for each tensor that it depends on, by the tensor's id."""
        sources = {id(tensor): tensor for tensor in tensors if tensor.requires_grad}
        if not (sources and loss.requires_grad):
            return {}
        if self.training:
            seed = scaling.loss_scale(slots, self.scale_limit).to(loss.dtype).expand(loss.shape)
        else:
            seed = torch.ones_like(loss)
        gradients = _autograd(loss, list(sources.values()), seed)
        return {
            key: gradient.to_dense() if gradient.is_sparse else gradient
            for key, gradient in zip(sources, gradients, strict=True)
            if gradient is not None
        }


def _autograd(loss: Tensor, sources: list[Tensor], seed: Tensor) -> Sequence[Tensor | None]:
    if not _reenters_autograd(loss):
        return torch.autograd.grad(loss, sources, seed, allow_unused=True)
    for source in sources:
        source.retain_grad()
    loss.backward(seed)
    return [source.grad for source in sources]


def _reenters_autograd(loss: Tensor) -> bool:
    """Whether a reentrant checkpoint lies on the way back. It calls `backward` itself, so the gradients that it
    finds reach only the tensors' `grad` attributes."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name().startswith("CheckpointFunction"):
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return False
