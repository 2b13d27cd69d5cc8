"""Joins graphs into batches, pads those to fixed sizes, and lays micro-batches end to end."""

import copy
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.loader import dataloader

from abele.capture.structure import Mismatch, match
from abele.frontends.geometric.arguments import PyGArgsParser, is_text, stores_of
from abele.frontends.geometric.options import FixedSizeOptions, Kind, Size, edge_counts, node_counts

Keys = Sequence[str] | None
Counts = dict[Kind, int]
_COUNTS = {"nodes": node_counts, "edges": edge_counts}


def make_exclude_keys(include_keys: Sequence[str], data: BaseData) -> tuple[str, ...]:
    """The names of the attributes of `data` that are not among `include_keys`."""
    names = dict.fromkeys(key for store in data.stores for key in store)
    return tuple(name for name in names if name not in set(include_keys))


class Collater(dataloader.Collater):
    """PyTorch Geometric's collater, which here needs no dataset."""

    def __init__(self, follow_batch: Keys = None, exclude_keys: Keys = None) -> None:
        super().__init__((), follow_batch or [], exclude_keys or [])


class FixedSizeCollater(Collater):
    """Makes a `Batch` of exactly the sizes in `fixed_size_options`, by adding graphs of padding.

    Their edges are loops on their own nodes, so no message reaches a real node. With `add_masks_to_batch`,
    `graphs_mask`, `nodes_mask` and `edges_mask` are true for what is real. A batch that is too large raises a
    `RuntimeError`, unless `trim_nodes` or `trim_edges` allows the excess to be removed at random.
    """

    #: Whether trimming is a loader's default rather than the user's choice.
    warns_of_trimming = False

    def __init__(
        self,
        fixed_size_options: FixedSizeOptions,
        add_masks_to_batch: bool | None = False,
        trim_nodes: bool | None = False,
        trim_edges: bool | None = False,
        follow_batch: Keys = None,
        exclude_keys: Keys = None,
    ) -> None:
        super().__init__(follow_batch, exclude_keys)
        self.opts, self.add_masks_to_batch = fixed_size_options, add_masks_to_batch
        self.trim_nodes, self.trim_edges = trim_nodes, trim_edges
        self._levels: dict[tuple[object, str], list[str]] = {}

    def __call__(self, data_list: list[BaseData], seeds: Counts | None = None) -> BaseData:
        """Trimming spares the first `seeds` nodes of each type."""
        if not isinstance(data_list, list):
            raise TypeError(f"Expected list, got {type(data_list).__name__}.")
        if isinstance(data_list[0], HeteroData):
            self.opts.to_hetero(*data_list[0].metadata())
        real, spare = len(data_list), self.opts.num_graphs - len(data_list)
        if spare < 0:
            raise RuntimeError(
                f"The maximum number of graphs requested doesn't allocate enough room for {real} graphs and one of "
                f"padding. FixedSizeOptions has num_graphs={self.opts.num_graphs}: raise it to {real + 1}."
            )
        levels = self._levels_of(data_list)
        graphs = self._trimmed(data_list, seeds or {}, bool(spare))
        nodes, edges = self._free("nodes", graphs), self._free("edges", graphs)
        self._check_room(nodes, edges, real)
        batch = super().__call__([*graphs, *self._padding(graphs[0], levels, nodes, edges, spare)])
        if self.add_masks_to_batch:
            stores = stores_of(batch)
            stores[None]["graphs_mask"] = torch.arange(real + spare) < real
            for what, free in (("nodes", nodes), ("edges", edges)):
                for kind, count in free.items():
                    limit = self._limit(what, kind)
                    stores[kind][f"{what}_mask"] = torch.arange(limit) < limit - count
        return batch

    def _limit(self, what: str, kind: object) -> int:
        size: Size = getattr(self.opts, f"num_{what}")
        if not isinstance(size, dict):
            return size
        assert kind in size, f"The graphs have {what} of type {kind}, for which FixedSizeOptions has no `num_{what}`."
        return size[kind]

    def _free(self, what: str, graphs: list[BaseData]) -> Counts:
        used: Counter[object] = Counter()
        for graph in graphs:
            used.update(_COUNTS[what](graph))
        return {kind: self._limit(what, kind) - count for kind, count in used.items()}

    def _check_room(self, nodes: Counts, edges: Counts, real: int) -> None:
        for what, free in (("nodes", nodes), ("edges", edges)):
            for kind, count in free.items():
                if count < 0:
                    limit = self._limit(what, kind)
                    raise RuntimeError(
                        f"The fixed sizes given don't allocate enough space for the number of {kind or 'batched'} "
                        f"{what}: {real} graph(s) have {limit - count}, and FixedSizeOptions has num_{what}={limit}. "
                        f"Raise it, or allow the excess to be removed with over_size_strategy (`trim_{what}` of a "
                        "collater)."
                    )
        if real == self.opts.num_graphs and any((*nodes.values(), *edges.values())):
            raise RuntimeError(
                f"Requested to pad a batch to {real} graphs, but all {real} are real, so none is left to hold the "
                "padding. Raise num_graphs in FixedSizeOptions."
            )
        if any(count and not nodes[end] for kind, count in edges.items() for end in _ends(kind)):
            warnings.warn(
                "A batch has exactly num_nodes nodes, which leaves none for its padding edges. They point past the "
                "last node, and a model that follows them raises an error. Raise num_nodes in FixedSizeOptions by 1.",
                stacklevel=3,
            )

    # Trimming

    def _trimmed(self, graphs: list[BaseData], seeds: Counts, pads: bool) -> list[BaseData]:
        given = graphs
        if self.trim_nodes:
            is_exact = not any((*self._free("nodes", graphs).values(), *self._free("edges", graphs).values()))
            graphs = self._prune_nodes(graphs, seeds, reserve=int(pads and not is_exact))
        if self.trim_edges:
            graphs = self._prune_edges(graphs)
        if graphs is not given and self.warns_of_trimming:
            warnings.warn(
                f"A batch exceeds num_nodes={self.opts.num_nodes} or num_edges={self.opts.num_edges} of its "
                "FixedSizeOptions, so nodes or edges were removed at random. Raise those, or pass over_size_strategy.",
                stacklevel=3,
            )
        return graphs

    def _prune_nodes(self, graphs: list[BaseData], seeds: Counts | None = None, reserve: int = 0) -> list[BaseData]:
        """`reserve` nodes are left free for the padding edges."""
        kept = {}
        for kind, free in self._free("nodes", graphs).items():
            if free < reserve:
                limit, spared = self._limit("nodes", kind), (seeds or {}).get(kind, 0)
                least = max(len(graphs), spared)
                if limit < least:
                    raise RuntimeError(
                        f"The number of nodes to trim to ({limit}) is less than the {least} that must stay, one for "
                        "each graph or seed. Raise num_nodes in FixedSizeOptions."
                    )
                kept[kind] = _survivors([node_counts(g)[kind] for g in graphs], max(limit - reserve, least), spared)
        return _subgraphs(graphs, kept, "subgraph")

    def _prune_edges(self, graphs: list[BaseData]) -> list[BaseData]:
        kept = {
            kind: _survivors([edge_counts(graph)[kind] for graph in graphs], self._limit("edges", kind))
            for kind, free in self._free("edges", graphs).items()
            if free < 0
        }
        return _subgraphs(graphs, kept, "edge_subgraph")

    # Padding

    def _levels_of(self, graphs: list[BaseData]) -> dict[tuple[object, str], str]:
        """Whether each tensor has a row for each node or each edge, or belongs to its graph as a whole."""
        stores = [stores_of(graph) for graph in graphs]
        counts = {what: [count(graph) for graph in graphs] for what, count in _COUNTS.items()}
        for kind, store in stores[0].items():
            for key, value in store.items():
                if not isinstance(value, torch.Tensor) or key in self.exclude_keys:
                    continue
                if value.layout != torch.strided:
                    raise RuntimeError(f"`{key}` is sparse, and cannot be padded. Use edge_index, or exclude_keys.")
                axis = graphs[0].__cat_dim__(key, value, store)
                lengths = [each[kind][key].shape[axis] if value.dim() and axis is not None else -1 for each in stores]
                fits = [what for what in counts if lengths == [each.get(kind) for each in counts[what]]]
                fits = fits[::-1] if "edge" in key else fits
                if len(set(lengths)) == 1:
                    fits.insert(0 if key == "y" and lengths[0] == 1 else len(fits), "graph")
                # Lengths can agree by chance, so earlier batches have a say.
                self._levels[kind, key] = [what for what in self._levels.get((kind, key), ()) if what in fits] or fits
        return {place: fits[0] for place, fits in self._levels.items() if fits}

    def _padding(
        self, like: BaseData, levels: dict[tuple[object, str], str], nodes: Counts, edges: Counts, count: int
    ) -> list[BaseData]:
        options, graphs = self.opts, [copy.copy(like) for _ in range(count)]
        fills = {"nodes": options.node_pad_value, "edges": options.edge_pad_value, "graph": options.graph_pad_value}
        for position, graph in enumerate(graphs):
            shares = {("nodes", kind): _share(free, count, position) for kind, free in nodes.items()}
            for kind, free in edges.items():
                with_nodes = max(min(count, *(nodes[end] for end in _ends(kind))), 1)
                shares["edges", kind] = _share(free, with_nodes, position)
            for kind, store in stores_of(graph).items():
                for key, value in list(store.items()):
                    if key in ("num_nodes", "num_edges"):
                        store[key] = shares.get((key.removeprefix("num_"), kind), 0)
                    elif not isinstance(value, torch.Tensor):
                        store[key] = options.pad_graph_defaults.get(key, value)
                    else:
                        level, shape = levels.get((kind, key), "graph"), list(value.shape)
                        if level != "graph":
                            shape[like.__cat_dim__(key, value, store)] = shares[level, kind]
                        is_zero = key == "edge_index" or key.endswith("_mask") and value.dtype == torch.bool
                        store[key] = torch.full(shape, 0 if is_zero else fills[level]).to(value)
                if ("nodes", kind) in shares and not store.can_infer_num_nodes:
                    store["num_nodes"] = shares["nodes", kind]
        return graphs


