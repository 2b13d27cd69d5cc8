"""transformers' own `generate`, on compiled steps that share the weights and keep the cache.

This is what the requests to one model share. They take turns a step at a time, and hold nothing between steps.
"""

import contextlib
import functools
import threading
import time
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch

from abele.adapters.transformers import generating_part
from abele.adapters.transformers.encoders import Encoder
from abele.adapters.transformers.loans import Decoder
from abele.adapters.transformers.requests import Request
from abele.adapters.transformers.steps import Compiled, Wrap
from abele.torch_compat.modules import without_hooks

#: For how many batch sizes and cache sizes the steps are kept.
_MOST_DECODERS = 8
#: A change of turn copies two caches. So a request waits this many seconds, unless the other pauses for the second.
_TURN, _PAUSE = 0.1, 0.01
#: With this many weights, a step takes so long in PyTorch's kernels that `auto` compiles it at once.
_MANY_WEIGHTS = 2**24
#: In the `generate` of a module that holds the model: who serves it, and with which settings.
_OUTER: ContextVar[tuple["Generation", Mapping[str, object]] | None] = ContextVar("outer", default=None)
#: For each model that such a module is running: how many do, and any `generate` that the model itself had.
_DIVERSIONS: dict[torch.nn.Module, tuple[int, Any]] = {}
_DIVERTING = threading.Lock()


class Generation:
    """The `generate` of an inference model."""

    def __init__(self, module: torch.nn.Module, wrap: Wrap, lock: "threading.RLock") -> None:
        """`module` is a model of transformers, or holds one as peft's do."""
        self._module, self.wrap, self.lock = module, wrap, threading.Condition(lock)
        #: The request that took the last step, and when that ended.
        self._last: tuple[Request, float] | None = None
        self._start_over()

    def _start_over(self) -> None:
        self.model = generating_part(self._module)
        #: The one that was used last comes last.
        self.decoders: list[Decoder] = []
        self.encoder: Encoder | None = None
        #: The kinds of call that stay in plain PyTorch, and whether all do.
        self.unfit: set[Hashable] = set()
        self.is_given_up = False

    @property
    def runner(self) -> Any:
        return self.decoders[-1].executor if self.decoders else None

    def note_use(self, decoder: Decoder) -> None:
        if decoder in self.decoders:
            self.decoders = [*(other for other in self.decoders if other is not decoder), decoder][-_MOST_DECODERS:]

    def _compiled(self) -> list[Compiled]:
        return [*self.decoders, *filter(None, [self.encoder])]

    def close(self) -> None:
        for decoder in self.decoders:
            decoder.vacate()
        for compiled in self._compiled():
            compiled.executor.destroy()

    def __call__(self, settings: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.lock:
            if self.model is not generating_part(self._module):
                self._start_over()
            model = self.model
        if model is self._module:
            return self._generate(settings, args, kwargs)
        token = _OUTER.set((self, settings))
        try:
            with _diverted(model):
                return self._module.generate(*args, **kwargs)  # type: ignore[operator]
        finally:
            _OUTER.reset(token)

    def _generate(self, settings: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.lock:
            if any(compiled.executor._is_outdated() for compiled in self._compiled()):
                self._start_over()
            model = self.model
            is_large = sum(weight.numel() for weight in model.parameters()) >= _MANY_WEIGHTS
            request = Request(self, {**settings, "at_once": is_large}, kwargs.get("max_new_tokens") or 0)
        stand_in = self._standing_for(model, request, request.forward)
        vars(stand_in).pop("generate", None)
        # For a static cache, `generate` would work out the full masks, which the steps do themselves.
        stand_in.create_masks_for_generate = lambda attention_mask, **_: attention_mask

        def get_encoder(*args: object, **kwargs: object) -> object:
            encoder = model.get_encoder(*args, **kwargs)
            return self._standing_for(encoder, request, functools.partial(request.encode, encoder))

        if model.config.is_encoder_decoder:
            stand_in.get_encoder = get_encoder
        try:
            return stand_in.generate(*args, **kwargs)
        finally:
            request.end_loan()
            with self.lock:
                self._last = None if self._last and self._last[0] is request else self._last
                self.lock.notify_all()

    def _standing_for(self, module: torch.nn.Module, request: Request, step: Callable[..., Any]) -> Any:
        @functools.wraps(module.forward)
        def forward(*args: object, **kwargs: object) -> object:
            with self._turn_of(request):
                return step(args, kwargs)

        stand_in = without_hooks(module)  # The step runs them.
        stand_in.forward = forward
        return stand_in

    @contextlib.contextmanager
    def _turn_of(self, request: Request) -> Iterator[None]:
        deadline = time.monotonic() + _TURN
        with self.lock:
            while self._last and self._last[0] is not request:
                if (left := min(deadline, self._last[1] + _PAUSE) - time.monotonic()) <= 0:
                    break
                self.lock.wait(left)
            try:
                yield
            finally:
                self._last = request, time.monotonic()


@contextlib.contextmanager
def _diverted(model: torch.nn.Module) -> Iterator[None]:
    """Inside, the model's `generate` is ours for the modules that hold it. Any other caller gets its own."""
    with _DIVERTING:
        users, own = _DIVERSIONS.get(model, (0, vars(model).get("generate")))
        _DIVERSIONS[model], vars(model)["generate"] = (users + 1, own), types.MethodType(_divert, model)
    try:
        yield
    finally:
        with _DIVERTING:
            users, own = _DIVERSIONS.pop(model)
            if users > 1:
                _DIVERSIONS[model] = users - 1, own
            elif own:
                vars(model)["generate"] = own
            else:
                del vars(model)["generate"]


def _divert(model: Any, *args: Any, **kwargs: Any) -> Any:
    if (outer := _OUTER.get()) and outer[0].model is model:
        return outer[0]._generate(outer[1], args, kwargs)
    own = _DIVERSIONS.get(model, (0, None))[1]
    return own(*args, **kwargs) if own else type(model).generate(model, *args, **kwargs)
