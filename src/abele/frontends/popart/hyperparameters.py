"""The optimizer's scalars that a program can anchor, such as `scaledLearningRate0___default___FLOAT`."""

import re
from types import SimpleNamespace

import torch

from abele.frontends.popart.optimizers import Optimizer
from abele.sdk import names

_TYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16}


def hyperparameter(name: str, optimizer: Optimizer, mean_over: int, is_running: bool) -> torch.Tensor | None:
    """The value of the scalar with this name, or None if the optimizer has none."""
    match = re.fullmatch(r"(\w+?)___(default|specific)___(.+)", name) or re.fullmatch(
        rf"({names.LOSS_SCALING[:-1]})_()(.+)", name
    )
    if not match or match[1] not in names.SCALARS:
        return None
    weight = match[3] if match[2] == "specific" else ""
    if not (weight in optimizer.learningRates()._specifics if weight else match[3] in _TYPES):
        return None
    values = optimizer._values(weight) | {"loss_scaling": optimizer.getLossScalingVal(), "mean_over": mean_over}
    values["post_mean_over"] = 1 if is_running else mean_over
    try:
        value = names.SCALARS[match[1]](SimpleNamespace(**values))
    except AttributeError:
        return None
    return torch.tensor(value, dtype=torch.float32 if weight else _TYPES[match[3]])
