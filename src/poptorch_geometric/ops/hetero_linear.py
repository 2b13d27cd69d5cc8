"""PyTorch Geometric's own class, which compiles."""

from torch_geometric.nn import HeteroLinear

__all__ = ["HeteroLinear"]
