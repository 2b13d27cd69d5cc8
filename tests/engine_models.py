"""A small model for the engine's tests, and eager PyTorch as its oracle."""

import torch
from torch.nn import functional as F

from abele.ir import Model, Result, TensorSpec
from abele.optim import Group, OptimizerSpec

INPUTS = {"x": TensorSpec((3, 5), torch.float32), "y": TensorSpec((3, 2), torch.float32)}


def first_weights():
    generator = torch.Generator().manual_seed(1)
    shapes = {"w1": (5, 7), "b1": (7,), "w2": (7, 2), "gain": ()}
    return {name: torch.randn(shape, generator=generator) / 2 for name, shape in shapes.items()}


def predict(weights, x, dropout=0.0):
    return F.dropout(torch.tanh(x @ weights["w1"] + weights["b1"]), dropout) @ weights["w2"] * weights["gain"]


def mlp(dropout=0.0, reads_values=False):
    def forward(state, inputs):
        out = predict(state, inputs["x"], dropout)
        if reads_values and out.sum().item() > 1e9:
            out = out * 2
        loss = F.mse_loss(out, inputs["y"])
        return Result({"out": out, "loss": loss}, loss)

    return Model(forward, first_weights(), INPUTS)


def optimizer(rule="sgd", values=None, nesterov=False, **settings):
    return OptimizerSpec(rule, (Group(tuple(first_weights()), values or {}, nesterov),), **settings)


def batches(*leading, seed=2):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(*leading, *spec.shape, generator=generator) for name, spec in INPUTS.items()}


def gradients(weights, x, y):
    leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    found = torch.autograd.grad(F.mse_loss(predict(leaves, x), y), list(leaves.values()))
    return dict(zip(leaves, found, strict=True))


def train_eagerly(make_optimizer, data, mean=True, max_norm=None):
    """`data` is [iterations, micro-batches, ...]. Gives the final weights and each micro-batch's loss."""
    weights = {name: weight.requires_grad_() for name, weight in first_weights().items()}
    torch_optimizer, losses = make_optimizer(list(weights.values())), []
    for xs, ys in zip(data["x"], data["y"], strict=True):
        torch_optimizer.zero_grad()
        for x, y in zip(xs, ys, strict=True):
            losses.append(F.mse_loss(predict(weights, x), y))
            (losses[-1] / (len(xs) if mean else 1)).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(weights.values(), max_norm)
        torch_optimizer.step()
    return {name: weight.detach() for name, weight in weights.items()}, torch.stack(losses).detach()
