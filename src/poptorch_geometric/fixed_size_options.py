"""The sizes of a padded batch."""

from abele.frontends.geometric.options import FixedSizeOptions, validate_num_graphs

__all__ = ["FixedSizeOptions", "validate_num_graphs"]
