"""Keeps what the stages in Python make of a long routine, so that the next process need not run them.

A stale entry would be a wrong number, so the key holds all that they can see: the whole graph, their settings,
and Abele's own source. They must take anything else that they need from the `Target`.
"""

import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

import abele
from abele.backends import replay
from abele.backends.native.kernel import HostCall, Kernel
from abele.backends.native.lowering import RULES
from abele.backends.native.scalar import Buffer
from abele.ir import Primitive, Routine, bodies, serial
from abele.ir.trees import leaves
from abele.torch_compat.lending import bytes_of
from abele.torch_compat.schemas import OpOverload

#: A routine with fewer nodes is planned in less time than it takes to find the key.
_LONG = 100


@dataclass(eq=False)
class Launch:
    """What is kept of a kernel: all that it takes to run its compiled function."""

    reads: list[Buffer]
    writes: list[Buffer]
    frozen: bool


def key(routine: Routine, *settings: object) -> str | None:
    """None if the routine is not worth keeping, or cannot be kept safely."""
    if len(routine.graph.nodes) < _LONG or not (source := _own_source()):
        return None
    if not all(getattr(rule, "__module__", "").startswith("abele.") for rule in RULES.values()):
        return None
    nodes = routine.graph.nodes
    # The plan of a body is not kept, and another's primitive may do something else tomorrow.
    primitives = (node.target for node in nodes if isinstance(node.target, Primitive))
    if any(map(bodies, nodes)) or not all(op.run.__module__.startswith("abele.") for op in primitives):
        return None
    ambient = (torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.is_autocast_enabled("cpu"))
    versions = (source, sys.version, str(torch.__version__), torch.version.git_version)
    encoder = serial.Encoder(_contents, lines=False)
    try:
        whole = encoder.routine(routine), [(node.op, encoder.value(node.meta)) for node in nodes]
    except serial.NoText:
        return None
    return hashlib.sha256(ascii((versions, ambient, whole, settings)).encode()).hexdigest()


def _contents(value: object) -> serial.Json:
    if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        dense = value.resolve_conj().resolve_neg().contiguous()
        return {"tensor": [str(value.dtype), list(value.shape), hashlib.sha256(bytes_of(dense)).hexdigest()]}
    if isinstance(value, OpOverload) and value.namespace == "prims":
        return {"op": str(value)}
    raise serial.NoText


@functools.cache
def _own_source() -> str | None:
    """A digest of the package. None if it has no source, or has been edited since this process began to import it."""
    root, digest = Path(abele.__file__).parent, hashlib.sha256()
    paths = sorted(path for path in root.rglob("*") if path.suffix in (".py", ".h", ".cpp"))
    try:
        for path in paths:
            digest.update(path.relative_to(root).as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
        is_as_imported = Path(__file__) in paths and all(path.stat().st_ctime < abele._IMPORTED for path in paths)
    except OSError:
        return None
    return digest.hexdigest() if is_as_imported else None


def _given(routine: Routine) -> Iterator[object]:
    """The objects that a plan refers to and does not hold. Routines with equal keys have them in the same order."""
    yield routine
    for node in routine.graph.nodes:
        yield node
        yield from (x for x in leaves((node.args, node.kwargs)) if isinstance(x, torch.Tensor | Primitive | OpOverload))


def dumps(plan: object, routine: Routine) -> bytes | None:
    """The plan, with a `Launch` for each kernel. None if it holds something that cannot be stored."""
    positions = {id(value): position for position, value in enumerate(_given(routine))}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return positions.get(id(value))

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Kernel):
                return Launch, (value.reads, value.writes, value.frozen)
            if isinstance(value, HostCall) and value.node:
                return _host_call, ({**vars(value), "function": None},)
            if isinstance(value, fx.Node):
                raise pickle.PicklingError("The node is of another graph.")
            return NotImplemented

    stream = io.BytesIO()
    try:
        Pickler(stream).dump(plan)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return stream.getvalue()


def _host_call(fields: dict[str, Any]) -> HostCall:
    fields["function"] = replay.kernel_for(fields["node"])
    return HostCall(**fields)


def loads(data: bytes, routine: Routine) -> Any:
    given = list(_given(routine))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return given[position]

    return Unpickler(io.BytesIO(data)).load()
