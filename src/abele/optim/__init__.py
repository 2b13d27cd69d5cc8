"""One set of update rules for every optimizer of both front ends."""

from abele.optim.spec import HOST, AutoScale, Clip, Group, OptimizerSpec

__all__ = ["HOST", "AutoScale", "Clip", "Group", "OptimizerSpec"]
