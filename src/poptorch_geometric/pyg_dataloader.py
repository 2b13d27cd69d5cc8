"""Loaders of one micro-batch of graphs."""

from abele.frontends.geometric.loaders import DataLoader, FixedSizeDataLoader
from abele.frontends.geometric.options import FixedSizeStrategy, OverSizeStrategy

__all__ = ["DataLoader", "FixedSizeDataLoader", "FixedSizeStrategy", "OverSizeStrategy"]
