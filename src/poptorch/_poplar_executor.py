"""Private names of the SDK that libraries import."""

from abele.frontends.poptorch.executor import PoplarExecutor

__all__ = ["PoplarExecutor"]
