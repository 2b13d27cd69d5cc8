"""The insides of `nn.Module`, of tensors and of optimizers that running a user's module needs."""

import copy
import operator
from collections.abc import Callable, Sequence

import torch

from abele.torch_compat.modes import set_grad_enabled

#: The attributes in which a module keeps its own tensors of each kind. Shallow copies share them.
TABLES = {"Parameter": "_parameters", "Buffer": "_buffers"}
children_of = operator.attrgetter("_modules")
#: What changes in a tensor when it is written, and what decides its part in a backward pass.
version_of = operator.attrgetter("_version")
training_of = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def forward_pre_hooks(module: torch.nn.Module) -> dict[int, Callable[..., object]]:
    return module._forward_pre_hooks


def is_shallow_copy(one: torch.nn.Module, other: torch.nn.Module) -> bool:
    return one._modules is other._modules


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair, in one call and unseen by autograd."""
    if targets:
        had_grad = torch.is_grad_enabled()
        try:
            set_grad_enabled(False)
            torch._foreach_copy_(list(targets), list(sources))
        finally:
            set_grad_enabled(had_grad)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Stop schedulers from warning that `step()` was never called, for an optimizer that is run elsewhere."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true without changing the tensor's class."""
    tensor._is_param = True  # type: ignore[attr-defined]


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def without_hooks(module: torch.nn.Module) -> torch.nn.Module:
    """A shallow copy, a call of which runs none of the module's own forward hooks."""
    twin = copy.copy(module)
    vars(twin).update(_forward_hooks={}, _forward_pre_hooks={})
    return twin
