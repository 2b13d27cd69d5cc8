"""The forward and backward pass over one micro-batch, as a function of slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from abele.errors import AbeleError, Untraceable
from abele.ir import CHANGED, RANDOM_KEY, Model, Result, Routine, StepConfig, Tensors, TensorSpec
from abele.ir.memory import Block
from abele.ir.step import GRADIENT, INPUT, OUTPUT, STATE
from abele.ops.updates import ACCUMULATED, Postponed
from abele.optim import OptimizerSpec, scaling
from abele.passes.collectives import REPLICA, replicas
from abele.passes.compose import renamed
from abele.trace import Contact, trace
from abele.trace.placement import HOST, meeting_on, moved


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
    #: The state that shares memory.
    blocks: Sequence[Block] = ()

    @classmethod
    def of(cls, routine: Routine, scale_limit: float | None) -> "MicroStep":
        """From the routine that differentiation gave."""
        trained = [name for name in _named(routine.writes, GRADIENT) if name != scaling.HISTOGRAM]
        written = _named(routine.writes, STATE)
        return cls(trained, written, routine, scale_limit)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        specs = self.routine.specs if self.routine else {}
        return {name: specs[OUTPUT + name] for name in _named(tuple(specs), OUTPUT)}


def _named(slots: tuple[str, ...], family: str) -> list[str]:
    return [slot.removeprefix(family) for slot in slots if slot.startswith(family)]


@dataclass
class Tracer:
    """Traces a model's forward pass and its gradients."""

    model: Model
    optimizer: OptimizerSpec | None
    config: StepConfig
    #: Among all processes.
    replica_count: int
    device: torch.device

    def __call__(self, state: Tensors, contact: Contact | None = None) -> MicroStep:
        """A forward pass that has no graph gives a step that runs as Python."""
        step = _Step(self.model, list(state), self.optimizer, self.replica_count, self.config.accumulation)
        reads = {STATE + name: TensorSpec.of(self._one_copy(name, value)) for name, value in state.items()}
        reads |= {INPUT + name: spec for name, spec in self.model.inputs.items()}
        reads |= {slot: TensorSpec.of(value) for slot, value in self._scalars().items()}
        try:
            routine = trace(step, reads, "micro_batch", contact=contact)
        except Untraceable as cause:
            return self.as_python(state, cause)
        routine = renamed(routine, {INPUT + name: OUTPUT + CHANGED + name for name in self.model.inputs})
        return MicroStep.of(routine, step.scale_limit)

    def as_python(self, state: Tensors, cause: Untraceable) -> MicroStep:
        step = _Step(self.model, list(state), self.optimizer, self.replica_count, self.config.accumulation)
        weights = set(step.weights)
        others = [name for name in state if name not in weights]
        return MicroStep(step.weights, others, None, function=step, untraceable=str(cause))

    def examples(self, state: Tensors, inputs: Tensors) -> Tensors:
        """The slots of the first micro-batch on the first replica."""
        slots = {STATE + name: self._one_copy(name, value) for name, value in state.items()} | self._scalars()
        slots |= {INPUT + name: value for name, value in inputs.items()}
        return moved(slots, HOST) | {RANDOM_KEY: torch.tensor([self.config.seed % 2**63, 0])}

    def _one_copy(self, name: str, value: Tensor) -> Tensor:
        return value[0] if name in self.config.state_groups else value

    def _scalars(self) -> Tensors:
        slots = {REPLICA: torch.tensor(0)}
        if self.config.accumulation > 1:
            slots[ACCUMULATED] = torch.tensor(0)
        if self.optimizer:
            slots[scaling.LOSS_SCALING] = torch.tensor(self.optimizer.loss_scaling, dtype=torch.float64)
        if self.optimizer and self.optimizer.auto_scale:
            slots[scaling.FACTOR] = torch.ones((), dtype=torch.float64)
        return slots


class _Step:
    """Wraps a forward pass in autograd. It is the same function whether it is traced or run on real tensors."""

    def __init__(
        self, model: Model, state: list[str], optimizer: OptimizerSpec | None, replica_count: int, accumulation: int
    ) -> None:
        self.forward, self.inputs, self.wants_grad = model.forward, list(model.inputs), model.wants_grad
        self.state, self.replica_count, self.accumulation = state, replica_count, accumulation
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
            with Postponed() as postponed, meeting_on(slots[REPLICA].device):
                result = self.forward(state, inputs)
            writes = {OUTPUT + name: value for name, value in result.outputs.items()}
            if self.training or result.gradients:
                writes |= self._backward(result, weights, slots)
        if postponed.changes:
            if self.replica_count > 1:
                postponed.refuse({name: weight for name, weight in weights.items() if GRADIENT + name in writes})
            with result.during_backward():
                writes |= postponed.apply(slots, self.accumulation)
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
        leaves = {name: result.leaves.get(name, [weight]) for name, weight in weights.items()}
        with result.during_backward():
            found = self._gradients(loss, [*chain(*leaves.values()), *result.gradients.values(), *tracked], slots)
        writes = {}
        for name, tensors in leaves.items():
            if parts := [found[id(tensor)].to(weights[name].dtype) for tensor in tensors if id(tensor) in found]:
                writes[GRADIENT + name] = sum(parts[1:], parts[0])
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
    before = []
    for source in sources:
        source.retain_grad()
        before.append(source.grad)
        source.grad = None
    try:
        loss.backward(seed)
        return [source.grad for source in sources]
    finally:
        for source, gradient in zip(sources, before, strict=True):
            source.grad = gradient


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
