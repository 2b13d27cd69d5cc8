"""What libraries take from the SDK's C++ module."""

from abele.frontends.poptorch.errors import Error, RecoverableError, UnrecoverableError
from abele.frontends.poptorch.legacy import TestErrorType, _throwTestError, isCompilingWithDispatcher

__all__ = [
    "TestErrorType",
    "_throwTestError",
    "Error",
    "RecoverableError",
    "UnrecoverableError",
    "isCompilingWithDispatcher",
]
