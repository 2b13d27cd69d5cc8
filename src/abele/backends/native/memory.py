"""Plans scratch memory once, reusing what is no longer needed, and finds where threads must wait for each other."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from abele.backends import pages
from abele.backends.native.index import Index
from abele.backends.native.kernel import Kernel
from abele.backends.native.scalar import Buffer, loads

if TYPE_CHECKING:
    from abele.backends.native.units import UnitStep

_ALIGNMENT = 64
#: Kernels may read this many bytes past the end of scratch memory.
_SLACK = 1024
#: Buffers this small are never reused, which would only make threads wait.
_SMALL = 256


class Arena(NamedTuple):
    offsets: dict[Buffer, int]
    size: int


def plan(steps: Sequence["UnitStep"], belongs: Callable[[Buffer], bool], reuse: bool = True) -> Arena:
    # The unused lanes of a vector hold what was there before. Small integers would be denormal floats, which are slow.
    floats = _plan(steps, lambda buffer: belongs(buffer) and buffer.dtype == torch.float32, reuse)
    others = _plan(steps, lambda buffer: belongs(buffer) and buffer.dtype != torch.float32, reuse)
    start = floats.size + _ALIGNMENT
    offsets = floats.offsets | {buffer: start + offset for buffer, offset in others.offsets.items()}
    return Arena(offsets, start + others.size + _SLACK)


def _plan(steps: Sequence["UnitStep"], belongs: Callable[[Buffer], bool], reuse: bool) -> Arena:
    used = [[buffer for buffer in (*step.writes, *step.reads) if belongs(buffer)] for step in steps]
    last_use = {buffer: position for position, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []
    end = 0
    for buffer in last_use:
        if buffer.nbytes <= _SMALL or not reuse:
            offsets[buffer], end = end, end + pages.room(buffer.nbytes)
    lasting = set(offsets)
    for position, buffers in enumerate(used):
        dying = {buffer for buffer in buffers if last_use[buffer] == position and buffer not in lasting}
        for new, old in _overwrites(steps[position]):
            if new not in offsets and new in last_use and old in dying and old in offsets:
                offsets[new] = offsets[old]
                dying.remove(old)
        for buffer in buffers:
            if buffer not in offsets:
                room = pages.room(buffer.nbytes)
                fitting = [gap for gap in gaps if gap[1] - gap[0] >= room] or [gap for gap in gaps if gap[1] == end]
                start, stop = min(fitting, key=lambda gap: gap[1] - gap[0], default=(end, end))
                if fitting:
                    gaps.remove((start, stop))
                if start + room < stop:
                    bisect.insort(gaps, (start + room, stop))
                offsets[buffer], end = start, max(end, start + room)
        for buffer in dict.fromkeys(buffers):
            if buffer in dying:
                _release(gaps, offsets[buffer], offsets[buffer] + pages.room(buffer.nbytes))
    return Arena(offsets, end)


def _overwrites(step: "UnitStep") -> Iterator[tuple[Buffer, Buffer]]:
    """Each buffer that a kernel could write in the place of another, which it reads only at the same address."""
    if not isinstance(step, Kernel) or step.ordered:
        return
    addresses: dict[Buffer, set[Index]] = defaultdict(set)
    for buffer, address in (*(part.args for part in step.loads), *(store[:2] for store in step.stores)):
        addresses[buffer].add(address)
    apart = {part.args[0] for part in loads(step.operands)}
    for new, old in itertools.product(step.writes, step.reads):
        alike = (new.numel, new.dtype) == (old.numel, old.dtype) and old not in apart and old not in step.writes
        if alike and len(addresses[new]) == 1 and addresses[new] == addresses[old]:
            yield new, old


def _release(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    position = bisect.bisect(gaps, (start, stop))
    if position < len(gaps) and gaps[position][0] == stop:
        stop = gaps.pop(position)[1]
    if position and gaps[position - 1][1] == start:
        position -= 1
        start = gaps.pop(position)[0]
    gaps.insert(position, (start, stop))


def waits(steps: Sequence["UnitStep"], shared: Sequence[bool], offsets: dict[Buffer, int]) -> list[bool]:
    """For each step, whether the threads must first meet. Steps that are not `shared` all run on the first thread."""

    def overlap(one: Buffer, other: Buffer) -> bool:
        if one not in offsets or other not in offsets:
            return one is other
        return offsets[one] < offsets[other] + other.nbytes and offsets[other] < offsets[one] + one.nbytes

    result = []
    # The reads and writes since the threads last met: of the first thread alone, and of all.
    pending: tuple[list[tuple[list[Buffer], list[Buffer]]], ...] = ([], [])
    for step, by_all in zip(steps, shared, strict=True):
        reads, writes = step.reads, step.writes
        earlier = pending[0] + pending[1] if by_all else pending[1]
        wait = len(earlier) > 32 or any(
            any(overlap(a, b) for a in wrote for b in (*reads, *writes))
            or any(overlap(a, b) for a in read for b in writes)
            for read, wrote in earlier
        )
        if wait:
            pending = ([], [])
        pending[by_all].append((reads, writes))
        result.append(wait)
    return result
