"""Help for comparing results."""

from abele.frontends.poptorch.legacy import allclose

__all__ = ["allclose"]
