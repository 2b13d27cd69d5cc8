"""Users' own ops, found by (domain, name, version) from either front end."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from abele.errors import AbeleError, Untraceable
from abele.ir import TensorSpec, primitive
from abele.ops import libraries
from abele.ops.bodies import local
from abele.ops.host import as_specs, as_tensors, call_on_copies, check_results, probe
from abele.trace import is_tracing, trace

Tensors = list[torch.Tensor]
Key = tuple[str, str, int]


@dataclass(frozen=True)
class CustomOp:
    key: Key
    forward: Callable[..., Any]
    gradient: Callable[..., Any] | None
    #: Whether it is machine code, which a trace cannot look into.
    compiled: bool = False

    def __call__(self, inputs: Sequence[torch.Tensor], attributes: Mapping[str, Any]) -> Tensors:
        if self.gradient is None and not self.compiled and _can_trace(partial(self.run, attributes, None), inputs):
            return self.run(attributes, None, *(x.clone() for x in inputs))
        return list(_Apply.apply(self, dict(attributes), *local(inputs)))

    def __str__(self) -> str:
        return _label(self.key)

    def run(self, attributes: Mapping[str, Any], count: int | None, *tensors: torch.Tensor) -> Tensors:
        """Forward; or, given the `count` of inputs, the gradient, from the outputs' gradients, inputs and outputs."""
        if count is None:
            return as_tensors(self.forward(*tensors, **attributes), str(self))
        assert self.gradient is not None
        split = (len(tensors) - count) // 2
        grads, inputs, outputs = tensors[:split], tensors[split : split + count], tensors[split + count :]
        results = self.gradient(list(grads), list(inputs), list(outputs), **attributes)
        results = list(results) if isinstance(results, list | tuple) else [results]
        if len(results) > count:
            raise AbeleError(f"The gradient of {self} gave {len(results)} results for {count} inputs.")
        results += [None] * (count - len(results))
        for index, (x, grad) in enumerate(zip(inputs, results, strict=True)):
            if grad is not None and getattr(grad, "shape", None) != x.shape:
                found = list(grad.shape) if isinstance(grad, torch.Tensor) else type(grad).__name__
                raise AbeleError(f"The gradient of {self} gave {found} for input {index}, of shape {list(x.shape)}.")
        filled = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, results, strict=True)]
        return as_tensors(filled, f"The gradient of {self}")


_PYTHON_OPS: dict[Key, CustomOp] = {}


def register_op(
    domain: str, name: str, version: int, forward: Callable[..., Any], gradient: Callable[..., Any] | None = None
) -> None:
    """Make an op available to `poptorch.custom_op` and `popart.Builder.customOp`.

    `forward(*inputs, **attributes)` returns a tensor or a list of them. `gradient(grads, inputs, outputs,
    **attributes)` takes three lists and returns a gradient, or None, for each input. Without it, autograd
    differentiates `forward`. Registering an op again replaces it, for the models that are compiled afterwards.
    """
    if not (isinstance(domain, str) and isinstance(name, str) and isinstance(version, int)):
        raise TypeError(f"An op is named by (str, str, int), not ({domain!r}, {name!r}, {version!r}).")
    if not callable(forward) or not (gradient is None or callable(gradient)):
        raise TypeError("An op's forward and gradient must be functions.")
    _PYTHON_OPS[domain, name, version] = CustomOp((domain, name, version), forward, gradient)


def find_op(domain: str, name: str, version: int) -> CustomOp | None:
    key = (domain, name, version)
    if key in _PYTHON_OPS:
        return _PYTHON_OPS[key]
    forward, gradient = libraries.functions(*key)
    return CustomOp(key, forward, gradient, compiled=True) if forward else None


def missing_op_message(domain: str, name: str, version: int) -> str:
    key = (domain, name, version)
    known = {repr(other): other for other in (*_PYTHON_OPS, *libraries.loaded_ops())}
    nearest = difflib.get_close_matches(repr(key), known, n=1, cutoff=0.75)
    return (
        f"There is no {_label(key)}."
        + "".join(f" Did you mean {_label(known[match])}?" for match in nearest)
        + " Register it with abele.register_op, or load a library that abele.build_op_library made. "
        "A library built against Poplar's headers has to be ported first: see docs/custom-ops.md."
    )


def _label(key: Key) -> str:
    return "custom op {}::{} (version {})".format(*key)


def _can_trace(function: Callable[..., Tensors], tensors: Sequence[torch.Tensor]) -> bool:
    """Whether `function` is made of torch ops alone, so that it can be compiled with the rest of the step."""
    if not is_tracing():
        return True
    reads = {str(index): TensorSpec.of(tensor) for index, tensor in enumerate(tensors)}
    device = tensors[0].device if tensors else torch.device("cpu")
    try:
        trace(lambda slots: {str(i): result for i, result in enumerate(function(*slots.values()))}, reads, "op", device)
    except Untraceable:
        return False
    return True


def _record(op: CustomOp, attributes: dict[str, Any], count: int | None, tensors: Sequence[torch.Tensor]) -> Tensors:
    function = partial(op.run, attributes, count)
    if not op.compiled and _can_trace(function, tensors):
        return function(*(tensor.detach().clone() for tensor in tensors))
    specs = probe(lambda trial: call_on_copies(function, trial, str(op)), tensors) if is_tracing() else None
    return call_custom_op(*op.key, attributes, count, list(tensors), specs)


@primitive(lambda *args: as_specs(args[-1]))
def call_custom_op(
    domain: str,
    name: str,
    version: int,
    attributes: dict[str, Any],
    count: int | None,
    tensors: Tensors,
    specs: list[TensorSpec] | None,
) -> Tensors:
    op = find_op(domain, name, version)
    if op is None:
        raise AbeleError(missing_op_message(domain, name, version))
    return check_results(call_on_copies(partial(op.run, attributes, count), tensors, str(op)), specs, str(op))


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: CustomOp, attributes: dict[str, Any], *inputs: torch.Tensor) -> Any:
        outputs = _record(op, attributes, None, inputs)
        ctx.op, ctx.attributes, ctx.count = op, attributes, len(inputs)
        ctx.save_for_backward(*inputs, *outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        if ctx.op.gradient is None:
            raise AbeleError(
                f"Training needs the gradient of {ctx.op}, which was registered without one. "
                "Add a gradient function, or detach the op's inputs."
            )
        results = _record(ctx.op, ctx.attributes, ctx.count, [*grads, *ctx.saved_tensors])
        needed = ctx.needs_input_grad[2:]
        return None, None, *(grad if need else None for grad, need in zip(results, needed, strict=True))
