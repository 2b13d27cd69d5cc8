"""The collater that does not pad."""

from abele.frontends.geometric.collate import Collater

__all__ = ["Collater"]
