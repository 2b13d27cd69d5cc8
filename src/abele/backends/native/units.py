"""A routine as steps with their memory planned. The body of a loop or a branch is one too, within its caller's."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from abele.backends.native import memory
from abele.backends.native.feeding import feed
from abele.backends.native.fuse import fuse
from abele.backends.native.kernel import Dense, HostCall, Kernel, Step
from abele.backends.native.lowering import lower
from abele.backends.native.scalar import Buffer
from abele.backends.native.schedule import schedule
from abele.backends.native.target import Target
from abele.backends.native.tiling import tile_products
from abele.ir import Routine, TensorSpec, spec_of
from abele.ops.loops import run_loop
from abele.ops.regions import REGIONS, LoopCall, always_goes_on, expected_runs

#: A unit's blocks of memory: scratch, what is kept from the set-up, and what the set-up alone needs.
SCRATCH, KEPT, SET_UP = range(3)


class Unit:
    def __init__(
        self,
        routine: Routine,
        streamed: Collection[str],
        frozen: Collection[str],
        target: Target,
        fuses: bool,
        nested: bool = False,
    ) -> None:
        """What follows from constants and `frozen` slots alone goes to `set_up`. A unit that is not `nested` changes
        its other slots only if it does not raise."""
        lowered = lower(routine, streamed, frozen)
        self.routine, self.slots = routine, lowered.slots
        steps = schedule(lowered, target, undoable=not nested)
        steps = tile_products(feed(fuse(steps, target), target) if fuses else steps, target)
        # Fusing again folds the copies that tiling adds into the kernels that make their sources.
        steps = fuse(steps, target) if fuses else steps
        self.steps = [part for step in steps for part in _expanded(step, target, fuses)]
        self.set_up, self.main = ([step for step in self.steps if step.frozen is once] for once in (True, False))
        kept = {buffer for step in self.main for buffer in step.reads if buffer.kind == "scratch" and buffer.frozen}
        self.arenas = [
            memory.plan(self.main, lambda buffer: buffer.kind == "scratch" and buffer not in kept),
            memory.plan(self.main, kept.__contains__, reuse=False),
            memory.plan(self.set_up, lambda buffer: buffer.kind == "scratch" and buffer not in kept),
        ]

    def kernels(self, runs: float = 1) -> Iterator[tuple[Kernel, float]]:
        """With those of its regions, and about how often each runs."""
        for step in self.steps:
            if isinstance(step, Kernel):
                yield step, runs
            elif isinstance(step, Loop | Choice):
                for body in step.bodies:
                    yield from body.unit.kernels(0 if step.frozen else runs * expected_runs(step.node))


@dataclass(eq=False)
class Body:
    """A unit, and where its slots and its blocks of memory lie in its caller's."""

    unit: Unit
    slots: dict[str, Dense]
    blocks: dict[int, Buffer]


@dataclass(eq=False)
class Region:
    """A step that runs other units. As it is, it runs their set-up."""

    node: fx.Node
    bodies: list[Body]
    reads: list[Buffer]
    writes: list[Buffer]
    frozen: bool


@dataclass(eq=False)
class Choice(Region):
    condition: Dense


@dataclass(eq=False)
class Loop(Region):
    count: Dense
    #: Where the number of trips so far is kept.
    done: Dense
    #: The first value and the place of the condition, if there is one, and of each carried tensor.
    condition: tuple[Dense, Dense] | None
    carried: list[tuple[Dense, Dense]]
    #: The tensor that each slot's values are stacked in.
    items: dict[str, Dense] = field(default_factory=dict)


#: What a unit runs.
UnitStep = Step | Region


def _expanded(step: Step, target: Target, fuses: bool) -> Sequence[UnitStep]:
    if not isinstance(step, HostCall) or not step.node or step.node.target not in REGIONS:
        return [step]
    specs = spec_of(step.node)
    results = [step.results.get((index,)) or _scratch(spec, step.frozen) for index, spec in enumerate(specs)]
    main = (_loop if step.node.target is run_loop else _choice)(step, step.node, results, target, fuses)
    main.writes += [result.buffer for result in results]
    steps = []
    for body in main.bodies:
        unit = body.unit
        needed = {buffer.source for step in unit.set_up for buffer in step.reads if buffer.kind == "state"}
        sources = {slot: dense for slot, dense in body.slots.items() if slot in needed}
        once = all(dense.buffer.frozen for dense in sources.values())
        body.blocks = {SCRATCH: _block(unit, SCRATCH, step.frozen), KEPT: _block(unit, KEPT, once)}
        main.writes.append(body.blocks[SCRATCH])
        if unit.set_up:
            blocks = {KEPT: body.blocks[KEPT], SET_UP: _block(unit, SET_UP, once)}
            reads = [dense.buffer for dense in sources.values()]
            steps.append(Region(step.node, [Body(unit, sources, blocks)], reads, list(blocks.values()), once))
            main.reads.append(body.blocks[KEPT])
        else:
            del body.blocks[KEPT]
    return [*steps, main]


def _scratch(spec: TensorSpec, frozen: bool) -> Dense:
    return Dense(Buffer(spec.numel, spec.dtype, frozen=frozen), spec.shape)


def _block(unit: Unit, which: int, frozen: bool) -> Buffer:
    return Buffer(-(-unit.arenas[which].size // 4), torch.float32, frozen=frozen)


def _choice(step: HostCall, node: fx.Node, results: list[Dense], target: Target, fuses: bool) -> Region:
    (condition, *routines, operands), bodies = step.arguments[0], []
    for routine in routines:
        slots = dict(zip((*routine.reads, *routine.writes), (*operands, *results), strict=True))
        frozen = [slot for slot in routine.reads if slots[slot].buffer.frozen]
        bodies.append(Body(Unit(routine, routine.writes, frozen, target, fuses, True), slots, {}))
    return Choice(node, bodies, list(step.reads), [], step.frozen, condition)


def _loop(step: HostCall, node: fx.Node, results: list[Dense], target: Target, fuses: bool) -> Region:
    """The carried values are state of the body's, which it changes where the loop's results lie."""
    loop, (done, *rest) = LoopCall[Dense](*step.arguments[0]), results
    carried, stacked = rest[: len(loop.carried)], rest[len(loop.carried) :]
    body = loop.body.copy()
    goes, *names = body.writes
    items = dict(zip(names[len(carried) :], stacked, strict=True))
    writes = dict(zip((goes, *loop.carried_slots, *items), body.write_nodes.values(), strict=True))
    slots = dict(zip(body.reads, (done, *carried, *loop.constants), strict=True)) | items
    condition = None
    if always_goes_on(node):
        del writes[goes]
    else:
        slots[goes] = _scratch(TensorSpec((), torch.bool), step.frozen)
        condition = (loop.go, slots[goes])
    body.set_writes(writes)
    bodies = [Body(Unit(body, list(items), loop.constant_slots, target, fuses, True), slots, {})]
    own = [condition[1].buffer] if condition else []
    pairs = list(zip(loop.carried, carried, strict=True))
    return Loop(node, bodies, list(step.reads), own, step.frozen, loop.limit, done, condition, pairs, items)
