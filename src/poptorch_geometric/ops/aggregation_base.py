"""PyTorch Geometric's own class, which compiles."""

from torch_geometric.nn import Aggregation

__all__ = ["Aggregation"]
