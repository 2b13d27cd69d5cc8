"""The steps of a native program: loop nests that store expressions, checks, and calls back to Python."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from abele.backends.native.index import Index, Quotient, Var
from abele.backends.native.packing import Packing
from abele.backends.native.scalar import Buffer, Rewriter, Scalar, loads, walk


class Store(NamedTuple):
    buffer: Buffer
    address: Index
    value: Scalar
    #: The op that combines the value with what is there, if any.
    accumulate: str = ""


@dataclass(frozen=True)
class Reduction:
    vars: list[Var]
    operands: tuple[Scalar]
    op: str


@dataclass(frozen=True)
class Contraction:
    """The sum over `vars` of the product of two operands. Vectors run along `lane`, which only one of them has."""

    vars: list[Var]
    operands: tuple[Scalar, Scalar]
    lane: Var
    #: Once it is tiled: the rows and the vectors of a register tile. The second operand then has the lane.
    tile: tuple[int, int] | None = None
    #: For each operand, whether a task copies its own blocks of it into panels.
    copied: tuple[bool, bool] = (False, False)
    #: If the operands come packed: how. The tile is then known from the start.
    packing: Packing | None = None


@dataclass(frozen=True)
class Template:
    """A call of a handwritten function, which does all of its kernel's work."""

    header: str
    function: str
    operands: tuple[Scalar, ...]
    #: The variables that each operand's reader takes. The first `vectors` readers give vectors along their last.
    #: The operands that are left over are passed as pointers.
    parameters: list[list[Var]]
    vectors: int
    tasks: int
    cycles: float
    flops: int
    #: The variables of the function that runs the stores on a vector. With none, the stores only name the results.
    put: list[Var]
    #: See `Handwritten`.
    panel: int
    vars: list[Var] = field(default_factory=list)


@dataclass(eq=False, frozen=True)
class Kernel:
    """For each point of `vars`: compute `core`, if there is one, then every store's value, then store them all."""

    vars: list[Var]
    stores: list[Store]
    core: Reduction | Contraction | Template | None = None
    #: Whether stores may coincide, so that the points must be visited in order.
    ordered: bool = False
    #: Whether it computes again what the forward pass chose not to keep.
    recomputed: bool = False
    frozen: bool = False
    #: The node that it was first made for.
    node: fx.Node | None = None

    @property
    def points(self) -> int:
        return volume(self.vars)

    @property
    def depth(self) -> list[Var]:
        return self.core.vars if self.core else []

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.core.operands if self.core else ()

    @property
    def stored(self) -> list[Index | Scalar]:
        """The addresses and values of the stores."""
        return [part for store in self.stores for part in (store.address, store.value)]

    @cached_property
    def values(self) -> list[Scalar]:
        """Every scalar that the stores need."""
        return [value for value in walk(self.stored) if isinstance(value, Scalar)]

    @cached_property
    def loads(self) -> list[Scalar]:
        """What the stores read, apart from the core."""
        return [value for value in self.values if value.op == "load"]

    @cached_property
    def reads(self) -> list[Buffer]:
        loaded = [load.args[0] for load in (*loads(self.operands), *self.loads)]
        return list(dict.fromkeys([*loaded, *(store.buffer for store in self.stores if store.accumulate)]))

    @property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    def indices(self) -> list[Index]:
        return [value for value in walk([*self.stored, *self.operands]) if isinstance(value, Index)]

    def substitute(self, values: Mapping[Var, Index], replacing: Mapping[Var, Sequence[Var]]) -> "Kernel":
        """Put `values` for variables, and in the loops `replacing`."""
        rewrite = Rewriter(values)

        def loops(variables: list[Var]) -> list[Var]:
            return [new for var in variables for new in replacing.get(var, [var])]

        core: Any = self.core
        if core:
            core = replace(core, vars=loops(core.vars), operands=tuple(map(rewrite, core.operands)))
        return replace(self, vars=loops(self.vars), stores=rewritten(self.stores, rewrite), core=core)


