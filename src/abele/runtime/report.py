"""What an engine tells its user about itself."""

from dataclasses import dataclass
from typing import Any

from abele.errors import AbeleError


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
    #: Bytes held between calls, by purpose.
    memory: dict[str, int]

    def __str__(self) -> str:
        lines = [f"Backend: {self.backend} on {self.device}, because {self.reason}.", f"Time, over {self.calls} calls:"]
        lines += [f"  {what:<18}{seconds:>10.3f} s" for what, seconds in self.seconds.items()]
        lines += ["Memory:", *(f"  {what:<18}{size / 2**20:>10.3f} MiB" for what, size in self.memory.items())]
        return "\n".join(lines)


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
