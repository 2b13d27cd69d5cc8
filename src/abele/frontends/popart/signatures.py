"""The builder's methods for ops, described as data: each parameter, and the attribute that it becomes."""

import inspect
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from numpy.typing import DTypeLike

from abele.frontends.popart.diagnostics import debug_name
from abele.frontends.popart.draft import Draft
from abele.frontends.popart.errors import popart_exception, translated
from abele.frontends.popart.tensor_info import ONNX_TYPES, DataType, data_type
from abele.ir.trees import Args, Kwargs

REQUIRED: object = inspect.Parameter.empty
#: Takes whatever a user has passed, and raises a `TypeError` or a `ValueError` unless it fits.
Converter = Callable[..., object]
Item = TypeVar("Item")
integer = operator.index


def real(value: object) -> float:
    if not isinstance(value, numbers.Real | np.ndarray):
        raise TypeError
    return float(value)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def list_of(convert: Callable[..., Item]) -> Callable[..., list[Item]]:
    def converted(values: Iterable[object]) -> list[Item]:
        if isinstance(values, str):
            raise TypeError
        return [convert(value) for value in values]

    return converted


integers, reals, texts = list_of(integer), list_of(real), list_of(text)


def type_code(value: DataType | DTypeLike) -> int:
    return ONNX_TYPES[data_type(value)]


def subgraph(builder: object) -> onnx.GraphProto:
    if not isinstance(draft := getattr(builder, "_draft", None), Draft):
        raise TypeError
    return draft.graph


class Parameter(NamedTuple):
    name: str
    convert: Converter
    default: object = REQUIRED
    #: The name of the attribute, if it is not the parameter's.
    attribute: str = ""


ARGS = Parameter("args", texts)
NUM_OUTPUTS = Parameter("num_outputs", integer)
DEBUG = Parameter("debugContext", debug_name, "")


class NewNode(NamedTuple):
    """A node that is about to be added."""

    draft: Draft
    inputs: list[Any]
    outputs: int
    attributes: dict[str, Any]
    name: str


#: Checks a call, and may change it or give another in its place.
Prepare = Callable[[NewNode], NewNode | None]


class Op(NamedTuple):
    type: str
    parameters: Sequence[Parameter]
    inputs: tuple[int, float]
    #: How many outputs there are; with a `num_outputs` parameter, how many there may be.
    outputs: float = 1
    prepare: Prepare | None = None


class Opset:
    """The ops of one version of one domain, bound to a graph."""

    domain: str
    version: int

    def __init__(self, draft: Draft) -> None:
        self._draft = draft


def add_methods(opset: type[Opset], ops: Iterable[tuple[str, Op]]) -> None:
    for name, op in ops:
        setattr(opset, name, _method(name, op))


def _method(name: str, op: Op) -> Callable[..., object]:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    # `lambda` is a keyword, which a signature cannot show but a call can still pass.
    shown = [inspect.Parameter(p.name.replace("lambda", "lambda_"), kind, default=p.default) for p in op.parameters]
    signature = inspect.Signature([inspect.Parameter("self", kind), *shown])

    @translated
    def method(self: Opset, *args: object, **kwargs: object) -> list[str] | str | None:
        try:
            values = _bind(op.parameters, args, kwargs)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name}(): incompatible function arguments. The following argument types are supported:\n"
                f"    {name}{inspect.Signature(shown)}\n{error}"
            ) from None
        counted = "num_outputs" in values
        outputs = values.pop("num_outputs", op.outputs)
        call = NewNode(self._draft, values.pop("args", []), outputs, values, values.pop("debugContext"))
        _check_counts(op, call)
        call = op.prepare and op.prepare(call) or call
        self._draft.use_opset(self.domain, self.version)
        results = self._draft.add_node(op.type, self.domain, call.inputs, call.outputs, call.attributes, call.name)
        return results if counted or op.outputs > 1 else next(iter(results), None)

    method.__name__, method.__doc__ = name, f"Add a {op.type} node, and return the name of each output."
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


def _bind(parameters: Sequence[Parameter], args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """The converted arguments by attribute name, without optional ones that are unset, and texts at their default."""
    if len(args) > len(parameters):
        raise TypeError(f"It takes {len(parameters)} arguments, and got {len(args)}.")
    values = {}
    for index, (name, convert, default, attribute) in enumerate(parameters):
        value = args[index] if index < len(args) else kwargs.pop(name, default)
        if value is REQUIRED:
            raise TypeError(f"'{name}' is missing.")
        if value is None and default in (None, ()):
            continue
        try:
            value = convert(value)
        except (TypeError, ValueError):
            raise TypeError(f"'{name}' cannot be {value!r}.") from None
        unset = default == () and value == [] or isinstance(default, str) and value == default and convert is text
        if not unset:
            values[attribute or name] = value
    if kwargs:
        raise TypeError(f"'{min(kwargs)}' is not a parameter, or was given twice.")
    return values


def _check_counts(op: Op, call: NewNode) -> None:
    fewest, most = op.inputs
    if not fewest <= len(call.inputs) <= most:
        raise popart_exception(
            f"{op.type} has invalid number of inputs {len(call.inputs)}. Must be between {fewest}..{most}"
        )
    if not 0 <= call.outputs <= op.outputs:
        raise popart_exception(
            f"{op.type} has an invalid number of outputs {call.outputs}. Must be between 0..{op.outputs}"
        )
    if "" in call.inputs[:fewest] and op.type not in ("Loop", "Resize", "Scan"):
        raise popart_exception(f"Unknown tensor '': input {call.inputs.index('')} of {op.type} is not optional.")
