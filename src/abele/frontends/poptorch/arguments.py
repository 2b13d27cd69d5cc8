"""The arguments of a call: matched to `forward`'s parameters, and checked against those of the first call."""

import copy
import inspect
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.settings import require
from abele.frontends.poptorch.structure import Mismatch, leaves_of, match, match_keys, tensors_in, with_tensors
from abele.ir import TensorSpec

_REQUIRED = inspect.Parameter.empty
_MORE = "set ABELE_SHAPES, or call abele.configure(model, shapes=N), to allow that many programs on the same weights"


@dataclass
class Arguments:
    """One call's arguments, with defaults filled in, in the order of `forward`'s parameters."""

    args: list[Any]
    arg_names: list[str]
    kwargs: dict[str, Any]
    #: How many the caller gave by position, and which by name.
    positional: int
    keywords: tuple[str, ...]

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    def named(self) -> dict[str, Any]:
        return dict(zip(self.arg_names, self.args, strict=True)) | self.kwargs

    def is_nested(self) -> bool:
        return any(not isinstance(value, torch.Tensor) and tensors_in(value) for value in self.named().values())

    def objects(self) -> list[Any]:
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

    def call(self, function: Callable[..., Any]) -> Any:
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


def refusal(mismatch: Mismatch, compiled: list[Arguments]) -> Error:
    """For arguments that none of a model's programs takes."""
    if len(compiled) == 1:
        return Error(
            f"{mismatch}\nThe first call fixes the shapes, dtypes and non-tensor values of a model's arguments. To "
            f"compile it for others, call destroy() on it, or {_MORE}."
        )
    seen = "".join(f"\n  {', '.join(str(TensorSpec.of(t)) for t in arguments.tensors())}" for arguments in compiled)
    return Error(
        f"{mismatch}\nThe model has all the {len(compiled)} programs that it is allowed. Their tensors are:{seen}\n"
        f"Pad the inputs to one of these, or {_MORE}."
    )


class Signature:
    """`forward`'s parameters. Binding is done here because `inspect` takes longer over it than a small model runs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        self._ordered = {p.name: p.default for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD}
        self._named = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
        self._rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None)
        self._any_name = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._names = list(self._ordered)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        values, names, count = list(args), self._names, len(args)
        if count > len(names):
            require(self._rest, f"Too many arguments provided: expected {names} ({len(names)}) but got {count}.")
            names = names + [f"*{self._rest}[{index}]" for index in range(count - len(names))]
        extra = dict(self._named)
        for name, value in kwargs.items():
            if name in self._ordered:
                if name in names[:count]:
                    raise AssertionError(f"Parameter {name} was passed more than once.")
            elif self._any_name or name in extra:
                extra[name] = value
            else:
                raise AssertionError(f"{name} is not a valid parameter. forward takes {[*names, *self._named]}.")
        values += [kwargs.get(name, self._ordered[name]) for name in names[count:]]
        for name, value in (*zip(names[count:], values[count:], strict=True), *extra.items()):
            if value is _REQUIRED:
                raise Error(f"Mandatory parameter {name} missing.")
        return Arguments(values, names, extra, count, tuple(kwargs))
