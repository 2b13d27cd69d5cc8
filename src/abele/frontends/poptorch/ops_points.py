"""The two point-cloud operations that PopTorch takes from torch_cluster."""

import itertools
import math

import numpy as np
import torch

from abele import ops
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.ops_checks import need_tensor, poptorch_errors

Batch = list[int] | torch.Tensor | None


@poptorch_errors
def fps(src: torch.Tensor, ptr: list[int], ratio: float = 0.5, random_start: bool = False) -> torch.Tensor:
    """Farthest point sampling: the indices of a share `ratio` of the points in each range `ptr[i] : ptr[i + 1]`."""
    need_tensor(src, "`fps` must take a torch.tensor input")
    if not isinstance(ptr, list) or any(isinstance(bound, float) for bound in ptr):
        raise Error("`ptr` must be a list of integers.")
    if len(ptr) < 2:
        raise Error("`ptr` must containt at least 2 elements.")  # Spelt as callers match it.
    if not isinstance(ratio, float):
        raise Error(f"`ratio` must be of float type. {type(ratio)} is not supported.")
    if not isinstance(random_start, bool):
        raise Error(f"`random_start` must be of bool type. {type(random_start)} is not supported.")
    if ptr != sorted(ptr) or ptr[0] < 0 or ptr[-1] > len(src) or not 0 < ratio <= 1:
        raise Error(f"`fps` needs a `ptr` that rises within 0 to {len(src)} and a `ratio` in (0, 1]: {ptr}, {ratio}.")
    points = _rows(src)
    picks = [torch.zeros(0, dtype=torch.int64, device=src.device)]
    for begin, end in itertools.pairwise(ptr):
        if count := math.ceil(np.float32(end - begin) * np.float32(ratio)):
            picks.append(begin + _farthest(points[begin:end], count, random_start))
    return torch.cat(picks)


def _farthest(points: torch.Tensor, count: int, random_start: bool) -> torch.Tensor:
    def step(_: torch.Tensor, carried: list[torch.Tensor]) -> tuple[None, list[torch.Tensor], list[torch.Tensor]]:
        latest, distances = carried
        distances = torch.minimum(distances, (points - points.index_select(0, latest)).square().sum(1))
        return None, [distances.argmax(0, keepdim=True), distances], [latest]

    first = torch.randint(len(points), (1,)) if random_start else torch.zeros(1, dtype=torch.int64)
    far = points.new_full((len(points),), torch.inf)
    return ops.loop(step, [first.to(points.device), far], count)[1][0].flatten()


def nearest(x: torch.Tensor, y: torch.Tensor, batch_x: Batch = None, batch_y: Batch = None) -> torch.Tensor:
    """For each point of `x`, the index of the nearest point of `y` that has the same batch number."""
    need_tensor(x, "`nearest` must take a torch.tensor `x` input")
    need_tensor(y, "`nearest` must take a torch.tensor `y` input")
    if not all(isinstance(batch, list | torch.Tensor | None) for batch in (batch_x, batch_y)):
        raise Error(f"`batch_x` and `batch_y` must be torch.Tensors or lists, not {type(batch_x)} and {type(batch_y)}.")
    if x.dim() > 2 or y.dim() > 2:
        raise Error(f"Inputs `x` and `y` should be max 2D tensors, while `x` has {x.dim()} dims and `y` has {y.dim()}.")
    if not len(y):
        raise Error("`nearest` needs at least one point in `y`.")
    x, y = _rows(x), _rows(y)
    if x.shape[1] != y.shape[1]:
        raise Error(f"Inputs shapes inconsistent x.shape[1]={x.shape[1]} vs. y.shape[1]={y.shape[1]}")
    of_x, of_y = _batch_numbers(batch_x, x, "x"), _batch_numbers(batch_y, y, "y")
    if isinstance(of_x, list) and isinstance(of_y, list) and set(of_x) != set(of_y):
        raise Error("Some batch indices occur in 'batch_x' that do not occur in 'batch_y', or the other way round.")
    distances = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
    apart = torch.as_tensor(of_x, device=x.device)[:, None] != torch.as_tensor(of_y, device=x.device)
    return distances.masked_fill(apart, torch.inf).argmin(1)


def _rows(points: torch.Tensor) -> torch.Tensor:
    return points.detach().reshape(len(points), -1).to(torch.promote_types(points.dtype, torch.float32))


def _batch_numbers(batch: Batch, points: torch.Tensor, name: str) -> list[int] | torch.Tensor:
    if batch is None or len(batch) == 0:
        return [0] * len(points)
    if isinstance(batch, list) and batch != sorted(batch):
        raise Error(f"'batch_{name}' is not sorted")
    if len(batch) != len(points) or (isinstance(batch, torch.Tensor) and batch.dim() != 1):
        raise Error(f"Each point needs one batch number, so that {name}.size(0) == batch_{name}.size(0).")
    return batch