def _ends(edge_type: Kind) -> tuple[Kind, Kind]:
    return (edge_type[0], edge_type[-1]) if isinstance(edge_type, tuple) else (None, None)


def _share(amount: int, parts: int, position: int) -> int:
    return amount // parts + (position < amount % parts) if position < parts else 0


def _survivors(counts: list[int], limit: int, spared: int = 0) -> tuple[torch.Tensor, ...]:
    """A mask for each graph. In all they keep `limit` elements: the first `spared`, one a graph, then any."""
    ranks = torch.rand(sum(counts))
    for part in ranks.split(counts):
        if len(part):
            part[part.argmin()] = -1
    ranks[:spared] = -2
    keep = torch.zeros(len(ranks), dtype=torch.bool)
    keep[ranks.argsort()[:limit]] = True
    return keep.split(counts)


def _subgraphs(graphs: list[BaseData], kept: dict[object, tuple[torch.Tensor, ...]], method: str) -> list[BaseData]:
    if not kept:
        return graphs
    masks = [{kind: each[position] for kind, each in kept.items()} for position in range(len(graphs))]
    return [getattr(graph, method)(mask.get(None, mask)) for graph, mask in zip(graphs, masks, strict=True)]


class CombinedBatchingCollater:
    """Collates each `mini_batch_size` samples with `collater`, and joins the results along their first axes.

    That is what a model with iterations, replicas or accumulation splits again. With `allow_short`, the last
    micro-batch may have fewer samples.
    """

    def __init__(
        self,
        collater: Callable[[list[BaseData]], BaseData],
        mini_batch_size: int | None = None,
        *,
        allow_short: bool = False,
    ) -> None:
        self.collater, self.mini_batch_size, self.allow_short = collater, mini_batch_size, allow_short
        self.parser = PyGArgsParser()

    def __call__(self, batch: list[BaseData]) -> BaseData:
        size = self.mini_batch_size or len(batch)
        assert self.allow_short or len(batch) % size == 0, (
            f"Invalid batch size: {len(batch)} graphs do not make whole micro-batches of {size}."
        )
        parts = [self.collater(batch[start : start + size]) for start in range(0, len(batch), size)]
        if len(parts) == 1:
            return parts[0]
        tensors: list[list[torch.Tensor]] = [[] for _ in parts]
        try:
            for part, found in zip(parts, tensors, strict=True):
                match("batch", self.parser._fixed(parts[0]), self.parser._fixed(part), found)
        except Mismatch as mismatch:
            raise RuntimeError(
                f"The micro-batches of one call must be alike. {mismatch} Use FixedSizeDataLoader, or the Pad "
                "transform, or leave that attribute out with exclude_keys."
            ) from None
        joined = self.parser.reconstruct(parts[0], (torch.cat(column) for column in zip(*tensors, strict=True)))
        stores = [stores_of(part) for part in parts]
        for kind, store in stores_of(joined).items():
            for key, value in stores[0][kind].items():
                if isinstance(value, list) and is_text(value):
                    store[key] = list(itertools.chain.from_iterable(each[kind][key] for each in stores))
        return joined
