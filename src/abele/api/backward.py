"""Puts the results of a compiled forward pass into autograd's graph, with a compiled backward pass behind them."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from abele.api.plan import Plan
from abele.errors import AbeleError
from abele.ir import Routine
from abele.ir.step import INPUT, OUTPUT
from abele.passes.compose import renamed
from abele.passes.split import SEED, SLOPE, without_seeds
from abele.runtime.single import SingleEngine, Stopped
from abele.torch_compat.autograd import Context


class Backward:
    def __init__(self, plan: Plan) -> None:
        assert plan.backward
        self._plan, self._routine = plan, plan.backward
        slots = [*plan.slots, *plan.outputs]
        at = {slot: index for index, slot in enumerate(slots)}
        self.seeds = [SEED + slots[index] for index in plan.differentiable]
        self.slopes = [SLOPE + slots[index].partition("/")[2] for index in plan.sources]
        self.saved = {slot: at[slot] for slot in plan.backward.reads if not slot.startswith(SEED)}
        #: One for each set of results that get a gradient.
        self.engines: dict[tuple[bool, ...], SingleEngine] = {}
        self._lock = threading.Lock()

    def attach(self, tensors: list[Tensor], forward: SingleEngine) -> None:
        """Replace the differentiable results among the call's tensors."""
        plan = self._plan
        results = _Attached.apply((self, forward, tensors), *[tensors[index] for index in plan.sources])
        for index, result in zip(plan.differentiable, results, strict=True):
            tensors[index] = result

    def results_among(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(tensors[index] for index in self._plan.differentiable)

    def as_stored(self, seeds: Sequence[Tensor | None]) -> dict[str, Tensor]:
        """By slot."""
        orders = map(self._plan.turned.get, self._plan.differentiable)
        given = [
            (slot, seed, order) for slot, seed, order in zip(self.seeds, seeds, orders, strict=True) if seed is not None
        ]
        return {slot: seed.permute(order) if order else seed for slot, seed, order in given}

    def routine(self, present: Sequence[bool]) -> Routine:
        return without_seeds(self._routine, [slot for slot, flag in zip(self.seeds, present, strict=True) if not flag])

    def run(
        self, forward: SingleEngine, saved: Sequence[Tensor], seeds: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        present = tuple(seed is not None for seed in seeds)
        given = dict(zip(self.saved, saved, strict=True)) | self.as_stored(seeds)
        with self._lock:
            if present not in self.engines:
                routine = self.routine(present)
                routine = renamed(routine, {}, {slot: INPUT + slot for slot in routine.reads})
                self.engines[present] = SingleEngine(routine, {}, forward.config.settings)
            engine = self.engines[present]
            inputs = [_dense(given[name]) for name in engine.inputs]
            slopes = {OUTPUT + name: torch.empty(spec.shape, dtype=spec.dtype) for name, spec in engine.outputs.items()}
            try:
                engine.run_on([*inputs, *slopes.values()], torch.is_autocast_enabled("cpu"))
            except Stopped as stopped:
                raise stopped.__cause__ or stopped from None
        return [slopes.get(slot) for slot in self.slopes]


def _dense(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.to_dense().resolve_conj().resolve_neg()
    return tensor.contiguous()


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, call: tuple[Backward, SingleEngine, list[Tensor]], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.program, ctx.engine, tensors = call
        ctx.save_for_backward(*[tensors[index] for index in call[0].saved.values()])
        ctx.set_materialize_grads(False)
        return call[0].results_among(tensors)

    @staticmethod
    def backward(ctx: Context, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise AbeleError(
                "A compiled backward pass has no gradient of its own, which create_graph=True asks for. Call the "
                "module that was given to abele.compile here, or compile the whole step."
            )
        return None, *ctx.program.run(ctx.engine, ctx.saved_tensors, seeds)
