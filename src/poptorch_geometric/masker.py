"""Interfaces for masking padding."""

from abele.frontends.geometric.masker import (
    DecoratedLayer,
    Entries,
    Layer,
    LayerMasker,
    Mask,
    Masker,
    NoMasker,
    PreLayerMasker,
)

__all__ = ["DecoratedLayer", "Entries", "Layer", "LayerMasker", "Mask", "Masker", "NoMasker", "PreLayerMasker"]
