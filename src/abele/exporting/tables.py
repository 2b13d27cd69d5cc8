"""Writes `tables.inc`, which describes a model in the terms of `tables.h`, and gives its memory fixed offsets."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch

from abele.backends import pages
from abele.backends.native.assembler import Assembler, Block, Packed, Pointee, Slot
from abele.backends.native.kernel import Guard
from abele.errors import GuardFailed
from abele.exporting.code import PROCESSORS, Code, Trace
from abele.exporting.programs import Exported, Port
from abele.exporting.weights import Weights, dtype_name, encoded
from abele.ir import TensorSpec
from abele.ir.program import Repeat, Run, Statement, Stream, body_of
from abele.ir.step import ACCUM

_PLAIN = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?')


def literal(text: bytes) -> str:
    """A C string that is safe in code and in a comment that ends with its line."""
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text) + '"'


def _bytes(spec: TensorSpec) -> int:
    return spec.numel * spec.dtype.itemsize


def _stream_bytes(stream: Stream) -> int:
    return stream.rows * stream.columns * _bytes(stream.spec)


class _Memory:
    """Gives each key a place of its own in one block."""

    def __init__(self) -> None:
        self.size, self._offsets = 0, dict[Hashable, int]()

    def place(self, key: Hashable, size: int) -> int:
        if key not in self._offsets:
            self._offsets[key], self.size = self.size, self.size + pages.room(size)
        return self._offsets[key]


class Tables:
    def __init__(self, programs: Sequence[Exported], weights: Weights, codes: Sequence[Code]) -> None:
        self._programs, self._weights = programs, weights
        self._lines: list[str] = []
        self._count = 0
        signatures = [(self._specs(each.all_inputs), self._specs(each.outputs)) for each in programs]
        described = [
            (self._spec(name, TensorSpec.of(tensor)), weights.numbers.get(origin or "", -1))
            for name, tensor, origin, _ in weights.all.values()
        ]
        shown = [number for number, weight in enumerate(weights.all.values()) if not weight.is_constant]
        model = [
            self._list("Signature", signatures),
            self._list("Weight", described),
            self._list("int64_t", shown),
            self._list("int64_t", [weights.numbers[slot] for slot in programs[0].rates]),
            literal(weights.header),
            "constants",
            "{codes, std::size(codes)}",
        ]
        self._lines.append(f"alignas(64) static const unsigned char constants[] = {_braced([*weights.embedded, 0])};")
        for machine in dict.fromkeys(PROCESSORS[code.kind].machine for code in codes):
            self._lines.append(f"#ifdef __{machine}__")
            own = [self._code(code) for code in reversed(codes) if PROCESSORS[code.kind].machine == machine]
            self._lines += [f"static const Code codes[] = {_braced(own)};", "#endif"]
        self._lines.append(f"static const Model MODEL = {_braced(model)};")

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    def _list(self, kind: str, items: Sequence[object]) -> str:
        if not items:
            return "{}"
        self._count += 1
        self._lines.append(f"static const {kind} list{self._count}[] = {_braced(items)};")
        return f"{{list{self._count}, {len(items)}}}"

    def _spec(self, name: str, spec: TensorSpec) -> tuple[object, ...]:
        dtype = f"ABELE_{dtype_name(spec.dtype, name).upper()}"
        return literal(encoded(name)), dtype, self._list("int64_t", spec.shape), _bytes(spec)

    def _specs(self, ports: Iterable[Port]) -> str:
        return self._list("Spec", [self._spec(port.name, port.spec) for port in ports])

    def _weight(self, pointee: Pointee) -> str | None:
        """Its key among the weights, if it is in the file."""
        if isinstance(pointee, torch.Tensor):
            place = self._weights.constants[id(pointee)]
            return place if isinstance(place, str) else None
        return pointee.name if isinstance(pointee, Slot) and pointee.name in self._weights.all else None

    def _code(self, code: Code) -> tuple[object, ...]:
        memory, weights, layouts = _Memory(), self._weights.all, [trace.laid_out for trace in code.traces]
        for laid_out in layouts:
            for slot, spec in laid_out.program.state.items():
                memory.place(slot, _bytes(spec)) if slot.startswith(ACCUM) else None
        sums = memory.size
        held = {self._weight(each.pointers[r]) for each in layouts for r in each.in_calls & each.pointers.keys()}
        held |= {*self._programs[0].rates, *(slot for slot, weight in weights.items() if weight.origin)}
        places = [memory.place(slot, weight.tensor.nbytes) if slot in held else -1 for slot, weight in weights.items()]
        traces = [self._trace(trace, memory) for trace in code.traces]
        lists = self._list("int64_t", places), self._list("Trace", traces)
        return f'"{code.kind}"', f"has_{code.kind}", memory.size, sums, *lists

    def _trace(self, trace: Trace, memory: _Memory) -> tuple[object, ...]:
        laid_out, exported, set_up = trace.laid_out, self._programs[trace.program], _Memory()
        program, rows = laid_out.program, [list[object](row) for row in laid_out.rows]
        for row, (routine, symbol) in laid_out.functions.items():
            rows[row][2] = f"int64_t({trace.namespaces[routine]}::{symbol})"
        for routine, symbol in dict.fromkeys(laid_out.functions.values()):
            self._lines.append(f"namespace {trace.namespaces[routine]} {{ void {symbol}(KERNEL_PARAMETERS); }}")

        def address(pointee: Pointee) -> tuple[str, int]:
            if (slot := self._weight(pointee)) is not None:
                return "WEIGHT", self._weights.numbers[slot]
            match pointee:
                case Slot(name, spec):
                    return "MEMORY", memory.place(name if name in program.state else (laid_out, name), _bytes(spec))
                case Block(size, is_for_set_up=True):
                    return "SET_UP", set_up.place(pointee, size)
                case Block(size):
                    return "MEMORY", memory.place(pointee, size)
                case Packed(digest, slots, _, _, size):
                    return "MEMORY", memory.place((digest, slots), size)
            return "CONSTANTS", int(self._weights.constants[id(pointee)])

        def port(name: str, is_output: bool) -> tuple[int, ...]:
            stream = program.streams[name]
            room = _stream_bytes(stream) * is_output
            is_sum = is_output and any(name in _streams_read(run) for run in _runs(program.body))
            return (
                laid_out.streams[name],
                stream.columns * _bytes(stream.spec),
                memory.place((laid_out, name), room),
                room,
                is_sum,
            )

        unused = laid_out.pointers.keys() - laid_out.in_calls - laid_out.in_set_up
        pointers = [(r, *address(p)) for r, p in laid_out.pointers.items() if r not in unused or isinstance(p, Block)]
        # What the Python would have left in an attribute is written, and seen by nobody.
        for name in sorted(program.streams.keys() - {each.stream for each in exported.inputs + exported.outputs}):
            pointers.append((laid_out.streams[name], "MEMORY", port(name, True)[2]))
        sizes = {slot: _bytes(program.state[slot]) for slot in [*exported.rates, *_at_risk(laid_out)]}
        backups = [(memory.place(slot, n), memory.place((slot, "backup"), n), n) for slot, n in sizes.items()]
        sources = {self._weight(laid_out.pointers[r]) for r in laid_out.in_set_up & laid_out.pointers.keys()}
        checks = [(row, *_failure(stop)) for row, stop in laid_out.stops.items() if isinstance(stop, Guard)]
        return (
            trace.program,
            self._list("Row", rows),
            self._list("Argument", laid_out.arguments),
            self._list("int64_t", laid_out.registers),
            self._list("Pointer", pointers),
            self._list("Port", [port(each.stream, False) for each in exported.inputs]),
            self._list("Port", [port(each.stream, True) for each in exported.outputs]),
            self._list("Check", checks),
            self._list("Backup", backups),
            self._list("int64_t", sorted(self._weights.numbers[slot] for slot in sources if slot is not None)),
            *(laid_out.set_up, laid_out.main, laid_out.undo, laid_out.stopped_at),
            *(laid_out.most_arguments, laid_out.widest, set_up.size),
        )


def _braced(value: object) -> str:
    if not isinstance(value, list | tuple):
        return str(int(value) if isinstance(value, int) else value)
    return "{" + (",\n" if value and isinstance(value[0], list | tuple) else ",").join(map(_braced, value)) + "}"


def _failure(guard: Guard) -> tuple[str, str]:
    message = guard.message + f"\nThe operation was compiled from {guard.line}" * bool(guard.line)
    status = "ABELE_GUARD_FAILED" if issubclass(guard.error, GuardFailed) else "ABELE_BAD_VALUE"
    return status, literal(message.encode(errors="backslashreplace"))


def _streams_read(run: Run) -> set[str]:
    return {ref.stream for ref in map(run.ref, run.routine.reads) if not isinstance(ref, str)}


def _runs(body: Sequence[Statement]) -> Iterator[Run]:
    """In order, with two trips of each loop."""
    for statement in body:
        if isinstance(statement, Run):
            yield statement
        for _ in range(2 if isinstance(statement, Repeat) else 1):
            yield from _runs(body_of(statement))


def _at_risk(laid_out: Assembler) -> list[str]:
    """The state that a routine may write before a later one fails. A routine that fails undoes its own writes."""
    runs, state = list(_runs(laid_out.program.body)), laid_out.program.state
    last = max((position for position, run in enumerate(runs) if run.routine in laid_out.checked), default=0)
    written = {run.ref(slot) for run in runs[:last] for slot in run.routine.writes}
    return [slot for slot in state if slot in written and not slot.startswith(ACCUM)]
