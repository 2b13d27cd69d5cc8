"""One way through a step: checks that a call fits it, runs its routine, and does what the step's Python would have."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abele.api.backward import Backward
from abele.api.plan import NUMBERS, Plan
from abele.capture import sharing
from abele.ir.memory import copy_into
from abele.ir.step import STATE
from abele.ir.trees import Args, Kwargs
from abele.runtime.single import SingleEngine, Stopped
from abele.torch_compat.checks import gradient_of, memory_of, own_their_gradients, role_of, same_kinds
from abele.torch_compat.modules import version_of
from abele.trace.in_order import draws_in_order

_address = Tensor.data_ptr


class CallValues(NamedTuple):
    #: The arguments, and what the restless places hold.
    values: list[object]
    roots: list[Tensor]
    numbers: list[float]


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return (
        operator.itemgetter(*indices)
        if len(indices) > 1
        else operator.itemgetter(slice(*indices, *[i + 1 for i in indices] or [0]))
    )


class BoundPlan:
    def __init__(self, plan: Plan, args: Args, kwargs: Kwargs, settings: Mapping[str, object], frozen: bool) -> None:
        """The call must find everything as the plan's trace did."""
        self.plan, self.settings, self.runs = plan, settings, 0
        #: Whether a call in eager PyTorch has borne the trace out.
        self.is_checked = False
        inputs, numbers = plan.signature.match(plan.signature.values(args, kwargs) or []) or ([], [])
        first = {id(tensor): index for index, tensor in reversed(list(enumerate(inputs)))}
        self.input_count, self._repeats = (
            len(inputs),
            [(i, first[id(t)]) for i, t in enumerate(inputs) if first[id(t)] != i],
        )
        self._distinct = picker(sorted(first.values()))
        self._inputs_fit, self._world_fits = same_kinds(self._distinct(inputs)), same_kinds(plan.world)
        roots = self._roots(inputs)
        self._gradients_fit = same_kinds(roots[self.input_count + len(plan.world) :])
        self._watched = picker(plan.watched)
        self._without_gradient = [gradient is None for gradient in map(gradient_of, self._watched(roots))]
        self._trained = picker([i for i, t in enumerate(roots) if t.requires_grad and plan.has_backward_within])
        self._roles = list(map(role_of, self._trained(roots)))
        self._strided = [
            i for i, t in enumerate(roots) if not t.is_contiguous() and plan.slots[i] in plan.routine.reads
        ]
        self._written = picker(list(plan.written))
        self._state = {
            slot.removeprefix(STATE): i
            for i, slot in enumerate(plan.slots)
            if slot.startswith(STATE) and slot in plan.routine.specs
        }
        self._frozen = {
            name: i
            for name, i in self._state.items()
            if frozen and i not in plan.written and i not in plan.sources and not roots[i].is_inference()
        }
        self._note_memory(roots)
        self._numbers = torch.zeros(len(numbers), dtype=torch.float64, device="cpu").numpy()
        self._draws = draws_in_order(plan.routine)
        self._autocasts = torch.is_autocast_enabled("cpu")
        specs = plan.routine.specs
        self._makers = [
            functools.partial(torch.empty, *specs[slot].shape or [()], dtype=specs[slot].dtype) for slot in plan.outputs
        ]
        self._plan_gradients(roots)
        self._is_simple = isinstance(plan.template[0], Tensor) and not plan.places and not plan.derived
        self.engine: SingleEngine | None = None
        self.backward = Backward(plan) if plan.backward else None

    def _roots(self, inputs: list[Tensor]) -> list[Tensor]:
        roots = inputs + self.plan.world
        return roots + [roots[index].grad for index in self.plan.with_gradients]  # type: ignore[misc]

    def _plan_gradients(self, roots: list[Tensor]) -> None:
        """A gradient that is only replaced lends its memory to the next one, if nothing else refers to it."""
        plan, first = self.plan, len(roots)
        news = list(plan.gradients.values())
        reused = (
            {
                index: new - first
                for index, new in plan.gradients.items()
                if new is not None
                and first <= new < first + len(plan.outputs)
                and news.count(new) == 1
                and index not in plan.with_gradients
                and roots[index].grad is not None
                and new not in plan.turned
            }
            if plan.reuses_gradients
            else {}
        )
        self._reusers, self._reused_fit = picker(list(reused)), same_kinds([self._makers[i]() for i in reused.values()])
        self._reused, self._fresh = (
            list(reused.values()),
            [i for i in range(len(plan.outputs)) if i not in {*reused.values()}],
        )
        self._other_gradients = {index: new for index, new in plan.gradients.items() if index not in reused}

    def _note_memory(self, roots: list[Tensor]) -> None:
        plan, count = self.plan, self.input_count
        self._borrowed = {name: roots[index].detach() for name, index in self._state.items()}
        self._addresses = list(map(_address, roots[count:]))
        self._versions = [version_of(roots[index]) for index in self._frozen.values()]
        #: An input may lie in the memory of the others only if none changes or gets a gradient.
        writes_inputs = self._writes_inputs = any(index < count for index in (*plan.written, *plan.moved))
        self._delicate = {
            memory_of(tensor)
            for index, tensor in enumerate(roots[count:], count)
            if writes_inputs or index in plan.written or (tensor.requires_grad and plan.has_backward_within)
        }

    # Whether a call fits

    def takes(self, args: Args, kwargs: Kwargs) -> CallValues | None:
        """Whether all fits but perhaps the plan's assumptions."""
        plan = self.plan
        values = plan.signature.values(args, kwargs)
        if values is None or not (found := plan.signature.match(values)) or not plan.same_modes():
            return None
        inputs, numbers = found
        if self._repeats and any(inputs[one] is not inputs[other] for one, other in self._repeats):
            return None
        if not self._inputs_fit(*(self._distinct(inputs) if self._repeats else inputs)) or not self._world_fits(
            *plan.world
        ):
            return None
        roots = inputs + plan.world
        if list(map(role_of, self._trained(roots))) != self._roles:
            return None
        if list(map(operator.is_, map(gradient_of, self._watched(roots)), repeat(None))) != self._without_gradient:
            return None
        if plan.with_gradients:
            roots = self._roots(inputs)
            if not self._gradients_fit(*roots[self.input_count + len(plan.world) :]):
                return None
        has_moved = list(map(_address, roots[self.input_count :])) != self._addresses
        if has_moved or (self._frozen and [version_of(roots[i]) for i in self._frozen.values()] != self._versions):
            others = dict(zip(plan.slots[self.input_count :], roots[self.input_count :], strict=True))
            if sharing.blocks_of(others, True, True) != plan.blocks:
                return None
            self._note_memory(roots)
            if self.engine:
                self.engine.borrow(self._borrowed)
        return CallValues(values, roots, numbers)

    def has_aliases(self, call: CallValues) -> bool:
        """Whether an input shares memory in a way that the trace knows nothing of."""
        inputs = call.roots[: self.input_count]
        if self._writes_inputs and len(set(map(memory_of, inputs))) < self.input_count - len(self._repeats):
            return True
        return not self._delicate.isdisjoint(map(memory_of, inputs)) or (self._writes_inputs and bool(self._repeats))

    # Running

    def prepare(self) -> SingleEngine:
        if not self.engine:
            plan = self.plan
            self.engine = SingleEngine(plan.routine, self._borrowed, self.settings, self._frozen)
            at = {slot: index for index, slot in enumerate([*plan.slots, *plan.outputs, NUMBERS])}
            self._streams = picker([at[slot] for slot in self.engine.slots])
            self._vector = [torch.from_numpy(self._numbers)]
        return self.engine

    def frozen_engine(self) -> SingleEngine:
        """Another engine, for which the weights stay as they are now."""
        frozen = [name for name, index in self._state.items() if index not in self.plan.written]
        return SingleEngine(self.plan.routine, self._borrowed, self.settings, frozen)

    def run(self, call: CallValues) -> object:
        """Raises `Stopped` with nothing changed."""
        plan, engine, roots = self.plan, self.engine or self.prepare(), call.roots
        reusers = self._reusers(roots)
        if reuses := reusers and own_their_gradients(reusers) and self._reused_fit(*map(gradient_of, reusers)):
            outputs: list[Any] = [None] * len(self._makers)
            for index, gradient in zip(self._reused, map(gradient_of, reusers), strict=True):
                outputs[index] = gradient
            for index in self._fresh:
                outputs[index] = self._makers[index]()
        else:
            outputs = list(map(operator.call, self._makers))
        tensors = roots + outputs
        streams = tensors + self._vector
        for index in self._strided:
            streams[index] = streams[index].detach().contiguous()
        if call.numbers:
            self._numbers[:] = call.numbers
        generator = torch.get_rng_state() if self._draws else None
        try:
            engine.run_on(self._streams(streams), self._autocasts)
        except Stopped:
            if generator is not None:
                torch.set_rng_state(generator)
            raise
        self.runs += 1
        if plan.turned:
            plan.turn_back(tensors)
        if plan.written:
            self._write(tensors)
        if self.backward:
            self.backward.attach(tensors, engine)
        result, values = (tensors[plan.leaves[0]], ()) if self._is_simple else plan.filled(tensors)
        for place, value in zip(plan.places, values, strict=True):
            (place._replace(root=call.values) if place.root is None else place).set(value)
        for index, flag in plan.switched.items():
            roots[index].requires_grad_(flag)
        for index, source in plan.moved.items():
            roots[index].data = tensors[source]
        for index, new in (self._other_gradients if reuses else plan.gradients).items():
            roots[index].grad = None if new is None else tensors[new]
        return result

    def _write(self, tensors: list[Tensor]) -> None:
        for index, source in self._copied:
            copy_into(tensors[index].detach(), tensors[source])
        torch.autograd.graph.increment_version(self._written(tensors))

    @functools.cached_property
    def _copied(self) -> list[tuple[int, int]]:
        return [(index, source) for index, source in self.plan.written.items() if source is not None]
