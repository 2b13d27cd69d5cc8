"""A compiled program: running the driver on it, and doing what it comes back to Python for."""

import ctypes
import dataclasses
import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from abele.backends import pages
from abele.backends.blame import blame
from abele.backends.interface import Binding, Event, Options, Part
from abele.backends.interpreter import using_threads
from abele.backends.interrupts import InterruptGuard
from abele.backends.native import cores, packed
from abele.backends.native.assembler import Assembler, Block, Callback, Clock, Packed, Planned, Pointee, Slot
from abele.backends.native.emit import Source
from abele.backends.native.kernel import Dense, Guard, Kernel
from abele.backends.native.listing import listing, part_of
from abele.backends.native.twister import quick_coin_flips
from abele.backends.native.units import Unit
from abele.errors import AbeleError
from abele.ir import Routine, Tensors
from abele.ir.program import Position, Program, Row, Work, trips_before
from abele.ir.trees import leaves, map_leaves
from abele.trace.in_order import coin_flips

#: Native code comes back to Python about this often, in seconds, so that Ctrl-C is noticed.
_PATIENCE = 0.25
_EVENTS_AT_ONCE = 4096


class Code(NamedTuple):
    planned: Planned
    library: ctypes.CDLL
    #: Gives the unit with its kernels, and their source.
    in_full: Callable[[], tuple[Unit, Source]]


class _Machine(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("rows", "arguments", "registers")),
        *((name, ctypes.c_int64) for name in ("most_arguments", "widest", "cores", "threads")),
        ("patience", ctypes.c_double),
        ("events", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("event_room", "event_count", "at")),
    ]


def _numbers(values: list[int]) -> ctypes.Array:
    return (ctypes.c_int64 * len(values))(*values)


def _tensor_at(address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).view(shape)


