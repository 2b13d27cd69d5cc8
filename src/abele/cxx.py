"""The command that runs the user's C++ compiler."""

import os
import shutil
from collections.abc import Sequence

from abele.errors import CompileError
from abele.run.environment import command_words, outside


def compiler(defaults: Sequence[str] = ("g++", "clang++", "c++")) -> tuple[str, ...]:
    """The program's path and its arguments: those in `$CXX`, or else the first of `defaults` that is installed."""
    environment = outside(os.environ)
    wanted, folders = environment.get("CXX", "").strip(), environment.get("PATH")
    try:
        words = command_words(wanted, folders)
    except ValueError as error:
        raise CompileError(f"CXX is {wanted!r}, which cannot be split into words: {error}.") from None
    for name in words[:1] or defaults:
        if path := shutil.which(name, path=folders):
            return (path, *words[1:])
    cause = f"CXX is {wanted!r}, and {words[0]!r} is not a program" if words else "No C++ compiler was found"
    raise CompileError(f"{cause}. Install g++ or clang++, or set CXX to the path of one.")
