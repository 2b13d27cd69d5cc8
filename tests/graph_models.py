"""Small graphs, and a comparison of compiled training with eager PyTorch Geometric."""

import copy

import torch
from torch_geometric.data import Data, HeteroData

import abele
import poptorch


def edges(nodes, count):
    """With a self loop, which occurs twice, and a node that no edge reaches."""
    return torch.cat([torch.tensor([[1, 1], [1, 1]]), torch.randint(nodes - 1, (2, count - 2))], 1)


def molecules(count):
    sizes = torch.randint(4, 9, (count,)).tolist()
    return [
        Data(
            x=torch.randn(n, 4),
            edge_index=edges(n, 2 * n),
            edge_attr=torch.randn(2 * n, 3),
            y=torch.randn(1),
            name=f"m{number}",
        )
        for number, n in enumerate(sizes)
    ]


def library(papers=7, authors=5):
    graph = HeteroData(y=torch.randn(1))
    graph["paper"].x, graph["author"].x = torch.randn(papers, 4), torch.randn(authors, 4)
    writes = torch.stack([torch.randint(authors, (2 * papers,)), torch.randint(papers, (2 * papers,))])
    graph["author", "writes", "paper"].edge_index, graph["paper", "by", "author"].edge_index = writes, writes.flip(0)
    return graph


class Calling(torch.nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


class WithLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        out = self.model(*inputs)
        return out, torch.nn.functional.mse_loss(out, torch.linspace(-1, 1, out.numel()).view_as(out))


def assert_trains_as_eager(model, batches, reference=None, compiled=True):
    """`reference` has the same weights, and is written for eager PyTorch Geometric."""
    eager, ours = WithLoss(reference or copy.deepcopy(model)), WithLoss(model)
    optimizer = torch.optim.SGD(eager.parameters(), 0.05)
    train = poptorch.trainingModel(ours, optimizer=torch.optim.SGD(ours.parameters(), 0.05))
    for batch in batches:
        optimizer.zero_grad()
        expected = eager(*batch)
        expected[1].backward()
        optimizer.step()
        torch.testing.assert_close(train(*batch), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close([*ours.state_dict().values()], [*eager.state_dict().values()], rtol=1e-4, atol=1e-4)
    assert (abele.report(train).backend != "python") == compiled
    return train
