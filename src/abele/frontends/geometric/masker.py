"""Interfaces by which a model masks padding without knowing how its loader pads."""

import abc
from collections.abc import Callable

import torch

Entries = torch.Tensor | tuple[torch.Tensor, ...]
Mask = torch.Tensor | None
Layer = Callable[..., torch.Tensor]
DecoratedLayer = Layer


class Masker(abc.ABC):
    """Each method takes values with a row for each node, edge or graph, and gives them with the padding masked."""

    @abc.abstractmethod
    def node_masker(self, node_entries: Entries, mask: Mask = None) -> Entries: ...

    @abc.abstractmethod
    def edge_masker(self, edge_entries: Entries, mask: Mask = None) -> Entries: ...

    @abc.abstractmethod
    def graph_masker(self, graph_entries: Entries, mask: Mask = None) -> Entries: ...


class NoMasker(Masker):
    """For batches without padding."""

    def node_masker(self, node_entries: Entries, mask: Mask = None) -> Entries:
        return node_entries

    def edge_masker(self, edge_entries: Entries, mask: Mask = None) -> Entries:
        return edge_entries

    def graph_masker(self, graph_entries: Entries, mask: Mask = None) -> Entries:
        return graph_entries


def _after(masking: Callable[..., Entries], layer: Layer) -> Layer:
    return lambda *inputs, mask=None: layer(*masking(inputs, mask=mask))


class LayerMasker(abc.ABC):
    """Each method turns a layer into one that also takes `mask`. A subclass may defer to these, which mask inputs."""

    def __init__(self, masker: Masker) -> None:
        self.masker = masker

    @abc.abstractmethod
    def node_masker(self, layer: Layer) -> Layer:
        return _after(self.masker.node_masker, layer)

    @abc.abstractmethod
    def edge_masker(self, layer: Layer) -> Layer:
        return _after(self.masker.edge_masker, layer)

    @abc.abstractmethod
    def graph_masker(self, layer: Layer) -> Layer:
        return _after(self.masker.graph_masker, layer)


class PreLayerMasker(LayerMasker):
    """Masks a layer's inputs."""

    def node_masker(self, layer: Layer) -> Layer:
        return _after(self.masker.node_masker, layer)

    def edge_masker(self, layer: Layer) -> Layer:
        return _after(self.masker.edge_masker, layer)

    def graph_masker(self, layer: Layer) -> Layer:
        return _after(self.masker.graph_masker, layer)
