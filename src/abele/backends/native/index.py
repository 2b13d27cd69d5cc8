"""Integer expressions over loop variables: the addresses that kernels read and write.

An `Index` is a sum of atoms with integer coefficients. A remainder is written `x - m * (x // m)`, so splitting an
axis and joining it again cancels by ordinary arithmetic.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abele.backends.native.scalar import Scalar


class Var:
    """A loop variable that runs from 0 to `size - 1`."""

    __slots__ = ("size", "vars")

    def __init__(self, size: int) -> None:
        self.size = size
        self.vars = frozenset((self,))

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.size - 1


@dataclass(frozen=True)
class Quotient:
    """`inner // divisor`, rounded down."""

    inner: "Index"
    divisor: int

    @property
    def vars(self) -> frozenset[Var]:
        return self.inner.vars

    @property
    def bounds(self) -> tuple[int, int]:
        low, high = self.inner.bounds
        return low // self.divisor, high // self.divisor


@dataclass(frozen=True)
class Clamped:
    """An `Index`, or an integer `Scalar` read at run time, held within `0 .. size - 1` so it is safe to follow."""

    inner: Any
    size: int

    @property
    def vars(self) -> frozenset[Var]:
        return self.inner.vars

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.size - 1


Atom = Var | Quotient | Clamped
_NO_VARS: frozenset[Var] = frozenset()


class Index:
    __slots__ = ("terms", "offset", "vars", "_tangled", "_hash", "_operands")

    def __init__(self, terms: Mapping[Atom, int] | None = None, offset: int = 0) -> None:
        self.terms: dict[Atom, int] = {}
        self.offset = offset
        variables = tangled = _NO_VARS
        for atom, factor in terms.items() if terms else ():
            if factor:
                self.terms[atom] = factor
                variables = variables | atom.vars if variables else atom.vars
                if type(atom) is not Var:
                    tangled = tangled | atom.vars
        self.vars = variables
        #: The variables within its quotients and clamps.
        self._tangled = tangled
        self._hash: int | None = None
        self._operands: tuple[Scalar, ...] | None = None

    @classmethod
    def of(cls, value: "Index | Atom | int") -> "Index":
        if isinstance(value, Index):
            return value
        if isinstance(value, int):
            return cls(None, value)
        low, high = value.bounds
        return cls(None, low) if low == high else cls({value: 1})

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.offset))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __add__(self, other: "Index | int") -> "Index":
        return Index(self.terms, self.offset + other) if isinstance(other, int) else dot((self, other), (1, 1))

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        return self if factor == 1 else dot((self,), (factor,))

    def __mod__(self, divisor: int) -> "Index":
        return self - self // divisor * divisor

    def __floordiv__(self, divisor: int) -> "Index":
        if divisor == 1:
            return self
        whole, rest = self._divide(divisor)
        low, high = rest.bounds
        if low // divisor == high // divisor:
            return whole + low // divisor
        # (g * a + r) // (g * d) is a // d when 0 <= r < g.
        for common in sorted({math.gcd(factor, divisor) for factor in rest.terms.values()} - {1}, reverse=True):
            coarse, fine = rest._divide(common)
            low, high = fine.bounds
            if low // common == high // common:
                return whole + (coarse + low // common) // (divisor // common)
        if len(rest.terms) == 1:
            ((atom, factor),) = rest.terms.items()
            if factor == 1 and isinstance(atom, Quotient):
                return whole + (atom.inner + rest.offset * atom.divisor) // (atom.divisor * divisor)
        return whole + Index({Quotient(rest, divisor): 1})

    def _divide(self, divisor: int) -> tuple["Index", "Index"]:
        """`whole` and `rest` such that this is `whole * divisor + rest`."""
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        rest = {atom: factor for atom, factor in self.terms.items() if factor % divisor}
        return Index(whole, self.offset // divisor), Index(rest, self.offset % divisor)

    def clamp(self, size: int) -> "Index":
        low, high = self.bounds
        return self if low >= 0 and high < size else Index.of(Clamped(self, size))

    @property
    def bounds(self) -> tuple[int, int]:
        low = high = self.offset
        for atom, factor in self.terms.items():
            first, last = atom.bounds
            first, last = factor * first, factor * last
            low, high = (low + first, high + last) if first < last else (low + last, high + first)
        return low, high

    def stride(self, var: Var) -> int | None:
        """How far one step of `var` moves this index, or `None` if that is not constant."""
        return None if var in self._tangled else self.terms.get(var, 0)

    def substitute(
        self, values: Mapping[Var, "Index"], inside: Callable[["Scalar"], "Scalar"] | None = None
    ) -> "Index":
        """Replace variables. `inside` rewrites the scalars that are read at run time."""
        parts = []
        for atom in self.terms:
            if isinstance(atom, Var):
                parts.append(values.get(atom) or Index({atom: 1}))
            elif isinstance(atom, Quotient):
                parts.append(atom.inner.substitute(values, inside) // atom.divisor)
            elif isinstance(atom.inner, Index):
                parts.append(atom.inner.substitute(values, inside).clamp(atom.size))
            else:
                parts.append(Index.of(Clamped(inside(atom.inner) if inside else atom.inner, atom.size)))
        return dot(parts, self.terms.values(), self.offset)

    def evaluate(self, values: Mapping[Var, int]) -> int:
        """The value at one point. Missing variables, and scalars read at run time, count as 0."""
        total = self.offset
        for atom, factor in self.terms.items():
            if isinstance(atom, Var):
                total += factor * values.get(atom, 0)
            elif isinstance(atom, Quotient):
                total += factor * (atom.inner.evaluate(values) // atom.divisor)
            elif isinstance(atom.inner, Index):
                total += factor * min(max(atom.inner.evaluate(values), 0), atom.size - 1)
        return total

    @property
    def operands(self) -> tuple["Scalar", ...]:
        """The scalars that it reads at run time."""
        if self._operands is None:
            clamped = (atom.inner for atom in self.atoms() if isinstance(atom, Clamped))
            self._operands = tuple(inner for inner in clamped if not isinstance(inner, Index))
        return self._operands

    def atoms(self) -> Iterable[Atom]:
        """Every atom, those nested in others too."""
        for atom in self.terms:
            yield atom
            if not isinstance(atom, Var) and isinstance(atom.inner, Index):
                yield from atom.inner.atoms()


ZERO = Index()


def dot(indices: Iterable[Index], factors: Iterable[int], offset: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    for index, scale in zip(indices, factors, strict=True):
        offset += index.offset * scale
        for atom, factor in index.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * scale
    return Index(terms, offset)


def strides_of(shape: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
    """The strides of a dense tensor whose axes lie in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return strides


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    return dot(index, strides_of(shape))


def unflatten(flat: Index, shape: Sequence[int]) -> list[Index]:
    """The inverse of `flatten`, for a `flat` that is in range."""
    index, outer = [], ZERO
    for size, stride in zip(shape, strides_of(shape), strict=True):
        here = flat // stride if size > 1 else outer
        index.append(here - outer * size)
        outer = here
    return index


def loop_over(shape: Iterable[int]) -> tuple[list[Var], list[Index]]:
    """A fresh variable for each axis, and the index that they make. An axis of 1 has index 0."""
    variables = [Var(size) for size in shape]
    return variables, [Index.of(var) for var in variables]
