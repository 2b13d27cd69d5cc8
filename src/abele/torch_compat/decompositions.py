"""Torch's own statements of its ops in terms of simpler ones."""

from collections.abc import Callable
from typing import Any

from abele.torch_compat.schemas import OpOverload


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    import torch._refs.nn.functional  # noqa: F401  (registers the decompositions of activations and losses)
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)
