"""Notices where the user's code asks Python's library about the world: a clock, a file, another thread.

The answer is no object that a premise could watch, and the witness sees only that of one call.
"""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

import abele.ops
from abele.collector import collector_paused
from abele.trace.lines import is_installed, is_users

#: The parts of the library that only compute, or whose state has a check of its own. Any other counts as the world.
_FOLLOWED = frozenset(
    """abc argparse ast bisect builtins cmath codecs collections collections_abc contextlib copy copyreg dataclasses
    decimal encodings enum fnmatch fractions frozen_importlib frozen_importlib_external functools gc hashlib heapq
    importlib inspect itertools json keyword logging math numbers operator pickle platform pprint random re reprlib
    statistics string struct textwrap types typing unicodedata warnings weakref weakrefset zlib
    os.getenv os.__getitem__ posixpath.join contextvars.set contextvars.reset
    """.split()  # noqa: SIM905
)
_NOT_FOLLOWED = frozenset({"builtins.globals", "builtins.input", "builtins.eval", "builtins.exec"})
#: Python that these call runs on every call of a compiled step too.
_HOSTS = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (abele.ops, torch._library))


class Asked(NamedTuple):
    function: str
    line: str


@functools.cache
def _is_own(filename: str) -> bool:
    return is_users(filename) and not is_installed(filename)


@functools.cache
def _is_outside(module: str, name: str) -> bool:
    top = module.partition(".")[0]
    if top not in sys.stdlib_module_names:
        return False
    package = top.lstrip("_")
    return f"{package}.{name}" in _NOT_FOLLOWED or _FOLLOWED.isdisjoint((package, f"{package}.{name}"))


def _module_of(builtin: Any) -> str:
    owner = builtin.__self__
    return str(builtin.__module__ or (owner if issubclass(type(owner), type) else type(owner)).__module__)


@contextlib.contextmanager
def noting_questions() -> Iterator[list[Asked]]:
    """Gives the first such call that this thread makes inside. It sees none while a profiler has Python's hook."""
    asked: list[Asked] = []

    def on_event(frame: FrameType, event: str, builtin: Any) -> None:
        caller = frame if event == "c_call" else frame.f_back if event == "call" else None
        if asked or not caller or not _is_own(caller.f_code.co_filename):
            return
        if event == "c_call":
            module, name, label = _module_of(builtin), builtin.__name__, builtin.__qualname__
        elif is_users(frame.f_code.co_filename) or frame.f_code.co_name == "__del__":
            return
        else:
            module, name, label = str(frame.f_globals.get("__name__")), frame.f_code.co_name, frame.f_code.co_qualname
        if _is_outside(module, name) and not _is_on_the_host(caller):
            label = label if "." in label or module == "builtins" else f"{module.lstrip('_')}.{label}"
            asked.append(Asked(label, f"{caller.f_code.co_filename}:{caller.f_lineno}"))

    is_free = sys.getprofile() is None
    try:
        if is_free:
            sys.setprofile(on_event)
        with collector_paused():  # What it finalises would seem to be called by the user's line.
            yield asked
    finally:
        if is_free:
            sys.setprofile(None)


def _is_on_the_host(frame: FrameType) -> bool:
    return any(each.f_code.co_filename.startswith(_HOSTS) for each, _ in traceback.walk_stack(frame))
