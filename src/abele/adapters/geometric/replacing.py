"""Puts our forms of PyTorch Geometric's functions in place while a wrapped model runs, and only for that model."""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch_geometric import nn, utils
from torch_geometric.nn.conv import edge_conv, gravnet_conv, rgcn_conv, x_conv

from abele.adapters.geometric import absent, advice, layers, points
from abele.trace import is_tracing

Replacement = Callable[..., object]


def _in_traces(replacement: Replacement) -> Replacement:
    return lambda original, *args, **kwargs: (
        replacement(original, *args, **kwargs) if is_tracing() else original(*args, **kwargs)
    )


def _instead(function: Callable[..., object]) -> Replacement:
    return lambda original, *args, **kwargs: function(*args, **kwargs)


_POINTS = {name: layers.neighbours(getattr(points, name)) for name in ("knn", "knn_graph", "radius", "radius_graph")}
#: Functions, under whatever name they were imported.
_FUNCTIONS: dict[object, Replacement] = {
    utils.scatter: absent.scatter,
    utils.degree: absent.degree,
    utils.softmax: absent.softmax,
    utils.remove_self_loops: layers.remove_self_loops,
    utils.add_remaining_self_loops: layers.add_remaining_self_loops,
    rgcn_conv.masked_edge_index: layers.masked_edge_index,
    nn.knn_interpolate: _instead(points.knn_interpolate),
}
#: Attributes of classes and modules.
_ATTRIBUTES: list[tuple[object, str, Replacement]] = [
    (nn.MessagePassing, "_index_select", absent.gather),
    (nn.Aggregation, "__call__", absent.aggregate),
    (nn.Aggregation, "assert_sorted_index", _in_traces(layers.assert_sorted_index)),
    (nn.ChebConv, "__norm__", _in_traces(layers.chebyshev_laplacian)),
    (nn.ClusterGCNConv, "forward", _in_traces(layers.cluster_gcn_conv)),
    (nn.HeteroLinear, "forward", _in_traces(layers.typed_linear)),
    (nn.MFConv, "forward", _in_traces(layers.fingerprint_conv)),
    (nn.RGCNConv, "forward", _in_traces(layers.relational_conv)),
    (nn.XConv, "forward", _in_traces(layers.x_conv)),
    *((module, "index2ptr", layers.pointers) for module in (edge_conv, gravnet_conv, x_conv)),
    (torch.ops.pyg, "knn", layers.knn_kernel),
]


def _for_models(original: Any, replacement: Replacement, is_in_model: Callable[[], bool]) -> Callable[..., object]:
    """Other threads, and code that a model runs on the host, get the original."""

    @functools.wraps(original)
    def either(*args: object, **kwargs: object) -> object:
        return replacement(original, *args, **kwargs) if is_in_model() else original(*args, **kwargs)

    return either


def _forward(*args: object, _abele_target: Callable[..., object], **kwargs: object) -> object:
    return _abele_target(*args, **kwargs)


def _replace_code(
    function: Callable[..., object],
    replacement: Replacement,
    is_in_model: Callable[[], bool],
    undo: contextlib.ExitStack,
) -> None:
    """A hundred modules import these functions by name, so the function object itself has to change."""
    code, defaults = function.__code__, function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = defaults
    undo.callback(setattr, function, "__kwdefaults__", defaults)
    function.__kwdefaults__ = (defaults or {}) | {"_abele_target": _for_models(original, replacement, is_in_model)}
    undo.callback(setattr, function, "__code__", code)
    function.__code__ = _forward.__code__


def _replace_all(is_in_model: Callable[[], bool], nearest: Callable[..., object], undo: contextlib.ExitStack) -> None:
    homes, searches = (nn, sys.modules.get("torch_cluster")), _POINTS | {"nearest": _instead(nearest)}
    functions = _FUNCTIONS | {getattr(home, name, None): each for home in homes for name, each in searches.items()}
    for function, replacement in functions.items():
        if isinstance(function, types.FunctionType) and not function.__closure__:
            _replace_code(function, replacement, is_in_model, undo)
    for owner, name, replacement in _ATTRIBUTES:
        if (original := getattr(owner, name, None)) is None:
            undo.callback(delattr, owner, name)
        else:
            undo.callback(setattr, owner, name, original)
        setattr(owner, name, _for_models(original, replacement, is_in_model))


class Replacements:
    """They are in place for as long as any thread is in a pass."""

    def __init__(self, is_in_model: Callable[[], bool], nearest: Callable[..., object]) -> None:
        self._replace = functools.partial(_replace_all, is_in_model, nearest)
        self._lock, self._passes, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            with self._lock:
                self._passes += 1
                if self._passes == 1:
                    self._replace(self._undo)
            with absent.tracking(), advice.advising():
                yield
        finally:
            with self._lock:
                self._passes -= 1
                if not self._passes:
                    self._undo.close()
