"""The places where code reads a value that a trace can do without."""

import dis
import linecache
import operator
import re
import sys
import traceback
from types import FrameType
from typing import Any

import torch
from torch import fx

from abele.ir import ancestors, spec_of
from abele.trace.lines import is_installed
from abele.trace.random import uniform

aten = torch.ops.aten

_FAILED = "A check of a tensor's values has failed"
#: By module and function: the answer to give, and the error if a run proves it wrong. No error: either answer is right.
_ANSWERS: dict[Any, tuple[bool, str | None]] = {
    ("torch", "_check_tensor_all_with"): (True, _FAILED),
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
_UNSEEN, _LOOKUPS = ("TO_BOOL", "EXTENDED_ARG", "PRECALL"), ("LOAD_METHOD", "LOAD_ATTR")
_COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq},
    **{">": operator.gt, ">=": operator.ge, "!=": operator.ne},
}
_MACHINERY = ("abele.", "torch._", "torch.overrides", "torch.utils._")


def expected_answer(value: torch.Tensor, node: fx.Node) -> bool | int | None:
    """What `bool(value)` or `value.item()` may be taken for, if anything. `node` computes the value."""
    if node.target is aten.lt.Scalar and getattr(node.args[0], "target", None) is uniform and node.args[1] == 0:
        return False  # Layer drop, at a rate of zero.
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    asker = next(frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(_MACHINERY))
    lines = linecache.getlines(asker.f_code.co_filename)[asker.f_lineno - 1 : asker.f_lineno + 3]
    if _GUARD.fullmatch(" ".join("".join(lines).split())):
        tested = max(n for n in ancestors([node]) if n.target is aten.abs.default)
        return None if spec_of(tested).dtype == torch.float16 else False
    if value.dtype == torch.bool and (known := _ANSWERS.get((asker.f_globals.get("__name__"), asker.f_code.co_name))):
        if known[1]:
            aten._assert_async.msg(value if known[0] else ~value, known[1])
        return known[0]
    # The user's own check keeps its exception, by running as Python.
    return _past_a_check(value, asker) if is_installed(asker.f_code.co_filename) else None


def _past_a_check(value: torch.Tensor, frame: FrameType) -> bool | int | None:
    """For an `assert` or an `if ...: raise`, an answer that gets past it. Each run then makes the check itself."""
    code = [step for step in dis.get_instructions(frame.f_code) if step.opname not in _UNSEEN]
    now = next(index for index, step in enumerate(code) if step.offset >= frame.f_lasti)
    answers: dict[bool, Any] = {False: False, True: True}
    if code[now].opname == "CALL" and code[now - 1].opname in _LOOKUPS and code[now - 1].argval == "item":
        now += 1
        operand, comparison = code[now], code[min(now + 1, len(code) - 1)]
        is_local = operand.opname.startswith("LOAD_FAST")
        bound = frame.f_locals.get(operand.argval) if is_local else operand.opname == "LOAD_CONST" and operand.argval
        if comparison.opname == "COMPARE_OP" and type(bound) is int:
            compare, now = _COMPARISONS[comparison.argval], now + 2
            answers, value = {compare(n, bound): n for n in (bound - 1, bound + 1, bound)}, compare(value, bound)
    jump = code[now]
    if value.dtype != torch.bool or not re.fullmatch("POP_JUMP.*(TRUE|FALSE)", jump.opname):
        return None
    for jumps, start in ((False, jump.offset + 1), (True, jump.argval)):
        words: list[str] = []
        for step in (step for step in code if step.offset >= start):
            if step.opname == "RAISE_VARARGS":
                passes = jumps != jump.opname.endswith("TRUE")
                aten._assert_async.msg(value if passes else ~value, "...".join(words) or _FAILED)
                return answers[passes]
            if step.opcode in dis.hasjrel or step.opname.startswith(("RE", "YIELD")):
                break
            words += [step.argval] * (step.opname == "LOAD_CONST" and isinstance(step.argval, str))
    return None
