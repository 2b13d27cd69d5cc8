"""Tells a user who has a GPU, and a step that is worth it, how to use it."""

import functools
import math
import os
import warnings
from typing import cast

import torch
from torch import fx

from abele.ir import Routine, spec_of
from abele.passes.compose import all_nodes

aten = torch.ops.aten
#: Two cores take about a tenth of a second for this many multiplications.
_LARGE = 1e10


def suggest_a_gpu(routine: Routine | None, chosen: object) -> None:
    """Says nothing to one who has `chosen` a device, or has done so in the environment."""
    is_open = routine and not (chosen or os.environ.get("ABELE_DEVICE")) and torch.cuda.device_count()
    if routine and is_open and sum(map(_multiplications, all_nodes(routine))) >= _LARGE:
        _say_once()


def _multiplications(node: fx.Node) -> int:
    operands = cast(tuple[fx.Node, ...], node.args)
    if node.target in (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default):
        return spec_of(node).numel * spec_of(operands[-1]).shape[-2]
    if node.target is aten.convolution.default:
        return spec_of(node).numel * math.prod(spec_of(operands[1]).shape[1:])
    return 0


@functools.cache
def _say_once() -> None:
    warnings.warn(
        "This step is large and runs on the CPU, though there is a GPU. To use that, set ABELE_DEVICE=cuda or call "
        'abele.configure(model, device="cuda"). ABELE_DEVICE=cpu turns this message off.',
        stacklevel=2,
    )
