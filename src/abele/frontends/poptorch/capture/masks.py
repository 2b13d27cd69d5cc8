"""Uses of a mask in which how many elements it selects is a value, but nothing needs to know it."""

import inspect
import sys
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from abele.trace.lines import is_users


def assign(target: Tensor, mask: Any, value: Any) -> bool:
    """Do `target[mask] = value`, if all rows get one trained value. Torch's own gradient would select those rows."""
    if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and getattr(value, "requires_grad", False)):
        return False
    inner = target.dim() - mask.dim()
    if target.shape[: mask.dim()] != mask.shape or value.dim() > inner or value.dtype != target.dtype:
        return False
    target.copy_(torch.where(mask.reshape(mask.shape + (1,) * inner), value, target))
    return True


class Targets:
    """Takes the place of `labels.masked_select(mask)`. Any use but as a loss's targets fails, and so runs as Python."""

    def __init__(self, labels: Tensor, mask: Tensor) -> None:
        self.labels, self.mask = labels, mask

    @classmethod
    def of(cls, *args: Any) -> "Targets | None":
        """For the arguments of a `masked_select` of rows of labels, in a function that calls `ctc_loss`."""
        codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next((code for code in codes if is_users(code.co_filename)), None)
        fits = len(args) == 2 and args[0].dim() == 2 and args[0].shape == args[1].shape
        return cls(*args) if fits and caller and "ctc_loss" in caller.co_names else None


def padded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of `ctc_loss`, with a padded row of targets for each sequence."""
    bound = inspect.signature(F.ctc_loss).bind(*args, **kwargs)
    targets, lengths = bound.arguments["targets"], torch.as_tensor(bound.arguments["target_lengths"])
    message = "ctc_loss is given target_lengths that are not the number of labels in each row"
    torch.ops.aten._assert_async.msg((targets.mask.sum(1) == lengths).all(), message)
    order = targets.mask.int().argsort(dim=1, descending=True, stable=True)
    bound.arguments["targets"] = (targets.labels * targets.mask).gather(1, order)
    return bound.args, bound.kwargs
