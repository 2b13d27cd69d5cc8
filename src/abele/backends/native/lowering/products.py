"""Matrix products."""

import math
import operator

import torch

from abele.backends.native import target
from abele.backends.native.index import ZERO
from abele.backends.native.lowering.narrow import narrow_product
from abele.backends.native.lowering.reductions import reduce
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.scalar import COMPUTED_AS
from abele.backends.native.tensor import Product, Tensor, cast, move_axis, pointwise, reshape, view
from abele.ir import TensorSpec

#: Types other than float32 have no tuned product here, so beyond this many multiplications PyTorch's is faster.
_FEW_MULTIPLICATIONS = 2**14
_SMALL_RESULT, _LONG_SUM, _SHORTEST_PART, _MOST_PARTS = 2**16, 3072, 512, 16
#: A product with fewer rows is bound by reading its matrix, and a smaller one by the call.
_MANY_ROWS, _MANY_MULTIPLICATIONS = 16, 2**22


def check_precision(dtype: torch.dtype, rows: int, multiplications: int, follows_setting: bool = False) -> None:
    """Leaves a large product to PyTorch if the user asks for bfloat16 and the processor multiplies it."""
    lowered = follows_setting and dtype == torch.float32 and torch.get_float32_matmul_precision() == "medium"
    large = rows >= _MANY_ROWS and multiplications >= _MANY_MULTIPLICATIONS
    quicker = large and (dtype == torch.bfloat16 or lowered) and target.host().bfloat16
    require(not quicker, "PyTorch's kernel uses this processor's bfloat16 instructions")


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
    if math.prod(shape) <= _SMALL_RESULT and math.prod(batch) < _MOST_PARTS and math.prod(depth) >= _LONG_SUM:
        most = min(_MOST_PARTS, math.prod(depth) // _SHORTEST_PART)
        if count := next((n for n in range(most, 1, -1) if depth[0] % n == 0 and (n % 2 == 0 or depth[0] % 2)), None):
            cut = (count, depth[0] // count, *depth[1:])
            left = move_axis(reshape(left, [*batch, *rows, *cut]), left.ndim - len(depth), batch_axes)
            parts = Product(left, reshape(right, [*batch, *cut, columns]), batch_axes + 1)
            return reshape(reduce(parts, [batch_axes]), shape)
    return Product(left, right, batch_axes)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return contract(left, right, left.ndim - 2)


@lowers(aten.mm.default, aten.bmm.default)
def _mm(out: TensorSpec, left: Tensor, right: Tensor) -> Tensor:
    require(left.dtype == right.dtype)
    if right.ndim == 2 or right.shape[0] == 1 or 0 in right.constant_along:
        matrix = view(right, right.shape[-2:], lambda index: [ZERO, *index]) if right.ndim == 3 else right
        if product := narrow_product(reshape(left, [math.prod(left.shape[:-1]), left.shape[-1]]), matrix):
            return reshape(product, out.shape)
    check_precision(left.dtype, min(out.shape[-2:]), left.numel * right.shape[-1], follows_setting=True)
    return matmul(left, right)


@lowers(aten.addmm.default, aten.baddbmm.default)
def _addmm(out: TensorSpec, bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    require(bias.dtype == left.dtype and alpha != 0)
    if beta == 0:
        return pointwise(lambda v: v * alpha, _mm(out, left, right))
    return pointwise(lambda v, b: v * alpha + b * beta, _mm(out, left, right), bias)


@lowers(aten._weight_int8pack_mm.default)
def _with_bytes(out: TensorSpec, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    product = _mm(out, cast(x, torch.float32), move_axis(cast(weight, torch.float32), 0, 1))
    return pointwise(operator.mul, product, scales)


@lowers(aten.mv.default, aten.dot.default)
def _mv(out: TensorSpec, left: Tensor, right: Tensor) -> Tensor:
    require(left.dtype == right.dtype)
    return reshape(contract(left, reshape(right, [right.numel, 1])), out.shape)
