"""The names that the SDK gives to what training adds, and the formulas of the scalars that it derives."""

from collections.abc import Callable
from types import SimpleNamespace

from abele.ir import Watch

GRADIENT, UPDATED = "Gradient___", "UpdatedVar___"
#: The prefix of each kind of optimizer state, by the engine's name for that kind.
OPTIMIZER_STATE = {
    "accum": "Accum___",
    "accl": "Accl___",
    "accl1": "Accl1___",
    "accl2": "Accl2___",
    "accl3": "Accl3___",
    "step": "Step___",
}
LOSS_SCALING = "lossScaling_"
FINAL_LOSS_SCALE, LOSS_SCALE_FACTOR = "finalLossScale", "lossScaleUpdateFactor"
_OWNED_BY_NO_WEIGHT = {FINAL_LOSS_SCALE: Watch("loss_scale"), LOSS_SCALE_FACTOR: Watch("loss_scale_factor")}

#: Each from the hyperparameters, `loss_scaling`, and `mean_over`, the number of gradients that are averaged.
#: A running mean needs no division afterwards, so `post_mean_over` is then 1.
SCALARS: dict[str, Callable[[SimpleNamespace], float]] = {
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


def state_name(weight: str, kind: str, ours: str = "") -> str:
    """`ours` is the prefix for state that the SDK does not have."""
    if weight:
        return OPTIMIZER_STATE[kind] + weight
    return next((name for name, watch in _OWNED_BY_NO_WEIGHT.items() if watch.kind == kind), ours + kind)


def watch_for(name: str) -> Watch | None:
    """What the engine must read around the weight update for this anchor, if it is not a tensor of the pass."""
    prefixes = {"weight": UPDATED} | OPTIMIZER_STATE
    found = (Watch(kind, name.removeprefix(prefix)) for kind, prefix in prefixes.items() if name.startswith(prefix))
    return _OWNED_BY_NO_WEIGHT.get(name) or next(found, None)
