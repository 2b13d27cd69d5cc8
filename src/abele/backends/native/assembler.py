"""Lays a program out as the rows that `driver.cpp` follows. It names memory and kernels, and has no address."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from abele.backends.native import cores, memory, packed
from abele.backends.native.emit import Emitted
from abele.backends.native.kernel import Dense, Guard, HostCall, Journal
from abele.backends.native.scalar import Buffer
from abele.backends.native.units import KEPT, SCRATCH, SET_UP, Body, Choice, Loop, Region, Unit, UnitStep
from abele.errors import AbeleError
from abele.ir import Routine, TensorSpec
from abele.ir.program import (
    Advance,
    Mark,
    Program,
    Ref,
    Repeat,
    Row,
    Run,
    Stamp,
    Statement,
    Timed,
    When,
    Work,
    statements,
)

Op = enum.IntEnum("Op", "KERNEL CHECK STOP ADD POINT LOAD STORE COPY BELOW CALL RETURN CLOCK PAUSE RESTORE", start=0)
#: A loop within a routine looks at the clock once in this many trips.
_TRIPS_A_PAUSE = 256
#: A register, and a number of bytes past the address that it holds.
Address = tuple[int, int]


class Planned(NamedTuple):
    """A unit with its regions, and the functions of its kernels."""

    unit: Unit
    #: A long routine has a `Launch` in place of each kernel.
    emitted: Mapping[Any, Emitted]
    recipes: Mapping[Buffer, packed.Recipe]


@dataclass(eq=False)
class Block:
    """Memory of the program's own."""

    size: int
    #: If so, it need last only while the set-up runs.
    is_for_set_up: bool = False


class Slot(NamedTuple):
    """A tensor of the program's state, or else a temporary."""

    name: str
    spec: TensorSpec


class Packed(NamedTuple):
    """What the set-up makes of some state. Another program may have it already, and else it lies in `block`."""

    digest: bytes
    slots: tuple[str, ...]
    block: Block
    offset: int
    size: int


class Clock(NamedTuple):
    """Two doubles: the seconds of a `Timed` region, and when it last began."""

    name: str


#: A plain tensor is a constant.
Pointee = Block | Slot | Packed | Clock | torch.Tensor


class Callback(NamedTuple):
    call: HostCall
    addresses: dict[Buffer, Address]


class _Undo(NamedTuple):
    """If the program stops in these rows, the journal has entries."""

    rows: range
    journal: Journal
    addresses: list[Address]


