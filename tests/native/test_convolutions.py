"""Convolutions that have methods of their own, against PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tracing import Compiled, assert_as_eager, record, traced, with_gradients


@settings(max_examples=5)
@given(st.integers(17, 22), st.integers(19, 23), st.tuples(st.integers(0, 2), st.integers(0, 2)), st.booleans())
def test_winograd_is_as_exact_as_a_direct_convolution(height, width, padding, transposed):
    x, weight = torch.randn(3, 50, height, width), torch.randn(*(50, 53)[:: 1 if transposed else -1], 3, 3)
    function = with_gradients(lambda *args: (F.conv_transpose2d if transposed else F.conv2d)(*args, padding=padding))
    assert Compiled(record(function, x, weight)).stages["schedule"].count("loops [4, 4, ") >= 3
    exact = function(x.double(), weight.double())
    for ours, direct, right in zip(traced(function, x, weight), function(x, weight), exact, strict=True):
        assert (ours - right).norm() < 4 * (direct - right).norm()


@settings(max_examples=8)
@given(
    st.sampled_from([8, 19, 40]),
    st.tuples(st.integers(9, 45), st.integers(9, 45)),
    st.sampled_from([(3, 3), (5, 5), (7, 7), (2, 9)]),
    st.integers(1, 2),
    st.integers(0, 3),
)
def test_depthwise(channels, sides, taps, stride, padding):
    function = with_gradients(lambda x, weight: F.conv2d(x, weight, None, stride, padding, groups=channels))
    args = torch.randn(2, channels, *sides), torch.randn(channels, 1, *taps)
    assert "depthwise_filters" in Compiled(record(function, *args)).stages["schedule"]
    assert_as_eager(function, *args, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradients_of_wide_layers(stride):
    function = with_gradients(lambda x, weight: F.conv2d(x, weight, None, stride, 1))
    assert_as_eager(function, torch.randn(2, 130, 7, 6), torch.randn(260, 130, 3, 3) / 9, rtol=1e-4, atol=1e-3)
