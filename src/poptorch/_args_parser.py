"""Private names of the SDK that libraries import."""

from abele.frontends.poptorch.private import ArgsParser

__all__ = ["ArgsParser"]
