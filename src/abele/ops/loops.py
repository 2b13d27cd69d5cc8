"""Loops whose body is recorded once, however often it runs."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from abele.errors import AbeleError, Untraceable
from abele.ir import RANDOM_KEY, Routine, TensorSpec, primitive, spec_of
from abele.ops.absent import FLAG, or_zeros, present_if
from abele.ops.bodies import Body, as_function, assemble, local, record_body, snapshot
from abele.ops.host import as_specs
from abele.torch_compat.autograd import Context
from abele.trace import constant_value, inline, is_tracing
from abele.trace.draws import Region, key_of_trip

Tensors = list[torch.Tensor]
Step = Callable[[torch.Tensor, Tensors], tuple[torch.Tensor | None, Sequence[torch.Tensor], Sequence[torch.Tensor]]]
ScanStep = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]

#: The gradient keeps the carried values of every iteration, so a loop that can stop early needs a modest bound.
_LONGEST_HISTORY = 100_000


def loop(
    body: Step,
    carried: Sequence[torch.Tensor],
    count: int | torch.Tensor | None,
    go: torch.Tensor | None = None,
    rows: int | None = None,
) -> tuple[Tensors, Tensors]:
    """Run `go, carried, items = body(index, carried)` while `index < count` and `go`, where `None` sets no limit.

    Returns the last `carried`, and each item's values stacked into `rows` rows, which default to an int `count`.
    The rows after an early stop are zero.
    """
    device = next((x.device for x in (*carried, count, go) if isinstance(x, torch.Tensor)), torch.device("cpu"))
    if isinstance(count, torch.Tensor) and constant_value(count) is not None:
        count = int(count)
    if isinstance(count, int):
        count = max(count, 0)
        rows = count if rows is None else rows
    specs = [TensorSpec.of(tensor) for tensor in carried]
    conditional, region = go is not None, Region()

    def step(index: torch.Tensor, *values: torch.Tensor) -> Tensors:
        nonlocal conditional
        with region.body(trip=index):
            go_on, results, items = body(index, list(values))
        if (found := [TensorSpec.of(result) for result in results]) != specs:
            raise AbeleError(
                "A loop's body must return as many tensors as it takes, with the same shapes and dtypes, "
                f"but it takes {specs} and returns {found}."
            )
        if items and rows is None:
            raise AbeleError("A loop that collects a value from each iteration needs a count that is fixed.")
        conditional = conditional or go_on is not None
        return [_flag(go_on, device), *results, *items]

    limit = sys.maxsize if count is None else count
    if not is_tracing():
        done, *results = _iterate(step, int(limit), go is None or bool(go), rows or 0, list(carried), [], device)
        if not done:  # Then nothing has shown what the items look like.
            routine = assemble(step, [_index(0, device), *carried], "loop", device)
            results += _zeros(_item_specs(routine, len(carried), rows or 0), device)
    else:
        recorded = record_body(step, [_index(0, device), *carried], "loop")
        plan = _Plan(recorded, len(carried), limit, _flag(go, device) if conditional else None, rows, device)
        results = list(_Loop.apply(plan, *local([*carried, *recorded.trained])))
    return results[: len(carried)], results[len(carried) :]


def scan(step: ScanStep, carried: Tensors, sequences: Tensors, backwards: bool = False) -> tuple[Tensors, Tensors]:
    """Run `carried, items = step(carried, rows)` along the first axis of `sequences`, and stack the items."""

    def body(index: torch.Tensor, values: Tensors) -> tuple[None, Tensors, Tensors]:
        row = (len(sequences[0]) - 1 - index if backwards else index).view(1)
        return None, *step(values, [sequence.index_select(0, row)[0] for sequence in sequences])

    last, items = loop(body, carried, len(sequences[0]))
    return last, [item.flip(0) for item in items] if backwards else items


def _flag(value: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    if value is not None and value.numel() != 1:
        raise AbeleError(f"A loop's condition must have one element, but this one has shape {list(value.shape)}.")
    return torch.ones((), dtype=torch.bool, device=device) if value is None else value.reshape(()).bool()


def _index(value: int, device: torch.device) -> torch.Tensor:
    return torch.full((), value, dtype=torch.int64, device=device)


def _iterate(
    step: Callable[..., Sequence[torch.Tensor]],
    count: int,
    go: bool | None,
    rows: int,
    carried: Tensors,
    constants: Tensors,
    device: torch.device,
) -> Tensors:
    """The number of iterations, the carried values and the stacked items. A `go` of `None` is never looked at."""
    done, stacked = 0, list[torch.Tensor]()
    while done < count and go is not False:
        go_on, *results = step(_index(done, device), *carried, *constants)
        carried, items = results[: len(carried)], results[len(carried) :]
        if items and done == rows:
            raise AbeleError(f"A loop has room for the values of {rows} iterations, but it runs for longer.")
        stacked = stacked or [item.new_zeros((rows, *item.shape)) for item in items]
        for table, item in zip(stacked, items, strict=True):
            table[done] = item
        done, go = done + 1, None if go is None else bool(go_on)
    return [_index(done, device), *carried, *stacked]


def _item_specs(body: Routine, carried: int, rows: int) -> list[TensorSpec]:
    specs = list(map(spec_of, body.write_nodes.values()))[1 + carried :]
    return [TensorSpec((rows, *spec.shape), spec.dtype) for spec in specs]


def _zeros(specs: Sequence[TensorSpec], device: torch.device) -> Tensors:
    return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in specs]


def _loop_specs(
    body: Routine, count: torch.Tensor, go: torch.Tensor, carried: Tensors, constants: Tensors, items: list[TensorSpec]
) -> list[TensorSpec]:
    return [TensorSpec.of(count), *map(TensorSpec.of, carried), *as_specs(items)]


@primitive(_loop_specs)
def run_loop(
    body: Routine,
    count: torch.Tensor,
    go: torch.Tensor,
    carried: Tensors,
    constants: Tensors,
    items: list[TensorSpec],
    owned: Sequence[int] = (),
) -> Tensors:
    """`body` reads the index, `carried` and `constants`, and writes `go`, `carried` and one row of each of `items`.

    Gives the number of iterations, the carried values and the items. `body` changes the `owned` values in place.
    """
    rows = items[0][0][0] if items else 0
    carried = [x.clone(memory_format=torch.contiguous_format) if i in owned else x for i, x in enumerate(carried)]
    results = _iterate(as_function(body), int(count), bool(go), rows, carried, constants, count.device)
    return results if results[0] else results + _zeros(items, count.device)


@dataclass
class _Plan:
    """A recorded loop. The outer tensors that its body changes in place are carried too."""

    body: Body
    carried: int
    count: int | torch.Tensor
    go: torch.Tensor | None
    rows: int | None
    device: torch.device

    @property
    def fixed(self) -> list[str]:
        return [slot for slot in self.body.captured if slot not in self.body.changed]

    def slots(self, index: torch.Tensor, values: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """What the body reads, from the carried, changed and fixed values."""
        names = [*(f"argument/{i + 1}" for i in range(self.carried)), *self.body.changed, *self.fixed]
        slots = {"argument/0": index, **dict(zip(names, values, strict=True))}
        if RANDOM_KEY in slots:
            slots[RANDOM_KEY] = key_of_trip(slots[RANDOM_KEY], index)
        return slots

    def gradient_routine(self, given: set[int]) -> tuple[Routine, set[int]]:
        """For when these results have a gradient after the loop. Also gives the arguments that have one before it."""
        ever, now = set(given), given
        items, seen = {index for index in given if index >= self.carried}, list[set[int]]()
        is_counted = isinstance(self.count, int) and self.go is None
        while now not in seen and (not is_counted or len(seen) < self.count):
            seen.append(now)
            ever |= now
            writes = self.body.gradient_routine([index + 1 for index in now]).writes
            now = {index for index in range(self.carried) if f"gradient/{index + 1}" in writes} | items
        before = now if is_counted and len(seen) == self.count else ever
        return self.body.gradient_routine([index + 1 for index in ever]), before

    def repeat(
        self,
        step: Callable[..., Tensors],
        count: int | torch.Tensor,
        go: torch.Tensor | None,
        rows: int,
        carried: Tensors,
        constants: Tensors,
    ) -> Tensors:
        routine = assemble(step, [_index(0, self.device), *carried, *constants], "loop", self.device)
        count = _index(count, self.device) if isinstance(count, int) else count.reshape(()).long()
        items = _item_specs(routine, len(carried), rows)
        return run_loop(routine, count, _flag(go, self.device), carried, constants, items)


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, plan: _Plan, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        body = plan.body
        carried = [snapshot(x) for x in (*tensors[: plan.carried], *(body.captured[slot] for slot in body.changed))]
        fixed = [snapshot(body.captured[slot]) for slot in plan.fixed]
        bounded = plan.rows is not None and (plan.go is None or plan.rows <= _LONGEST_HISTORY)
        remember = bounded and isinstance(body.backward, Routine)

        def step(index: torch.Tensor, *values: torch.Tensor) -> Tensors:
            written = inline(body.forward, plan.slots(index, values))
            changed = [written.pop(slot) for slot in body.changed]
            go, *results = written.values()
            history = values[: len(carried)] if remember else ()
            return [go, *results[: plan.carried], *changed, *results[plan.carried :], *history]

        done, *results = plan.repeat(step, plan.count, plan.go, plan.rows or 0, carried, fixed)
        for slot, value in zip(body.changed, results[plan.carried :], strict=False):
            body.captured[slot].copy_(value)
        end = len(results) - len(carried) * remember
        ctx.plan, ctx.fixed, ctx.history = plan, fixed, results[end:] if remember else None
        ctx.done = plan.count if plan.go is None and isinstance(plan.count, int) else done
        results = [*results[: plan.carried], *results[len(carried) : end]]
        ctx.specs = list(map(TensorSpec.of, results))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        plan: _Plan = ctx.plan
        routine, reached = plan.gradient_routine({index for index, grad in enumerate(given) if grad is not None})
        if ctx.history is None:
            raise Untraceable("the gradient of a loop needs a fixed bound on its iterations")
        grads, trained = or_zeros(given, ctx.specs), dict(enumerate(plan.body.trained, plan.carried))
        summed = [position for position in trained if f"gradient/{position + 1}" in routine.writes]
        unsure = [position for position in summed if f"present/{position + 1}" in routine.writes]
        specs = [*(TensorSpec.of(trained[position]) for position in summed), *[FLAG] * len(unsure)]
        carried = [*grads[: plan.carried], *_zeros(specs, plan.device)]
        tables = [*grads[plan.carried :], *ctx.history]

        def step(turn: torch.Tensor, *values: torch.Tensor) -> Tensors:
            totals, (done, *constants) = values[: len(carried)], values[len(carried) :]
            index = done - 1 - turn
            row = [table.index_select(0, index.reshape(1))[0] for table in constants[: len(tables)]]
            items = len(grads) - plan.carried
            slots = plan.slots(index, [*row[items:], *constants[len(tables) :]])
            slots |= {f"grad/{i + 1}": grad for i, grad in enumerate([*totals[: plan.carried], *row[:items]])}
            written = inline(routine, slots)
            passed = or_zeros(
                [written.get(f"gradient/{i + 1}") for i in range(plan.carried)], ctx.specs[: plan.carried]
            )
            terms = [*(written[f"gradient/{i + 1}"] for i in summed), *(written[f"present/{i + 1}"] for i in unsure)]
            sums = [
                total | term if term.dtype == torch.bool else total + term
                for total, term in zip(totals[plan.carried :], terms, strict=True)
            ]
            return [_flag(None, plan.device), *passed, *sums]

        done = _index(ctx.done, plan.device) if isinstance(ctx.done, int) else ctx.done
        _, *results = plan.repeat(step, ctx.done, None, 0, carried, [done, *tables, *ctx.fixed])
        found = dict(zip([*range(plan.carried), *summed], results, strict=False))
        for position, flag in zip(unsure, results[len(found) :], strict=True):
            found[position] = present_if(found[position], flag)
        needed = [need and (i in reached or i >= plan.carried) for i, need in enumerate(ctx.needs_input_grad[1:])]
        return None, *(found.get(position) if need else None for position, need in enumerate(needed))
