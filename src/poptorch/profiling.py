"""Trace points, which appear in a `torch.profiler` trace."""

from abele.frontends.poptorch.profiling import Channel

__all__ = ["Channel"]
