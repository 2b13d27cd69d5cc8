"""The steps of a program, described for people."""

from collections.abc import Sequence

from abele.backends.interface import Part
from abele.backends.native.kernel import Contraction, Guard, HostCall, Journal, Kernel, Reduction, Template, volume
from abele.backends.native.packing import STEP
from abele.backends.native.scalar import Buffer, Scalar, loads, walk
from abele.backends.native.units import Choice, Loop, Region, UnitStep


def summary(step: UnitStep) -> str:
    if isinstance(step, Guard):
        return f"check: {step.message}"
    if isinstance(step, HostCall):
        return f"call {step.node.target if step.node else 'copy'}"
    if isinstance(step, Region | Journal):
        return {Loop: "repeat", Choice: "either", Region: "set up", Journal: "end of journal"}[type(step)]
    if isinstance(step.core, Template):
        return step.core.function
    text = f"loops {[var.size for var in step.vars]}"
    if step.core:
        kind = f"{step.core.op} over" if isinstance(step.core, Reduction) else f"tiles {step.core.tile}, product over"
        text += f" {kind} {[var.size for var in step.depth]}"
        text += f" steps of {packing.name}" if (packing := getattr(step.core, "packing", None)) else ""
    ops = {value.op: None for value in walk([*step.operands, *step.stored]) if isinstance(value, Scalar)}
    return " ".join([text, *(op for op in ops if op not in ("load", "const", "total"))])


def listing(steps: Sequence[UnitStep], indent: str = "") -> str:
    numbers: dict[Buffer, int] = {}

    def names(buffers: Sequence[Buffer]) -> str:
        slots = ("state", "stream")
        return ", ".join(b.source if b.kind in slots else f"t{numbers.setdefault(b, len(numbers))}" for b in buffers)

    lines = []
    for step in steps:
        lines.append(f"{indent}{'once: ' * step.frozen}{names(step.writes)} = {summary(step)} ({names(step.reads)})")
        lines += (
            [listing(body.unit.steps, indent + "    ") for body in step.bodies]
            if isinstance(step, Loop | Choice)
            else []
        )
    return "\n".join(lines)


def part_of(step: Kernel | HostCall) -> Part:
    node = step.node
    name, line = (str(node.target), node.meta.get("line") or "") if node else ("copy", "")
    if isinstance(step, HostCall):
        return Part(name, line, step.reason)
    touched = [*(part.args for part in loads([*step.operands, *step.stored])), *(store[:2] for store in step.stores)]
    sizes: dict[Buffer, int] = {}
    for buffer, address in touched:
        sizes[buffer] = sizes.get(buffer, 0) + min(volume(address.vars), buffer.numel) * buffer.dtype.itemsize
    moved = sum(
        min(size, buffer.nbytes * (1 + (buffer in step.reads and buffer in step.writes)))
        for buffer, size in sizes.items()
    )
    flops = 2 * step.points * volume(step.depth) if isinstance(step.core, Contraction) else 0
    flops *= STEP if getattr(step.core, "packing", None) else 1
    flops = step.core.flops if isinstance(step.core, Template) else flops
    return Part(f"{name.removeprefix('aten.').removesuffix('.default')}: {summary(step)}", line, "", flops, moved)
