"""An optimizer laid out in slots, and the weight update as a pure function of them."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from abele.ir import Tensors
from abele.ir.memory import Block, laid_out
from abele.ir.step import REACHED, STATE
from abele.optim import scaling
from abele.optim.rules import RULES, first_state, kinds_of
from abele.optim.spec import Group, OptimizerSpec
from abele.trace.random import uniform
from abele.trace.repeated import Repeated

#: The random stream of stochastic rounding. All replicas share it, so their weights stay equal.
ROUNDING_KEY = "abele/rounding"
PREVIOUS_SCALE = "optimizer/previous_loss_scale"


def state_slot(kind: str, weight: str) -> str:
    return f"optimizer/{kind}/{weight}"


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a weight's gradients are added up and its update is worked out."""
    return torch.promote_types(dtype, torch.float32)


def real(tensor: Tensor) -> Tensor:
    """As in torch's optimizers, a complex number is updated as two real ones."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Cohort(NamedTuple):
    """Weights of one group that have had the same number of updates, and so share all scalar arithmetic."""

    number: int
    group: Group
    kinds: list[str]
    weights: list[str]

    @property
    def step(self) -> str:
        return state_slot("step", self.weights[0])


class Norm(NamedTuple):
    """The joint norm of the gradients that one replica holds under a clip, and those of them that it shrinks."""

    measured: list[str]
    shrunk: list[str]


@dataclass
class Plan:
    """Which slots an optimizer keeps, and how one update changes them."""

    spec: OptimizerSpec
    cohorts: list[Cohort]
    #: The norms under each of the spec's clips.
    norms: list[list[Norm]]
    #: What a sum of gradients is divided by, and the weights that have a divisor of their own.
    divisor: int
    own_divisors: Mapping[str, int]
    scale_limit: float | None
    #: For state that shares memory, where all that share it lie.
    blocks: Mapping[str, Block]

    @classmethod
    def make(
        cls,
        spec: OptimizerSpec,
        held: Mapping[str, Sequence[str]],
        ages: Mapping[str, Hashable],
        divisor: int,
        divisors: Mapping[str, int],
        scale_limit: float | None,
        blocks: Sequence[Block] = (),
    ) -> "Plan":
        """For each trained weight, `held` names the copy on each replica. Weights whose `ages` differ count steps
        apart, and those in `divisors` do not take the common `divisor`."""
        cohorts = []
        for number, group in enumerate(spec.groups):
            by_age: dict[Hashable, list[str]] = {}
            for weight in group.weights:
                if weight in held:
                    by_age.setdefault(ages.get(weight, 0), []).extend(dict.fromkeys(held[weight]))
            kinds = kinds_of(spec, group)
            cohorts += [Cohort(number, group, kinds, weights) for weights in by_age.values()]
        norms = [
            _norms([held[weight] for weight in (held if clip.weights is None else clip.weights) if weight in held])
            for clip in spec.clips
        ]
        own = {copy: count for weight, count in divisors.items() for copy in held.get(weight, ())}
        return cls(spec, cohorts, norms, divisor, own, scale_limit, {name: block for block in blocks for name in block})

    def fits(self, spec: OptimizerSpec) -> bool:
        """Whether new values in the slots are enough to turn this optimizer into `spec`."""
        return spec.structure() == self.spec.structure() and all(
            len(kinds_of(spec, spec.groups[cohort.number])) <= len(cohort.kinds) for cohort in self.cohorts
        )

    def values(self) -> dict[str, float]:
        """The hyperparameters, by slot."""
        values = {scaling.LOSS_SCALING: self.spec.loss_scaling}
        for number, group in enumerate(self.spec.groups):
            values |= {f"hyper/{number}/{key}": value for key, value in self.spec.values_of(group).items()}
        return values | {f"hyper/clip/{number}": clip.max_norm for number, clip in enumerate(self.spec.clips)}

    def first_slots(self, weights: Mapping[str, Tensor], device: torch.device) -> Tensors:
        """The hyperparameters and the state before any update."""
        scalars = self.values() | {cohort.step: 0.0 for cohort in self.cohorts}
        if self.spec.auto_scale:
            scalars |= {scaling.FACTOR: 1.0, scaling.COUNTER: 0.0}
        if self.spec.scaled_state:
            scalars[PREVIOUS_SCALE] = self.spec.loss_scaling
        slots = {slot: torch.tensor(value, dtype=torch.float64, device=device) for slot, value in scalars.items()}
        for _, group, kinds, names in self.cohorts:
            for name in names:
                slots |= {state_slot(k, name): first_state(self.spec, group, k, weights[STATE + name]) for k in kinds}
        return slots

    def only(self, weights: Mapping[str, Tensor]) -> "Plan":
        """The plan without the cohorts that got no gradient."""
        cohorts = [cohort for cohort in self.cohorts if cohort.weights[0] in weights]
        return dataclasses.replace(self, cohorts=cohorts)

    def gradient_factors(self, slots: Mapping[str, Tensor], sums: Tensors, unscale: Tensor) -> Tensors:
        """What turns a sum of scaled gradients into the gradient to step along, where that is not `unscale`."""
        factors = {name: unscale * (self.divisor / count) for name, count in self.own_divisors.items()}
        for number, norms in enumerate(self.norms):
            names = [name for norm in norms for name in norm.shrunk if name in sums]
            squares = {name: (real(sums[name].to(widened(sums[name].dtype))) ** 2).sum().double() for name in names}
            squares = {name: square * factors.get(name, unscale) ** 2 for name, square in squares.items()}
            for measured, shrunk in norms:
                if parts := [squares[name] for name in measured if name in sums]:
                    norm, most = torch.stack(parts).sum().sqrt(), slots[f"hyper/clip/{number}"]
                    shrink = torch.where(norm <= most, 1.0, most / norm)
                    shared = shrink * unscale
                    factors |= {name: factors[name] * shrink if name in factors else shared for name in shrunk}
        return factors

    def update(self, slots: Mapping[str, Tensor], sums: Tensors) -> Iterator[tuple[str, Tensor]]:
        """The new value of each slot, from the sums of the scaled gradients. No slot is read after it is given.

        A weight whose sum of `REACHED` is zero keeps all that it has. It must be a cohort of its own.
        """
        spec, rule = self.spec, RULES[self.spec.rule]
        scale = scaling.loss_scale(slots, self.scale_limit)
        unscale = 1 / (scale * self.divisor)
        factors = self.gradient_factors(slots, sums, unscale)
        finite = torch.stack([g.isfinite().all() for g in sums.values()]).all() if spec.auto_scale else None
        sites = iter(range(len(slots)))

        def stored(
            slot: str, value: Tensor, due: Tensor | None = finite, old: Tensor | None = None
        ) -> tuple[str, Tensor]:
            old = slots[slot] if old is None else old
            if spec.stochastic_rounding and old.dtype == torch.float16:
                value = scaling.round_stochastically(value, uniform(slots[ROUNDING_KEY], next(sites), old.shape))
            if value.dtype != old.dtype:
                value = (torch.view_as_complex(value.contiguous()) if old.is_complex() else value).to(old.dtype)
            return slot, value if due is None else torch.where(due, value, old)

        def stepped(
            cohort: Cohort, c: Tensors, weight: Tensor, total: Tensor, factor: Tensor, *old: Tensor
        ) -> tuple[Tensor, ...]:
            dtype = c["unscale"].dtype
            gradient = real(total).to(dtype) * factor.to(dtype)
            state = {kind: real(value).to(dtype) for kind, value in zip(cohort.kinds, old, strict=True)}
            if spec.scaled_state:
                state = {kind: value * c[f"from {kind}"] for kind, value in state.items()}
            weight, state = rule.step(spec, cohort.group, c, real(weight).to(dtype), gradient, state)
            return weight, *(state[k] * c[f"to {k}"] if spec.scaled_state else state[k] for k in cohort.kinds)

        # Weights that share memory are updated one after the other, each from where the last has left it.
        shared = {name: slots[STATE + name] for name in self.blocks}
        repeated = Repeated()
        for cohort in self.cohorts:
            step = slots[cohort.step] + 1
            values = {key: slots[f"hyper/{cohort.number}/{key}"] for key in spec.values_of(cohort.group)}
            exact = rule.coefficients(spec, values, step) | {"unscale": unscale}
            if spec.scaled_state:
                for kind, power in (("accl1", 1), ("accl2", 1 if spec.rule == "adamax" else 2)):
                    exact |= {f"from {kind}": slots[PREVIOUS_SCALE] ** -power, f"to {kind}": scale**power}
            rounded: dict[torch.dtype, Tensors] = {}
            due = finite
            if (reached := sums.get(REACHED + cohort.weights[0])) is not None:
                due = reached > 0 if finite is None else (reached > 0) & finite
            for name in cohort.weights:
                weight = shared.get(name, slots[STATE + name])
                dtype = widened(weight.dtype.to_real())
                if dtype not in rounded:
                    rounded[dtype] = {key: value.to(dtype) for key, value in exact.items()}
                c, own = rounded[dtype], [state_slot(kind, name) for kind in cohort.kinds]
                arguments = weight, sums[name], factors.get(name, c["unscale"]), *(slots[slot] for slot in own)
                weight, *state = repeated(cohort.step, partial(stepped, cohort, c), *arguments)
                if block := self.blocks.get(name):
                    others = {other: shared[other] for other in block if other != name}
                    shared |= laid_out(block, others | {name: stored(STATE + name, weight, due, shared[name])[1]})
                else:
                    yield stored(STATE + name, weight, due)
                yield from (stored(slot, value, due) for slot, value in zip(own, state, strict=True))
            yield stored(cohort.step, step, due)
        yield from ((STATE + name, value) for name, value in shared.items())
        if spec.scaled_state:
            yield stored(PREVIOUS_SCALE, scale)
        if spec.stochastic_rounding:
            key = slots[ROUNDING_KEY]
            yield ROUNDING_KEY, key + torch.arange(2, device=key.device)
        if spec.auto_scale and finite is not None:
            counts = sums[scaling.HISTOGRAM]
            yield from scaling.next_scale(slots, counts, finite, spec.auto_scale, self.scale_limit).items()


def _norms(held: list[Sequence[str]]) -> list[Norm]:
    """Each replica clips what it holds. A copy that several share follows the first of them, and so stays one."""
    norms, seen = [], set[str]()
    for copies in zip(*held, strict=True):
        if new := [copy for copy in dict.fromkeys(copies) if copy not in seen]:
            norms.append(Norm(list(copies), new))
            seen.update(new)
    return norms
