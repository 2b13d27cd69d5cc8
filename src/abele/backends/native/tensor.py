"""Tensors as recipes. Lowering builds a graph of these; the scheduler decides which ever reach memory."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from abele.backends.native.index import ZERO, Index, dot, flatten, strides_of, unflatten
from abele.backends.native.packing import Packing
from abele.backends.native.scalar import COMPUTED_AS, Buffer, Scalar, const, load
from abele.ir.trees import Args, Kwargs

Point = Sequence[Index]
_SERIALS = itertools.count()


def next_serial() -> int:
    return next(_SERIALS)


class Strided(NamedTuple):
    buffer: Buffer
    strides: Sequence[int]
    offset: int = 0

    def address(self, index: Point) -> Index:
        return dot(index, self.strides, self.offset)


class Tensor:
    def __init__(self, shape: Iterable[int], dtype: torch.dtype, sources: Iterable["Tensor"] = ()) -> None:
        self.shape, self.dtype, self.sources = tuple(shape), dtype, tuple(sources)
        self.serial = next_serial()
        #: Whether it follows from constants and frozen slots alone.
        self.frozen: bool = all(source.frozen for source in self.sources)
        #: The node that it was lowered from.
        self.node: fx.Node | None = None
        self.place: Strided | None = None
        #: Axes along which it is known to repeat one value.
        self.constant_along: Sequence[int] = ()
        #: If it holds indices: itself after a check, by the size of the axis and whether they may be negative.
        self.checked: dict[tuple[int, bool], Tensor] = {}
        #: If it is a mask of attention: where each of its rows ends.
        self.reach: Tensor | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def at(self, index: Point) -> Scalar:
        assert self.place, "a tensor is scheduled before its users"
        return load(self.place.buffer, self.place.address(index))


class Stored(Tensor):
    """A slot or a constant."""

    def __init__(self, shape: Iterable[int], buffer: Buffer) -> None:
        super().__init__(shape, buffer.dtype)
        self.place, self.frozen = Strided(buffer, strides_of(self.shape)), buffer.frozen


class Map(Tensor):
    """Each element is a function of its index."""

    def __init__(
        self,
        shape: Iterable[int],
        dtype: torch.dtype,
        sources: Iterable[Tensor],
        compute: Callable[[Point], Scalar],
        *,
        free: bool = False,
        repeats: bool = False,
        divides: bool = False,
        order: Sequence[int] | None = None,
    ) -> None:
        super().__init__(shape, dtype, sources)
        self.compute = compute
        #: Whether it costs nothing to compute again, as with a view.
        self.free = free
        #: Whether it reads its sources' elements more than once.
        self.repeats = repeats
        #: Whether it takes remainders of its index. Each such step in a chain multiplies the length of an address.
        self.divides = divides
        #: If given, it must lie in memory with its axes in this order, outermost first.
        self.order = order

    def at(self, index: Point) -> Scalar:
        return super().at(index) if self.place else self.compute(index).to(COMPUTED_AS[self.dtype])


class Reduce(Tensor):
    """Combines `source` along `axes`, which stay as axes of 1. `op` is `add`, `mul`, `max` or `min`."""

    def __init__(self, source: Tensor, axes: Sequence[int], op: str) -> None:
        shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
        super().__init__(shape, COMPUTED_AS[source.dtype], [source])
        self.axes, self.op = axes, op


class Product(Tensor):
    """The float32 product of `[*batch, *rows, *depth]` and `[*batch, *depth, columns]`, summed over `depth`.

    With a `packing`, the depth counts steps, and the operands name where each starts.
    """

    def __init__(self, left: Tensor, right: Tensor, batch_axes: int, packing: Packing | None = None) -> None:
        self.batch_axes, self.depth, self.packing = batch_axes, right.shape[batch_axes:-1], packing
        shape = [*left.shape[: left.ndim - len(self.depth)], right.shape[-1]]
        super().__init__(shape, packing.total if packing else torch.float32, [left, right])


@dataclass
class Piece:
    """Sends each element of `value` to `target(index)`."""

    value: Tensor
    target: Callable[[Point], Point]
    #: The tensors that `target` reads. With any, targets may coincide, so elements are written one after another.
    lookups: Sequence[Tensor] = ()
    #: How an element is combined with what is there: `add`, `mul`, `max` or `min`. By default it replaces that.
    accumulate: str = ""


class Assembly(Tensor):
    """Put together from pieces, in order."""

    #: Whether its first piece is a whole tensor that nothing needs afterwards, so that it may take its place.
    overwrites = False

    def __init__(
        self,
        shape: Iterable[int],
        dtype: torch.dtype,
        pieces: Sequence[Piece],
        *,
        disjoint: bool,
        order: Sequence[int] | None = None,
    ) -> None:
        super().__init__(shape, dtype, [source for piece in pieces for source in (piece.value, *piece.lookups)])
        self.pieces, self.disjoint, self.order = pieces, disjoint, order
        #: If it is zero but for some boxes: each one's ranges and value.
        self.boxes: list[tuple[Sequence[range], Tensor]] = []


class Handwritten(Tensor):
    """A kernel that no recipe describes: `function<constants...>(begin, end, readers..., results...)` in `emit/`.

    `header` names the files that it needs.
    A reader takes an index along each axis of its source. That of one of `vectors` takes the number of a vector along
    the last axis, whose lanes past the end hold anything, and that of one of `numbers` gives one element. Each result
    is a pointer to contiguous memory, of which tasks must write different parts. One may serve as a workspace.
    So is each of `memory`, which come after the readers.

    If it `puts` its one result, it is given two functions in its place. It calls the first once with the index and the
    value of each vector, and elementwise work on the result is done there. The second fetches what that will touch.

    If it reads its first operand in a `panel` of channels at a time, `function_of_product` can make that operand.
    """

    def __init__(
        self,
        header: str,
        function: str,
        constants: Sequence[int | str],
        *,
        vectors: Sequence[Tensor] = (),
        numbers: Sequence[Tensor] = (),
        memory: Sequence[Tensor] = (),
        results: Sequence[tuple[Sequence[int], torch.dtype]],
        tasks: int,
        cycles: float,
        flops: int = 0,
        puts: bool = False,
        panel: int = 0,
    ) -> None:
        """`cycles` is a rough cost of all the tasks, with vectors of 8 lanes. Results have the types of computing."""
        super().__init__((), torch.bool, [*vectors, *numbers, *(in_memory(x, range(x.ndim)) for x in memory)])
        self.readers, self.puts, self.panel = len(vectors) + len(numbers), puts, panel
        self.header, self.function, self.constants, self.vectors = header, function, constants, len(vectors)
        self.tasks, self.cycles, self.flops = tasks, cycles, flops
        self.results = [Tensor(shape, COMPUTED_AS[dtype], [self]) for shape, dtype in results]


class Check(Tensor):
    """Raises `error(message)` if the one element of `failed` is true."""

    def __init__(self, failed: Tensor, error: type[Exception], message: str) -> None:
        super().__init__((), torch.bool, [failed])
        self.error, self.message, self.frozen = error, message, False


class Delegated(Tensor):
    """A node that is left to its PyTorch kernel or Python function."""

    def __init__(
        self, node: fx.Node, arguments: tuple[Args, Kwargs], sources: Iterable[Tensor], effect: bool, reason: str
    ) -> None:
        super().__init__((), torch.bool, sources)
        self.node, self.arguments, self.effect, self.reason = node, arguments, effect, reason
        self.frozen = self.frozen and not effect


class CallResult(Tensor):
    def __init__(self, shape: Iterable[int], dtype: torch.dtype, call: Delegated, path: tuple[int, ...]) -> None:
        super().__init__(shape, dtype, [call])
        self.path = path


def full(shape: Iterable[int], value: float, dtype: torch.dtype) -> Tensor:
    scalar = const(value, COMPUTED_AS[dtype]).to(dtype)
    return Map(shape, dtype, [], lambda _: scalar, free=True)


def view(source: Tensor, shape: Iterable[int], locate: Callable[[Point], Point], divides: bool = False) -> Tensor:
    """Element `index` is element `locate(index)` of `source`."""
    shape = tuple(shape)
    repeats = math.prod(shape) > source.numel
    return Map(
        shape,
        source.dtype,
        [source],
        lambda index: source.at(locate(index)),
        free=True,
        repeats=repeats,
        divides=divides,
    )


def reshape(source: Tensor, shape: Iterable[int]) -> Tensor:
    shape = tuple(shape)
    if shape == source.shape:
        return source
    # Axes are matched in the smallest groups of equal size, which keeps the arithmetic of the others simple.
    groups, new, old = [], 0, 0
    while new < len(shape) or old < source.ndim:
        new_end, old_end = min(new + 1, len(shape)), min(old + 1, source.ndim)
        while (have := math.prod(shape[new:new_end])) != (need := math.prod(source.shape[old:old_end])):
            new_end, old_end = new_end + (have < need), old_end + (have > need)
        groups.append((slice(new, new_end), source.shape[old:old_end]))
        new, old = new_end, old_end

    def locate(index: Point) -> Point:
        return [i for axes, sizes in groups for i in unflatten(flatten(index[axes], shape[axes]), sizes)]

    return view(source, shape, locate, divides=any(math.prod(sizes) > max(sizes, default=1) for _, sizes in groups))


def permute(source: Tensor, order: Sequence[int]) -> Tensor:
    order = [axis % source.ndim for axis in order]
    inverse = [order.index(axis) for axis in range(source.ndim)]
    return view(source, [source.shape[axis] for axis in order], lambda index: [index[axis] for axis in inverse])


def move_axis(source: Tensor, axis: int, to: int) -> Tensor:
    order = list(range(source.ndim))
    order.insert(to % source.ndim, order.pop(axis))
    return permute(source, order)


def expand(source: Tensor, shape: Iterable[int]) -> Tensor:
    shape = tuple(shape)
    if shape == source.shape:
        return source
    added = len(shape) - source.ndim
    sizes = source.shape
    result = view(source, shape, lambda i: [ZERO if n == 1 else j for j, n in zip(i[added:], sizes, strict=True)])
    result.constant_along = [axis for axis, size in enumerate((1,) * added + sizes) if size < shape[axis]]
    return result


def crop(source: Tensor, ranges: Sequence[range]) -> Tensor:
    return view(source, map(len, ranges), lambda index: within(ranges, index))


def within(ranges: Sequence[range], index: Point) -> list[Index]:
    return [i * span.step + span.start for i, span in zip(index, ranges, strict=True)]


def along(shape: Sequence[int], axis: int, span: range) -> list[range]:
    """The ranges that cover `shape`, but only `span` of one axis."""
    return [span if a == axis % len(shape) else range(size) for a, size in enumerate(shape)]


def in_memory(source: Tensor, order: Sequence[int]) -> Tensor:
    """`source`, lying in memory with its axes in `order`. It is copied only if it does not already."""
    return Map(source.shape, COMPUTED_AS[source.dtype], [source], source.at, order=order)


def pointwise(function: Callable[..., Scalar], *operands: object, dtype: torch.dtype | None = None) -> Tensor:
    """Apply `function` to broadcast elements. Operands that are not tensors are passed as they are.

    The result's type is `dtype`, or else the one in which the first tensor is computed.
    """
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    padded = itertools.zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1)
    shape = [max(sizes) for sizes in padded][::-1]
    spread = [expand(operand, shape) if isinstance(operand, Tensor) else operand for operand in operands]
    return Map(
        shape,
        dtype or COMPUTED_AS[tensors[0].dtype],
        [operand for operand in spread if isinstance(operand, Tensor)],
        lambda index: function(*[x.at(index) if isinstance(x, Tensor) else x for x in spread]),
    )


def cast(source: Tensor, dtype: torch.dtype) -> Tensor:
    if source.dtype == dtype:
        return source
    widens = COMPUTED_AS[source.dtype] == dtype or (source.dtype, dtype) == (torch.int32, torch.int64)
    free = widens or (source.dtype == torch.bool and COMPUTED_AS[dtype] == dtype)
    return Map(source.shape, dtype, [source], lambda index: source.at(index).to(dtype), free=free)


def from_boxes(
    shape: Sequence[int],
    dtype: torch.dtype,
    boxes: Sequence[tuple[Sequence[range], Tensor]],
    fill: float = 0,
    order: Sequence[int] | None = None,
) -> Tensor:
    """Each value in its own box, which no other overlaps, and `fill` elsewhere."""

    def piece(ranges: Sequence[range], value: Tensor | None = None) -> Piece:
        return Piece(value or full(map(len, ranges), fill, dtype), lambda index: within(ranges, index))

    boxes = [(ranges, value) for ranges, value in boxes if value.numel]
    pieces, disjoint = [piece(*box) for box in boxes], True
    if len(boxes) == 1 and all(span.step == 1 for span in boxes[0][0]):
        inner, whole = list(boxes[0][0]), list(map(range, shape))
        for axis, (span, size) in enumerate(zip(inner, shape, strict=True)):
            borders = (border for border in (range(span.start), range(span.stop, size)) if border)
            pieces += [piece([*inner[:axis], border, *whole[axis + 1 :]]) for border in borders]
    elif sum(value.numel for _, value in boxes) < math.prod(shape):
        pieces, disjoint = [piece(list(map(range, shape))), *pieces], False
    result = Assembly(shape, dtype, pieces, disjoint=disjoint, order=order)
    if fill == 0:
        result.boxes = list(boxes)
    return result


def pad(
    source: Tensor, margins: Sequence[tuple[int, int]], fill: float = 0, order: Sequence[int] | None = None
) -> Tensor:
    """Add `(before, after)` elements to each of the last axes. A negative margin removes elements."""
    margins = [(0, 0)] * (source.ndim - len(margins)) + list(margins)
    if any(min(pair) < 0 for pair in margins):
        kept = [range(max(-a, 0), n + min(b, 0)) for (a, b), n in zip(margins, source.shape, strict=True)]
        source, margins = crop(source, kept), [(max(a, 0), max(b, 0)) for a, b in margins]
    if not any(map(any, margins)):
        return in_memory(source, order) if order else source
    box = [range(a, a + n) for (a, _), n in zip(margins, source.shape, strict=True)]
    shape = [span.stop + after for span, (_, after) in zip(box, margins, strict=True)]
    return from_boxes(shape, source.dtype, [(box, source)], fill, order)
