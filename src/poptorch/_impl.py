"""Private names of the SDK that libraries import."""

from abele.frontends.poptorch.context import isRunningOnIpu
from abele.frontends.poptorch.errors import createPoptorchError
from abele.frontends.poptorch.legacy import (
    OptimizerWrapper,
    internal_cast,
    isDispatchTracing,
    isWrapped,
    rewrapModelIfNecessary,
    unwrapIfWrapped,
    unwrapModelIfNecessary,
)

__all__ = [
    "OptimizerWrapper",
    "createPoptorchError",
    "internal_cast",
    "isDispatchTracing",
    "isRunningOnIpu",
    "isWrapped",
    "rewrapModelIfNecessary",
    "unwrapIfWrapped",
    "unwrapModelIfNecessary",
]
