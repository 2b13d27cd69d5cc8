"""The update formulas, as pure functions of one weight.

Each family has two functions. The first turns a group's hyperparameters into the coefficients that the second
multiplies by, so scalar arithmetic happens once for a group and in float64. The second takes the weight, its true
gradient and its state, and gives the new weight and the new state.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from abele.ir import Tensors
from abele.optim.spec import HOST, Group, OptimizerSpec


class Rule(NamedTuple):
    #: The kinds of state that each weight of a group has.
    kinds: Callable[[OptimizerSpec, Group], list[str]]
    coefficients: Callable[[OptimizerSpec, Tensors, Tensor], Tensors]
    step: Callable[[OptimizerSpec, Group, Tensors, Tensor, Tensor, Tensors], tuple[Tensor, Tensors]]


def _decay(w: Tensor, rate: Tensor) -> Tensor:
    """No decay leaves an infinite weight, such as a mask's, as it is."""
    return torch.where(rate == 0, 0, w * rate)


def _sgd_kinds(spec: OptimizerSpec, group: Group) -> list[str]:
    return ["accl" if spec.combined else "accl1"] if group.has_momentum or group.nesterov else []


def _sgd_coefficients(spec: OptimizerSpec, values: Tensors, step: Tensor) -> Tensors:
    gain = (1 - values["dampening"]) * values["velocity_scaling"]
    rate = values["lr"] / values["velocity_scaling"]
    return values | {"gain": gain, "decay": gain * values["weight_decay"], "rate": rate}


def _sgd(spec: OptimizerSpec, group: Group, c: Tensors, w: Tensor, g: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
    if "accl" in state:
        velocity = state["accl"] + g * c["gain"]
    else:
        velocity = g * c["gain"] + _decay(w, c["decay"])
        if state:
            velocity = state["accl1"] * c["momentum"] + velocity
    direction = velocity
    if group.nesterov:
        direction = (g + _decay(w, c["weight_decay"])) * c["velocity_scaling"] + velocity * c["momentum"]
    w = w - direction * c["rate"]
    if "accl" in state:
        return w, {"accl": velocity * c["momentum"] + _decay(w, c["decay"])}
    return w, dict.fromkeys(state, velocity)


def _adam_coefficients(spec: OptimizerSpec, values: Tensors, step: Tensor) -> Tensors:
    beta1, beta2 = values["beta1"], values["beta2"]
    unbias1 = unbias2 = torch.ones_like(step)
    if spec.bias_correction:
        unbias1 = 1 / (1 - beta1**step)
        if spec.rule != "adamax":
            unbias2 = torch.rsqrt(1 - beta2**step)
    return values | {
        "mix1": 1 - beta1,
        "mix2": 1 - beta2,
        "unbias1": unbias1,
        "unbias2": unbias2,
        "rate": values["lr"] * unbias1,
        "shrink": 1 - values["lr"] * values["weight_decay"],
    }


def _adam(
    spec: OptimizerSpec, group: Group, c: Tensors, w: Tensor, g: Tensor, state: Tensors
) -> tuple[Tensor, Tensors]:
    if spec.decay == "l2":
        g = g + _decay(w, c["weight_decay"])
    first = state["accl1"] * c["beta1"] + g * c["mix1"]
    if spec.rule == "adamax":
        size = second = torch.maximum(state["accl2"] * c["beta2"], g.abs())
    else:
        second = state["accl2"] * c["beta2"] + g * c["mix2"] * g
        size = second.sqrt() * c["unbias2"]
    direction = first / (size + c["eps"])
    if spec.rule == "lamb":
        direction = direction * c["unbias1"]
        if spec.decay == "decoupled":
            direction = direction + _decay(w, c["weight_decay"])
        w = w - direction * (c["lr"] * _trust_ratio(w, direction, c["max_weight_norm"]))
    else:
        w = (w * c["shrink"] if spec.decay == "decoupled" else w) - direction * c["rate"]
    return w, {"accl1": first, "accl2": second}


def _trust_ratio(w: Tensor, direction: Tensor, limit: Tensor) -> Tensor:
    weight_norm = torch.minimum((w * w).sum().sqrt(), limit)
    direction_norm = (direction * direction).sum().sqrt()
    return torch.where((weight_norm == 0) | (direction_norm == 0), 1.0, weight_norm / direction_norm)


def _adaptive_kinds(spec: OptimizerSpec, group: Group) -> list[str]:
    return ["accl1"] + ["accl2"] * (spec.centered or spec.rule == "adadelta") + ["accl3"] * group.has_momentum


def _adaptive_coefficients(spec: OptimizerSpec, values: Tensors, step: Tensor) -> Tensors:
    return values | {"mix": 1 - values["alpha"]}


def _adaptive(
    spec: OptimizerSpec, group: Group, c: Tensors, w: Tensor, g: Tensor, state: Tensors
) -> tuple[Tensor, Tensors]:
    def average(kind: str, value: Tensor) -> Tensor:
        return state[kind] * c["alpha"] + value * c["mix"]

    if spec.decay == "l2":
        g = g + _decay(w, c["weight_decay"])
    square = state["accl1"] + g * g if spec.rule == "adagrad" else average("accl1", g * g)
    new = {"accl1": square}
    if spec.rule == "adadelta":
        direction = g * (state["accl2"] + c["eps"]).sqrt() / (square + c["eps"]).sqrt()
        new["accl2"] = average("accl2", direction * direction)
    else:
        if spec.centered:
            mean = new["accl2"] = average("accl2", g)
            square = square - mean * mean
        direction = g / ((square + c["eps"]).sqrt() if spec.tf_variant else square.sqrt() + c["eps"])
    rate_in_momentum = spec.tf_variant and "accl3" in state
    if rate_in_momentum:
        direction = direction * c["lr"]
    if "accl3" in state:
        direction = new["accl3"] = state["accl3"] * c["momentum"] + direction
    if spec.decay == "decoupled":
        direction = direction + _decay(w, c["weight_decay"])
    return w - (direction if rate_in_momentum else direction * c["lr"]), new


RULES = {
    "sgd": Rule(_sgd_kinds, _sgd_coefficients, _sgd),
    **dict.fromkeys(("adam", "adamax", "lamb"), Rule(lambda *_: ["accl1", "accl2"], _adam_coefficients, _adam)),
    **dict.fromkeys(("adagrad", "rmsprop", "adadelta"), Rule(_adaptive_kinds, _adaptive_coefficients, _adaptive)),
}


def kinds_of(spec: OptimizerSpec, group: Group) -> list[str]:
    return [] if spec.rule == HOST else RULES[spec.rule].kinds(spec, group)


def first_state(spec: OptimizerSpec, group: Group, kind: str, weight: Tensor) -> Tensor:
    """The value that one kind of a weight's state starts with. It may be one number, expanded."""
    dtype = getattr(torch, spec.dtypes[kind]) if kind in spec.dtypes and not weight.is_complex() else weight.dtype
    if kind == "accl":
        values = spec.values_of(group)
        if decay := (1 - values["dampening"]) * values["velocity_scaling"] * values["weight_decay"]:
            return (weight * decay).to(dtype)
    one = 1 + 1j if weight.is_complex() else 1
    return weight.new_full((), one if spec.tf_variant and kind == "accl1" else 0, dtype=dtype).expand(weight.shape)
