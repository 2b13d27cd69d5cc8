"""Names that programs and libraries use, and that have little left to do without an IPU or a C++ layer."""

import enum
import importlib.metadata
import json
import os
import sys
from typing import Any

import torch

from abele.frontends.poptorch import context
from abele.frontends.poptorch.errors import Error, RecoverableError, UnrecoverableError
from abele.frontends.poptorch.executor import VERSION
from abele.frontends.poptorch.log import logger, setLogLevel
from abele.frontends.poptorch.weights import Ownership


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """True: IPUs are virtual, and libraries refuse to start without them."""
    return True


def ipuHardwareVersion() -> int:
    return 2


def isDispatchTracing() -> bool:
    return context.isRunningOnIpu()


isCompilingWithDispatcher = isDispatchTracing


def isWrapped(obj: Any) -> bool:
    """Whether a training model holds this module."""
    return isinstance(obj, torch.nn.Module) and Ownership.of(obj).trainer() is not None


def unwrapIfWrapped(obj: Any) -> Any:
    """The same object: Abele never changes the class of a module or a parameter."""
    return obj


def unwrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Nothing to undo, as with `unwrapIfWrapped`."""


def rewrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Nothing to redo, as with `unwrapIfWrapped`."""


def setPopartLogLevel(level: str) -> None:
    """Check the level. PopART does not run beneath PopTorch here, so it logs nothing."""
    before = logger.level
    setLogLevel(level)
    logger.setLevel(before)


def poptorchAtExit() -> None:
    """Nothing has to be released at exit."""


def getIpuTensorId(x: torch.Tensor) -> int:
    raise Error("Tensors have no IPU IDs here. Use getTensorNames() on the compiled model to identify them.")


def accessAttributes(attribute_id_str: str) -> Any:
    """Attributes given as JSON. The SDK's other form, a memory address, was for its C++ layer and is refused."""
    if not isinstance(attribute_id_str, str) or not attribute_id_str.startswith("{"):
        raise ValueError(f"Invalid attribute_id_str {attribute_id_str!r}: only a JSON object is accepted.")
    return json.loads(attribute_id_str)


def importPoptorchMetadataFromFile(filename: str | os.PathLike[str]) -> bytes:
    raise Error("Saved models hold no SDK metadata. Open them with poptorch.load or loadExecutable.")


class TestErrorType(enum.Enum):
    """The faults that `_throwTestError` simulates. Each value is the `type` of its exception."""

    Poptorch = "poptorch_cpp_error"
    Popart = "popart_exception"
    PopartInternal = "popart_internal_exception"
    Poplibs = "poplibs_exception"
    PoplarUnrecoverable = "poplar_unrecoverable_runtime_error"
    PoplarUnknown = "poplar_unknown_runtime_error"
    PoplarRecoverableFullReset = "poplar_recoverable_runtime_error"
    PoplarLinkError = "poplar_link_error"


def _throwTestError(fault: TestErrorType) -> None:
    """Raise the exception of a fault, so that a program can try out its handlers."""
    error = Error(f"A simulated {fault.value}.")
    if fault is TestErrorType.PoplarUnrecoverable:
        error = UnrecoverableError(error.message)
    elif fault is TestErrorType.PoplarRecoverableFullReset:
        error = RecoverableError(error.message)
        error.recovery_action = "FULL_RESET"
    error.type = fault.value
    raise error


class _Distribution(importlib.metadata.Distribution):
    """Answers libraries that ask which `poptorch` is installed. It is also the finder that hands itself out."""

    def read_text(self, filename: str) -> str | None:
        return f"Metadata-Version: 2.1\nName: poptorch\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return importlib.metadata.distribution("abele").locate_file(path)

    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        return [self] if str(getattr(context, "name", "")).lower() == "poptorch" else []

    def find_spec(self, *args: Any, **kwargs: Any) -> None:
        return None


def announce_version() -> None:
    """Let `importlib.metadata.version("poptorch")` succeed. A second record on disk would confuse installers."""
    if not any(isinstance(finder, _Distribution) for finder in sys.meta_path):
        sys.meta_path.append(_Distribution())


def allclose(ref: Any, other: Any) -> bool:
    """Whether two nests of tuples and lists have the same structure, and tensors that are close."""
    if isinstance(ref, torch.Tensor):
        return torch.allclose(other, ref)
    if not isinstance(ref, tuple | list):
        raise TypeError(f"allclose compares tensors, tuples and lists, not {type(ref).__name__}.")
    kind = tuple if isinstance(ref, tuple) else list
    return isinstance(other, kind) and len(ref) == len(other) and all(map(allclose, ref, other))
