"""Users' own ops, found by (domain, name, version) from either front end."""

import os
import runpy
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from abele.errors import AbeleError, Untraceable
from abele.ir import TensorSpec, primitive
from abele.ops import libraries
from abele.ops.bodies import local
from abele.ops.host import as_specs, as_tensors, call_on_copies, check_results, probe
from abele.ops.updates import assign, is_state, upcoming
from abele.run.environment import op_files
from abele.spelling import meant
from abele.torch_compat.autograd import Context
from abele.trace import is_tracing, trace, untraced, user_line

Tensors = list[torch.Tensor]
Key = tuple[str, str, int]
_DECLARE = "Register it with updates=[{}] if that is meant, or else let it work on a clone."

#: While an op runs apart from the step: in a trial, what stands for the replica's index; on the host, the op's name.
apart: ContextVar[torch.Tensor | str | None] = ContextVar("apart", default=None)


@contextmanager
def _set_apart(value: torch.Tensor | str) -> Iterator[None]:
    token = apart.set(value)
    try:
        yield
    finally:
        apart.reset(token)


@dataclass(frozen=True)
class CustomOp:
    key: Key
    forward: Callable[..., object]
    gradient: Callable[..., object] | None
    #: Whether it is machine code, which a trace cannot look into; or Abele's own, which it always can.
    compiled: bool = False
    built_in: bool = False
    #: The inputs that it changes in place, and whether a change waits for the end of the weight update.
    updates: tuple[int, ...] = ()
    per_update: bool = False
    #: For one call: the other inputs that are weights or buffers, whose change must not get lost.
    state: tuple[int, ...] = ()

    def __call__(self, inputs: Sequence[torch.Tensor], attributes: Mapping[str, object]) -> Tensors:
        if self.updates and max(self.updates) >= len(inputs):
            raise AbeleError(f"The {self} updates input {max(self.updates)}, but was given {len(inputs)} inputs.")
        given = list(inputs)
        for index in self.updates:
            given[index] = (upcoming(given[index]) if self.per_update else given[index]).clone()
        changed = self.trial(attributes, None, given)
        # As in eager PyTorch, a weight that is being differentiated cannot be changed, so the op has a copy of it.
        state = [
            index
            for index in (range(len(inputs)) if changed is None else changed)
            if index not in self.updates and not _is_differentiated(inputs[index]) and is_state(inputs[index])
        ]
        if changed is None:
            op = replace(self, state=tuple(state))
        else:
            op = replace(self, updates=(*self.updates, *state))
            given = [x.clone() if index in state else x for index, x in enumerate(given)]
        if self.gradient is None and changed is not None:
            results = op.run(attributes, None, *(x.clone() for x in given))
        else:
            results = list(_Apply.apply(op, dict(attributes), changed is not None, *local(given)))
        count = len(results) - len(op.updates)
        for index, value in zip(op.updates, results[count:], strict=True):
            self._update(index, inputs[index], value)
        return results[:count]

    def _update(self, index: int, target: torch.Tensor, value: torch.Tensor) -> None:
        if TensorSpec.of(value) != TensorSpec.of(target):
            raise AbeleError(
                f"The {self} changes input {index} from {TensorSpec.of(target)} to {TensorSpec.of(value)}."
            )
        if index in self.updates:
            assign(target, value, self.per_update, f"The {self}")
        elif is_tracing() or not _same(target, value):
            what = f"The {self} changes input {index}, a weight or a buffer, each time that it runs."
            warnings.warn(f"{user_line()}: {what} {_DECLARE.format(index)}", stacklevel=2)
            assign(target, value, False, f"The {self}")

    def trial(self, attributes: Mapping[str, object], count: int | None, tensors: Tensors) -> Sequence[int] | None:
        """The inputs that `run` may change in place. `None` if it is not made of torch ops alone."""
        if self.compiled or self.built_in:
            return None if self.compiled else ()
        if not is_tracing():
            return range(len(tensors))
        device = tensors[0].device if tensors else torch.device("cpu")

        def attempt(slots: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            with _set_apart(slots.pop("replica")):
                return {f"result/{i}": x for i, x in enumerate(self.run(attributes, count, *slots.values()))}

        reads = {str(index): TensorSpec.of(tensor) for index, tensor in enumerate(tensors)}
        try:
            routine = trace(attempt, reads | {"replica": TensorSpec((), torch.int64)}, "op", device)
        except Untraceable:
            return None
        return [int(slot) for slot in routine.writes if slot in reads]

    def __str__(self) -> str:
        return label(self.key)

    def run(self, attributes: Mapping[str, object], count: int | None, *tensors: torch.Tensor) -> Tensors:
        """The outputs, followed by the inputs that it updates.

        Or, given the `count` of inputs, the gradient, from the outputs' gradients, the inputs and the outputs.
        """
        if count is None:
            returned = as_tensors(self.forward(*tensors, **attributes), str(self))
            return returned + [tensors[index].detach().clone() for index in self.updates]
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
_PATTERNS: list[str] = []
#: The files of `abele run --ops` that have been run, and what keeps other threads waiting for them.
_FILES_RUN: set[str] = set()
_FILES_LOCK = threading.RLock()


def register_op(
    domain: str,
    name: str,
    version: int,
    forward: Callable[..., object],
    gradient: Callable[..., object] | None = None,
    *,
    updates: Iterable[int] = (),
    per: Literal["micro_batch", "update"] = "micro_batch",
) -> None:
    """Make an op available to `poptorch.custom_op` and `popart.Builder.customOp`.

    `forward(*inputs, **attributes)` returns a tensor or a list of them. `gradient(grads, inputs, outputs,
    **attributes)` takes three lists and returns a gradient, or None, for each input. Without it, autograd
    differentiates `forward`. Registering an op again replaces it, for the models that are compiled afterwards.

    `updates` are the positions of the inputs that `forward` changes in place. With `per="update"`, only the change
    in the last micro-batch of each weight update is made, after its backward pass and before the optimizer's step.
    """
    if not (isinstance(domain, str) and isinstance(name, str) and isinstance(version, int)):
        raise TypeError(f"An op is named by (str, str, int), not ({domain!r}, {name!r}, {version!r}).")
    if not callable(forward) or not (gradient is None or callable(gradient)):
        raise TypeError("An op's forward and gradient must be functions.")
    positions = tuple(updates) if isinstance(updates, Iterable) else None
    if positions is None or not all(type(index) is int and index >= 0 for index in positions):
        raise TypeError(f"updates lists the positions of inputs, counted from 0, which {updates!r} does not.")
    if per not in ("micro_batch", "update"):
        raise ValueError(f"per is 'micro_batch' or 'update', not {per!r}.")
    if per == "update" and not positions:
        raise ValueError("per='update' says when inputs change, so list those inputs in updates.")
    _run_op_files()
    key = (domain, name, version)
    _PYTHON_OPS[key] = CustomOp(key, forward, gradient, updates=tuple(sorted({*positions})), per_update=per == "update")


def register_pattern(name: str) -> None:
    """Declare that a PopART pattern or transform of your own changed no result, so that its name is accepted."""
    if not isinstance(name, str):
        raise TypeError(f"A pattern's name is a string, not {name!r}.")
    _PATTERNS.append(name)


def registered_patterns() -> list[str]:
    _run_op_files()
    return list(_PATTERNS)


def _run_op_files() -> None:
    """Each runs once in a process, when an op is first needed, so that other programs need not load torch."""
    with _FILES_LOCK:
        waiting = [file for file in op_files() if file not in _FILES_RUN]
        _FILES_RUN.update(waiting)
        for position, file in enumerate(waiting):
            try:
                if (folder := os.path.dirname(file)) not in sys.path:
                    sys.path.append(folder)
                with untraced():
                    runpy.run_path(file, run_name="abele_ops")
            except Exception as error:
                _FILES_RUN.difference_update(waiting[position:])
                raise AbeleError(f"{file}, which was given to `abele run --ops`, failed: {error!r}") from error


def find_op(domain: str, name: str, version: int) -> CustomOp | None:
    _run_op_files()
    key = (domain, name, version)
    if key in _PYTHON_OPS:
        return _PYTHON_OPS[key]
    forward, gradient = libraries.functions(*key)
    return CustomOp(key, forward, gradient, compiled=True) if forward else None


def missing_op_message(domain: str, name: str, version: int, built_in: Iterable[Key] = ()) -> str:
    key = (domain, name, version)
    known = [*_PYTHON_OPS, *libraries.loaded_ops(), *built_in]
    match = meant(name, [other[1] for other in known])
    nearest = sorted((other for other in known if other[1] == match), key=lambda other: other[0] != domain)[:1]
    return (
        f"There is no {label(key)}."
        + "".join(f" Did you mean {label(other)}?" for other in nearest)
        + " Register it with abele.register_op, or load a library that abele.build_op_library made. "
        "A library built against Poplar's headers has to be ported first: see docs/custom-ops.md."
    )


def label(key: Key) -> str:
    return "custom op {}::{} (version {})".format(*key)


def _is_differentiated(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _record(
    op: CustomOp, attributes: dict[str, object], count: int | None, tensors: Tensors, compiles: bool
) -> Tensors:
    function = partial(op.run, attributes, count)
    if compiles:
        return function(*(tensor.detach().clone() for tensor in tensors))
    specs = probe(lambda trial: _call_alone(op, function, trial), tensors) if is_tracing() else None
    call = call_custom_op_on_state if op.state and count is None else call_custom_op
    return call(*op.key, attributes, count, tensors, specs, list(op.updates), list(op.state))


def _call_alone(op: CustomOp, function: Callable[..., Tensors], tensors: Tensors) -> Tensors:
    with _set_apart(str(op)):
        return call_on_copies(function, tensors, str(op))


@primitive(lambda *args: as_specs(args[6]))
def call_custom_op(
    domain: str,
    name: str,
    version: int,
    attributes: dict[str, object],
    count: int | None,
    tensors: Tensors,
    specs: list[TensorSpec] | None,
    updates: Sequence[int] = (),
    state: Sequence[int] = (),
) -> Tensors:
    found = find_op(domain, name, version)
    if found is None:
        raise AbeleError(missing_op_message(domain, name, version))
    op = replace(found, updates=tuple(updates))

    def run(*copies: torch.Tensor) -> Tensors:
        results = op.run(attributes, count, *copies)
        for index in state if count is None else ():
            if not _same(copies[index], tensors[index].cpu()):
                remedy = "Only an op in Python can do that." if op.compiled else _DECLARE.format(index)
                raise AbeleError(f"The {op} changes input {index}, a weight or a buffer. {remedy}")
        return results

    return check_results(_call_alone(op, run, tensors), specs, str(op))


@primitive(lambda *args: as_specs(args[6]), effect=True)
def call_custom_op_on_state(*args: object) -> Tensors:
    """The same, kept even if its results are not used: then it is there to change the state, and must say so."""
    return call_custom_op.run(*args)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, op: CustomOp, attributes: dict[str, object], compiles: bool, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        results = _record(op, attributes, None, list(inputs), compiles)
        ctx.op, ctx.attributes, ctx.count, ctx.outputs = op, attributes, len(inputs), len(results) - len(op.updates)
        ctx.save_for_backward(*inputs, *results[: ctx.outputs])
        ctx.mark_non_differentiable(*results[ctx.outputs :])
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.op.gradient is None:
            raise AbeleError(
                f"Training needs the gradient of {ctx.op}, which was registered without one. "
                "Add a gradient function, or detach the op's inputs."
            )
        tensors = [*grads[: ctx.outputs], *ctx.saved_tensors]
        compiles = ctx.op.trial(ctx.attributes, ctx.count, tensors) is not None
        results = _record(ctx.op, ctx.attributes, ctx.count, tensors, compiles)
        needed = ctx.needs_input_grad[3:]
        return None, None, None, *(grad if need else None for grad, need in zip(results, needed, strict=True))
