"""Ops whose rules have paths that the op table's small samples do not take. None may leave native code."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from tracing import Compiled, listed, record, with_gradients

from abele import backends
from abele.backends.native import emit
from abele.ir import RANDOM_KEY

ODD = torch.tensor([0.0, -0.0, 1, -1, 0.5, -2, 3, 2.5, 1e-40, 3e38, -3e38, math.inf, -math.inf, math.nan])


@pytest.fixture(autouse=True)
def shared(threads, monkeypatch):
    monkeypatch.setattr(emit, "_WORTH_THREADS", 0)
    threads(3)


def results_of(routine, args, backend=None):
    state = {slot: torch.zeros(spec.shape, dtype=spec.dtype) for slot, spec in routine.specs.items()}
    state |= {f"x{i}": x.clone(memory_format=torch.contiguous_format) for i, x in enumerate(args)}
    compiled = Compiled(routine, backend=backend).bind(state | {RANDOM_KEY: torch.tensor([-5, 3])})
    compiled.run({}, 1)
    assert backend or not [(part.name, part.reason) for part in compiled.executable().departures]
    return [state[slot] for slot in routine.writes if slot.startswith("y")]


def natively(function, *args):
    return results_of(record(function, *args), args)


def check(function, *args, rtol=0, atol=0):
    ours = natively(function, *args)
    torch.testing.assert_close(ours, listed(function(*args)), rtol=rtol, atol=atol, equal_nan=True)


def signed_sizes(count, least, most):
    return 10 ** torch.empty(count).uniform_(least, most) * torch.randn(count).sign()


def test_functions_are_accurate_at_any_size(every_width):
    names = "sin cos tan atan asin acos sinh cosh asinh acosh atanh log2 log10 exp2".split()  # noqa: SIM905
    near_zeros = (torch.randint(2**27, (3000,)) >> torch.randint(27, (3000,))).double() * (math.pi / 2)
    x = torch.cat([signed_sizes(9000, -45, 38.5), signed_sizes(9000, -2, 2.5), near_zeros.float(), ODD])
    for name, ours in zip(names, natively(lambda x: [getattr(x, each)() for each in names], x), strict=True):
        exact = getattr(x.double(), name)().float()
        torch.testing.assert_close(ours, exact, rtol=4e-7, atol=1.5e-45, equal_nan=True, msg=lambda m, n=name: n + m)


def test_functions_of_two_numbers(every_width):
    x, y = (torch.cat([signed_sizes(4000, -8, 8), odd]) for odd in torch.cartesian_prod(ODD, ODD).T)
    y[:1000], y[1000:2000] = torch.randint(-9, 9, (1000,)), torch.randn(1000) * 4

    def functions(x, y):
        return x**y, x**5, torch.atan2(x, y), torch.fmod(x, y), x % y

    exact = [value.float() for value in functions(x.double(), y.double())]
    for ours, theirs, rtol in zip(natively(functions, x, y), exact, (1.2e-7, 1.2e-7, 4e-7, 0, 0), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=1.5e-45 * bool(rtol), equal_nan=True)


def test_whole_powers_and_logarithms_are_exact():
    bases, powers = torch.cartesian_prod(torch.arange(2.0, 11), torch.arange(8.0)).T
    expected = (bases.long() ** powers.long()).float()
    ours = natively(lambda b, p: [b**p, (2**p).log2(), (10**p).log10()], bases, powers)
    torch.testing.assert_close(ours, [expected, powers, powers], rtol=0, atol=0)


def test_running_totals(every_width):
    def totals(x, long):
        sums = [x.cumsum(axis) for axis in range(3)] + [x.mT.cumsum(1), (x > 0).cumsum(1), long.cumsum(0)]
        return [*sums, (x / 9 + 1).cumprod(1), x.logcumsumexp(1), *x.round().cummax(1), *x.round().cummin(2)]

    check(totals, torch.randn(3, 70, 83), torch.rand(300_001), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("length", [1, 32, 33, 65, 3001])
def test_sorting_and_selecting_agree_with_torch_on_ties(length):
    floats = torch.where(torch.rand(131, length) < 0.2, ODD[torch.randint(len(ODD), (131, length))], 0)
    floats = torch.where(torch.rand(131, length) < 0.7, torch.randn(131, length).mul(9).round() / 7, floats)
    integers = torch.randint(-5, 5, (131, length)) << torch.randint(60, (131, 1))

    def ranks(x, n):
        orders = [x.sort(stable=True), x.T.sort(dim=0, descending=True, stable=True), n.sort(stable=True)]
        orders += [x.sort(descending=True), n.flatten().sort(), n.flatten().sort(descending=True), (x > 0).sort()]
        few, many = min(4, length), length // 2 + 1
        chosen = [x.topk(few), x.bfloat16().topk(many, largest=False), n.topk(many, sorted=False), x.double().topk(1)]
        return [part for pair in (*orders, *chosen) for part in pair]

    check(ranks, floats, integers)


def test_routing_among_experts():
    def route(logits, x):
        weights, experts = logits.softmax(-1).topk(3)
        experts, order = experts.flatten().sort()
        ends = torch.histc(experts.float(), bins=23, min=0, max=22).cumsum(0, dtype=torch.int32)
        starts = torch.searchsorted(experts, torch.arange(23))
        return x[order // 3] * weights.flatten()[order, None], ends, starts, order.argsort()

    check(with_gradients(route), torch.randn(150, 23), torch.randn(150, 9), rtol=1e-5, atol=1e-5)


DRAWS = {
    "integers": lambda x: [
        *(torch.randint(-3, span, (700,)) for span in (7, 2**28 - 4, 2**28 - 3, 2**61 + 12345)),
        *(torch.randint_like(x, 100), x.to(torch.uint8).random_(3, 256), torch.randperm(1000), torch.randperm(1)),
    ],
    "uniform": lambda x: [
        *(x.clone().uniform_(-2, 3), torch.rand_like(x.double()), torch.rand(9000, dtype=torch.bfloat16)),
        *(torch.bernoulli(x), x.bool().bernoulli_(x[0].double()), x.clone().exponential_(2), x.half().exponential_()),
    ],
    "normal": lambda x: [
        *(torch.randn(count) for count in (1, 6, 15, 16, 17, 640)),
        *(torch.randn_like(x.T), x.clone().normal_(3, 2), torch.normal(x, x[0]), torch.randn_like(x.double())),
        torch.randn_like(x.half()),
    ],
    "classes": lambda x: [torch.multinomial(x, 1), torch.multinomial(x, 5), torch.multinomial(x[0].half(), 1)],
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_ops_draw_what_torch_draws(name):
    x = torch.rand(37, 41)
    routine = record(DRAWS[name], x)
    torch.testing.assert_close(results_of(routine, [x]), results_of(routine, [x], backends.replaying()))


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda x: torch.bernoulli(x), "probabilities"),
        (lambda x: torch.normal(x, x), "std >= 0"),
        (lambda x: torch.multinomial(x, 1), "element < 0"),
        (lambda x: torch.multinomial(x * 0, 1), "sum of probabilities"),
        (lambda x: x.masked_scatter(x < 9, x[:2]), "number of ones in mask"),
    ],
)
def test_bad_values_are_errors(function, phrase):
    with pytest.raises(RuntimeError, match=phrase):
        natively(function, torch.tensor([0.5, -0.25, 0.75]))


def resizing(rng, x):
    mode = rng.choice(["nearest", "nearest-exact", "area", "bilinear", "bilinear", "bicubic", "bicubic"])
    blends = {"align_corners": rng.random() < 0.5, "antialias": rng.random() < 0.3} if mode.startswith("bi") else {}
    sizes = {"size": (rng.randint(1, 90), rng.randint(1, 90))}, {"scale_factor": rng.choice([0.3, 1.7, 2, 3])}
    return F.interpolate(x, mode=mode, **blends, **rng.choice(sizes))


def pooling(rng, x):
    size, stride, ceil = rng.randint(2, 9), rng.randint(1, 4), rng.random() < 0.5
    padding = rng.randint(0, size // 2)
    return rng.choice(
        [
            lambda: F.avg_pool2d(x, size, stride, padding, ceil, rng.random() < 0.5, rng.choice([None, None, 5])),
            lambda: F.max_pool2d(x.round() + x - x.detach(), size, stride, padding, rng.randint(1, 2), ceil),
            lambda: F.adaptive_max_pool2d(x, (size, stride * 9)),
            lambda: F.avg_pool3d(x, (1, size, size), stride, (0, padding, 0), ceil),
        ]
    )()


def copying(rng, x):
    margins, window = [rng.randint(-3, 9) for _ in range(4)], [rng.randint(1, 4) for _ in range(4)]
    return rng.choice(
        [
            lambda: x.roll(margins[:3], (2, -1, 2)),
            lambda: F.pad(x, margins, rng.choice(["reflect", "replicate"])),
            lambda: F.fold(F.unfold(x, *window).tanh(), x.shape[2:], *window),
            lambda: x.unfold(2, window[0] + 3, window[1]),
        ]
    )()


def sampling(rng, x):
    grid = F.affine_grid(x[:, 0, :2, :3], [len(x), 1, 5, 9], align_corners=True)
    mode, padding = rng.choice(["bilinear", "nearest", "bicubic"]), rng.choice(["zeros", "border", "reflection"])
    return F.grid_sample(x, grid, mode, padding, align_corners=rng.random() < 0.5)


@pytest.mark.parametrize(("kind", "count"), [(resizing, 10), (pooling, 6), (copying, 6), (sampling, 3)])
def test_random_settings_of_image_ops(kind, count):
    def function(*images):
        rng = random.Random(1)
        return [kind(rng, x) for x in images]

    images = [torch.randn(2, (3, 11)[i % 2], 19 + i, 37 - i) for i in range(count)]
    function = with_gradients(function)
    for ours, theirs in zip(natively(function, *images), function(*images), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-5 * float(theirs.abs().max()))


def test_writing_through_a_mask():
    def function(x, rows):
        y = x.clone()
        y[x > 1], y[:, x[0, :, 0] > 0] = 0.5, rows[0]
        return y, x.masked_scatter((x[..., :1] > 0).expand_as(x), rows), x.index_fill(1, torch.tensor([-1, 2]), 3)

    check(function, torch.randn(4, 7, 19), torch.randn(28, 19))


def test_rotations_by_complex_numbers():
    def rotate(x, angles, table, start):
        turns = torch.polar(torch.ones_like(angles), angles) * table[start + torch.arange(5)]
        return torch.view_as_real(torch.view_as_complex(x.view(2, 5, 3, 9, 2)) * turns[:, None] * 2).flatten(3)

    args = torch.randn(2, 5, 3, 18), torch.randn(5, 9), torch.randn(8, 9, dtype=torch.complex64), torch.tensor(2)
    check(lambda x, *rest: with_gradients(lambda x: rotate(x, *rest))(x), *args, rtol=1e-5, atol=1e-5)


def test_repeats_of_a_known_total():
    check(lambda x, n: x.repeat_interleave(n, 0, output_size=9), torch.randn(6, 3), torch.tensor([0, 2, 0, 6, 1, 0]))
    with pytest.raises(RuntimeError, match="must add up"):
        natively(lambda n: torch.repeat_interleave(n, output_size=4), torch.tensor([2, 3]))


def test_small_integers_wrap():
    def function(a, b):
        return a + b, a * 3 - b, a > 200, ~a >> 2, a << 3, b.abs(), b.clamp(-3, 9), a.maximum(a.flip(0)), a / 255

    check(function, torch.arange(256).to(torch.uint8), torch.randperm(256).to(torch.int8), rtol=1e-7)