class Executable:
    def __init__(
        self,
        program: Program,
        code: Mapping[Routine, Code],
        options: Options,
        drive: Callable[[int], None],
        binding: Binding,
    ) -> None:
        self._laid_out = laid_out = Assembler(program, {routine: each.planned for routine, each in code.items()})
        (self._state, self._host), self._threads, self._drive = binding, options.threads, drive
        self._code, self._has_frozen = code, bool(program.frozen)
        self._registers = _numbers(laid_out.registers)
        self._clocks: Tensors = {}
        self._point()
        for row, (routine, symbol) in laid_out.functions.items():
            laid_out.rows[row][2] = ctypes.cast(code[routine].library[symbol], ctypes.c_void_p).value or 0
        self._tables = [_numbers([*itertools.chain(*table)]) for table in (laid_out.rows, laid_out.arguments)]
        addresses = map(ctypes.addressof, (*self._tables, self._registers))
        self._machine = _Machine(*addresses, laid_out.most_arguments, laid_out.widest, cores.available(), 1, _PATIENCE)
        self._address = ctypes.addressof(self._machine)
        self._streams = [
            (name, laid_out.streams[name], (rows, columns, *spec.shape), spec.dtype)
            for name, (rows, columns, spec) in program.streams.items()
        ]
        self._calls: dict[int, tuple[Callable[..., None], Part]] = {}
        for row, stop in laid_out.stops.items():
            if isinstance(stop, Callback):
                self._calls[row] = (_HostCall(stop, self._registers), part_of(stop.call))
            elif isinstance(stop, Work):
                self._calls[row] = (
                    functools.partial(Executable._work, weakref.proxy(self), stop),
                    Part(stop.name, reason=stop.reason),
                )
        self._is_set_up = False

    def _point(self) -> None:
        """Point the registers to the state, and to new scratch memory."""
        self._addresses = [tensor.data_ptr() for tensor in self._state.values()]
        self._temporaries: Tensors = {}
        self._blocks: dict[Block | Packed, Tensor] = {}
        self._set_up_blocks: dict[int, Block] = {}
        self.memory = {"native scratch": 0}
        for register, pointee in self._laid_out.pointers.items():
            if isinstance(pointee, Block) and pointee.is_for_set_up:
                self._set_up_blocks[register] = pointee
            else:
                self._registers[register] = self._memory_of(pointee).data_ptr()

    def _memory_of(self, pointee: Pointee) -> Tensor:
        state = self._state
        match pointee:
            case Slot(name, _) if name in state:
                return state[name]
            case Slot(name, (shape, dtype)):
                if name not in self._temporaries:
                    self._temporaries[name] = torch.zeros(shape, dtype=dtype)
                    self.memory["native scratch"] += self._temporaries[name].nbytes
                return self._temporaries[name]
            case Clock(name):
                return self._clocks.setdefault(name, torch.zeros(2, dtype=torch.float64))
            case Block(size):
                self._blocks[pointee] = pages.allocate(size)
                self.memory["native scratch"] += size
            case Packed(digest, slots, block, offset, size):
                own = self._blocks[block][offset:][:size]
                self._blocks[pointee] = packed.shared(digest, [state[slot] for slot in slots], own)
                self.memory["native scratch"] -= size * (self._blocks[pointee] is not own)  # It is never touched.
            case Tensor():
                return pointee
        return self._blocks[pointee]

    @functools.cached_property
    def stages(self) -> dict[str, str]:
        stages: dict[str, str] = {}
        for routine, code in self._code.items():
            unit, source = code.in_full()
            texts = {"merge": str(routine), "schedule": listing(unit.steps), "C++": source.functions()}
            for name, text in texts.items():
                key = f"{routine.name}: {name}"
                stages[key] = f"{stages[key]}\n\n{text}" if key in stages else text
        return stages

    @functools.cached_property
    def parts(self) -> dict[int, Part]:
        """The kernel of each row that has one."""
        kernels: dict[object, Kernel] = {}
        for code in self._code.values():
            kernels.update(zip(code.planned.emitted, code.in_full()[1].emitted, strict=True))
        rows = self._laid_out.rows
        return {
            row: dataclasses.replace(part_of(kernels[step]), tasks=rows[row][3], threads=rows[row][7])
            for row, step in self._laid_out.kernels.items()
        }

    @property
    def departures(self) -> list[Part]:
        stops = self._laid_out.stops
        return [part for row, (_, part) in self._calls.items() if part.runs or isinstance(stops[row], Callback)]

    @property
    def seconds(self) -> dict[str, float]:
        return {name: float(clock[0]) for name, clock in self._clocks.items()}

    @property
    def position(self) -> Position | None:
        batch, replica = self._registers[self._laid_out.index], self._registers[self._laid_out.replica]
        return None if replica < 0 else Position(batch, replica)

    def refresh(self) -> None:
        state = self._state
        if not self._has_frozen:
            for register, pointee in self._laid_out.pointers.items():
                if isinstance(pointee, Slot) and pointee.name in state:
                    self._registers[register] = state[pointee.name].data_ptr()
            return
        self._is_set_up = False
        if self._addresses != [tensor.data_ptr() for tensor in state.values()]:
            self._point()

    def at_addresses(self, names: list[str], fixed: Tensors) -> Callable[[Iterable[int]], None]:
        """A quicker `run` for a program of one micro-batch, which is given where the named streams lie."""
        registers, places = self._registers, [self._laid_out.streams[name] for name in names]
        laid_out, is_alone = self._laid_out, self._laid_out.widest <= 1 and not self._threads
        lasting = [(self._laid_out.streams[name], tensor) for name, tensor in fixed.items()]

        def run(addresses: Iterable[int]) -> None:
            for register, address in zip(places, addresses):  # noqa: B905
                registers[register] = address
            for register, tensor in lasting:
                registers[register] = tensor.data_ptr()
            if self._is_set_up and is_alone:
                registers[laid_out.replica] = -1
                self._follow(laid_out.main, {}, None, None)
            else:
                self._on_threads({}, None, None, None)

        return run

    def run(
        self,
        streams: Mapping[str, Tensor],
        call: object = None,
        events: list[Event] | None = None,
        start: Position | None = None,
    ) -> None:
        registers = self._registers
        for name, register, shape, dtype in self._streams:
            size = (stream := streams[name]).shape
            fits = size == shape or (size[1:] == shape[1:] and size[0] > shape[0])
            if not fits or stream.dtype is not dtype or not stream.is_cpu:
                raise AbeleError(f"{name} must hold {shape[0]} rows of {list(shape[1:])} {dtype}, on the CPU.")
            if not stream.is_contiguous() and not stream[0].is_contiguous():
                raise AbeleError(f"Each row of {name} must be contiguous.")
            registers[register], registers[register + 1] = stream.data_ptr(), stream.stride(0) * dtype.itemsize
        self._on_threads(streams, call, events, start)

    def _on_threads(
        self, streams: Mapping[str, Tensor], call: object, events: list[Event] | None, start: Position | None
    ) -> None:
        self._machine.threads = self._threads or cores.team(self._machine.cores)
        if self._threads and self._calls:
            with using_threads(self._threads):
                return self._run(streams, call, events, start)
        return self._run(streams, call, events, start)

    def _run(
        self, streams: Mapping[str, Tensor], call: object, events: list[Event] | None, start: Position | None
    ) -> None:
        laid_out, registers = self._laid_out, self._registers
        if start or not self._is_set_up:  # A check of untrained weights fails in the set-up.
            registers[laid_out.index], registers[laid_out.replica] = start or (0, 0)
        if not self._is_set_up:
            blocks = [(register, pages.allocate(block.size)) for register, block in self._set_up_blocks.items()]
            for register, block in blocks:
                self._registers[register] = block.data_ptr()
            self._follow(self._laid_out.set_up, streams, call, None)
            self._is_set_up = True
            del blocks
        registers[laid_out.replica] = -1
        if start:
            for loop, done in laid_out.loops:
                registers[done] = trips_before(loop, start.batch)
        self._follow(laid_out.marks[start.replica] if start else laid_out.main, streams, call, events)

    def _follow(self, row: int, streams: Mapping[str, Tensor], call: object, events: list[Event] | None) -> None:
        machine, stops, now = self._machine, self._laid_out.stops, time.perf_counter
        log = None if events is None else _Log(machine, self.parts, events)
        machine.at = row
        try:
            while True:
                self._drive(self._address)
                row = machine.at
                if log:
                    log.empty()
                if row in self._calls:
                    (function, part), start = self._calls[row], now()
                    function(streams, call)
                    end = now()
                    part.runs, part.seconds = part.runs + 1, part.seconds + end - start
                    if events is not None:
                        events.append(Event(part, start, end))
                elif isinstance(guard := stops.get(row), Guard):
                    raise blame(guard.error(guard.message), guard.line)
                elif row in stops:
                    return
                machine.at = row + 1
        except BaseException:
            self._undo(row if machine.at == row + 1 else machine.at)
            raise
        finally:
            machine.event_room = 0

    def _undo(self, row: int) -> None:
        """Put back the parts of the state that a routine had written when it was stopped."""
        self._registers[self._laid_out.stopped_at], self._machine.at = row, self._laid_out.undo
        self._drive(self._address)

    def _work(self, work: Work, streams: Mapping[str, Tensor], call: object) -> None:
        index, held = self._registers[self._laid_out.index], (self._state, self._temporaries)
        slots = {}
        for slot in work.slots:
            if isinstance(ref := work.ref(slot), Row):
                slots[slot] = streams[ref.stream][index // ref.period, ref.column]
            elif tensors := [tensors[ref] for tensors in held if ref in tensors]:
                slots[slot] = tensors[0]

        def run() -> None:
            for slot, value in (self._host[work.function](slots, index, call) or {}).items():
                self._temporaries[str(work.ref(slot))] = value

        if work.whole:
            with InterruptGuard() as guard:
                guard.whole(run)
        else:
            run()


class _Log:
    """Turns the driver's record of the kernels that it has run into events."""

    def __init__(self, machine: _Machine, parts: Mapping[int, Part], events: list[Event]) -> None:
        self.machine, self.parts, self.events = machine, parts, events
        self.record = torch.empty(_EVENTS_AT_ONCE, 3, dtype=torch.float64)
        machine.events, machine.event_room, machine.event_count = self.record.data_ptr(), _EVENTS_AT_ONCE, 0

    def empty(self) -> None:
        entries, self.machine.event_count = self.record[: self.machine.event_count].tolist(), 0
        self.events += [Event(self.parts[int(row)], start, end) for row, start, end in entries]


class _HostCall:
    """Calls a kernel of torch's, or a Python function, on views of the program's memory."""

    def __init__(self, callback: Callback, registers: ctypes.Array) -> None:
        self.call, self.registers = callback.call, registers
        is_dropout = self.call.node and self.call.node.target is coin_flips
        self.function = quick_coin_flips() if is_dropout else self.call.function
        self.line = self.call.node.meta.get("line") if self.call.node else None
        # A function may keep or change what it is given, and scratch memory is soon used again.
        self.copies = getattr(self.call.node and self.call.node.target, "keeps", False)
        self.dense = list(dict.fromkeys([*leaves(self.call.arguments, Dense), *self.call.results.values()]))
        self.places = [callback.addresses[dense.buffer] for dense in self.dense]
        self.addresses: list[int] = []
        self.views: dict[Dense, Tensor] = {}

    def _follow_the_registers(self) -> None:
        addresses = [self.registers[register] + offset for register, offset in self.places]
        if addresses != self.addresses or not addresses:
            for dense, address, before in itertools.zip_longest(self.dense, addresses, self.addresses):
                if address != before:
                    dtype = dense.buffer.dtype
                    self.views[dense] = _tensor_at(address + dense.offset * dtype.itemsize, dense.shape, dtype)
            self.addresses = addresses
            self.arguments = map_leaves(self.views.__getitem__, self.call.arguments, Dense)
            self.results = [(path, self.views[dense]) for path, dense in self.call.results.items()]

    def __call__(self, *_: object) -> None:
        self._follow_the_registers()
        args, kwargs = map_leaves(Tensor.clone, self.arguments, Tensor) if self.copies else self.arguments
        try:
            results = self.function(*args, **kwargs)
            for path, view in self.results:
                result = results
                for position in path:
                    result = result[position]
                if result.shape != view.shape:
                    name = self.call.node and self.call.node.target
                    raise AbeleError(
                        f"{name} gave shape {list(result.shape)}, but was compiled for {list(view.shape)}."
                    )
                view.copy_(result)
        except Exception as error:
            blame(error, self.line)
            raise
