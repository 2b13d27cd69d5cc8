"""Whether compiling pays, judged from the graph alone so that the answer is the same on every machine."""

import torch

from abele.backends.native.lowering import RULES
from abele.ir import Routine, bodies, spec_of
from abele.ir.trees import leaves
from abele.ops.regions import expected_runs

#: Seconds to compile: to start, for each node, and for each result (most are gradients, which bring an update).
_START, _NODE, _RESULT = 0.6, 0.005, 0.04
#: Seconds saved on each run for a node, and for each element that it makes; and lost on a node that is left to torch.
_DISPATCH, _ELEMENT, _CALL = 6e-6, 4e-10, 2e-5


def estimate(routine: Routine) -> tuple[float, float]:
    """Seconds to compile `routine`, and seconds that native code saves on each run."""
    nodes = [node for node in routine.graph.nodes if node.op == "call_function"]
    cost, saving = _START + _NODE * len(nodes) + _RESULT * len(routine.writes), 4 * _DISPATCH * len(routine.writes)
    for node in nodes:
        tags = getattr(node.target, "tags", ())
        if bodies(node):
            for own, saved in map(estimate, bodies(node)):
                cost, saving = cost + own - _START, saving + saved * expected_runs(node)
        elif node.target in RULES or torch.Tag.pointwise in tags:
            viewing = getattr(node.target, "is_view", False)
            saving += _DISPATCH + _ELEMENT * sum(spec.numel for spec in leaves(spec_of(node)) if not viewing)
        elif node.all_input_nodes and not isinstance(spec_of(node.all_input_nodes[0]), list):
            saving -= _CALL
    return cost, saving
