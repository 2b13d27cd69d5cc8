"""Forms of PyTorch Geometric's layers whose shapes do not depend on values. Each is given the original first."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import utils
from torch_geometric.nn import MessagePassing
from torch_geometric.utils.num_nodes import maybe_num_nodes

from abele.adapters.geometric import absent, points
from abele.adapters.geometric.absent import Original
from abele.adapters.geometric.ownership import is_stock
from abele.trace import is_tracing

#: The layers that do nothing with the edges that are left but gather and scatter along them.
_TAKE_ABSENT_EDGES = frozenset(
    """AGNNConv APPNP ARMAConv ChebConv ClusterGCNConv DNAConv EGConv FAConv FeaStConv GATConv GATv2Conv GCN2Conv
    GCNConv LabelPropagation LGConv MixHopConv PDNConv PointNetConv PointTransformerConv PPFConv RGCNConv SGConv
    SSGConv TAGConv""".split()  # noqa: SIM905
)
_HELPERS = ("gcn_norm", "get_laplacian", "__norm__")


def set_aggregation_dim_size(model: torch.nn.Module, dim_size: int) -> None:
    """Make every message-passing layer in `model` aggregate into `dim_size` nodes."""
    for layer in model.modules():
        if isinstance(layer, MessagePassing):
            layer.register_aggregate_forward_pre_hook(_WithSize(dim_size))


@dataclass
class _WithSize:
    dim_size: int

    def __call__(self, layer: MessagePassing, inputs: tuple[Any, ...]) -> dict[str, Any]:
        return inputs[-1] | {"dim_size": self.dim_size}


def _stays_in_a_stock_layer(edge_index: object) -> bool:
    if not is_tracing() or not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
        return False
    frame: Any = sys._getframe()
    while (module := frame.f_globals.get("__name__", "")).startswith(("abele.", "torch_geometric.")):
        # A replaced function keeps its own globals.
        is_ours = module.startswith("abele.") or "_abele_target" in frame.f_code.co_varnames
        if not is_ours and frame.f_code.co_name not in _HELPERS:
            is_known = frame.f_code.co_qualname.partition(".")[0] in _TAKE_ABSENT_EDGES
            return is_known and is_stock(frame.f_locals["self"]) and not frame.f_locals.get("return_attention_weights")
        frame = frame.f_back
    return False


def _without_loops(edge_index: Tensor, edge_attr: Tensor | None) -> tuple[Tensor, Tensor | None]:
    kept = edge_index[0] != edge_index[1]
    if edge_attr is not None:
        edge_attr = edge_attr.where(kept.view(-1, *[1] * (edge_attr.dim() - 1)), 0)
    return absent.only(edge_index, kept), edge_attr


def remove_self_loops(original: Original, edge_index: Tensor, edge_attr: Tensor | None = None) -> object:
    return (_without_loops if _stays_in_a_stock_layer(edge_index) else original)(edge_index, edge_attr)


def add_remaining_self_loops(
    original: Original, edge_index: Tensor, edge_attr: Any = None, fill_value: Any = None, num_nodes: int | None = None
) -> object:
    if not _stays_in_a_stock_layer(edge_index):
        return original(edge_index, edge_attr, fill_value, num_nodes)
    count, (source, target) = maybe_num_nodes(edge_index, num_nodes), edge_index
    edges, values = utils.add_self_loops(*_without_loops(edge_index, edge_attr), fill_value, count)
    if values is not None:
        # A loop that was there keeps its value. The other edges write theirs to a row that is then dropped.
        is_loop = (source == target) & (source != absent.ABSENT)
        places = len(source) + source.where(is_loop, count)
        values = torch.cat([values, values[:1]]).index_put((places,), edge_attr)[:-1]
    return edges, values


def masked_edge_index(original: Original, edge_index: Tensor, edge_mask: Tensor) -> Tensor:
    return (absent.only if _stays_in_a_stock_layer(edge_index) else original)(edge_index, edge_mask)


def relational_conv(original: Original, *args: object, **kwargs: object) -> Tensor:
    """Left to itself, the layer counts the edges of each type to choose a kernel."""
    backend = torch_geometric.backend
    before, backend.use_segment_matmul = backend.use_segment_matmul, False
    try:
        return original(*args, **kwargs)
    finally:
        backend.use_segment_matmul = before


def cluster_gcn_conv(original: Original, self: MessagePassing, x: Tensor, edge_index: Tensor) -> Tensor:
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided or not is_stock(self):
        return original(self, x, edge_index)
    count = x.shape[self.node_dim]
    if self.add_self_loops:
        edge_index, _ = utils.add_self_loops(_without_loops(edge_index, None)[0], num_nodes=count)
    source, target = edge_index
    weights = (1 + self.diag_lambda * (source == target)) / utils.degree(target, count).clamp(min=1)[target]
    return self.lin_out(self.propagate(edge_index, x=x, edge_weight=weights.to(x.dtype))) + self.lin_root(x)


def chebyshev_laplacian(
    original: Original,
    self: object,
    edge_index: Tensor,
    num_nodes: int | None,
    edge_weight: Tensor | None,
    normalization: str | None,
    lambda_max: Tensor | float | None = None,
    dtype: torch.dtype | None = None,
    batch: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """2 L / lambda_max - I."""
    edge_index, weights = utils.get_laplacian(edge_index, edge_weight, normalization, dtype, num_nodes)
    source, target = edge_index
    if lambda_max is None:
        lambda_max = 2 * weights.where(source != absent.ABSENT, -torch.inf).max()
    elif batch is not None and isinstance(lambda_max, Tensor) and lambda_max.numel() > 1:
        lambda_max = lambda_max[batch[source]]
    weights = 2 * weights / lambda_max
    return edge_index, weights.where(weights != torch.inf, 0) - (source == target).to(weights.dtype)


def _chosen(kinds: Tensor, results: list[Tensor]) -> Tensor:
    """For each row, that of the result which its kind numbers."""
    result = results[0]
    for kind, other in enumerate(results[1:], 1):
        result = other.where(kinds[:, None] == kind, result)
    return result


def fingerprint_conv(
    original: Original, self: MessagePassing, x: Tensor, edge_index: Tensor, size: object = None
) -> Tensor:
    if not isinstance(edge_index, Tensor):
        return original(self, x, edge_index, size)
    pair = (x, x) if isinstance(x, Tensor) else x
    sums = self.propagate(edge_index, x=pair, size=size)
    targets = edge_index[int(self.flow == "source_to_target")]
    degrees = utils.degree(targets, sums.shape[self.node_dim], torch.int64).clamp(max=self.max_degree)
    layers = zip(self.lins_l, self.lins_r, strict=True)
    return _chosen(degrees, [near(sums) if pair[1] is None else near(sums) + own(pair[1]) for near, own in layers])


def typed_linear(original: Original, self: Any, x: Tensor, type_vec: Tensor) -> Tensor:
    _require(((type_vec >= 0) & (type_vec < self.num_types)).all(), f"A type is not in 0 to {self.num_types - 1}")
    result = _chosen(type_vec, [x @ weight for weight in self.weight])
    return result if self.bias is None else result + self.bias[type_vec]


def assert_sorted_index(original: Original, self: object, index: Tensor | None) -> None:
    if index is not None:
        _require((index[:-1] <= index[1:]).all(), "The 'index' tensor is not sorted: use data.sort(sort_by_row=False)")


def _require(condition: Tensor, message: str) -> None:
    """Checked each time that the model runs."""
    torch.ops.aten._assert_async.msg(condition, message)


def neighbours(function: Original) -> Original:
    """One of `points` for its namesake. A pass that runs as Python has no need of absent edges."""

    def replacement(original: Original, *args: object, **kwargs: object) -> Tensor:
        edges = function(*args, **kwargs)
        return edges if is_tracing() else edges[:, edges[0] != absent.ABSENT]

    return replacement


@dataclass
class _Graphs:
    """Stands for the `ptr` that a layer makes of `batch` for pyg-lib's kernel, whose length a trace cannot know."""

    batch: Tensor


def pointers(original: Original, index: Tensor) -> _Graphs:
    return _Graphs(index)


def knn_kernel(
    original: Original, x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, k: int, *rest: object
) -> Tensor:
    if isinstance(ptr_x, Tensor) or isinstance(ptr_y, Tensor):
        return original(x, y, ptr_x, ptr_y, k, *rest)
    return neighbours(points.knn)(original, x, y, k, ptr_x and ptr_x.batch, ptr_y and ptr_y.batch, *rest)


def x_conv(original: Original, self: Any, x: Tensor, pos: Tensor, batch: Tensor | None = None) -> Tensor:
    if batch is not None:
        least = self.kernel_size * self.dilation
        sizes = utils.degree(batch, len(batch))[batch]
        _require((sizes >= least).all(), f"XConv needs {least} points in each graph, the padding included")
    return original(self, x, pos, batch)
