"""What a front end adds to the passes over a module. As they stand, these classes are PyTorch's own ways."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor

from abele.capture.arguments import Arguments
from abele.ir import Result, Tensors

if TYPE_CHECKING:
    from abele.capture.forward import Capture


class Pass:
    """What surrounds one pass."""

    def forward(self) -> AbstractContextManager[object]:
        return nullcontext()

    def backward(self) -> AbstractContextManager[object]:
        return nullcontext()

    def is_on_host(self) -> bool:
        """Whether the code that is running is no part of the pass, though the pass has called it."""
        return False

    def call(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        """Make a call of the pass to a torch function."""
        return function(*args, **kwargs)

    def returned(self, result: object) -> object:
        """What the caller is to get for the module's result."""
        return result

    def finish(self, outputs: list[Tensor]) -> Result:
        """The loss, and any more outputs. `outputs` are the tensors that the module has returned."""
        return Result({})


class Ways:
    #: Why the Python of a compiled step runs once. If nothing, a pass whose Python has effects is not compiled.
    once = ""
    #: Whether a pass that has no graph runs as Python. If not, the cause is raised.
    runs_as_python = True
    #: The front end's own exceptions, which are no reason to run a pass as Python.
    errors: tuple[type[Exception], ...] = ()

    def compiling(self) -> AbstractContextManager[object]:
        return nullcontext()

    def begin(self, capture: "Capture", arguments: Arguments, weights: Tensors, inputs: list[Tensor]) -> Pass:
        return Pass()

    def twin(self) -> "Ways":
        """For traces that must leave no mark on these."""
        return copy.copy(self)

    def concede(self) -> bool:
        """A pass has failed in eager PyTorch. Drop a way that may be the cause, if there is one."""
        return False


class CompiledOrNothing(Ways):
    """For a caller that has a better way than Python to run what cannot be compiled."""

    runs_as_python = False
