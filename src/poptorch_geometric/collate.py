"""Collaters."""

from abele.frontends.geometric.collate import CombinedBatchingCollater, FixedSizeCollater, make_exclude_keys

__all__ = ["CombinedBatchingCollater", "FixedSizeCollater", "make_exclude_keys"]
