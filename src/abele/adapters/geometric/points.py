"""Neighbours among points, as edge lists of fixed length. Each query has the same number of columns, nearest first."""

import torch
from torch import Tensor

from abele.adapters.geometric import absent

#: Queries are taken in groups, so that at most this many distances are held at once.
_MOST_DISTANCES = 2**22


def _points(points: Tensor) -> Tensor:
    if points.dim() not in (1, 2):
        raise ValueError(f"Points must have the shape [points, coordinates], not {list(points.shape)}.")
    return points.detach().reshape(len(points), -1).to(torch.promote_types(points.dtype, torch.float32))


def _nearest(
    x: Tensor, y: Tensor, k: int, batch_x: Tensor | None, batch_y: Tensor | None, radius: float | None, loop: bool
) -> Tensor:
    x, y = _points(x), _points(y)
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"The points have {x.shape[1]} coordinates, and the queries {y.shape[1]}.")
    for batch, points in ((batch_x, x), (batch_y, y)):
        if batch is not None and batch.shape != points.shape[:1]:
            raise ValueError(f"{len(points)} points need as many batch numbers, not the shape {list(batch.shape)}.")
    k, queries = min(k, len(x) - (not loop)), torch.arange(len(y), device=y.device)
    is_batched, found = batch_x is not None or batch_y is not None, []
    for part in queries.split(max(_MOST_DISTANCES // len(x), 1)):
        distances = torch.cdist(y[part], x, compute_mode="donot_use_mm_for_euclid_dist")
        if is_batched:
            apart = (0 if batch_y is None else batch_y[part, None]) != (0 if batch_x is None else batch_x)
            distances = distances.masked_fill(apart, torch.inf)  # type: ignore[arg-type]
        if not loop:
            distances = distances.masked_fill(part[:, None] == queries, torch.inf)
        # The bits of a distance rise with it. Below them go the points' numbers, so the first of equals wins.
        keys = distances.float().view(torch.int32).long() * 2**32 + torch.arange(len(x), device=x.device)
        nearest = keys.topk(k, largest=False).indices
        found.append((distances.gather(1, nearest), nearest))
    distances, neighbours = (torch.cat(parts).flatten() for parts in zip(*found, strict=True))
    edges = torch.stack([queries[:, None].expand(-1, k).flatten(), neighbours])
    if radius is None and not is_batched:
        return edges
    return absent.only(edges, distances < (torch.inf if radius is None else radius))


def _directed(edges: Tensor, flow: str) -> Tensor:
    assert flow in ("source_to_target", "target_to_source"), f"There is no flow {flow!r}."
    return edges.flip(0) if flow == "source_to_target" else edges


def _unit(points: Tensor, cosine: bool) -> Tensor:
    return torch.nn.functional.normalize(_points(points)) if cosine else points


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Pairs of a point of `y` and one of its `k` nearest in `x`. Where its graph has too few, both are -1."""
    return _nearest(_unit(x, cosine), _unit(y, cosine), k, batch_x, batch_y, None, True)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """The edges to each point from its `k` nearest. Where its graph has too few, both ends are -1."""
    x = _unit(x, cosine)
    return _directed(_nearest(x, x, k, batch, batch, None, loop), flow)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Pairs of a point of `y` and one of its `max_num_neighbors` nearest in `x`. Those `r` or more apart are -1."""
    return _nearest(x, y, max_num_neighbors, batch_x, batch_y, r, True)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """The edges to each point from its `max_num_neighbors` nearest. Those of length `r` or more are -1."""
    return _directed(_nearest(x, x, max_num_neighbors, batch, batch, r, loop), flow)


def knn_interpolate(
    x: Tensor,
    pos_x: Tensor,
    pos_y: Tensor,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    k: int = 3,
    num_workers: int = 1,
    **_: object,
) -> Tensor:
    """At each of `pos_y`, the mean of `x` over the `k` nearest of `pos_x`, weighted by inverse squared distance."""
    neighbours = knn(pos_x, pos_y, k, batch_x, batch_y)[1].view(len(pos_y), -1)
    squares = (_points(pos_x)[neighbours] - _points(pos_y)[:, None]).square().sum(-1, keepdim=True)
    weights = squares.clamp(min=1e-16).reciprocal().where(neighbours[..., None] != absent.ABSENT, 0)
    values = absent.rows(x, neighbours.flatten(), 0).view(*neighbours.shape, -1)
    result = (values * weights).sum(1) / weights.sum(1)
    return result.to(x.dtype) if x.is_floating_point() else result
