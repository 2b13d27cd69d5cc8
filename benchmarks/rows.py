"""The models that are raced, as plain PyTorch, with their data."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 1e-2


@dataclass(frozen=True)
class Row:
    build: Callable[[], nn.Module]
    #: The shape of one micro-batch, which holds token numbers below `tokens` if that is given.
    shape: tuple[int, ...]
    peers: tuple[str, ...]
    iterations: int = 1
    tokens: int = 0
    training: bool = True
    half: bool = False

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        model = self.build().train(self.training)
        return model.half() if self.half else model

    def data(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Inputs and labels, with an axis for the iterations of one call."""
        generator, shape = torch.Generator().manual_seed(1), (self.iterations, *self.shape)
        labels = torch.randint(10, shape[:2], generator=generator)
        if self.tokens:
            return torch.randint(self.tokens, shape, generator=generator), labels
        return torch.randn(shape, generator=generator), labels

    def micro_batches(self) -> list[tuple[torch.Tensor, ...]]:
        """The arguments of each iteration, with the labels last."""
        return list(zip(*self.data(), strict=True))

    def combined(self) -> tuple[torch.Tensor, ...]:
        """The arguments of one call of a PopTorch model."""
        return tuple(map(torch.cat, zip(*self.micro_batches(), strict=True)))

    @property
    def eps(self) -> float:
        """AdamW's default of 1e-8 is zero in float16, where eager PyTorch then divides by it."""
        return 1e-4 if self.half else 1e-8


class GraphRow(Row):
    """Classifies the nodes of one random graph. `shape` is its nodes, features and edges."""

    def micro_batches(self) -> list[tuple[torch.Tensor, ...]]:
        (nodes, features, edges), drawn = self.shape, {"generator": torch.Generator().manual_seed(1)}
        x, edge_index = torch.randn(nodes, features, **drawn), torch.randint(nodes, (2, edges), **drawn)
        return [(x, edge_index, torch.randint(10, (nodes,), **drawn))]

    def combined(self) -> tuple[torch.Tensor, ...]:
        return self.micro_batches()[0]


class MoleculeRow(Row):
    """Classifies rings of 9 to 29 atoms. `shape` is the molecules of a micro-batch and an atom's features.

    Abele's micro-batches are padded to the largest, and the peers' are not.
    """

    def molecules(self) -> list:
        from torch_geometric.data import Data

        drawn, groups = {"generator": torch.Generator().manual_seed(1)}, []
        for sizes in torch.randint(9, 30, (self.iterations, self.shape[0]), **drawn).tolist():
            groups.append([])
            for atoms in sizes:
                bonds = torch.stack([torch.arange(atoms), torch.arange(atoms).roll(1)])
                x, y = torch.randn(atoms, self.shape[1], **drawn), torch.randint(10, (1,), **drawn)
                groups[-1].append(Data(x=x, edge_index=torch.cat([bonds, bonds.flip(0)], 1), y=y))
        return groups

    def micro_batches(self) -> list[tuple[torch.Tensor, ...]]:
        from torch_geometric.data import Batch

        return [(b.x, b.edge_index, b.batch, b.ptr, b.y) for b in map(Batch.from_data_list, self.molecules())]

    def combined(self) -> tuple[torch.Tensor, ...]:
        from poptorch_geometric import FixedSizeOptions
        from poptorch_geometric.collate import CombinedBatchingCollater, FixedSizeCollater

        groups = self.molecules()
        atoms = max(sum(molecule.num_nodes for molecule in group) for group in groups) + 1
        sizes = FixedSizeOptions(atoms, 2 * atoms, self.shape[0] + 1, graph_pad_value=-100)
        b = CombinedBatchingCollater(FixedSizeCollater(sizes), self.shape[0])(sum(groups, []))
        return b.x, b.edge_index, b.batch, b.ptr, b.y


def mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in zip(widths, widths[1:], strict=False) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    blocks = [layer for pair in ((1, 16), (16, 32)) for layer in (nn.Conv2d(*pair, 3), nn.ReLU(), nn.MaxPool2d(2))]
    return nn.Sequential(*blocks, nn.Flatten(), *mlp(800, 128, 10))


