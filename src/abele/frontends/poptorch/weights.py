"""A module's parameters and buffers: where they live on the host, and how others stand in for them in a pass."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.structure import tensors_in
from abele.torch_compat.modules import buffer_slots, parameter_slots


@dataclass
class Weight:
    """One tensor of the module's state. A tied weight has several places."""

    kind: str
    #: Each place's name, the table that holds it, and its key there.
    places: list[tuple[str, dict[str, Any], str]] = field(default_factory=list)

    @property
    def tensor(self) -> torch.Tensor:
        _, table, key = self.places[0]
        return table[key]


def weights_of(module: torch.nn.Module) -> dict[str, Weight]:
    """The module's state, under the names that `named_parameters` and `named_buffers` give."""
    by_tensor: dict[int, Weight] = {}
    for kind, table_of in (("Parameter", parameter_slots), ("Buffer", buffer_slots)):
        for path, owner in module.named_modules():
            table = table_of(owner)
            for key, tensor in table.items():
                name = f"{path}.{key}" if path else key
                if torch.nn.parameter.is_lazy(tensor):
                    raise Error(f"{kind} {name} is lazy and has no shape yet. Call the module once before wrapping it.")
                if tensor is not None:
                    by_tensor.setdefault(id(tensor), Weight(kind)).places.append((name, table, key))
    return {weight.places[0][0]: weight for weight in by_tensor.values()}


@contextlib.contextmanager
def standing_in(weights: Mapping[str, Weight], tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Put `tensors` in the weights' places for one forward pass, which may change them only in place."""
    places = [(w.kind, *place, tensors[name]) for name, w in weights.items() for place in w.places]
    originals = [table[key] for _, _, table, key, _ in places]
    for _, _, table, key, tensor in places:
        table[key] = tensor
    try:
        yield
        for kind, name, table, key, tensor in places:
            if key not in table or table[key] is None:
                raise Error(f"{kind} {name} is removed from the model when calling the forward method.")
            if table[key] is not tensor:
                raise Error(
                    f"{kind} {name} is reassigned within the model when calling the forward method. This is not "
                    f"supported. Consider using self.{name}.copy_(src) to copy data from a source tensor, where src "
                    "is the name of the source tensor."
                )
    finally:
        for (_, _, table, key, _), original in zip(places, originals, strict=True):
            table[key] = original


@contextlib.contextmanager
def no_tensors_left(module: torch.nn.Module) -> Iterator[None]:
    """Undo the assignments of tensors to attributes during a trace, whose tensors mean nothing once it is over."""
    tables = [table for m in module.modules() for table in (vars(m), parameter_slots(m), buffer_slots(m))]
    snapshots = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, snapshots, strict=True):
            for key in [key for key, value in table.items() if value is not before.get(key) and tensors_in(value)]:
                if key in before:
                    table[key] = before[key]
                else:
                    del table[key]


class Transient:
    """A method put on an object of the user's. Copies and pickles hold an empty dict in its place.

    So the object can still be saved, and then loaded where this package is not installed, or with `weights_only`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()


class Ownership:
    """Who trains a module. All executors of the module, and of its shallow copies, share one of these."""

    _records: "weakref.WeakValueDictionary[int, Ownership]" = weakref.WeakValueDictionary()

    def __init__(self, table: dict[str, Any]) -> None:
        self._table = table  # Held, so that its id stays its own.
        self.trainer: Callable[[], Any] = lambda: None
        #: Rises whenever training changes the host's weights.
        self.version = 0

    @classmethod
    def of(cls, module: torch.nn.Module) -> "Ownership":
        table = parameter_slots(module)
        return cls._records.setdefault(id(table), cls(table))
