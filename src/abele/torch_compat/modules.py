"""The insides of `nn.Module`, of tensors and of optimizers that running a user's module needs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

#: The attributes in which a module keeps its own tensors of each kind. Shallow copies share them.
TABLES = {"Parameter": "_parameters", "Buffer": "_buffers"}


def forward_pre_hooks(module: torch.nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_pre_hooks


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """What `register_hook` has put on a leaf tensor."""
    return list((tensor._backward_hooks or {}).values())


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair, in one call and unseen by autograd."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(list(targets), list(sources))


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Stop schedulers from warning that `step()` was never called, for an optimizer that is run elsewhere."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def unchecked_distributions() -> Iterator[None]:
    """Turn off the checks by which `torch.distributions` reads the values of its arguments."""
    before = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(before)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true without changing the tensor's class."""
    tensor._is_param = True  # type: ignore[attr-defined]


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def unsaved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its own buffers that `state_dict` leaves out."""
    return {name: t for name, t in module.named_buffers(recurse=False) if name in module._non_persistent_buffers_set}
