"""The table of lowering rules.

A rule takes the spec of the node's result, then the node's arguments with a `Tensor` for each tensor. Its result is
converted to the spec's dtype. It raises `Decline` to leave the node to PyTorch's kernel.
"""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from abele.ir import Primitive
from abele.torch_compat.schemas import OpOverload, written_arguments

aten = torch.ops.aten
Rule = Callable[..., Any]
RULES: dict[object, Rule] = {}


class Decline(Exception):
    def reason(self) -> str:
        """What was given, or else the condition that did not hold."""
        frames = [frame for frame in traceback.extract_tb(self.__traceback__) if frame.name != "require"]
        condition = (frames[-1].line or "").partition("  #")[0].removeprefix("require(").removesuffix(")")
        return str(self) or f"its rule, in {Path(frames[-1].filename).name}, needs `{condition}`"


def require(condition: object, reason: str = "") -> None:
    if not condition:
        raise Decline(reason)


def lowers(*targets: Any) -> Callable[[Rule], Rule]:
    """Register a rule for overloads, primitives, or all of an op's pure overloads."""

    def register(rule: Rule) -> Rule:
        for target in targets:
            single = isinstance(target, OpOverload | Primitive)
            for op in [target] if single else [getattr(target, name) for name in target.overloads()]:
                if single or not written_arguments(op):
                    if op in RULES:
                        raise ValueError(f"{op} has two lowering rules.")
                    RULES[op] = rule
        return rule

    return register
