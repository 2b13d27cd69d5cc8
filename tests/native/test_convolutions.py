"""Convolutions that are large enough for Winograd's method, against float64."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tracing import Compiled, record, traced, with_gradients


@settings(max_examples=5)
@given(st.integers(17, 22), st.integers(19, 23), st.tuples(st.integers(0, 2), st.integers(0, 2)), st.booleans())
def test_values_and_gradients_are_as_exact_as_a_direct_convolution(height, width, padding, transposed):
    x, weight = torch.randn(3, 50, height, width), torch.randn(*(50, 53)[:: 1 if transposed else -1], 3, 3)
    function = with_gradients(lambda *args: (F.conv_transpose2d if transposed else F.conv2d)(*args, padding=padding))
    assert Compiled(record(function, x, weight)).stages["schedule"].count("loops [4, 4, ") >= 3
    exact = function(x.double(), weight.double())
    for ours, direct, right in zip(traced(function, x, weight), function(x, weight), exact, strict=True):
        assert (ours - right).norm() < 4 * (direct - right).norm()
