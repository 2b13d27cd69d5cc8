"""Logging, debug names, the version, and the list of supported ops."""

import inspect
import itertools
import logging
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx

import abele
from abele.frontends.popart.errors import needs_poplar, popart_exception
from abele.frontends.popart.tensor_info import ONNX_TYPES
from abele.onnx import has_op, supported_ops
from abele.popart_enums import DataType

_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "ERR": 40, "ERROR": 40, "CRITICAL": 50, "OFF": 60}
_log = logging.getLogger("popart")
_debug_ids = itertools.count(1)


class Logger:
    """PopART's logger, on top of Python's logger "popart"."""

    def __init__(self, name: str = "all") -> None:
        self._log = _log if name == "all" else _log.getChild(name)

    def setLevel(self, level: str) -> None:
        if level.upper() not in _LEVELS:
            raise popart_exception(f"Unknown log level '{level}'. Use one of {', '.join(_LEVELS)}.")
        self._log.setLevel(_LEVELS[level.upper()])
        if not _log.hasHandlers():
            _log.addHandler(_StandardError())

    def debug(self, info: str) -> None:
        self._log.debug(info)

    def info(self, info: str) -> None:
        self._log.info(info)

    def warn(self, info: str) -> None:
        self._log.warning(info)

    def error(self, info: str) -> None:
        self._log.error(info)

    def critical(self, info: str) -> None:
        self._log.critical(info)


class _StandardError(logging.Handler):
    """Python's handler of last resort, without its threshold."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.lastResort:
            logging.lastResort.emit(record)


def getLogger(name: str = "all") -> Logger:
    return Logger(name)


logger = getLogger()
if _level := os.environ.get("POPART_LOG_LEVEL"):
    logger.setLevel(_level)


def versionNumber() -> tuple[int, int, int]:
    """The release of the SDK whose behaviour Abele follows."""
    return 3, 4, 0


def packageHash() -> str:
    return f"abele.{abele.__version__}"


def versionString() -> str:
    return f"{'.'.join(map(str, versionNumber()))}+{packageHash()}"


class SourceLocation(NamedTuple):
    functionName: str
    fileName: str
    lineNumber: int


class DebugContext:
    """A name for a node or a tensor, optionally below the name in a `DebugInfo`. A plain string does as well."""

    def __init__(self, *args: Any, debugInfo: Any = None, name: str = "", loc: SourceLocation | None = None) -> None:
        given = [debugInfo, *args, name]
        path = [part.context.name if isinstance(part, DebugInfo) else part for part in given]
        self.name: str = "/".join(part for part in path if part and isinstance(part, str))
        caller = inspect.stack(0)[1]
        here = SourceLocation(caller.function, caller.filename, caller.lineno)
        self.location = next((part for part in (*args, loc) if isinstance(part, SourceLocation)), here)


class DebugInfo:
    """A debug context with an id and values attached."""

    def __init__(self, debugContext: DebugContext | str, layer: str) -> None:
        self.context = DebugContext(debugContext) if isinstance(debugContext, str) else debugContext
        self.layer, self._id = layer, next(_debug_ids)
        self.values: dict[str, Any] = {}

    def setValue(self, name: str, value: Any) -> bool:
        self.values[name] = value
        return True

    def getId(self) -> int:
        return self._id


def debug_name(context: DebugContext | str) -> str:
    if not isinstance(context, DebugContext | str):
        raise TypeError(f"A debug context is a string or a DebugContext, not {context!r}.")
    return context if isinstance(context, str) else context.name


def initializePoplarDebugInfo(filename: str, format: str = "json") -> None:
    needs_poplar("A file of Poplar debug information", "`abele.report(session)` describes the compiled program.")


def closePoplarDebugInfo() -> None:
    """There is never such a file open."""


class OperatorIdentifier(NamedTuple):
    domain: str
    type: str
    version: int


class _Operand(NamedTuple):
    name: str
    supportedTensors: list[DataType]
    constant: bool = False


class _Attribute(NamedTuple):
    supportedValuesRegex: str = "*"


@dataclass
class OpDefinition:
    """An op's inputs, outputs and attributes, as its ONNX schema gives them. Empty for an op without a schema."""

    inputs: list[_Operand] = field(default_factory=list)
    outputs: list[_Operand] = field(default_factory=list)
    attributes: dict[str, _Attribute] = field(default_factory=dict)


def _standard_schemas() -> list[onnx.defs.OpSchema]:
    return [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    standard = [
        ("ai.onnx", s.name, s.since_version) for s in _standard_schemas() if has_op("", s.name, s.since_version)
    ]
    others = [row for row in supported_ops() if row[0] not in ("", "ai.onnx")]
    return sorted(OperatorIdentifier(*row) for row in (*standard, *others))


def getUnsupportedOperations(opsetVersion: int) -> list[OperatorIdentifier]:
    known = {schema.name for schema in _standard_schemas() if schema.since_version <= opsetVersion}
    versions = {name: onnx.defs.get_schema(name, opsetVersion).since_version for name in sorted(known)}
    return [OperatorIdentifier("ai.onnx", *row) for row in versions.items() if not has_op("", *row)]


def getSupportedOperationsDefinition(includeInternal: bool = False) -> dict[OperatorIdentifier, OpDefinition]:
    spelt = {f"tensor({onnx.TensorProto.DataType.Name(code).lower()})": kind for kind, code in ONNX_TYPES.items()}

    def operands(formal: list[Any]) -> list[_Operand]:
        return [_Operand(each.name, sorted(spelt[name] for name in each.types if name in spelt)) for each in formal]

    def define(op: OperatorIdentifier) -> OpDefinition:
        if op.domain != "ai.onnx":
            return OpDefinition()
        schema = onnx.defs.get_schema(op.type, op.version)
        attributes = dict.fromkeys(schema.attributes, _Attribute())
        return OpDefinition(operands(schema.inputs), operands(schema.outputs), attributes)

    return {op: define(op) for op in getSupportedOperations(includeInternal)}
