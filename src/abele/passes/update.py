"""The passes after the backward pass: accumulate, reduce, update.

Each adds `Work` that runs on torch's kernels at once, and that is traced only for a backend which compiles.
"""

from functools import cache
from typing import Any

import torch

from abele.ir import Routine, Tensors, TensorSpec
from abele.ir.program import Statement, Timed, When, Work
from abele.ir.step import ACCUM, GRADIENT
from abele.optim import HOST, scaling
from abele.optim.denormals import Flusher
from abele.optim.inplace import InPlaceUpdate
from abele.optim.plan import ROUNDING_KEY, widened
from abele.passes.draft import TALKS, Draft
from abele.torch_compat.optimizers import add_all
from abele.trace import trace

#: Parts of the time spent running. Native code that accumulates nothing has no update apart from the rest.
UPDATES, MESSAGES = "of which updates", "of which messages"
_FLUSH, _SELDOM = "abele/flush", "it zeroes tiny optimizer state, which is seldom needed"
_OWN = "there is no rule for this optimizer, so its own step runs"


def _gradients(draft: Draft) -> dict[str, Any]:
    """The spec of each gradient of a micro-batch, by its weight. A pass that runs as Python has none fixed."""
    if draft.routine is None:
        return dict.fromkeys([*draft.step.trained, *[scaling.HISTOGRAM] * bool(draft.state.plan.spec.auto_scale)])  # type: ignore[union-attr]
    return {slot.removeprefix(GRADIENT): s for slot, s in draft.routine.specs.items() if slot.startswith(GRADIENT)}


def accumulate(draft: Draft) -> None:
    """Add each micro-batch's gradients to the accumulators. Replicas that share a weight share its accumulator."""
    if not draft.state.buckets:
        return
    specs = _gradients(draft)

    def add(slots: Tensors, *_: Any) -> None:
        if names := [name for name in specs if GRADIENT + name in slots]:
            add_all([slots[ACCUM + name] for name in names], [slots[GRADIENT + name] for name in names])

    @cache
    def traced() -> Routine:
        reads = {GRADIENT + name: spec for name, spec in specs.items()}
        reads |= {ACCUM + name: spec._replace(dtype=widened(spec.dtype)) for name, spec in specs.items()}
        return trace(
            lambda s: {ACCUM + n: s[ACCUM + n] + s[GRADIENT + n] for n in specs}, reads, "accumulate", draft.device
        )

    slots = [family + name for family in (GRADIENT, ACCUM) for name in specs]
    for turn in draft.turns:
        turn.body += [Work("accumulate", add, slots, draft.refs(slots, r), traced) for r in turn.replicas]


def reduce(draft: Draft) -> None:
    """Add up the accumulators of the replicas that have their own, and then those of all processes."""
    state, peers = draft.state, draft.peers
    if len(state.buckets) > 1:
        totals = {
            str(draft.ref(ACCUM + name, replica)): ACCUM + state.copy_of(name, replica)
            for name in _gradients(draft)
            for replica in range(1, draft.config.replicas)
        }

        def add(slots: Tensors) -> Tensors:
            writes = {own: torch.zeros_like(slots[own]) for own in totals}
            for own, total in totals.items():
                writes[total] = writes.get(total, slots[total]) + slots[own]
            return writes

        reads = {slot: TensorSpec.of(draft.slots[slot]) for slot in (*totals, *totals.values())}
        draft.closing.append(draft.pure("reduce", add, reads, reads))

    def exchange(*_: Any) -> None:
        peers.add_up(state.buckets[0])
        if state.plan and state.plan.spec.stochastic_rounding:
            # Processes may have been seeded differently, and must still round alike.
            peers.broadcast([state.shared[ROUNDING_KEY]])

    if state.buckets and draft.config.distributed:
        draft.closing.append(Timed(MESSAGES, [Work("all_reduce", exchange, reason=TALKS)]))


def update(draft: Draft) -> None:
    """Change the weights and the optimizer's state, and start the sums again from zero."""
    state, plan = draft.state, draft.state.plan
    if not plan:
        return
    apply, flusher = InPlaceUpdate(plan, state.shared), Flusher(plan, state.shared)
    family = ACCUM if state.buckets else GRADIENT
    specs = {name: TensorSpec.of(total) for name, total in state.accumulators.items()} or _gradients(draft)

    def run(slots: Tensors, *_: Any) -> None:
        idle = _idle(draft) if draft.routine is None and state.buckets else ()
        if sums := {name: slots[family + name] for name in specs if family + name in slots and name not in idle}:
            apply(sums)
        draft.reached.clear()
        state.clear_accumulators()

    def pure(slots: Tensors) -> Tensors:
        writes = dict(plan.update(slots, {name: slots[family + name] for name in specs}))
        writes |= {ACCUM + name: torch.zeros_like(slots[ACCUM + name]) for name in state.accumulators}
        return writes | ({_FLUSH: flusher.is_due(writes)} if flusher.steps else {})

    @cache
    def traced() -> Routine:
        reads = {slot: TensorSpec.of(tensor) for slot, tensor in state.shared.items()}
        return trace(pure, reads | {family + name: spec for name, spec in specs.items()}, "update", draft.device)

    if plan.spec.rule == HOST:
        draft.closing.append(Timed(UPDATES, [Work("step", run, [ACCUM + n for n in specs], whole=True, reason=_OWN)]))
        return
    work = Work("update", run, [family + name for name in specs], {}, traced, whole=True)
    flush: list[Statement] = (
        [When(draft.flag(_FLUSH, True), [Work("flush", flusher.flush, reason=_SELDOM)])] if flusher.steps else []
    )
    (draft.closing if state.buckets else draft.turns[0].body).append(Timed(UPDATES, [work]))
    draft.closing += flush


def _idle(draft: Draft) -> set[str]:
    """As in PyTorch, a weight that no micro-batch gave a gradient is not updated."""
    state = draft.state
    reached = torch.tensor([name in draft.reached for name in state.trained], dtype=torch.int32)
    if draft.config.distributed:
        draft.peers.add_up([reached])
    missed = [name for name, count in zip(state.trained, reached.tolist(), strict=True) if not count]
    return {copy for name in missed for copy in state.copies(name)}
