"""Rounds the untrained weights of products to a narrow format, and the matrices that they multiply to bytes."""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from abele.errors import AbeleError
from abele.ir import Routine, TensorSpec, bodies, constant, has_effect, spec_of
from abele.ir.routine import emit
from abele.ir.step import STATE
from abele.ops.formats import FORMATS, round_rows, round_weights
from abele.ops.regions import constant_operands
from abele.passes.compose import all_nodes
from abele.passes.draft import Draft

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_LOOK_UP = aten.embedding.default
_COPIES = (aten.detach.default, aten.alias.default, aten.clone.default)


def narrow(draft: Draft) -> None:
    if not (name := draft.weights):
        return
    if not draft.routine:
        warnings.warn(f"weights={name!r} has no effect on a forward pass that runs as Python.", stacklevel=1)
        return
    changing, borrowed = ({STATE + weight for weight in names} for names in (draft.changing, draft.state.borrowed))
    fixed = [slot for slot in draft.routine.reads if slot.startswith(STATE) and slot not in changing]
    draft.routine = routine = _narrowed(draft.routine, fixed, borrowed, name)
    if any(node.target is round_weights for node in all_nodes(routine)):
        return
    written = {node for slot, node in routine.read_nodes.items() if slot in changing}
    operands = (x for node in routine.graph.nodes if node.target in _PRODUCTS for x in node.args[-2:])
    if draft.step.trained or not written.isdisjoint(map(_origin, operands)):
        raise AbeleError(
            f"weights={name!r} is for weights that are not trained, and this model has no product with such a weight. "
            "Set it on an inference model, or turn off requires_grad for the layers that it should narrow."
        )
    depth = FORMATS[name].block
    warnings.warn(f"weights={name!r} has no effect: no product has a weight of depth {depth} or more.", stacklevel=1)


def _narrowed(routine: Routine, fixed: Collection[str], borrowed: Collection[str], name: str) -> Routine:
    routine = routine.copy()
    nodes = routine.read_nodes
    rewriter = _Rewriter(routine.graph, name, [nodes[slot] for slot in fixed])
    rewriter.borrowed.update(nodes[slot] for slot in fixed if slot in borrowed)
    for node in list(routine.graph.nodes):
        if node.op == "call_function":
            with routine.graph.inserting_before(node):
                rewriter.visit(node)
    routine.drop_dead_code()
    return routine


def _unturned(node: Any) -> tuple[fx.Node, bool]:
    """The matrix that this one is a copy of, and whether it is that one's transpose."""
    is_turned = False
    while True:
        if node.target is aten.permute.default:
            is_turned ^= node.args[1][0] % 2 == 1
        elif node.target in (aten.t.default, aten.transpose.int):
            is_turned ^= len(node.args) == 1 or (node.args[1] - node.args[2]) % 2 == 1
        elif node.target not in _COPIES:
            return node, is_turned
        node = node.args[0]


def _origin(node: fx.Node) -> fx.Node:
    """The matrix before any cast, such as autocast makes."""
    node = _unturned(node)[0]
    return _origin(node.all_input_nodes[0]) if node.target is aten._to_copy.default else node


def _repeated(node: fx.Node) -> fx.Node | None:
    """The one matrix that a batch holds several times, as `matmul` makes of a weight."""
    shape = spec_of(node).shape[-2:]
    while node.target in (aten.reshape.default, *_COPIES, aten.expand.default) and len(spec_of(node).shape) > 2:
        node = node.all_input_nodes[0]
        if spec_of(node).shape[-2:] != shape:
            return None
    return node if spec_of(node).shape == shape else None


