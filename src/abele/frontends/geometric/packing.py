"""Fills each batch with as many of the next graphs as fit."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from torch.utils.data import RandomSampler, Sampler, SequentialSampler
from torch_geometric.data.data import BaseData

from abele.frontends.geometric.options import Kind, Size, edge_counts, node_counts, total


class StreamPackingSampler(Sampler[list[int]]):
    """A batch sampler that takes graphs in the order of `base_sampler`, and ends a batch when the next would not fit.

    A limit on nodes or edges is a total, or a `dict` by type. It defaults to that of `max_num_graphs` of the largest
    graphs. A graph that is too large on its own raises a `RuntimeError`, or is left out with `allow_skip_data`.
    """

    #: Whether such a graph gets a batch of its own instead, for a collater to trim.
    passes_large_graphs = False

    def __init__(
        self,
        data_source: Sequence[BaseData],
        max_num_graphs: int,
        max_num_nodes: Size | None = None,
        max_num_edges: Size | None = None,
        base_sampler: Iterable[int] | None = None,
        allow_skip_data: bool | None = False,
    ) -> None:
        if hasattr(base_sampler, "__len__") and len(base_sampler) == 0:  # type: ignore[arg-type]
            raise ValueError("`base_sampler` is empty, so there is nothing to pack.")
        if max_num_graphs is None or max_num_graphs < 1:
            raise ValueError(f"Invalid value for `max_num_graphs` parameter: {max_num_graphs}. It must be at least 1.")
        for name, limit in (("max_num_nodes", max_num_nodes), ("max_num_edges", max_num_edges)):
            if limit is not None and total(limit) < max_num_graphs:
                raise ValueError(f"Invalid value for `{name}` parameter: {limit} is less than `max_num_graphs`.")
        self.data_source, self.max_num_graphs, self.allow_skip_data = data_source, max_num_graphs, allow_skip_data
        self.max_num_nodes = max_num_nodes or max(graph.num_nodes for graph in data_source) * max_num_graphs
        self.max_num_edges = max_num_edges or max(graph.num_edges for graph in data_source) * max_num_graphs
        self.base_sampler = SequentialSampler(data_source) if base_sampler is None else base_sampler
        self._length: int | None = None

    def _fits(self, nodes: Counter[object], edges: Counter[object], spare: int) -> bool:
        """Whether they leave a node and an edge for each of `spare` graphs of padding."""
        for used, limit in ((nodes, self.max_num_nodes), (edges, self.max_num_edges)):
            by_type = limit.items() if isinstance(limit, dict) else ()
            if used.total() + spare > total(limit) or any(used[kind] > most for kind, most in by_type):
                return False
        return True

    def __iter__(self) -> Iterator[list[int]]:
        batch: list[int] = []
        nodes, edges = Counter[Kind](), Counter[Kind]()
        for index in self.base_sampler:
            graph = self.data_source[index]
            own = Counter(node_counts(graph)), Counter(edge_counts(graph))
            spare = self.max_num_graphs - len(batch) - 1
            if batch and not (spare >= 0 and self._fits(nodes + own[0], edges + own[1], spare)):
                yield batch
                batch, nodes, edges = [], Counter(), Counter()
            if self.passes_large_graphs or self._fits(*own, 0):
                batch, nodes, edges = [*batch, index], nodes + own[0], edges + own[1]
            elif not self.allow_skip_data:
                raise RuntimeError(
                    f"The maximum number of graphs, nodes or edges specified is too small to fit in the single sample "
                    f"{index}. It has {graph.num_nodes} nodes and {graph.num_edges} edges, and there is room for "
                    f"{self.max_num_nodes} and {self.max_num_edges}. Raise num_nodes or num_edges, or leave such "
                    "graphs out with OverSizeStrategy.Skip (`allow_skip_data` of a sampler)."
                )
        if batch:
            yield batch

    def __len__(self) -> int:
        if isinstance(self.base_sampler, RandomSampler):
            raise _NoLength("The number of packed batches depends on the shuffle, so it cannot be determined.")
        if self._length is None:
            self._length = sum(1 for _ in self)
        return self._length


class _NoLength(NotImplementedError, TypeError):
    """As a `TypeError`, it lets `list` and `tqdm` go on without a length."""
