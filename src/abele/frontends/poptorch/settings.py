"""The base of every options object: named values that freeze once a model or a loader depends on them."""

import copy
from typing import Any, Self

from abele.sdk.fates import nearest


def require(condition: object, message: str) -> None:
    """Raise the `AssertionError` that PopTorch's callers expect, also under `python -O`."""
    if not condition:
        raise AssertionError(message)


def require_type(name: str, value: object, kind: type) -> None:
    require(isinstance(value, kind), f"{name} must be of type {kind.__name__}, but {value!r} is not.")


class Freezable:
    """Refuses changes after `_freeze`, as do the freezable objects that it holds. A deep copy is thawed."""

    _is_frozen = False

    def checkIsFrozen(self) -> None:
        if self._is_frozen:
            raise AttributeError(
                "Can't modify frozen Options: a model or a DataLoader already uses them. Change options.clone()."
            )

    def _freeze(self, frozen: bool = True) -> None:
        vars(self)["_is_frozen"] = frozen
        for part in vars(self).values():
            if isinstance(part, Freezable):
                part._freeze(frozen)

    def _unfreeze(self) -> None:
        self._freeze(False)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo), _is_frozen=False)
        return twin


class Settings(Freezable):
    """Values that read and write as attributes. Each keeps its first type, and a misspelt name is an error."""

    _values: dict[str, Any]

    def __init__(self, **defaults: object) -> None:
        self._values = defaults

    def set(self, **values: object) -> None:
        self.checkIsFrozen()
        for name, value in values.items():
            require(name in self._values, f"Invalid option {name}.{nearest(name, self._values)}")
            kind = type(self._values[name])
            require(
                isinstance(value, kind),
                f"Unexpected type {type(value)} for option {name}, which takes {kind.__name__}.",
            )
            self._values[name] = value

    def createOrSet(self, **values: object) -> None:
        self.checkIsFrozen()
        for name, value in values.items():
            self._values.setdefault(name, value)
        self.set(**values)

    def exists(self, option: str) -> bool:
        return option in self._values

    def deleteIfExists(self, option: str) -> None:
        self._values.pop(option, None)

    def toDict(self) -> dict[str, object]:
        return dict(self._values)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})
        if name in values:
            return values[name]
        known = [] if name.startswith("_") else [*values, *dir(type(self))]
        raise AttributeError(f"Invalid attribute {name}.{nearest(name, known)}")

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            self.checkIsFrozen()
            vars(self)[name] = value
        else:
            self.set(**{name: value})

    def __call__(self, option: str) -> Any:
        return getattr(self, option)

    def __repr__(self) -> str:
        parts = {
            name: getattr(self, name) for name in dir(type(self)) if isinstance(getattr(type(self), name), property)
        }
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in (self._values | parts).items())})"
