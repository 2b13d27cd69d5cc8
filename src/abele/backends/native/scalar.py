"""The value of one element, as an expression. Equal expressions are one object, so shared work is done once."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from abele.backends.native.index import Clamped, Index, Var

#: The type in which each stored type is computed. Tensors of other types are left to PyTorch's kernels.
COMPUTED_AS = {
    **{dtype: dtype for dtype in (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)},
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.int8, torch.uint8, torch.int16), torch.int32),
}
_SAME_SIZE = {torch.float32: torch.int32, torch.float64: torch.int64}
_SAME_SIZE |= {whole: real for real, whole in _SAME_SIZE.items()}


@dataclass(eq=False)
class Buffer:
    """A block of memory. `frozen` scratch is filled once, from constants and frozen slots."""

    numel: int
    dtype: torch.dtype
    kind: Literal["scratch", "state", "stream", "constant"] = "scratch"
    frozen: bool = False
    #: The slot's name, or the constant's value.
    source: Any = None
    #: Whether no element is written twice, so the kernels that fill it may run in any order.
    written_once: bool = True

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


_NO_VARS: frozenset[Var] = frozenset()
_INTERNED: "weakref.WeakValueDictionary[Hashable, Scalar]" = weakref.WeakValueDictionary()


class Scalar:
    """`op` applied to `args`. The leaves are `const`, `index`, `load` and `total`."""

    __slots__ = ("op", "dtype", "args", "operands", "vars", "__weakref__")
    op: str
    dtype: torch.dtype
    args: tuple[Any, ...]
    #: The arguments that are scalars or indices.
    operands: tuple["Scalar | Index", ...]
    vars: frozenset[Var]

    def __new__(cls, op: str, dtype: torch.dtype, *args: Any) -> "Scalar":
        key = (op, dtype, repr(args) if op == "const" else args)
        self = _INTERNED.get(key)
        if self is None:
            self = _INTERNED[key] = super().__new__(cls)
            self.op, self.dtype, self.args = op, dtype, args
            operands, variables = [], _NO_VARS
            for arg in args:
                if (kind := type(arg)) is Scalar or kind is Index:
                    operands.append(arg)
                elif kind is not Var:
                    continue
                variables = variables | arg.vars if variables else arg.vars
            self.operands, self.vars = tuple(operands), variables
        return self

    def to(self, dtype: torch.dtype) -> "Scalar":
        """Convert, and round to `dtype` if it is narrower than the type it is computed in."""
        wide, value = COMPUTED_AS[dtype], self
        if value.op == "const" and (wide.is_floating_point or not value.dtype.is_floating_point):
            value = const(value.args[0], wide)
        elif value.op == "cast" and value.dtype == torch.int64 and value.args[0].dtype == wide == torch.int32:
            value = value.args[0]
        elif value.op == "index" and wide == torch.int32:
            value = Scalar("index", wide, *value.args)
        elif value.dtype != wide:
            value = value.ne(0) if wide == torch.bool else Scalar("cast", wide, value)
        is_held = value.op == "const" and wide == torch.int32 and 0 <= value.args[0] < 128
        return value if wide == dtype or is_held else Scalar("narrow", wide, value, dtype)

    def binary(self, op: str, other: "Operand", result: torch.dtype | None = None) -> "Scalar":
        first, second = _alike(self, other)
        return Scalar(op, result or first.dtype, first, second)

    def unary(self, op: str) -> "Scalar":
        return Scalar(op, self.dtype, self)

    def bits(self) -> "Scalar":
        """A float's bits as an integer, or the reverse."""
        return Scalar("bits", _SAME_SIZE[self.dtype], self)

    def __add__(self, other: "Operand") -> "Scalar":
        return self.binary("or" if self.dtype == torch.bool else "add", other)

    def __mul__(self, other: "Operand") -> "Scalar":
        if isinstance(other, int | float) and other == 1:
            return self
        return self.binary("and" if self.dtype == torch.bool else "mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Operand") -> "Scalar":
        first, second = _alike(self, other)
        return first if second.op == "const" and repr(second.args[0]) in ("0", "0.0") else first.binary("sub", second)

    def __rsub__(self, other: float) -> "Scalar":
        return const(other, self.dtype) - self

    def __truediv__(self, other: "Operand") -> "Scalar":
        return self.binary("div", other)

    def __rtruediv__(self, other: float) -> "Scalar":
        return const(other, self.dtype) / self

    def __neg__(self) -> "Scalar":
        return self.unary("neg")

    def __invert__(self) -> "Scalar":
        return self.unary("not")

    def __and__(self, other: "Operand") -> "Scalar":
        return self.binary("and", other)

    def __or__(self, other: "Operand") -> "Scalar":
        return self.binary("or", other)

    def __xor__(self, other: "Operand") -> "Scalar":
        return self.binary("xor", other)

    def __lt__(self, other: "Operand") -> "Scalar":
        return self._compare("lt", other)

    def __le__(self, other: "Operand") -> "Scalar":
        return self._compare("le", other)

    def __gt__(self, other: "Operand") -> "Scalar":
        return self._compare("gt", other)

    def __ge__(self, other: "Operand") -> "Scalar":
        return self._compare("ge", other)

    def eq(self, other: "Operand") -> "Scalar":
        return self._compare("eq", other)

    def ne(self, other: "Operand") -> "Scalar":
        return self._compare("ne", other)

    def _compare(self, op: str, other: "Operand") -> "Scalar":
        first, second = _alike(self, other)
        if first.dtype == torch.bool:
            first, second = first.to(torch.int32), second.to(torch.int32)
        return Scalar(op, torch.bool, first, second)

    def maximum(self, other: "Operand") -> "Scalar":
        return self.binary("or" if self.dtype == torch.bool else "max", other)

    def minimum(self, other: "Operand") -> "Scalar":
        return self.binary("and" if self.dtype == torch.bool else "min", other)

    def where(self, chosen: "Operand", otherwise: "Operand") -> "Scalar":
        chosen, otherwise = _alike(chosen, otherwise)
        return Scalar("where", chosen.dtype, self, chosen, otherwise)

    def as_index(self, size: int) -> Index:
        return Index.of(Clamped(self, size))

    def __bool__(self) -> bool:
        raise TypeError("A Scalar has no value until its kernel runs.")


