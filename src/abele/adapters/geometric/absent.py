"""Edges that are absent from a list of fixed length. Both their ends are -1, and they send no message.

Only an index that derives from one of our own ops can hold one. Any other -1 is the user's mistake, and raises.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch_geometric.nn import aggr, norm

from abele.adapters.geometric.ownership import has_hooks
from abele.errors import AbeleError, Untraceable
from abele.ir import TensorSpec
from abele.torch_compat.autograd import Context
from abele.trace import is_tracing
from abele.trace.api import current_recorder

ABSENT = -1
#: In a node's `meta`: whether its indices may be absent. Without it, that follows from the node's sources.
_MARK = "absent edges"
Original = Callable[..., Any]
#: These call `scatter` and `softmax` and nothing else on their index.
_SCATTERING = (aggr.SumAggregation, aggr.MeanAggregation, aggr.MaxAggregation, aggr.MinAggregation)
#: Modules whose result for one row depends on the other rows.
_ACROSS_ROWS = (
    *(torch.nn.BatchNorm1d, norm.LayerNorm, norm.InstanceNorm, norm.GraphNorm, norm.GraphSizeNorm),
    *(norm.PairNorm, norm.MeanSubtractionNorm, norm.DiffGroupNorm),
)


@dataclass
class _Pass:
    cleanup: contextlib.ExitStack
    #: Whether any op has made such a list.
    any: bool = False


_current: ContextVar[_Pass | None] = ContextVar("absent_edges", default=None)


@contextlib.contextmanager
def tracking() -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_current.reset, _current.set(_Pass(cleanup)))
        yield


def only(edge_index: Tensor, present: Tensor) -> Tensor:
    """`edge_index[:, present]`, without the change of shape."""
    if not may_occur(edge_index):
        edge_index = edge_index.where(edge_index != ABSENT, ABSENT - 1)  # The user's own -1 is still out of range.
    result, this, recorder = edge_index.where(present, ABSENT), _current.get(), current_recorder()
    if this:
        this.any = True
    if recorder:
        recorder.node(result).meta[_MARK] = True
    return result


def may_occur(index: object) -> bool:
    this, recorder = _current.get(), current_recorder()
    if not isinstance(index, Tensor) or index.layout != torch.strided:
        return False
    if not recorder:
        return bool(this and this.any and (index == ABSENT).any())
    pending = [recorder.node(index)]
    seen = set(pending)
    while pending:
        node = pending.pop()
        # The body of a loop or branch cannot see where its inputs come from.
        if node.meta.get(_MARK) or node.op == "placeholder" and recorder.frame.nested and this and this.any:
            return True
        if _MARK in node.meta:
            continue
        sources = {source for source in node.all_input_nodes if source not in seen and _holds_indices(source)}
        seen |= sources
        pending += sources
    return False


def _holds_indices(node: fx.Node) -> bool:
    spec = node.meta.get("spec")
    return not isinstance(spec, TensorSpec) or spec.dtype in (torch.int32, torch.int64)


def _to_spare_row(index: Tensor, size: int) -> Tensor:
    """Absent edges go to one more row. An index that names that row is still out of range."""
    result = torch.where(index == ABSENT, size, index + (index >= size))
    if recorder := current_recorder():
        recorder.node(result).meta[_MARK] = False
    return result


def _along(mask: Tensor, like: Tensor, dim: int) -> Tensor:
    return mask.view(-1, *[1] * (like.dim() - 1 - dim % like.dim()))


def _size(index: Tensor, size: int | None) -> int:
    return int(index.max()) + 1 if size is None else size


class _Sum(torch.autograd.Function):
    """The gradient is a gather that needs no copy with a spare row."""

    @staticmethod
    def forward(context: Context, values: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
        context.index, context.dim = index, dim
        sums = values.new_zeros((*values.shape[:dim], size + 1, *values.shape[dim + 1 :]))
        return sums.index_add(dim, _to_spare_row(index, size), values).narrow(dim, 0, size).clone()

    @staticmethod
    def backward(context: Context, gradient: Tensor) -> object:
        return rows(gradient, context.index, context.dim), None, None, None


def rows(values: Tensor, index: Tensor, dim: int) -> Tensor:
    """Zeros for an absent edge."""
    present = index != ABSENT
    picked = values.index_select(dim, index.where(present, 0))
    return picked.where(_along(present, picked, dim), picked.new_zeros(()))


# What replaces PyTorch Geometric's functions. Each is given the original first.


def scatter(
    original: Original, src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    if not may_occur(index) or index.dim() != 1:
        return original(src, index, dim, dim_size, reduce)
    size = _size(index, dim_size)
    if reduce in ("sum", "add"):
        return _Sum.apply(src, index, dim % src.dim(), size)
    return original(src, _to_spare_row(index, size), dim, size + 1, reduce).narrow(dim, 0, size).clone()


def degree(original: Original, index: Tensor, num_nodes: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    if not may_occur(index):
        return original(index, num_nodes, dtype)
    size = _size(index, num_nodes)
    return original(_to_spare_row(index, size), size + 1, dtype)[:size].clone()


def softmax(
    original: Original, src: Tensor, index: Any = None, ptr: Any = None, num_nodes: int | None = None, dim: int = 0
) -> Tensor:
    if not may_occur(index):
        return original(src, index, ptr, num_nodes, dim)
    size, present = _size(index, num_nodes), _along(index != ABSENT, src, dim)
    return original(src.where(present, 0), _to_spare_row(index, size), None, size + 1, dim).where(present, 0)


def aggregate(
    original: Original,
    self: Any,
    x: Tensor,
    index: Any = None,
    ptr: Tensor | None = None,
    dim_size: int | None = None,
    dim: int = -2,
    **kwargs: object,
) -> object:
    if type(self) in _SCATTERING or not may_occur(index):
        return original(self, x, index, ptr, dim_size, dim, **kwargs)
    for module in filter(_mixes_rows, self.modules()):
        _refuse(module)
    size = _size(index, dim_size)
    result = original(self, x, _to_spare_row(index, size), None, size + 1, dim, **kwargs)
    axis = dim % x.dim()
    return [part.narrow(axis, 0, size) for part in result] if isinstance(result, list) else result.narrow(axis, 0, size)


def gather(original: Original, self: Any, src: Tensor, index: Tensor) -> Tensor:
    if not may_occur(index):
        return original(self, src, index)
    if is_tracing() and has_hooks(self):
        raise Untraceable(f"a hook in {type(self).__name__} would see the absent edges that keep its shapes fixed")
    this = _current.get()
    assert this
    for module in filter(_mixes_rows, self.modules()):
        this.cleanup.callback(_put_back, module, vars(module).get("forward"))
        vars(module)["forward"] = functools.partial(_over_present_rows, module, module.forward, index != ABSENT)
    return rows(src, index, self.node_dim)


def _put_back(module: torch.nn.Module, forward: object) -> None:
    del vars(module)["forward"]
    if forward:
        vars(module)["forward"] = forward


def _mixes_rows(module: object) -> bool:
    if isinstance(module, torch.nn.BatchNorm1d):
        return module.training or module.running_mean is None
    return isinstance(module, _ACROSS_ROWS) and getattr(module, "mode", "") != "node"


def _refuse(module: torch.nn.Module) -> None:
    reason = f"{type(module).__name__} would take its statistics over absent edges too"
    raise Untraceable(reason) if is_tracing() else AbeleError(f"{reason}. Remove the edges that are -1 first.")


def _over_present_rows(module: Any, forward: Original, present: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Batch normalisation of messages, with the statistics of the edges that are there."""
    if len(x) != len(present):
        return forward(x, *args, **kwargs)
    if not isinstance(module, torch.nn.BatchNorm1d) or x.dim() != 2 or module.momentum is None:
        _refuse(module)
    mask, count, wide = present[:, None], present.sum(), x.float()
    mean = wide.where(mask, 0).sum(0) / count
    centred = (wide - mean).where(mask, 0)
    variance = centred.square().sum(0) / count
    if module.training and module.running_mean is not None:
        with torch.no_grad():
            module.running_mean.lerp_(mean.to(module.running_mean), module.momentum)
            module.running_var.lerp_((variance * count / (count - 1)).to(module.running_var), module.momentum)
            module.num_batches_tracked.add_(1)
    result = centred * (variance + module.eps).rsqrt()
    return (result * module.weight + module.bias if module.affine else result).to(x.dtype)