class Assembler:
    def __init__(self, program: Program, code: Mapping[Routine, Planned]) -> None:
        self.program, self._code = program, code
        self.rows: list[list[int]] = []
        self.arguments: list[Address] = []
        self.registers: list[int] = []
        #: What Python must do where the driver stops at a row. At any other it goes on.
        self.stops: dict[int, Guard | Callback | Work | None] = {}
        self.kernels: dict[int, UnitStep] = {}
        #: The function that each kernel's row must be given the address of.
        self.functions: dict[int, tuple[Routine, str]] = {}
        #: What each of these registers must be given the address of.
        self.pointers: dict[int, Pointee] = {}
        #: The routines that can fail a check.
        self.checked: set[Routine] = set()
        self._undo: list[_Undo] = []
        self._used: set[int] = set()
        self._places: dict[Unit, dict[object, int]] = {}
        self._zero, self._one, self.index = self._register(0), self._register(1), self._register(0)
        #: The register of the replica that is at work, or -1, and the row at which each begins.
        self.replica, self.marks = self._register(-1), dict[int | None, int]()
        #: Each loop over micro-batches, with the register that counts its trips.
        self.loops: list[tuple[Repeat, int]] = []
        #: The register of each stream's address. The next holds the bytes from row to row.
        self.streams = {name: [self._register(0), self._register(0)][0] for name in program.streams}

        self._entries = {routine: self._subroutine(each) for routine, each in code.items()}
        #: The registers that calls take addresses from, and those that the set-up does.
        self.in_calls, self.in_set_up = self._used, set[int]()
        self.set_up, self._used = len(self.rows), self.in_set_up
        for each in code.values():
            self._steps(each.unit, each.unit.set_up, each)
        self._stop(None)
        self.main, self._used = self._row(Op.ADD, self.index, self._zero, -1), self.in_calls
        self._statements(program.body)
        self._stop(None)
        #: From this row on, the driver puts back what a routine had written when it stopped at the row in the register.
        self.undo, self.stopped_at = len(self.rows), self._register(0)
        for undo in sorted(self._undo, key=lambda undo: -undo.rows.start):
            self._restore(*undo)
        self._stop(None)
        self.most_arguments, self.widest = (max((self.rows[r][at] for r in self.kernels), default=0) for at in (6, 7))

    def _register(self, value: int) -> int:
        self.registers.append(value)
        return len(self.registers) - 1

    def _pointer(self, pointee: Pointee) -> int:
        self.pointers[register := self._register(0)] = pointee
        self._used.add(register)
        return register

    def _row(self, op: int, a: int = 0, b: int = 0, c: int = 0, d: int = 0, e: int = 0, wait: bool = False) -> int:
        self.rows.append([op, wait, a, b, c, d, e, 0])
        return len(self.rows) - 1

    def _stop(self, what: Guard | Callback | Work | None) -> None:
        self.stops[self._row(Op.STOP)] = what

    def _jump(self, low: int | None = None, high: int | None = None) -> int:
        """A jump forward, if one register is below another or else always. `_land` says where to."""
        return self._row(Op.BELOW, self._zero if low is None else low, self._one if high is None else high)

    def _land(self, *jumps: int) -> None:
        for jump in jumps:
            self.rows[jump][4] = len(self.rows)

    def _jump_unless(self, flag: Address, wait: bool = True) -> int:
        value = self._register(0)
        self._row(Op.LOAD, value, flag[0], 1, flag[1], wait=wait)
        return self._jump(value, self._one)

    # The program

    def _statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Run():
                    self._run(statement)
                case Work():
                    self._stop(statement)
                case Repeat(count, inner):
                    self.loops.append((statement, done := self._register(0)))
                    start = self._row(Op.ADD, done, self._zero, 0) + 1
                    self._statements(inner)
                    self._row(Op.ADD, done, done, 1)
                    self._row(Op.BELOW, done, self._register(count), start)
                case When(flag, inner):
                    wait = flag in self._written
                    skip = self._jump_unless((self._pointer(Slot(flag, TensorSpec((), torch.bool))), 0), wait)
                    self._statements(inner)
                    self._land(skip)
                case Timed(name, inner):
                    clock = self._pointer(Clock(name))
                    self._row(Op.CLOCK, clock, 8, wait=True)
                    self._statements(inner)
                    self._row(Op.CLOCK, clock, 0, 1, wait=True)
                case Advance():
                    self._row(Op.ADD, self.index, self.index, 1)
                    self._row(Op.PAUSE, self._zero)
                case Mark(replica):
                    self.marks[replica] = self._row(
                        Op.ADD, self.replica, self._zero, -1 if replica is None else replica
                    )
                case Stamp(row, moment):
                    self._point(address := self._register(0), row)
                    self._row(Op.CLOCK, address, 8 * moment, wait=True)

    @property
    def _runs(self) -> list[Run]:
        return [statement for statement in statements(self.program.body) if isinstance(statement, Run)]

    @property
    def _written(self) -> set[Ref]:
        return {run.ref(slot) for run in self._runs for slot in run.routine.writes}

    def _point(self, register: int, row: Row) -> None:
        spec = self.program.streams[row.stream].spec
        column = row.column * spec.numel * spec.dtype.itemsize
        self._row(Op.POINT, register, self.streams[row.stream], self.index, column, row.period)

    def _slot(self, name: str, buffer: Buffer, shape: tuple[int, ...]) -> Slot:
        if (spec := self.program.state.get(name)) and (spec.numel, spec.dtype) != (buffer.numel, buffer.dtype):
            raise AbeleError(f"{name} must be a tensor of {buffer.numel} {buffer.dtype}.")
        return Slot(name, TensorSpec(shape, buffer.dtype))

    def _restore(self, rows: range, journal: Journal, addresses: list[Address]) -> None:
        before = self._jump(self.stopped_at, self._register(rows.start - 1))
        after = self._jump(self._register(rows.stop - 1), self.stopped_at)
        self._row(Op.RESTORE, len(self.arguments), journal.where.numel, journal.state.dtype.itemsize)
        self.arguments += addresses
        self._land(before, after)

    def _subroutine(self, code: Planned) -> tuple[int, int, list[str]]:
        """Gives its first row, the register for the way back, and the slots that each caller must point to."""
        unit = code.unit
        places, specs, moving = self._places_of(unit), unit.routine.specs, []
        blocks = [Block(arena.size, which == SET_UP) for which, arena in enumerate(unit.arenas)]
        self.pointers |= {places[which]: blocks[which] for which in (SCRATCH, KEPT, *[SET_UP] * bool(unit.set_up))}
        names: dict[str, str] = {}
        runs = [run for run in self._runs if run.routine is unit.routine]
        for slot, buffer in unit.slots.items():
            ref, *others = {run.ref(slot) for run in runs}
            if buffer in places and (others or isinstance(ref, Row)):
                moving.append(slot)
            elif isinstance(ref, str):
                names[slot] = ref
                self.pointers[places.get(buffer) or self._register(0)] = self._slot(ref, buffer, specs[slot].shape)
        for buffer, (digest, slots) in code.recipes.items():
            place = blocks[KEPT], unit.arenas[KEPT].offsets[buffer], buffer.nbytes
            places[buffer] = self._pointer(Packed(digest, tuple(names[slot] for slot in slots), *place))
        start, back, stops = len(self.rows), self._register(0), len(self.stops)
        self._steps(unit, unit.main, code)
        self._row(Op.RETURN, back)
        self.checked.update([unit.routine] * (len(self.stops) > stops))
        return start, back, moving

    def _run(self, run: Run) -> None:
        unit, (start, back, moving) = self._code[run.routine].unit, self._entries[run.routine]
        specs = run.routine.specs if moving else {}
        for slot in moving:
            ref, register = run.ref(slot), self._places[unit][unit.slots[slot]]
            if isinstance(ref, Row):
                self._point(register, ref)
            else:
                self._row(Op.ADD, register, self._pointer(self._slot(ref, unit.slots[slot], specs[slot].shape)))
        self._row(Op.CALL, back, 0, start)

    # Units

    def _places_of(self, unit: Unit) -> dict[object, int]:
        """The register of each block of memory, slot and constant that the unit uses."""
        if unit not in self._places:
            places: dict[object, int] = {which: self._register(0) for which in (SCRATCH, KEPT, SET_UP)}
            for buffer in {b: None for step in unit.steps for b in (*step.reads, *step.writes) if b.kind != "scratch"}:
                places[buffer] = self._register(0)
                self.pointers |= {places[buffer]: buffer.source} if buffer.kind == "constant" else {}
            self._places[unit] = places
        return self._places[unit]

    def _address(self, unit: Unit, buffer: Buffer, offset: int = 0) -> Address:
        places, offset = self._places_of(unit), offset * buffer.dtype.itemsize
        if buffer in places:
            self._used.add(places[buffer])
            return places[buffer], offset
        which = next(which for which, arena in enumerate(unit.arenas) if buffer in arena.offsets)
        return places[which], unit.arenas[which].offsets[buffer] + offset

    def _addresses(self, unit: Unit, step: UnitStep) -> dict[Buffer, Address]:
        return {buffer: self._address(unit, buffer) for buffer in (*step.reads, *step.writes)}

    def _steps(self, unit: Unit, steps: Sequence[UnitStep], code: Planned) -> None:
        shared = [code.emitted[step].parts > 0 if step in code.emitted else True for step in steps]
        offsets = unit.arenas[SCRATCH if steps is unit.main else SET_UP].offsets
        written: dict[Buffer, int] = {}
        for position, (step, wait) in enumerate(zip(steps, memory.waits(steps, shared, offsets), strict=True)):
            wait = wait or not position
            if step in code.emitted:
                symbol, buffers, tasks, parts, cycles = code.emitted[step]
                row = self._row(Op.KERNEL, 0, tasks, parts, len(self.arguments), len(buffers), wait)
                self.rows[row][7] = cores.width(cycles, tasks) if parts else 1
                self.arguments += [self._address(unit, buffer) for buffer in buffers]
                self.kernels[row], self.functions[row] = step, (code.unit.routine, symbol)
                written |= dict.fromkeys(step.writes, row)
            elif isinstance(step, Guard):
                self.stops[self._row(Op.CHECK, *self._address(unit, step.flags, step.offset), wait=wait)] = step
            elif isinstance(step, HostCall):
                self._stop(Callback(step, self._addresses(unit, step)))
            elif isinstance(step, Journal):
                end = self._row(Op.ADD, self._zero, self._zero, wait=wait)
                addresses = [self._address(unit, buffer) for buffer in step.reads]
                self._undo.append(_Undo(range(written[step.saved] + 1, end), step, addresses))
            else:
                assert isinstance(step, Region)
                self._row(Op.ADD, self._zero, self._zero, wait=True)
                self._region(unit, step, code)

    def _dense(self, unit: Unit, dense: Dense) -> Address:
        return self._address(unit, dense.buffer, dense.offset)

    def _enter(self, unit: Unit, body: Body) -> None:
        """Point the body's registers into its caller's memory."""
        places = self._places_of(body.unit)
        for which, buffer in body.blocks.items():
            self._row(Op.ADD, places[which], *self._address(unit, buffer))
        for slot, dense in body.slots.items():
            if (buffer := body.unit.slots[slot]) in places:
                self._row(Op.ADD, places[buffer], *self._dense(unit, dense))

    def _region(self, unit: Unit, region: Region, code: Planned) -> None:
        for body in region.bodies:
            self._enter(unit, body)
        first = region.bodies[0].unit
        if isinstance(region, Loop):
            self._loop(unit, region, first, code)
        elif isinstance(region, Choice):
            otherwise = self._jump_unless(self._dense(unit, region.condition))
            self._steps(first, first.main, code)
            end = self._jump()
            self._land(otherwise)
            self._steps(region.bodies[1].unit, region.bodies[1].unit.main, code)
            self._land(end)
        else:
            self._steps(first, first.set_up, code)

    def _loop(self, unit: Unit, loop: Loop, body: Unit, code: Planned) -> None:
        done, count, places = self._register(0), self._register(0), self._places_of(body)
        for source, target in [*loop.carried, *filter(None, [loop.condition])]:
            self._row(Op.COPY, *self._dense(unit, target), *self._dense(unit, source), _bytes(target))
        (register, offset), (counter, at) = self._dense(unit, loop.count), self._dense(unit, loop.done)
        self._row(Op.LOAD, count, register, 8, offset)
        self._row(Op.ADD, done, self._zero, 0)
        rows = self._register(min((stacked.shape[0] for stacked in loop.items.values()), default=2**62))
        if loop.items:
            full = None if loop.condition else self._jump(self._register(self.registers[rows] - 1), count)
            for stacked in loop.items.values():
                self._row(Op.COPY, *self._dense(unit, stacked), -1, 0, _bytes(stacked))
            self._land(*[] if full is None else [full])
        start = len(self.rows)
        self._row(Op.STORE, counter, done, 0, at, wait=True)
        more = self._jump(done, count)
        ends = [self._jump()]
        self._land(more)
        if loop.condition:
            ends.append(self._jump_unless(self._dense(unit, loop.condition[1])))
        if loop.items:
            fits = self._jump(done, rows)
            message = f"A loop has room for the values of {self.registers[rows]} iterations, but it runs for longer."
            self._stop(Guard(loop.done.buffer, 0, AbeleError, message, loop.node.meta.get("line")))
            self._land(fits)
        self._steps(body, body.main, code)
        for slot in loop.items:
            if (buffer := body.slots[slot]) in places:
                self._row(Op.ADD, places[buffer], places[buffer], buffer.nbytes)
        self._row(Op.ADD, done, done, 1)
        self._row(Op.PAUSE, done, _TRIPS_A_PAUSE - 1)
        self._row(Op.BELOW, self._zero, self._one, start)
        self._land(*ends)


def _bytes(dense: Dense) -> int:
    return math.prod(dense.shape) * dense.buffer.dtype.itemsize
