"""Checks all the files of a project, each of which may register an op that another uses."""

import re
from collections.abc import Iterable
from pathlib import Path

from abele.cli import notebooks, sources
from abele.cli.findings import Finding, Kind
from abele.cli.knowledge import PORTING
from abele.cli.python_code import FileChecker, OpKey

_POPLAR_HEADER = re.compile(
    rb"#\s*include\s*[<\"]((?:popart|poplar|popops|poplin|popnn|poprand|poputil|popsparse|gcl|snap)/[\w./]+)"
)
_CPP_OP = re.compile(rb"abele::Op\s*<[^;(]*>\s*\w+\s*[({]\s*(?:\"([\w.]*)\"|\w+)\s*,\s*\"([\w.]+)\"\s*,\s*(\d{1,9})")
_UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError, MemoryError)


def check_project(paths: Iterable[Path]) -> tuple[int, list[Finding]]:
    """The number of files read, and the findings in the order of files and lines."""
    project = _Project()
    files = dict.fromkeys(sources.source_files(paths, lambda error: project.unreadable(error.filename, None, error)))
    for path in files:
        try:
            project.read(path)
        except _UNREADABLE as error:
            project.unreadable(str(path), None, error)
    return len(files), [finding for finding, op in project.findings if not (op and project.provides(op))]


class _Project:
    def __init__(self) -> None:
        self.findings: list[tuple[Finding, OpKey | None]] = []
        self.registered: set[OpKey] = set()

    def provides(self, op: OpKey) -> bool:
        """A domain or a version that is not written out matches any."""
        return op[1] is not None and any(
            other[1] == op[1] and all(a is None or b is None or a == b for a, b in zip(op, other, strict=True))
            for other in self.registered
        )

    def read(self, path: Path) -> None:
        content = path.read_bytes()
        if path.suffix.lower() in sources.CPP_SUFFIXES:
            self._read_cpp(str(path), None, content)
            return
        checker = FileChecker()
        cells: Iterable[tuple[int | None, str]] = (
            notebooks.code_cells(content) if path.suffix.lower() == ".ipynb" else [(None, "")]
        )
        for cell, text in cells:
            if notebooks.written_suffix(text) in sources.CPP_SUFFIXES:
                self._read_cpp(str(path), cell, text.encode(errors="replace"))
                continue
            try:
                notes = checker.check(sources.parse(notebooks.python_of(text) if cell else content))
            except _UNREADABLE as error:
                self.unreadable(str(path), cell, error)
            else:
                self.findings += [(Finding(str(path), cell, *note), checker.ops.get(note)) for note in notes]
        self.registered |= checker.registered

    def _read_cpp(self, file: str, cell: int | None, content: bytes) -> None:
        for domain, name, version in _CPP_OP.findall(content):
            self.registered.add((domain.decode() or None, name.decode(), int(version)))
        if header := _POPLAR_HEADER.search(content):
            line = len(content[: header.end()].splitlines())
            name = f"C++ that includes {header[1].decode()}"
            self.findings.append((Finding(file, cell, line, Kind.PORT, name, f"It needs Poplar. {PORTING}"), None))

    def unreadable(self, file: str, cell: int | None, error: BaseException) -> None:
        reason = getattr(error, "msg", None) or getattr(error, "strerror", None) or str(error) or "nested too deeply"
        line = getattr(error, "lineno", None) or 1
        remedy = f"This {'cell' if cell else 'file'} was not checked."
        self.findings.append((Finding(file, cell, line, Kind.UNREADABLE, reason, remedy), None))
