"""Applies the rules to real tensors, without tracing: to all of a cohort's weights at once, where torch can."""

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.ir import StepConfig, Tensors
from abele.ir.step import STATE
from abele.optim.plan import Plan, state_slot, widened
from abele.optim.rules import Arithmetic, sgd, sgd_coefficients
from abele.optim.spec import HOST
from abele.torch_compat.optimizers import add_all, fused_adam, scale_all, sums

#: Seconds that native code saves on each element of a weight: over a fused kernel, over the formulas run op by op,
#: and on stochastic rounding besides.
_OVER_FUSED, _OVER_FORMULAS, _ON_ROUNDING = 1e-9, 8e-9, 2.5e-8


def _scale(xs: list[Tensor], factor: float) -> list[Tensor]:
    scale_all(xs, factor)
    return xs


def _add_to(xs: list[Tensor], ys: list[Tensor], factor: float) -> list[Tensor]:
    add_all(xs, ys, alpha=factor)
    return xs


_ON_LISTS = Arithmetic[list[Tensor], float](
    scale=_scale,
    sum=lambda xs, ys, factor: list(sums(xs, ys, alpha=factor)),
    add_to=_add_to,
    with_decay=lambda xs, ws, rate: list(sums(xs, ws, alpha=rate)) if rate else xs,
    add_decay_to=lambda xs, ws, rate: _add_to(xs, ws, rate) if rate else xs,
)


class InPlaceUpdate:
    """Applies a plan to its slots."""

    def __init__(self, plan: Plan, slots: Tensors) -> None:
        self.plan, self.slots = plan, slots
        #: For each cohort, its weights and then each kind of its state.
        self.tensors = {
            cohort.step: [[slots[STATE + name] for name in cohort.weights]]
            + [[slots[state_slot(kind, name)] for name in cohort.weights] for kind in cohort.kinds]
            for cohort in plan.cohorts
        }
        spec = plan.spec
        self.fused = (
            (spec.rule == "sgd" or (spec.rule == "adam" and spec.bias_correction))
            and not (spec.auto_scale or spec.scaled_state or spec.stochastic_rounding or plan.blocks)
            and all(
                tensor.dtype == widened(weight.dtype) and not tensor.is_complex()
                for lists in self.tensors.values()
                for tensors in lists
                for weight, tensor in zip(lists[0], tensors, strict=True)
            )
        )

    def __call__(self, gradients: Tensors) -> None:
        """Update the weights that have a sum of scaled gradients here. The sums are left as they are."""
        plan = self.plan
        if not all(cohort.weights[0] in gradients for cohort in plan.cohorts):
            plan = plan.only(gradients)
        if step := plan.spec.step:
            step({name: self.slots[STATE + name] for name in gradients}, self._unscaled(plan, gradients))
        elif self.fused:
            self._run_kernels(plan, self._unscaled(plan, gradients))
        else:
            for slot, value in plan.update(self.slots, gradients):
                self.slots[slot].copy_(value)

    def _unscaled(self, plan: Plan, gradients: Tensors) -> Tensors:
        spec = plan.spec
        unscale = 1 / (min(spec.loss_scaling, plan.scale_limit or spec.loss_scaling) * plan.divisor)
        if spec.clips or plan.own_divisors:
            factors = plan.gradient_factors(self.slots, gradients, torch.tensor(unscale, dtype=torch.float64))
            return {name: g * float(factors.get(name, unscale)) for name, g in gradients.items()}
        return gradients if unscale == 1 else {name: g * unscale for name, g in gradients.items()}

    def _run_kernels(self, plan: Plan, gradients: Tensors) -> None:
        spec = plan.spec
        for cohort in plan.cohorts:
            values = spec.values_of(spec.groups[cohort.number])
            step = self.slots[cohort.step].add_(1)
            own = [gradients[name].contiguous() for name in cohort.weights]
            weights, *state = self.tensors[cohort.step]
            if spec.rule == "adam":
                fused_adam(weights, own, state[0], state[1], step, values, spec.decay == "decoupled")
            else:
                kinds = dict(zip(cohort.kinds, state, strict=True))
                sgd(_ON_LISTS, cohort.group, sgd_coefficients(spec, values, step), weights, own, kinds)


def check_host_step(plan: Plan, config: StepConfig) -> None:
    """Refuse what an optimizer's own `step` cannot do."""
    needs = {
        "automatic loss scaling": plan.spec.auto_scale,
        "stochastic rounding": plan.spec.stochastic_rounding,
        "weights that are grouped by replica": config.state_groups,
        "weights that share part of their memory": plan.blocks,
    }
    for what in filter(needs.get, needs):
        raise AbeleError(f"For {what}, the optimizer must be SGD, Adam, AdamW, RMSprop or LAMB, without amsgrad.")


def native_saving(plan: Plan, slots: Tensors) -> float:
    """About how many seconds native code saves on one update."""
    if plan.spec.rule == HOST:
        return 0
    each = _OVER_FUSED if InPlaceUpdate(plan, slots).fused else _OVER_FORMULAS
    weights = [slots[STATE + name] for cohort in plan.cohorts for name in cohort.weights]
    rounded = [weight for weight in weights if plan.spec.stochastic_rounding and weight.dtype == torch.float16]
    return each * sum(map(Tensor.numel, weights)) + _ON_ROUNDING * sum(map(Tensor.numel, rounded))
