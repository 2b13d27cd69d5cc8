"""Runs the C++ compiler."""

import functools
import os
import platform
import shlex
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from abele.cxx import compiler
from abele.errors import CompileError

FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pipe", "-w"),
    "-march=native" if platform.machine() == "x86_64" else "-mcpu=native",
    "-fno-fast-math",  # Whatever $CXX asks for: the kernels rely on NaN, infinity and the order of operations.
    *("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing", "-fno-exceptions"),
    "-fno-tree-vectorize",  # The kernels are written in vectors already.
)


def _run(command: Sequence[str], source: str = "") -> str:
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise CompileError(f"{command[0]} could not be started: {error}") from error
    with process:
        try:
            output, _ = process.communicate(source)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # On Ctrl-C, the compiler's own children must stop too.
            raise
    if process.returncode:
        raise CompileError(f"{command[0]} failed with status {process.returncode}: {output[:2000]}")
    return output


@functools.cache
def identity(command: tuple[str, ...]) -> str:
    """A compiler's arguments and its predefined macros, which give its version and the features of this CPU."""
    macros = _run([*command, *FLAGS, "-x", "c++", "-E", "-dM", "-"]).splitlines()
    return "\n".join([shlex.join(command[1:]), *sorted(macros)])


def describe() -> str:
    """The compiler's command and version, or why there is none."""
    try:
        return f"{shlex.join(compiler())} ({_run([*compiler(), '--version']).partition(chr(10))[0]})"
    except CompileError as error:
        return f"none: {error}"


def build(source: str, flags: Sequence[str], library: Path) -> None:
    _run([*compiler(), *FLAGS, *flags, "-x", "c++", "-", "-o", str(library)], source)
