"""The names of a model's tensors, and the anchors that ask for some of them."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from abele.fates import nearest
from abele.frontends.poptorch.errors import Error
from abele.ir import Tensors, Watch
from abele.torch_compat.modules import is_view

GRADIENT = "Gradient___"
#: The prefix that the SDK gives each kind of value that belongs to a weight's update.
PREFIXES = {
    "weight": "UpdatedVar___",
    "accum": "Accum___",
    "accl": "Accl___",
    "accl1": "Accl1___",
    "accl2": "Accl2___",
    "accl3": "Accl3___",
    "step": "Step___",
}
LOSS_SCALE, LOSS_SCALE_FACTOR = "finalLossScale", "lossScaleUpdateFactor"


def input_name(index: int) -> str:
    return f"input/{index}" if index else "input"


def watch_for(name: str) -> Watch | None:
    """What the engine must read around the weight update for this anchor, if it is not a tensor of the pass."""
    if name in (LOSS_SCALE, LOSS_SCALE_FACTOR):
        return Watch("loss_scale" if name == LOSS_SCALE else "loss_scale_factor")
    kinds = (kind for kind, prefix in PREFIXES.items() if name.startswith(prefix))
    return next((Watch(kind, name.removeprefix(PREFIXES[kind])) for kind in kinds), None)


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

    def add_result(self, scopes: list[str], function: str, result: Any, inputs: list[torch.Tensor]) -> Any:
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

    def enter(name: str, *_: Any) -> None:
        if threading.get_ident() == thread:
            scopes.append(name)

    def leave(*_: Any) -> None:
        if threading.get_ident() == thread:
            scopes.pop()

    with contextlib.ExitStack() as hooks:
        for path, module in modules.items():
            if path and not isinstance(module, torch.jit.ScriptModule):
                name = path.rpartition(".")[2]
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, name)))
                hooks.enter_context(module.register_forward_hook(leave))
        yield
