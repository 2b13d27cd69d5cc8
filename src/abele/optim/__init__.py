"""One set of update rules for every optimizer of both front ends."""

from abele.optim.spec import AutoScale, Clip, Group, OptimizerSpec

__all__ = ["AutoScale", "Clip", "Group", "OptimizerSpec"]
