"""The weight update on real tensors, without tracing: by torch's fused kernels where they have the same formula."""

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.ir import StepConfig, Tensors
from abele.ir.step import STATE
from abele.optim.plan import Cohort, Plan, state_slot, widened
from abele.optim.spec import HOST
from abele.torch_compat.optimizers import add_all, fused_adam, scale_all, sums

#: Seconds that native code saves on each element of a weight: over a fused kernel, over the formulas run op by op,
#: and on stochastic rounding besides.
_OVER_FUSED, _OVER_FORMULAS, _ON_ROUNDING = 1e-9, 8e-9, 2.5e-8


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
                _sgd(cohort, values, weights, own, state[0] if state else [])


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


def _sgd(
    cohort: Cohort, values: dict[str, float], weights: list[Tensor], gradients: list[Tensor], velocities: list[Tensor]
) -> None:
    lr, momentum, decay, scaling = (values[key] for key in ("lr", "momentum", "weight_decay", "velocity_scaling"))
    gain = (1 - values["dampening"]) * scaling
    combined = cohort.kinds == ["accl"]
    decayed = sums(gradients, weights, alpha=decay) if decay and (cohort.group.nesterov or not combined) else gradients
    if not velocities:
        add_all(weights, decayed, alpha=-lr * gain / scaling)
        return
    if not combined:
        scale_all(velocities, momentum)
    add_all(velocities, gradients if combined else decayed, alpha=gain)
    if cohort.group.nesterov:
        add_all(weights, sums(decayed, velocities, alpha=momentum / scaling), alpha=-lr)
    else:
        add_all(weights, velocities, alpha=-lr / scaling)
    if combined:
        scale_all(velocities, momentum)
        if decay:
            add_all(velocities, weights, alpha=gain * decay)
