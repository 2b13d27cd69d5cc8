"""Grouped products against torch's own kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import poptorch

SHAPES = [((8, 4), (3, 4, 12)), ((3, 12, 4), (4, 8)), ((4, 8), (8, 12))]


@settings(max_examples=12)
@given(st.sampled_from(SHAPES), st.lists(st.sampled_from([0, 4, 8]), min_size=2, max_size=2), st.booleans())
def test_every_form_with_empty_groups(shapes, cuts, flipped):
    left, right = map(torch.randn, shapes)
    right, ends = right.mT.contiguous() if flipped else right, torch.tensor([*sorted(cuts), 8], dtype=torch.int32)

    def forward(left, right, ends):
        return torch._grouped_mm(left, right.mT if flipped else right, ends)

    assert_close(poptorch.inferenceModel(forward)(left, right, ends), forward(left, right, ends))


def test_offsets_out_of_order_are_an_error():
    runner = poptorch.inferenceModel(lambda x, w, ends: torch._grouped_mm(x, w, ends))
    with pytest.raises((IndexError, poptorch.Error), match="must rise from 0 to at most 8"):
        runner(torch.ones(8, 4), torch.ones(2, 4, 4), torch.tensor([5, 3], dtype=torch.int32))
