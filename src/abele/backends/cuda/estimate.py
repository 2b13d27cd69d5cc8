"""Whether compiling for a GPU pays. The constants are usual orders of magnitude, and were not measured."""

import torch

from abele.ir import Routine, Tensors, bodies, spec_of
from abele.ir.trees import leaves
from abele.ops.regions import expected_runs
from abele.optim import HOST
from abele.optim.inplace import InPlaceUpdate
from abele.optim.plan import Plan

#: Seconds that Inductor takes: to start, for each node, and for each result (most are gradients, with an update).
_START, _NODE, _RESULT = 10.0, 0.04, 0.3
#: Seconds for Python to launch a kernel, and for a GPU to write a byte and read it again.
_LAUNCH, _BYTE = 8e-6, 2e-12
#: The launches of one weight's update, by its formulas.
_FORMULAS = 20


def estimate(routine: Routine) -> tuple[float, float]:
    """Seconds to compile `routine`, and seconds that this saves on each run."""
    nodes = [node for node in routine.graph.nodes if node.op == "call_function"]
    cost, launches, traffic, within = _START + _NODE * len(nodes) + _RESULT * len(routine.writes), 0.0, 0.0, 0.0
    for node in nodes:
        for own, saved in map(estimate, bodies(node)):
            cost, within = cost + own - _START, within + saved * expected_runs(node)
        launches += _LAUNCH
        if torch.Tag.pointwise in getattr(node.target, "tags", ()):
            traffic += _BYTE * sum(spec.numel * spec.dtype.itemsize for spec in leaves(spec_of(node)))
    # Python launches kernels while the GPU runs earlier ones, so only the slower of the two counts.
    return cost, max(launches, traffic) + within


def update_saving(plan: Plan, slots: Tensors) -> float:
    """Seconds saved on one update."""
    if plan.spec.rule == HOST:
        return 0
    if InPlaceUpdate(plan, slots).fused:
        return _LAUNCH * _FORMULAS * len(plan.cohorts)
    return _LAUNCH * _FORMULAS * sum(len(cohort.weights) for cohort in plan.cohorts)
