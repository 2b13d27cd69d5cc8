"""Seeded random programs with odd shapes give the same values and gradients natively as in eager PyTorch."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from tracing import record, traced, with_gradients

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 48)
UNARY = (
    *(torch.tanh, torch.sigmoid, torch.relu, torch.neg, F.gelu, F.silu, F.softplus, F.leaky_relu, torch.erf),
    lambda x: (x.tanh() * 3).exp(),
    lambda x: (x * x + 1).log(),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: x.clamp(-0.7, 0.9),
    lambda x: x.double().mul(1.5).float(),
    lambda x: x.masked_fill(x > 0.4, 0.25),
)
BINARY = (torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: a / (b * b + 1))


class Program:
    """Draws the same ops from its seed each time it is called. New operands are cut from a pool of numbers."""

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, pool):
        self.random, self.pool = random.Random(self.seed), pool
        values = [self.operand(*(self.size() for _ in range(self.random.randint(2, 4))))]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("op_")]
        while len(values) < 10:
            x = values[-1] if self.random.random() < 0.7 else self.random.choice(values)
            y = self.random.choice(moves)(x, self.random.randrange(x.ndim), values)
            if y is not None and y.numel() <= pool.numel():
                values.append(y if y.ndim else y[None])
        return [values[-1], *self.random.sample(values[1:-1], 2)]

    def size(self):
        return self.random.choice(SIZES)

    def operand(self, *shape):
        while math.prod(shape) > self.pool.numel():
            shape = shape[1:]
        start = self.random.randint(0, self.pool.numel() - math.prod(shape))
        return self.pool[start : start + math.prod(shape)].view(shape)

    def op_unary(self, x, axis, values):
        return self.random.choice(UNARY)(x)

    def op_broadcast(self, x, axis, values):
        return self.random.choice(BINARY)(x, self.operand(*(self.random.choice((1, n)) for n in x.shape[axis:])))

    def op_join(self, x, axis, values):
        return x + self.random.choice([v for v in values if v.numel() == x.numel()]).reshape(x.shape).tanh()

    def op_permute(self, x, axis, values):
        return x.permute(self.random.sample(range(x.ndim), x.ndim))

    def op_reshape(self, x, axis, values):
        first = self.random.choice([n for n in range(1, 65) if x.numel() % n == 0])
        return x.reshape(*self.random.choice([(first, -1), (-1, first), (*x.shape[:axis], -1)]))

    def op_slice(self, x, axis, values):
        span = slice(self.random.randrange(x.shape[axis]), None, self.random.randint(1, 2))
        return x[(slice(None),) * axis + (span,)].flip(axis if self.random.random() < 0.3 else ())

    def op_grow(self, x, axis, values):
        return self.random.choice([lambda: torch.cat([x, x.tanh()], axis), lambda: F.pad(x, (1, 2), value=0.5)])()

    def op_reduce(self, x, axis, values):
        function = self.random.choice([torch.mean, torch.amax, torch.amin, torch.sum, torch.logsumexp])
        return function(x, sorted({axis, self.random.randrange(x.ndim)}), self.random.random() < 0.5)

    def op_softmax(self, x, axis, values):
        return self.random.choice([torch.softmax, torch.log_softmax])(x, axis)

    def op_norm(self, x, axis, values):
        shape = x.shape[-1:]
        return F.layer_norm(x, shape, self.operand(*shape), self.operand(*shape), eps=0.1)

    def op_linear(self, x, axis, values):
        outputs, inputs = self.size(), x.shape[-1]
        if outputs * inputs <= self.pool.numel():
            return F.linear(x, self.operand(outputs, inputs) / inputs**0.5, self.operand(outputs))

    def op_gram(self, x, axis, values):
        if x.ndim > 1 and x.shape[-2] < 100:
            return x @ x.tanh().mT / x.shape[-1]

    def op_select(self, x, axis, values):
        return x.index_select(axis, torch.tensor([self.random.randrange(x.shape[axis]) for _ in range(self.size())]))

    def op_convolution(self, x, axis, values):
        if x.ndim in (3, 4) and x.shape[1] <= 48:
            groups = self.random.choice([n for n in (1, 2, x.shape[1]) if x.shape[1] % n == 0])
            size, outputs = self.random.randint(1, 3), groups * self.random.choice((1, 3, 8) if groups > 1 else SIZES)
            weight = self.operand(outputs, x.shape[1] // groups, *[size] * (x.ndim - 2)) / (size * x.shape[1] ** 0.5)
            settings = self.random.randint(1, 2), size, self.random.randint(1, 2), groups
            return (F.conv1d if x.ndim == 3 else F.conv2d)(x, weight, self.operand(outputs), *settings)

    def op_pool(self, x, axis, values):
        if x.ndim == 4:
            pool = self.random.choice([F.max_pool2d, F.avg_pool2d])
            return pool(x, self.random.randint(2, 3), self.random.randint(1, 2), 1)


SEEDS = range(int(os.environ.get("RANDOM_PROGRAMS", 20)))


def assert_near(ours, theirs):
    for mine, expected in zip(ours, theirs, strict=True):
        scale = float(expected.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(mine, expected, rtol=1e-4, atol=1e-4 * max(scale, 0.1), equal_nan=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(seed):
    pool, function = torch.randn(30_000), with_gradients(Program(seed))
    assert_near(traced(function, pool), function(pool))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_nan_and_infinity_go_where_they_go_in_eager(seed):
    pool, program = torch.randn(30_000), Program(1000 + seed)
    pool[torch.randperm(30_000)[:90]] = torch.tensor([math.nan, math.inf, -math.inf]).repeat(30)
    ours, theirs = traced(program, pool), program(pool)
    # Whether a sum with infinities in it is infinite or NaN depends on its order.
    assert_near(*([x.nan_to_num(math.nan, math.nan, math.nan) for x in results] for results in (ours, theirs)))


def test_the_programs_differ():
    routines = [str(record(Program(seed), torch.randn(30_000))) for seed in range(3)]
    assert len(set(routines)) == 3
