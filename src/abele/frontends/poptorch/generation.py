"""transformers' own `generate`, with each token after the first from a compiled step that keeps the cache.

The prompt goes through the module itself, so prompts of any length and kind share one program.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import cache_utils as caches
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from abele.frontends.poptorch.structure import tensors_in
from abele.runtime import configure

#: A cache has room for this many positions times a power of two, and a masked source for a multiple of the second.
_LEAST_POSITIONS, _SOURCE_STEP = 256, 64
_MOST_IN_ADVANCE = 768
#: What this version of transformers calls a cache, as an argument and as a result.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_PLAIN_LAYERS = (caches.DynamicLayer, caches.DynamicSlidingWindowLayer)


class _Step(torch.nn.Module):
    """Decodes one token. Its buffers are the keys and values of each layer: its own, and then the source's."""

    def __init__(self, model: torch.nn.Module, shapes: list[torch.Size], dtype: torch.dtype, own: int) -> None:
        super().__init__()
        self.model, self.own, self.names = model, own, [f"cache{index}" for index in range(len(shapes))]
        for name, shape in zip(self.names, shapes, strict=True):
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.names]

    def forward(self, position: Tensor, order: Tensor | None, arguments: dict[str, Any]) -> Tensor:
        own, source = self.tensors[: self.own], self.tensors[self.own :]
        for tensor in own if order is not None else ():
            tensor.copy_(tensor[order])
        cache: Any = caches.Cache([_static(*pair, position.clone()) for pair in zip(own[::2], own[1::2], strict=True)])
        if source:
            pairs = zip(source[::2], source[1::2], strict=True)
            cache = caches.EncoderDecoderCache(cache, caches.Cache([_static(k, v, k.shape[2]) for k, v in pairs]))
            arguments = arguments | {"encoder_outputs": BaseModelOutput(arguments["encoder_outputs"])}
        return self.model(**arguments, **{_CACHE: cache}).logits


def _static(keys: Tensor, values: Tensor, length: Any) -> caches.StaticLayer:
    layer = caches.StaticLayer(keys.shape[2])
    layer.keys, layer.values, layer.cumulative_length, layer.is_initialized = keys, values, length, True
    vars(layer).update(device=keys.device, dtype=keys.dtype)
    return layer


