"""The operations that PyTorch lacks and both front ends offer. Each works on real tensors and in a trace."""

from abele.ops.branches import cond
from abele.ops.ctc import ctc_beam_search
from abele.ops.custom import CustomOp, find_op, missing_op_message
from abele.ops.host import check, host_call
from abele.ops.loops import loop
from abele.ops.printing import PrintStyle, print_tensor
from abele.ops.recomputation import checkpoint, recompute
from abele.ops.slicing import dynamic_slice, dynamic_update, window

__all__ = [
    "CustomOp",
    "PrintStyle",
    "check",
    "checkpoint",
    "cond",
    "ctc_beam_search",
    "dynamic_slice",
    "dynamic_update",
    "find_op",
    "host_call",
    "loop",
    "missing_op_message",
    "print_tensor",
    "recompute",
    "window",
]