class Encoder(nn.Module):
    def __init__(self, stem: nn.Module, width: int = 128, heads: int = 4, hidden: int = 512, **options) -> None:
        super().__init__()
        self.stem = stem
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, hidden, 0.0, batch_first=True, **options) for _ in range(2))
        )
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.layers(self.stem(x)).mean(1))


class Patches(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.position = nn.Conv2d(3, width, 4, 4), nn.Parameter(torch.randn(49, width) / 50)

    def forward(self, x):
        return self.project(x).flatten(2).transpose(1, 2) + self.position


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(40, 96, batch_first=True), nn.Linear(96, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Looped(nn.Module):
    """A `for_loop` under Abele. The peers unroll it."""

    def __init__(self, trips: int = 1000) -> None:
        super().__init__()
        self.linear, self.trips = nn.Linear(64, 64), trips

    def forward(self, x):
        def trip(h):
            return torch.tanh(self.linear(h) + x)

        if poptorch := sys.modules.get("poptorch"):
            return poptorch.for_loop(self.trips, trip, [x])[0]
        return functools.reduce(lambda h, _: trip(h), range(self.trips), x)


class FirstOutput(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)[0]


class Rounds(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(64, 64) for _ in range(3)), nn.Linear(64, 10)

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = torch.zeros_like(x).index_add(0, edge_index[1], layer(x).index_select(0, edge_index[0])).relu() / 10
        return self.head(x)


def stock_gnn(name: str, outputs: int = 10) -> nn.Module:
    from torch_geometric.nn import models

    return getattr(models, name)(64, 64, num_layers=3, out_channels=outputs)


class Pooled(nn.Module):
    def __init__(self) -> None:
        from torch_geometric.nn import MeanAggregation

        super().__init__()
        self.gnn, self.pool, self.head = stock_gnn("GIN", 64), MeanAggregation(), nn.Linear(64, 10)

    def forward(self, x, edge_index, batch, ptr):
        return self.head(self.pool(self.gnn(x, edge_index), batch, dim_size=len(ptr) - 1))


def bert() -> nn.Module:
    from transformers import BertConfig, BertModel

    config = BertConfig(num_hidden_layers=6, hidden_size=384, intermediate_size=1536, num_attention_heads=12)
    return FirstOutput(BertModel(config, add_pooling_layer=False))


def resnet() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    return FirstOutput(ResNetForImageClassification(ResNetConfig(layer_type="basic", num_labels=1000, **sizes)))


def _encoder() -> nn.Module:
    return Encoder(nn.Embedding(1000, 128))


def _vision() -> nn.Module:
    return Encoder(Patches(96), 96, 3, 384, activation="gelu", norm_first=True)


_TORCH = ("eager", "compile")
_TRAINERS, _RUNTIMES = (*_TORCH, "jax-scan", "jax-steps"), (*_TORCH, "onnxruntime", "openvino")
ROWS = {
    "train-tiny": Row(lambda: mlp(32, 64, 64, 10), (16, 32), _TRAINERS, 50),
    "train-mlp": Row(lambda: mlp(784, 256, 256, 10), (32, 784), _TRAINERS, 50),
    "train-cnn": Row(cnn, (16, 1, 28, 28), _TRAINERS, 20),
    "train-encoder": Row(_encoder, (8, 64), _TRAINERS, 10, tokens=1000),
    "train-half": Row(_encoder, (8, 64), _TORCH, 2, tokens=1000, half=True),
    "infer-bert": Row(bert, (1, 128), _RUNTIMES, tokens=30000, training=False),
    "infer-resnet": Row(resnet, (1, 3, 224, 224), _RUNTIMES, training=False),
    "infer-loop": Row(Looped, (8, 64), ("eager", "onnxruntime"), training=False),
    "train-graph": GraphRow(Rounds, (2000, 64, 20000), _TORCH),
    "train-gcn": GraphRow(lambda: stock_gnn("GCN"), (20000, 64, 200000), _TORCH),
    "train-gat": GraphRow(lambda: stock_gnn("GAT"), (20000, 64, 200000), _TORCH),
    "train-gin": MoleculeRow(Pooled, (32, 64), _TORCH, 20),
    "train-odd": Row(lambda: mlp(301, 173, 59, 10), (23, 301), _TRAINERS, 50),
    "train-lstm": Row(Recurrent, (16, 24, 40), ("eager",), 10),
    "train-vit": Row(_vision, (8, 3, 28, 28), _TORCH, 10),
}
