"""The graph of nearest neighbours."""

from abele.frontends.geometric.points import knn_graph

__all__ = ["knn_graph"]
