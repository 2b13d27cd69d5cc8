"""Convolutions that have methods of their own, against PyTorch's."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tracing import Compiled, assert_as_eager, record, traced, with_gradients

from abele.backends.native.lowering import large_tiles


@mock.patch.object(large_tiles, "pays", lambda *_: False)
@settings(max_examples=5)
@given(st.integers(17, 22), st.integers(19, 23), st.tuples(st.integers(0, 2), st.integers(0, 2)), st.booleans())
def test_winograd_is_as_exact_as_a_direct_convolution(height, width, padding, transposed):
    x, weight = torch.randn(3, 50, height, width), torch.randn(*(50, 53)[:: 1 if transposed else -1], 3, 3)
    function = with_gradients(lambda *args: (F.conv_transpose2d if transposed else F.conv2d)(*args, padding=padding))
    assert Compiled(record(function, x, weight)).stages["schedule"].count("loops [4, 4, ") >= 3
    exact = function(x.double(), weight.double())
    for ours, direct, right in zip(traced(function, x, weight), function(x, weight), exact, strict=True):
        assert (ours - right).norm() < 4 * (direct - right).norm()


@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(*[st.sampled_from([16, 21, 48, 70])] * 2, st.integers(27, 34), st.tuples(st.integers(0, 2), st.integers(0, 2)))
def test_large_tiles_with_the_work_that_follows(every_width, inputs, outputs, side, padding):
    def block(x, weight, bias):
        y = F.conv2d(x, weight, bias, padding=padding)
        return (y + x[:, :1, :1, :1]).tanh() * y

    args = torch.randn(3, inputs, side, 29), torch.randn(outputs, inputs, 3, 3) / 20, torch.randn(outputs)
    function = with_gradients(block)
    assert Compiled(record(function, *args)).stages["schedule"].count("= winograd<") == 2
    for ours, right in zip(traced(function, *args), function(*(x.double() for x in args)), strict=True):
        assert (ours - right).norm() < 4e-6 * right.norm()


def test_in_large_tiles_a_result_depends_on_its_own_window_alone():
    x, weight = torch.randn(2, 32, 40, 40), torch.rand(32, 32, 3, 3)
    x *= F.interpolate(torch.rand(2, 1, 8, 8), 40) < 0.5
    x[0, 3, 9, 9], x[0, 5, 20, 31], x[1, 0, 0, 0], x[1, 7, 30, 30] = torch.nan, torch.inf, 1e30, 1e37

    def convolve(x, weight):
        return [F.conv2d(x, weight, padding=1)]

    assert "winograd<" in Compiled(record(convolve, x, weight)).stages["schedule"]
    (ours,), (right,) = traced(convolve, x, weight), convolve(x.double(), weight.double())
    assert torch.equal(ours == 0, right == 0)
    torch.testing.assert_close(ours, right.float(), rtol=1e-3, atol=1e-4, equal_nan=True)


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
