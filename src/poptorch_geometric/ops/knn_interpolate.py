"""Interpolation between nearest neighbours."""

from abele.frontends.geometric.points import knn_interpolate

__all__ = ["knn_interpolate"]
