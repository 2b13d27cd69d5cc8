"""Loaders whose batch is one micro-batch. They need no `poptorch.Options`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import RandomSampler
from torch_geometric.data import Data, Dataset, HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.loader import ClusterData, ClusterLoader, NeighborLoader

from abele.frontends.geometric.arguments import stores_of
from abele.frontends.geometric.collate import Collater, FixedSizeCollater, Keys
from abele.frontends.geometric.options import FixedSizeOptions, FixedSizeStrategy, OverSizeStrategy, Size
from abele.frontends.geometric.packing import StreamPackingSampler
from abele.frontends.geometric.sampling import sampler_for

Collate = Callable[..., BaseData]


def _padder(
    sizes: FixedSizeOptions, strategy: OverSizeStrategy | None, masks: bool | None, *keys: Keys
) -> FixedSizeCollater:
    """Without a strategy it trims, and warns when it does."""
    both = strategy in (None, OverSizeStrategy.TrimNodesAndEdges)
    trims = both or strategy == OverSizeStrategy.TrimNodes, both or strategy == OverSizeStrategy.TrimEdges
    collater = FixedSizeCollater(sizes, masks, *trims, *keys)
    collater.warns_of_trimming = strategy is None
    return collater


def _less_one(size: Size) -> Size:
    return {kind: number - 1 for kind, number in size.items()} if isinstance(size, dict) else size - 1


class DataLoader(torch.utils.data.DataLoader):
    """Joins `batch_size` graphs into a `Batch`, without padding."""

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 1,
        shuffle: bool = False,
        follow_batch: Keys = None,
        exclude_keys: Keys = None,
        **kwargs: Any,
    ) -> None:
        self.follow_batch, self.exclude_keys = follow_batch, exclude_keys
        size = None if kwargs.get("batch_sampler") is not None else batch_size
        kwargs["collate_fn"] = self._combining(Collater(follow_batch, exclude_keys), size)
        super().__init__(dataset=dataset, batch_size=batch_size, shuffle=shuffle, **kwargs)

    def _combining(self, collate: Collate, size: int | None) -> Collate:
        return collate


class FixedSizeDataLoader(torch.utils.data.DataLoader):
    """Gives batches of the sizes in `fixed_size_options`, which by default hold the dataset's largest graphs.

    `batch_size` counts the padding too, so a batch has at most `batch_size - 1` real graphs.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 2,
        shuffle: bool = False,
        fixed_size_options: FixedSizeOptions | None = None,
        fixed_size_strategy: FixedSizeStrategy = FixedSizeStrategy.PadToMax,
        over_size_strategy: OverSizeStrategy = OverSizeStrategy.Error,
        add_pad_masks: bool | None = True,
        follow_batch: Keys = None,
        exclude_keys: Keys = None,
        **kwargs: Any,
    ) -> None:
        assert "collate_fn" not in kwargs, f"Cannot set `collate_fn` with `{type(self).__name__}`, which has its own."
        sizes = self.fixed_size_options = fixed_size_options or FixedSizeOptions.from_dataset(dataset, batch_size)
        assert batch_size == sizes.num_graphs, (
            f"`num_graphs` in fixed size options must match batch_size, but is {sizes.num_graphs}, not {batch_size}."
        )
        self.padded_batch_size = batch_size
        if isinstance(first := dataset[0], HeteroData):
            sizes.to_hetero(*first.metadata())
        collater = _padder(sizes, OverSizeStrategy(over_size_strategy), add_pad_masks, follow_batch, exclude_keys)
        sampler = kwargs.pop("batch_sampler", None)
        if FixedSizeStrategy(fixed_size_strategy) == FixedSizeStrategy.StreamPack:
            if sampler is not None:
                raise ValueError("StreamPack chooses the batches itself, and is incompatible with a batch_sampler.")
            order = kwargs.pop("sampler", None)
            if order is None and shuffle:
                order = RandomSampler(dataset, generator=kwargs.get("generator"))
            room, skips = (
                map(_less_one, (sizes.num_nodes, sizes.num_edges)),
                over_size_strategy == OverSizeStrategy.Skip,
            )
            sampler = StreamPackingSampler(dataset, batch_size - 1, next(room), next(room), order, skips)
            sampler.passes_large_graphs = bool(collater.trim_nodes or collater.trim_edges)
        if sampler is None:
            kwargs |= {"batch_size": batch_size - 1, "shuffle": shuffle}
        collate = self._combining(collater, kwargs.get("batch_size"))
        super().__init__(dataset=dataset, batch_sampler=sampler, collate_fn=collate, **kwargs)

    def _combining(self, collate: Collate, size: int | None) -> Collate:
        return collate


class _PaddedClusters:
    def __init__(self, clusters: object, pad: FixedSizeCollater) -> None:
        self.join, self.pad = ClusterLoader(clusters).collate_fn, pad

    def __call__(self, numbers: list[int]) -> BaseData:
        return self.pad([self.join(numbers)])


