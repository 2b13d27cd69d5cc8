"""What the executors of a module put on it, and know of each other."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from abele.capture.paths import Paths
from abele.capture.weights import plain
from abele.runtime.weights import Owner
from abele.torch_compat.modules import TABLES


class Transient:
    """A method put on an object of the user's. Copies and pickles hold an empty dict in its place.

    So the object can still be saved, and then loaded where this package is not installed, or with `weights_only`.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()


class Ownership(Owner):
    """Who trains a module. All executors of the module, and of its shallow copies, share one of these."""

    _records: "weakref.WeakValueDictionary[int, Ownership]" = weakref.WeakValueDictionary()

    def __init__(self, table: object) -> None:
        super().__init__()
        self._table = table  # Held, so that its id stays its own.
        self.trainer: Callable[[], Any] = lambda: None
        self.programs: weakref.WeakSet[Paths] = weakref.WeakSet()

    @classmethod
    def of(cls, module: torch.nn.Module) -> "Ownership":
        table = plain(getattr(module, TABLES["Parameter"]))
        return cls._records.setdefault(id(table), cls(table))
