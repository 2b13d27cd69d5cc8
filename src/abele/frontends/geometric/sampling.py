"""Neighbour sampling in plain PyTorch, for when PyTorch Geometric has no extension to do it."""

import warnings
from collections.abc import Mapping

import torch
import torch_geometric.typing
from torch_geometric.sampler import HeteroSamplerOutput, NeighborSampler, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

#: The types of an edge's source, of itself and of its target.
_Edges = tuple[str | None, str | None, str | None]


def sampler_for(data: object, num_neighbors: object, **options: object) -> NeighborSampler:
    is_induced = SubgraphType(options["subgraph_type"]) == SubgraphType.induced or not options["directed"]
    if torch_geometric.typing.WITH_TORCH_SPARSE or torch_geometric.typing.WITH_PYG_LIB and not is_induced:
        return NeighborSampler(data, num_neighbors, **options)
    if options["disjoint"] or options["time_attr"]:
        raise ImportError("Disjoint and temporal neighbour sampling need the package pyg-lib.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*without a 'pyg-lib' installation")
        return PlainSampler(data, num_neighbors, **options)


class PlainSampler(NeighborSampler):
    def _sample(
        self, seed: torch.Tensor | dict[str, torch.Tensor], seed_time: object = None, **_: object
    ) -> SamplerOutput | HeteroSamplerOutput:
        is_induced = self.subgraph_type == SubgraphType.induced
        if not isinstance(seed, dict):
            only: _Edges = (None, None, None)
            graph, fanouts = {only: (self.colptr, self.row)}, {only: self.num_neighbors.get_values()}
            nodes, *edges = _sample(graph, {None: seed}, fanouts, self.replace, is_induced)
            return SamplerOutput(nodes[None], *(part[only] for part in edges))
        graph = {kind: (self.colptr_dict[name], self.row_dict[name]) for kind, name in self.to_rel_type.items()}
        seeds = {kind: seed.get(kind, torch.zeros(0, dtype=torch.int64)) for kind in self.node_types}
        fanouts = self.num_neighbors.get_values(self.edge_types)
        return HeteroSamplerOutput(*_sample(graph, seeds, fanouts, self.replace, is_induced))


def _sample(
    graph: Mapping[_Edges, tuple[torch.Tensor, torch.Tensor]],
    seeds: Mapping[str | None, torch.Tensor],
    fanouts: Mapping[_Edges, list[int]],
    replace: bool,
    induced: bool,
) -> tuple[dict[str | None, torch.Tensor], *tuple[dict[_Edges, torch.Tensor], ...]]:
    """The nodes by type, seeds first. Then by edge type the sources and targets among those, and the edges' numbers."""
    nodes, done = {kind: seed.long() for kind, seed in seeds.items()}, dict.fromkeys(seeds, 0)
    picked = {kind: [torch.zeros(2, 0, dtype=torch.int64)] for kind in graph}
    for hop in range(max(map(len, fanouts.values()), default=0)):
        reached = {kind: len(found) for kind, found in nodes.items()}
        for kind, (starts, sources) in graph.items():
            source, _, target = kind
            owners, edges = _incoming(
                starts, nodes[target][done[target] : reached[target]], fanouts[kind][hop], replace
            )
            picked[kind].append(torch.stack([owners + done[target], edges]))
            met = sources[edges].long().unique()
            nodes[source] = torch.cat([nodes[source], met[~torch.isin(met, nodes[source])]])
        done = reached
    rows, columns, numbers = {}, {}, {}
    for kind, (starts, sources) in graph.items():
        owners, edges = _incoming(starts, nodes[kind[-1]], -1, False) if induced else torch.cat(picked[kind], 1)
        inside = torch.isin(sources[edges], nodes[kind[0]])
        columns[kind], numbers[kind] = owners[inside], edges[inside]
        ranked, order = nodes[kind[0]].sort(stable=True)
        rows[kind] = order[torch.searchsorted(ranked, sources[numbers[kind]])]
    return nodes, rows, columns, numbers


def _incoming(starts: torch.Tensor, targets: torch.Tensor, most: int, replace: bool) -> tuple[torch.Tensor, ...]:
    """At most `most` edges into each target, or all if that is negative: the target's position, and the edge."""
    first = starts[targets].long()
    degrees = starts[targets + 1] - first
    if replace and most >= 0:
        owners = degrees.nonzero().flatten().repeat_interleave(most)
        return owners, first[owners] + (torch.rand(len(owners), dtype=torch.float64) * degrees[owners]).long()
    owners = torch.repeat_interleave(degrees)
    ranks = torch.arange(len(owners)) - (degrees.cumsum(0) - degrees)[owners]
    edges = first[owners] + ranks
    if most < 0:
        return owners, edges
    shuffled = torch.randperm(len(owners))
    chosen = shuffled[owners[shuffled].argsort(stable=True)][ranks < most]
    return owners[chosen], edges[chosen]
