"""Subclasses of `Tensor` that wrap other tensors and say which, as torchao's quantized weights do."""

from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from abele.torch_compat.modes import DispatchMode
from abele.torch_compat.schemas import OpOverload


def part_names(tensor: object) -> list[str]:
    """The attributes that hold a wrapper's tensors. Any other tensor has none."""
    if not isinstance(tensor, Tensor) or not is_traceable_wrapper_subclass(tensor):
        return []
    names = tensor.__tensor_flatten__()[0]
    return names if all(isinstance(vars(tensor).get(name), Tensor) for name in names) else []


def rewrapped(wrapper: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A wrapper like this one, around what `change` gives for each plain tensor within it."""
    if not (names := part_names(wrapper)):
        return change(wrapper)
    parts = {name: rewrapped(getattr(wrapper, name), change) for name in names}
    return type(wrapper).__tensor_unflatten__(parts, wrapper.__tensor_flatten__()[1], wrapper.shape, wrapper.stride())


def is_within_a_wrapper(frame: FrameType | None) -> bool:
    """Whether the code is part of how a wrapper computes one of its ops."""
    while frame:
        is_handler = frame.f_code.co_name.endswith(("__torch_function__", "__torch_dispatch__"))
        if is_handler and hasattr(frame.f_locals.get("cls"), "__tensor_unflatten__"):
            return True
        frame = frame.f_back
    return False


class Unwrapping(DispatchMode):
    """Lets a wrapper take its ops first, so that the modes below see only ops on plain tensors."""

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if any(hasattr(kind, "__tensor_unflatten__") for kind in types):
            return NotImplemented
        return op(*args, **(kwargs or {}))
