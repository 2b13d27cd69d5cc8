"""The rows of the race: a model, its data and its peers."""

from collections.abc import Callable
from dataclasses import dataclass

import models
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
    #: Contenders draw different masks, so their losses agree only roughly.
    dropout: bool = False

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


class TextRow(Row):
    """Has a label for every token."""

    def micro_batches(self) -> list[tuple[torch.Tensor, ...]]:
        return [(x, x.flatten().roll(-1)) for x in self.data()[0]]


class PixelRow(Row):
    """Has a label for every pixel."""

    def micro_batches(self) -> list[tuple[torch.Tensor, ...]]:
        return [(x, (x[:, 0].flatten() * 3).abs().long() % 10) for x in self.data()[0]]


class ClickRow(Row):
    """Has 13 numbers beside its bags of ids."""

    def micro_batches(self) -> list[tuple[torch.Tensor, ...]]:
        return [(ids[:, :13, 0] / self.tokens, ids, y) for ids, y in super().micro_batches()]


class TokenRow(Row):
    """Decodes at the last of 1,024 positions."""

    def micro_batches(self) -> list[tuple[torch.Tensor, ...]]:
        return [(x, torch.tensor([1023]), y) for x, y in super().micro_batches()]


_TORCH = ("eager", "compile")
_TRAINERS, _RUNTIMES = (*_TORCH, "jax-scan", "jax-steps"), (*_TORCH, "onnxruntime", "openvino")
ROWS = {
    "train-bert-base": Row(
        lambda: models.Classifier(models.bert(), 768), (4, 128), _TORCH, 2, tokens=30000, dropout=True
    ),
    "train-gpt2": TextRow(lambda: models.gpt2(6), (1, 512), _TORCH, tokens=50257, dropout=True),
    "train-resnet-50": Row(lambda: models.resnet(50, 10), (4, 3, 224, 224), _TORCH),
    "train-experts": Row(models.experts, (4, 128), _TORCH, 2, tokens=1000),
    "infer-bert-base": Row(models.bert, (4, 384), _RUNTIMES, tokens=30000, training=False),
    "infer-long": Row(lambda: models.bert(4, 384, 6, 2048), (1, 2048), _RUNTIMES, tokens=30000, training=False),
    "infer-resnet-50": Row(lambda: models.resnet(50), (4, 3, 224, 224), _RUNTIMES, training=False),
    "infer-token": TokenRow(models.CachedDecoder, (1, 1), _TORCH, tokens=50257, training=False),
    "infer-token-half": TokenRow(models.CachedDecoder, (1, 1), _TORCH, tokens=50257, training=False, half=True),
    "train-tiny": Row(lambda: models.mlp(32, 64, 64, 10), (16, 32), _TRAINERS, 50),
    "train-mlp": Row(lambda: models.mlp(784, 256, 256, 10), (32, 784), _TRAINERS, 50),
    "train-cnn": Row(models.cnn, (16, 1, 28, 28), _TRAINERS, 20),
    "train-encoder": Row(models.encoder, (8, 64), _TRAINERS, 10, tokens=1000),
    "train-half": Row(models.encoder, (8, 64), _TORCH, 2, tokens=1000, half=True),
    "infer-bert": Row(lambda: models.bert(6, 384), (1, 128), _RUNTIMES, tokens=30000, training=False),
    "infer-resnet": Row(lambda: models.resnet(18), (1, 3, 224, 224), _RUNTIMES, training=False),
    "infer-loop": Row(models.Looped, (8, 64), ("eager", "onnxruntime"), training=False),
    "train-graph": GraphRow(models.Rounds, (2000, 64, 20000), _TORCH),
    "train-gcn": GraphRow(lambda: models.stock_gnn("GCN"), (20000, 64, 200000), _TORCH),
    "train-gat": GraphRow(lambda: models.stock_gnn("GAT"), (20000, 64, 200000), _TORCH),
    "train-gin": MoleculeRow(models.Pooled, (32, 64), _TORCH, 20),
    "train-odd": Row(lambda: models.mlp(301, 173, 59, 10), (23, 301), _TRAINERS, 50),
    "train-lstm": Row(models.Recurrent, (16, 24, 40), ("eager",), 10),
    "train-vit": Row(models.vision, (8, 3, 28, 28), _TORCH, 10),
    "infer-mobilenet": Row(models.mobilenet, (1, 3, 224, 224), _RUNTIMES, training=False),
    "infer-detr": Row(models.detector, (1, 3, 384, 384), _RUNTIMES, training=False),
    "infer-unet": Row(models.UNet, (1, 3, 192, 192), _RUNTIMES, training=False),
    "infer-whisper": Row(models.whisper_encoder, (1, 80, 3000), _RUNTIMES, training=False),
    "infer-short": Row(lambda: models.bert(6, 384), (1, 9), _RUNTIMES, tokens=30000, training=False),
    "infer-policy": Row(lambda: models.mlp(17, 64, 64, 6), (1, 17), ("eager",), training=False),
    "train-mobilenet": Row(lambda: models.mobilenet(10), (8, 3, 128, 128), _TORCH),
    "train-unet": PixelRow(models.UNet, (2, 3, 96, 96), _TORCH),
    "train-wav2vec": Row(models.wav2vec, (4, 16000), _TORCH, dropout=True),
    "train-dlrm": ClickRow(models.Recommender, (256, 26, 4), _TORCH, 4, tokens=5000),
    "train-llama": TextRow(models.llama, (1, 1024), _TORCH, tokens=32000),
    "train-lora": TextRow(lambda: models.llama(lora=True), (1, 1024), _TORCH, tokens=32000),
}
