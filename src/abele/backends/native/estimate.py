"""Whether compiling pays, judged from the graph alone so that the answer is the same on every machine."""

import torch

from abele.backends.native.lowering import RULES
from abele.ir import Routine, bodies, spec_of
from abele.ir.step import GRADIENT
from abele.ir.trees import leaves
from abele.ops.regions import expected_runs

aten = torch.ops.aten
#: Seconds to compile: to start, for each node, for each gradient's update, and for each kernel that is unlike the rest.
_START, _NODE, _UPDATE, _KERNEL = 0.5, 0.0015, 0.004, 0.025
_KERNELS_OF = {aten.convolution.default: 2, aten.convolution_backward.default: 4}
#: Seconds saved on each run for a node, and for each element that it makes; and lost on a node that is left to torch.
_DISPATCH, _ELEMENT, _CALL = 6e-6, 4e-10, 2e-5


def estimate(routine: Routine) -> tuple[float, float]:
    """Seconds to compile `routine`, and seconds that native code saves on each run."""
    cost = _START + _UPDATE * sum(slot.startswith(GRADIENT) for slot in routine.writes)
    saving, kernels = 4 * _DISPATCH * len(routine.writes), set()
    for node in (node for node in routine.graph.nodes if node.op == "call_function"):
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is aten._to_copy.default
        cost += _NODE / 8 if is_pointwise else _NODE
        if bodies(node):
            for own, saved in map(estimate, bodies(node)):
                cost, saving = cost + own - _START, saving + saved * expected_runs(node)
        elif node.target in RULES or is_pointwise:
            made = 0 if getattr(node.target, "is_view", False) else sum(spec.numel for spec in leaves(spec_of(node)))
            saving += _DISPATCH + _ELEMENT * made
            if made > 1 and not is_pointwise:
                kernels.add((node.target, *leaves([spec_of(source) for source in node.all_input_nodes])))
        elif node.all_input_nodes and not isinstance(spec_of(node.all_input_nodes[0]), list):
            saving -= _CALL
    return cost + _KERNEL * sum(_KERNELS_OF.get(kernel[0], 1) for kernel in kernels), saving
