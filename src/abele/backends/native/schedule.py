"""Decides which tensors reach memory, and in what layout, and writes a step for each."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

import torch

from abele.backends import replay
from abele.backends.native.index import ZERO, Index, Quotient, Var, loop_over, strides_of
from abele.backends.native.kernel import (
    Contraction,
    Dense,
    Guard,
    HostCall,
    Kernel,
    Reduction,
    Step,
    Store,
    Template,
    slope,
    split_loops,
)
from abele.backends.native.lowering import Lowered
from abele.backends.native.overwrite import Overwriting, buffer_of
from abele.backends.native.recompute import Recomputing
from abele.backends.native.scalar import COMPUTED_AS, Buffer, Scalar, load, loads, total, walk
from abele.backends.native.target import Target
from abele.backends.native.tensor import (
    Assembly,
    CallResult,
    Check,
    Delegated,
    Handwritten,
    Map,
    Product,
    Reduce,
    Strided,
    Tensor,
)
from abele.backends.native.tiling import possible_lanes, product_cycles
from abele.ir.trees import map_leaves

#: An expression that inlines more recipes than this is stored, which bounds the size of every kernel.
_MOST_INLINED = 40
#: So is one that has an address with more divisions than this.
_MOST_DIVISIONS = 16


def schedule(lowered: Lowered, target: Target, undoable: bool) -> list[Step]:
    """Steps in an order in which they can run. Slots are written last, from copies; fusion removes most of those.

    A part of a slot may be written sooner. If that must be `undoable`, a journal is kept while a step can still raise.
    """
    roots = [*lowered.effects, *lowered.writes.values()]
    tensors = _reachable(roots)
    overwriting, recomputing = Overwriting(tensors, roots, undoable), Recomputing(tensors, roots, target)
    scheduler = _Scheduler(_shared(tensors, roots), set(lowered.writes.values()), target, recomputing)
    for tensor in tensors:
        if not overwriting.write_in_place(tensor, scheduler):
            scheduler.visit(tensor)
    scheduler.steps += overwriting.journals
    written = {lowered.slots[slot] for slot in lowered.writes}
    copies = {}
    for slot, value in lowered.writes.items():
        buffer = lowered.slots[slot]
        if value.numel and buffer_of(value) is not buffer:
            copies[buffer] = scheduler.dense(value, avoiding=written)
    for buffer, source in copies.items():
        scheduler.copy(source, buffer)
    return scheduler.steps


def _reachable(roots: Sequence[Tensor]) -> list[Tensor]:
    seen, pending = set(roots), list(roots)
    while pending:
        fresh = {source for source in pending.pop().sources if source not in seen}
        seen |= fresh
        pending += fresh
    return sorted(seen, key=lambda tensor: tensor.serial)


def _is_view(tensor: Tensor) -> bool:
    return isinstance(tensor, Map) and tensor.free and tensor.order is None


def _shared(tensors: Sequence[Tensor], roots: Sequence[Tensor]) -> set[Tensor]:
    """The tensors whose elements would be computed more than once if they were not stored."""
    uses = Counter(roots)
    for user in reversed(tensors):
        each = uses[user] if _is_view(user) else 1
        repeats = isinstance(user, Product) and not user.frozen or isinstance(user, Map) and user.repeats
        for source in dict.fromkeys(user.sources):
            uses[source] += each * (2 if repeats or source.frozen and not user.frozen else 1)
            uses[source] = min(uses[source], 2)
    return {tensor for tensor, count in uses.items() if count > 1 and not _is_view(tensor)}


def _divisions(tensor: Tensor) -> int:
    """The most divisions that it takes to write out one of the recipe's addresses."""
    indices = [part for part in walk([tensor.at(loop_over(tensor.shape)[1])]) if isinstance(part, Index)]
    return max((sum(isinstance(atom, Quotient) for atom in index.atoms()) for index in indices), default=0)


def _order_like(values: Sequence[Scalar], variables: Sequence[Var]) -> list[int]:
    """The order of axes, outermost first, of the largest tensor that `values` read. Slots win ties."""
    live = [var for var in variables if var.size > 1]

    def weight(part: Scalar) -> tuple[int, bool]:
        return math.prod(var.size for var in live if var in part.vars), part.args[0].kind == "state"

    order = list(range(len(variables)))
    if candidates := loads(values):
        address = max(candidates, key=weight).args[1]
        moving = [axis for axis in order if variables[axis] in address.vars]
        for axis, replacement in zip(moving, sorted(moving, key=lambda a: -slope(address, variables[a])), strict=True):
            order[axis] = replacement
    return order


def _lying_as(value: Scalar, index: Sequence[Index], strides: Sequence[int], dtype: torch.dtype) -> Strided | None:
    """Where `value` already lies with these strides, if it does."""
    if value.op != "load" or value.args[0].dtype != dtype:
        return None
    place = Strided(value.args[0], strides, value.args[1].offset)
    return place if place.address(index) == value.args[1] else None


