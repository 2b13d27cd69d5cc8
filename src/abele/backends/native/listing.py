"""A schedule as text, for reading."""

from collections.abc import Sequence

from abele.backends.native.kernel import Guard, HostCall, Reduction, Step
from abele.backends.native.scalar import Buffer, Scalar, walk


def summary(step: Step) -> str:
    if isinstance(step, Guard):
        return f"check: {step.message}"
    if isinstance(step, HostCall):
        return f"call {step.node.target if step.node else 'copy'}"
    text = f"loops {[var.size for var in step.vars]}"
    if step.core:
        kind = f"{step.core.op} over" if isinstance(step.core, Reduction) else f"tiles {step.core.tile}, product over"
        text += f" {kind} {[var.size for var in step.depth]}"
    ops = {value.op: None for value in walk([*step.operands, *step.stored]) if isinstance(value, Scalar)}
    return " ".join([text, *(op for op in ops if op not in ("load", "const", "total"))])


def listing(steps: Sequence[Step]) -> str:
    numbers: dict[Buffer, int] = {}

    def names(buffers: Sequence[Buffer]) -> str:
        slots = ("state", "stream")
        return ", ".join(b.source if b.kind in slots else f"t{numbers.setdefault(b, len(numbers))}" for b in buffers)

    return "\n".join(f"{'once: ' * s.frozen}{names(s.writes)} = {summary(s)} ({names(s.reads)})" for s in steps)
