"""Torch's dispatch modes and function modes."""

import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["DispatchMode", "active_modes", "no_function_modes", "no_modes", "run_body", "set_grad_enabled"]

#: Without the context manager of the public one, which takes as long as a small model runs.
set_grad_enabled = torch._C._set_grad_enabled


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not load Dynamo, which takes over a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def active_modes() -> list[Any]:
    """This thread's dispatch modes, innermost first."""
    return [torch._C._get_dispatch_stack_at(i) for i in reversed(range(torch._C._len_torch_dispatch_stack()))]


def no_function_modes() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunction()  # type: ignore[return-value]


def no_modes() -> AbstractContextManager[object]:
    return _disable_current_modes()


def run_body(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call one of torch's Python functions, which then does not first offer the call to the function modes."""
    if redispatch := getattr(torch.overrides, "redispatch_function", None):
        return redispatch(function, (), tuple(args), kwargs)
    # Torch 2.11 has no way to ask for that, so there we call a copy that finds no mode.
    names = function.__globals__ | dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    return types.FunctionType(function.__code__, names, None, function.__defaults__)(*args, **kwargs)
