"""PyTorch Geometric's own class, which compiles."""

from torch_geometric.nn import ClusterGCNConv

__all__ = ["ClusterGCNConv"]
