"""Slices whose start is a tensor. They are made of indexing ops, which check their bounds and compile."""

import torch

from abele.errors import AbeleError


def window(start: torch.Tensor, size: int, step: int = 1) -> torch.Tensor:
    """The indices `start, start + step, ...` below `start + size`."""
    if start.numel() != 1 or start.is_floating_point() or start.dtype == torch.bool:
        raise AbeleError(
            f"Expected integer typed start tensor of one element, but it is {start.dtype} of shape {list(start.shape)}."
        )
    if size < 0:
        raise AbeleError(
            f"The size is {size}. Taking a slice of a tensor with the end less than the start is not supported."
        )
    if step < 1:
        raise AbeleError(f"Slicing step must be at least 1, but is {step}.")
    return start.reshape(()).to(torch.int64) + torch.arange(0, size, step, device=start.device)


def dynamic_slice(
    x: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int = 1, wrap: bool = False
) -> torch.Tensor:
    """`x[start : start + size : step]` along `dim`. With `wrap`, one that starts in range goes on from 0 at the end."""
    _check_fit(x, dim, size)
    indices, length = window(start, size, step), x.shape[dim]
    if wrap:
        indices = torch.where((indices >= length) & (indices[:1] < length), indices - length, indices)
    return x.index_select(dim, indices)


def dynamic_update(
    x: torch.Tensor, source: torch.Tensor, dim: int, start: torch.Tensor, add: bool = False
) -> torch.Tensor:
    """A copy of `x` with `source` written, or added, at `start` along `dim`."""
    _check_fit(x, dim, 0)
    dim %= x.dim()
    if source.dim() != x.dim() or any(x.shape[d] != source.shape[d] for d in range(x.dim()) if d != dim):
        raise AbeleError(
            f"An update of shape {list(source.shape)} does not fit a tensor of shape {list(x.shape)}: "
            f"they may differ only in dimension {dim}."
        )
    _check_fit(x, dim, source.shape[dim])
    indices = window(start, source.shape[dim])
    return x.index_add(dim, indices, source) if add else x.index_copy(dim, indices, source)


def _check_fit(x: torch.Tensor, dim: int, size: int) -> None:
    if not -x.dim() <= dim < x.dim():
        raise AbeleError(f"A tensor of shape {list(x.shape)} has no dimension {dim} to slice.")
    if size > x.shape[dim]:
        raise AbeleError(f"A slice of size {size} does not fit dimension {dim} of a tensor of shape {list(x.shape)}.")
