"""Loaders of sampled neighbourhoods."""

from abele.frontends.geometric.call_loaders import FixedSizeNeighborLoader
from abele.frontends.geometric.loaders import PyGFixedSizeNeighborLoader

__all__ = ["FixedSizeNeighborLoader", "PyGFixedSizeNeighborLoader"]
