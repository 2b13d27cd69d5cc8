"""The loader of one micro-batch of clusters."""

from abele.frontends.geometric.loaders import FixedSizeClusterLoader

__all__ = ["FixedSizeClusterLoader"]
