"""PopTorch's own operations. Each also works when the model is called as ordinary PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from abele import ops
from abele.errors import BranchesDiffer
from abele.frontends.poptorch import dtypes
from abele.frontends.poptorch.context import isRunningOnIpu
from abele.frontends.poptorch.enums import MatMulSerializationMode
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.ops_annotations import (
    MultiConv,
    NameScope,
    nop,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from abele.frontends.poptorch.ops_checks import need_int, need_list, need_tensor, poptorch_errors
from abele.frontends.poptorch.ops_custom import CPU, custom_op
from abele.frontends.poptorch.ops_points import fps, nearest
from abele.ops.host import as_tensors

__all__ = [
    "CPU",
    "MultiConv",
    "NameScope",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "ipu_print_tensor",
    "nearest",
    "nop",
    "recomputationCheckpoint",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]

Tensors = list[torch.Tensor]


@poptorch_errors
def for_loop(count: int, body: Callable[..., object], inputs: Tensors) -> Tensors:
    """Apply `body` `count` times, each time to its previous results. It is compiled once, and gets copies."""
    need_list("for_loop", inputs=inputs)
    for index, item in enumerate(inputs):
        if not isinstance(item, torch.Tensor):
            raise ValueError(
                f"for_loop carries only tensors. (Object contained in list at index {index} is not torch.tensor)"
            )
    need_int("for_loop", count=count)

    def step(_: torch.Tensor, carried: Tensors) -> tuple[None, Tensors, Tensors]:
        results = as_tensors(body(*(tensor.clone() for tensor in carried)), "The body of for_loop")
        return None, [*map(dtypes.like, results, carried), *results[len(carried) :]], []

    return ops.loop(step, inputs, count)[0] if count > 0 else [tensor.clone() for tensor in inputs]


@poptorch_errors
def cond(
    condition: torch.Tensor,
    then_body: Callable[..., object],
    then_inps: Tensors,
    else_body: Callable[..., object],
    else_inps: Tensors,
) -> Tensors:
    """The results of one of two functions, chosen by a tensor's value. Only that one runs, on copies."""
    need_list("cond", then_inps=then_inps, else_inps=else_inps)

    def branch(body: Callable[..., object], inputs: Tensors) -> Callable[[], Tensors]:
        return lambda: as_tensors(
            body(*(x.clone() if isinstance(x, torch.Tensor) else x for x in inputs)), "A branch of cond"
        )

    def in_one_type(run: Callable[[], Tensors]) -> Callable[[], Tensors]:
        return lambda: [
            x.long() if x.dtype == torch.int32 else x.float() if x.dtype == torch.float64 else x for x in run()
        ]

    predicate, branches = torch.as_tensor(condition), (branch(then_body, then_inps), branch(else_body, else_inps))
    try:
        return ops.cond(predicate, *branches)
    except BranchesDiffer:
        return ops.cond(predicate, *map(in_one_type, branches))


@poptorch_errors
def dynamic_slice(tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int) -> torch.Tensor:
    """`tensor[start : start + size : step]` along `dim`, where `start` is known only when the model runs.

    As on an IPU, a slice that runs past the end goes on from the beginning.
    """
    need_tensor(tensor, "dynamic_slice must take a torch.tensor input")
    need_tensor(start, "Slice start argument to dynamic_slice must be a torch.tensor")
    need_int("dynamic_slice", Dimension=dim, Size=size, Step=step)
    return ops.dynamic_slice(tensor, dim, start, size, step, wrap=True)


@poptorch_errors
def dynamic_update(input: torch.Tensor, src: torch.Tensor, dim: int, start: torch.Tensor, size: int) -> torch.Tensor:
    """A copy of `input` in which `src` replaces the `size` entries from `start` along `dim`."""
    need_tensor(input, "dynamic_update must take a torch.tensor input")
    need_tensor(src, "Src argument to dynamic_update must be a torch.tensor")
    need_tensor(start, "Slice start argument to dynamic_update must be a torch.tensor")
    need_int("dynamic_update", Dimension=dim, Size=size)
    if input.dim() != src.dim():
        raise Error(f"input and src tensors must have same dimensionality. ({input.dim()}) vs ({src.dim()})")
    if input.dtype != (src := dtypes.like(src, input)).dtype:
        raise Error(f"input and src tensor must have same dtype. ({input.dtype} vs {src.dtype})")
    if -src.dim() <= dim < src.dim() and src.shape[dim] != size:
        raise Error(f"dynamic_update was given a size of {size}, but src has {src.shape[dim]} along dimension {dim}.")
    return ops.dynamic_update(input, src, dim, start)


@poptorch_errors
def ctc_beam_search_decoder(
    probs: torch.Tensor, lengths: torch.Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> tuple[torch.Tensor, ...]:
    """Decode [time, batch, classes] log-probabilities into the best paths' log-probabilities, lengths and labels."""
    need_tensor(probs, "ctc_beam_search_decoder: probs must be a torch.tensor argument")
    need_tensor(lengths, "ctc_beam_search_decoder: lengths must be a torch.tensor argument")
    return tuple(ops.ctc_beam_search(probs, lengths, blank, beam_width, top_paths))


@poptorch_errors
def ipu_print_tensor(
    tensor: torch.Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> torch.Tensor:
    """Return `tensor`. In a wrapped model, each micro-batch prints it and its gradient to standard error."""
    need_tensor(tensor, "ipu print tensor must take a torch.tensor argument")
    style = ops.PrintStyle(
        summarise_threshold, edge_items, max_line_width, digits, float_format, separator, open_bracket, close_bracket
    )
    return ops.print_tensor(tensor, title, style, print_gradient=bool(print_gradient)) if isRunningOnIpu() else tensor


def recomputationCheckpoint(*tensors: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor | Sequence[torch.Tensor]:
    """Return the tensors, marked as kept for the backward pass, which computes again whatever led up to them."""
    if len(tensors) == 1 and isinstance(tensors[0], list | tuple):
        return type(tensors[0])(_checkpoints(tensors[0]))
    marked = _checkpoints(tensors)
    return marked[0] if len(marked) == 1 else tuple(marked)


def _checkpoints(tensors: Any) -> Tensors:
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise ValueError("All inputs must be tensors, given to recomputationCheckpoint one by one or in one list.")
    return [ops.checkpoint(tensor) for tensor in tensors]


def serializedMatMul(
    lhs: torch.Tensor, rhs: torch.Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> torch.Tensor:
    """`lhs @ rhs`. The split only saved memory on an IPU's tiles, and float16 is always summed in float32."""
    assert isinstance(mode, MatMulSerializationMode), f"mode must be a MatMulSerializationMode, not {mode!r}"
    assert isinstance(factor, int), f"factor must be an int, not {factor!r}"
    assert isinstance(keep_precision, bool), f"keep_precision must be a bool, not {keep_precision!r}"
    return torch.matmul(lhs, rhs)
