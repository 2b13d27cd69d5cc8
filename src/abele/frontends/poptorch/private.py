"""The SDK's private classes and helpers that libraries import, subclass or reach for on an executor."""

import copy
from collections.abc import Callable, Iterable

import torch

from abele.capture.arguments import Arguments
from abele.capture.structure import Mismatch, tensors_in, with_tensors
from abele.frontends.poptorch.arguments import Signature, refusal
from abele.frontends.poptorch.program import CompiledModule
from abele.ir.trees import Args, Kwargs


class ArgsParser:
    """Matches the arguments of a call to the parameters of a module's `forward`, or of a function."""

    class Args:
        def __init__(self) -> None:
            self.args: list[object] = []
            self.arg_names: list[str] = []
            self.kwargs: dict[str, object] = {}

        def appendArg(self, arg: object, name: str) -> None:
            self.args.append(arg)
            self.arg_names.append(name)

        def setNamedArg(self, name: str, arg: object) -> None:
            self.kwargs[name] = arg

        def popArg(self) -> None:
            del self.args[-1], self.arg_names[-1]

        def clone(self) -> "ArgsParser.Args":
            other = ArgsParser.Args()
            vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
            return other

        def forEach(self, fn: Callable[[torch.Tensor], object]) -> None:
            self.args, self.kwargs = with_tensors((self.args, self.kwargs), map(fn, self.asPackedFlatTuple()))

        def asPackedFlatTuple(self, canonical_args: "ArgsParser.Args | None" = None) -> tuple[torch.Tensor, ...]:
            """The tensors, in the order that `canonical_args` has them in."""
            if canonical_args is None:
                return tuple(tensors_in((self.args, self.kwargs)))
            expected = canonical_args._arguments()
            try:
                return tuple(expected.match(self._arguments()))
            except Mismatch as mismatch:
                raise refusal(mismatch, [expected]) from None

        def validateInputs(self, inputs: "ArgsParser.Args") -> None:
            inputs.asPackedFlatTuple(self)

        def _arguments(self) -> Arguments:
            return Arguments(self.args, self.arg_names, self.kwargs, len(self.args), tuple(self.kwargs))

    #: Subclasses that skip `__init__` take any arguments.
    _signature = Signature(lambda *args, **kwargs: None)

    def __init__(self, model: object) -> None:
        if not callable(model):
            raise TypeError(f"Expected a torch.nn.Module or a callable, but got {type(model).__name__}.")
        self._signature = Signature(model.forward if isinstance(model, torch.nn.Module) else model)

    def __call__(self, args: Iterable[object], kwargs: dict[str, object], fast_path: bool = False) -> "ArgsParser.Args":
        bound, result = self._signature.bind(tuple(args), kwargs), ArgsParser.Args()
        result.args, result.arg_names, result.kwargs = bound.args, list(bound.arg_names), bound.kwargs
        return result


class _Parsed(Signature):
    """A model's signature, behind a parser that a library has put in."""

    def __init__(self, function: Callable[..., object], parser: "ArgsParser") -> None:
        super().__init__(function)
        self._parser = parser

    def bind(self, args: Args, kwargs: Kwargs) -> Arguments:
        parsed = self._parser(args, kwargs, False)
        return super().bind(tuple(parsed.args), parsed.kwargs)


class PrivateNames:
    """The part of `PoplarExecutor` that only libraries use."""

    _model: torch.nn.Module
    _signature: Signature
    _executable: CompiledModule | None

    @property
    def _executable_inputs(self) -> Arguments | None:
        return self._executable.arguments if self._executable else None

    @property
    def _args_parser(self) -> object:
        return vars(self).setdefault("_parser", ArgsParser(self._model))

    @_args_parser.setter
    def _args_parser(self, parser: "ArgsParser | None") -> None:
        vars(self)["_parser"], forward = parser, self._model.forward
        self._signature = Signature(forward) if parser is None else _Parsed(forward, parser)
