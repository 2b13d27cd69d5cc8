"""One graph while it is being recorded, and which node holds each tensor's value."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from abele.errors import Untraceable
from abele.ir import Routine, TensorSpec, has_effect
from abele.ir.routine import Specs
from abele.torch_compat.fake import storage_id
from abele.trace.attention import name_attention
from abele.trace.memory import Layout, Storage


def spec_tree(value: object) -> Any:
    """Results that `getitem` nodes pick apart are lists at every depth, since a `TensorSpec` is itself a tuple."""
    if isinstance(value, list | tuple):
        return [spec_tree(item) for item in value]
    return TensorSpec.of(value) if isinstance(value, torch.Tensor) else None


class Frame:
    def __init__(self, nested: bool, line: Callable[[], str]) -> None:
        self.nested, self.line = nested, line
        self.graph = fx.Graph()
        self.reads: dict[str, torch.Tensor] = {}
        self.placeholders: dict[str, fx.Node] = {}
        #: The tensors of outer frames that this one uses, by slot.
        self.captured: dict[str, torch.Tensor] = {}
        #: Those that a loop or branch starts from, by slot.
        self.arguments: dict[str, torch.Tensor] = {}
        #: Fake stand-ins for real tensors, by the `id` of the real one.
        self.twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.storages: dict[int, Storage] = {}
        self._outer_storages: set[int] = set()
        self._tensors: dict[int, tuple[torch.Tensor, Storage, Layout, int, fx.Node]] = {}
        self._read_storages: dict[str, Storage] = {}
        self._last_read: fx.Node | None = None

    def emit(self, target: Any, spec: Specs, /, *args: Any, **kwargs: Any) -> fx.Node:
        name = target.__name__.split(".")[0].strip("_")
        node = self.graph.create_node("call_function", target, args, kwargs, name=name)
        node.meta.update(spec=spec, line=self.line())
        node.meta["known"] = all(n.meta.get("known") for n in node.all_input_nodes) and not has_effect(node)
        return node

    def read(self, slot: str, tensor: torch.Tensor) -> fx.Node:
        """Add a placeholder that stands for `tensor`."""
        with self.graph.inserting_after(self._last_read) if self._last_read else self.graph.inserting_before():
            node = self._last_read = self.graph.placeholder(f"slot_{len(self.reads)}")
        node.meta["spec"] = TensorSpec.of(tensor)
        self.reads[slot], self.placeholders[slot] = tensor, node
        self.bind(tensor, node)
        self._read_storages[slot] = self.storages[storage_id(tensor)]
        return node

    def bind(self, result: object, node: fx.Node) -> None:
        """Note that `node` computes `result`, a tensor or a list."""
        if isinstance(result, list | tuple):
            for position, item in enumerate(result):
                if isinstance(item, torch.Tensor | list | tuple):
                    self.bind(item, self.emit(operator.getitem, node.meta["spec"][position], node, position))
        elif isinstance(result, torch.Tensor):
            layout, key = Layout.of(result), storage_id(result)
            if key not in self.storages:
                self.storages[key] = Storage(result.untyped_storage(), result.device, node, layout)
            self.storages[key].views.setdefault(layout, node)
            self._tensors[id(result)] = (result, self.storages[key], layout, self.storages[key].version, node)

    def node(self, tensor: torch.Tensor) -> fx.Node:
        """The node that holds the present value of the fake `tensor`."""
        key, layout = storage_id(tensor), Layout.of(tensor)
        storage, seen = self.storages.get(key), self._tensors.get(id(tensor))
        if storage and seen and seen[1:4] == (storage, layout, storage.version):
            return seen[4]
        if storage is None or (key in self._outer_storages and not seen):
            return self._capture(tensor, storage)
        return storage.read(layout, self.emit)

    def write(self, tensor: torch.Tensor, value: fx.Node) -> None:
        before, storage = self.node(tensor), self.storages[storage_id(tensor)]
        storage.write(tensor, value, self.emit)
        if storage.contents is not value and value.args[:1] == (before,):
            # The value is an op on the very view that it replaces.
            storage.contents.meta["updates"] = True

    def _capture(self, tensor: torch.Tensor, storage: Storage | None) -> fx.Node:
        if not self.nested:
            raise Untraceable("it uses a tensor that was kept from an earlier compilation")
        if storage:
            storage.read_only = "a loop or branch changes a tensor in place while it uses another view of it"
            if storage.version:
                raise Untraceable(storage.read_only)
        slot = f"captured/{len(self.captured)}"
        self.captured[slot] = tensor
        self._outer_storages.add(storage_id(tensor))
        return self.read(slot, tensor)

    def finish(self, name: str, writes: dict[str, fx.Node]) -> Routine:
        """Close the graph. A slot whose tensor was changed in place is written too."""
        changed = {}
        for (slot, tensor), node in zip(self.reads.items(), self.graph.find_nodes(op="placeholder"), strict=True):
            if storage_id(tensor) not in self.storages:
                raise Untraceable(f"it gives {slot} the memory of a tensor from outside")
            storage = self.storages[storage_id(tensor)]
            if storage.version or storage is not self._read_storages[slot]:  # The latter after `tensor.data = ...`.
                if self.nested and storage is not self._read_storages[slot]:
                    raise Untraceable("a loop or branch assigns to the `data` of an outer tensor")
                if TensorSpec.of(tensor) != node.meta["spec"]:
                    raise Untraceable(f"it changes the shape or the dtype of {slot} in place")
                changed[slot] = storage.read(Layout.of(tensor), self.emit)
        writes = writes | {slot: node for slot, node in changed.items() if slot not in writes}
        self.graph.output(tuple(writes.values()))
        name_attention(self.graph)
        return Routine(name, self.graph, tuple(self.reads), tuple(writes))

    def let_go(self) -> None:
        """Hold no stand-in any more."""
        self.reads, self.captured, self.arguments, self.twins, self._tensors = {}, {}, {}, {}, {}
