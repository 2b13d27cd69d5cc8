"""One call of a model's `forward` from `generate`, cut into pieces of a few fixed sizes."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import cache_utils as caches

from abele.adapters.transformers.loans import Decoder
from abele.adapters.transformers.steps import CACHE, parts
from abele.capture.forward import autocast_dtype
from abele.capture.structure import tensors_in

#: A masked source is padded to a multiple of this.
SOURCE_STEP = 64
_CHUNKS = (8, 32, 128)
_PLAIN_LAYERS = (
    caches.DynamicLayer,
    caches.DynamicSlidingWindowLayer,
    caches.StaticLayer,
    caches.StaticSlidingWindowLayer,
)
#: The arguments that have an entry for each new token.
_PER_TOKEN = ("input_ids", "position_ids", "token_type_ids")


def padded(tensor: Tensor, size: int) -> Tensor:
    return F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, size - tensor.shape[1]))


def _outline(name: str, value: object) -> Hashable:
    """What a compiled step fixes of an argument."""
    if not isinstance(value, Tensor):
        return name, repr(value)
    is_padded = name.endswith("attention_mask") or name == "encoder_outputs"
    return name, value.dtype, (len(value), *value.shape[2:]) if is_padded else value.shape


def why_not(model: torch.nn.Module, given: dict[str, object]) -> str:
    """What keeps a call of a model or its encoder in plain PyTorch, if anything does."""
    if any(value for name, value in given.items() if name in ("output_attentions", "output_hidden_states")):
        return "attentions or hidden states are asked for"
    if any(t.dtype == torch.float64 or not t.is_cpu for t in [*model.parameters(), *tensors_in(given)]):
        return "it is in float64, or not on the CPU"
    masks = [value for name, value in given.items() if name.endswith("attention_mask") and value is not None]
    if any(getattr(mask, "ndim", 0) != 2 for mask in masks):
        return "its attention mask is not one row for each sequence"
    return "it is in training mode" * any(module.training for module in model.modules())


class TokenCall:
    """It has token ids and a cache."""

    def __init__(self, model: Any, kwargs: dict[str, Any], is_pair: bool) -> None:
        self._model, self.kwargs, self._is_pair, self._prefix = model, kwargs, is_pair, "decoder_" * is_pair
        self.given = given = dict(kwargs)
        self.cache = given.pop(CACHE)
        (self.rows, self.count), self.length = given[self._prefix + "input_ids"].shape, int(self.cache.get_seq_length())
        if is_pair and given.get("encoder_outputs") is not None:
            given["encoder_outputs"] = given["encoder_outputs"][0]
        size = next((size for size in _CHUNKS if self.count <= 2 * size), _CHUNKS[-1])
        #: For a prompt, where each chunk starts, and its size.
        self.chunks = [(start, size) for start in range(0, self.count, size) if self.count > 1 or not self.length]
        self.end = self.length + (sum(self.chunks[-1]) if self.chunks else 1)

    def can_be_cut(self) -> bool:
        """Whether a prompt is tokens alone, and its padding stays within the model's positions."""
        known = {self._prefix + name for name in (*_PER_TOKEN, "attention_mask")}
        known |= {"attention_mask", "encoder_outputs"} if self._is_pair else set()
        config, given = self._model.config.get_text_config(decoder=True), self.given
        limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
        has_source = not self._is_pair or (given.get("encoder_outputs") is not None and not self.length)
        are_known = all(name in known for name, value in given.items() if tensors_in(value))
        return has_source and self.end <= (limit or self.end) and are_known

    def signature(self) -> Hashable:
        first = self.chunk(*self.chunks[0]) if self.chunks else self.given
        return len(self.chunks[:2]), *(_outline(name, value) for name, value in first.items())

    def chunk(self, start: int, size: int) -> dict[str, object]:
        """The arguments for `size` of a prompt's tokens. The last is repeated to fill them up."""
        given, taken = self.given, torch.arange(start, start + size).clamp(max=self.count - 1)
        names = [self._prefix + name for name in _PER_TOKEN]
        chunk = given | {name: given[name][..., taken] for name in names if given.get(name) is not None}
        if wanted := given.get("logits_to_keep"):
            chunk["logits_to_keep"] = taken[-1:] - start if wanted == 1 else 0
        return chunk

    def why_not(self) -> str:
        if any(type(part) not in (caches.DynamicCache, caches.StaticCache) for part in parts(self.cache)):
            return "its cache is neither the default one nor a static one"
        if any(type(layer) not in _PLAIN_LAYERS for part in parts(self.cache) for layer in part.layers):
            return "its cache holds more than keys and values for each layer"
        return why_not(self._model, self.given)

    def fits(self, decoder: Decoder) -> bool:
        """Only a source that has a mask can be padded."""
        spare = decoder.source_positions - self.given["encoder_outputs"].shape[1] if self._is_pair else 0
        has_room = decoder.positions >= self.end and (spare == 0 or (spare > 0 and self.has_mask))
        return has_room and (decoder.rows, decoder.autocast) == (self.rows, autocast_dtype())

    @property
    def has_mask(self) -> bool:
        return self.given.get("attention_mask") is not None

    def fitted(self, given: dict[str, Any], decoder: Decoder) -> dict[str, Any]:
        """The arguments, with those that grow padded to the step's sizes."""
        sizes = {"attention_mask": decoder.source_positions, "encoder_outputs": decoder.source_positions}
        sizes[self._prefix + "attention_mask"] = decoder.positions
        return given | {name: padded(given[name], size) for name, size in sizes.items() if given.get(name) is not None}
