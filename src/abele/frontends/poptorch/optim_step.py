"""Training by an optimizer's own `step`, for those that the engine has no rule for."""

import inspect
from collections.abc import Mapping

import torch

from abele.frontends.poptorch.settings import require
from abele.ir import Tensors


class OwnStep:
    """Steps the module's parameters, so the optimizer keeps its state and reads its settings as in plain PyTorch."""

    def __init__(self, optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> None:
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        require(
            (closure is None or closure.default is not closure.empty)
            and not isinstance(optimizer, torch.optim.SparseAdam),
            f"Unsupported optimizer type {type(optimizer).__name__}. Its step must work from dense gradients alone, "
            "with no closure.",
        )
        self._optimizer = optimizer
        self._parameters = [(names.get(id(p), ""), p) for group in optimizer.param_groups for p in group["params"]]

    def __call__(self, weights: Tensors, gradients: Tensors) -> None:
        users = [parameter.grad for _, parameter in self._parameters]
        try:
            for name, parameter in self._parameters:
                parameter.grad = gradients[name].to(parameter, copy=True) if name in gradients else None
                if name in weights:
                    parameter.copy_(weights[name])
            self._optimizer.step()
        finally:
            for (_, parameter), gradient in zip(self._parameters, users, strict=True):
                parameter.grad = gradient
        for name, parameter in self._parameters:
            if name in weights:
                weights[name].copy_(parameter)
