"""Private names of the SDK that libraries import."""

from abele.frontends.poptorch.legacy import setPopartLogLevel
from abele.frontends.poptorch.log import logger, setLogLevel

__all__ = ["logger", "setLogLevel", "setPopartLogLevel"]
