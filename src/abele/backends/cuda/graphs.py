"""What can be known of a routine's values while compiling, and a way to add nodes."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor, fx

from abele.ir import Primitive, Routine, constant, interpret, spec_of
from abele.ir.routine import Specs, ancestors, call, emit
from abele.ir.trees import Args, Kwargs
from abele.ops.recomputation import checkpoint_value
from abele.trace import memory, untraced
from abele.trace.placement import HOST, moved

aten = torch.ops.aten
_PLAIN = (constant, memory.strided_read, memory.strided_write)
#: These give the value that they take.
_SAME = (checkpoint_value, aten.clone.default)


def before(node: fx.Node, target: Callable[..., object], spec: Specs, *args: object) -> fx.Node:
    """A new node, with the user's line of `node`."""
    with node.graph.inserting_before(node):
        return emit(node.graph, node, target, spec, *args)


def original(node: fx.Node) -> fx.Node:
    """The node of which this one is a mere copy."""
    return original(node.all_input_nodes[0]) if node.target in _SAME else node


class Values:
    """Of the nodes that a routine has when this is made."""

    def __init__(self, routine: Routine) -> None:
        #: Nodes with one number have one value.
        self.number: dict[fx.Node, int] = {}
        self._fixed: set[fx.Node] = set()
        numbers: dict[Hashable, int] = {}
        for node in routine.graph.nodes:
            is_plain = node.op == "call_function" and (node.target in _PLAIN or not isinstance(node.target, Primitive))
            if is_plain and self._fixed.issuperset(node.all_input_nodes):
                self._fixed.add(node)
            is_pure = node.op == "call_function" and not getattr(node.target, "effect", False)
            key = (node.target, self._key((node.args, node.kwargs))) if is_pure else node
            self.number[node] = self.number.get(original(node)) or numbers.setdefault(key, len(numbers) + 1)

    def _key(self, value: object) -> Hashable:
        if isinstance(value, list | tuple | dict):
            return tuple(map(self._key, value.items() if isinstance(value, dict) else value))
        if isinstance(value, fx.Node):
            return self.number[value]
        is_simple = value is None or isinstance(value, int | float | str | torch.dtype | torch.device)
        return repr(value) if is_simple else f"object {id(value)}"

    def fixed(self, node: fx.Node) -> Tensor | None:
        """Its value, on the host, if that is the same in every run."""
        if node not in self._fixed or spec_of(node) is None:
            return None
        with untraced(), torch.no_grad():
            try:
                return interpret(sorted(ancestors([node])), {}, _on_host, {node})[node]
            except (IndexError, RuntimeError):
                return None  # A run will raise this, with the user's line.


def _on_host(node: fx.Node, args: Args, kwargs: Kwargs) -> object:
    return call(node, *moved((args, kwargs), HOST))
