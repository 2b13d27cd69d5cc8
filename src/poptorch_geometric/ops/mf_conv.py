"""PyTorch Geometric's own class, which compiles."""

from torch_geometric.nn import MFConv

__all__ = ["MFConv"]
