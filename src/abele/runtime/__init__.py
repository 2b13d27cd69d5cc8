"""Device state, the loop over micro-batches, replicas and saved files."""

from abele.runtime.distributed import device
from abele.runtime.engine import Engine
from abele.runtime.report import Report, report, stages

__all__ = ["Engine", "Report", "device", "report", "stages"]
