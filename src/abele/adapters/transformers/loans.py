"""A caller's cache, while its contents lie in a compiled step's state. Requests take turns on that state."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as caches

from abele.adapters.transformers.steps import Compiled, Step, Wrap, contents, pairs, parts
from abele.capture.forward import autocast_dtype


class Decoder(Compiled):
    """The steps for one batch size and one size of cache."""

    def __init__(self, step: Step, wrap: Wrap) -> None:
        super().__init__(step, wrap)
        self.step, self.autocast = step, autocast_dtype()
        (self.rows, _, self.positions, _), self.source_positions = step.tensors[0].shape, step.tensors[-1].shape[2]
        #: The loan whose contents the state has, and how many positions may not be zero.
        self.holder: Loan | None = None
        self.used = 0

    def state(self) -> list[Tensor]:
        """Without a copy, if it is on the CPU."""
        engine = self.executor._abele_engine()
        return list(engine.read_state(self.step.names, copy=False).values()) if engine else self.step.tensors

    def vacate(self) -> None:
        if self.holder:
            self.holder.parked, self.holder = [tensor.clone() for tensor in self.holder.held()], None

    def fill(self, tensors: list[Tensor], length: int) -> None:
        """Its own tensors end at `length`, and the source's start at 0. The rest is zero, as a NaN cannot be masked."""
        self.vacate()
        state, own = self.state(), self.step.own
        with torch.inference_mode(False), torch.no_grad():
            for index, held in enumerate(state):
                held[:, :, : self.used if index < own else None] = 0
            for index, (held, tensor) in enumerate(zip(state, tensors, strict=False)):
                end = length if index < own else tensor.shape[2]
                held[:, :, end - tensor.shape[2] : end] = tensor
        self.used = length
        if engine := self.executor._abele_engine():
            engine.write_state(dict(zip(self.step.names, state, strict=True)))


class _LentLayer(caches.DynamicLayer):
    """Takes a layer's place in the caller's cache while the step has its contents. Any other use brings them back."""

    def __init__(self, loan: "Loan", index: int) -> None:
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

    def __setattr__(self, name: str, value: object) -> None:
        self._loan.give_back()
        setattr(self._loan.layers[self._index], name, value)


class Loan:
    """Only its own request touches the cache. Another that needs the decoder leaves the contents `parked` here."""

    def __init__(self, cache: Any, decoder: Decoder, lock: contextlib.AbstractContextManager[object]) -> None:
        self.cache, self.decoder, self._lock = cache, decoder, lock
        self._own = parts(cache)[0]
        self.layers, self.first = self._own.layers, int(cache.get_seq_length())
        self.length, self.is_open = self.first, True
        self.parked = [tensor for part in parts(cache) for tensor in contents(part)] if self.first else []
        #: What the last single token came with.
        self.signature: Hashable = None
        #: How the rows have been rearranged since the last token, and since the loan began.
        self._order: Tensor | None = None
        self._whole_order = torch.arange(decoder.rows)
        #: While steps are only rehearsed, the copy of the state that they run on.
        self._copy: list[Tensor] | None = None
        self._own.layers = [_LentLayer(self, index) for index in range(len(self.layers))]

    def held(self) -> list[Tensor]:
        if self.decoder.holder is not self:
            return self.parked
        state, own = self.decoder.state(), self.decoder.step.own
        return [*(tensor[:, :, : self.length] for tensor in state[:own]), *state[own:]]

    def _take_decoder(self) -> None:
        if self.decoder.holder is not self:
            self.decoder.fill(self.parked, self.length)
            self.decoder.holder, self.parked = self, []

    def reorder(self, order: Tensor) -> None:
        self._order = order if self._order is None else self._order[order]
        self._whole_order = self._whole_order[order]

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Inside, steps run in plain PyTorch, and afterwards it is as if they had not."""
        self._take_decoder()
        before, self._copy = (self.length, self._order), [tensor.clone() for tensor in self.decoder.state()]
        try:
            yield
        finally:
            (self.length, self._order), self._copy = before, None

    def advance(self, arguments: dict[str, object], count: int, size: int, is_prompt: bool) -> list[Tensor]:
        """Run the step on `count` tokens. What it writes for padding up to `size` is masked until it is replaced."""
        self._take_decoder()
        decoder, given = self.decoder, (torch.tensor(self.length), self._order, arguments, is_prompt)
        decoder.used = max(decoder.used, self.length + size)
        results = decoder.step.run_on(self._copy, *given) if self._copy else decoder(*given)
        self.length, self._order = self.length + count, None
        return results

    def take_source(self, tensors: list[Tensor], length: int) -> None:
        """Put the source's keys and values where the caller's cache looks for them."""
        for index, pair in enumerate(pairs(tensors)):
            self.cache.cross_attention_cache.update(*(tensor[:, :, :length] for tensor in pair), index)
            self.cache.is_updated[index] = True

    def give_back(self) -> None:
        with self._lock:
            if not self.is_open:
                return
            self.is_open, self._own.layers = False, self.layers
            held = self.held()[: self.decoder.step.own] if self.length > self.first else []
            rows = torch.arange(self.decoder.rows) if self._order is None else self._order
            new = [tensor[:, :, self.first : self.length].index_select(0, rows) for tensor in held]
            if self.decoder.holder is self:
                self.decoder.holder = None
        for index, layer in enumerate(self.layers):
            layer.reorder_cache(self._whole_order)
            if new:
                layer.update(*new[2 * index : 2 * index + 2])
