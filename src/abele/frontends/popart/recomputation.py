"""Which tensors of the forward pass are kept for the backward pass. What lies between them is computed again."""

import math
from collections.abc import Iterator, Sequence

from abele.frontends.popart import names
from abele.frontends.popart.options import SessionOptions
from abele.onnx.graph import Node
from abele.sdk.popart_enums import RecomputationType, RecomputeType

_NORMS = frozenset({"BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"})


def checkpoints(nodes: Sequence[Node], options: SessionOptions) -> set[str]:
    """`nodes` lead to the loss, in order. Nothing after the last checkpoint is computed again."""
    marks = {node: node.attributes.get(names.RECOMPUTE) for node in nodes}
    mode = options.autoRecomputation
    if mode in (RecomputationType.NoRecompute, RecomputationType.NormOnly):
        norms = _NORMS if mode == RecomputationType.NormOnly else ()
        again = {node for node in nodes if marks[node] == RecomputeType.Recompute or node.op in norms}
        return {name for node in nodes if again and node not in again for name in node.outputs}
    kept = {name for node in nodes if marks[node] == RecomputeType.Checkpoint for name in node.outputs}
    if options.enablePipelining:
        kept.update(_between_stages(nodes))
    # With no checkpoint at all, the backward pass would hold the whole forward pass again.
    if mode == RecomputationType.Standard or not kept:
        kept.update(_at_narrow_places(nodes))
    return kept


def _between_stages(nodes: Sequence[Node]) -> Iterator[str]:
    stages: dict[str, int | None] = {}
    for node in nodes:
        stage = node.attributes.get(names.PIPELINE_STAGE, node.attributes.get(names.VIRTUAL_GRAPH))
        yield from (name for name in node.reads if stages.get(name, stage) != stage)
        stages |= dict.fromkeys(node.outputs, stage)


def _at_narrow_places(nodes: Sequence[Node]) -> Iterator[str]:
    """In each of about sqrt(n) stretches, the tensors that are still to be used where those are fewest."""
    last_use = {name: position for position, node in enumerate(nodes) for name in node.reads}
    live: list[set[str]] = [set()]
    for position, node in enumerate(nodes):
        live.append({name for name in (*live[-1], *node.outputs) if last_use.get(name, 0) > position})
    length = math.isqrt(len(nodes)) + 1
    for end in range(length, len(nodes), length):
        yield from min(live[end : end - length : -1], key=len)
