"""The passes that give each replica its micro-batch, and keep the replicas' buffers alike."""

import dataclasses
from functools import partial
from typing import TYPE_CHECKING

import torch

from abele.backends.interpreter import store
from abele.ir import CHANGED, RANDOM_KEY, Tensors, TensorSpec
from abele.ir.program import Ref, Run, Work
from abele.ir.step import GRADIENT, INPUT, OUTPUT, STATE
from abele.optim import scaling
from abele.passes.draft import TALKS, Draft, Turn
from abele.passes.lockstep import exchanges, in_lockstep
from abele.torch_compat.optimizers import times_changed
from abele.trace.draws import drawing

if TYPE_CHECKING:
    from abele.runtime.call import Call


class TurnOver(Exception):
    """Python has run all the micro-batches that it was asked for, and another program is to take up the call."""


def replicate(draft: Draft) -> None:
    replicas = list(range(draft.config.replicas))
    if draft.routine is None:
        draft.turns = [Turn([replica], [_as_python(draft, replica)]) for replica in replicas]
        return
    routine = dataclasses.replace(draft.routine, name="micro_batch" if draft.state.buckets else "step")
    if not exchanges(routine):
        draft.turns = [Turn([replica], [Run(routine, draft.refs(routine.specs, replica))]) for replica in replicas]
        return
    refs: dict[str, Ref] = {}

    def name(replica: int, slot: str) -> str:
        ref = draft.ref(slot, replica)
        refs[str(ref)] = ref
        return str(ref)

    gather = draft.peers.gather if draft.config.distributed else None
    draft.turns = [Turn(replicas, [Run(in_lockstep(routine, [partial(name, r) for r in replicas], gather), refs)])]


def _as_python(draft: Draft, replica: int) -> Work:
    """Call the forward pass itself. Only a run shows which outputs it has, and which weights get a gradient."""
    step, own, device = draft.step, draft.state.replicas[replica], draft.device
    changing = {own[STATE + name].untyped_storage().data_ptr() for name in step.trained}

    def run(given: Tensors, index: int, call: "Call") -> Tensors:
        assert step.function
        if not call.python_turns:
            raise TurnOver
        call.python_turns -= 1
        inputs = {slot: value.clone() for slot, value in given.items()}
        before = {slot: times_changed(value) for slot, value in inputs.items()}
        # A micro-batch that a trace has begun must go on with the numbers that it drew.
        with drawing(own[RANDOM_KEY], device, step.draws_as_traced) as has_drawn:
            # Through aliases, so that changing a buffer in place ties no autograd graph to the state itself.
            writes = step.function({slot: value.detach() for slot, value in own.items()} | inputs)
            step.draws = step.draws or has_drawn()
        outputs = {slot.removeprefix(OUTPUT): value for slot, value in writes.items() if slot.startswith(OUTPUT)}
        for slot, value in inputs.items():
            # Not every kernel counts its writes.
            if times_changed(value) != before[slot] or not _same_bits(value, given[slot]):
                outputs[CHANGED + slot.removeprefix(INPUT)] = value.detach()
        call.store(outputs, index, replica)
        own[RANDOM_KEY][1] += 1
        if draft.state.plan:
            draft.state.plan.scale_limit = step.scale_limit = step.function.scale_limit
        return store(own, {slot: value for slot, value in writes.items() if not slot.startswith(OUTPUT)}, changing)

    inputs = [INPUT + name for name in draft.inputs]
    gradients = [GRADIENT + name for name in (*step.trained, scaling.HISTOGRAM)]
    return Work("micro_batch", draft.named(run), inputs, draft.refs([*inputs, *gradients], replica))


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(*(tensor.detach().reshape(-1).view(torch.uint8) for tensor in (one, other)))


def broadcast(draft: Draft) -> None:
    """After each iteration, what the forward pass writes follows the first replica of its group."""
    config, state = draft.config, draft.state
    names = [name for name in draft.changing if config.broadcast_buffers and name in state.private]
    if names and config.distributed:
        alike = [state.shared[STATE + name] for name in names if name not in config.state_groups]
        draft.closing.append(Work("broadcast", draft.named(lambda *_: draft.peers.broadcast(alike)), reason=TALKS))
    sources = {
        str(draft.ref(STATE + name, replica)): STATE + state.copy_of(name, replica)
        for name in names
        for replica in range(config.replicas)
    }
    if sources := {target: source for target, source in sources.items() if target != source}:
        reads = {source: TensorSpec.of(draft.slots[source]) for source in sources.values()}
        draft.closing.append(
            draft.pure("spread", lambda slots: {t: slots[s] for t, s in sources.items()}, reads, sources)
        )
