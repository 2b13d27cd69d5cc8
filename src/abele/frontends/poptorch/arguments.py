"""The arguments of a call: matched to `forward`'s parameters, and checked against those of the first call."""

import inspect
from collections.abc import Callable

from abele.capture.arguments import Arguments
from abele.capture.structure import Mismatch
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.settings import require
from abele.ir import TensorSpec
from abele.ir.trees import Args, Kwargs

_REQUIRED = inspect.Parameter.empty
_MORE = "set ABELE_SHAPES, or call abele.configure(model, shapes=N), to allow that many programs on the same weights"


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

    def __init__(self, function: Callable[..., object]) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        self._ordered = {p.name: p.default for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD}
        self._named = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
        self._rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None)
        self._any_name = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._names = list(self._ordered)

    def bind(self, args: Args, kwargs: Kwargs) -> Arguments:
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
