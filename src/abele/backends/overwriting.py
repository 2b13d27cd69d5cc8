"""Lets a replayed op write over a large operand that nothing else needs. New memory costs more than most ops do."""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from abele.ir import TensorSpec, spec_of

aten = torch.ops.aten
_LARGE = 2**16
_IN_PLACE: dict[object, Callable[..., Tensor]] = {
    aten.add.Tensor: Tensor.add_,
    aten.sub.Tensor: Tensor.sub_,
    aten.mul.Tensor: Tensor.mul_,
    aten.div.Tensor: Tensor.div_,
    aten.relu.default: Tensor.relu_,
}
#: The result of each of these has memory of its own, in which no two elements meet.
_FRESH = {
    *_IN_PLACE,
    *(aten.where.self, aten.index_select.default, aten.gather.default, aten.convolution.default),
    *(aten.mm.default, aten.addmm.default, aten.bmm.default),
}


def _is_spare(operand: object, node: fx.Node) -> bool:
    if not isinstance(operand, fx.Node) or operand.target not in _FRESH or len(operand.users) > 1:
        return False
    spec = spec_of(node)
    return spec_of(operand) == spec and spec.numel >= _LARGE and spec.dtype in (torch.float32, torch.float64)


def overwriting(node: fx.Node) -> Callable[..., Tensor] | None:
    if node.target in _IN_PLACE and _is_spare(node.args[0], node):
        return _IN_PLACE[node.target]
    if node.target is aten.mul.Tensor and isinstance(node.args[0], fx.Node) and _is_spare(node.args[1], node):
        return lambda first, second: second.mul_(first)
    if node.target is aten.where.self and _is_spare(node.args[1], node):
        chosen, rows, other = (spec_of(argument) for argument in node.args)  # type: ignore[arg-type]
        is_by_row = len(rows.shape) > 1 and chosen.shape == (rows.shape[0], *[1] * (len(rows.shape) - 1))
        return _fill_other_rows if is_by_row and other == TensorSpec((), rows.dtype) else None
    return None


def _fill_other_rows(chosen: Tensor, rows: Tensor, other: Tensor) -> Tensor:
    if not rows.is_cpu:  # Counting the rows would wait for the device.
        return torch.where(chosen, rows, other)
    return rows.index_fill_(0, (~chosen).flatten().nonzero()[:, 0], other)
