"""The models that are raced, as plain PyTorch."""

import functools
import sys

import torch
from torch import nn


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


class Classifier(nn.Module):
    """Ten classes from the mean over positions."""

    def __init__(self, inner: nn.Module, width: int) -> None:
        super().__init__()
        self.inner, self.head = inner, nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.inner(x).mean(1))


def bert(layers: int = 12, width: int = 768, heads: int = 12, positions: int = 512) -> nn.Module:
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "max_position_embeddings": positions}
    config = BertConfig(num_hidden_layers=layers, num_attention_heads=heads, **sizes)
    return FirstOutput(BertModel(config, add_pooling_layer=False))


def gpt2(layers: int) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return nn.Sequential(FirstOutput(GPT2LMHeadModel(GPT2Config(n_layer=layers, use_cache=False))), nn.Flatten(0, 1))


def resnet(layers: int, classes: int = 1000) -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {18: {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}, 50: {}}[layers]
    return FirstOutput(ResNetForImageClassification(ResNetConfig(num_labels=classes, **sizes)))


def experts() -> nn.Module:
    from transformers import MixtralConfig, MixtralModel

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    routing = {"num_local_experts": 8, "num_experts_per_tok": 2}
    config = MixtralConfig(vocab_size=1000, num_hidden_layers=2, use_cache=False, **sizes, **routing)
    return Classifier(FirstOutput(MixtralModel(config)), 256)


def mobilenet(classes: int = 1000) -> nn.Module:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(num_labels=classes, classifier_dropout_prob=0.0, initializer_range=0.1)
    return FirstOutput(MobileNetV2ForImageClassification(config))


def detector() -> nn.Module:
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    backbone = ResNetConfig(out_features=["stage4"], **sizes)
    return FirstOutput(DetrForObjectDetection(DetrConfig(backbone_config=backbone, encoder_layers=3, decoder_layers=3)))


def whisper_encoder() -> nn.Module:
    from transformers import WhisperConfig, WhisperModel

    return FirstOutput(WhisperModel(WhisperConfig()).encoder)


def wav2vec() -> nn.Module:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = Wav2Vec2Config(conv_dim=[128] * 7, layerdrop=0.0, mask_time_prob=0.0, **sizes)
    return Classifier(FirstOutput(Wav2Vec2Model(config)), 256)


def llama(lora: bool = False) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, use_cache=False, **sizes))
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    return nn.Sequential(FirstOutput(model), nn.Flatten(0, 1))


class UNet(nn.Module):
    """That of Ronneberger, Fischer and Brox, with padding and batch norms. It gives a row of classes for each pixel."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        def twice(inputs: int, outputs: int) -> nn.Module:
            convolutions = (nn.Conv2d(width, outputs, 3, padding=1, bias=False) for width in (inputs, outputs))
            return nn.Sequential(*(part for c in convolutions for part in (c, nn.BatchNorm2d(outputs), nn.ReLU())))

        super().__init__()
        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(twice(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 10, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(nn.functional.max_pool2d(x, 2) if skips else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x).movedim(1, -1).flatten(0, 2)


class Recommender(nn.Module):
    """DLRM, of Naumov and others: bags of embeddings, and the dot product of each pair of features."""

    def __init__(self, tables: int = 26, rows: int = 5000, width: int = 32) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width) for _ in range(tables))
        self.bottom, self.top = mlp(13, 512, 256, width), mlp(width + tables * (tables + 1) // 2, 512, 256, 10)
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))

    def forward(self, dense, ids):
        x = self.bottom(dense).relu()
        features = torch.stack([x, *(bag(ids[:, i]) for i, bag in enumerate(self.bags))], 1)
        return self.top(torch.cat([x, (features @ features.mT)[:, self.pairs[0], self.pairs[1]]], 1))


class CachedLayer(nn.Module):
    def __init__(self, width: int, heads: int, positions: int) -> None:
        super().__init__()
        self.norm, self.project, self.merge = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU("tanh"), down)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(1, heads, positions, width // heads))

    def forward(self, x, position, seen):
        query, key, value = self.project(self.norm(x)).view(3, 1, self.keys.shape[1], 1, -1)
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        x = x + self.merge(nn.functional.scaled_dot_product_attention(query, self.keys, self.values, seen).view_as(x))
        return x + self.mlp(x)


class CachedDecoder(nn.Module):
    """One token of a decoder shaped like GPT-2."""

    def __init__(self, width: int = 768, positions: int = 1024) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50257, width), nn.Embedding(positions, width)
        self.layers = nn.ModuleList(CachedLayer(width, 12, positions) for _ in range(12))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, token, position):
        x = self.tokens(token) + self.positions(position)
        seen = (torch.arange(self.positions.num_embeddings, device=x.device) <= position)[None]
        for layer in self.layers:
            x = layer(x, position, seen)
        return nn.functional.linear(self.norm(x), self.tokens.weight)


def encoder() -> nn.Module:
    return Encoder(nn.Embedding(1000, 128))


def vision() -> nn.Module:
    return Encoder(Patches(96), 96, 3, 384, activation="gelu", norm_first=True)
