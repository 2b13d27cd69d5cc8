"""Pairwise distances, the product with a fixed block-sparse matrix, and a gather."""

from collections.abc import Sequence

import torch
from torch import Tensor

from abele.errors import AbeleError

# `root_path` was where Poplar found an op's kernels.


def l1_distance(a: Tensor, b: Tensor, *, root_path: str = "") -> Tensor:
    return _differences(a, b).abs().sum(-1).to(a.dtype)


def l2_distance(a: Tensor, b: Tensor, *, root_path: str = "") -> Tensor:
    """Rows that coincide give each other no gradient."""
    squares = _differences(a, b).square().sum(-1)
    same = squares == 0
    return squares.masked_fill(same, 1).sqrt().masked_fill(same, 0).to(a.dtype)


def _differences(a: Tensor, b: Tensor) -> Tensor:
    if (a.dim(), b.dim()) != (2, 2) or a.shape[1] != b.shape[1]:
        raise AbeleError(f"Pairwise distances need shapes [M, K] and [N, K], not {list(a.shape)} and {list(b.shape)}.")
    wide = torch.promote_types(a.dtype, torch.float32)
    return a.to(wide)[:, None] - b.to(wide)


def block_sparse_product(
    x: Tensor,
    *,
    mode: str,
    n_rows: int,
    n_cols: int,
    block_size: int,
    rows: Sequence[int],
    cols: Sequence[int],
    values: Sequence[float],
) -> Tensor:
    """`rows` and `cols` give the first element of each square block, and `values` the blocks in row-major order."""
    if mode not in ("sparse_dense", "dense_sparse"):
        raise AbeleError(f"StaticSparseMatmul's mode is 'sparse_dense' or 'dense_sparse', not {mode!r}.")
    size, on_left = block_size, mode == "sparse_dense"
    fits = size > 0 and len(rows) == len(cols) and len(values) == len(rows) * size * size
    for starts, length in ((rows, n_rows), (cols, n_cols)):
        fits = fits and length % size == 0 and all(0 <= start < length and start % size == 0 for start in starts)
    if not fits:
        raise AbeleError(
            f"StaticSparseMatmul's rows, cols and values are not whole {size} x {size} blocks "
            f"on the grid of a {n_rows} x {n_cols} matrix."
        )
    (targets, height), (sources, width) = ((rows, n_rows), (cols, n_cols))[:: 1 if on_left else -1]
    if x.dim() != 2 or x.shape[0 if on_left else 1] != width:
        raise AbeleError(f"A {mode} product cannot join a {n_rows} x {n_cols} matrix and the shape {list(x.shape)}.")

    def block_numbers(starts: Sequence[int]) -> Tensor:
        return torch.tensor([start // size for start in starts], dtype=torch.int64, device=x.device)

    wide = torch.promote_types(x.dtype, torch.float32)
    blocks = torch.tensor(values, dtype=x.dtype, device=x.device).reshape(len(rows), size, size).to(wide)
    blocks, dense = (blocks, x) if on_left else (blocks.mT, x.T)
    batch = dense.shape[1]
    products = blocks @ dense.to(wide).reshape(width // size, size, batch).index_select(0, block_numbers(sources))
    sums = products.new_zeros(height // size, size, batch).index_add(0, block_numbers(targets), products)
    result = sums.reshape(height, batch).to(x.dtype)
    return result if on_left else result.T.contiguous()


def gather_last(data: Tensor, indices: Tensor, *, axis: int = -1) -> Tensor:
    shapes = f"FastGatherLastDim got an input of shape {list(data.shape)} and indices of shape {list(indices.shape)}."
    if data.dim() != indices.dim():
        raise AbeleError(f"{shapes} Input and Index tensors do not have same rank.")
    if data.shape[:-1] != indices.shape[:-1]:
        raise AbeleError(f"{shapes} Index tensor must have same dimensions as Input except for last dim.")
    if axis not in (-1, data.dim() - 1):
        raise AbeleError(f"FastGatherLastDim gathers along the last dimension, not along {axis}.")
    return data.gather(-1, indices.long())
