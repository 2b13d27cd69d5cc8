"""Printing a tensor, and its gradient, from the middle of a compiled step."""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from abele.errors import AbeleError
from abele.ir import primitive
from abele.ops.bodies import local
from abele.torch_compat.autograd import Context
from abele.trace.rehearsal import is_rehearsal

_FLOAT_FORMATS = ("auto", "fixed", "scientific", "none")


@dataclass(frozen=True)
class PrintStyle:
    """How values are laid out. A threshold, width or count of digits of 0 means no limit."""

    summarise_threshold: int = 1000
    edge_items: int = 3
    max_line_width: int = 75
    digits: int = 8
    float_format: str = "auto"
    separator: str = " "
    open_bracket: str = "["
    close_bracket: str = "]"

    def __post_init__(self) -> None:
        if self.float_format not in _FLOAT_FORMATS:
            raise AbeleError(f"float_format is {self.float_format!r}; it must be one of {', '.join(_FLOAT_FORMATS)}.")

    def format(self, values: np.ndarray, prefix: str) -> str:
        digits = self.digits or None
        formatters: dict[str, Callable[..., str]] = {
            "fixed": partial(np.format_float_positional, precision=digits, unique=not digits),
            "scientific": partial(np.format_float_scientific, precision=digits, unique=not digits),
            "none": str,
        }
        text = np.array2string(
            values,
            max_line_width=self.max_line_width or sys.maxsize,
            precision=digits,
            separator=self.separator,
            prefix=prefix,
            formatter={"float_kind": formatters[self.float_format]} if self.float_format in formatters else None,
            threshold=self.summarise_threshold or sys.maxsize,
            edgeitems=self.edge_items,
            floatmode="maxprec" if digits else "unique",
        )
        return prefix + text.translate({ord("["): self.open_bracket, ord("]"): self.close_bracket})


def print_tensor(
    x: torch.Tensor,
    title: str = "",
    style: PrintStyle | None = None,
    print_self: bool = True,
    print_gradient: bool = True,
) -> torch.Tensor:
    """A copy of `x`. Each micro-batch writes its values, and those of its gradient, to standard error."""
    return _Print.apply(*local([x]), title, asdict(style or PrintStyle()), print_self, print_gradient)


@primitive(lambda *_: [], effect=True, keeps=False)
def print_values(x: torch.Tensor, title: str, style: dict[str, Any]) -> list[torch.Tensor]:
    if is_rehearsal():
        return []
    values = x.float() if x.dtype == torch.bfloat16 else x
    print(PrintStyle(**style).format(values.numpy(force=True), f"{title}: " if title else ""), file=sys.stderr)
    return []


class _Print(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, x: torch.Tensor, title: str, style: dict[str, object], own: bool, gradient: bool
    ) -> torch.Tensor:
        ctx.title, ctx.style, ctx.gradient = f"{title}_gradient".lstrip("_"), style, gradient
        if own:
            print_values(x, title, style)
        return x.clone()

    @staticmethod
    def backward(ctx: Context, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        if ctx.gradient:
            print_values(grad, ctx.title, ctx.style)
        return grad, None, None, None, None
