"""Graphs as arguments and results of a model."""

import copy
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage, EdgeStorage, NodeStorage

from abele.capture.structure import tensors_in, with_tensors
from abele.frontends.geometric.options import Kind
from abele.frontends.poptorch.parsers import ICustomArgParser, parser_for, registerCustomArgParser
from abele.torch_compat.fake import is_fake
from abele.torch_compat.optimizers import times_changed

DataBatch = type(Batch(_base_cls=Data))
HeteroDataBatch = type(Batch(_base_cls=HeteroData))

#: A `Batch`'s record of where its graphs lie. It differs from batch to batch, and is no input.
_BOOKKEEPING = ("_slice_dict", "_inc_dict", "_num_nodes", "_orig_edge_index")


def stores_of(graph: BaseData) -> dict[Kind, BaseStorage]:
    """A graph's stores by node or edge type. That of the graph as a whole is under `None`."""
    if isinstance(graph, HeteroData):
        return {None: graph.stores[0], **dict(graph.node_items()), **dict(graph.edge_items())}
    if isinstance(graph, BaseData):
        return {None: graph.stores[0]}
    raise ValueError(f"Unsupported data type: {type(graph)}. Expected Data, HeteroData or a Batch of them.")


def is_text(value: object) -> bool:
    return isinstance(value, str) or isinstance(value, list | tuple) and bool(value) and all(map(is_text, value))


def _entries(graph: BaseData) -> list[tuple[Kind, str, object]]:
    """The type, name and value of each attribute, in an order that does not depend on how the graph was built."""
    stores = sorted(stores_of(graph).items(), key=lambda item: str(item[0]))
    return [(kind, key, store[key]) for kind, store in stores for key in sorted(store.keys())]


class PyGArgsParser(ICustomArgParser):
    """Takes `Data`, `HeteroData` and their batches apart. Text, such as the graphs' names, does not enter a model."""

    def yieldTensors(self, struct: BaseData) -> Iterator[torch.Tensor]:
        for _, _, value in _entries(struct):
            yield from tensors_in(value)

    def reconstruct(self, original_structure: BaseData, tensor_iterator: Iterable[torch.Tensor]) -> BaseData:
        graph, tensors, grew = copy.copy(original_structure), iter(tensor_iterator), False
        stores = stores_of(graph)
        for kind, key, value in _entries(original_structure):
            new = stores[kind][key] = None if is_text(value) else with_tensors(value, tensors)
            grew |= isinstance(new, torch.Tensor) and isinstance(value, torch.Tensor) and new.numel() > value.numel()
        for kind, before in stores_of(original_structure).items():
            for name in _BOOKKEEPING:
                vars(stores[kind]).pop(name, None)
            if grew:
                _keep_counts(stores[kind], before)
            _count_graphs(stores[kind])
        return graph

    def _fixed(self, struct: BaseData) -> dict[str, object]:
        named = {key if kind is None else f"{kind}.{key}": value for kind, key, value in _entries(struct)}
        fixed = {name: value for name, value in named.items() if not is_text(value)}
        return fixed | ({"num_graphs": struct._num_graphs} if hasattr(struct, "_num_graphs") else {})


def _keep_counts(joined: BaseStorage, micro_batch: BaseStorage) -> None:
    """Micro-batches lie end to end, and the counts of nodes and edges remain those of one."""
    if isinstance(micro_batch, NodeStorage) and micro_batch.can_infer_num_nodes:
        joined["num_nodes"] = micro_batch.num_nodes
    if isinstance(micro_batch, EdgeStorage) and "edge_index" in micro_batch:
        joined["num_edges"] = micro_batch.num_edges


def _count_graphs(store: BaseStorage) -> None:
    """PyTorch Geometric counts graphs as `int(batch.max()) + 1`. A trace can read that off the shape of `ptr`."""
    batch, ptr = store.get("batch"), store.get("ptr")
    if not is_fake(batch) or not is_fake(ptr):
        return
    reference, changes, last = weakref.ref(batch), times_changed(batch), len(ptr) - 2

    def largest(*args: Any, **kwargs: Any) -> Any:
        tensor = reference()
        assert tensor is not None
        asker = sys._getframe(1).f_globals.get("__name__", "")
        if args or kwargs or times_changed(tensor) != changes or not asker.startswith("torch_geometric."):
            return torch.Tensor.max(tensor, *args, **kwargs)
        return torch.full((), last, dtype=tensor.dtype, device=tensor.device)

    vars(batch)["max"] = largest


def registerCustomArgParsers() -> None:
    """A parser that the program has registered itself stays."""
    for kind in (Data, HeteroData):
        if parser_for(kind()) is None:
            registerCustomArgParser(kind, PyGArgsParser())
