"""Finding a project's files, and parsing its Python without running it."""

import ast
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

CPP_SUFFIXES = (".cpp", ".cc", ".cxx", ".hpp", ".h")
_SUFFIXES = (".py", ".ipynb", *CPP_SUFFIXES)
_NOT_THE_PROJECT = ("__pycache__", "node_modules", "site-packages")


def source_files(paths: Iterable[Path], on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """The files named, and the sources in the folders named, but not in hidden ones or virtual environments."""
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        for folder, folders, files in os.walk(path, onerror=on_error):
            folders[:] = sorted(name for name in folders if _is_own(Path(folder, name)))
            yield from (
                Path(folder, name) for name in sorted(files) if name.lower().endswith(_SUFFIXES) and name[0] != "."
            )


def _is_own(folder: Path) -> bool:
    environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (environment or folder.name.startswith(".") or folder.name in _NOT_THE_PROJECT)


def parse(source: str | bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # About the user's escape sequences.
        return ast.parse(source)
