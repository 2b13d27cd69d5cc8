"""Subgraphs, and ops that act on the world outside the graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abele import ops
from abele.errors import AbeleError
from abele.onnx.checks import axis_of, scalar
from abele.onnx.evaluate import NodeContext
from abele.onnx.graph import Graph
from abele.onnx.registry import Unknown, graphcore, lowers
from abele.onnx.rules.indexing import copy_runs
from abele.ops import loops

#: The most trips of a loop that has to be written out trip by trip, since its shapes may differ between them.
MAX_UNROLLED = 10_000


class _Reshaped(AbeleError):
    """A loop's body changes the shape of what it carries."""


def _like(results: Sequence[Tensor], before: Sequence[Tensor]) -> list[Tensor]:
    """Carried values in their first shapes and types, where only int32 against int64, or sizes of 1, differ."""

    def settle(new: Tensor, old: Tensor) -> Tensor:
        new = new.to(old.dtype) if {new.dtype, old.dtype} == {torch.int32, torch.int64} else new
        return new.reshape(old.shape) if new.numel() == old.numel() == 1 else new

    return [settle(new, old) for new, old in zip(results, before, strict=True)]


def scan(step: loops.ScanStep, carried: list[Tensor], sequences: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    def settled(values: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new, results = step(values, rows)
        return _like(new, values), results

    return loops.scan(settled, carried, sequences)


@graphcore("Call", unsigned=True)
def call_subgraph(
    *inputs: Tensor, call: NodeContext, callee: Graph, num_outputs: int = 0, modifiedInputs: Sequence[int] = ()
) -> tuple:
    return tuple(call.inline(callee, inputs))


@lowers("If", unsigned=True)
def if_(condition: Tensor, *, call: NodeContext, then_branch: Graph, else_branch: Graph) -> tuple:
    if (known := call.as_python(condition)) is not None:
        return tuple(call.inline(then_branch if scalar(known) else else_branch, []))
    return tuple(ops.cond(condition, lambda: call.body(then_branch, []), lambda: call.body(else_branch, [])))


@lowers("Loop", fixed=["trips", "go"], unsigned=True)
def loop(trips: Tensor | None = None, go: Tensor | None = None, *carried: Any, call: NodeContext, body: Graph) -> tuple:
    """Outputs that are stacked have a row for each possible trip, so the number of trips must then be constant."""
    count, stacks = len(carried), len(body.outputs) - len(carried) - 1
    if trips is None and (go is None or stacks):
        raise AbeleError("The loop needs a trip count: without one it never ends, or its outputs have no fixed shape.")
    limit: Any = None if trips is None else call.as_python(call.known(0, "M") if stacks else trips)
    limit = trips if limit is None else max(scalar(limit), 0)
    index_type = torch.int32 if trips is not None and trips.dtype == torch.int32 else torch.int64
    if not all(isinstance(value, Tensor) for value in carried):
        return _unrolled(call, body, limit, go, list(carried), "carries a sequence")
    true, may_stop = call.constant(True, torch.bool), go is not None and call.as_python(go) not in (True, [True])

    def trip(index: Tensor, values: list[Tensor]) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
        nonlocal may_stop
        go_on, *results = call.body(body, [index.to(index_type), true, *values])
        always = go is None or call.run.constants.get(id(go_on)) is not None and scalar(call.as_python(go_on))
        may_stop = may_stop or not always
        ran = [true] if stacks and not call.legacy else []
        new = _like(results[:count], values)
        if any(after.shape != before.shape for after, before in zip(new, values, strict=True)):
            raise _Reshaped(f"{[list(x.shape) for x in values]} to {[list(x.shape) for x in new]}")
        return None if always else go_on.reshape(()), new, results[count:] + ran

    try:
        final, stacked = ops.loop(trip, list(carried), limit, None if go is None else go.reshape(()))
    except _Reshaped as change:
        return _unrolled(call, body, limit, go, list(carried), f"changes the shapes that it carries, from {change}")
    except Unknown:
        if body.static.isdisjoint(body.inputs):
            raise
        return _unrolled(call, body, limit, go, list(carried), "takes a shape from its counter or carried values")
    if len(stacked) > stacks and may_stop:
        ops.check(stacked[-1], f"{call.node} stopped before its last trip, but its stacked outputs have a fixed shape.")
    return *final, *stacked[:stacks]


def _unrolled(
    call: NodeContext,
    body: Graph,
    limit: int | Tensor | None,
    go: Tensor | None,
    carried: list[Tensor | list[Tensor]],
    why: str,
) -> tuple:
    rows: list[list[Tensor]] = []
    while not isinstance(limit, int) or len(rows) < limit:
        known = True if go is None else call.as_python(go)
        if known is None or isinstance(limit, Tensor) or len(rows) == MAX_UNROLLED:
            raise AbeleError(f"The loop {why}, so it needs a constant number of trips, up to {MAX_UNROLLED}.")
        if not scalar(known):
            break
        counters = call.constant(len(rows), torch.int64), call.constant(True, torch.bool)
        go_on, *results = call.inline(body, [*counters, *carried])
        go, carried = None if go is None else go_on, results[: len(carried)]
        rows.append(results[len(carried) :])
    return *carried, *(torch.stack(column) for column in zip(*rows, strict=True))


@lowers("Scan", since=9, unsigned=True)
def scan_(
    *inputs: Tensor,
    call: NodeContext,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple:
    """In ONNX a slice loses the scanned axis and results are stacked. In PopART it keeps it and they are joined.

    Up to opset 11 it is PopART's way, unless the body declares an input without the axis.
    """
    scanned = inputs[-num_scan_inputs:]
    declared = zip(body.inputs[-num_scan_inputs:], scanned, strict=False)
    keeps_axis = call.legacy and call.node.opset > 8 and all(body.ranks.get(n, x.dim()) == x.dim() for n, x in declared)
    axes = [axis_of(_setting(scan_input_axes, index), x.dim()) for index, x in enumerate(scanned)]

    def step(carried: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        slices = [row.unsqueeze(axis) if keeps_axis else row for row, axis in zip(rows, axes, strict=True)]
        results = call.body(body, [*carried, *slices])
        return results[: len(carried)], results[len(carried) :]

    sequences = [x.movedim(axis, 0) for x, axis in zip(scanned, axes, strict=True)]
    sequences = [x.flip(0) if _setting(scan_input_directions, index) else x for index, x in enumerate(sequences)]
    if len({len(x) for x in sequences}) > 1:
        raise AbeleError(f"Number of iterations required by the inputs do not match: {[len(x) for x in sequences]}")
    final, stacked = scan(step, list(inputs[:-num_scan_inputs]), sequences)
    for index, y in enumerate(stacked):
        joined = keeps_axis and y.dim() > 1
        axis = axis_of(_setting(scan_output_axes, index), y.dim() - joined)
        y = (y.flip(0) if _setting(scan_output_directions, index) else y).movedim(0, axis)
        final.append(y.flatten(axis, axis + 1) if joined else y)
    return tuple(final)


def _setting(values: Sequence[int], index: int) -> int:
    return values[index] if values else 0


@lowers("Scan", since=8, unsigned=True)
def batched_scan(
    lengths: Tensor | None,
    *inputs: Tensor,
    call: NodeContext,
    body: Graph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple:
    if lengths is not None:
        raise AbeleError("sequence_lens is not supported. Use the Scan of opset 9, which has no such input.")

    def sample(_: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [], list(
            scan_(*rows, call=call, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        )

    return tuple(scan(sample, [], list(inputs))[1])


@graphcore("PackedDataBlock")
def packed_data_block(
    *inputs: Tensor,
    call: NodeContext,
    callback: Graph,
    maxSequenceLengths: list[int],
    resultSize: int,
    callbackBatchSize: int,
) -> Tensor:
    """Unpack sequences that lie end to end, give them to the callback in batches, and pack what it returns."""
    *packed, result_starts, result_lengths = inputs
    batches = []
    for data, starts, lengths, longest in zip(packed[::3], packed[1::3], packed[2::3], maxSequenceLengths, strict=True):
        positions = torch.arange(longest, device=data.device)
        inside = (positions < lengths[:, None]).reshape(-1, longest, *[1] * (data.dim() - 1))
        rows = data[torch.where(positions < lengths[:, None], starts[:, None] + positions, 0)]
        batches.append(torch.where(inside, rows, 0).unflatten(0, (-1, callbackBatchSize)))
    results = scan(lambda _, rows: ([], call.body(callback, rows)), [], batches)[1][0].flatten(0, 1)
    starts = torch.arange(len(results), device=results.device) * results.shape[1]
    target = results.new_zeros(resultSize, *results.shape[2:])
    return copy_runs(results.flatten(0, 1), target, result_lengths, starts, result_starts)


@graphcore("CopyVarUpdate", updates=["variable"], effect=True, unsigned=True)
def copy_var_update(variable: Tensor, value: Tensor, *, call: NodeContext) -> Tensor:
    if not call.update(0, value):
        raise AbeleError("Its first input must be an initializer of the model, and it cannot be in a loop or a branch.")
    return value.detach()


@graphcore("Abort", effect=True)
def abort(condition: Tensor | None = None, *, call: NodeContext) -> tuple:
    if condition is not None and condition.numel() != 1:
        raise AbeleError("Conditional abort op can only test a scalar tensor")
    ops.check(
        torch.zeros((), dtype=torch.bool) if condition is None else condition == 0, f"Abort Program at {call.node}"
    )
    return ()


@graphcore("PrintTensor", effect=True)
def print_tensor(
    x: Tensor,
    *,
    call: NodeContext,
    print_gradient: int = 1,
    title: str = "",
    summariseThreshold: int = 1000,
    edgeItems: int = 3,
    maxLineWidth: int = 75,
    digits: int = 8,
    floatFormat: int = 0,
    separator: int = ord(" "),
    openBracket: int = ord("["),
    closeBracket: int = ord("]"),
) -> Tensor:
    notation = ("auto", "fixed", "scientific", "none")[floatFormat]
    marks = map(chr, (separator, openBracket, closeBracket))
    style = ops.PrintStyle(summariseThreshold, edgeItems, maxLineWidth, digits, notation, *marks)
    return ops.print_tensor(x, title or call.node.inputs[0], style, print_gradient=bool(print_gradient))
