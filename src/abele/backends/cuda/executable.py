"""A program's statements on a GPU. Python follows them, unless the whole call can be CUDA graphs."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from abele.backends import replay
from abele.backends.cuda import attention, kernels
from abele.backends.cuda.checks import FAULT, NUMBER, ORIGIN
from abele.backends.cuda.lane import Lane, Upload
from abele.backends.cuda.plan import Plan, as_graphs, has_checks
from abele.backends.cuda.segments import Context
from abele.backends.cuda.windows import Windows
from abele.backends.interface import Binding, Event, Options, Part
from abele.backends.interpreter import Action, Interpreter
from abele.ir import KEPT, RANDOM_KEY, Routine, TensorSpec
from abele.ir.program import Position, Program, Ref, Row, Run, Work, statements
from abele.ir.step import OUTPUT


class _OnLane(Interpreter):
    """Takes streams that are on the host. The clock says nothing of a kernel that was only launched."""

    def __init__(self, program: Program, options: Options, binding: Binding, lane: Lane | None) -> None:
        self._lane = lane
        self._uploads: dict[str, Upload] = {}
        refs = (ref for s in statements(program.body) if isinstance(s, Run | Work) for ref in s.refs.values())
        self._used = list(dict.fromkeys(ref.stream for ref in refs if isinstance(ref, Row)))
        function_for = functools.cache(functools.partial(kernels.as_function, device=options.device))
        super().__init__(program, options, binding, lambda run: function_for(run.routine))

    def run(
        self,
        streams: Mapping[str, Tensor],
        call: object = None,
        events: list[Event] | None = None,
        start: Position | None = None,
    ) -> None:
        if not (lane := self._lane):
            return super().run(streams, call, events, start)
        on_host = {name: streams[name] for name in self._used if streams[name].is_cpu}
        outputs = {name: x for name, x in on_host.items() if name.startswith(OUTPUT)}
        try:
            with lane.call(), lane.mirrored(outputs, start is None) as there:
                self._uploads = {name: Upload(lane, x) for name, x in on_host.items() if name not in outputs}
                inputs = {name: upload.tensor for name, upload in self._uploads.items()}
                super().run({**streams, **there, **inputs}, call, events, start)
        finally:
            self._uploads = {}

    def _advance(self) -> None:
        super()._advance()
        for upload in self._uploads.values():
            upload.need(self._index)

    def _timed(self, name: str, block: Action) -> Action:
        return block

    def _recorded(self, part: Part, action: Action) -> Action:
        def finished() -> None:
            action()
            if self._lane:
                self._lane.steps.synchronize()

        recorded = super()._recorded(part, finished)
        return lambda: action() if self._events is None else recorded()


def replayed(program: Program, options: Options, binding: Binding) -> Interpreter:
    executable = _OnLane(program, options, binding, Lane(options.device))
    if program.routines:
        executable.memory["intermediates"] = max(map(replay.peak_bytes, program.routines))
    return executable


class Compiled(_OnLane):
    """State is changed where it lies. If Python follows the statements, rows of streams pass through buffers."""

    def __init__(self, program: Program, options: Options, binding: Binding) -> None:
        self._context = context = Context(options, Lane(options.device) if options.device.type == "cuda" else None)
        self._buffers: dict[tuple[Ref, TensorSpec], Tensor] = {}
        runs = [statement for statement in statements(program.body) if isinstance(statement, Run)]
        with context.lane.call() if context.lane else contextlib.nullcontext():
            routines = {routine: kernels.for_gpu(routine, options.device) for routine in program.routines}
            held = _lasting(program, runs) if any(map(has_checks, routines.values())) else defaultdict(set)
            self._plans = {routine: Plan(routines[routine], context, held[routine]) for routine in routines}
            self._noted = {place: context.buffer(NUMBER) for place in (FAULT, ORIGIN)}
            super().__init__(program, options, binding, context.lane)
            self._windows = Windows.of(program, self._plans, context, self._tensor)
        keys = (binding.state[str(run.ref(RANDOM_KEY))] for run in runs if attention.draws(routines[run.routine]))
        self._key = next(keys, None)
        self._guarded, self.departures = True, context.departures
        self.memory["intermediates"] = context.held + max(map(replay.peak_bytes, routines.values()), default=0)

    def run(
        self,
        streams: Mapping[str, Tensor],
        call: object = None,
        events: list[Event] | None = None,
        start: Position | None = None,
    ) -> None:
        if not (windows := self._windows) or not windows.can_run or events is not None or start:
            return super().run(streams, call, events, start)
        try:
            windows.run(streams) if self._key is None else kernels.with_seed(self._key, lambda: windows.run(streams))
        finally:
            self.position = windows.position

    def _work(self, work: Work) -> Action:
        action, part = super()._work(work), Part(work.name, reason=work.reason)

        def timed() -> None:
            if not part.runs:
                self.departures.append(part)
            start = time.perf_counter()
            action()
            part.runs, part.seconds = part.runs + 1, part.seconds + time.perf_counter() - start

        return timed

    def _tensor(self, ref: Ref, spec: TensorSpec) -> Tensor:
        if isinstance(ref, str) and ref in self._state:
            return self._state[ref]
        if (ref, spec) not in self._buffers:
            self._buffers[ref, spec] = self._context.buffer(spec)
        return self._buffers[ref, spec]

    def _run(self, run: Run) -> Action:
        """Its buffers are made on first use, which never comes if all calls run as windows."""
        bound = functools.cache(lambda: self._bound(run))
        return lambda: bound()()

    def _bound(self, run: Run) -> Action:
        routine, state, plan = run.routine, self._state, self._plans[run.routine]
        slots = {slot: self._tensor(run.ref(slot), spec) for slot, spec in routine.specs.items()}
        actions = as_graphs(plan.bind(slots | self._noted), self._context)
        passing = {slot: ref for slot in slots if isinstance(ref := run.ref(slot), Row) or ref not in state}
        loads = [(passing[slot], slots[slot]) for slot in routine.reads if slot in passing]
        stores = [(passing[slot], slots[slot], _goes_on(routine, slot)) for slot in routine.writes if slot in passing]
        fault = self._noted[FAULT] if has_checks(plan.routine) else None
        key = slots[RANDOM_KEY] if attention.draws(plan.routine) else None

        def launch() -> None:
            try:
                for action in actions[:-1]:
                    action()
                for action in actions[-1:]:
                    self._guard.whole(action)
                self._context.raise_fault(fault)
            except BaseException:
                self._noted[FAULT].zero_()
                raise

        def call() -> None:
            for ref, buffer in loads:
                if (value := self._row(ref) if isinstance(ref, Row) else self._temporaries.pop(ref)) is not buffer:
                    buffer.copy_(value)
            launch() if key is None else kernels.with_seed(key, launch)
            for ref, buffer, always in stores:
                if not isinstance(ref, Row):
                    self._temporaries[ref] = buffer
                elif always or (self._index + 1) % ref.period == 0:
                    self._row(ref).copy_(buffer)

        return call


def _goes_on(routine: Routine, slot: str) -> bool:
    """Whether this or another program goes on from the slot. Of the values for any other row only the last counts."""
    return slot in routine.reads or slot.startswith(OUTPUT + KEPT)


def _lasting(program: Program, runs: list[Run]) -> dict[Routine, set[str]]:
    """The slots whose old values matter after a failed check."""
    slots = defaultdict[Routine, set[str]](set)
    for run in runs:
        for slot in run.routine.writes:
            if _goes_on(run.routine, slot) or run.ref(slot) in program.state:
                slots[run.routine].add(slot)
    return slots
