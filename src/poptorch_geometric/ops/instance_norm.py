"""PyTorch Geometric's own class, which compiles."""

from torch_geometric.nn import InstanceNorm

__all__ = ["InstanceNorm"]
