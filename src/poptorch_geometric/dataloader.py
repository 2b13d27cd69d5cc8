"""Loaders of graphs that follow poptorch.Options."""

from abele.frontends.geometric.call_loaders import DataLoader, FixedSizeDataLoader
from abele.frontends.geometric.options import FixedSizeStrategy, OverSizeStrategy

__all__ = ["DataLoader", "FixedSizeDataLoader", "FixedSizeStrategy", "OverSizeStrategy"]
