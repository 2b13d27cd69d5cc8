"""What a traced function does to the world outside its slots, and how none of its stand-ins outlives the trace."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from abele.errors import Untraceable
from abele.ir import evaluate
from abele.ir.routine import Apply, call
from abele.ir.trees import Args, Kwargs, map_leaves
from abele.torch_compat.fake import become_real, is_fake, storage_id
from abele.torch_compat.modes import no_modes
from abele.torch_compat.schemas import OpOverload
from abele.trace.guards import Reading
from abele.trace.memory import Layout

if TYPE_CHECKING:
    from abele.trace.recorder import Recorder

#: The family of slots to which a routine writes what its function left outside.
LEFT = "left/"


@dataclass
class Surroundings:
    """Filled in by a trace."""

    #: Gives a real value of a slot. The values that the function reads, and those that it leaves behind, follow.
    example: Callable[[str], Tensor] | None = None
    #: How a node is run for that.
    run: Apply = call
    #: Is entered around the trace of each branch. Without it, only the one that is taken is traced, under a guard.
    around_branch: Callable[[Callable[[], object]], AbstractContextManager[object]] | None = nullcontext
    #: Whether random ops draw from torch's own generator, in their order.
    in_order: bool = False
    #: What each guard stands for.
    readings: list[Reading] = field(default_factory=list)
    #: The tensors that are left behind, by the slot of the routine that each is written to.
    left: dict[str, Tensor] = field(default_factory=dict)
    #: The real tensors that the function used, and those of them that it tried to change in place.
    used: list[Tensor] = field(default_factory=list)
    changed: list[Tensor] = field(default_factory=list)
    #: Whether it drew random numbers after seeding torch's generator, and whether another thread used its tensors.
    seeded: bool = False
    threaded: bool = False
    #: Whether a `backward` of its own gave a real tensor a gradient.
    left_gradients: bool = False


def _node(recorder: "Recorder", tensor: Tensor) -> fx.Node:
    key = storage_id(tensor)
    frame = next(frame for frame in recorder.all_frames if key in frame.storages)
    return frame.storages[key].read(Layout.of(tensor), frame.emit)


def _values(recorder: "Recorder", nodes: list[fx.Node]) -> list[Tensor]:
    slots = {node: slot for slot, node in recorder.all_frames[0].placeholders.items()}
    example = recorder.surroundings.example or dict[str, Tensor]().__getitem__
    return evaluate(nodes, lambda node: example(slots[node]))


def on_another_thread(recorder: "Recorder", op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """Run an op on the values that its stand-ins have for the examples. The trace cannot follow what comes of it."""
    recorder.surroundings.threaded = True

    def real(value: Tensor) -> Tensor:
        return _values(recorder, [_node(recorder, value)])[0] if is_fake(value) else value

    with no_modes():
        return op(*map_leaves(real, args, Tensor), **map_leaves(real, kwargs, Tensor))


def make_real(recorder: "Recorder") -> dict[str, fx.Node]:
    """Turn each stand-in that is still in use into a real tensor, and give their nodes.

    Raises `Untraceable` if their values cannot be worked out. They are real all the same, and hold NaN.
    """
    if any(made() is not None for made in recorder.made):
        gc.collect(0)
    nodes: dict[int, fx.Node | None] = {}
    # The latest goes first, and takes with it the autograd graph that may be all that holds an earlier one.
    for index in reversed(range(len(recorder.made))):
        if (tensor := recorder.made[index]()) is not None and is_fake(tensor):
            try:
                nodes[index] = _node(recorder, tensor)
            except (StopIteration, Untraceable):
                nodes[index] = None
            become_real(tensor, torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype))
    tensor = None
    if nodes:
        gc.collect(0)
    left = [(t, node) for index, node in reversed(nodes.items()) if (t := recorder.made[index]()) is not None]
    recorder.surroundings.left = {f"{LEFT}{index}": tensor for index, (tensor, _) in enumerate(left)}
    known = [(tensor, node) for tensor, node in left if node is not None and node.meta.get("known")]
    others = [(tensor, node) for tensor, node in left if node is None or not node.meta.get("known")]
    if not all([_fill(recorder, known), _fill(recorder, others)]) and recorder.surroundings.example:
        raise Untraceable("it keeps a tensor from inside a loop, a branch or an operation between replicas")
    graph = recorder.all_frames[0].graph
    return {f"{LEFT}{index}": node for index, (_, node) in enumerate(left) if node and node.graph is graph}


def _fill(recorder: "Recorder", left: list[tuple[Tensor, Any]]) -> bool:
    try:
        values = _values(recorder, [node for _, node in left])
    except Exception:
        for tensor, _ in left:
            tensor.data = torch.full(tensor.shape, torch.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype)
        return False
    for (tensor, _), value in zip(left, values, strict=True):
        # A view of a weight stays one.
        keep = value.stride() == tensor.stride() or 0 in tensor.stride()
        tensor.data = value.cpu() if keep else tensor.data.copy_(value)
    return True
