"""Every Python within `abele run` imports this, whatever its version and whether or not it has Abele.

It puts back names that Python, NumPy and PyTorch have removed, as each module is imported. It only adds names.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REMOVED = {
    "collections": "Callable Container Hashable Iterable Iterator Mapping MutableMapping Sequence Set Sized",
    "numpy": "in1d float int object str complex float_ Inf NaN product trapz",
    "torch": "_six",
}


def _sysconfig(module: Any) -> dict[str, Any]:
    module.get_config_vars().setdefault("SO", module.get_config_var("EXT_SUFFIX"))
    return {}


def _collections(module: Any) -> dict[str, Any]:
    import collections.abc

    return {name: getattr(collections.abc, name) for name in REMOVED["collections"].split()}


def _numpy(module: Any) -> dict[str, Any]:
    def in1d(ar1: Any, ar2: Any, assume_unique: bool = False, invert: bool = False, **options: Any) -> Any:
        return module.isin(ar1, ar2, assume_unique, invert, **options).ravel()

    names = {"in1d": in1d, "float": float, "int": int, "object": object, "str": str, "complex": complex}
    renamed = {"float_": "float64", "Inf": "inf", "NaN": "nan", "product": "prod", "trapz": "trapezoid"}
    return {**names, **{old: vars(module)[new] for old, new in renamed.items() if new in vars(module)}}


def _torch(module: Any) -> dict[str, Any]:
    if "torch._six" in sys.modules or importlib.util.find_spec("torch._six"):
        return {}
    six = sys.modules["torch._six"] = ModuleType("torch._six")
    six.__spec__ = importlib.machinery.ModuleSpec(six.__name__, None)
    vars(six).update(container_abcs=sys.modules["collections.abc"], inf=float("inf"), nan=float("nan"))
    vars(six).update(string_classes=(str, bytes), int_classes=int)
    return {"_six": six}


_SUPPLIERS = {"sysconfig": _sysconfig, "collections": _collections, "numpy": _numpy, "torch": _torch}


def _supply(module: ModuleType) -> None:
    for name, value in _SUPPLIERS[module.__name__](module).items():
        vars(module).setdefault(name, value)


class _Loader:
    """Runs a module's own loader, and then adds the names."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _supply(module)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _SUPPLIERS:
            return None
        others = (finder for finder in sys.meta_path if hasattr(finder, "find_spec") and finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec


def _run_the_hidden_one() -> None:
    """The `sitecustomize` that this one hides, if there is any."""
    here = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.machinery.PathFinder.find_spec(__name__, [p for p in sys.path if os.path.abspath(p) != here])
    if spec and spec.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    for _name in _SUPPLIERS.keys() & sys.modules.keys():
        _supply(sys.modules[_name])
    sys.meta_path.insert(0, _Finder())
    _run_the_hidden_one()