class _Rewriter:
    def __init__(self, graph: fx.Graph, name: str, fixed: list[fx.Node]) -> None:
        self._graph, self._name = graph, name
        #: What no call changes, and whether it follows from a stored matrix, unlike a table of sines or a mask.
        self._fixed = {node: len(spec_of(node).shape) > 1 for node in fixed}
        #: Those of them that follow from the user's own memory, which may be written between calls.
        self.borrowed: set[fx.Node] = set()
        #: Each weight once it is rounded, and whether that is its transpose. Each left operand, by its depth.
        self._weights: dict[fx.Node, tuple[fx.Node, bool]] = {}
        self._rows: dict[tuple[fx.Node, int, str], fx.Node] = {}
        self._tables = {_origin(node.args[0]) for node in graph.find_nodes(op="call_function", target=_LOOK_UP)}

    def visit(self, node: Any) -> None:
        self._node, sources = node, node.all_input_nodes
        if bodies(node):
            self._visit_bodies(node)
        elif not has_effect(node) and all(source in self._fixed for source in sources):
            is_matrix = node.target is constant and min(spec_of(node).shape[-2:], default=0) > 1 < node.args[0].dim()
            self._fixed[node] = is_matrix or any(self._fixed[source] for source in sources)
            self.borrowed.update([] if self.borrowed.isdisjoint(sources) else [node])
        elif node.target in _PRODUCTS and (new := self._product(node)):
            node.replace_all_uses_with(new)

    def _visit_bodies(self, node: fx.Node) -> None:
        def narrowed(body: Any) -> Any:
            if not isinstance(body, Routine):
                return body
            pairs = zip(body.reads[::-1], operands[::-1], strict=False)
            fixed = {slot: operand for slot, operand in pairs if self._fixed.get(operand)}
            return _narrowed(body, fixed, [slot for slot in fixed if fixed[slot] in self.borrowed], self._name)

        operands = constant_operands(node)
        node.args = tuple(map(narrowed, node.args))

    def _emit(
        self,
        target: Callable[..., object],
        shape: Sequence[int],
        *args: object,
        dtype: torch.dtype = torch.float32,
        **kwargs: object,
    ) -> fx.Node:
        kwargs |= {"dtype": dtype} if target is aten._to_copy.default else {}
        node = emit(self._graph, self._node, target, TensorSpec(tuple(shape), dtype), *args, **kwargs)
        node.meta = self._node.meta | node.meta
        return node

    def _cast(self, x: fx.Node, dtype: torch.dtype = torch.float32) -> fx.Node:
        return x if spec_of(x).dtype == dtype else self._emit(aten._to_copy.default, spec_of(x).shape, x, dtype=dtype)

    def _reshape(self, x: fx.Node, shape: tuple[int, ...]) -> fx.Node:
        if spec_of(x).shape == shape:
            return x
        return self._emit(aten.reshape.default, shape, x, list(shape), dtype=spec_of(x).dtype)

    def _turn(self, x: fx.Node) -> fx.Node:
        return self._emit(aten.t.default, spec_of(x).shape[::-1], x, dtype=spec_of(x).dtype)

    def _product(self, node: Any) -> fx.Node | None:
        (*bias, left, right), spec = node.args, spec_of(node)
        if spec.dtype not in (torch.float32, torch.float16, torch.bfloat16) or not spec.numel:
            return None
        is_swapped = node.target is not aten.bmm.default and not self._fixed.get(right)
        x, weight = (right, left) if is_swapped else (left, _repeated(right))
        if weight is None or not self._fixed.get(weight):
            return None
        base, is_turned = _unturned(weight)
        if base not in self._weights:
            if spec_of(left).shape[-1] < FORMATS[self._name].block:
                return None
            weight = self._turn(weight) if is_swapped else weight
            name = FORMATS[self._name].for_tables if _origin(base) in self._tables else self._name
            rounded = self._emit(round_weights, spec_of(weight).shape, weight, name)
            rounded.meta["lasts"] = base not in self.borrowed
            self._weights[base] = rounded, is_turned ^ is_swapped
        weight, was_turned = self._weights[base]
        x = self._turn(x) if is_swapped else x
        shape = math.prod(spec_of(x).shape[:-1]), spec_of(x).shape[-1]
        if was_turned == is_turned ^ is_swapped:
            x = self._rounded_rows(x, shape, str(weight.args[1]))
        else:  # As in a gradient. The blocks lie across this product's depth, so it is one of float32.
            x, weight = self._cast(self._reshape(x, shape)), self._turn(weight)
        result = self._emit(aten.mm.default, (shape[0], spec_of(weight).shape[1]), x, weight)
        result = self._turn(result) if is_swapped else self._reshape(result, spec.shape)
        if (alpha := node.kwargs.get("alpha", 1)) != 1:
            result = self._emit(aten.mul.Tensor, spec.shape, result, alpha)
        if bias and (beta := node.kwargs.get("beta", 1)):
            result = self._emit(aten.add.Tensor, spec.shape, result, bias[0], alpha=beta)
        return self._cast(result, spec.dtype)

    def _rounded_rows(self, x: fx.Node, shape: tuple[int, int], name: str) -> fx.Node:
        base = x
        while base.target is aten.reshape.default:
            base = base.all_input_nodes[0]
        if (key := (base, shape[1], name)) not in self._rows:
            self._rows[key] = self._emit(round_rows, shape, self._reshape(x, shape), name)
        return self._rows[key]
