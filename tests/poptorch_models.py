"""A small model for the PopTorch tests, and the same training in plain PyTorch."""

import copy

import torch
from torch import nn

import poptorch


class Regressor(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 2))

    def forward(self, x, y=None):
        out = self.layers(x)
        return out if y is None else (out, nn.functional.mse_loss(out, y))


class Apply(nn.Module):
    """A module made of a function of itself and its inputs, and of named members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def twins(*middle):
    model = Regressor(*middle)
    return model, copy.deepcopy(model)


def batch(rows=4):
    return torch.randn(rows, 3), torch.randn(rows, 2)


def options(iterations=1, accumulation=1, replicas=1):
    result = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    result.Training.gradientAccumulation(accumulation)
    return result


def train_eagerly(model, optimizer, inputs, updates=1, parts=1, mean=True):
    """Make `updates` updates, each from `parts` micro-batches. Returns what each micro-batch gave."""
    results = []
    for index, micro in enumerate(zip(*(tensor.chunk(updates * parts) for tensor in inputs), strict=True), 1):
        results.append(model(*micro))
        loss = results[-1][-1] if isinstance(results[-1], tuple) else results[-1]
        (loss / parts if mean else loss).backward()
        if index % parts == 0:
            optimizer.step()
            optimizer.zero_grad()
    return results


def sgd(model, lr=0.01):
    """With the default rate, what `trainingModel` uses when it is given no optimizer."""
    return torch.optim.SGD(model.parameters(), lr=lr)


def assert_same_state(model, expected, **tolerance):
    torch.testing.assert_close(dict(model.state_dict()), dict(expected.state_dict()), **tolerance)
