"""Writes to a part of a tensor."""

from dataclasses import replace
from typing import Any

from abele.backends.native.index import dot
from abele.backends.native.lowering.registry import RULES, lowers, require
from abele.backends.native.scalar import COMPUTED_AS
from abele.backends.native.tensor import Assembly, Piece, Tensor, cast
from abele.ir import TensorSpec
from abele.ops.parts import write_part
from abele.trace.memory import strided_read, strided_write


@lowers(write_part)
def _write_part(out: TensorSpec, x: Tensor, view: Any, op: Any, *args: Any, own: bool = False, **kwargs: Any) -> Tensor:
    spec = out if view is None else TensorSpec(tuple(view[0]), out.dtype)
    part = x if view is None else RULES[strided_read](spec, x, *view)
    require(op is None or op in RULES, f"there is no rule for {op}")
    result = args[0] if op is None else RULES[op](spec, part, *args, **kwargs)
    # The rule's own result is a copy of the part with one piece written over it.
    if op and isinstance(result, Assembly) and len(result.pieces) == 2 and result.pieces[0].value is part:
        piece = result.pieces[1]
    else:
        piece = None
    if piece is None or (piece.accumulate and COMPUTED_AS[x.dtype] != x.dtype):
        if view is None:
            return result
        piece = RULES[strided_write](out, x, cast(result, x.dtype), *view[1:]).pieces[1]
    elif view is not None:
        within = piece.target
        piece = replace(piece, target=lambda index: [dot(within(index), *view[1:])])
    piece = replace(piece, value=cast(piece.value, x.dtype))
    result = Assembly(x.shape, x.dtype, [Piece(x, lambda index: index), piece], disjoint=False)
    result.overwrites = own
    return result
