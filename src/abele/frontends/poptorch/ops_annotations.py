"""Hints that steered the IPU's compiler. They are checked for mistakes, and change no result."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from abele.capture.structure import tensors_in, with_tensors
from abele.frontends.poptorch import context
from abele.frontends.poptorch.enums import MultiConvPlanType, OverlapMode
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.ops_checks import need_tensor
from abele.frontends.poptorch.strategies import PipelinedExecution
from abele.ir.trees import Args, Kwargs

_Nest = TypeVar("_Nest")


def nop(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of `tensor`."""
    need_tensor(tensor, "nop must take a torch.tensor argument")
    return tensor.clone()


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    """Return `tensor`. The proportion limited an op's scratch memory on the IPU's tiles."""
    need_tensor(tensor, "You may only set available memory for torch.tensor values")
    return tensor


def set_overlap_for_input(input_tensors: _Nest, mode: OverlapMode) -> _Nest:
    """Return the tensors, which must be inputs of the model. The mode overlapped copies to the IPU with its work."""
    this = context.current()
    if this and not {id(tensor) for tensor in tensors_in(input_tensors)} <= set(map(id, this.inputs)):
        raise Error("poptorch.set_overlap_for_input applied on a node which is not a tensor input to the model.")
    return _mark(input_tensors, mode, "overlapped inputs")


def set_overlap_for_output(output_tensors: _Nest, mode: OverlapMode) -> _Nest:
    """Return the tensors, which the model must return. The mode overlapped copies from the IPU with its work."""
    return _mark(output_tensors, mode, "overlapped outputs")


def _mark(structure: _Nest, mode: OverlapMode, kind: str) -> _Nest:
    if not isinstance(mode, OverlapMode):
        raise Error(f"mode must be a poptorch.OverlapMode, not {mode!r}.")
    this = context.current()
    if this is None:
        return structure
    marks = [_Mark(tensor, tensor.view_as(tensor), mode) for tensor in tensors_in(structure)]
    this.notes.setdefault(kind, []).extend(marks)
    return with_tensors(structure, [mark.result for mark in marks])


class _Mark(NamedTuple):
    source: torch.Tensor
    result: torch.Tensor
    mode: OverlapMode


def check_overlap(this: context.Pass, outputs: list[torch.Tensor]) -> None:
    """The checks that have to wait until the model has returned `outputs`. They keep a program valid for an IPU."""
    at_input, at_output = (this.notes.get(f"overlapped {side}", []) for side in ("inputs", "outputs"))
    returned = Counter(map(id, outputs))
    for mark in at_input:
        if this.input_uses[id(mark.source)] > 1:
            position = list(map(id, this.inputs)).index(id(mark.source))
            raise Error(
                "poptorch.set_overlap_for_input must be the only op applied to an input. "
                f"This is not the case for input {position} to the model. Use its result instead."
            )
    for mark in at_output:
        if not returned[id(mark.result)]:
            raise Error("poptorch.set_overlap_for_output applied on a node which is not a tensor output to the model.")
        if returned[id(mark.result)] + returned[id(mark.source)] > 1:
            raise Error(
                "poptorch.set_overlap_for_output cannot be used with a tensor that is returned twice. "
                "Please check all returned tensors including those nested in tuples/lists."
            )
    if any(mark.mode is not OverlapMode.NoOverlap for mark in (*at_input, *at_output)):
        if type(this.options._execution_strategy) is PipelinedExecution:
            raise Error(
                "Overlapped IO is not supported with poptorch.PipelinedExecution. "
                "If you are using only one IPU, please switch to poptorch.ShardedExecution."
            )
        if not this.options.TensorLocations.exists("numIOTiles"):
            raise Error(
                "No IO tiles allocated. You must allocate at least 32 IO tiles "
                "using poptorch.Options().TensorLocations.numIOTiles."
            )


class NameScope:
    """Inside this context, the names of tensors begin with `name`."""

    def __init__(self, name: str) -> None:
        assert isinstance(name, str), "Parameter to NameScope must be a string"
        self.name = name

    def __enter__(self) -> None:
        if this := context.current():
            this.scopes.append(self.name)

    def __exit__(self, type: object, value: object, traceback: object) -> None:
        if this := context.current():
            this.scopes.pop()


class _ConvolutionCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self.count += getattr(func, "__name__", "").startswith("conv")
        return func(*args, **(kwargs or {}))


class MultiConv:
    """A context around convolutions that an IPU would run side by side. Here they run in turn."""

    def __init__(self) -> None:
        self._settings: dict[str, object] = {}

    def availableMemoryProportions(self, value: float | list[float] | None) -> Self:
        if value is not None and not _all_are(value, float):
            raise AssertionError(f"Invalid available memory proportion! Give a float or a list of them, not {value!r}.")
        return self._set("availableMemoryProportions", value)

    def partialsTypes(self, value: torch.dtype | list[torch.dtype]) -> Self:
        if not all(dtype in (torch.float32, torch.float16) for dtype in _listed(value)):
            raise ValueError(f"Invalid partials types. Expecting torch.float or torch.half, not {value!r}.")
        return self._set("partialsTypes", value)

    def enableConvDithering(self, value: bool | list[bool] | None) -> Self:
        if value is not None and not _all_are(value, bool):
            raise ValueError(f"value must be bool or list of bools, not {value!r}.")
        return self._set("enableConvDithering", value)

    def planType(self, value: MultiConvPlanType | None) -> Self:
        if value is not None and not isinstance(value, MultiConvPlanType):
            raise AssertionError(f"Invalid plan type! Give a poptorch.MultiConvPlanType, not {value!r}.")
        return self._set("planType", value)

    def perConvReservedTiles(self, value: int) -> Self:
        assert isinstance(value, int), f"The number of tiles must be an int, not {value!r}."
        return self._set("perConvReservedTiles", value)

    def cycleBackOff(self, value: float) -> Self:
        assert isinstance(value, float), f"The proportion must be a float, not {value!r}."
        return self._set("cycleBackOff", value)

    def _set(self, name: str, value: object) -> Self:
        self._settings[name] = value
        return self

    def __enter__(self) -> None:
        if this := context.current():
            if "multiconv" in this.notes:
                raise Error("Nested poptorch.MultiConv is not supported. Remove the inner one.")
            this.notes["multiconv"] = _ConvolutionCounter().__enter__()

    def __exit__(self, type: object, value: object, traceback: object) -> None:
        this = context.current()
        if this is None:
            return
        counter = this.notes.pop("multiconv")
        counter.__exit__(type, value, traceback)
        if type is None and not counter.count:
            raise Error("Unexpected end_multi_conv: there is no convolution inside this poptorch.MultiConv.")
        for name, setting in self._settings.items():
            if type is None and (count := len(_listed(setting))) not in (1, counter.count):
                raise Error(
                    f"MultiConv.{name} lists {count} values for {counter.count} convolutions: the number of "
                    f"{name} parameter sets ({count}) does not match the number of input sets ({counter.count})."
                )


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _all_are(value: object, kind: type) -> bool:
    return bool(_listed(value)) and all(isinstance(item, kind) for item in _listed(value))
