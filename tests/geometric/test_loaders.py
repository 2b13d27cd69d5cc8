"""Padding, trimming, packing and sampling, and padded batches as a model's arguments."""

import copy

import pytest
import torch
from graph_models import Calling, edges, library, molecules
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import ClusterData

import abele
import poptorch
from poptorch_geometric import FixedSizeDataLoader, FixedSizeOptions, FixedSizeStrategy, OverSizeStrategy
from poptorch_geometric.cluster_loader import FixedSizeClusterLoader
from poptorch_geometric.collate import FixedSizeCollater
from poptorch_geometric.dataloader import DataLoader
from poptorch_geometric.neighbor_loader import FixedSizeNeighborLoader


@given(st.integers(1, 3), st.integers(1, 5), st.integers(0, 7), st.integers(1, 3))
def test_padding_leaves_the_real_graphs_alone(count, more_nodes, more_edges, more_graphs):
    graphs = molecules(count)
    plain = Batch.from_data_list(graphs)
    sizes = FixedSizeOptions(plain.num_nodes + more_nodes, plain.num_edges + more_edges, count + more_graphs, 2, 3, 4)
    batch = FixedSizeCollater(sizes, add_masks_to_batch=True)(graphs)
    assert len(graphs) == count and (batch.num_nodes, batch.num_edges) == (sizes.num_nodes, sizes.num_edges)
    for key, mask, fill in (
        ("x", batch.nodes_mask, 2),
        ("edge_attr", batch.edges_mask, 3),
        ("y", batch.graphs_mask, 4),
    ):
        assert torch.equal(batch[key][mask], plain[key]) and (batch[key][~mask] == fill).all()
    assert torch.equal(batch.edge_index[:, batch.edges_mask], plain.edge_index)
    assert not batch.nodes_mask[batch.edge_index[:, ~batch.edges_mask]].any()


def test_each_type_is_padded_to_its_own_size():
    sizes = FixedSizeOptions({"paper": 17, "author": 11}, 40, num_graphs=5)
    batch = FixedSizeCollater(sizes, add_masks_to_batch=True)([library(), library()])
    assert [(len(s.x), int(s.nodes_mask.sum())) for s in batch.node_stores] == [(17, 14), (11, 10)]
    for (source, _, target), store in batch.edge_items():
        for kind, ends in zip((source, target), store.edge_index, strict=True):
            assert torch.equal(batch[kind].nodes_mask[ends], store.edges_mask)


def test_a_label_whose_length_matches_the_nodes_by_chance_stays_the_graphs():
    collate = FixedSizeCollater(FixedSizeOptions(9, 9))
    batches = [collate([Data(x=torch.ones(n, 1), edge_index=edges(n, 5), y=torch.ones(3))]) for n in (4, 3)]
    assert [len(batch.y) for batch in batches] == [6, 6]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((5, 99, 4), "num_nodes=5.*trim_nodes"), ((99, 5, 4), "num_edges=5.*trim_edges"), ((99, 99, 2), "num_graphs=2")],
)
def test_too_large_a_batch_names_the_limit(sizes, message):
    with pytest.raises(RuntimeError, match=message):
        FixedSizeCollater(FixedSizeOptions(*sizes))(molecules(3))


def test_trimming_keeps_real_edges_and_a_node_for_the_padding():
    graphs = molecules(3)
    known = {
        (*g.x[g.edge_index[:, e], 0].tolist(), *g.edge_attr[e].tolist()) for g in graphs for e in range(g.num_edges)
    }
    for most in (3, 40):
        batch = FixedSizeCollater(FixedSizeOptions(11, most, 4), True, True, True)(graphs)
        assert batch.nodes_mask.sum() == 10 and batch.num_edges == most and len(batch.batch.unique()) == 4
        for e in batch.edges_mask.nonzero().flatten():
            assert (*batch.x[batch.edge_index[:, e], 0].tolist(), *batch.edge_attr[e].tolist()) in known


def test_stream_packing_takes_each_graph_once_or_says_which_is_too_large():
    graphs = molecules(20)
    large = Data(
        x=torch.ones(30, 4), edge_index=edges(30, 9), edge_attr=torch.ones(9, 3), y=torch.ones(1), name="large"
    )

    def names(strategy):
        sizes = FixedSizeOptions(24, 60, 5)
        batches = list(FixedSizeDataLoader([*graphs, large], 5, True, sizes, FixedSizeStrategy.StreamPack, strategy))
        assert len(batches) < 10
        return sorted(name for batch in batches for name in batch.name[: batch.graphs_mask.sum()])

    assert names(OverSizeStrategy.Skip) == sorted(graph.name for graph in graphs)
    assert names(OverSizeStrategy.TrimNodes) == sorted(graph.name for graph in [*graphs, large])
    with pytest.raises(RuntimeError, match="sample 20. It has 30 nodes"):
        names(OverSizeStrategy.Error)


