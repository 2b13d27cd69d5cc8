"""Asks early for rows that a loop will look up, since the processor cannot guess them."""

from collections.abc import Iterable, Sequence

from abele.backends.native.emit.function import Function
from abele.backends.native.index import ZERO, Index, Var
from abele.backends.native.scalar import Buffer, Rewriter

#: How many steps early.
AHEAD = 8
#: In bytes. A smaller table stays in the core's own cache. The processor follows a longer row by itself.
_SMALLEST_TABLE, _LONGEST_ROW, _LINE = 2**19, 512, 64

Row = tuple[Buffer, Index, int]


def looked_up_rows(accesses: Iterable[Sequence], outer: Sequence[Var]) -> list[Row]:
    """The buffer, start and bytes of each row that one step of the `outer` loops looks up."""
    rows = []
    for buffer, address, *_ in accesses:
        inner = address.vars.difference(outer)
        if address.operands and inner and buffer.nbytes >= _SMALLEST_TABLE:
            strides = {var: address.stride(var) for var in inner}
            if all(stride is not None and stride > 0 for stride in strides.values()):
                length = (Index(strides).bounds[1] + 1) * buffer.dtype.itemsize
                rows += [(buffer, Rewriter(dict.fromkeys(inner, ZERO))(address), length)] * (length <= _LONGEST_ROW)
    return list(dict.fromkeys(rows))


def prefetch(function: Function, rows: Iterable[Row], loops: Sequence[Var], step: str) -> None:
    """Ask for the rows of one step of the flattened `loops`."""
    with function.loop(loops, step, f"{step} + 1"):
        for buffer, start, length in rows:
            first = function.define("char*", f"(char*)({function.pointer(buffer)} + ({function.index(start)}))")
            for offset in [*range(0, length, _LINE), *[length - 1] * bool(length % _LINE)]:
                function.line(f"__builtin_prefetch({first} + {offset});")
