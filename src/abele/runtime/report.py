"""What an engine tells its user about itself."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any

from torch import fx

from abele.errors import AbeleError
from abele.ir import Routine, TensorSpec, constant, spec_of

#: Parts of the time spent running. Native code that accumulates nothing has no update apart from the rest.
UPDATES, MESSAGES = "of which updates", "of which messages"


@dataclass(frozen=True)
class Report:
    """Which backend runs a model and why, and where its time and memory go."""

    #: "native", "replay" or "python".
    backend: str
    reason: str
    device: str
    calls: int
    #: Seconds spent so far in tracing, compiling and running on each backend.
    seconds: dict[str, float]
    #: Bytes by purpose. "intermediates" is an estimate of the most that one micro-batch holds at once.
    memory: dict[str, int]

    def __str__(self) -> str:
        lines = [f"Backend: {self.backend} on {self.device}, because {self.reason}.", f"Calls: {self.calls}", "Time:"]
        lines += [f"  {what:<22}{seconds:>10.3f} s" for what, seconds in self.seconds.items()]
        lines += ["Memory:", *(f"  {what:<22}{size / 2**20:>10.3f} MiB" for what, size in self.memory.items())]
        return "\n".join(lines)


def peak_bytes(routine: Routine) -> int:
    """The most memory that the routine's own tensors take at once, if each is freed after its last use."""
    owners: dict[fx.Node, fx.Node] = {}
    freed_after: dict[fx.Node, fx.Node] = {}
    for node in routine.graph.nodes:
        sources = node.all_input_nodes
        shares = node.target is operator.getitem or getattr(node.target, "is_view", False)
        owners[node] = owners[sources[0]] if shares else node
        freed_after |= dict.fromkeys((owners[node], *(owners[source] for source in sources)), node)
    change = dict.fromkeys(routine.graph.nodes, 0)
    for owner, last in freed_after.items():
        if owner.op == "call_function" and owner.target is not constant:
            change[owner] += (size := _bytes(spec_of(owner)))
            if last.op != "output":
                change[last.next] -= size
    return max(itertools.accumulate(change.values()))


def _bytes(spec: Any) -> int:
    return spec.numel * spec.dtype.itemsize if isinstance(spec, TensorSpec) else sum(map(_bytes, spec or ()))


def engine_of(model: Any) -> Any:
    if not hasattr(model, "_abele_engine"):
        raise AbeleError(f"Expected a poptorch training or inference model or a popart session, not {type(model)}.")
    engine = model._abele_engine()
    if engine is None:
        raise AbeleError("The model has not been compiled yet. Call it once, or call compile() or prepareDevice().")
    return engine


def report(model: Any) -> Report:
    """Describe a compiled `poptorch` model or `popart` session."""
    return engine_of(model).report()


def stages(model: Any) -> dict[str, str]:
    """The program of a compiled `poptorch` model or `popart` session after each pass, as text."""
    return engine_of(model).stages
