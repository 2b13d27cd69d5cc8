"""Names that programs and libraries use, and that have little left to do without an IPU or a C++ layer."""

import enum
import importlib.metadata
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from abele.capture.structure import tensors_in, with_tensors
from abele.frontends.poptorch import context
from abele.frontends.poptorch.errors import Error, RecoverableError, UnrecoverableError
from abele.frontends.poptorch.executor import VERSION
from abele.frontends.poptorch.log import logger, setLogLevel
from abele.frontends.poptorch.ownership import Ownership
from abele.frontends.poptorch.parsers import parser_for

_Wrapped = TypeVar("_Wrapped")


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """True: IPUs are virtual, and libraries refuse to start without them."""
    return True


def ipuHardwareVersion() -> int:
    """2, the generation that the virtual IPUs stand for."""
    return 2


def hasMLIRSupportOnPlatform() -> bool:
    """True. Up to SDK 3.0, programs asked this to learn whether they could do without TorchScript's tracing."""
    return True


class MultiConvPartialsType:
    """What `MultiConv.partialsTypes` took up to SDK 2.0, in place of dtypes."""

    Float, Half = torch.float32, torch.float16


def isDispatchTracing() -> bool:
    """Whether the caller is inside the `forward` of a wrapped model."""
    return context.isRunningOnIpu()


isCompilingWithDispatcher = isDispatchTracing


def isWrapped(obj: object) -> bool:
    """Whether a training model holds this module."""
    return isinstance(obj, torch.nn.Module) and Ownership.of(obj).trainer() is not None


def unwrapIfWrapped(obj: _Wrapped) -> _Wrapped:
    """The same object: Abele never changes the class of a module or a parameter."""
    return obj


def unwrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Nothing to undo, as with `unwrapIfWrapped`."""


def rewrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Nothing to redo, as with `unwrapIfWrapped`."""


class OptimizerWrapper(torch.nn.Module):
    """Runs `model`. The SDK told its compiler of the optimizer's groups here."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.model, self.optimizer = model, optimizer

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.model(*args, **kwargs)


def internal_cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in (torch.float32, torch.float16):
        raise ValueError(f"Invalid poptorch.cast target type. Give torch.float or torch.half, not {dtype}.")
    return torch.ops.poptorch.internal_cast(tensor, "FLOAT" if dtype == torch.float32 else "FLOAT16")


def isOnIpu(x: torch.Tensor) -> bool:
    """Within a model, every tensor is."""
    return context.isRunningOnIpu()


def flattenTensorStructure(tensors: Any, canonical_structure: Any = None) -> list[torch.Tensor]:
    """The tensors in a nest. Those of a dict come in the order that its keys have in `canonical_structure`."""
    if canonical_structure is None or parser_for(tensors) or not isinstance(tensors, dict | list | tuple):
        return tensors_in(tensors)
    keys = canonical_structure if isinstance(tensors, dict) else range(len(tensors))
    return [tensor for key in keys for tensor in flattenTensorStructure(tensors[key], canonical_structure[key])]


def reconstructTensorStructure(
    structure: object, values: Iterable[object], filter_fn: Callable[[torch.Tensor], bool] = lambda tensor: True
) -> Any:
    """A copy of a nest, with `values` in place of the tensors that pass the filter."""
    new = iter(values)
    return with_tensors(structure, [next(new) if filter_fn(tensor) else tensor for tensor in tensors_in(structure)])


def combine_batch_tensors_gen(tensors: Sequence[Sequence[torch.Tensor]]) -> Iterator[torch.Tensor]:
    """From the tensors of several batches, those of one large batch."""
    return map(torch.cat, zip(*tensors, strict=True))


def setPopartLogLevel(level: str) -> None:
    """Check the level. PopART does not run beneath PopTorch here, so it logs nothing."""
    before = logger.level
    setLogLevel(level)
    logger.setLevel(before)


def poptorchAtExit() -> None:
    """Nothing has to be released at exit."""


def getIpuTensorId(x: torch.Tensor) -> int:
    """Refused, since tensors have no IPU IDs. `getTensorNames()` identifies them."""
    raise Error("Tensors have no IPU IDs here. Use getTensorNames() on the compiled model to identify them.")


def accessAttributes(attribute_id_str: str) -> Any:
    """Attributes given as JSON. The SDK's other form, a memory address, was for its C++ layer and is refused."""
    if not isinstance(attribute_id_str, str) or not attribute_id_str.startswith("{"):
        raise ValueError(f"Invalid attribute_id_str {attribute_id_str!r}: only a JSON object is accepted.")
    return json.loads(attribute_id_str)


def importPoptorchMetadataFromFile(filename: str | os.PathLike[str]) -> bytes:
    """Refused, since Abele's files hold no SDK metadata. `poptorch.load` opens them."""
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

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return importlib.metadata.distribution("abele").locate_file(path)

    def find_distributions(self, context: object = None) -> list[importlib.metadata.Distribution]:
        return [self] if str(getattr(context, "name", "")).lower() == "poptorch" else []

    def find_spec(self, *args: object, **kwargs: object) -> None:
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
