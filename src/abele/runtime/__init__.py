"""Device state, a call, instances and saved files."""

from abele.runtime.distributed import device
from abele.runtime.engine import Engine
from abele.runtime.report import Profile, Report, configure, profile, report, stages

__all__ = ["Engine", "Profile", "Report", "configure", "device", "profile", "report", "stages"]
