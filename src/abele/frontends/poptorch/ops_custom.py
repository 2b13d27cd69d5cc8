"""Users' own code in the middle of a model: host calls and custom ops."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch

from abele import ops
from abele.applications import lookup
from abele.capture.structure import tensors_in, with_tensors, without_values
from abele.frontends.poptorch import context
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.ops_checks import poptorch_errors
from abele.ir import TensorSpec
from abele.ir.trees import Args, Kwargs
from abele.trace.rehearsal import answers, is_rehearsal

_FLOAT_MAX = float(np.finfo(np.float32).max)


class CPU:
    """Wraps a function or module, so that a compiled model calls it as Python, on CPU tensors, in every micro-batch.

    Compiling calls it once more, on zeros, to learn the shapes of its results. It has no gradient.
    """

    def __init__(self, layer_to_call: Callable[..., object], ID: str) -> None:
        self._layer_to_call, self._ID = layer_to_call, ID
        #: The shapes of the tensors in the latest call.
        self.in_shapes: list[torch.Size] | None = None
        self.out_shapes: list[torch.Size] | None = None
        #: The buffers of `execute`. A compiled model does not use them: it passes new tensors each time.
        self.inputs: list[torch.Tensor] | None = None
        self.outputs: list[torch.Tensor] | None = None
        if isinstance(layer_to_call, torch.nn.Module):
            layer_to_call.requires_grad_(False)

    @poptorch_errors
    def __call__(self, *input: object, **kwargs: object) -> object:
        tensors = tensors_in((input, kwargs))
        if context.isRunningOnIpu():
            call = _HostFunction(self._layer_to_call, str(self._ID), (input, kwargs))
            results = ops.host_call(call, tensors, f"poptorch.CPU op {self._ID!r}")
            result = with_tensors(call.result, results)
        else:
            result = self._layer_to_call(*input, **kwargs)
        self.in_shapes, self.out_shapes = ([x.shape for x in group] for group in (tensors, tensors_in(result)))
        return list(result) if type(result) is tuple else result

    def registerPersistentData(self) -> None:
        """Make `inputs` and `outputs`: zeros in the shapes of the latest call."""
        if self.in_shapes is None or self.out_shapes is None:
            raise Error(f"poptorch.CPU op {self._ID!r} has no shapes until it has been called.")
        self.inputs, self.outputs = list(map(torch.zeros, self.in_shapes)), list(map(torch.zeros, self.out_shapes))

    def execute(self) -> None:
        """Call the function on `inputs`, and copy its results to `outputs`."""
        if self.inputs is None or self.outputs is None:
            raise Error(f"poptorch.CPU op {self._ID!r} has no buffers until registerPersistentData has been called.")
        for buffer, result in zip(self.outputs, tensors_in(self._layer_to_call(*self.inputs)), strict=True):
            buffer.copy_(result)


class _HostFunction:
    """A call with nested arguments and results, as a function of flat tensors."""

    def __init__(self, function: Callable[..., object], name: str, arguments: tuple[Args, Kwargs]) -> None:
        self.function, self.name, self.arguments = function, name, without_values(arguments)
        self.is_flat = not arguments[1] and all(isinstance(argument, torch.Tensor) for argument in arguments[0])
        self.result: object = None

    def _key(self, tensors: Iterable[torch.Tensor]) -> tuple[object, ...]:
        return self.name, getattr(self.function, "__code__", type(self.function)), *map(TensorSpec.of, tensors)

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = (tensors, {}) if self.is_flat else with_tensors(self.arguments, tensors)
        if is_rehearsal() and self._key(tensors) in answers():
            self.result = result = answers()[self._key(tensors)]
        elif (this := context.current()) is None:
            result = self.function(*args, **kwargs)
        else:
            with context.running(None), this.on_host():
                self.result = result = self.function(*args, **kwargs)
            answers().setdefault(self._key(tensors), result)
        if isinstance(result, torch.Tensor):
            return [result]
        _check_only_tensors(result)
        return tensors_in(result)


def _check_only_tensors(result: object) -> None:
    """Anything else would keep, for ever, the value that it had while compiling."""
    if isinstance(result, dict | list | tuple):
        for item in result.values() if isinstance(result, dict) else result:
            _check_only_tensors(item)
    elif result is not None and not tensors_in(result):
        raise Error(f"A poptorch.CPU function must return tensors, not {type(result).__name__}: use torch.as_tensor.")


@poptorch_errors
def custom_op(
    inputs: Iterable[torch.Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Iterable[torch.Tensor],
    attributes: Mapping[str, object] | None = None,
) -> list[torch.Tensor]:
    """Apply a registered custom op, or one of PopART's built-in ops. The op decides the shapes of its results."""
    checked = {key: _attribute(key, value) for key, value in (attributes or {}).items()}
    tensors, examples = list(inputs), list(example_outputs)
    if isinstance(inputs, torch.Tensor) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise Error(f"The inputs of custom op {name} must be a list of tensors. Pass other values as attributes.")
    if op := lookup.find_op(domain, name, domain_version):
        results = op(tensors, checked)
    else:
        from abele import onnx  # Slow to import, and seldom needed.

        this = context.current()
        if onnx.has_op(domain, name, domain_version):
            settings = onnx.Settings(training=this is not None and this.training)
            results = onnx.call_op(domain, name, domain_version, tensors, checked, len(examples), settings)
        elif this is None:
            # As in the SDK, where an op existed only on the IPU.
            return [torch.zeros_like(example, requires_grad=example.requires_grad) for example in examples]
        else:
            raise Error(lookup.missing_op_message(domain, name, domain_version))
    if len(results) < len(examples):
        raise Error(f"Custom op {name} has {len(results)} outputs, but example_outputs lists {len(examples)}.")
    return list(results[: len(examples)])


def _attribute(key: object, value: object) -> object:
    if not isinstance(key, str):
        raise ValueError(f"All attribute keys must be strings, which {key!r} is not.")
    _item(key)
    if not isinstance(value, list | tuple):
        return _item(value)
    if not all(isinstance(item, type(value[0])) for item in value):
        raise ValueError(f"The types in a list/tuple attribute must all be the same, but {key} is {value!r}.")
    return [_item(item) for item in value]


def _item(value: object) -> float | int | str:
    if isinstance(value, str):
        if not value.isascii():
            raise ValueError(f"{value} contains non-ASCII characters.")
        return value
    if isinstance(value, float):
        if abs(value) > _FLOAT_MAX:
            raise Error(f"{value:g} is too {'high' if value > 0 else 'low'} for a Popart float attribute.")
        return float(value)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise Error(f"{value} is too {'high' if value > 0 else 'low'} for a 64-bit integer attribute.")
        return int(value)
    raise ValueError(f"Attribute values must be floats, ints, strings, or lists of one of these, not {value!r}.")
