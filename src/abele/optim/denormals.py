"""Keeps a long run off the denormal numbers, on which a CPU can be a hundred times slower.

Arithmetic is exact on every backend. But optimizer state that gets no gradient decays into the denormal numbers and
stays there, as does an unused weight under weight decay. So every so often, what is on its way there becomes zero.
"""

import torch
from torch import Tensor

from abele.ir import Tensors
from abele.ir.step import STATE
from abele.optim.plan import Cohort, Plan, real, state_slot

_PERIOD = 256
#: In one period, a momentum shrinks by about this much, and a mean square by less than this much.
_FAST_DECAY, _SLOW_DECAY = 1e-12, 1e-6
#: A share of the optimizer's epsilon that is lost in rounding.
_NEGLIGIBLE = 1e-8


class Flusher:
    """It goes by the count of updates, so a resumed run flushes where an unbroken one does."""

    def __init__(self, plan: Plan, slots: Tensors) -> None:
        self.plan, self.slots = plan, slots
        self.steps = [(cohort, slots[cohort.step]) for cohort in plan.cohorts if slots[cohort.step].is_cpu]

    def is_due(self, slots: Tensors) -> Tensor:
        periods = torch.stack([slots[cohort.step] for cohort, _ in self.steps]) / _PERIOD
        return (periods.floor() == periods).any()

    def flush(self, *_: object) -> None:
        for cohort, step in self.steps:
            if (count := step.item()) and count % _PERIOD == 0:
                self._flush(cohort)

    def _flush(self, cohort: Cohort) -> None:
        spec = self.plan.spec
        values = spec.values_of(cohort.group)
        negligible = values.get("eps", 1.0) * _NEGLIGIBLE
        momentum = cohort.kinds if spec.rule == "sgd" else ["accl1" if "beta1" in values else "accl3"]
        for kind in cohort.kinds:
            decay, most = (_FAST_DECAY, negligible) if kind in momentum else (_SLOW_DECAY, negligible**2)
            for name in cohort.weights:
                _zero_below(self.slots[state_slot(kind, name)], decay, most)
        if values["weight_decay"]:
            for name in cohort.weights:
                _zero_below(self.slots[STATE + name], 1.0, negligible)


def _zero_below(tensor: Tensor, decay: float, most: float) -> None:
    """Zero the numbers up to `most` that `decay` would make denormal. float16 is computed where it has none."""
    tensor = real(tensor)
    if tensor.dtype != torch.float16:
        torch.hardshrink(tensor, min(torch.finfo(tensor.dtype).tiny / decay, most), out=tensor)
