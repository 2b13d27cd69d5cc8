"""Nearest neighbours."""

from abele.frontends.geometric.points import knn

__all__ = ["knn"]
