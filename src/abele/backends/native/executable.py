"""A compiled routine, and running it on the caller's tensors."""

import ctypes
import functools
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch

from abele.backends.blame import blame
from abele.backends.interface import MOMENTS, TIMES
from abele.backends.native import cache, memory
from abele.backends.native.emit import Emitted
from abele.backends.native.kernel import Dense, Guard, HostCall, Kernel, Step
from abele.errors import AbeleError
from abele.ir import TensorSpec

#: The first blocks of memory: scratch, what is kept from the set-up, and what the set-up alone needs.
_SCRATCH, _KEPT, _SET_UP = range(3)


@functools.cache
def driver(folder: Path | None) -> Any:
    source = resources.files(__package__).joinpath("driver.cpp").read_text("utf-8")
    function = cache.library(source, folder, ["-fopenmp"]).run_steps
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [pointer, number, pointer, pointer, pointer, number, number, number, pointer, pointer]
    function.restype = number
    return function


class _Table(NamedTuple):
    """Steps that run without coming back to Python, laid out as `driver.cpp` reads them."""

    steps: Sequence[Step]
    rows: ctypes.Array
    arguments: ctypes.Array
    parallel: bool


def _numbers(values: Sequence[int]) -> ctypes.Array:
    return (ctypes.c_int64 * len(values))(*values)


class Executable:
    def __init__(
        self,
        steps: Sequence[Step],
        emitted: Mapping[Any, Emitted],
        library: ctypes.CDLL,
        run_steps: Any,
        specs: Mapping[str, TensorSpec],
        stages: Mapping[str, str],
    ) -> None:
        self.specs, self.stages, self.run_steps, self._library = specs, stages, run_steps, library
        set_up, main = ([step for step in steps if step.frozen is frozen] for frozen in (True, False))
        kept = {buffer for step in main for buffer in step.reads if buffer.kind == "scratch" and buffer.frozen}
        self.arenas = [
            memory.plan(main, lambda buffer: buffer.kind == "scratch" and buffer not in kept),
            memory.plan(main, kept.__contains__, reuse=False),
            memory.plan(set_up, lambda buffer: buffer.kind == "scratch" and buffer not in kept),
        ]
        self.memory = self.arenas[_SCRATCH].size + self.arenas[_KEPT].size
        #: The block and the offset of each buffer. Each slot and constant is a block.
        self.places = {b: (block, at) for block, arena in enumerate(self.arenas) for b, at in arena.offsets.items()}
        self.outside = list({b: None for step in steps for b in (*step.reads, *step.writes) if b.kind != "scratch"})
        self.places |= {buffer: (block, 0) for block, buffer in enumerate(self.outside, len(self.arenas))}
        self.set_up = self._parts(set_up, emitted, self.arenas[_SET_UP])
        self.main = self._parts(main, emitted, self.arenas[_SCRATCH])

    def _parts(self, steps: Sequence[Step], emitted: Mapping[Any, Emitted], arena: memory.Arena) -> list[Any]:
        parts: list[Any] = []
        for on_host, group in itertools.groupby(steps, lambda step: isinstance(step, HostCall)):
            run = list(group)
            parts += run if on_host else [self._table(run, emitted, arena)]
        return parts

    def _table(self, steps: Sequence[Step], emitted: Mapping[Any, Emitted], arena: memory.Arena) -> _Table:
        shared = [isinstance(step, Guard) or emitted[step].parts > 0 for step in steps]
        rows: list[int] = []
        arguments: list[tuple[int, int]] = []
        for step, wait in zip(steps, memory.waits(steps, shared, arena.offsets), strict=True):
            if isinstance(step, Guard):
                block, offset = self.places[step.flags]
                rows += [0, 0, 0, wait, len(arguments), 1]
                arguments.append((block, offset + step.offset * step.flags.dtype.itemsize))
            else:
                symbol, buffers, tasks, parts = emitted[step]
                address = ctypes.cast(self._library[symbol], ctypes.c_void_p).value or 0
                rows += [address, tasks, parts, wait, len(arguments), len(buffers)]
                arguments += [self.places[buffer] for buffer in buffers]
        parallel = any(isinstance(step, Kernel) and emitted[step].parts > 0 for step in steps)
        return _Table(steps, _numbers(rows), _numbers([*itertools.chain(*arguments)]), parallel)

    def bind(self, state: Mapping[str, torch.Tensor]) -> "Bound":
        return Bound(self, state)


