"""The update formulas. Each is written here and nowhere else.

Each family has two functions. The first turns a group's hyperparameters into the coefficients that the second
multiplies by, so scalar arithmetic happens once for a group and in float64. The second takes the weight, its true
gradient and its state, and gives the new weight and the new state.

SGD is written in an `Arithmetic`, so the same lines also update all of a group's weights in place, in a few calls.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from abele.ir import Tensors
from abele.optim.spec import HOST, Group, OptimizerSpec

Value = TypeVar("Value")
Number = TypeVar("Number", float, Tensor)


class Rule(NamedTuple):
    #: The kinds of state that each weight of a group has.
    kinds: Callable[[OptimizerSpec, Group], list[str]]
    coefficients: Callable[[OptimizerSpec, Tensors, Tensor], Tensors]
    step: Callable[[OptimizerSpec, Group, Tensors, Tensor, Tensor, Tensors], tuple[Tensor, Tensors]]


@dataclass(frozen=True)
class Arithmetic(Generic[Value, Number]):
    """`scale` and those that add `to` their first argument may overwrite it. The others change nothing."""

    scale: Callable[[Value, Number], Value]
    #: The first, plus the second times the number.
    sum: Callable[[Value, Value, Number], Value]
    add_to: Callable[[Value, Value, Number], Value]
    #: The same, but a number of 0 adds nothing at all.
    with_decay: Callable[[Value, Value, Number], Value]
    add_decay_to: Callable[[Value, Value, Number], Value]


def _sum(x: Tensor, y: Tensor, factor: Tensor) -> Tensor:
    return x + y * factor


def _with_decay(x: Tensor, w: Tensor, rate: Tensor) -> Tensor:
    """No decay leaves an infinite weight, such as a mask's, as it is."""
    return x + torch.where(rate == 0, 0, w * rate)


_PURE = Arithmetic[Tensor, Tensor](operator.mul, _sum, _sum, _with_decay, _with_decay)


def _sgd_kinds(spec: OptimizerSpec, group: Group) -> list[str]:
    return ["accl" if spec.combined else "accl1"] if group.has_momentum or group.nesterov else []


def sgd_coefficients(spec: OptimizerSpec, values: dict[str, Number], step: Tensor) -> dict[str, Number]:
    scaling = values["velocity_scaling"]
    gain = (1 - values["dampening"]) * scaling
    return values | {
        "gain": gain,
        "decay": gain * values["weight_decay"],
        "ahead": values["momentum"] / scaling,
        "along gradient": -values["lr"] * (1 - values["dampening"]),
        "along velocity": -values["lr"] / scaling,
        "along sum": -values["lr"],
    }


def sgd(
    do: Arithmetic[Value, Number], group: Group, c: dict[str, Number], w: Value, g: Value, state: dict[str, Value]
) -> tuple[Value, dict[str, Value]]:
    """A velocity of the kind `accl` already holds this step's momentum and weight decay."""
    is_combined = "accl" in state
    decayed = g if is_combined and not group.nesterov else do.with_decay(g, w, c["weight_decay"])
    if not state:
        return do.add_to(w, decayed, c["along gradient"]), {}
    if is_combined:
        velocity = do.add_to(state["accl"], g, c["gain"])
    else:
        velocity = do.add_to(do.scale(state["accl1"], c["momentum"]), decayed, c["gain"])
    if group.nesterov:
        w = do.add_to(w, do.sum(decayed, velocity, c["ahead"]), c["along sum"])
    else:
        w = do.add_to(w, velocity, c["along velocity"])
    if is_combined:
        velocity = do.add_decay_to(do.scale(velocity, c["momentum"]), w, c["decay"])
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
        g = _with_decay(g, w, c["weight_decay"])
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
            direction = _with_decay(direction, w, c["weight_decay"])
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
        g = _with_decay(g, w, c["weight_decay"])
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
        direction = _with_decay(direction, w, c["weight_decay"])
    return w - (direction if rate_in_momentum else direction * c["lr"]), new


RULES = {
    "sgd": Rule(_sgd_kinds, sgd_coefficients, lambda _, *rest: sgd(_PURE, *rest)),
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
