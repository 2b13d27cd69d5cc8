"""What an ATen overload says about itself."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

__all__ = ["OpOverload"]
_Result = TypeVar("_Result")


@functools.cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    """The names of the arguments that `op` changes in place."""
    return tuple(arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write)


@functools.cache
def pure_form(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor`: the op that returns what `op` writes to its first argument."""
    namespace, name = op._schema.name.split("::")
    pure_name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, namespace), pure_name, None)
    if packet is None or written_arguments(op) != ("self",):
        return None

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in overload._schema.arguments]

    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((o for o in overloads if not written_arguments(o) and signature(o) == signature(op)), None)


def named_arguments(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Every argument of a call by name, in the schema's order and with defaults filled in."""
    return {
        arg.name: args[i] if i < len(args) else kwargs.get(arg.name, arg.default_value)
        for i, arg in enumerate(op._schema.arguments)
    }


def argument_position(op: OpOverload, name: str) -> int:
    return [arg.name for arg in op._schema.arguments].index(name)


def fast_call(op: Callable[..., _Result]) -> Callable[..., _Result]:
    """`op` without the Python frame around it."""
    return op._op if isinstance(op, OpOverload) else op