class _Away(caches.DynamicLayer):
    """Takes a layer's place in the caller's cache while the step has its contents. Any other use brings them back."""

    def __init__(self, loan: "_Loan", index: int) -> None:
        self.__dict__.update(_loan=loan, _index=index)

    def get_seq_length(self) -> int:
        return self._loan.length

    def reorder_cache(self, beam_idx: Any) -> None:
        if self._index == 0:
            self._loan.reorder(beam_idx.long())

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in ("get_seq_length", "reorder_cache", "is_compileable"):
            return object.__getattribute__(self, name)
        self._loan.give_back()
        return getattr(self._loan.layers[self._index], name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._loan.give_back()
        setattr(self._loan.layers[self._index], name, value)


class _Loan:
    """One cache, for as long as its contents are in a step's buffers."""

    def __init__(self, cache: Any, runner: Any, signature: Hashable) -> None:
        self.cache, self.runner, self.signature = cache, runner, signature
        self._own = _parts(cache)[0]
        self.layers, self.first = self._own.layers, int(cache.get_seq_length())
        self.length, self.is_open = self.first, True
        #: How the rows have been rearranged since the last token, and since the loan began.
        self._order: Tensor | None = None
        self._whole_order = torch.arange(len(self.layers[0].keys))
        step = runner.model
        self.positions, self.source_positions = step.tensors[0].shape[2], step.tensors[-1].shape[2]
        for index, (buffer, tensor) in enumerate(zip(step.tensors, _contents(cache), strict=True)):
            end = self.length if index < step.own else tensor.shape[2]
            buffer.zero_()[:, :, end - tensor.shape[2] : end] = tensor
        if runner.isCompiled():
            runner._compiled().follow_the_host()
        self._own.layers = [_Away(self, index) for index in range(len(self.layers))]

    def reorder(self, order: Tensor) -> None:
        self._order = order if self._order is None else self._order[order]
        self._whole_order = self._whole_order[order]

    def decode(self, arguments: dict[str, Any]) -> Tensor:
        logits = self.runner(torch.tensor(self.length), self._order, arguments)
        self.length, self._order = self.length + 1, None
        return logits

    def give_back(self) -> None:
        if not self.is_open:
            return
        self.is_open, self._own.layers, step = False, self.layers, self.runner.model
        names = step.names[: step.own] if self.length > self.first else []
        held = self.runner._abele_engine().read_state(names).values() if names else ()
        new = [
            tensor[slice(None) if self._order is None else self._order, :, self.first : self.length] for tensor in held
        ]
        for index, layer in enumerate(self.layers):
            layer.reorder_cache(self._whole_order)
            if new:
                layer.update(*new[2 * index : 2 * index + 2])


def _parts(cache: Any) -> list[Any]:
    is_pair = isinstance(cache, caches.EncoderDecoderCache)
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def _contents(cache: Any) -> list[Tensor]:
    return [tensor for part in _parts(cache) for layer in part.layers for tensor in (layer.keys, layer.values)]


def _outline(name: str, value: Any) -> Hashable:
    """What a compiled step fixes of an argument."""
    if not isinstance(value, Tensor):
        return name, repr(value)
    is_padded = name.endswith("attention_mask") or name == "encoder_outputs"
    return name, value.dtype, (len(value), *value.shape[2:]) if is_padded else value.shape


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    return F.pad(tensor, (0, 0) * (tensor.dim() - axis - 1) + (0, size - tensor.shape[axis]))


class Generation:
    """The `generate` of an inference model."""

    def __init__(self, model: Any, wrap: Callable[[torch.nn.Module], Any]) -> None:
        """`wrap` makes an inference model of a module."""
        self._model, self._wrap = model, wrap
        self._is_pair = model.config.is_encoder_decoder
        self._mask = "decoder_attention_mask" if self._is_pair else "attention_mask"
        #: The compiled step, what it was compiled for, and whether it has been seen to agree with the module.
        self.runner: Any = None
        self._signature: Hashable = None
        self._agrees: bool | None = None
        self._loan: _Loan | None = None
        self._wanted = 0

    def __call__(self, settings: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A step that first rearranges the beams is a second program.
        self._settings = {**settings, "shapes": 2}
        stand_in = copy.copy(self._model)
        stand_in.forward = functools.wraps(self._model.forward)(lambda *a, **k: self._forward(a, k))
        self._wanted = min(kwargs.get("max_new_tokens") or 0, _MOST_IN_ADVANCE)
        try:
            return stand_in.generate(*args, **kwargs)
        finally:
            self._end_loan()

    def _end_loan(self) -> None:
        loan, self._loan = self._loan, None
        if loan:
            loan.give_back()

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(kwargs)
        cache: Any = given.pop(_CACHE, None)
        loan = self._loan
        tokens = given.get("decoder_input_ids" if self._is_pair else "input_ids")
        if args or tokens is None or not isinstance(cache, caches.Cache):
            return self._eagerly(args, kwargs, "it is not given token ids and a cache" * (not self._is_pair))
        if tokens.shape[1] != 1 or not cache.get_seq_length():
            return self._eagerly(args, kwargs, "")
        if self._is_pair:
            given["encoder_outputs"] = given["encoder_outputs"][0]
        signature = tuple(_outline(name, value) for name, value in given.items())
        if loan and loan.is_open and loan.cache is cache and loan.length < loan.positions:
            if loan.signature != signature:
                self._agrees = False
                return self._eagerly(args, kwargs, "its arguments change their shapes from token to token")
            return CausalLMOutputWithPast(logits=loan.decode(self._fitted(given, loan)), **{_CACHE: cache})
        self._end_loan()
        if reason := self._why_not(cache, given):
            return self._eagerly(args, kwargs, reason)
        self._prepare(cache, given, signature)
        if self._agrees is False:
            return self._eagerly(args, kwargs, "")
        configure(self.runner, **self._settings)
        expected = None if self._agrees else self._model(**kwargs | {_CACHE: copy.deepcopy(cache)}).logits
        self._loan = loan = _Loan(cache, self.runner, signature)
        try:
            logits = loan.decode(self._fitted(given, loan))
            if expected is not None:
                allowed = torch.finfo(expected.dtype).eps ** 0.5 * 2 * float(expected.nan_to_num(0, 0, 0).abs().max())
                torch.testing.assert_close(logits, expected, rtol=0, atol=allowed)
        except Exception as error:
            if self._agrees:
                raise
            self._agrees, loan.length = False, loan.first
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return self._eagerly(args, kwargs, f"with a cache of fixed size it does not give the same logits ({cause})")
        self._agrees = True
        return CausalLMOutputWithPast(logits=logits, **{_CACHE: cache})

    def _eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
        self._end_loan()
        if reason:
            warnings.warn(f"generate runs this model in plain PyTorch, since {reason}.", stacklevel=1)
        return self._model(*args, **kwargs)

    def _why_not(self, cache: Any, given: dict[str, Any]) -> str:
        layers = [layer for part in _parts(cache) for layer in part.layers]
        if any(type(part) is not caches.DynamicCache for part in _parts(cache)):
            return "its cache is not the default one"
        if any(type(layer) not in _PLAIN_LAYERS or not layer.get_seq_length() for layer in layers):
            return "its cache holds more than keys and values for each layer"
        if any(value for name, value in given.items() if name in ("output_attentions", "output_hidden_states")):
            return "attentions or hidden states are asked for"
        if any(t.dtype == torch.float64 or not t.is_cpu for t in [*_contents(cache), *tensors_in(given)]):
            return "it is in float64, or not on the CPU"
        masks = [value for name, value in given.items() if name.endswith("attention_mask") and value is not None]
        if any(getattr(mask, "ndim", 0) != 2 for mask in masks):
            return "its attention mask is not one row for each sequence"
        return "it is in training mode" * any(module.training for module in self._model.modules())

    def _prepare(self, cache: Any, given: dict[str, Any], signature: Hashable) -> None:
        """Keep the compiled step if the cache fits it, and else make another."""
        contents, own = _contents(cache), 2 * len(_parts(cache)[0].layers)
        length, source = int(cache.get_seq_length()), contents[-1].shape[2] if self._is_pair else 0
        is_masked = given.get("attention_mask") is not None
        signature = signature, tuple((*t.shape[:2], t.shape[3], t.dtype) for t in contents), is_masked or source
        held = [tensor.shape[2] for tensor in self.runner.model.tensors] if signature == self._signature else None
        if held and held[0] > length and held[-1] >= source:
            return
        positions = _LEAST_POSITIONS << ((length + self._wanted) // _LEAST_POSITIONS).bit_length()
        source += -source % _SOURCE_STEP * is_masked
        sizes = [positions] * own + [source] * (len(contents) - own)
        shapes = [torch.Size((*t.shape[:2], size, t.shape[3])) for t, size in zip(contents, sizes, strict=True)]
        with torch.inference_mode(False):
            self.runner = self._wrap(_Step(self._model, shapes, contents[0].dtype, own))
        self._signature, self._agrees = signature, None

    def _fitted(self, given: dict[str, Any], loan: _Loan) -> dict[str, Any]:
        """The arguments, with those that grow padded to the step's sizes."""
        sizes = {"attention_mask": loan.source_positions, "encoder_outputs": loan.source_positions}
        sizes[self._mask] = loan.positions
        return given | {
            name: _padded(given[name], 1, size) for name, size in sizes.items() if given.get(name) is not None
        }
