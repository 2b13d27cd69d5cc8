"""Custom ops in C++: building a library, and calling what it has registered with torch's dispatcher.

The names and the calling convention here are those of include/abele/custom_op.h.
"""

import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any

import torch

from abele.cxx import compiler
from abele.errors import AbeleError, CompileError
from abele.torch_compat.operators import operator_names

_NAMESPACE = "abele_custom"
_INCLUDE = Path(__file__).parent / "include"
#: A library built with this runs on torch 2.11 and every later release.
_OLDEST_TORCH = "0x020B000000000000"
#: A library ends with this, and the SHA-256 of the arguments that it was built with.
_MARK = b"\0abele arguments\0"

Function = Callable[..., list[torch.Tensor]]


def build_op_library(
    sources: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    library: str | os.PathLike[str],
    flags: Sequence[str] = (),
) -> Path:
    """Compile C++ ops into a shared library for `ctypes.cdll.LoadLibrary`, and return its absolute path.

    `$CXX` is the compiler's command, and `flags` go to it. A library that is newer than the sources is kept, unless
    it was built with other arguments and there is a compiler to build it again.
    """
    files = [Path(source).absolute() for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    target = Path(library).absolute()
    newest = max(path.stat().st_mtime for path in (*files, _INCLUDE / "abele/custom_op.h"))
    recent = target.exists() and target.stat().st_mtime > newest
    try:
        program, *arguments = compiler(("c++", "g++", "clang++"))
    except CompileError:
        if recent:
            return target
        raise
    stamp = _MARK + hashlib.sha256(b"\0".join(map(os.fsencode, [*arguments, *flags]))).digest()
    if recent:
        ending = target.read_bytes()[-len(stamp) :]
        if ending == stamp or not ending.startswith(_MARK):
            return target
    root = Path(torch.__file__).parent
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        output = Path(scratch, "library")
        command = [program, *arguments, "-std=c++20", "-O2", "-shared", "-fPIC"]
        command += [f"-DTORCH_TARGET_VERSION={_OLDEST_TORCH}"]
        command += [f"-I{_INCLUDE}", f"-I{root / 'include'}", *map(str, files), "-o", str(output)]
        command += [f"-L{root / 'lib'}", "-Xlinker", "-rpath", "-Xlinker", str(root / "lib"), "-ltorch_cpu", *flags]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise CompileError(f"Cannot build {target}:\n{shlex.join(command)}\n{result.stderr}")
        output.write_bytes(output.read_bytes() + stamp)
        output.replace(target)
    return target


def loaded_ops() -> list[tuple[str, str, int]]:
    prefix = f"{_NAMESPACE}::forward_"
    parts = [name.removeprefix(prefix).split("_") for name in operator_names() if name.startswith(prefix)]
    return [(bytes.fromhex(a).decode(), bytes.fromhex(b).decode(), int(version)) for a, b, version in parts]


def functions(domain: str, name: str, version: int) -> tuple[Function | None, Function | None]:
    """An op's forward and gradient functions, called as those of a Python op are."""
    suffix = f"{domain.encode().hex()}_{name.encode().hex()}_{version}"
    namespace = getattr(torch.ops, _NAMESPACE)
    forward_op, gradient_op = (getattr(namespace, f"{part}_{suffix}", None) for part in ("forward", "gradient"))

    def call(
        op: Any,
        tensors: list[list[torch.Tensor]],
        attributes: Mapping[str, object],
    ) -> list[torch.Tensor]:
        try:
            return op(*tensors, *_pack(attributes))
        except (RuntimeError, ValueError, IndexError) as error:
            raise AbeleError(f"Custom op {domain}::{name} (version {version}) failed: {error}") from error

    def forward(*inputs: torch.Tensor, **attributes: object) -> list[torch.Tensor]:
        return call(forward_op, [list(inputs)], attributes)

    def gradient(*tensors: list[torch.Tensor], **attributes: object) -> list[torch.Tensor]:
        return call(gradient_op, list(tensors), attributes)

    return forward_op and forward, gradient_op and gradient


def _pack(attributes: Mapping[str, object]) -> list[object]:
    """Names, a letter for each one's type, how many values each has, and all the values of each type."""
    values: dict[str, list[object]] = {"f": [], "i": [], "s": []}
    kinds, counts = "", []
    for name, value in attributes.items():
        items = list(value) if isinstance(value, list | tuple) else [value]
        kind = next((k for k, types in _KINDS.items() if all(isinstance(item, types) for item in items)), None)
        if kind is None:
            raise ValueError(f"attribute {name!r} is not a float, an int, a string or a list of one of those")
        values[kind] += items
        kinds += kind
        counts.append(len(items))
    return [list(attributes), kinds, counts, *values.values()]


_KINDS: dict[str, type | UnionType] = {"i": int, "f": int | float, "s": str}
