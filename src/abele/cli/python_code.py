"""Finds the uses of Graphcore's names in the Python of one file."""

import ast
import importlib
import inspect
import re
from collections.abc import Iterator
from types import ModuleType

from abele.applications import catalogue
from abele.cli.findings import Kind
from abele.cli.knowledge import ABSENT_MODULES, PACKAGES, PORTING, PUT_BACK, REFUSED_CALLS, WITHIN_RUN
from abele.cli.syntax import parts
from abele.frontends.poptorch import torch_ops
from abele.frontends.poptorch.option_fates import ENVIRONMENT, OPTIONS, POPART_OPTIONS
from abele.sdk.fates import Fate, Option, OptionTable, nearest
from abele.sdk.popart_options import PATTERNS, SESSION_OPTIONS

#: The line, kind, name and remedy.
Note = tuple[int, Kind, str, str]
#: A domain, a name and a version, each None if it is not a literal.
OpKey = tuple[str | int | None, str | int | None, str | int | None]

_SETTERS = {name.rpartition(".")[2]: row for name, row in OPTIONS.items()}
_UNKNOWN = object()
#: The modules of others whose attributes matter.
_WATCHED = ("collections", "numpy", "torch", "torch.ops", "torch.ops.poptorch")
#: Variables that hold one of these are followed. Making one has no side effect.
_FOLLOWED = ("poptorch.Options", "popart.SessionOptions", "popart.Builder")
#: The arguments that give a custom op's domain, name and version: their position and keyword.
_OP_CALLS = {
    "custom_op": ((2, "domain"), (1, "name"), (3, "domain_version")),
    "customOp": ((2, "domain"), (0, "opName"), (1, "opVersion")),
    "register_op": ((0, "domain"), (1, "name"), (2, "version")),
}


