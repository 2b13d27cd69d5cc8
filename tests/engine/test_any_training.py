"""Random optimizers, loops and changes between calls, against PopART's formulas stated again in NumPy."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from abele.ir import Model, Result, StepConfig, TensorSpec
from abele.optim import Clip, Group, OptimizerSpec
from abele.runtime import Engine, saved

SHAPES = {"a": (3, 5), "b": (5,), "c": ()}
RULES = ["sgd", "adam", "adamax", "lamb", "adagrad", "rmsprop", "adadelta"]


def forward(state, inputs):
    return Result({}, ((state["a"] * state["c"] + state["b"] - inputs["x"]) ** 2).sum() / 2)


def gradients(w, x):
    error = w["a"] * w["c"] + w["b"] - x
    return {"a": error * w["c"], "b": error.sum(0), "c": (error * w["a"]).sum()}


def random_values(rng, rule):
    values = {"lr": rng.uniform(1e-3, 5e-3), "weight_decay": rng.choice([0, 0.3])}
    if rule == "sgd":
        return values | {"momentum": rng.choice([0, 0.5, 0.9]), "dampening": rng.choice([0, 0.2])}
    values["eps"] = rng.choice([1e-3, 0.1])
    if rule in ("adam", "adamax", "lamb"):
        return values | {"beta1": rng.choice([0, 0.8]), "beta2": 0.9, "max_weight_norm": rng.choice([0.5, 10])}
    return values | {"alpha": rng.uniform(0.5, 0.9), "momentum": rng.choice([0, 0.6])}


def with_new_numbers(rng, spec):
    groups = tuple(dataclasses.replace(g, values={**g.values, **random_values(rng, spec.rule)}) for g in spec.groups)
    clips = tuple(dataclasses.replace(clip, max_norm=rng.choice([0.5, 1e3])) for clip in spec.clips)
    return dataclasses.replace(spec, groups=groups, clips=clips, loss_scaling=rng.choice([1, 0.3, 512]))


def random_spec(rng, rule):
    def flag(*rules):
        return rule in rules and rng.random() < 0.5

    fixed = {"velocity_scaling": rng.choice([1, 8])} if rule == "sgd" else {}
    groups = tuple(Group(weights, fixed, flag("sgd"), momentum_state=True) for weights in (("a", "c"), ("b",)))
    spec = OptimizerSpec(
        rule,
        groups,
        decay="decoupled" if flag(*RULES[1:]) else "l2",
        bias_correction=not flag("adam", "lamb"),
        combined=flag("sgd"),
        centered=flag("rmsprop"),
        tf_variant=flag("rmsprop"),
        scaled_state=flag("adam", "adamax", "lamb"),
        clips=rng.choice([(), (Clip(1),), (Clip(1, ("a", "b")), Clip(1, ("c",)))]),
    )
    return with_new_numbers(rng, spec)


def sgd(spec, group, h, w, g, s):
    def carried(w):
        return h["momentum"] * s.get("v", 0) + (1 - h["dampening"]) * h["weight_decay"] * w

    s["v"] = s.get("carried", carried(w)) + (1 - h["dampening"]) * g
    w = w - h["lr"] * (g + h["weight_decay"] * w + h["momentum"] * s["v"] if group.nesterov else s["v"])
    if spec.combined:
        s["carried"] = carried(w)
    return w


def adam(spec, group, h, w, g, s):
    t = s["t"] = s.get("t", 0) + 1
    m = s["m"] = h["beta1"] * s.get("m", 0) + (1 - h["beta1"]) * g
    v = h["beta2"] * s.get("v", 0)
    v = s["v"] = np.maximum(v, abs(g)) if spec.rule == "adamax" else v + (1 - h["beta2"]) * g * g
    if spec.bias_correction:
        m, v = m / (1 - h["beta1"] ** t), v if spec.rule == "adamax" else v / (1 - h["beta2"] ** t)
    x = m / ((v if spec.rule == "adamax" else np.sqrt(v)) + h["eps"])
    x = x + h["weight_decay"] * w * (spec.decay == "decoupled")
    trust = min(np.linalg.norm(w), h["max_weight_norm"]) / np.linalg.norm(x) if spec.rule == "lamb" else 1
    return w - h["lr"] * trust * x


def adaptive(spec, group, h, w, g, s):
    def average(key, value, first=0):
        s[key] = h["alpha"] * s.get(key, first) + (1 - h["alpha"]) * value
        return s[key]

    if spec.rule == "adagrad":
        v = s["square"] = s.get("square", 0) + g * g
    else:
        v = average("square", g * g, float(spec.tf_variant)) - average("mean", g) ** 2 * spec.centered
    x = g / (np.sqrt(v + h["eps"]) if spec.tf_variant or spec.rule == "adadelta" else np.sqrt(v) + h["eps"])
    if spec.rule == "adadelta":
        x = x * np.sqrt(s.get("moves", 0) + h["eps"])
        average("moves", x * x)
    inner, outer = (h["lr"], 1) if spec.tf_variant else (1, h["lr"])
    s["v"] = h["momentum"] * s.get("v", 0) + inner * x
    return w - outer * (s["v"] + h["weight_decay"] * w * (spec.decay == "decoupled"))


def update(spec, weights, states, batches, reduction):
    each = [gradients(weights, x) for x in batches]
    g = {name: getattr(np, reduction)([one[name] for one in each], axis=0) for name in weights}
    for clip in spec.clips:
        names = clip.weights or list(weights)
        norm = np.sqrt(sum((g[name] ** 2).sum() for name in names))
        g |= {name: g[name] * min(1, clip.max_norm / norm) for name in names}
    formula = sgd if spec.rule == "sgd" else adam if spec.rule in RULES[1:4] else adaptive
    for group in spec.groups:
        for name in group.weights:
            decay = group.values["weight_decay"] * (spec.rule != "sgd" and spec.decay == "l2")
            w = weights[name]
            weights[name] = formula(spec, group, group.values, w, g[name] + decay * w, states[name])


def check(rule, seed, folder):
    rng = random.Random(f"{rule} {seed}")
    spec = random_spec(rng, rule)
    config = StepConfig(rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 2), rng.choice(["mean", "sum"]))
    first = {name: torch.randn(shape) / 2 for name, shape in SHAPES.items()}
    engine = Engine(Model(forward, first, {"x": TensorSpec((3, 5), torch.float32)}), config, spec)
    weights, states = {name: w.double().numpy() for name, w in first.items()}, {name: {} for name in first}
    for call in range(3):
        x = torch.randn(config.iterations, config.accumulation * config.replicas, 3, 5)
        engine.run({"x": x})
        for batches in x.double().numpy():
            update(spec, weights, states, batches, config.reduction)
        expected = {name: torch.tensor(w).float() for name, w in weights.items()}
        assert_close(engine.read_state(), expected, msg=lambda text: f"{text}\n{spec}\n{config}")
        if call == 1:
            saved.save(folder / "run", engine, "test")
            engine = saved.load(folder / "run", "test").engine()
        engine.set_optimizer(spec := with_new_numbers(rng, spec))


@pytest.mark.parametrize("rule", RULES)
def test_training_follows_the_formulas(rule, backend, tmp_path):
    for seed in range(1 if backend == "native" else 4):
        check(rule, seed, tmp_path)
