"""Stream packing."""

from abele.frontends.geometric.packing import StreamPackingSampler

__all__ = ["StreamPackingSampler"]
