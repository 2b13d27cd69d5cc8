"""Grouped products and their gradients against a loop over the groups."""

import pytest
import torch
from tracing import Compiled, assert_as_eager, record, with_gradients

from abele.trace.grouped import grouped_product

CLOSE = {"rtol": 1e-4, "atol": 1e-3}


def by_loop(left, right, ends):
    bounds = [0, *ends.tolist()]
    parts = list(map(slice, bounds, bounds[1:]))
    if left.dim() == 3:
        return by_loop(right.mT, left.mT, ends).mT
    if right.dim() == 2:
        return torch.stack([left[:, part] @ right[part] for part in parts])
    rest = left.new_zeros(len(left) - bounds[-1], right.shape[2])
    return torch.cat([*(left[part] @ matrix for part, matrix in zip(parts, right, strict=True)), rest])


@pytest.mark.parametrize("flipped", [False, True])
def test_odd_sizes_in_every_form(every_width, threads, flipped):
    shapes = [(301, 270), (4, 270, 141), (4, 7, 19), (19, 301), (53, 301), (301, 133)]
    operands, ends = [torch.randn(shape) for shape in shapes], torch.tensor([3, 3, 280, 297], dtype=torch.int32)

    def ours(ends, *given):
        return [grouped_product(*given[i : i + 2], ends, [flipped] * 2) for i in (0, 2, 4)]

    def theirs(ends, *given):
        return [by_loop(*operands[i : i + 2], ends) for i in (0, 2, 4)]

    assert_as_eager(ours, ends, *(x.mT if flipped else x for x in operands), reference=theirs, **CLOSE)


def test_gradients_stay_native():
    args = torch.randn(64, 24), torch.randn(3, 40, 24), torch.tensor([9, 9, 64], dtype=torch.int32)
    ours = with_gradients(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends))
    assert_as_eager(ours, *args, reference=with_gradients(lambda x, w, ends: by_loop(x, w.mT, ends)), **CLOSE)
    schedule = Compiled(record(ours, *args)).stages["schedule"]
    assert "multiply_depth" in schedule and "grouped_product" not in schedule
