"""PopTorch's logger, and the names and numbers of its levels."""

import logging
import os
import sys
from typing import TextIO

logger = logging.getLogger("poptorch::python")

_LEVELS = {
    "TRACE": logging.DEBUG,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL,
}
_ALIASES: dict[str | int, str] = {"TRACE_ALL": "TRACE", "DEBUG_IR": "DEBUG"}
_ALIASES |= {0: "TRACE", 1: "DEBUG", 2: "INFO", 3: "WARN", 4: "ERR", 6: "OFF"}


def setLogLevel(level: str | int, update_cpp: bool = True) -> None:
    """Choose how much is logged: TRACE, DEBUG, INFO, WARN (the default), ERR or OFF. There is no C++ log to update."""
    name = _ALIASES.get(level, level)
    if isinstance(name, int):
        raise ValueError(f"Invalid log level integer {level}. Give a name such as 'INFO'.")
    if name not in _LEVELS:
        *others, last = sorted(_LEVELS)
        raise ValueError(f"Unknown log level: {level}. Valid values are {', '.join(others)} and {last}")
    logger.setLevel(_LEVELS[name])


class _Console(logging.StreamHandler):
    """Writes to whatever `sys.stderr` is at the time, since notebooks and test runners replace it."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)

    @property
    def stream(self) -> TextIO:  # type: ignore[override]
        return sys.stderr

    def format(self, record: logging.LogRecord) -> str:
        time = logging.Formatter().formatTime(record, "%H:%M:%S")
        return f"[{time}.{int(record.msecs):03}] [{record.name}] [{record.levelname.lower()}] {record.getMessage()}"


logger.addHandler(_Console())
setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL") or "WARN")
