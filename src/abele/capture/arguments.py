"""The arguments of a call, and whether those of another differ by more than the values of their tensors."""

import copy
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from abele.capture.structure import Mismatch, leaves_of, match, match_keys, tensors_in, with_tensors
from abele.ir.trees import Kwargs


@dataclass
class Arguments:
    """One call's arguments, with defaults filled in, in the order of `forward`'s parameters."""

    args: list[object]
    arg_names: list[str]
    kwargs: Kwargs
    #: How many the caller gave by position, and which by name.
    positional: int
    keywords: tuple[str, ...]

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    def named(self) -> dict[str, object]:
        return dict(zip(self.arg_names, self.args, strict=True)) | self.kwargs

    def is_nested(self) -> bool:
        return any(not isinstance(value, torch.Tensor) and tensors_in(value) for value in self.named().values())

    def objects(self) -> list[object]:
        """What the forward pass is given as it is: modules, functions, and objects that hold no tensor."""
        return [leaf for leaf in leaves_of((self.args, self.kwargs)) if not isinstance(leaf, torch.Tensor)]

    def with_tensors(self, tensors: Iterable[torch.Tensor], whole: Container[int] = ()) -> "Arguments":
        args, kwargs = with_tensors((self.args, self.kwargs), tensors, whole)
        return Arguments(args, self.arg_names, kwargs, self.positional, self.keywords)

    def without_values(self) -> "Arguments":
        """A record of the call that keeps no tensor's data alive, and that later changes to arrays do not reach."""
        record = self.with_tensors(torch.empty(t.shape, dtype=t.dtype, device="meta") for t in self.tensors())
        record.args = [copy.copy(value) if isinstance(value, np.ndarray) else value for value in record.args]
        return record

    def call(self, function: Callable[..., object]) -> object:
        """Pass the arguments as the caller did, since decorators and hooks can tell. Default tensors go by name."""
        named = dict(zip(self.arg_names[self.positional :], self.args[self.positional :], strict=True)) | self.kwargs
        passed = {name: value for name, value in named.items() if name in self.keywords or tensors_in(value)}
        return function(*self.args[: self.positional], **passed)

    def match(self, given: "Arguments") -> list[torch.Tensor]:
        """The tensors of a later call, in the order of this one's. Raises `Mismatch` if more than values differ."""
        if len(given.args) != len(self.args):
            expected = f"expected {len(self.args)} arguments but got {len(given.args)}"
            raise Mismatch(f"Number of positional arguments mismatch: {expected}.")
        found: list[torch.Tensor] = []
        for name, first, now in zip(self.arg_names, self.args, given.args, strict=True):
            match(name, first, now, found)
        if self.kwargs or given.kwargs:
            match_keys("named arguments", self.kwargs, given.kwargs)
            for name, first in self.kwargs.items():
                match(name, first, given.kwargs[name], found)
        return found

    def takes(self, given: "Arguments") -> bool:
        try:
            self.match(given)
        except Mismatch:
            return False
        return True
