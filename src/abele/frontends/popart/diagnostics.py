"""Logging, debug names and the version."""

import inspect
import itertools
import logging
import os
from typing import NamedTuple

import abele
from abele.frontends.popart.errors import needs_poplar, popart_exception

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
    """The logger of one of PopART's modules, or of all of them."""
    return Logger(name)


logger = getLogger()
if _level := os.environ.get("POPART_LOG_LEVEL"):
    logger.setLevel(_level)


def versionNumber() -> tuple[int, int, int]:
    """The release of the SDK whose behaviour Abele follows."""
    return 3, 4, 0


def packageHash() -> str:
    """Names this release of Abele, where the SDK named its build."""
    return f"abele.{abele.__version__}"


def versionString() -> str:
    """The SDK's version and `packageHash()`, joined by a plus sign."""
    return f"{'.'.join(map(str, versionNumber()))}+{packageHash()}"


class SourceLocation(NamedTuple):
    """The place in a program that a `DebugContext` points at."""

    functionName: str
    fileName: str
    lineNumber: int


class DebugContext:
    """A name for a node or a tensor, optionally below the name in a `DebugInfo`. A plain string does as well."""

    def __init__(
        self, *args: object, debugInfo: object = None, name: str = "", loc: SourceLocation | None = None
    ) -> None:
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
        self.values: dict[str, object] = {}

    def setValue(self, name: str, value: object) -> bool:
        self.values[name] = value
        return True

    def getId(self) -> int:
        return self._id


def debug_name(context: DebugContext | str) -> str:
    if not isinstance(context, DebugContext | str):
        raise TypeError(f"A debug context is a string or a DebugContext, not {context!r}.")
    return context if isinstance(context, str) else context.name


def initializePoplarDebugInfo(filename: str, format: str = "json") -> None:
    """Refused, since that file described a Poplar program."""
    needs_poplar("A file of Poplar debug information", "`abele.report(session)` describes the compiled program.")


def closePoplarDebugInfo() -> None:
    """There is never such a file open."""
