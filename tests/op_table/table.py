"""The table's rows, and `classes.txt`, which records how each op runs."""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

FILE = Path(__file__).with_name("classes.txt")
COLUMNS = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "bool")
#: From the highest class to the lowest.
LETTERS = {"native": "N", "calls": "C", "python": "P"}
_ORDER = "".join(LETTERS.values())
_HEADER = """\
# How each op of PyTorch's OpInfo database runs with ABELE_BACKEND=native: for its values/for its gradients.
#   N  wholly in native code      C  compiled, with calls to torch's kernels      P  as Python      -  no sample
# Several letters mean that it depends on the arguments. To rewrite this file:
#   OP_TABLE='*' OP_TABLE_REWRITE=1 ./run pytest tests/op_table
"""


@dataclass
class Row:
    #: The letters of the samples' classes, by dtype and "value" or "gradient".
    classes: dict = field(default_factory=dict)
    #: What keeps samples out of the highest class.
    reasons: set = field(default_factory=set)
    faults: list = field(default_factory=list)
    samples: int = 0
    cases: int = 0
    seconds: float = 0


def read():
    """Each op's classes, in the form of `Row.classes`."""
    table = {}
    for line in FILE.read_text("utf-8").splitlines():
        if not line.startswith("#"):
            name, *cells = line.split()
            table[name] = {
                (column, kind): set(letters)
                for column, cell in zip(COLUMNS, cells, strict=False)
                for kind, letters in zip(("value", "gradient"), cell.split("/"), strict=False)
                if letters != "-"
            }
    return table


def spelled(letters):
    return "".join(sorted(letters, key=_ORDER.index)) or "-"


def write(name, classes):
    """Replace one op's row. Tests that run side by side take turns."""

    def line(first, cells):
        return f"{first:<52}{''.join(f'{cell:<10}' for cell in cells)}".rstrip() + "\n"

    def cell(row, column):
        return "/".join(spelled(row.get((column, kind), ())) for kind in ("value", "gradient")).removesuffix("/-")

    with FileLock(Path(tempfile.gettempdir()) / f"abele-op-table-{os.getuid()}.lock"):
        table = read() | {name: classes}
        lines = [line(op, [cell(table[op], column) for column in COLUMNS]) for op in sorted(table)]
        FILE.write_text("".join([_HEADER, line("#", COLUMNS), *lines]), "utf-8")


def falls(recorded, found):
    """The cells whose best sample, or whose worst, is in a lower class than was recorded."""
    fallen = []
    for cell, letters in recorded.items():
        before, now = ([_ORDER.index(letter) for letter in group] for group in (letters, found.get(cell, ())))
        if not now or min(now) > min(before) or max(now) > max(before):
            fallen.append(f"{' '.join(cell)} fell from {spelled(letters)} to {spelled(found.get(cell, ()))}")
    return fallen
