"""The sizes that batches are padded to, and what to do about graphs that exceed them."""

import enum
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData
from tqdm import tqdm

#: A node's type, an edge's, or None for those of a homogeneous graph.
Kind = Hashable
#: One number, or one for each node or edge type.
Size = int | dict[Kind, int]


class FixedSizeStrategy(enum.Enum):
    """`PadToMax` takes `batch_size - 1` graphs. `StreamPack` takes as many of the next ones as fit."""

    PadToMax = 0
    StreamPack = 1


class OverSizeStrategy(enum.Enum):
    """`Skip` leaves out a graph that stream packing cannot fit. Trimming removes nodes or edges at random."""

    Error = 0
    Skip = 1
    TrimNodes = 2
    TrimEdges = 3
    TrimNodesAndEdges = 4


def node_counts(graph: BaseData) -> dict[Kind, int]:
    """By type. The one type of a homogeneous graph is `None`."""
    if isinstance(graph, HeteroData):
        return {kind: store.num_nodes or 0 for kind, store in graph.node_items()}
    return {None: graph.num_nodes or 0}


def edge_counts(graph: BaseData) -> dict[Kind, int]:
    if isinstance(graph, HeteroData):
        return {kind: store.num_edges for kind, store in graph.edge_items()}
    return {None: graph.num_edges}


def total(size: Size) -> int:
    return sum(size.values()) if isinstance(size, dict) else size


def validate_num_graphs(num_graphs: int) -> None:
    """Raise `ValueError` unless a batch has room for a real graph beside the one that pads it."""
    if num_graphs < 2:
        raise ValueError(f"The number of graphs in the batch must be at least 2, not {num_graphs}: one is the padding.")


class FixedSizeOptions:
    """The numbers of nodes, edges and graphs in a padded batch, the padding included, and the values to pad with.

    `num_edges` defaults to that of a complete graph. `pad_graph_defaults` gives the padding graphs' attributes that are
    not tensors; the others are those of the batch's first graph.
    """

    def __init__(
        self,
        num_nodes: Size,
        num_edges: Size | None = None,
        num_graphs: int = 2,
        node_pad_value: float | None = None,
        edge_pad_value: float | None = None,
        graph_pad_value: float | None = None,
        pad_graph_defaults: dict[str, object] | None = None,
    ) -> None:
        validate_num_graphs(num_graphs)
        self.num_nodes, self.num_graphs = num_nodes, num_graphs
        self.num_edges = num_edges or total(num_nodes) * (total(num_nodes) - 1)
        self.node_pad_value = node_pad_value or 0.0
        self.edge_pad_value = edge_pad_value or 0.0
        self.graph_pad_value = graph_pad_value or 0.0
        self.pad_graph_defaults = pad_graph_defaults or {}

    def is_hetero(self) -> bool:
        return isinstance(self.num_nodes, dict) and isinstance(self.num_edges, dict)

    def to_hetero(self, node_types: Iterable[object], edge_types: Iterable[object]) -> "FixedSizeOptions":
        """Give each type the size that was given for all, in place."""
        if not isinstance(self.num_nodes, dict):
            self.num_nodes = dict.fromkeys(node_types, self.num_nodes)
        if not isinstance(self.num_edges, dict):
            self.num_edges = dict.fromkeys(edge_types, self.num_edges)
        return self

    @property
    def total_num_nodes(self) -> int:
        return total(self.num_nodes)

    @property
    def total_num_edges(self) -> int:
        return total(self.num_edges)

    @classmethod
    def from_dataset(
        cls,
        dataset: Sequence[BaseData],
        batch_size: int,
        sample_limit: int | None = None,
        progress_bar: bool | None = None,
    ) -> "FixedSizeOptions":
        """Sizes that hold any `batch_size - 1` of the graphs. All are measured, whatever `sample_limit` is."""
        validate_num_graphs(batch_size)
        graphs = (dataset[index] for index in tqdm(range(len(dataset)), disable=not progress_bar))
        nodes, edges, _ = _largest(graphs)
        return cls(_room(nodes, batch_size - 1), _room(edges, batch_size - 1), batch_size)

    @classmethod
    def from_loader(cls, loader: Iterable[BaseData], sample_limit: int = 1000) -> "FixedSizeOptions":
        """Sizes that hold each of `sample_limit` batches, drawn over as many epochs as that takes."""
        nodes, edges, graphs = _largest(itertools.islice(_epochs(loader), sample_limit))
        return cls(_room(nodes, 1), _room(edges, 1), graphs + 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


def _epochs(loader: Iterable[BaseData]) -> Iterator[BaseData]:
    while True:
        batch = None
        for batch in loader:
            yield batch
        if batch is None:
            return


def _largest(graphs: Iterable[BaseData]) -> tuple[dict[Kind, int], dict[Kind, int], int]:
    nodes: dict[Kind, int] = {}
    edges: dict[Kind, int] = {}
    count = 0
    for graph in graphs:
        for most, counts in ((nodes, node_counts(graph)), (edges, edge_counts(graph))):
            most |= {kind: max(number, most.get(kind, 0)) for kind, number in counts.items()}
        count = max(count, getattr(graph, "num_graphs", 1))
    if not count:
        raise ValueError("There is no graph to take the sizes from.")
    return nodes, edges, count


def _room(largest: dict[Kind, int], graphs: int) -> Size:
    sizes = {kind: number * graphs + 1 for kind, number in largest.items()}
    return sizes.get(None, sizes)