class FileChecker:
    """Takes a file's cells in order; a script is one cell. Names are followed across the file, without scopes."""

    def __init__(self) -> None:
        self.registered: set[OpKey] = set()
        #: The custom op that each note of kind PORT is about. Another file may turn out to register it.
        self.ops: dict[Note, OpKey] = {}
        #: The patterns that the file declares, and the one that each note of a missing pattern is about.
        self.declared: set[str] = set()
        self.patterns: dict[Note, str] = {}
        self._imports: dict[str, str] = {}
        #: The full name of all that is imported from other packages.
        self._foreign: dict[str, str] = {}
        self._objects: dict[str, object] = {}
        self._constants: dict[str, object] = {}
        self._shadowed: set[str] = set()

    def check(self, tree: ast.Module) -> list[Note]:
        nodes = list(ast.walk(tree))
        notes = [note for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for note in self._import(node)]
        self._follow_variables(nodes)
        inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.Attribute) and id(node) not in inner:
                notes += self._attribute(node)
            elif isinstance(node, ast.Subscript) and self._reads_suffix(node.value, node.slice):
                notes.append((node.lineno, Kind.RUN, "sysconfig's SO", PUT_BACK))
            elif isinstance(node, ast.Call):
                notes += self._call(node)
            elif isinstance(node, ast.Assign):
                notes += self._assignment(node)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in ENVIRONMENT:
                notes += _fate(node.lineno, ENVIRONMENT[node.value], _UNKNOWN)
        found = sorted(set(notes))
        firsts = {note[2]: note for note in reversed(found) if note[1] is Kind.RUN}
        return [note for note in found if note[1] is not Kind.RUN or note is firsts[note[2]]]

    def _reads_suffix(self, table: ast.AST, key: ast.AST) -> bool:
        return isinstance(table, ast.Call) and parts(table.func)[-1] == "get_config_vars" and self._value(key) == "SO"

    def _uses(self, package: str) -> bool:
        return any(path.partition(".")[0] == package for path in self._imports.values())

    def _import(self, node: ast.Import | ast.ImportFrom) -> Iterator[Note]:
        if isinstance(node, ast.ImportFrom) and node.level:
            return
        for alias in node.names:
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            absent = next((name for name in ABSENT_MODULES if f"{path}.".startswith(f"{name}.")), None)
            if absent:
                yield node.lineno, Kind.MISSING, absent, ABSENT_MODULES[absent]
            elif (root := path.partition(".")[0]) in PACKAGES:
                if alias.name == "*":
                    module = _find(path.removesuffix(".*"))
                    self._imports |= {name: f"{path[:-2]}.{name}" for name in getattr(module, "__all__", ())}
                elif isinstance(node, ast.Import) and not alias.asname:
                    self._imports[root] = root
                else:
                    self._imports[alias.asname or alias.name] = path
                yield from _missing(alias.lineno, importlib.import_module(root), path.removesuffix(".*").split("."))
            else:
                is_plain = isinstance(node, ast.Import) and not alias.asname
                self._foreign |= {root: root} if is_plain else {alias.asname or alias.name: path}
                yield from _foreign_name(alias.lineno, path)

    def _follow_variables(self, nodes: list[ast.AST]) -> None:
        """A name counts only if everything that is assigned to it agrees."""
        values: dict[str, list[ast.AST | None]] = {}
        given = {
            id(target): node.value for node in nodes if isinstance(node, ast.Assign) for target in node.targets
        } | {id(node.target): node.value for node in nodes if isinstance(node, ast.AnnAssign)}
        for node in nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                values.setdefault(node.id, []).append(given.get(id(node)))
            elif isinstance(node, ast.arg):
                values.setdefault(node.arg, []).append(None)
        for name, assigned in values.items():
            made = {self._path(value.func) if isinstance(value, ast.Call) else None for value in assigned}
            self._objects.pop(name, None)
            if len(made) == 1 and (maker := made.pop()) in _FOLLOWED and callable(kind := _find(maker)):
                self._objects[name] = kind()
            only = assigned[0] if len(assigned) == 1 else None
            self._constants[name] = only.value if isinstance(only, ast.Constant) else _UNKNOWN
        # A parameter or a variable that is named like a package is something else.
        self._shadowed = {name for name, assigned in values.items() if None in assigned}

    def _path(self, node: ast.AST) -> str | None:
        """The full name of an imported thing."""
        root, *rest = parts(node)
        return ".".join([self._imports[root], *rest]) if root in self._imports else None

    def _value(self, node: ast.AST | None) -> object:
        if isinstance(node, ast.Name):
            return self._constants.get(node.id, _UNKNOWN)
        try:
            return ast.literal_eval(node)  # type: ignore[arg-type]
        except (ValueError, TypeError):
            return _UNKNOWN

    def _attribute(self, node: ast.Attribute) -> Iterator[Note]:
        root, *rest = parts(node)
        line = node.end_lineno or node.lineno
        if root in self._objects:
            yield from _missing(line, self._objects[root], [type(self._objects[root]).__name__, *rest])
        elif root in self._imports and root not in self._shadowed and (owner := _find(self._imports[root])):
            yield from _missing(line, owner, [self._imports[root], *rest])
        elif root in self._foreign and root not in self._shadowed and self._foreign[root] in _WATCHED:
            yield from _foreign_name(line, ".".join([self._foreign[root], *rest]))

    def _call(self, node: ast.Call) -> Iterator[Note]:
        *owners, name = parts(node.func)
        if not owners:
            name = self._imports.get(name, name).rpartition(".")[2]
        line = node.func.end_lineno or node.lineno
        first, second = (node.args[i] if i < len(node.args) else None for i in range(2))
        if name == "set" and owners[-1:] == ["_Popart"]:
            yield from _named(line, POPART_OPTIONS, self._value(first), self._value(second))
        elif name in _SETTERS and owners and (self._uses("poptorch") or _distinct(name)):
            yield from _fate(line, _SETTERS[name], self._value(first))
            if name == "setPatterns" and isinstance(first, ast.Dict):
                for key in filter(None, first.keys):
                    for note in _named(key.lineno, PATTERNS, self._value(key), True):
                        if note[1] is Kind.MISSING:
                            self.patterns[note] = note[2]
                            yield note
        elif name == "register_pattern" and isinstance(pattern := self._value(first), str):
            self.declared.add(pattern)
        elif name == "get_config_var" and self._value(first) == "SO":
            yield line, Kind.RUN, "sysconfig's SO", PUT_BACK
        elif name in _OP_CALLS and (name != "custom_op" or self._path(node.func)):
            yield from self._custom_op(line, node, name)
        for package, refused in REFUSED_CALLS.items():
            if name in refused and self._uses(package):
                yield line, Kind.REFUSED, name, refused[name]

    def _custom_op(self, line: int, node: ast.Call, function: str) -> Iterator[Note]:
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        values = [node.args[i] if i < len(node.args) else keywords.get(word) for i, word in _OP_CALLS[function]]
        domain, name, version = (value if isinstance(value, str | int) else None for value in map(self._value, values))
        if function == "register_op":
            self.registered.add((domain, name, version))
        elif not any(_is_built_in(domain, known, version) for known in (name, *_spelt_like(values[1]))):
            label = f"{domain or '?'}::{name or '?'}" + (f" (version {version})" if version else "")
            note = (line, Kind.PORT, f"custom op {label}", PORTING)
            self.ops[note] = (domain, name, version)
            yield note

    def _assignment(self, node: ast.Assign) -> Iterator[Note]:
        if not self._uses("popart"):
            return
        for target in node.targets:
            root, *fields = parts(target.value if isinstance(target, ast.Subscript) else target)
            if root == "self" and len(fields) == 1:
                continue
            key = next((key for key in (".".join(fields[-n:]) for n in (2, 1)) if key in SESSION_OPTIONS), None)
            if key:
                value = _UNKNOWN if isinstance(target, ast.Subscript) else self._value(node.value)
                yield from _fate(target.lineno, SESSION_OPTIONS[key], value)


