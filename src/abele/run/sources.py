"""Reads C++ for what it takes from Poplar, and for the ops and patterns that it gives to PopART.

`abele run` and `abele check` both judge a source by this.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from abele.applications import catalogue
from abele.applications.catalogue import Key

LIBRARIES = "popart poplar popops poplin popnn poprand poputil popsparse popfloat popsolver poprithms gcl snap"
_NAMES = LIBRARIES.replace(" ", "|")
POPLAR_HEADER = re.compile(rf"(?:{_NAMES})/[\w./]+")
#: All that include/ has of Poplar.
_OWN_HEADER, _OWN_NAMES = "poplar/Graph.hpp", {"poplar::packageHash", "poplar::versionString"}

_COMMENT_OR_TEXT = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_INCLUDE = re.compile(r"^[ \t]*#\s*include\s*([<\"])([^>\"\n]+)", re.MULTILINE)
_CONSTANT = re.compile(r"(?:#\s*define\s+(\w+)[ \t]+|\b(\w+)\s*(?:\[\s*\]\s*)?[={(]\s*)(\"[^\"\n]*\"|\d+)")
_VALUE = r"\s*(\"[^\"\n]*\"|[\w:]+)\s*"
_TRIPLE = re.compile(rf"(OperatorIdentifier\b[\w:\s=]*)?[({{]{_VALUE},{_VALUE},{_VALUE}[,)}}]")
_DOMAINS = {"ai_graphcore": '"ai.graphcore"', "ai_onnx": '"ai.onnx"'}
_PATTERN = re.compile(rf"\bPatternCreator\s*<[^;(]*>\s*\w+\s*[({{]{_VALUE}")
_TRANSFORM = re.compile(r"\bregisterTransform\s*\(\s*new\s+([\w:]+)")
_OP_CREATOR = re.compile(r"\bOpx?Creator\s*<")
_MODULE = re.compile(r"\bPYBIND11_MODULE\s*\(\s*(\w+)[^)]*\)\s*\{\s*(\})?")
_ENTRY = re.compile(r"\b(?:int|auto)\s+main\s*\(|\bextern\s*\"C\"")
#: PopART needed ops of their own for these forms of an op.
_FORM = re.compile(r"(Inplace|InPlace|Grad|Arg\d)+$")


@dataclass
class Source:
    #: The first of Poplar's headers that it includes, and the line if that is in the file itself.
    header: str = ""
    line: int = 1
    ops: list[Key] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)
    #: Whether it makes an op, though perhaps not one whose name is written out.
    creates_op: bool = False
    #: What it offers besides ops and patterns, which nothing could replace.
    offers: str = ""
    #: The Python module without contents that it defines, so that cppimport can import it.
    module: str = ""
    #: Whether it asks Poplar for nothing but its version.
    only_version: bool = False

    @property
    def parts(self) -> list[str]:
        return [*map(op_name, self.ops), *(f"the pattern {name}" for name in self.patterns)]

    def obstacles(self, has_op: Callable[[Key], bool], has_pattern: Callable[[str], bool]) -> list[str]:
        """What keeps it from being replaced. The functions know what the user has registered."""
        found = [op_name(key) for key in self.ops if key not in catalogue.OPS and not has_op(key)]
        unknown = [name for name in self.patterns if name not in catalogue.PATTERNS and not has_pattern(name)]
        found += [f"the pattern {name}" for name in unknown]
        if self.creates_op and not self.ops:
            found.append("an op whose name is not written out")
        return found + [self.offers] * bool(self.offers)


def op_name(key: Key) -> str:
    return "{}::{} (version {})".format(*key)


def read(content: bytes, folder: Path | None, include_folders: Sequence[Path] = ()) -> Source:
    """A source, together with the project's headers that it includes from `folder` and `include_folders`."""
    own = _without_comments(content)
    texts = [own, *_headers(own, folder, include_folders, set())]
    includes = [(text, m) for text in texts for m in _INCLUDE.finditer(text) if POPLAR_HEADER.fullmatch(m[2])]
    if not includes:
        return Source()
    text, first = includes[0]
    source = Source(first[2], text.count("\n", 0, first.end()) + 1 if text is own else 1)
    code = "\n".join(texts)
    constants = _DOMAINS | {macro or name: value for macro, name, value in _CONSTANT.findall(code)}

    def value(word: str) -> str:
        return word if word[0] == '"' else constants.get(word.rpartition(":")[2], word)

    keys = [_key(bool(typed), *map(value, words)) for typed, *words in _TRIPLE.findall(code)]
    found = dict.fromkeys(filter(None, keys))
    forms = {key: (key[0], _FORM.sub("", key[1]), key[2]) for key in found}
    source.ops = [key for key, base in forms.items() if base == key or base not in (*found, *catalogue.OPS)]
    source.patterns = [value(word).strip('"') for word in (*_PATTERN.findall(code), *_TRANSFORM.findall(code))]
    source.creates_op = bool(_OP_CREATOR.search(own)) and not found
    used = {re.sub(r"\s", "", name) for name in re.findall(rf"\b(?:{_NAMES})\s*::\s*\w+|namespace\s+pop\w+", code)}
    source.only_version = bool(used) and used <= _OWN_NAMES and all(m[2] == _OWN_HEADER for _, m in includes)
    if module := _MODULE.search(own):
        source.module = module[1] if module[2] else ""
        source.offers = "" if module[2] else f"the Python module {module[1]}"
    elif entry := _ENTRY.search(own):
        is_program = "main" in entry[0]
        source.offers = "a C++ program" if is_program else "" if source.parts else "functions for other code to call"
    return source


def _key(typed: bool, domain: str, name: str, version: str) -> Key | None:
    """Three values that are not declared as an identifier count if they look like one."""
    if not (re.fullmatch(r'"\w+"', name) and re.fullmatch(r"\d{1,9}[uU]?", version)):
        return None
    if not re.fullmatch(r'"[^"]*"' if typed else r'"[a-z_]\w*(\.\w+)+"', domain):
        return None
    return domain.strip('"'), name.strip('"'), int(version.rstrip("uU"))


def _without_comments(content: bytes) -> str:
    text = content.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
    return _COMMENT_OR_TEXT.sub(lambda m: " " + "\n" * m[0].count("\n") if m[0][0] == "/" else m[0], text)


def _headers(text: str, folder: Path | None, others: Sequence[Path], seen: set[Path]) -> Iterable[str]:
    for quote, name in _INCLUDE.findall(text):
        places = [folder, *others] if folder and quote == '"' else others
        path = None if POPLAR_HEADER.fullmatch(name) else next(filter(_is_file, (p / name for p in places)), None)
        if path and path.resolve() not in seen and not _is_installed(path):
            seen.add(path.resolve())
            yield (header := _without_comments(path.read_bytes()))
            yield from _headers(header, path.parent, others, seen)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A name that is too long for a file.
        return False


def _is_installed(path: Path) -> bool:
    """Whether it is a header of a large library that knows nothing of Poplar."""
    return path.name == "Python.h" or any(part in ("pybind11", "ATen", "c10", "boost") for part in path.parts[-4:-1])
