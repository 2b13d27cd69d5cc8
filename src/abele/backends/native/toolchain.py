"""Runs the C++ compiler."""

import contextlib
import functools
import os
import platform
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from abele.backends.native import cores
from abele.cxx import compiler
from abele.errors import CompileError

FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pipe", "-w"),
    "-march=native" if platform.machine() == "x86_64" else "-mcpu=native",
    "-fno-fast-math",  # Whatever $CXX asks for: the kernels rely on NaN, infinity and the order of operations.
    *("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing", "-fno-exceptions"),
    "-fno-tree-vectorize",  # The kernels are written in vectors already.
)
#: These passes take a third of GCC's time, and find little to do in plain loops over vectors.
_GCC_SKIPS = (
    *("thread-jumps", "tree-vrp", "tree-bit-ccp", "tree-pre", "code-hoisting", "tree-loop-distribute-patterns"),
    *("gcse", "rerun-cse-after-loop", "schedule-insns2", "ipa-icf", "ipa-cp", "ipa-bit-cp", "ipa-vrp", "ipa-sra"),
)
#: Each takes about 100 MB, and more would wait for Python to write their source.
_MOST_PROCESSES = 8


def _start(
    command: Sequence[str], source: int | IO[str] = subprocess.PIPE, output: int | IO[str] = subprocess.PIPE
) -> subprocess.Popen:
    try:
        return subprocess.Popen(
            command,
            stdin=source,
            stdout=output,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise CompileError(f"{command[0]} could not be started: {error}") from error


def _kill(process: subprocess.Popen) -> None:
    """On Ctrl-C, the compiler's own children must stop too."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _failure(process: Any, output: str) -> CompileError:
    return CompileError(f"{process.args[0]} failed with status {process.returncode}: {output[:2000]}")


def _run(command: Sequence[str], source: str = "") -> str:
    with _start(command) as process:
        try:
            output, _ = process.communicate(source)
        finally:
            _kill(process)
    if process.returncode:
        raise _failure(process, output)
    return output


@functools.cache
def identity(command: tuple[str, ...]) -> str:
    """A compiler's arguments and its predefined macros, which give its version and the features of this CPU."""
    macros = _run([*command, *FLAGS, "-x", "c++", "-E", "-dM", "-"]).splitlines()
    return "\n".join([shlex.join(command[1:]), *sorted(macros)])


def flags() -> list[str]:
    is_gcc = "#define __clang__" not in identity(compiler())
    return [*FLAGS, *(f"-fno-{name}" for name in _GCC_SKIPS if is_gcc)]


def openmp() -> str:
    """The flag that links the runtime which the driver calls."""
    macros = identity(compiler())
    return "-fopenmp=libgomp" if "__clang__" in macros and "__linux__" in macros else "-fopenmp"


def describe() -> str:
    """The compiler's command and version, or why there is none."""
    try:
        return f"{shlex.join(compiler())} ({_run([*compiler(), '--version']).partition(chr(10))[0]})"
    except CompileError as error:
        return f"none: {error}"


def build(source: str, more: Sequence[str], library: Path) -> None:
    _run([*compiler(), *flags(), *more, "-x", "c++", "-", "-o", str(library)], source)


class Build(contextlib.ExitStack):
    """A library whose pieces compile side by side as they come. Leaving it stops whatever is unfinished."""

    def __init__(self, more: Sequence[str] = ()) -> None:
        super().__init__()
        self._more = more
        self._pieces: list[Path] = []
        self._started: list[subprocess.Popen] = []

    def add(self, source: str) -> None:
        try:
            if not self._pieces:
                self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="abele-")))
            self._pieces.append(self._folder / f"{len(self._pieces)}.cpp")
            self._pieces[-1].write_text(source, "utf-8")
            self._go_on()
        except OSError as error:
            raise CompileError(f"The compiler has no folder to work in: {error}") from error

    def _go_on(self) -> bool:
        """Start the pieces for which there is a core. False once all are compiled."""
        running = sum(process.poll() is None for process in self._started)
        for piece, process in zip(self._pieces, self._started, strict=False):
            if process.returncode:
                raise _failure(process, piece.with_suffix(".txt").read_text("utf-8", "replace"))
        waiting = self._pieces[len(self._started) :]
        for piece in waiting[: max(min(cores.available(), _MOST_PROCESSES) - running, 0)]:
            command = [*compiler(), *flags(), *self._more, "-c", str(piece), "-o", str(piece.with_suffix(".o"))]
            with piece.with_suffix(".txt").open("w") as output:
                self._started.append(process := _start(command, subprocess.DEVNULL, output))
                self.callback(_kill, process)
        return bool(running or waiting)

    def finish(self, whole: str, rest: str, library: Path) -> None:
        """`rest` is the part of the `whole` source that has not been added."""
        if not self._pieces:
            return build(whole, self._more, library)
        if rest:
            self.add(rest)
        while self._go_on():
            time.sleep(0.005)
        objects = [str(piece.with_suffix(".o")) for piece in self._pieces]
        _run([*compiler(), *FLAGS, *objects, *self._more, "-o", str(library)])
