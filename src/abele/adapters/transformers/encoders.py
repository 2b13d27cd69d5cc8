"""The encoder that `generate` runs first. Tokens with a mask are padded, so that many lengths share a program."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from abele.adapters.transformers.calls import SOURCE_STEP, padded, why_not
from abele.adapters.transformers.steps import (
    MOST_PROGRAMS,
    Compiled,
    Lengths,
    Unfit,
    Wrap,
    assert_agrees,
    leaving_no_mark,
)
from abele.capture.forward import autocast_dtype
from abele.capture.structure import tensors_in


class _States(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, arguments: dict[str, object]) -> list[Tensor]:
        return tensors_in(self.encoder(**arguments))


class Encoder(Compiled):
    def __init__(self, module: torch.nn.Module, wrap: Wrap) -> None:
        self.module, self._states, self._autocast = module, _States(module), autocast_dtype()
        super().__init__(self._states, wrap)
        self._unfit: set[Hashable] = set()

    def encode(self, given: dict[str, Any], is_narrow: bool) -> BaseModelOutput | None:
        """None if the call is one for plain PyTorch. `Unfit` says so the first time that one turns out to be."""
        tensors = {name: value for name, value in given.items() if tensors_in(value)}
        are_plain = all(isinstance(value, Tensor) for value in tensors.values())
        if not are_plain or why_not(self.module, given) or autocast_dtype() != self._autocast:
            return None
        length, fitted = 0, given
        if (
            tensors.keys() == {"input_ids", "attention_mask"}
            and given["input_ids"].shape == given["attention_mask"].shape
        ):
            length = given["input_ids"].shape[1]
            size = length + -length % SOURCE_STEP
            limit = getattr(getattr(self.module, "config", None), "max_position_embeddings", None) or size
            fitted = given | {name: padded(t, max(min(size, limit), length)) for name, t in tensors.items()}
        signature = tuple((k, (v.shape, v.dtype) if k in tensors else repr(v)) for k, v in fitted.items())
        lengths = self.agrees.get(signature)
        if signature in self._unfit or (not lengths and len(self.agrees) >= MOST_PROGRAMS):
            return None
        try:
            if lengths and lengths.cover(length, length):
                return BaseModelOutput(self(fitted)[0][:, : length or None])
            with leaving_no_mark(self.module):
                expected = self.module(**given)
            if list(getattr(expected, "keys", list)()) != ["last_hidden_state"]:
                raise Unfit("")
            states = self._checked(fitted, length, expected[0], is_narrow)
        except Unfit:
            self._unfit.add(signature)
            raise
        self.agrees[signature] = Lengths(*[length] * 4).joined(lengths)
        return BaseModelOutput(states)

    def _checked(self, fitted: dict[str, object], length: int, expected: Tensor, is_narrow: bool) -> Tensor:
        try:
            found = states = self(fitted)[0][:, : length or None]
            if is_narrow:
                with leaving_no_mark(self.module):
                    found = self._states(fitted)[0][:, : length or None]
            assert_agrees(found, expected)
        except Unfit:
            raise
        except Exception as error:
            raise Unfit.of(error, "with padding it does not give the same states") from None
        return states
