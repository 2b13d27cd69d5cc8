"""Gives the attention that a trace has recorded for a CPU, with its gradients, to the GPU's kernels."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from abele.backends.cuda import formulas, fused_attention
from abele.backends.cuda.fused_attention import Fused
from abele.backends.cuda.graphs import Values, before, original
from abele.ir import Routine, TensorSpec, spec_of
from abele.ir.routine import Specs
from abele.ir.trees import Args, map_leaves
from abele.torch_compat.cuda_attention import Settings
from abele.torch_compat.fake import results_of
from abele.trace import untraced
from abele.trace.attention import attention, attention_backward, dropped_attention, dropped_attention_backward
from abele.trace.frame import spec_tree
from abele.trace.random import uniform

aten = torch.ops.aten
_DROPPED, _GRADIENTS = (dropped_attention, dropped_attention_backward), (attention_backward, dropped_attention_backward)


@dataclass
class _Call:
    """One direction of attention."""

    node: fx.Node
    operands: tuple[fx.Node, ...]
    mask: fx.Node | None
    settings: Settings
    #: For a gradient, the result and the sums that it takes. For a forward call, the gradients that take its sums.
    saved: tuple[fx.Node, ...] = ()
    gradients: list["_Call"] = field(default_factory=list)

    @classmethod
    def of(cls, node: Any) -> "_Call":
        *operands, causal, mask, scale = node.args[-6:]
        chance = node.args[-7] if node.target in _DROPPED else 0.0
        saved = tuple(node.args[1]) if node.target in _GRADIENTS else ()
        return cls(node, tuple(operands), mask, Settings(chance, causal, scale), saved)


def draws(routine: Routine) -> bool:
    """Whether a routine that is `for_gpu` takes dropout masks from torch's generator."""
    owners = (getattr(node.target, "__self__", None) for node in routine.graph.nodes)
    return any(isinstance(owner, Fused) and owner.settings.chance for owner in owners)


def adapt(routine: Routine, device: torch.device, is_body: bool, is_apart: Callable[[fx.Node], str]) -> None:
    """The gradient of a loop or a branch runs its body again, which must then draw the same masks: hashed ones."""
    targets = (attention, attention_backward, *_DROPPED)
    calls = {node: _Call.of(node) for node in routine.graph.nodes if node.target in targets}
    if not calls:
        return
    values = Values(routine)
    masks, hashed = _Masks(values), _draw_once(routine, calls, values)
    for call in calls.values():
        masks.simplify(call)
        if call.saved and (source := _source(call.saved[1])) in calls:
            calls[source].gradients.append(call)
    apart = [node for node in routine.graph.nodes if is_apart(node)]
    unpaired = any(call.saved and _source(call.saved[1]) not in calls for call in calls.values())
    for call in [call for call in calls.values() if not call.saved]:
        can_draw = not (is_body or call.node in hashed or unpaired)
        is_plain = not _gives_sums(call) and not (call.mask and call.settings.causal)
        if is_plain and (can_draw if call.settings.chance else call.gradients):
            together = not any(call.node < node < other.node for node in apart for other in call.gradients)
            query, key, _ = map(spec_of, call.operands)
            mask = call.mask and spec_of(call.mask)
            if fused := fused_attention.chosen(query, key, mask, call.settings, together, device):
                _fuse(call, fused, masks.prepared(call), device)
    for call in reversed(calls.values()):
        _by_formulas(call)


def _source(picked: fx.Node) -> fx.Node | None:
    picked = original(picked)
    return picked.all_input_nodes[0] if picked.target is operator.getitem else None


def _gives_sums(call: _Call) -> bool:
    """Whether anything but its gradients reads more than its result."""
    pending, own = [user for user in call.node.users if user.args[1]], {other.node for other in call.gradients}
    while pending:
        users = [user for user in pending.pop().users if user not in own]
        if any(original(user) is user for user in users):
            return True
        pending += users
    return False


