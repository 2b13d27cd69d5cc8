"""A call that needs nothing of Python, as a few CUDA graphs. Each holds a window of consecutive micro-batches.

The kernels read and write their rows where they lie, in blocks that cross to and from pinned memory in one copy each.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abele.backends.cuda.checks import FAULT, NUMBER, ORIGIN, STRIDE
from abele.backends.cuda.lane import CHUNK_BYTES, Lane
from abele.backends.cuda.plan import Graph, Launch, Plan
from abele.backends.cuda.segments import Context
from abele.backends.interrupts import InterruptGuard
from abele.ir import KEPT, Routine, TensorSpec
from abele.ir.program import (
    Advance,
    Mark,
    Position,
    Program,
    Ref,
    Repeat,
    Row,
    Run,
    Statement,
    Stream,
    Timed,
    When,
    Work,
    statements,
)
from abele.ir.step import OUTPUT

#: The nodes of a window's routines. Capturing it takes as long as launching them from Python.
_LARGEST_WINDOW = 20_000
#: Inductor would copy a tensor that does not start at a multiple of 16 bytes.
_ALIGNMENT = 64
TensorFor = Callable[[Ref, TensorSpec], Tensor]


class _Step(NamedTuple):
    run: Run
    #: Of the mark that it lies behind.
    replica: int | None


def _flattened(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, Repeat | Timed):
            yield from list(_flattened(statement.body)) * getattr(statement, "count", 1)
        elif isinstance(statement, Run | Work | Advance | Mark):
            yield statement


def _micro_batches(program: Program) -> list[list[_Step]] | None:
    """What each does while all flags are false. None if that needs Python."""
    batches: list[list[_Step]] = []
    replica = None
    for statement in _flattened(program.body):
        if isinstance(statement, Advance):
            batches.append([])
        elif isinstance(statement, Mark):
            replica = statement.replica
        elif isinstance(statement, Run) and batches:
            batches[-1].append(_Step(statement, replica))
        else:
            return None
    return batches or None


def _padded(spec: TensorSpec) -> int:
    return -(-spec.numel * spec.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


class _Block:
    """Streams in one piece of memory, each as `[rows, columns, ...]`."""

    def __init__(self, streams: Mapping[str, Stream], allocate: Callable[[int], Tensor]) -> None:
        sizes = [rows * columns * _padded(spec) for rows, columns, spec in streams.values()]
        self.memory, self.views = allocate(sum(sizes)), {}
        for (name, (rows, columns, spec)), part in zip(streams.items(), self.memory.split(sizes), strict=False):
            cells = part.view(spec.dtype).view(rows, columns, _padded(spec) // spec.dtype.itemsize)
            self.views[name] = cells[..., : spec.numel].view(rows, columns, *spec.shape)


class _Half(NamedTuple):
    """The host fills one half while the GPU works on the other."""

    staged: _Block
    inputs: _Block
    arrived: _Block


class Windows:
    """An output with one row for the whole call is *single*. The others have a row for each micro-batch."""

    def __init__(
        self,
        program: Program,
        batches: list[list[_Step]],
        plans: Mapping[Routine, Plan],
        context: Context,
        tensor_for: TensorFor,
    ) -> None:
        assert context.lane
        self._lane: Lane = context.lane
        self._batches, self._plans, self._context, self._tensor_for = batches, plans, context, tensor_for
        self.position: Position | None = None
        self._flags = [
            tensor_for(s.flag, program.state[s.flag]).numpy() for s in statements(program.body) if isinstance(s, When)
        ]
        reads, writes = _rows(program, "reads"), _rows(program, "writes")
        self._periods = {name: period for name, period in writes.items() if period < len(batches)}
        self._singles = [name for name in writes if name not in self._periods]
        self._sums = [name for name in self._singles if name in reads]
        #: Another program can go on from these after a failed check.
        self._lasting = [name for name in self._singles if name in reads or name.startswith(OUTPUT + KEPT)]
        inputs, streams = [name for name in reads if name not in writes], program.streams
        self._length = self._window_length([streams[name] for name in (*inputs, *self._periods)])
        self._starts = range(0, len(batches), self._length)

        def block(rows: Mapping[str, int], allocate: Callable[[int], Tensor]) -> _Block:
            known = {**streams, FAULT: Stream(1, 1, NUMBER)}
            return _Block({name: known[name]._replace(rows=count) for name, count in rows.items()}, allocate)

        def on_device(size: int) -> Tensor:
            return context.buffer(TensorSpec((size,), torch.uint8))

        going = dict.fromkeys(inputs, self._length)
        coming = {FAULT: 1} | dict.fromkeys(self._periods, self._length)
        self._outputs, self._last = (
            block(coming | dict.fromkeys(self._singles, 1), allocate) for allocate in (on_device, self._lane.pinned)
        )
        self._halves = [
            _Half(block(going, self._lane.pinned), block(going, on_device), block(coming, self._lane.pinned))
            for _ in self._starts[:2]
        ]
        self._fault, self._last_fault = self._outputs.views[FAULT][0, 0], self._last.views[FAULT].numpy()
        most = max(len(self._steps(start)) for start in self._starts)
        self._origins = _Block({ORIGIN: Stream(most, 1, NUMBER)}, on_device).views[ORIGIN][:, 0]
        self._origins.copy_(torch.arange(most, device="cpu") * STRIDE)
        made: dict[Hashable, Graph] = {}
        self._graphs = [self._graph(number, made) for number in range(len(self._starts))]

    @classmethod
    def of(
        cls, program: Program, plans: Mapping[Routine, Plan], context: Context, tensor_for: TensorFor
    ) -> "Windows | None":
        if not context.lane or any(plan.size is None for plan in plans.values()):
            return None
        batches, reads, writes = _micro_batches(program), _rows(program, "reads"), _rows(program, "writes")
        if not batches or any(period != (len(batches) if name in writes else 1) for name, period in reads.items()):
            return None
        return cls(program, batches, plans, context, tensor_for)

    def _window_length(self, streams: Sequence[Stream]) -> int:
        """Whole iterations or an equal part of one, so that few windows differ."""
        size = sum(columns * _padded(spec) for _, columns, spec in streams)
        nodes = sum(self._plans[step.run.routine].size or 0 for step in self._batches[-1])
        most = max(1, min(CHUNK_BYTES // max(size, 1), _LARGEST_WINDOW // max(nodes, 1), len(self._batches)))
        iteration = 1 + [len(batch) for batch in self._batches].index(len(self._batches[-1]))
        return max(n for n in range(1, most + 1) if n % iteration == 0 or iteration % n == 0)

    def _steps(self, start: int) -> list[tuple[int, _Step]]:
        batches = self._batches[start : start + self._length]
        return [(row, step) for row, batch in enumerate(batches) for step in batch]

    def _graph(self, number: int, made: dict[Hashable, Graph]) -> Graph:
        steps, views = self._steps(self._starts[number]), self._halves[number % 2].inputs.views | self._outputs.views

        def launches(order: int, row: int, run: Run) -> list[Launch]:
            slots = {FAULT: self._fault, ORIGIN: self._origins[order]}
            for slot, spec in run.routine.specs.items():
                if isinstance(ref := run.ref(slot), Row):
                    slots[slot] = views[ref.stream][0 if ref.stream in self._singles else row, ref.column]
                else:
                    slots[slot] = self._tensor_for(ref, spec)
            return self._plans[run.routine].bind(slots)

        if (key := (number % 2, *((row, id(step.run)) for row, step in steps))) not in made:
            every = (launches(order, row, step.run) for order, (row, step) in enumerate(steps))
            made[key] = Graph(itertools.chain.from_iterable(every), self._context)
        return made[key]

    @property
    def can_run(self) -> bool:
        return not any(self._flags)

    def run(self, streams: Mapping[str, Tensor]) -> None:
        self.position = None
        # A single graph runs on the caller's stream, since changing streams takes longer than a small call.
        is_bare = len(self._graphs) == 1 and self._graphs[0].is_captured
        with contextlib.nullcontext() if is_bare else self._lane.call():
            try:
                for name in self._sums:
                    self._outputs.views[name].copy_(streams[name])
                if is_bare:
                    self._send(streams, 0, self._halves[0])
                    self._graphs[0]()
                    return self._finish(streams, 0)
                self._pipeline(streams)
            except BaseException:
                self._fault.zero_()
                self._lane.wait()
                raise

    def _pipeline(self, streams: Mapping[str, Tensor]) -> None:
        lane, last, arrivals = self._lane, len(self._graphs) - 1, []
        with InterruptGuard() as guard:
            for number, graph in enumerate(self._graphs):
                half = self._halves[number % 2]
                with torch.cuda.stream(lane.copies):
                    self._send(streams, self._starts[number], half)
                lane.steps.wait_stream(lane.copies)
                guard.whole(graph)
                if number < last:
                    half.arrived.memory.copy_(self._outputs.memory[: len(half.arrived.memory)], non_blocking=True)
                    arrivals.append(lane.steps.record_event())
                if number:  # The GPU has this window to work on while the one before is taken in.
                    arrivals.pop(0).synchronize()
                    arrived = self._halves[(number - 1) % 2].arrived
                    if arrived.views[FAULT].item():
                        return self._finish(streams, self._starts[number - 1], arrived)
                    self._take(streams, self._starts[number - 1], self._length, arrived)
        self._finish(streams, self._starts[last])

    def _send(self, streams: Mapping[str, Tensor], start: int, half: _Half) -> None:
        is_whole = len(self._graphs) == 1
        for name, staged in half.staged.views.items():
            rows = streams[name] if is_whole else streams[name][start : start + self._length]
            (staged if is_whole else staged[: len(rows)]).copy_(rows)
        half.inputs.memory.copy_(half.staged.memory, non_blocking=True)

    def _take(self, streams: Mapping[str, Tensor], start: int, length: int, arrived: _Block) -> None:
        """Of the values that go to one row of an output, only the last counts."""
        for name, period in self._periods.items():
            rows = arrived.views[name][(-start - 1) % period : length : period]
            streams[name][start // period : start // period + len(rows)].copy_(rows)

    def _finish(self, streams: Mapping[str, Tensor], start: int, arrived: _Block | None = None) -> None:
        """Wait for the GPU and take the results, of which this window's are the last. Raise if a check has failed."""
        self._last.memory.copy_(self._outputs.memory)
        length = min(self._length, len(self._batches) - start)
        if fault := self._last_fault.item():
            row, step = self._steps(start)[fault // STRIDE]
            length, self.position = row + 1, None if step.replica is None else Position(start + row, step.replica)
        self._take(streams, start, length, arrived or self._last)
        for name in self._singles if start + length == len(self._batches) else self._lasting:
            streams[name].copy_(self._last.views[name])
        if fault:
            self._context.faults.report(fault)


def _rows(program: Program, use: str) -> dict[str, int]:
    """The period of each stream that the program's routines have among their "reads", or their "writes"."""
    refs = (s.ref(slot) for s in statements(program.body) if isinstance(s, Run) for slot in getattr(s.routine, use))
    return {ref.stream: ref.period for ref in refs if isinstance(ref, Row)}
