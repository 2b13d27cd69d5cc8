"""Running sums, products and extremes."""

import math

import torch

from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.lowering.shapes import as_rows, from_rows
from abele.backends.native.tensor import Handwritten, Tensor, cast, reshape
from abele.ir import TensorSpec

#: As `Scan` in scans.h.
_SUM, _PRODUCT, _LOG_SUM = range(3)
#: With this many elements after the axis, vectors run across it. A task has at most `_GROUP` of those columns.
_FEWEST_COLUMNS, _GROUP = 4, 64


def scan(x: Tensor, axis: int, op: int = _SUM) -> Tensor:
    axis %= max(x.ndim, 1)
    columns = math.prod(x.shape[axis + 1 :])
    if columns < _FEWEST_COLUMNS or op == _LOG_SUM:
        rows = as_rows(x, axis)
        kernel = Handwritten(
            "scans.h",
            "scan_rows",
            [op, rows.shape[1]],
            vectors=[rows],
            results=[(rows.shape, x.dtype)],
            tasks=rows.shape[0],
            cycles=x.numel * (100 if op == _LOG_SUM else 4),
        )
        return from_rows(kernel.results[0], x.shape, axis)
    slabs = reshape(x, [math.prod(x.shape[:axis]), x.shape[axis], columns])
    kernel = Handwritten(
        "scans.h",
        "scan_columns",
        [op, x.shape[axis], columns, _GROUP],
        vectors=[slabs],
        results=[(x.shape, x.dtype)],
        tasks=slabs.shape[0] * -(-columns // _GROUP),
        cycles=x.numel,
    )
    return kernel.results[0]


def _running(target: object, op: int) -> None:
    @lowers(target)
    def rule(out: TensorSpec, x: Tensor, axis: int, **_: object) -> Tensor:
        require(out.dtype.is_floating_point or (out.dtype != torch.bool and op != _LOG_SUM))
        return scan(cast(x, out.dtype), axis, op)


_running(aten.cumsum.default, _SUM)
_running(aten.cumprod.default, _PRODUCT)
_running(aten.logcumsumexp.default, _LOG_SUM)


def _running_extreme(target: object, largest: bool) -> None:
    @lowers(target)
    def rule(outs: list[TensorSpec], x: Tensor, axis: int) -> list[Tensor]:
        rows = as_rows(cast(x, torch.int32) if x.dtype == torch.bool else x, axis)
        require(rows.shape[1] < 2**31)
        kernel = Handwritten(
            "scans.h",
            "scan_extremes",
            [largest, rows.shape[1]],
            vectors=[rows],
            results=[(rows.shape, rows.dtype), (rows.shape, torch.int32)],
            tasks=rows.shape[0],
            cycles=x.numel * 4,
        )
        return [from_rows(result, x.shape, axis) for result in kernel.results]


_running_extreme(aten.cummax.default, largest=True)
_running_extreme(aten.cummin.default, largest=False)
