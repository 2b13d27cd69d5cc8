"""The sites of random ops, and real tensors that draw the very numbers which a trace of the same code would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from abele.ir.trees import Args, Kwargs, leaves
from abele.torch_compat.generator import is_marked, start_marked_stream
from abele.torch_compat.modes import DispatchMode, no_function_modes, no_modes
from abele.torch_compat.schemas import OpOverload, named_arguments, pure_form, written_arguments
from abele.trace.memory import on_copies
from abele.trace.random import GENERATOR_LOCK, mix, random_source, seeded
from abele.trace.rewrites import REWRITES


def next_site() -> int:
    """Drawn from torch's generator, so code that rewinds it (`torch.utils.checkpoint`) gets the same numbers."""
    with no_modes():
        return int(torch.randint(2**62, (), device="cpu"))


def is_random(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and named_arguments(op, args, kwargs).get("dropout_p", 1) != 0


def key_of_trip(key: Tensor, index: Tensor | int) -> Tensor:
    """Each trip of a loop has a seed of its own. The odd factor keeps nested loops' seeds apart."""
    seed, count = key
    return torch.stack([seed * 6364136223846793005 + index + 1, count])


class Region:
    """A loop or a branch. Its bodies have sites of their own, so that it is all one how often each of them runs."""

    def __init__(self) -> None:
        self._source = random_source()
        self._seed = next_site() if self._source else 0

    def body(self, number: int = 0, trip: Tensor | None = None) -> AbstractContextManager[None]:
        return self._within(number, trip) if self._source else nullcontext()

    @contextmanager
    def _within(self, number: int, trip: Tensor | None) -> Iterator[None]:
        draws = self._source if isinstance(self._source, Draws) else None
        with no_modes():
            state, key = torch.get_rng_state(), draws.key if draws else None
            (start_marked_stream if is_marked() else torch.default_generator.manual_seed)(self._seed + number)
            if draws and trip is not None:
                draws.key = key_of_trip(draws.key, trip)
        try:
            yield
        finally:
            with no_modes():
                torch.set_rng_state(state)
            if draws and key is not None:
                draws.key = key


class Draws(DispatchMode):
    """Gives each random op on real tensors the numbers of its site. It serves the rules that a trace has for those."""

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self.key, self.has_drawn = key, False

    def random_key(self) -> Tensor:
        self.has_drawn = True
        return self.key

    in_order = False
    new_site = staticmethod(next_site)
    assign = staticmethod(Tensor.copy_)

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        with no_function_modes():
            return self.call(op, args, kwargs or {})

    def call(self, op: OpOverload, args: Any, kwargs: Kwargs) -> Any:
        if not is_random(op, args, kwargs) or named_arguments(op, args, kwargs).get("generator") is not None:
            return op(*args, **kwargs)
        if op in REWRITES:
            with self:
                result = REWRITES[op](self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if (pure := pure_form(op)) is not None:
            return args[0].copy_(self.call(pure, args, kwargs))
        draw = self.random_key(), self.new_site()
        if written := written_arguments(op):
            result, *changed = seeded(*draw, on_copies, op, *args, **kwargs)
            targets = leaves([named_arguments(op, args, kwargs)[name] for name in written], Tensor)
            for target, value in zip(targets, changed, strict=True):
                target.resize_as_(value).copy_(value) if target.shape != value.shape else target.copy_(value)
            return next((target for target, value in zip(targets, changed, strict=True) if value is result), result)
        result, like = seeded(*draw, op, *args, **kwargs), args[0]
        is_alike = isinstance(like, Tensor) and isinstance(result, Tensor) and like.shape == result.shape
        return torch.empty_like(like, dtype=result.dtype).copy_(result) if is_alike else result


@contextmanager
def drawing(key: Tensor, device: torch.device, as_traced: bool) -> Iterator[Callable[[], bool]]:
    """Inside, random numbers follow from `key`. Gives a function that tells whether any has been drawn."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator = torch.default_generator if as_traced else generator
    with GENERATOR_LOCK if as_traced else nullcontext():
        users = generator.get_state()
        try:
            if as_traced:
                start_marked_stream()
                with Draws(key.clone()) as draws:
                    yield lambda: draws.has_drawn
            else:
                first = generator.manual_seed(mix(key, -1)).get_state()
                yield lambda: not torch.equal(first, generator.get_state())
        finally:
            generator.set_state(users)
