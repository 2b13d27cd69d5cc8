"""One call of `generate`. Each of its steps is compiled and checked, or else runs in plain PyTorch."""

import copy
import warnings
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import cache_utils as caches
from transformers.modeling_outputs import CausalLMOutputWithPast

from abele.adapters.transformers.calls import SOURCE_STEP, TokenCall
from abele.adapters.transformers.encoders import Encoder
from abele.adapters.transformers.loans import Decoder, Loan
from abele.adapters.transformers.steps import (
    CACHE,
    MOST_PROGRAMS,
    Compiled,
    Lengths,
    Step,
    Unfit,
    assert_agrees,
    contents,
    leaving_no_mark,
    parts,
)
from abele.ir.trees import Args, Kwargs
from abele.runtime.settings import Settings

if TYPE_CHECKING:
    from abele.adapters.transformers.generation import Generation

#: A cache has room for this many positions times a power of two, and for at most so many tokens that are yet to come.
_LEAST_POSITIONS, _MOST_IN_ADVANCE = 256, 768


class Request:
    def __init__(self, shared: "Generation", settings: Mapping[str, Any], wanted: int) -> None:
        self._shared, self._model, self._settings = shared, shared.model, settings
        self._is_pair, self._wanted = self._model.config.is_encoder_decoder, min(wanted, _MOST_IN_ADVANCE)
        #: Narrow weights give other logits, so the steps are then checked by running them in plain PyTorch.
        self._is_narrow = bool(Settings.of(**settings).weights)
        self._loan: Loan | None = None
        self._caught_up: list[Compiled] = []

    def end_loan(self) -> None:
        loan, self._loan = self._loan, None
        if loan:
            loan.give_back()

    def _catch_up(self, compiled: Compiled, own: list[str]) -> None:
        if compiled not in self._caught_up:
            compiled.catch_up(self._settings, own)
            self._caught_up.append(compiled)

    def encode(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shared = self._shared
        if not shared.encoder or shared.encoder.module is not module:
            shared.encoder = Encoder(module, shared.wrap)
        self._catch_up(shared.encoder, [])
        try:
            if not args and (result := shared.encoder.encode(kwargs, self._is_narrow)) is not None:
                return result
        except Unfit as unfit:
            _warn("this model's encoder", str(unfit))
        return module(*args, **kwargs)

    def forward(self, args: Args, kwargs: Kwargs) -> object:
        shared, loan, cache = self._shared, self._loan, kwargs.get(CACHE)
        if args or kwargs.get("decoder_" * self._is_pair + "input_ids") is None or not isinstance(cache, caches.Cache):
            is_start = self._is_pair or (isinstance(cache, caches.Cache) and not cache.get_seq_length())
            return self._eagerly(args, kwargs, "" if is_start else "it is not given token ids and a cache")
        call = TokenCall(self._model, kwargs, self._is_pair)
        if call.chunks and not call.can_be_cut():
            return self._eagerly(args, kwargs, "")
        signature, loan = call.signature(), loan if loan and loan.is_open and loan.cache is cache else None
        if loan and not call.chunks and loan.signature not in (None, signature):
            shared.is_given_up = True
            return self._eagerly(args, kwargs, "its arguments change their shapes from token to token")
        if shared.is_given_up or signature in shared.unfit:
            return self._eagerly(args, kwargs, "")
        decoder = loan.decoder if loan and call.fits(loan.decoder) else self._decoder_for(call)
        lengths = decoder and decoder.agrees.get(signature)
        is_checked = bool(lengths and lengths.cover(call.count, call.length + call.count))
        if not (loan and loan.decoder is decoder and is_checked):
            self.end_loan()
            if reason := call.why_not():
                return self._eagerly(args, kwargs, "" if call.chunks else reason)
            if not (decoder and is_checked):
                return self._check(call, decoder, signature)
            self._lend(cache, decoder)
        try:
            return self._run(call, signature)
        except Unfit as unfit:
            return self._instead(call, unfit, signature)

    def _decoder_for(self, call: TokenCall) -> Decoder | None:
        """The smallest that has room for the tokens to come, or else for this call."""
        fitting = [decoder for decoder in self._shared.decoders if call.fits(decoder)]
        end = call.end + self._wanted
        return min(fitting, key=lambda d: (d.positions < end, abs(d.positions - end), d.source_positions), default=None)

    def _instead(self, call: TokenCall, unfit: Unfit, signature: Hashable) -> object:
        assert self._loan
        self._loan.length = call.length
        if not unfit.is_for_now:
            self._shared.unfit.add(signature)
        return self._eagerly((), call.kwargs, str(unfit), "this model's prompts" if call.count > 1 else "this model")

    def _check(self, call: TokenCall, decoder: Decoder | None, signature: Hashable) -> Any:
        """A call of a new kind or length is run by the module too, which also shows the shapes of the cache."""
        sample = copy.deepcopy(call.cache)
        with leaving_no_mark(self._model):
            expected = self._model(**call.kwargs | {CACHE: sample}).logits
        held = [contents(part) for part in parts(sample)]
        if [len(part) for part in held] != [2 * len(part.layers) for part in parts(sample)] or not held[0]:
            self._shared.unfit.add(signature)
            reason = "" if call.chunks else "some layers keep no keys and values in its cache"
            return self._eagerly((), call.kwargs, reason)
        if len(parts(call.cache)[0].layers) != len(held[0]) // 2:
            return self._eagerly((), call.kwargs, "")
        self._lend(call.cache, self._kept_or_new(decoder, held, call))
        try:
            return self._run(call, signature, expected)
        except Unfit as unfit:
            return self._instead(call, unfit, signature)
        except Exception as error:
            reason = "with a cache of fixed size it does not give the same logits"
            return self._instead(call, Unfit.of(error, reason), signature)

    def _kept_or_new(self, decoder: Decoder | None, held: list[list[Tensor]], call: TokenCall) -> Decoder:
        """For a cache with these contents."""
        if decoder:
            forms = [
                [(*t.shape[:2], t.shape[3], t.dtype) for t in each] for each in (sum(held, []), decoder.step.tensors)
            ]
            if forms[0] == forms[1] and len(decoder.agrees) < MOST_PROGRAMS:
                return decoder
            self._shared.decoders = [other for other in self._shared.decoders if other is not decoder]
        source = held[-1][0].shape[2]
        source += -source % SOURCE_STEP * call.has_mask
        sizes = _LEAST_POSITIONS << ((call.end + self._wanted - 1) // _LEAST_POSITIONS).bit_length(), source
        shapes = [(*t.shape[:2], size, t.shape[3]) for part, size in zip(held, sizes, strict=False) for t in part]
        with torch.inference_mode(False):
            decoder = Decoder(Step(self._model, shapes, held[0][0].dtype, len(held[0])), self._shared.wrap)
        self._shared.decoders.append(decoder)
        return decoder

    def _lend(self, cache: object, decoder: Decoder) -> None:
        self._shared.note_use(decoder)
        self._catch_up(decoder, decoder.step.names)
        self._loan = Loan(cache, decoder, self._shared.lock)

    def _run(self, call: TokenCall, signature: Hashable, expected: Tensor | None = None) -> object:
        loan = self._loan
        assert loan
        if expected is not None and self._is_narrow:
            with loan.rehearsing(), leaving_no_mark(self._model):
                assert_agrees(_steps(call, loan, False)[0], expected)
        logits, *source = _steps(call, loan, True)
        if expected is not None:
            if not self._is_narrow:
                assert_agrees(logits, expected)
            longest = loan.length if call.chunks else max(2 * loan.length, _LEAST_POSITIONS // 2)
            agrees = loan.decoder.agrees
            agrees[signature] = Lengths(call.count, call.count, loan.length, longest).joined(agrees.get(signature))
        if not call.chunks:
            loan.signature = signature
        if source:
            loan.take_source(source, call.given["encoder_outputs"].shape[1])
        return CausalLMOutputWithPast(logits=logits, **{CACHE: loan.cache})

    def _eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str, what: str = "this model") -> Any:
        self.end_loan()
        _warn(what, reason)
        return self._model(*args, **kwargs)


def _warn(what: str, reason: str) -> None:
    if reason:
        warnings.warn(f"generate runs {what} in plain PyTorch, since {reason}.", stacklevel=1)


def _steps(call: TokenCall, loan: Loan, are_compiled: bool) -> list[Tensor]:
    """The logits, and after a prompt the source's keys and values."""
    if not call.chunks:
        return loan.advance(call.fitted(call.given, loan.decoder), 1, 1, False)[:1]
    pieces, paths = [], set()
    for start, size in call.chunks:
        real = min(size, call.count - start)
        piece, *source = loan.advance(call.fitted(call.chunk(start, size), loan.decoder), real, size, True)
        pieces.append(piece[:, :real])
        paths.add(loan.decoder.executor._compiled().paths.path if are_compiled else None)
    if len(paths) > 1:  # The whole prompt would have gone one way.
        raise Unfit("", is_for_now=True)
    return [torch.cat(pieces, 1)[:, -call.given.get("logits_to_keep", 0) :], *source]
