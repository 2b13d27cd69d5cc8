"""Each family of kernels against eager PyTorch, in every vector width."""

import math

import pytest
import torch
import torch.nn.functional as F
from tracing import Compiled, assert_as_eager, record, traced, with_gradients

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.5,
    88.7,
    89.0,
    -87.0,
    -200.0,
    65504.0,
    65520.0,
    3e38,
    math.inf,
    -math.inf,
    math.nan,
]


def numbers(count=4001):
    return torch.cat([torch.randn(count) * 10 ** torch.linspace(-9, 2, count), torch.tensor(SPECIAL)])


def calls_in(function, *args):
    schedule = Compiled(record(function, *args)).stages["schedule"]
    return [line for line in schedule.splitlines() if "= call" in line]


def test_functions_are_accurate_to_a_few_bits(every_width):
    names = "exp expm1 log log1p tanh erf sigmoid sqrt rsqrt floor ceil round trunc abs sign".split()  # noqa: SIM905
    tiny = 10 ** torch.linspace(-45, -9, 500)
    x = torch.cat([tiny, -tiny, torch.linspace(-180, 89, 3001), 10 ** torch.linspace(2, 38.5, 200), numbers()])
    for name, ours in zip(names, traced(lambda x: [getattr(x, each)() for each in names], x), strict=True):
        exact = x.sigmoid() if name == "sigmoid" else getattr(x.double(), name)().float()  # Torch's overflows to 0.
        torch.testing.assert_close(
            ours, exact, rtol=6e-7, atol=1.5e-45, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}"
        )


def test_conversions_round_exactly_as_torch_does(every_width):
    def convert(x, small):
        halves = [x.half(), x.bfloat16(), x.half().float() * 2, x[7].half(), x.bool(), x.double()]
        return [*halves, *(small.to(dtype).float() for dtype in (torch.int8, torch.int16, torch.int32, torch.int64))]

    assert_as_eager(convert, numbers(), torch.randn(37) * 30, rtol=0, atol=0)
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    assert_as_eager(lambda x: x.float(), every_half, rtol=0, atol=0)


def test_integer_arithmetic(every_width):
    def arithmetic(a, b):
        quotients = [a // b, a % b, torch.div(a, b, rounding_mode="trunc")]
        return [*quotients, a * b - a, a.max(), a.argmin(), (a > b).sum(), torch.where(a < 0, a, b), (a != b).all()]

    a, b = torch.randint(-(2**40), 2**40, (45,)), torch.randint(1, 9, (45,)) * torch.tensor([1, -1, 1]).repeat(15)
    assert_as_eager(lambda a, b: arithmetic(a, b) + arithmetic(a.int(), b.int()), a, b)


def test_products_of_many_shapes_on_two_threads(every_width):
    shapes = [(1, 70, 33), (2, 3, 5), (13, 2100, 37), (150, 19, 301), (97, 130, 1), (64, 64, 64)]
    args = [x for m, k, n in shapes for x in (torch.randn(m, k), torch.randn(n, k) / k**0.5)]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_as_eager(with_gradients(lambda *xs: list(map(F.linear, xs[::2], xs[1::2]))), *args, **CLOSE)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("channels", "size", "settings"),
    [
        ((3, 20), 7, {"stride": 2, "padding": 3}),
        ((19, 9), 3, {"padding": 2, "dilation": 2}),
        ((12, 12), 3, {"padding": 1, "groups": 12}),
        ((40, 48), 3, {"padding": 1}),
    ],
)
def test_convolutions(channels, size, settings):
    weight = torch.randn(channels[1], channels[0] // settings.get("groups", 1), size, size) / size / channels[0]
    function = with_gradients(lambda x, w, b: F.max_pool2d(F.conv2d(x, w, b, **settings).relu(), 3, 2, 1))
    args = torch.randn(2, channels[0], 15, 18), weight, torch.randn(channels[1])
    assert_as_eager(function, *args, **CLOSE)
    assert not [line for line in calls_in(function, *args) if "once" not in line]


def test_long_sums_keep_their_precision():
    x = torch.rand(1_000_003) + 1
    ours = traced(lambda x: [x.sum(), x[3:].view(-1, 4).sum(0), x.var()], x)
    exact = [x.double().sum(), x.double()[3:].view(-1, 4).sum(0), x.double().var()]
    torch.testing.assert_close(ours, [value.float() for value in exact], rtol=1e-6, atol=0)


def test_arguments_are_all_read_before_any_is_changed():
    def shuffle(a, b, c):
        old = a.clone()
        a.copy_(b.T)
        b.copy_(old @ old)
        c.copy_(c.T + c.flip(0))
        return old

    assert_as_eager(shuffle, *torch.randn(3, 24, 24), **CLOSE)


def test_ops_without_a_kernel_run_on_torchs():
    def function(x):
        return torch.fft.rfft(x.lgamma().tanh()) * 2, (x.kthvalue(2, 0).values @ x.T).exp()

    x = torch.randn(5, 8) / 3
    assert_as_eager(function, x, **CLOSE)
    assert any("lgamma" in line for line in calls_in(function, x))


@pytest.mark.parametrize(("alpha", "beta"), [(0, 0.5), (1.5, 0), (0, 0)])
def test_a_term_with_a_factor_of_zero_treats_nan_as_eager_does(alpha, beta):
    def terms(v, m):
        factors = {"alpha": alpha, "beta": beta}
        return torch.addmv(v, m, v, **factors), torch.addr(m, v, v, **factors), torch.addmm(m, m, m, **factors)

    v, m = torch.randn(5), torch.randn(5, 5)
    v[1] = m[0, 0] = math.nan
    assert_as_eager(terms, v, m, **CLOSE)
