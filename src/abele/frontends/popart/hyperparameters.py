"""The optimizer's scalars that a program can anchor, such as `scaledLearningRate0___default___FLOAT`."""

import re
from collections.abc import Callable
from types import SimpleNamespace

import torch

from abele.frontends.popart import names
from abele.frontends.popart.optimizers import Optimizer

_TYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16}
#: Each from the hyperparameters, `loss_scaling`, and `mean_over`, the number of gradients that are averaged.
#: A running mean needs no division afterwards, so `post_mean_over` is then 1.
_FORMULAS: dict[str, Callable[[SimpleNamespace], float]] = {
    "adamBeta1": lambda v: v.beta1,
    "adamBeta2": lambda v: v.beta2,
    "adamEps": lambda v: v.eps,
    "adaptiveAlpha": lambda v: v.alpha,
    "adaptiveEps": lambda v: v.eps,
    "adaptiveMomentum": lambda v: v.momentum,
    "dampeningScaleFactor1": lambda v: (1 - v.dampening) * v.velocity_scaling / (v.loss_scaling * v.mean_over),
    "learningRate": lambda v: v.lr,
    "lossScaling": lambda v: v.loss_scaling,
    "maxWeightNorm": lambda v: v.max_weight_norm,
    "scaledLearningRate0": lambda v: v.lr * (1 - v.dampening) / (v.loss_scaling * v.post_mean_over),
    "scaledLearningRate1": lambda v: v.lr / v.velocity_scaling,
    "scaledMomentum1": lambda v: v.momentum,
    "scaledWeightDecay1": lambda v: (1 - v.dampening) * v.weight_decay * v.velocity_scaling,
    "weightDecay": lambda v: v.weight_decay,
    "weightDecayScaleFactor0": lambda v: 1 - v.lr * (1 - v.dampening) * v.weight_decay,
}


def hyperparameter(name: str, optimizer: Optimizer, mean_over: int, is_running: bool) -> torch.Tensor | None:
    """The value of the scalar with this name, or None if the optimizer has none."""
    match = re.fullmatch(r"(\w+?)___(default|specific)___(.+)", name) or re.fullmatch(
        rf"({names.LOSS_SCALING[:-1]})_()(.+)", name
    )
    if not match or match[1] not in _FORMULAS:
        return None
    weight = match[3] if match[2] == "specific" else ""
    if not (weight in optimizer.learningRates()._specifics if weight else match[3] in _TYPES):
        return None
    values = optimizer._values(weight) | {"loss_scaling": optimizer.getLossScalingVal(), "mean_over": mean_over}
    values["post_mean_over"] = 1 if is_running else mean_over
    try:
        value = _FORMULAS[match[1]](SimpleNamespace(**values))
    except AttributeError:
        return None
    return torch.tensor(value, dtype=torch.float32 if weight else _TYPES[match[3]])
