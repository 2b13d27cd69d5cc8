"""Keeps what the stages in Python make of a long routine, so that the next process need not run them.

A stale entry would be a wrong number, so the key holds all that they can see: the whole graph, their settings,
and Abele's own source. They must take anything else that they need from the `Target`.
"""

import functools
import hashlib
import io
import operator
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
from abele.ir import Primitive, Routine
from abele.ir.trees import leaves
from abele.torch_compat.lending import bytes_of
from abele.torch_compat.schemas import OpOverload

#: A routine with fewer nodes is planned in a fraction of a second.
_LONG = 1000
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(eq=False)
class Launch:
    """What is kept of a kernel: all that it takes to run its compiled function."""

    reads: list[Buffer]
    writes: list[Buffer]
    frozen: bool


class _Opaque(Exception):
    """The graph holds something whose meaning its text does not give, such as a Python function or a loop's body."""


def key(routine: Routine, *settings: Any) -> str | None:
    """None if the routine is not worth keeping, or cannot be kept safely."""
    if len(routine.graph.nodes) < _LONG or not (source := _own_source()):
        return None
    if not all(getattr(rule, "__module__", "").startswith("abele.") for rule in RULES.values()):
        return None
    numbers = {node: number for number, node in enumerate(routine.graph.nodes)}

    def text(value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if isinstance(value, fx.Node):
            return f"%{numbers[value]}"
        if isinstance(value, list | tuple):
            return f"{type(value).__name__}({','.join(map(text, value))})"
        if isinstance(value, dict):
            return f"dict{text(list(value.items()))}"
        if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
            dense = value.resolve_conj().resolve_neg().contiguous()
            return f"{value.dtype}{list(value.shape)}{hashlib.sha256(bytes_of(dense)).hexdigest()}"
        if value is operator.getitem or _is_fixed(value):
            return repr(value)
        raise _Opaque

    ambient = (torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.is_autocast_enabled("cpu"))
    versions = (source, sys.version, str(torch.__version__), torch.version.git_version)
    try:
        nodes = [(node.op, node.target, node.args, node.kwargs, node.meta) for node in numbers]
        whole = text([versions, ambient, routine.reads, routine.writes, nodes])
    except _Opaque:
        return None
    return hashlib.sha256(f"{whole}{settings!r}".encode(errors="backslashreplace")).hexdigest()


def _is_fixed(op: Any) -> bool:
    """Whether the source of Abele and the version of torch settle what it does."""
    if isinstance(op, Primitive):
        return op.run.__module__.startswith("abele.")
    return isinstance(op, OpOverload) and op.namespace in ("aten", "prims")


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


def _given(routine: Routine) -> Iterator[Any]:
    """The objects that a plan refers to and does not hold. Routines with equal keys have them in the same order."""
    yield routine
    for node in routine.graph.nodes:
        yield node
        yield from (x for x in leaves((node.args, node.kwargs)) if isinstance(x, torch.Tensor | Primitive | OpOverload))


def dumps(plan: Any, routine: Routine) -> bytes | None:
    """The plan, with a `Launch` for each kernel. None if it holds something that cannot be stored."""
    positions = {id(value): position for position, value in enumerate(_given(routine))}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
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
        def persistent_load(self, position: int) -> Any:
            return given[position]

    return Unpickler(io.BytesIO(data)).load()