@dataclass(eq=False)
class Guard:
    """Raises `error(message)` if the int32 at `offset` in `flags` is not zero."""

    flags: Buffer
    offset: int
    error: type[Exception]
    message: str
    #: The user's line, if it is known.
    line: str | None
    frozen: bool = False

    @property
    def reads(self) -> list[Buffer]:
        return [self.flags]

    @property
    def writes(self) -> list[Buffer]:
        return []


class Dense(NamedTuple):
    """A contiguous tensor within a buffer."""

    buffer: Buffer
    shape: tuple[int, ...]
    offset: int = 0


@dataclass(eq=False)
class HostCall:
    """Calls `function` from Python. Its arguments hold a `Dense` for each tensor."""

    function: Callable[..., Any]
    arguments: Any
    reads: list[Buffer]
    #: Where each result goes, by its path through nested lists.
    results: dict[tuple[int, ...], Dense] = field(default_factory=dict)
    node: fx.Node | None = None
    frozen: bool = False
    reason: str = "native code has no such dtype"

    @property
    def writes(self) -> list[Buffer]:
        return [result.buffer for result in self.results.values()]


@dataclass(eq=False)
class Journal:
    """Keeps, up to this step, what some elements of `state` held before they were overwritten, and where they are."""

    state: Buffer
    where: Buffer
    saved: Buffer
    frozen: bool = False

    @property
    def reads(self) -> list[Buffer]:
        return [self.state, self.where, self.saved]

    @property
    def writes(self) -> list[Buffer]:
        return []


Step = Kernel | Guard | HostCall | Journal


def volume(variables: Iterable[Var]) -> int:
    return math.prod(var.size for var in variables)


def rewritten(stores: Iterable[Store], rewrite: Rewriter) -> list[Store]:
    return [store._replace(address=rewrite(store.address), value=rewrite(store.value)) for store in stores]


def is_plain_load(value: Scalar) -> bool:
    return value.op == "load" and value.args[0].dtype == torch.float32


def split_loops(kernel: Kernel, only_depth: bool = False) -> Kernel:
    """Split loops in two wherever that removes a division from an address."""
    while found := _split_point(kernel, kernel.depth if only_depth else [*kernel.vars, *kernel.depth]):
        var, size = found
        outer, inner = Var(var.size // size), Var(size)
        kernel = kernel.substitute({var: Index({outer: size, inner: 1})}, {var: [outer, inner]})
    return kernel


def _split_point(kernel: Kernel, allowed: list[Var]) -> tuple[Var, int] | None:
    for index in kernel.indices():
        for atom in index.atoms():
            if isinstance(atom, Quotient):
                for var, factor in atom.inner.terms.items():
                    size = atom.divisor // math.gcd(factor, atom.divisor)
                    if isinstance(var, Var) and var in allowed and 1 < size < var.size and var.size % size == 0:
                        return var, size
    return None


def join_loops(kernel: Kernel, only_depth: bool = False) -> Kernel:
    """Make one loop of two that every address treats as one."""
    while True:
        indices = kernel.indices()
        groups = [kernel.depth] if only_depth else [kernel.vars, kernel.depth]
        pairs = [
            (outer, inner)
            for group in groups
            for position, outer in enumerate(group)
            for inner in (group[position + 1 : position + 2] if kernel.ordered else group)
            if inner is not outer and all(_nested(index, outer, inner) for index in indices)
        ]
        if not pairs:
            return kernel
        outer, inner = pairs[0]
        both = Var(outer.size * inner.size)
        kernel = kernel.substitute({outer: Index(), inner: Index.of(both)}, {outer: [], inner: [both]})


def _nested(index: Index, outer: Var, inner: Var) -> bool:
    step = index.stride(inner)
    return step is not None and index.stride(outer) == step * inner.size


def slope(address: Index, var: Var) -> float:
    """Roughly how far one step of `var` moves `address`."""
    stride = address.stride(var)
    if stride is not None:
        return abs(stride)
    steps = (n for n in (1, 2, 4, 8, var.size - 1) if n < var.size)
    return next(
        (abs(moved) / n for n in steps if (moved := address.evaluate({var: n}) - address.evaluate({}))), math.inf
    )
