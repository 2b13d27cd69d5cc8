"""PopDist for PopART programs."""

from abele.frontends.popdist.for_popart import configureSessionOptions, getDevice

__all__ = ["configureSessionOptions", "getDevice"]
