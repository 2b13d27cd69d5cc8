"""Where the SDK defines `Builder`."""

from abele.frontends.popart.builder import Builder

__all__ = ["Builder"]
