"""What the code inside a wrapped model's `forward` can know about the pass that is running it."""

import contextlib
import importlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from abele.frontends.poptorch.options import Options
from abele.frontends.poptorch.strategies import Placing, placing


@dataclass
class Pass(Placing):
    """One forward pass of a wrapped model, whether it is being traced or runs as Python."""

    options: Options
    training: bool
    #: The tensors that the model was called with.
    inputs: list[torch.Tensor] = field(default_factory=list)
    #: How many torch functions have computed something from each input, by its `id`.
    input_uses: Counter[int] = field(default_factory=Counter)
    #: The open name scopes, outermost first. They prefix the names of tensors.
    scopes: list[str] = field(default_factory=list)
    #: Entered around a call to the host while tracing. Unlike the pass, that runs again on every micro-batch.
    on_host: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    #: State that an op keeps for the length of the pass, under a key of its own.
    notes: dict[str, Any] = field(default_factory=dict)


_current: ContextVar[Pass | None] = ContextVar("poptorch_pass", default=None)
#: Each gives a context that is open during every pass. A front end adapts its library with one.
surroundings: list[Callable[[], contextlib.AbstractContextManager[object]]] = []


def registerGeometricCustomArgParsers() -> None:
    """Load `poptorch_geometric` if the program has imported PyTorch Geometric. Wrapping a model does this."""
    if "torch_geometric" in sys.modules:
        # A release of PyTorch Geometric that lacks what is adapted still runs as plain PyTorch.
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module("poptorch_geometric")


def current() -> Pass | None:
    """The pass in progress, or `None` when the model is called as ordinary PyTorch."""
    return _current.get()


@contextlib.contextmanager
def running(this: Pass | None) -> Iterator[None]:
    """Make `this` the current pass. `None` leaves the device, for code that runs on the host."""
    token, placed = _current.set(this), placing.set(this)
    try:
        yield
    finally:
        _current.reset(token)
        placing.reset(placed)


def isRunningOnIpu() -> bool:
    """Whether the caller is inside the `forward` of a model that `inferenceModel` or `trainingModel` is running."""
    return _current.get() is not None
