"""PopDist for PopTorch programs."""

from abele.frontends.popdist.for_poptorch import Options

__all__ = ["Options"]
