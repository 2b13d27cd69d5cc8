"""A choice between two pieces of code, of which only one runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from abele.errors import AbeleError
from abele.ir import Routine, primitive, spec_of
from abele.ops.bodies import Body, as_function, assemble, local, record_body, snapshot
from abele.trace import constant_value, inline

Tensors = list[torch.Tensor]
Branch = Callable[[], Sequence[torch.Tensor]]


def cond(predicate: torch.Tensor, then_fn: Branch, else_fn: Branch) -> Tensors:
    """What `then_fn` returns if the one element of `predicate` is true, and what `else_fn` returns if not."""
    if predicate.numel() != 1:
        raise AbeleError(f"A condition must have one element, but this one has shape {list(predicate.shape)}.")
    if constant_value(predicate) is not None:
        return list((then_fn if predicate else else_fn)())
    bodies = record_body(then_fn, [], "then_branch"), record_body(else_fn, [], "else_branch")
    if bodies[0].results != bodies[1].results:
        raise AbeleError(
            "Both branches must return the same number of tensors, with the same shapes and dtypes, "
            f"but one gives {bodies[0].results} and the other {bodies[1].results}."
        )
    choice = _Choice(bodies)
    return list(_Cond.apply(choice, predicate.reshape(()).to(torch.bool, copy=True), *local(choice.trained)))


@primitive(lambda predicate, then, otherwise, operands: [spec_of(node) for node in then.write_nodes.values()])
def run_branch(predicate: torch.Tensor, then: Routine, otherwise: Routine, operands: Tensors) -> Tensors:
    """Each routine reads all of `operands`, in order."""
    return list(as_function(then if predicate else otherwise)(*operands))


def _distinct(groups: Any) -> Tensors:
    return list({id(tensor): tensor for group in groups for tensor in group}.values())


class _Choice:
    """Two bodies, brought to one signature."""

    def __init__(self, bodies: tuple[Body, Body]) -> None:
        self.bodies = bodies
        self.captured = _distinct(body.captured.values() for body in bodies)
        self.changed = _distinct([body.captured[slot] for slot in body.changed] for body in bodies)
        self.trained = _distinct(body.trained for body in bodies)

    def run(self, part: Callable[..., Tensors], predicate: torch.Tensor, operands: Tensors) -> Tensors:
        routines = [
            assemble(lambda *values, body=body: part(body, values), operands, body.forward.name, predicate.device)
            for body in self.bodies
        ]
        return run_branch(predicate, *routines, operands)

    def _by_identity(self, values: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        return dict(zip(map(id, self.captured), values, strict=False))

    def forward(self, body: Body, values: Sequence[torch.Tensor]) -> Tensors:
        outer = self._by_identity(values)
        written = inline(body.forward, {slot: outer[id(tensor)] for slot, tensor in body.captured.items()})
        outer |= {id(body.captured[slot]): written.pop(slot) for slot in body.changed}
        return [*written.values(), *(outer[id(tensor)] for tensor in self.changed)]

    def backward(self, body: Body, values: Sequence[torch.Tensor]) -> Tensors:
        """`values` are the captured tensors and then the results' gradients."""
        outer, gradients = self._by_identity(values), {}
        if body.backward is not None:
            slots = {slot: outer[id(tensor)] for slot, tensor in body.captured.items()}
            slots |= {f"grad/{index}": grad for index, grad in enumerate(values[len(self.captured) :])}
            written = inline(body.gradient_routine(), slots)
            gradients = {id(tensor): written.get(f"gradient/{index}") for index, tensor in enumerate(body.trained)}
        return [
            torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            if (grad := gradients.get(id(tensor))) is None
            else grad
            for tensor in self.trained
        ]


class _Cond(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, choice: _Choice, predicate: torch.Tensor, *trained: torch.Tensor) -> Any:
        ctx.choice, ctx.predicate = choice, predicate
        ctx.operands = [snapshot(tensor) for tensor in choice.captured]
        results = choice.run(choice.forward, predicate, ctx.operands)
        count = len(results) - len(choice.changed)
        for tensor, value in zip(choice.changed, results[count:], strict=True):
            tensor.copy_(value)
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return None, None, *ctx.choice.run(ctx.choice.backward, ctx.predicate, [*ctx.operands, *grads])
