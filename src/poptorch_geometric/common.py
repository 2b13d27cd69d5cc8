"""The classes of batches."""

from abele.frontends.geometric.arguments import DataBatch, HeteroDataBatch

__all__ = ["DataBatch", "HeteroDataBatch"]
