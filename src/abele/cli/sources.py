"""Finding a project's files, and parsing its Python without running it."""

import ast
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

CPP_SUFFIXES = (".cpp", ".cc", ".cxx", ".hpp", ".h")
_SUFFIXES = (".py", ".ipynb", *CPP_SUFFIXES)
_NOT_THE_PROJECT = ("__pycache__", "node_modules", "site-packages")
#: Cell magics whose body is Python.
_PYTHON_CELLS = re.compile(r"%%(time|timeit|capture|prun|python3?|(write)?file\s.*\.py)\b")
#: `%magic`, `!command`, `name = !command` and `name?`.
_IPYTHON_LINE = re.compile(r"(\s*)([%!?]|[\w, ]+=\s*[%!]|[\w.]+\?+\s*$)")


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


def code_cells(notebook: bytes) -> list[tuple[int, str]]:
    """The number and the text of each code cell."""
    content = json.loads(notebook)
    try:
        cells = enumerate(content["cells"], 1)
        return [(number, "".join(cell["source"])) for number, cell in cells if cell["cell_type"] == "code"]
    except (KeyError, TypeError):
        raise ValueError("it is not a notebook of format 4") from None


def parse_cell(text: str) -> ast.Module:
    """Lines of IPython's own are blanked one at a time, as the parser stops at them, so `%` stays an operator."""
    lines = re.split(r"\r\n?|\n", text)
    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("%%") and not _PYTHON_CELLS.match(first):
        return parse("")
    while True:
        try:
            return parse("\n".join(lines))
        except SyntaxError as error:
            # A stray quote in a command is reported ahead of everything else, so any earlier line may be at fault.
            candidates = range(min(error.lineno or 0, len(lines)) - 1, -1, -1)
            at = next((index for index in candidates if _IPYTHON_LINE.match(lines[index])), None)
            if at is None:
                raise
        end = next((index for index in range(at, len(lines)) if not lines[index].endswith("\\")), len(lines) - 1)
        indent = lines[at][: len(lines[at]) - len(lines[at].lstrip())]
        lines[at : end + 1] = [f"{indent}pass", *[""] * (end - at)]
