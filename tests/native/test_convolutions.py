"""Convolutions that have methods of their own, against PyTorch's."""

import os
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


@st.composite
def depthwise_layers(draw):
    """The sides of a line or an image, the filters, and the convolution. Some lines are longer than a task's."""
    channels, stride, dilation = draw(st.sampled_from([8, 19, 40, 100])), *(draw(st.integers(1, 3)) for _ in "ab")
    taps = draw(st.sampled_from([(3, 3), (5, 5), (1, 1), (2, 7), (4,), (31,)]))
    padding = [draw(st.integers(0, count * dilation)) for count in taps]
    spare = [draw(st.sampled_from([0, 4, 13, 45, 270])) for _ in taps]
    sides = [
        count * dilation + 4 + min(more, 45 if sum(spare) > 300 else 270)
        for count, more in zip(taps, spare, strict=True)
    ]
    margins = [draw(st.integers(0, 2)) for _ in 2 * taps] if draw(st.booleans()) else []

    def convolve(x, filters):
        padded = F.pad(x, margins) if margins else x
        return (F.conv1d, F.conv2d)[len(taps) - 1](padded, filters, None, stride, padding, dilation, channels)

    return sides, torch.randn(channels, 1, *taps), convolve


def assert_near_float64(function, *args):
    for ours, right in zip(traced(function, *args), function(*(x.double() for x in args)), strict=True):
        assert (ours - right).abs().max() <= 1e-5 * right.abs().max()


EXAMPLES = int(os.environ.get("RANDOM_PROGRAMS", 5))


@settings(max_examples=EXAMPLES, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(depthwise_layers())
def test_depthwise(every_width, layer):
    sides, filters, convolve = layer
    args = torch.randn(2, len(filters), *sides), filters
    assert "depthwise_filters" in Compiled(record(with_gradients(convolve), *args)).stages["schedule"]
    assert_near_float64(with_gradients(convolve), *args)


@settings(max_examples=EXAMPLES, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(depthwise_layers(), st.integers(1, 2), st.sampled_from([5, 24]))
def test_a_depthwise_convolution_makes_the_product_before_it(every_width, layer, batch, depth):
    sides, filters, convolve = layer
    weight, bias = torch.randn(len(filters), depth, *[1] * len(sides)), torch.randn(len(filters))

    def block(x):
        wide = (F.conv1d, F.conv2d)[len(sides) - 1](x, weight.to(x.dtype), bias.to(x.dtype))
        return [convolve(F.silu(wide + x[:, :1]), filters.to(x.dtype)).relu()]

    x = torch.randn(batch, depth, *sides)
    assert "depthwise_of_product" in Compiled(record(block, x)).stages["schedule"]
    assert_near_float64(block, x)


@pytest.mark.parametrize(("stride", "padding", "more"), [(1, 2, 0), (2, 1, 1), (3, 0, 2)])
def test_transposed_depthwise(stride, padding, more):
    function = with_gradients(lambda x, weight: F.conv_transpose2d(x, weight, None, stride, padding, more, 20))
    assert_near_float64(function, torch.randn(2, 20, 9, 6), torch.randn(20, 1, 4, 3))


@pytest.mark.parametrize("also", ["returned", "added", "its input is changed"])
def test_a_product_with_another_use_is_right_beside_a_depthwise_convolution(also):
    weight, filters = torch.randn(24, 24, 1, 1), torch.randn(24, 1, 3, 3)

    def block(x):
        wide = F.conv2d(x, weight).relu()
        x[:, :, 1] = 0 if also == "its input is changed" else x[:, :, 1]
        y = F.conv2d(wide, filters, padding=1, groups=24)
        return [y, wide] if also == "returned" else [y + wide] if also == "added" else [y]

    assert_as_eager(block, torch.randn(1, 24, 9, 11), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradients_of_wide_layers(stride):
    function = with_gradients(lambda x, weight: F.conv2d(x, weight, None, stride, 1))
    assert_as_eager(function, torch.randn(2, 130, 7, 6), torch.randn(260, 130, 3, 3) / 9, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("sides", "patch"), [((23,), (5,)), ((16, 19), (8, 3)), ((4, 5, 6), (2, 2, 3))])
def test_windows_that_lie_side_by_side(sides, patch):
    def function(x, weight):
        options = (None, patch, [0] * len(patch), [1] * len(patch))
        y = torch.convolution(x, weight, *options, False, [0] * len(patch), 1)
        return torch.convolution(y, weight, *options, True, [1] * len(patch), 1)

    args = torch.randn(2, 3, *sides), torch.randn(7, 3, *patch)
    assert not Compiled(record(with_gradients(function), *args)).executable().departures
    assert_near_float64(with_gradients(function), *args)
