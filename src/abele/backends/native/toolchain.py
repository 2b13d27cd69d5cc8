"""Finds and runs the C++ compiler."""

import functools
import os
import platform
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from abele.errors import CompileError

FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pipe", "-w"),
    "-march=native" if platform.machine() == "x86_64" else "-mcpu=native",
    *("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing", "-fno-exceptions"),
    "-fno-tree-vectorize",  # The kernels are written in vectors already.
)


def compiler() -> str:
    wanted = os.environ.get("CXX")
    for name in [wanted] if wanted else ["g++", "clang++", "c++"]:
        if path := shutil.which(name):
            return path
    cause = f"CXX is {wanted!r}, which is not a program" if wanted else "No C++ compiler was found"
    raise CompileError(f"{cause}. Install g++ or clang++, or set CXX to the path of one.")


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
def identity(path: str) -> str:
    """The macros that the compiler predefines, which give its version and every feature of this CPU that it uses."""
    return "\n".join(sorted(_run([path, *FLAGS, "-x", "c++", "-E", "-dM", "-"]).splitlines()))


def describe() -> str:
    """The compiler's path and version, or why there is none."""
    try:
        return f"{compiler()} ({_run([compiler(), '--version']).partition(chr(10))[0]})"
    except CompileError as error:
        return f"none: {error}"


def build(source: str, flags: Sequence[str], library: Path) -> None:
    _run([compiler(), *FLAGS, *flags, "-x", "c++", "-", "-o", str(library)], source)