def _draw_once(routine: Routine, calls: dict[fx.Node, _Call], values: Values) -> set[fx.Node]:
    """A fused kernel cannot draw a mask again, so what a checkpoint would compute twice is kept.

    Gives the calls whose masks are also drawn for other operands, or by the formulas of a second gradient.
    """
    by_site, hashed = defaultdict(list), set()
    for node in routine.graph.nodes:
        if node.target is dropped_attention or node.target is uniform:
            by_site[values.number[node.all_input_nodes[0]], node.args[1]].append(node)
    for first, *again in by_site.values():
        if any(values.number[node] != values.number[first] for node in again):
            hashed |= {first, *again}
            continue
        for node in again if first in calls else ():
            node.replace_all_uses_with(first)
            del calls[node]
    return hashed


class _Masks:
    """Layers make their masks again, so this goes by value."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self._patterns: dict[Hashable, str] = {}
        self._prepared: dict[Hashable, fx.Node] = {}

    def simplify(self, call: _Call) -> None:
        """A mask that is provably full or causal becomes a flag."""
        if call.mask is not None:
            lengths = spec_of(call.operands[0]).shape[2], spec_of(call.operands[1]).shape[2]
            if (key := (self.values.number[call.mask], lengths)) not in self._patterns:
                self._patterns[key] = _pattern(self.values.fixed(call.mask), *lengths)
            if pattern := self._patterns[key]:
                causal = call.settings.causal or pattern == "causal"
                call.mask, call.settings = None, call.settings._replace(causal=causal)

    def prepared(self, call: _Call) -> list[fx.Node | None] | None:
        if (mask := call.mask) is None:
            return None
        dtype, keys = spec_of(call.operands[0]).dtype, spec_of(call.operands[1]).shape[2]
        if (key := (self.values.number[mask], dtype, keys)) not in self._prepared:
            arguments = mask, dtype, keys, self._is_hard(mask)
            specs = _specs_of(fused_attention.prepared, arguments, torch.device("cpu"))
            self._prepared[key] = before(call.node, fused_attention.prepared, specs, *arguments)
        return _picked(self._prepared[key])

    def _is_hard(self, mask: fx.Node) -> bool:
        if mask.target is not aten.where.self:
            return False
        choices = [self.values.fixed(node) for node in mask.args[1:] if isinstance(node, fx.Node)]
        with untraced():
            return all(x is not None and bool(((x == 0) | (x == -math.inf)).all()) for x in choices)


def _pattern(mask: Tensor | None, queries: int, keys: int) -> str:
    """Full, causal or nothing. The least number of a dtype hides a key too, since each query sees the first."""
    if mask is None:
        return ""
    with untraced():
        if not mask.any():
            return "full"
        seen = torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril()
        return "causal" * bool(torch.where(seen, mask == 0, mask <= torch.finfo(mask.dtype).min).all())


def _specs_of(function: Callable[..., object], arguments: Args, device: torch.device) -> Specs:
    def stand_in(node: fx.Node) -> Tensor:
        return torch.empty(spec_of(node).shape, dtype=spec_of(node).dtype, device=device)

    with untraced():
        return spec_tree(results_of(lambda: function(*map_leaves(stand_in, arguments, fx.Node))))


def _picked(node: fx.Node) -> list[fx.Node | None]:
    specs: list[TensorSpec | None] = spec_of(node)
    return [
        before(node.next, operator.getitem, spec, node, place) if spec else None for place, spec in enumerate(specs)
    ]


def _fuse(call: _Call, fused: Fused, mask: list[fx.Node | None] | None, device: torch.device) -> None:
    arguments = *call.operands, mask
    forward = before(call.node, fused.forward, _specs_of(fused.forward, arguments, device), *arguments)
    result, *saved = _picked(forward)
    assert result
    for user in list(call.node.users):
        if user.args[1] == 0:
            user.replace_all_uses_with(result)
    for other in call.gradients:
        node = other.node
        node.target, node.args, node.kwargs = fused.backward, (node.args[0], *other.operands, mask, result, *saved), {}


def _by_formulas(call: _Call) -> None:
    """What no fused kernel has taken. A primitive with dropout has formulas of its own."""
    node, (_, causal, scale) = call.node, call.settings
    options: dict[str, Argument] = {"attn_mask": call.mask, "scale": scale}
    if node.target is attention_backward:
        node.target, node.args, node.kwargs = formulas.backward, (node.args[0], *call.operands, 0.0, causal), options
    elif node.target is attention:
        node.target, node.args = formulas.forward, (*call.operands, 0.0, causal)
        node.kwargs = options | {"with_sums": _gives_sums(call)}