#: A number takes the dtype of the scalar that it meets.
Operand = Scalar | float


def _alike(first: Operand, second: Operand) -> tuple[Scalar, Scalar]:
    if not isinstance(first, Scalar):
        assert isinstance(second, Scalar)
        return const(first, second.dtype), second
    if not isinstance(second, Scalar):
        return first, const(second, first.dtype)
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def const(value: float, dtype: torch.dtype) -> Scalar:
    if dtype.is_floating_point:
        value = torch.tensor(value, dtype=torch.float64).to(dtype).item() if dtype != torch.float64 else float(value)
    elif dtype == torch.bool:
        value = bool(value)
    else:
        half = 2 ** (8 * dtype.itemsize - 1)
        value = (int(value) + half) % (2 * half) - half
    return Scalar("const", dtype, value)


def position(index: Index, dtype: torch.dtype = torch.int32) -> Scalar:
    """An index as a number. Positions beyond int32 are for the caller to ask for as int64."""
    return Scalar("index", dtype, index) if index.terms else const(index.offset, dtype)


def load(buffer: Buffer, address: Index) -> Scalar:
    return Scalar("load", COMPUTED_AS[buffer.dtype], buffer, address)


#: Stands for the end of a kernel's reduction or product: what depends on it cannot be computed sooner.
FINISHED = Var(2)


def total(dtype: torch.dtype) -> Scalar:
    """The result of the kernel's reduction or product, at the element being stored."""
    return Scalar("total", dtype, FINISHED)


def walk(roots: Iterable[Scalar | Index]) -> list[Any]:
    """Each scalar and index under `roots`, once, in a fixed order."""
    seen: dict[Scalar | Index, None] = {}
    pending = list(roots)[::-1]
    while pending:
        value = pending.pop()
        if value not in seen:
            seen[value] = None
            pending += value.operands[::-1]
    return list(seen)


def bottom_up(root: Scalar | Index, wanted: Callable[[Scalar | Index], bool]) -> Iterator[Any]:
    """What is `wanted` of `root` and under it, each after its operands. Expressions can be too deep for recursion.

    The caller must stop wanting each value that it is given.
    """
    pending = [(root, iter(root.operands))]
    while pending:
        for operand in pending[-1][1]:
            if wanted(operand):
                pending.append((operand, iter(operand.operands)))
                break
        else:
            yield pending.pop()[0]


def loads(roots: Iterable[Scalar | Index]) -> list[Scalar]:
    return [value for value in walk(roots) if type(value) is Scalar and value.op == "load"]


class Rewriter:
    """Substitutes loop variables in expressions, and replaces loads whose value is at hand."""

    def __init__(self, values: Mapping[Var, Index], known: Mapping[Scalar, Scalar] | None = None) -> None:
        self._values, self._known = values, known or {}
        self._done: dict[object, object] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) not in (Scalar, Index):
            return value
        if (done := self._done.get(value)) is not None:
            return done
        if self._pending(value):
            for part in bottom_up(value, self._pending):
                if isinstance(part, Index):
                    self._done[part] = part.substitute(self._values, self)
                else:
                    new = Scalar(part.op, part.dtype, *map(self, part.args))
                    self._done[part] = self._known.get(new, new)
        return self._done.get(value, value)

    def _pending(self, value: Scalar | Index) -> bool:
        return value not in self._done and bool(self._known or not value.vars.isdisjoint(self._values))
