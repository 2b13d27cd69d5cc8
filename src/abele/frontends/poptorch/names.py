"""The names of a model's tensors, and the anchors that ask for some of them."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from abele.frontends.poptorch.errors import Error
from abele.ir import Tensors
from abele.sdk.fates import nearest
from abele.sdk.names import GRADIENT
from abele.torch_compat.modules import is_view


def input_name(index: int) -> str:
    return f"input/{index}" if index else "input"


def unknown_anchor(name: str, known: list[str]) -> Error:
    return Error(f"There is no tensor '{name}' to anchor.{nearest(name, known)} getTensorNames() lists them all.")


class TensorNames:
    """Names the tensors of one pass as they are made: `encoder/fc/Linear:0`, then `encoder/fc/Linear:0/1`."""

    def __init__(self, anchors: list[str], training: bool) -> None:
        self.all: list[str] = []
        self.values: Tensors = {}
        self.gradients: Tensors = {}
        self._anchors, self._training = anchors, training
        self._uses: Counter[str] = Counter()

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.all.append(name)
        if name in self._anchors:
            self.values[name] = tensor.clone()
        if self._training and tensor.requires_grad:
            self.all.append(GRADIENT + name)
            if GRADIENT + name in self._anchors:
                self.gradients[GRADIENT + name] = tensor

    def add_result(self, scopes: list[str], function: str, result: object, inputs: list[torch.Tensor]) -> object:
        """Name what a torch function returned, and give what the model should go on with."""
        label = "/".join([*scopes, "".join(word.capitalize() for word in function.split("_"))])
        suffix = f"/{self._uses[label]}" if self._uses[label] else ""
        self._uses[label] += 1
        anchored = len(self.gradients)
        for index, tensor in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(tensor, torch.Tensor):
                self.add(f"{label}:{index}{suffix}", tensor)
        if len(self.gradients) > anchored and isinstance(result, torch.Tensor):
            # The model gets a copy, or changing it in place would move the anchor to the changed tensor.
            is_own = not is_view(result) and not any(result is tensor for tensor in inputs)
            return result.clone() if is_own else result
        return result

    def check(self) -> None:
        for name in self._anchors:
            if name not in self.values and name not in self.gradients:
                raise unknown_anchor(name, self.all)


@contextlib.contextmanager
def module_scopes(modules: Mapping[str, torch.nn.Module], scopes: list[str]) -> Iterator[None]:
    """While a submodule runs, keep its name on the list of scopes."""

    thread = threading.get_ident()

    def enter(name: str, *_: object) -> None:
        if threading.get_ident() == thread:
            scopes.append(name)

    def leave(*_: object) -> None:
        if threading.get_ident() == thread:
            scopes.pop()

    with contextlib.ExitStack() as hooks:
        for path, module in modules.items():
            if path and not isinstance(module, torch.jit.ScriptModule):
                name = path.rpartition(".")[2]
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, name)))
                hooks.enter_context(module.register_forward_hook(leave))
        yield