class FixedSizeClusterLoader(torch.utils.data.DataLoader):
    """Joins `batch_size` parts of a `ClusterData` into one graph, and pads it.

    Without an `over_size_strategy`, a graph that is too large is trimmed, with a warning.
    """

    def __init__(
        self,
        cluster_data: ClusterData,
        fixed_size_options: FixedSizeOptions,
        batch_size: int = 1,
        over_size_strategy: OverSizeStrategy | None = None,
        add_pad_masks: bool | None = True,
        **kwargs: Any,
    ) -> None:
        assert fixed_size_options.num_graphs == 2, (
            f"The clusters make one graph, so num_graphs must be 2, not {fixed_size_options.num_graphs}."
        )
        refused = kwargs.keys() & {"collate_fn", "batch_sampler"}
        assert not refused, f"`FixedSizeClusterLoader` does not support the following arguments: {refused}."
        self.cluster_data = cluster_data
        pad = _padder(fixed_size_options, over_size_strategy, add_pad_masks, None, kwargs.pop("exclude_keys", None))
        collate = self._combining(_PaddedClusters(cluster_data, pad), batch_size)
        numbers: Any = range(len(cluster_data))
        super().__init__(dataset=numbers, batch_size=batch_size, collate_fn=collate, **kwargs)

    def _combining(self, collate: Collate, size: int | None) -> Collate:
        return collate


class _PaddedNeighbours:
    def __init__(self, loader: NeighborLoader, pad: FixedSizeCollater) -> None:
        self.loader, self.pad = loader, pad

    def __call__(self, seeds: list[int]) -> BaseData:
        return self.padded(self.loader(seeds))

    def padded(self, sample: BaseData) -> BaseData:
        sample, seed_type = copy.copy(sample), self.loader.input_data.input_type
        stores = stores_of(sample)
        of_seeds = {key: stores[seed_type].pop(key, None) for key in ("batch_size", "input_id", "seed_time")}
        for store in stores.values():
            # The counts by hop differ from one sample to the next, and collating would overwrite `batch`.
            store["num_sampled_nodes"] = store["num_sampled_edges"] = None
            store["seed_of_node"] = store.pop("batch", None)
        result = self.pad([sample], {seed_type: of_seeds["batch_size"]})
        if isinstance(result, Data):
            # The `batch_size` of a `Batch` is its number of graphs.
            result = Data(**result.to_dict(), num_graphs=result.num_graphs)
        for store in stores_of(result).values():
            if "seed_of_node" in store:
                store["batch"] = store.pop("seed_of_node").masked_fill(store.batch > 0, of_seeds["batch_size"])
                store["ptr"] = None
        stores_of(result)[seed_type].update(of_seeds)
        return result


class PyGFixedSizeNeighborLoader(torch.utils.data.DataLoader):
    """PyTorch Geometric's `NeighborLoader`, with each sample padded. The first `batch_size` nodes are the seeds.

    Without `fixed_size_options` the sizes are measured on samples. Without an `over_size_strategy`, a sample that is
    too large is trimmed, with a warning. Seeds are never trimmed.
    """

    def __init__(
        self,
        data: object,
        num_neighbors: object,
        input_nodes: object = None,
        input_time: torch.Tensor | None = None,
        replace: bool = False,
        directed: bool = True,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        transform: Callable[..., object] | None = None,
        transform_sampler_output: Callable[..., object] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool = True,
        subgraph_type: object = "directional",
        batch_size: int = 1,
        neighbor_sampler: object = None,
        over_size_strategy: OverSizeStrategy | None = None,
        fixed_size_options: FixedSizeOptions | None = None,
        add_pad_masks: bool | None = False,
        follow_batch: Keys = None,
        exclude_keys: Keys = None,
        **kwargs: Any,
    ) -> None:
        sampler = neighbor_sampler or sampler_for(
            data,
            num_neighbors,
            subgraph_type=subgraph_type,
            replace=replace,
            directed=directed,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            is_sorted=is_sorted,
            share_memory=kwargs.get("num_workers", 0) > 0,
        )
        loader = self.neighbour_loader = NeighborLoader(
            data,
            num_neighbors,
            input_nodes,
            input_time,
            time_attr=time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=True,
            neighbor_sampler=sampler,
            batch_size=batch_size,
            shuffle=kwargs.get("shuffle"),
        )
        self.input_type = loader.input_data.input_type
        self.fixed_size_options = fixed_size_options or FixedSizeOptions.from_loader(loader)
        pad = _padder(self.fixed_size_options, over_size_strategy, add_pad_masks, follow_batch, exclude_keys)
        self._neighbours = _PaddedNeighbours(loader, pad)
        collate = self._combining(self._neighbours, batch_size)
        super().__init__(dataset=loader.dataset, batch_size=batch_size, collate_fn=collate, **kwargs)

    def nativeCollate(self, index: Sequence[int] | torch.Tensor) -> BaseData:
        """The sample around the input nodes at these positions, without padding."""
        return self.neighbour_loader(torch.as_tensor(index).flatten())

    def fixedSizeCollate(self, data_list: BaseData) -> BaseData:
        """Pad what `nativeCollate` gave."""
        return self._neighbours.padded(data_list)

    def _combining(self, collate: Collate, size: int | None) -> Collate:
        return collate
