"""Calls from a compiled step to Python code, on real CPU tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from abele.errors import AbeleError, NotFinite
from abele.ir import TensorSpec, primitive
from abele.ops.bodies import local
from abele.torch_compat.autograd import Context
from abele.trace import constant_value, is_tracing, untraced

Tensors = list[torch.Tensor]
_CPU = torch.device("cpu")


def host_call(function: Callable[..., object], tensors: Sequence[torch.Tensor], name: str) -> Tensors:
    """Run `function(*tensors)` once per micro-batch, in program order, on copies that it may keep or change.

    While tracing it runs once more, on zeros, to show the shapes of its results.
    """
    return list(_HostCall.apply(function, name, *local(tensors)))


@primitive(lambda *_: [], effect=True, keeps=False, only_raises=True)
def check(condition: torch.Tensor, message: str) -> Tensors:
    """Stop the run with `message` unless all of `condition` holds."""
    if not condition.all():
        raise AbeleError(message)
    return []


@primitive(lambda *_: [], effect=True, keeps=False, only_raises=True)
def finite(condition: torch.Tensor, message: str) -> Tensors:
    """As `check`, for a condition that fails where a number is not finite."""
    if not condition.all():
        raise NotFinite(message)
    return []


def call_on_copies(function: Callable[..., object], tensors: Tensors, name: str) -> Tensors:
    """The results are copies too: `function` may go on to change a tensor that it has returned."""
    device = tensors[0].device if tensors else None
    results = as_tensors(function(*[_copy(tensor, _CPU) for tensor in tensors]), name)
    return [_copy(result, device) for result in results]


def _copy(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.device == device and tensor.is_contiguous():
        return tensor.clone()  # The quickest form, and a host call is mostly overhead.
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


def as_tensors(results: object, name: str) -> Tensors:
    """What a user's function returned, as a list."""
    listed: list[Any] = list(results) if isinstance(results, list | tuple) else [] if results is None else [results]
    for result in listed:
        if not isinstance(result, torch.Tensor):
            raise AbeleError(f"{name} must return a tensor or a list of tensors, but gave a {type(result).__name__}.")
    return listed


def probe(run: Callable[[Tensors], Tensors], tensors: Sequence[torch.Tensor]) -> list[TensorSpec]:
    """The specs of what `run` gives, from a trial that leaves torch's random stream as it was."""
    known = [constant_value(tensor) for tensor in tensors]
    with untraced(), torch.random.fork_rng(devices=[]):
        trial = [
            torch.zeros(tensor.shape, dtype=tensor.dtype) if value is None else value
            for tensor, value in zip(tensors, known, strict=True)
        ]
        return [TensorSpec.of(result) for result in run(trial)]


def check_results(results: Tensors, specs: Sequence[TensorSpec] | None, name: str) -> Tensors:
    """Compiled code has set aside exactly `specs` for the results."""
    if specs is not None and [(result.shape, result.dtype) for result in results] != specs:
        found, expected = [TensorSpec.of(result) for result in results], as_specs(specs)
        if found == expected:
            return results
        raise AbeleError(
            f"{name} returned {found}, but {expected} while compiling, when it was given zeros. "
            "The shapes and dtypes of its results must not depend on the values of its inputs."
        )
    return results


def as_specs(pairs: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[TensorSpec]:
    """Specs that have been the argument of a node, where they are only pairs."""
    return [TensorSpec(tuple(shape), dtype) for shape, dtype in pairs]


@primitive(lambda function, tensors, name, specs: as_specs(specs), effect=True, keeps=False)
def call_host(function: Callable[..., object], tensors: Tensors, name: str, specs: list[TensorSpec] | None) -> Tensors:
    return check_results(call_on_copies(function, tensors, name), specs, name)


class _HostCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, function: Callable[..., object], name: str, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.label = name
        specs = probe(lambda trial: call_on_copies(function, trial, name), tensors) if is_tracing() else None
        return tuple(call_host(function, list(tensors), name, specs))

    @staticmethod
    def backward(ctx: Context, *grads: torch.Tensor) -> NoReturn:
        raise AbeleError(
            f"The loss depends on trained weights through {ctx.label}, which runs on the host and has no gradient. "
            "Detach its inputs, or make it a custom op with a gradient (abele.register_op)."
        )