def _foreign_name(line: int, path: str) -> Iterator[Note]:
    if name := next((name for name in WITHIN_RUN if f"{path}.".startswith(f"{name}.")), None):
        yield line, Kind.RUN, name, WITHIN_RUN[name]
    elif match := re.match(r"torch\.ops\.poptorch\.(\w+)", path):
        if match[1] in torch_ops.REFUSED:
            yield line, Kind.REFUSED, match[0], torch_ops.REFUSED[match[1]]
        elif match[1] not in torch_ops.OPERATORS:
            yield line, Kind.MISSING, match[0], f"Abele has no such name.{nearest(match[1], torch_ops.OPERATORS)}"


def _distinct(name: str) -> bool:
    """Whether a method's name is long enough to be known for an option in a file that does not import poptorch."""
    return len(re.findall("[A-Z]", name)) >= 2


def _step(owner: object, name: str) -> object:
    if isinstance(owner, ModuleType) and not hasattr(owner, name) and owner.__name__.partition(".")[0] in PACKAGES:
        try:
            return importlib.import_module(f"{owner.__name__}.{name}")
        except ImportError:
            return _UNKNOWN
    try:
        return getattr(owner, name, _UNKNOWN)
    except Exception:  # A property that this object, made only to be looked at, cannot give.
        return None


def _find(path: str) -> object:
    root, *rest = path.split(".")
    found: object = importlib.import_module(root)
    for name in rest:
        if (found := _step(found, name)) is _UNKNOWN:
            return None
    return found


def _missing(line: int, owner: object, path: list[str]) -> Iterator[Note]:
    """Walk from `owner`, which is `path[0]`, as far as the things met are Abele's own."""
    for position, name in enumerate(path[1:], 1):
        home = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", None) or ""
        if home.partition(".")[0] not in (*PACKAGES, "abele") or inspect.isroutine(owner):
            return
        if (found := _step(owner, name)) is _UNKNOWN:
            hint = nearest(name, (known for known in dir(owner) if not known.startswith("__")))
            yield line, Kind.MISSING, ".".join(path[: position + 1]), f"Abele has no such name.{hint}"
            return
        owner = found


def _named(line: int, table: OptionTable, name: object, value: object) -> Iterator[Note]:
    if isinstance(name, str) and name in table:
        yield from _fate(line, table[name], value)
    elif isinstance(name, str):
        yield line, Kind.MISSING, name, f"There is no such {table.kind}.{nearest(name, table)}"


def _fate(line: int, row: Option, value: object) -> Iterator[Note]:
    if row.fate is Fate.INERT:
        note = row.note or "It only tuned the IPU's memory or scheduling."
        yield line, Kind.INERT, row.name, f"{note} It can stay."
    elif row.fate is Fate.REFUSED and value is _UNKNOWN:
        yield line, Kind.REFUSED, row.name, f"Unless it is set to {row.default!r}, this is an error. {row.note}"
    elif row.refuses(value):
        yield line, Kind.REFUSED, row.name, row.note


def _spelt_like(node: ast.AST | None) -> list[str]:
    """The built-in ops that an f-string such as `f"L{p}Distance"` can name."""
    pieces = node.values if isinstance(node, ast.JoinedStr) else []
    texts = [re.escape(str(part.value)) if isinstance(part, ast.Constant) else ".{1,2}" for part in pieces]
    return [name for _, name, _ in catalogue.OPS if re.fullmatch("".join(texts), name)]


def _is_built_in(domain: object, name: object, version: object) -> bool:
    from abele.onnx import has_op  # Slow to import, and seldom needed.

    if not (isinstance(domain, str) and isinstance(name, str) and isinstance(version, int)):
        return False
    return (domain, name, version) in catalogue.OPS or has_op(domain, name, version)
