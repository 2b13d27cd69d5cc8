"""Modules that `generate` compiles, and the one with a cache of fixed size as its state."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils as caches
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from abele.capture.halves import HALVES, QuickHalves
from abele.capture.places import Snapshot
from abele.capture.printing import holding_prints
from abele.errors import Untraceable
from abele.ir.step import STATE
from abele.runtime import configure

#: What this version of transformers calls a cache, as an argument and as a result.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
#: The most kinds of call that one compiled module takes.
MOST_PROGRAMS = 16
#: Makes an inference model.
Wrap = Callable[[torch.nn.Module], Any]


class Unfit(Exception):
    """The compiled steps cannot take a call, for the reason that the user is given, if any."""

    def __init__(self, reason: str, is_for_now: bool = False) -> None:
        super().__init__(reason)
        self.is_for_now = is_for_now

    @classmethod
    def of(cls, error: Exception, reason: str) -> "Unfit":
        return cls(f"{reason} ({type(error).__name__}: {str(error).partition(chr(10))[0]})")


class Lengths(NamedTuple):
    """The counts of new tokens, and the lengths of the whole sequence, that checks lie on both sides of."""

    fewest: int
    most: int
    shortest: int
    longest: int

    def cover(self, count: int, length: int) -> bool:
        return self.fewest <= count <= self.most and (count == 1 or self.shortest <= length) and length <= self.longest

    def joined(self, other: "Lengths | None") -> "Lengths":
        return Lengths(*(pick(pair) for pick, *pair in zip((min, max) * 2, self, other or self, strict=True)))


@contextmanager
def leaving_no_mark(model: torch.nn.Module) -> Iterator[None]:
    """Around a run in plain PyTorch that is only a check."""
    world = Snapshot({"self": model})
    has_halves = torch.is_autocast_enabled("cpu") or any(weight.dtype in HALVES for weight in model.parameters())
    try:
        with holding_prints([]), torch.random.fork_rng(devices=[]), QuickHalves() if has_halves else nullcontext():
            yield
    finally:
        world.restore()


def assert_agrees(found: Tensor, expected: Tensor) -> None:
    allowed = torch.finfo(expected.dtype).eps ** 0.5 * 2 * float(expected.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(found, expected, rtol=0, atol=allowed)


class Compiled:
    """A module's programs, and for each kind of call the lengths for which it agrees with the user's model."""

    def __init__(self, module: torch.nn.Module, wrap: Wrap) -> None:
        self.executor, self.agrees = wrap(module), dict[Hashable, Lengths]()

    def __call__(self, *args: Any) -> Any:
        try:
            return self.executor(*args)
        except Untraceable as cause:
            raise Unfit(f"its steps cannot be compiled ({cause})") from None

    def catch_up(self, settings: Mapping[str, object], own: Collection[str] = ()) -> None:
        """Take these settings, and the weights that the module has now, but for the step's `own` state."""
        # A step that first rearranges the beams is a second program for its kind of call.
        self.executor._abele_settings = {**settings, "shapes": 2 * MOST_PROGRAMS}
        configure(self.executor)
        if self.executor.isCompiled():
            weights, state = self.executor._compiled().module_weights, self.executor._abele_engine().state
            # One that still shares the engine's memory has not been written.
            apart = {
                name: tensor
                for name, tensor in weights.tensors.items()
                if name not in own and not (name in state.memories and state.memories[name].is_in(tensor))
            }
            slots = state.replicas[0]
            if changed := [name for name, t in apart.items() if not torch.equal(t, slots[STATE + name].cpu())]:
                weights.send(changed)


def pairs(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return list(zip(tensors[::2], tensors[1::2], strict=True))


def parts(cache: Any) -> list[Any]:
    is_pair = isinstance(cache, caches.EncoderDecoderCache)
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def contents(part: Any) -> list[Tensor]:
    """The keys and values of each layer that has any, without the room that a static one has left."""
    lengths = [(layer, int(layer.get_seq_length())) for layer in part.layers]
    return [tensor[:, :, :length] for layer, length in lengths if length for tensor in (layer.keys, layer.values)]


def _static(keys: Tensor, values: Tensor, length: object) -> caches.StaticLayer:
    layer = caches.StaticLayer(keys.shape[2])
    layer.keys, layer.values, layer.cumulative_length, layer.is_initialized = keys, values, length, True
    vars(layer).update(device=keys.device, dtype=keys.dtype)
    return layer


class Step(torch.nn.Module):
    """Takes some tokens. Its buffers are the keys and values of each layer: its own, and then the source's."""

    def __init__(self, model: torch.nn.Module, shapes: list[Any], dtype: torch.dtype, own: int) -> None:
        super().__init__()
        self.model, self.own, self.names = model, own, [f"cache{index}" for index in range(len(shapes))]
        for name, shape in zip(self.names, shapes, strict=True):
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.names]

    def forward(
        self, position: Tensor, order: Tensor | None, arguments: dict[str, object], is_prompt: bool
    ) -> list[Tensor]:
        return self.run_on(self.tensors, position, order, arguments, is_prompt)

    def run_on(
        self,
        tensors: list[Tensor],
        position: Tensor,
        order: Tensor | None,
        arguments: dict[str, object],
        is_prompt: bool,
    ) -> list[Tensor]:
        """Gives the logits, and for a prompt the source's keys and values too, which later steps only read."""
        own, source = tensors[: self.own], tensors[self.own :]
        for tensor in own if order is not None else ():
            tensor.copy_(tensor[order])
        cache: Any = caches.Cache([_static(*pair, position.clone()) for pair in pairs(own)])
        across = caches.DynamicCache()
        if source:
            held = caches.Cache([_static(keys, values, keys.shape[2]) for keys, values in pairs(source)])
            cache = caches.EncoderDecoderCache(cache, across if is_prompt else held)
            arguments = arguments | {"encoder_outputs": BaseModelOutput(arguments["encoder_outputs"])}
        logits, new = self.model(**arguments, **{CACHE: cache}).logits, contents(across)
        # State that no step wrote would count as weights, and each new source would have them all packed again.
        for tensor, value in zip(source if new else (), new, strict=True):
            tensor.copy_(value)
        return [logits, *new]
