"""The places where code reads a value that a trace can do without."""

import dis
import linecache
import os
import re
import sys
import traceback
from types import FrameType

import torch
from torch import fx

from abele.ir import ancestors, spec_of
from abele.trace.random import uniform

aten = torch.ops.aten

#: By module and function: the answer to give, and the error if a run proves it wrong. No error: either answer is right.
_ANSWERS = {
    ("torch", "_check_tensor_all_with"): (True, "A check of a tensor's values has failed"),
    ("torch.nn.modules.transformer", "_detect_is_causal_mask"): (False, None),
    ("torch.nn.functional", "gaussian_nll_loss"): (False, "var has negative entry/entries"),
    ("torch.distributions.distribution", "__init__"): (True, "A distribution was given invalid parameters"),
    ("torch.distributions.distribution", "_validate_sample"): (True, "A value is outside a distribution's support"),
}
#: A common guard against overflow. Beyond float16 its bound rounds to the largest number, so it can always run.
_GUARD = re.compile(
    r"if not torch\.isfinite\((\w+)\)\.all\(\): (\w+) = torch\.finfo\(\1\.dtype\)\.max - 1000 "
    r"\1 = torch\.clamp\(\1, min=-\2, max=\2\)"
)
_MACHINERY = ("abele.", "torch._", "torch.overrides", "torch.utils._")


def expected_answer(flag: torch.Tensor, node: fx.Node) -> bool | None:
    """What `bool(flag)` may be taken for, if anything. `node` computes the flag."""
    if flag.dtype != torch.bool:
        return None
    if node.target is aten.lt.Scalar and getattr(node.args[0], "target", None) is uniform and node.args[1] == 0:
        return False  # Layer drop, at a rate of zero.
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    asker = next(frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(_MACHINERY))
    lines = linecache.getlines(asker.f_code.co_filename)[asker.f_lineno - 1 : asker.f_lineno + 3]
    if _GUARD.fullmatch(" ".join("".join(lines).split())):
        tested = max(n for n in ancestors([node]) if n.target is aten.abs.default)
        return None if spec_of(tested).dtype == torch.float16 else False
    answer, error = _ANSWERS.get((asker.f_globals.get("__name__", ""), asker.f_code.co_name)) or _of_a_check(asker)
    if error:
        aten._assert_async.msg(flag if answer else ~flag, error)
    return answer


def _of_a_check(frame: FrameType) -> tuple[bool | None, str | None]:
    """For a library's `assert` or `if ...: raise`, the answer that gets past it and the words of its error.

    The user's own check keeps its exception, by running as Python.
    """
    for answer, branch in _branches(frame).items() if "-packages" + os.sep in frame.f_code.co_filename else ():
        if branch[-1].opname == "RAISE_VARARGS":
            words = [step.argval for step in branch if step.opname == "LOAD_CONST" and isinstance(step.argval, str)]
            return not answer, "...".join(words) or "A check of a tensor's values has failed"
    return None, None


def _branches(frame: FrameType) -> dict[bool, list[dis.Instruction]]:
    """If the frame is testing a condition: for each answer, the instructions that follow, up to the next jump."""
    ahead = [step for step in dis.get_instructions(frame.f_code) if step.offset >= frame.f_lasti]
    jump, *rest = [step for step in ahead if step.opname not in ("TO_BOOL", "EXTENDED_ARG")]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return {}
    branches: dict[bool, list[dis.Instruction]] = {}
    for jumps, start in ((False, rest[0].offset), (True, jump.argval)):
        steps = [step for step in dis.get_instructions(frame.f_code) if step.offset >= start]
        end = next(i for i, s in enumerate(steps) if s.opcode in dis.hasjrel or s.opname.startswith(("RAISE", "RE")))
        branches[jumps == jump.opname.endswith("TRUE")] = steps[: end + 1]
    return branches
