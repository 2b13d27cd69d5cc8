"""Runs a function through a trace and a backend, to compare it with running it eagerly."""

import os

import torch

from abele import ops
from abele.backends import replay
from abele.ir import RANDOM_KEY, TensorSpec
from abele.trace import trace


def with_gradients(function):
    """Also returns the gradient, for each float argument, of a sum that weights every element differently."""

    def run(*args):
        args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        results = listed(function(*args))
        floats = [r.flatten() for r in results if r.requires_grad]
        loss = sum((r * torch.arange(1, r.numel() + 1).cos()).sum() for r in floats)
        grads = torch.autograd.grad(loss, [x for x in args if x.requires_grad], materialize_grads=True)
        return [*(r.detach() for r in results), *grads]

    return run


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def record(function, *args):
    reads = {f"x{i}": TensorSpec.of(x) for i, x in enumerate(args)}
    results = lambda slots: {f"y{i}": y for i, y in enumerate(listed(function(*slots.values())))}  # noqa: E731
    return ops.recompute(trace(results, reads))


def execute(routine, *args, seed=0):
    """The routine's results, on the backend that ABELE_BACKEND names. Arguments are changed in place if it says so."""
    backend = replay
    if os.environ.get("ABELE_BACKEND") == "native":
        from abele.backends import native as backend
    state = {slot: torch.zeros(spec.shape, dtype=spec.dtype) for slot, spec in routine.specs.items()}
    state |= {f"x{i}": x for i, x in enumerate(args)} | {RANDOM_KEY: torch.tensor([seed, 0])}
    backend.compile_routine(routine).bind(state).run({}, 1)
    return [state[slot] for slot in routine.writes if slot.startswith("y")]


def traced(function, *args):
    return execute(record(function, *args), *args)


def assert_as_eager(function, *args, reference=None, **tolerances):
    """The results agree, and so do the arguments afterwards."""
    ours, theirs = ([x.clone(memory_format=torch.contiguous_format) for x in args] for _ in range(2))
    expected = listed((reference or function)(*theirs))
    torch.testing.assert_close(traced(function, *ours), expected, equal_nan=True, **tolerances)
    torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)


def targets(routine):
    return [node.target.__name__ for node in routine.graph.nodes if node.op == "call_function"]