class Bound:
    def __init__(self, executable: Executable, state: Mapping[str, torch.Tensor]) -> None:
        self._executable = executable
        self._blocks: list[Any] = [memory.allocate(arena.size) for arena in executable.arenas[:_SET_UP]] + [None]
        self._streams: list[tuple[int, str, tuple[int, ...], torch.dtype]] = []
        for block, buffer in enumerate(executable.outside, len(self._blocks)):
            tensor = state[buffer.source] if buffer.kind == "state" else None
            if buffer.kind == "stream":
                self._streams.append((block, buffer.source, *executable.specs[buffer.source]))
            elif tensor is None:
                tensor = buffer.source
            elif TensorSpec.of(tensor) != executable.specs[buffer.source] or not tensor.is_contiguous():
                raise AbeleError(f"{buffer.source} must be a contiguous {executable.specs[buffer.source]}.")
            self._blocks.append(tensor)
        self._bases = _numbers([0 if block is None else block.data_ptr() for block in self._blocks])
        self._strides = _numbers([0] * len(self._blocks))
        self._stale = bool(executable.set_up)
        #: Set this to a dictionary to have the seconds of each step added up in it.
        self.seconds: dict[Step, float] | None = None

    def refresh(self) -> None:
        self._stale = bool(self._executable.set_up)

    def _set_up(self) -> None:
        self._blocks[_SET_UP] = memory.allocate(self._executable.arenas[_SET_UP].size)
        self._bases[_SET_UP] = self._blocks[_SET_UP].data_ptr()
        self._run_parts(self._executable.set_up, 1, None)
        self._blocks[_SET_UP], self._stale = None, False

    def run(self, streams: Mapping[str, torch.Tensor], count: int) -> None:
        if self._stale:
            self._set_up()
        blocks, bases, strides = self._blocks, self._bases, self._strides
        try:
            for block, slot, shape, dtype in self._streams:
                rows = blocks[block] = streams[slot]
                size = rows.shape
                if size[0] < count or size[1:] != shape or rows.dtype != dtype or not rows.is_cpu:
                    raise AbeleError(f"{slot} must hold {count} of {TensorSpec(shape, dtype)}, on the CPU.")
                if not rows.is_contiguous() and not rows[0].is_contiguous():
                    raise AbeleError(f"Each row of {slot} must be contiguous.")
                bases[block], strides[block] = rows.data_ptr(), rows.stride(0) * dtype.itemsize
            times = streams.get(TIMES)
            if times is not None and (times.nbytes < 8 * len(MOMENTS) * count or not times.is_contiguous()):
                raise AbeleError(f"{TIMES} must hold {count} contiguous rows.")
            if count:
                self._run_parts(self._executable.main, count, times)
        finally:
            for block, *_ in self._streams:
                blocks[block] = None

    def _run_parts(self, parts: Sequence[_Table | HostCall], count: int, times: torch.Tensor | None) -> None:
        if len(parts) == 1 and isinstance(parts[0], _Table):
            self._run_table(parts[0], 0, count, None if times is None else times.data_ptr())
            return
        readings, now = None if times is None else times.numpy(), time.perf_counter
        with torch.no_grad():
            for run in range(count):
                asked, given = now(), now()
                for part in parts:
                    self._run_part(part, run)
                if readings is not None:
                    readings[run] = asked, given, now(), now()

    def _run_part(self, part: _Table | HostCall, run: int) -> None:
        if isinstance(part, _Table):
            self._run_table(part, run, run + 1, None)
            return
        try:
            self._call(part, run)
        except Exception as error:
            blame(error, part.node.meta.get("line") if part.node else None)
            raise

    def _run_table(self, table: _Table, first: int, last: int, moments: int | None) -> None:
        steps, rows, arguments, parallel = table
        threads = torch.get_num_threads() if parallel else 1
        seconds = None if self.seconds is None else (ctypes.c_double * len(steps))()
        failed = self._executable.run_steps(
            rows, len(steps), arguments, self._bases, self._strides, first, last, threads, seconds, moments
        )
        if self.seconds is not None and seconds is not None:
            for step, taken in zip(steps, seconds, strict=True):
                self.seconds[step] = self.seconds.get(step, 0) + taken
        if failed >= 0:
            guard = steps[failed]
            assert isinstance(guard, Guard)
            raise blame(guard.error(guard.message), guard.line)

    def _view(self, dense: Dense, run: int) -> torch.Tensor:
        buffer, shape, offset = dense
        block, start = self._executable.places[buffer]
        whole = self._blocks[block]
        if buffer.kind == "scratch":
            whole = whole[start : start + buffer.nbytes].view(buffer.dtype)
        elif buffer.kind == "stream":
            whole = whole[run]
        return whole.view(-1)[offset : offset + math.prod(shape)].view(shape)

    def _call(self, call: HostCall, run: int) -> None:
        # Python functions may keep or change what they are given, and scratch memory is soon used again.
        private = call.node is not None and not hasattr(call.node.target, "overloadpacket")

        def given(value: Any) -> Any:
            if isinstance(value, Dense):
                return self._view(value, run).clone() if private else self._view(value, run)
            if type(value) in (list, tuple):
                return type(value)(map(given, value))
            return {key: given(item) for key, item in value.items()} if type(value) is dict else value

        args, kwargs = given(call.arguments)
        results = call.function(*args, **kwargs)
        for path, dense in call.results.items():
            result = functools.reduce(lambda items, position: items[position], path, results)
            if result.shape != dense.shape:
                name = call.node and call.node.target
                raise AbeleError(f"{name} gave shape {list(result.shape)}, but was compiled for {list(dense.shape)}.")
            self._view(dense, run).copy_(result)
