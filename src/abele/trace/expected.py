"""The places where torch's own Python code reads a value that a trace can do without."""

import sys
import traceback

import torch

#: By module and function: the answer to give, and the error if a run proves it wrong. No error: either answer is right.
_ANSWERS = {
    ("torch.nn.modules.transformer", "_detect_is_causal_mask"): (False, None),
    ("torch.nn.functional", "gaussian_nll_loss"): (False, "var has negative entry/entries"),
    ("torch.distributions.distribution", "__init__"): (True, "A distribution was given invalid parameters"),
    ("torch.distributions.distribution", "_validate_sample"): (True, "A value is outside a distribution's support"),
}
_MACHINERY = ("abele.", "torch._", "torch.overrides", "torch.utils._")


def expected_answer(flag: torch.Tensor) -> bool | None:
    """What `bool(flag)` may be taken for, if the code that asks is one of the known places."""
    places = ((f.f_globals.get("__name__", ""), f.f_code.co_name) for f, _ in traceback.walk_stack(sys._getframe()))
    asker = next((place for place in places if not place[0].startswith(_MACHINERY)), None)
    if flag.dtype != torch.bool or asker not in _ANSWERS:
        return None
    answer, error = _ANSWERS[asker]
    if error:
        torch.ops.aten._assert_async.msg(flag if answer else ~flag, error)
    return answer
