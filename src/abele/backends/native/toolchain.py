"""Runs the C++ compiler."""

import contextlib
import functools
import os
import platform
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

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


def _start(command: Sequence[str]) -> subprocess.Popen:
    try:
        return subprocess.Popen(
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


def _kill(process: subprocess.Popen) -> None:
    """The compiler's own children must stop too."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _run(command: Sequence[str], source: str = "") -> str:
    return _wait(_start(command), source)


def _wait(process: Any, source: str) -> str:
    with process:
        try:
            output, _ = process.communicate(source)
        except BaseException:
            _kill(process)
            raise
    if process.returncode:
        raise CompileError(f"{process.args[0]} failed with status {process.returncode}: {output[:2000]}")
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

    def __init__(self) -> None:
        super().__init__()
        self._objects: list[Future[str]] = []
        self._processes: list[subprocess.Popen] = []
        self._lock, self._is_whole, self._is_over = threading.Lock(), False, False

    def add(self, source: str) -> None:
        if not self._objects:
            try:
                self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="abele-"))
            except OSError as error:
                raise CompileError(f"The compiler has no folder to work in: {error}") from error
            self._pool = self.enter_context(ThreadPoolExecutor(min(cores.available(), _MOST_PROCESSES)))
            self.callback(self._stop)
        path = os.path.join(self._folder, f"{len(self._objects)}.o")
        self._objects.append(self._pool.submit(self._compile, source, path))

    def _compile(self, source: str, path: str) -> str:
        with self._lock:
            if self._is_over:
                return path
            self._processes.append(process := _start([*compiler(), *flags(), "-c", "-x", "c++", "-", "-o", path]))
        _wait(process, source)
        return path

    def _stop(self) -> None:
        with self._lock:
            self._is_over = True
            for process in self._processes:
                _kill(process)

    def finish(self, source: str, library: Path) -> None:
        """With this as the last piece."""
        if not self._objects:
            return build(source, (), library)
        if not self._is_whole:
            self._is_whole = True
            self.add(source)
        _run([*compiler(), *FLAGS, *(each.result() for each in self._objects), "-o", str(library)])
