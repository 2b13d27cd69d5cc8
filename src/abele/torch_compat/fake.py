"""Tensors that have a shape and a dtype but no values."""

import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor

from abele.torch_compat.schemas import OpOverload
from abele.torch_compat.wrappers import is_within_a_wrapper

#: What torch raises when an op's result, or the shape of it, depends on values.
NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
_READS_MEMORY = (
    "not supported for tensor subclasses",
    "data pointer",
    "meta tensor",
    "data is not allocated",
    "FakeTensor.__format__",
    "HigherOrderOperator",
)
_Result = TypeVar("_Result")
_aten = torch.ops.aten
_ARITHMETIC = {_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.div.Tensor, _aten.sqrt.default}
_NO_SHAPE_RULE = ("no fake impl", "Meta kernel", "'Meta' backend")


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def reads_memory(error: BaseException) -> bool:
    """Whether `error` came from code that went for a fake tensor's values."""
    return isinstance(error, NEEDS_VALUES) or any(phrase in str(error) for phrase in _READS_MEMORY + _NO_SHAPE_RULE)


def lacks_shape_rule(error: BaseException) -> bool:
    """Whether `error` says that an op cannot work out its results' shapes without being run."""
    unsupported = isinstance(error, fake_tensor.UnsupportedOperatorException)
    return unsupported or any(phrase in str(error) for phrase in _NO_SHAPE_RULE)


def shapes_by_values(error: BaseException) -> bool:
    return isinstance(error, fake_tensor.DynamicOutputShapeException)


def states_shapes(op: OpOverload) -> bool:
    """Whether fake tensors get the shapes of an op's results without running its kernel on made-up values."""
    from torch._decomp import decomposition_table

    keys = "Meta", "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return op in decomposition_table or any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), k) for k in keys)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def become_real(fake: torch.Tensor, real: torch.Tensor) -> None:
    """Make the object `fake` what `real` is, wherever it is referred to. `real` must not be used again."""
    if vars(fake).get("_is_param"):
        real = torch.nn.Parameter(real, fake.requires_grad)
    fake.__class__, real.__class__ = real.__class__, fake.__class__
    fake.__dict__, real.__dict__ = real.__dict__, fake.__dict__
    torch._C._swap_tensor_impl(fake, real)  # type: ignore[attr-defined]


class _Mode(fake_tensor.FakeTensorMode):
    def __init__(self, elsewhere: Callable[..., object]) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=True)
        self._allow_unsafe_data_ptr_access = False  # Code that is handed a null pointer would crash.
        self.thread, self.elsewhere = threading.get_ident(), elsewhere

    def dispatch(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if threading.get_ident() != self.thread:
            return self.elsewhere(func, args, kwargs or {})
        if func in _ARITHMETIC and not kwargs and (like := _plain_operand(args)) is not None:
            with fake_tensor.in_kernel_invocation_manager(self):
                empty = torch.empty(like.shape, dtype=like.dtype, device="meta")
            return FakeTensor(self, empty, like.fake_device)
        return super().dispatch(func, types, args, kwargs or {})


def _plain_operand(args: Sequence[Any]) -> FakeTensor | None:
    """The operand that the result is like, if that is evident. Torch takes a millisecond to find it for a new shape."""
    tensors = [x for x in args if type(x) not in (int, float)]
    if not tensors or not all(type(x) is FakeTensor and x.constant is None for x in tensors):
        return None
    like = max(tensors, key=FakeTensor.dim)
    if not like.dtype.is_floating_point or like.dtype.itemsize < 2 or 0 in like.shape:
        return None
    dense = like.shape, tuple(math.prod(like.shape[axis + 1 :]) for axis in range(like.dim()))
    for x in tensors:
        is_alike = (x.dtype, x.fake_device, x.layout) == (like.dtype, like.fake_device, torch.strided)
        if not is_alike or (x.dim() and (x.shape, x.stride()) != dense):
            return None
    return like


def results_of(function: Callable[[], _Result]) -> _Result:
    """What `function` gives if every tensor that it makes is fake."""
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        return function()


@contextmanager
def fake_tensors(elsewhere: Callable[..., object]) -> Iterator[None]:
    """Inside, every new tensor is fake. An op that another thread applies to one goes to `elsewhere`.

    Torch's log of failing ops is muted, since they also raise.
    """
    log = logging.getLogger(fake_tensor.__name__)
    was_disabled, log.disabled = log.disabled, True
    try:
        with _Mode(elsewhere):
            yield
    finally:
        log.disabled = was_disabled


@contextmanager
def reporting_devices(report: Callable[[torch.device, FrameType], torch.device]) -> Iterator[None]:
    """A function mode sees a real tensor's `device` being read, but not a fake one's. Inside, `report` is given that
    and the frame that asks, and gives the answer. One thread at a time may be inside. A wrapper's ops, which no
    function mode sees, get the truth."""
    torchs, thread = vars(FakeTensor)["device"], threading.get_ident()

    def device(tensor: FakeTensor) -> torch.device:
        real = torchs.fget(tensor)
        answer = report(real, sys._getframe(1)) if threading.get_ident() == thread else real
        return real if answer is real or is_within_a_wrapper(sys._getframe(1)) else answer

    FakeTensor.device = torchs.getter(device)  # type: ignore[method-assign]
    try:
        yield
    finally:
        FakeTensor.device = torchs  # type: ignore[method-assign]
