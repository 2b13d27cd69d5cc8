"""Finds the op that a program names: its own if it has registered one, or else a built-in one."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import TypeVar

from abele import ops
from abele.applications.catalogue import OPS, Key
from abele.errors import AbeleError
from abele.ops.custom import label

Result = TypeVar("Result")


def find_op(domain: str, name: str, version: int) -> ops.CustomOp | None:
    key = (domain, name, version)
    return ops.find_op(*key) or (_built_in(key) if key in OPS else None)


def missing_op_message(domain: str, name: str, version: int) -> str:
    return ops.missing_op_message(domain, name, version, OPS)


@functools.cache
def _built_in(key: Key) -> ops.CustomOp:
    entry = OPS[key]
    module = importlib.import_module(f"abele.applications.{entry.module}")
    forward = _checked(key, getattr(module, entry.forward))
    gradient = _checked(key, getattr(module, entry.gradient)) if entry.gradient else None
    return ops.CustomOp(key, forward, gradient, built_in=True, updates=entry.updates, per_update=True)


def _checked(key: Key, function: Callable[..., Result]) -> Callable[..., Result]:
    """Refuses inputs and attributes that the op does not have, since a namesake may mean something else."""
    signature = inspect.signature(function)

    def call(*inputs: object, **attributes: object) -> Result:
        # Of PopART's own attributes, which start with two underscores, most only describe the node.
        taken = {
            name.removeprefix("__"): value
            for name, value in attributes.items()
            if not name.startswith("__") or name.removeprefix("__") in signature.parameters
        }
        try:
            signature.bind(*inputs, **taken)
        except TypeError as error:
            raise AbeleError(
                f"The built-in {label(key)} does not take these inputs and attributes: {error}. "
                "If yours is another op of that name, register it with abele.register_op."
            ) from None
        return function(*inputs, **taken)

    return call
