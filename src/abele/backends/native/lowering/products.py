"""Matrix products."""

import math
import operator
from typing import Any

import torch

from abele.backends.native.lowering.reductions import reduce
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.scalar import COMPUTED_AS
from abele.backends.native.tensor import Product, Tensor, move_axis, pointwise, reshape
from abele.ir import TensorSpec

#: Types other than float32 have no tuned product here, so beyond this many multiplications PyTorch's is faster.
_FEW_MULTIPLICATIONS = 2**14


def contract(left: Tensor, right: Tensor, batch_axes: int = 0) -> Tensor:
    """Multiply `[*batch, *rows, *depth]` by `[*batch, *depth, columns]`, and sum over `depth`."""
    batch, depth, columns = right.shape[:batch_axes], right.shape[batch_axes:-1], right.shape[-1]
    rows = left.shape[batch_axes : left.ndim - len(depth)]
    shape, tuned = (*batch, *rows, columns), COMPUTED_AS[left.dtype] == torch.float32
    require(left.dtype != torch.bool and (tuned or left.numel * columns <= _FEW_MULTIPLICATIONS))
    # A product with a vector reads each element once, so rearranging the matrix for it would not pay.
    if not tuned or columns == 1 or math.prod(depth) == 1 or (math.prod(rows) == 1 and not right.frozen):
        spread = reshape(left, [*left.shape, 1]), reshape(right, [*batch, *[1] * len(rows), *depth, columns])
        return reshape(reduce(pointwise(operator.mul, *spread), range(left.ndim - len(depth), left.ndim)), shape)
    # A small result of a long sum has too few tiles to share among threads, so the sum is shared.
    if math.prod(shape) <= 1024 and math.prod(depth) >= 4096 and len(depth) > 1 and 1 < depth[0] <= 256:
        parts = contract(move_axis(left, left.ndim - len(depth), batch_axes), right, batch_axes + 1)
        return reshape(reduce(parts, [batch_axes]), shape)
    return Product(left, right, batch_axes)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return contract(left, right, left.ndim - 2)


@lowers(aten.mm.default, aten.bmm.default)
def _mm(out: TensorSpec, left: Tensor, right: Tensor) -> Tensor:
    require(left.dtype == right.dtype)
    return matmul(left, right)


@lowers(aten.addmm.default, aten.baddbmm.default)
def _addmm(out: TensorSpec, bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    require(bias.dtype == left.dtype and alpha != 0)
    if beta == 0:
        return pointwise(lambda v: v * alpha, _mm(out, left, right))
    return pointwise(lambda v, b: v * alpha + b * beta, _mm(out, left, right), bias)


@lowers(aten.mv.default, aten.dot.default)
def _mv(out: TensorSpec, left: Tensor, right: Tensor) -> Tensor:
    require(left.dtype == right.dtype)
    return reshape(contract(left, reshape(right, [right.numel, 1])), out.shape)
