"""transformers' static caches, as arguments and as attributes. They get their tensors only when they are first used."""

import contextlib
import sys
from typing import Any, NamedTuple

import torch

from abele.adapters.transformers import CACHES
from abele.capture.arguments import Arguments
from abele.capture.places import Snapshot
from abele.capture.printing import holding_prints
from abele.capture.structure import swapped
from abele.trace import trace


def _class(name: str) -> Any:
    return getattr(sys.modules.get("transformers.cache_utils"), name, ()) if CACHES.are_in_use() else ()


def allocate(module: torch.nn.Module, arguments: Arguments) -> None:
    """Give the layers of such caches their tensors now, so that the first run is like the later ones."""
    if not (kind := _class("StaticLayer")):
        return
    roots = {"self": module, "an argument": arguments.named()}
    found = Snapshot(roots, code=False).objects.values()
    if not (layers := [layer for layer in found if isinstance(layer, kind) and layer.keys is None]):
        return

    def run(_: object) -> dict[str, torch.Tensor]:
        arguments.call(module)
        return {}

    before = Snapshot(roots)
    try:
        # A trace changes no real tensor. Whatever else it trips over, the trace that counts will report.
        with contextlib.suppress(Exception), torch.no_grad(), holding_prints([]):
            trace(run, {})
        filled = [(layer, layer.keys, layer.values) for layer in layers if layer.keys is not None]
    finally:
        before.restore()
    for layer, keys, values in filled:
        layer.lazy_initialization(keys, values)


class _Passed(NamedTuple):
    name: str


def passed(arguments: Arguments) -> dict[str, object]:
    """The static caches among the arguments, by name."""
    caches = {name: value for name, value in arguments.named().items() if isinstance(value, _class("Cache"))}
    return {name: cache for name, cache in caches.items() if cache.is_compileable}


def without(result: object, caches: dict[str, object]) -> object:
    """A cache that is passed and returned is the caller's own, so the result only names it."""
    names = {id(cache): _Passed(name) for name, cache in caches.items()}
    return swapped(result, lambda value: names.get(id(value), value)) if names else result


def put_back(result: object, arguments: Arguments) -> object:
    return swapped(result, lambda value: arguments.named()[value.name] if isinstance(value, _Passed) else value)