def _held_as(dtype: torch.dtype) -> torch.dtype:
    """Scratch holds halves widened, so that products read them in place."""
    return COMPUTED_AS[dtype] if dtype.is_floating_point else dtype


def _live(variables: Sequence[Var]) -> list[Var]:
    return [var for var in variables if var.size > 1]


class _Scheduler:
    def __init__(self, shared: set[Tensor], written: set[Tensor], target: Target, recomputing: Recomputing) -> None:
        self.steps: list[Step] = []
        self._shared, self._written, self._target = shared, written, target
        self._recomputing = recomputing
        self._sizes: dict[Tensor, int] = {}
        #: The recipes that are not stored, and that divide their index or inline one that does.
        self._dividing: set[Tensor] = set()
        self._calls: dict[Tensor, HostCall] = {}
        self._dense: dict[Tensor, Dense] = {}

    def visit(self, tensor: Tensor) -> None:
        match tensor:
            case Map():
                self._map(tensor)
            case Reduce():
                self._reduce(tensor)
            case Product():
                self._product(tensor)
            case Assembly():
                self._assembly(tensor)
            case Handwritten():
                self._handwritten(tensor)
            case Check():
                flags = self.dense(tensor.sources[0])
                line = tensor.node.meta.get("line") if tensor.node else None
                self.steps.append(Guard(flags.buffer, flags.offset, tensor.error, tensor.message, line))
            case Delegated():
                self._call(tensor)
            case CallResult():
                place = self._allocate(tensor, None, tensor.dtype)
                self._calls[tensor.sources[0]].results[tensor.path] = Dense(place.buffer, tensor.shape)

    def _allocate(self, tensor: Tensor, order: Sequence[int] | None, dtype: torch.dtype | None = None) -> Strided:
        buffer = Buffer(tensor.numel, dtype or _held_as(tensor.dtype), frozen=tensor.frozen)
        tensor.place = Strided(buffer, strides_of(tensor.shape, order))
        return tensor.place

    def add(self, tensor: Tensor, kernel: Kernel) -> None:
        recomputed = bool(tensor.node and tensor.node.meta.get("recomputed"))
        kernel = replace(kernel, frozen=tensor.frozen, recomputed=recomputed, node=tensor.node)
        self.steps.append(split_loops(kernel, only_depth=isinstance(kernel.core, Contraction | Template)))

    def _map(self, tensor: Map) -> None:
        size = 1 + sum(self._sizes.get(source, 0) for source in tensor.sources)
        inherits = not self._dividing.isdisjoint(tensor.sources)
        is_kept = tensor in self._shared and not self._recomputing.pays(tensor)
        inlined = tensor.order is None and not is_kept and size <= _MOST_INLINED
        if inlined and not (tensor.divides and inherits and _divisions(tensor) > _MOST_DIVISIONS):
            self._sizes[tensor] = size
            if tensor.divides or inherits:
                self._dividing.add(tensor)
            return
        variables, index = loop_over(tensor.shape)
        value = tensor.at(index)
        order = tensor.order or (None if tensor in self._written else _order_like([value], variables))
        tensor.place = _lying_as(value, index, strides_of(tensor.shape, order), _held_as(tensor.dtype))
        if tensor.place is None:
            place = self._allocate(tensor, order)
            self.add(tensor, Kernel(_live(variables), [Store(place.buffer, place.address(index), value)]))

    def store(self, tensor: Tensor) -> None:
        """Give `tensor` memory of its own now, wherever it lay."""
        variables, index = loop_over(tensor.shape)
        value = tensor.at(index)
        place = self._allocate(tensor, getattr(tensor, "order", None))
        self.add(tensor, Kernel(_live(variables), [Store(place.buffer, place.address(index), value)]))
        self._dense.pop(tensor, None)

    def _reduce(self, tensor: Reduce) -> None:
        variables, index = loop_over(tensor.sources[0].shape)
        value = tensor.sources[0].at(index)
        place = self._allocate(tensor, _order_like([value], variables))
        address = place.address([ZERO if axis in tensor.axes else i for axis, i in enumerate(index)])
        kept = [var for axis, var in enumerate(variables) if axis not in tensor.axes]
        core = Reduction(_live([variables[axis] for axis in tensor.axes]), (value,), tensor.op)
        self.add(tensor, Kernel(_live(kept), [Store(place.buffer, address, total(tensor.dtype))], core))

    def _product(self, tensor: Product) -> None:
        (variables, index), (depth, inner) = loop_over(tensor.shape), loop_over(tensor.depth)
        left, right = tensor.sources
        operands = left.at([*index[:-1], *inner]), right.at([*index[: tensor.batch_axes], *inner, index[-1]])
        core = Contraction(_live(depth), operands, variables[-1])
        kernel = Kernel(_live(variables), [], core)

        def cycles(lane: Var) -> float:
            cycles = product_cycles(kernel, lane, self._target)
            # Turning the result round must pay clearly, since it is likely to cost its users a transposition.
            return cycles if lane is variables[-1] else 1.1 * cycles + 0.4 * tensor.numel

        if packing := tensor.packing:
            core = replace(core, packing=packing, tile=packing.tile(math.prod(tensor.shape[:-1]), self._target))
        lane = core.lane if packing else min(possible_lanes(kernel), key=cycles)
        place = self._allocate(tensor, sorted(range(tensor.ndim), key=lambda axis: variables[axis] is lane))
        store = Store(place.buffer, place.address(index), total(tensor.dtype))
        self.add(tensor, Kernel(kernel.vars, [store], replace(core, lane=lane)))

    def _assembly(self, tensor: Assembly) -> None:
        parts = []
        for piece in tensor.pieces:
            variables, index = loop_over(piece.value.shape)
            parts.append((piece, variables, index, piece.value.at(index)))
        order = tensor.order
        if order is None and not any(piece.lookups for piece in tensor.pieces):
            piece, variables, _, value = max(parts, key=lambda part: (bool(loads([part[3]])), part[0].value.numel))
            if len(_live(variables)) == sum(size > 1 for size in tensor.shape) and len(variables) == tensor.ndim:
                order = _order_like([value], variables)
        place = self._allocate(tensor, order)
        place.buffer.written_once = tensor.disjoint
        for piece, variables, index, value in parts:
            value = value.to(COMPUTED_AS[tensor.dtype])
            store = Store(place.buffer, place.address(piece.target(index)), value, piece.accumulate)
            self.add(tensor, Kernel(_live(variables), [store], ordered=bool(piece.lookups)))

    def _handwritten(self, tensor: Handwritten) -> None:
        loops = [loop_over(source.shape) for source in tensor.sources[: tensor.readers]]
        points = [index for _, index in loops] + [[ZERO] * source.ndim for source in tensor.sources[tensor.readers :]]
        operands = tuple(source.at(index) for source, index in zip(tensor.sources, points, strict=True))
        constants = (each if isinstance(each, str) else str(int(each)) for each in tensor.constants)
        function = f"{tensor.function}<{', '.join(constants)}>"
        parameters, (put, index) = [variables for variables, _ in loops], loop_over(tensor.results[0].shape)
        sizes = tensor.vectors, tensor.tasks, tensor.cycles, tensor.flops
        core = Template(tensor.header, function, operands, parameters, *sizes, put * tensor.puts, tensor.panel)
        places = [(self._allocate(result, None), total(result.dtype)) for result in tensor.results]
        stores = [Store(place.buffer, place.address(index) if core.put else ZERO, value) for place, value in places]
        self.add(tensor, Kernel(_live(core.put), stores, core, ordered=not core.put))

    def _call(self, call: Delegated) -> None:
        assert call.node
        reads = [self.dense(source).buffer for source in call.sources]
        arguments = map_leaves(self.dense, call.arguments, Tensor)
        step = HostCall(replay.kernel_for(call.node), arguments, reads, {}, call.node, call.frozen, call.reason)
        self._calls[call] = step
        self.steps.append(step)

    def dense(self, tensor: Tensor, avoiding: Container[Buffer] = ()) -> Dense:
        """`tensor`, contiguous and in its own type, in a buffer that is not one of `avoiding`."""
        found = self._dense.get(tensor)
        if tensor.dtype not in COMPUTED_AS or not tensor.numel:
            assert tensor.place
            found = Dense(tensor.place.buffer, tensor.shape)
        elif found is None:
            variables, index = loop_over(tensor.shape)
            value, strides = tensor.at(index), strides_of(tensor.shape)
            place = _lying_as(value, index, strides, tensor.dtype)
            if place is None:
                place = Strided(Buffer(tensor.numel, tensor.dtype, frozen=tensor.frozen), strides)
                self.add(tensor, Kernel(_live(variables), [Store(place.buffer, place.address(index), value)]))
            found = self._dense[tensor] = Dense(place.buffer, tensor.shape, place.offset)
        assert found
        if found.buffer in avoiding:
            found = self.copy(found, Buffer(tensor.numel, tensor.dtype))
        return found

    def copy(self, source: Dense, buffer: Buffer) -> Dense:
        result = Dense(buffer, source.shape)
        if buffer.dtype in COMPUTED_AS:
            (var,), (index,) = loop_over([buffer.numel])
            self.steps.append(Kernel(_live([var]), [Store(buffer, index, load(source.buffer, index + source.offset))]))
        else:
            self.steps.append(HostCall(torch.clone, ((source,), {}), [source.buffer], {(): result}))
        return result