@pytest.mark.parametrize("strategy", FixedSizeStrategy)
def test_iterations_and_replicas_each_get_a_whole_batch(strategy):
    def forward(conv, batch):
        assert (batch.num_nodes, batch.num_edges, batch.num_graphs) == (30, 60, 3)
        batch.out = nn.global_add_pool(conv(batch.x, batch.edge_index), batch.batch)
        return batch

    graphs, conv = molecules(16), nn.GCNConv(4, 2)
    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    run = poptorch.inferenceModel(Calling(forward, conv), options)
    loader = FixedSizeDataLoader(graphs, 3, False, FixedSizeOptions(30, 60, 3), strategy, options=options)
    results = [run(batch) for batch in loader]
    expected = torch.stack([conv(graph.x, graph.edge_index).sum(0) for graph in graphs])
    torch.testing.assert_close(torch.cat([result.out[result.graphs_mask] for result in results]), expected)
    assert isinstance(results[0], Batch) and abele.report(run).backend != "python"


def test_heterogeneous_batches_are_split_again():
    graphs, options = [library(n) for n in (3, 4, 5, 6)], poptorch.Options().deviceIterations(2)
    run = poptorch.inferenceModel(Calling(lambda g: nn.global_add_pool(g["paper"].x, g["paper"].batch)), options)
    (batch,) = FixedSizeDataLoader(graphs, 3, options=options)
    torch.testing.assert_close(run(batch)[batch.graphs_mask], torch.stack([g["paper"].x.sum(0) for g in graphs]))


def test_unequal_micro_batches_are_refused():
    graphs = [Data(x=torch.ones(n, 1), edge_index=edges(n, 4)) for n in (3, 5)]
    with pytest.raises(RuntimeError, match="must be alike.*FixedSizeDataLoader"):
        list(DataLoader(graphs, options=poptorch.Options().deviceIterations(2)))


def test_a_number_in_a_graph_cannot_change_unnoticed():
    run = poptorch.inferenceModel(Calling(lambda graph: graph.x * graph.scale))
    assert run(Data(x=torch.ones(1), scale=2, name="a")) == 2 == run(Data(name="b", scale=2, x=torch.ones(1)))
    with pytest.raises(poptorch.Error, match="scale.*expected 2 but got 3"):
        run(Data(x=torch.ones(1), scale=3))


@pytest.mark.parametrize("kind", ["directional", "induced"])
def test_a_full_neighbourhood_gives_its_seeds_the_whole_graphs_result(kind):
    graph, model = Data(x=torch.randn(30, 4), edge_index=edges(30, 50)), nn.GraphSAGE(4, 4, 2)
    options, sizes = poptorch.Options().deviceIterations(2), FixedSizeOptions(31, 51)
    loader = FixedSizeNeighborLoader(
        graph, [-1, -1], subgraph_type=kind, batch_size=5, fixed_size_options=sizes, options=options
    )
    run = poptorch.inferenceModel(Calling(lambda f, g: f(g.x, g.edge_index)[: g.batch_size], model), options)
    torch.testing.assert_close(torch.cat([run(batch) for batch in loader]), model(graph.x, graph.edge_index))


@pytest.mark.parametrize("replace", [False, True])
def test_sampling_takes_so_many_real_edges(replace):
    graph, kind = library(), ("author", "writes", "paper")
    sizes, whole = FixedSizeOptions(20, 20), graph[kind].edge_index
    options = {"input_nodes": "paper", "replace": replace, "batch_size": 7, "fixed_size_options": sizes}
    (batch,) = FixedSizeNeighborLoader(graph, [2], **options)
    source, target = batch[kind].edge_index[:, batch[kind].edges_mask]
    named = torch.stack([batch["author"].n_id[source], batch["paper"].n_id[target]])
    assert torch.equal(named, whole[:, batch[kind].e_id[batch[kind].edges_mask]])
    degrees = whole[1].bincount(minlength=7)
    assert torch.equal(target.bincount(minlength=7), 2 * (degrees > 0) if replace else degrees.clamp(max=2))


def test_trimming_by_default_warns_and_spares_the_seeds():
    graph = Data(x=torch.arange(30.0), edge_index=edges(30, 200))
    loader = FixedSizeNeighborLoader(graph, [-1], batch_size=5, fixed_size_options=FixedSizeOptions(8, 99))
    with pytest.warns(UserWarning, match="exceeds num_nodes=8.*over_size_strategy"):
        assert torch.equal(torch.cat([batch.x[:5] for batch in loader]), graph.x)


def test_clusters_are_joined_and_padded(monkeypatch):
    monkeypatch.setattr(ClusterData, "_metis", lambda self, _, nodes: torch.arange(nodes) % self.num_parts)
    graph = Data(x=torch.arange(12.0), edge_index=edges(12, 40), train_mask=torch.ones(12, dtype=torch.bool))
    sizes = FixedSizeOptions(8, 41, node_pad_value=1)
    first, _ = FixedSizeClusterLoader(ClusterData(copy.copy(graph), 4, log=False), sizes, 2)
    assert sorted(first.x[first.train_mask].tolist()) == [0, 1, 4, 5, 8, 9]
    inside = graph.edge_index[:, (graph.edge_index % 4 < 2).all(0)]
    assert sorted(first.x[first.edge_index[:, first.edges_mask]].t().tolist()) == sorted(inside.t().tolist())
