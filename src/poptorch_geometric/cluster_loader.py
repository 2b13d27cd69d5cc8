"""The loader of clusters that follows poptorch.Options."""

from abele.frontends.geometric.call_loaders import FixedSizeClusterLoader

__all__ = ["FixedSizeClusterLoader"]
