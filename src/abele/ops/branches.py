"""A choice between two pieces of code, of which only one runs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from abele.errors import AbeleError, BranchesDiffer
from abele.ir import Routine, primitive, spec_of
from abele.ops.absent import or_zeros, present_if
from abele.ops.bodies import Body, as_function, assemble, local, record_body, snapshot
from abele.torch_compat.autograd import Context
from abele.trace import inline
from abele.trace.api import current_recorder
from abele.trace.draws import Region

Tensors = list[torch.Tensor]
Branch = Callable[[], Sequence[torch.Tensor]]


def cond(predicate: torch.Tensor, then_fn: Branch, else_fn: Branch) -> Tensors:
    """What `then_fn` returns if the one element of `predicate` is true, and what `else_fn` returns if not."""
    if predicate.numel() != 1:
        raise AbeleError(f"A condition must have one element, but this one has shape {list(predicate.shape)}.")
    region, recorder = Region(), current_recorder()

    def branch(number: int) -> Sequence[torch.Tensor]:
        with region.body(number):
            return (then_fn, else_fn)[number]()

    def recorded(number: int, name: str) -> Body:
        assert recorder and recorder.surroundings.around_branch
        with recorder.surroundings.around_branch((then_fn, else_fn)[number]):
            return record_body(partial(branch, number), [], name)

    if not recorder or recorder.value(predicate) is not None or not recorder.surroundings.around_branch:
        return list(branch(0 if predicate else 1))
    bodies = recorded(0, "then_branch"), recorded(1, "else_branch")
    if bodies[0].results != bodies[1].results:
        raise BranchesDiffer(
            "Both branches must return the same number of tensors, with the same shapes and dtypes, "
            f"but one gives {bodies[0].results} and the other {bodies[1].results}."
        )
    choice = _Choice(bodies)
    return list(_Cond.apply(choice, predicate.reshape(()).to(torch.bool, copy=True), *local(choice.trained)))


@primitive(lambda predicate, then, otherwise, operands: [spec_of(node) for node in then.write_nodes.values()])
def run_branch(predicate: torch.Tensor, then: Routine, otherwise: Routine, operands: Tensors) -> Tensors:
    """Each routine reads all of `operands`, in order."""
    return list(as_function(then if predicate else otherwise)(*operands))


def _distinct(groups: Iterable[Iterable[torch.Tensor]]) -> Tensors:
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

    def backward(
        self, predicate: torch.Tensor, captured: Tensors, grads: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """The gradient of each trained tensor. It is `None`, or noted as absent, where a branch gives it none."""
        given = [index for index, grad in enumerate(grads) if grad is not None]
        routines = {id(body): body.gradient_routine(given) for body in self.bodies if body.backward is not None}
        #: For each branch, the number of each tensor that has a gradient there.
        numbers = {
            id(body): {
                id(tensor): index
                for index, tensor in enumerate(body.trained)
                if id(body) in routines and f"gradient/{index}" in routines[id(body)].writes
            }
            for body in self.bodies
        }
        reached = [tensor for tensor in self.trained if any(id(tensor) in own for own in numbers.values())]
        unsure = [
            tensor
            for tensor in reached
            if any(
                id(tensor) not in own or f"present/{own[id(tensor)]}" in routines[key].writes
                for key, own in numbers.items()
            )
        ]

        def part(body: Body, values: Sequence[torch.Tensor]) -> Tensors:
            outer, own, written = self._by_identity(values), numbers[id(body)], {}
            if id(body) in routines:
                slots = {slot: outer[id(tensor)] for slot, tensor in body.captured.items()}
                slots |= {f"grad/{index}": grad for index, grad in enumerate(values[len(self.captured) :])}
                written = inline(routines[id(body)], slots)
            gradients = [
                written[f"gradient/{own[id(t)]}"] if id(t) in own else torch.zeros(t.shape, dtype=t.dtype)
                for t in reached
            ]
            return gradients + [written.get(f"present/{own.get(id(t))}", torch.full((), id(t) in own)) for t in unsure]

        results = self.run(part, predicate, [*captured, *or_zeros(grads, self.bodies[0].results)]) if reached else []
        found = dict(zip(map(id, reached), results, strict=False))
        for tensor, flag in zip(unsure, results[len(reached) :], strict=True):
            found[id(tensor)] = present_if(found[id(tensor)], flag)
        return [found.get(id(tensor)) for tensor in self.trained]


class _Cond(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, choice: _Choice, predicate: torch.Tensor, *trained: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.choice, ctx.predicate = choice, predicate
        ctx.operands = [snapshot(tensor) for tensor in choice.captured]
        results = choice.run(choice.forward, predicate, ctx.operands)
        count = len(results) - len(choice.changed)
        for tensor, value in zip(choice.changed, results[count:], strict=True):
            tensor.copy_(value)
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Context, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.choice.backward(ctx.predicate, ctx.operands, grads)
