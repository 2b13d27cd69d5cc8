"""A module's parameters and buffers: where they live on the host, and how others stand in for them in a pass."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from abele.errors import AbeleError
from abele.torch_compat.modules import TABLES, mark_as_parameter
from abele.torch_compat.wrappers import Unwrapping, part_names, rewrapped

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass
class Weight:
    """One tensor of the module's state. A tied weight has several places."""

    #: "Parameter", "Buffer", or "Tensor" for any other that the forward pass has made part of the state.
    kind: str
    #: Each place's name, the table that holds it, and its key there.
    places: list[tuple[str, dict[str, Any], str]] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Weight":
        return cls("Tensor", [(name, {name: tensor}, name)])

    @property
    def tensor(self) -> torch.Tensor:
        _, table, key = self.places[0]
        return table[key]

    def assign(self, tensor: torch.Tensor) -> None:
        for _, table, key in self.places:
            table[key] = tensor


def weights_of(module: torch.nn.Module) -> dict[str, Weight]:
    """The module's state, under the names that `named_parameters` and `named_buffers` give.

    The state of an untrained wrapper, such as a quantized weight, is the tensors within it.
    """
    by_tensor: dict[int, Weight] = {}

    def add(kind: str, name: str, table: Any, key: str) -> None:
        parts = _parts(tensor := table[key])
        for part in parts:
            add(kind, f"{name}.{part}", _Within(table, key), part)
        if not parts:
            by_tensor.setdefault(id(tensor), Weight(kind)).places.append((name, table, key))

    for kind, attribute in TABLES.items():
        for path, owner in module.named_modules():
            table = plain(getattr(owner, attribute))
            for key, tensor in table.items():
                name = f"{path}.{key}" if path else key
                if torch.nn.parameter.is_lazy(tensor):
                    raise AbeleError(
                        f"{kind} {name} is lazy and has no shape yet. Call the module once before wrapping it."
                    )
                if tensor is not None:
                    add(kind, name, table, key)
    return {weight.places[0][0]: weight for weight in by_tensor.values()}


class _Within:
    """As a table, the attributes of whichever wrapper is now at a place."""

    def __init__(self, table: Any, key: str) -> None:
        self._table, self._key = table, key

    def __getitem__(self, part: str) -> Any:
        return vars(self._table[self._key])[part]

    def __setitem__(self, part: str, value: object) -> None:
        vars(self._table[self._key])[part] = value

    def __contains__(self, part: str) -> bool:
        return self._key in self._table and part in getattr(self._table[self._key], "__dict__", ())


def _parts(tensor: torch.Tensor | None) -> list[str]:
    return [] if tensor is None or type(tensor) in _PLAIN or tensor.requires_grad else part_names(tensor)


def _wrappers(module: torch.nn.Module) -> list[torch.Tensor]:
    tables = (plain(getattr(owner, attribute)) for owner in module.modules() for attribute in TABLES.values())
    return [tensor for table in tables for _, tensor in table.items() if _parts(tensor)]


_Swaps = tuple[dict[int, torch.Tensor], dict[int, torch.Tensor]]
#: By `id`: the stand-in for each weight in this thread's pass, and the weight for each stand-in.
_swaps: ContextVar[_Swaps | None] = ContextVar("swaps", default=None)
_swapping = threading.Lock()


class _Table(MutableMapping[str, Any]):
    """A module's table of parameters or buffers while passes run. Each pass sees its stand-ins there, and other
    threads see the module's own tensors."""

    def __init__(self, own: dict[str, object]) -> None:
        self.own, self.passes = own, 0

    def __getitem__(self, key: str) -> Any:
        value, swaps = self.own[key], _swaps.get()
        return swaps[0].get(id(value), value) if swaps else value

    def __setitem__(self, key: str, value: object) -> None:
        swaps = _swaps.get()
        self.own[key] = swaps[1].get(id(value), value) if swaps else value

    def __delitem__(self, key: str) -> None:
        del self.own[key]

    def __contains__(self, key: object) -> bool:
        return key in self.own

    def __iter__(self) -> Iterator[str]:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[object, ...]:
        return OrderedDict, (list(self.items()),)


def plain(value: Any) -> Any:
    """A module's own table, if this is what takes its place during a pass."""
    return value.own if type(value) is _Table else value


@contextlib.contextmanager
def _tables_followed(module: torch.nn.Module) -> Iterator[None]:
    followed = []
    with _swapping:
        for attributes in map(vars, module.modules()):
            for name in TABLES.values():
                if isinstance(attributes.get(name), dict) and attributes[name]:
                    attributes[name] = _Table(attributes[name])
                if type(table := attributes.get(name)) is _Table:
                    table.passes += 1
                    followed.append((attributes, name, table))
    try:
        yield
    finally:
        with _swapping:
            for _, _, table in followed:
                table.passes -= 1
            for attributes, name, table in followed:
                if not table.passes:
                    attributes[name] = table.own


@contextlib.contextmanager
def standing_in(
    module: torch.nn.Module, weights: Mapping[str, Weight], tensors: Mapping[str, torch.Tensor], everywhere: bool
) -> Iterator[None]:
    """Let `tensors` stand for the weights in this thread, or if `everywhere` in all threads."""
    own = {name: weight.tensor for name, weight in weights.items()}
    places = [(w.kind, *place, own[name], tensors[name]) for name, w in weights.items() for place in w.places]
    # A scripted module's tables are read from C++.
    swapped = [
        place for place in places if place[0] != "Tensor" and (everywhere or not isinstance(place[2], dict | _Within))
    ]
    stand_ins, wrappers = {id(own[name]): tensors[name] for name in own}, _wrappers(module)
    for wrapper in wrappers:
        stand_ins[id(wrapper)] = rewrapped(wrapper, lambda part: stand_ins.get(id(part), part))
        if isinstance(wrapper, torch.nn.Parameter):
            mark_as_parameter(stand_ins[id(wrapper)])
    token = _swaps.set((stand_ins, {id(stand_ins[id(tensor)]): tensor for tensor in (*own.values(), *wrappers)}))
    for _, _, table, key, _, tensor in swapped:
        table[key] = tensor
    refusal = ""
    try:
        with _tables_followed(module), Unwrapping() if wrappers else contextlib.nullcontext():
            yield
    finally:
        _swaps.reset(token)
        for kind, name, table, key, original, tensor in places:
            if key not in table or (kind == "Parameter" and table[key] is None):
                refusal = f"{kind} {name} is removed from the model when calling the forward method."
            elif table[key] is original or (kind == "Buffer" and table[key] is not tensor):
                continue
            elif table[key] is not tensor:
                refusal = (
                    f"{kind} {name} is reassigned within the model when calling the forward method. This is not "
                    f"supported. Consider using self.{name}.copy_(src) to copy data from a source tensor, where src "
                    "is the name of the source tensor."
                )
            table[key] = original
    if refusal:
        raise AbeleError(refusal)
