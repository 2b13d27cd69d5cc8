"""The product of a mixture of experts, whose work follows the tokens that each expert is given."""

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.ir import TensorSpec, primitive
from abele.trace.rewrites import aten, rewrites


def _oriented(left: Tensor, right: Tensor, flipped: list[bool]) -> tuple[Tensor, Tensor]:
    return left.transpose(-1, -2) if flipped[0] else left, right.transpose(-1, -2) if flipped[1] else right


def _spec(left: Tensor, right: Tensor, ends: Tensor, flipped: list[bool]) -> TensorSpec:
    groups = ends.shape if left.dim() == right.dim() else ()
    return TensorSpec((*groups, left.shape[-2 + flipped[0]], right.shape[-1 - flipped[1]]), left.dtype)


@primitive(_spec)
def grouped_product(left: Tensor, right: Tensor, ends: Tensor, flipped: list[bool]) -> Tensor:
    """`ends` cuts the rows if `right` has a matrix for each group, the columns if `left` has, and else the depth."""
    result, bounds = left.new_empty(_spec(left, right, ends, flipped).shape), [0, *ends.tolist()]
    left, right = _oriented(left, right, flipped)
    size = len(left) if right.dim() == 3 else right.shape[1] if left.dim() == 3 else len(right)
    if bounds != sorted(bounds) or bounds[-1] > size:
        raise AbeleError(f"The offsets of a grouped product must rise from 0 to at most {size}, and are {bounds[1:]}.")
    for group, part in enumerate(map(slice, bounds, bounds[1:])):
        if right.dim() == 3:
            torch.mm(left[part], right[group], out=result[part])
        elif left.dim() == 3:
            torch.mm(left[group], right[:, part], out=result[:, part])
        else:
            torch.mm(left[:, part], right[part], out=result[group])
    if result.dim() == 2:
        result.narrow(left.dim() - 2, bounds[-1], size - bounds[-1]).zero_()
    return result


@rewrites(aten._grouped_mm.default)
def _grouped_mm(
    recorder: object,
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Torch states the result's shape for bfloat16 alone. An operand is passed as it lies, so that none is copied."""
    ranks = left.dim(), right.dim()
    if bias is not None or out_dtype not in (None, left.dtype) or (offs is None) != (ranks == (3, 3)):
        return NotImplemented
    if offs is None:
        return aten.bmm.default(left, right)
    if not set(ranks) <= {2, 3} or any(len(t) != len(offs) for t in (left, right) if t.dim() == 3):
        return NotImplemented
    flipped = [not operand.is_contiguous() and operand.transpose(-1, -2).is_contiguous() for operand in (left, right)]
    return grouped_product(*_oriented(left, right, flipped), offs, flipped)
