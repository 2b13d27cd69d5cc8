"""Whether compiling pays, judged from the graph alone."""

from abele.ir import Routine


def estimate(routine: Routine) -> tuple[float, float]:
    """Seconds to compile `routine`, and seconds that native code saves on each run."""
    nodes = len(routine.graph.nodes)
    return 1 + 0.02 * nodes, 8e-6 * nodes
