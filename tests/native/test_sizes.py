"""Each path that only some sizes take, on several threads. Every test also shows that its path was taken."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tracing import Compiled, listed, record, with_gradients

from abele.backends import pages
from abele.backends.native import emit, target, tiling
from abele.backends.native.lowering import products, winograd

TEAMS = (2, 3, 16)


@pytest.fixture
def check(threads, monkeypatch):
    """Compares with eager PyTorch in float64. Every team of threads must give the same bits as one thread."""
    monkeypatch.setattr(emit, "_WORTH_THREADS", 0)  # So that short programs are shared, whatever the vectors' width.

    def run(function, *args, frozen=(), shared=True, tolerance=1e-5):
        routine = record(function, *args)
        executable = Compiled(routine, frozen=[f"x{position}" for position in frozen])
        assert most_parts(executable) or not shared, "no kernel is shared among threads"
        results, state = [], executable.state
        for team in (1, *TEAMS):
            threads(team)
            for slot, tensor in state.items():
                tensor.copy_(args[int(slot[1:])] if slot[0] == "x" else torch.tensor(77))
            executable.refresh()
            executable.run({}, 1), executable.run({}, 1)
            results.append([state[slot].clone() for slot in routine.writes])
            torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0)
        threads(1)
        exact = listed(function(*(x.double() if x.is_floating_point() else x for x in args)))
        for ours, theirs in zip(results[0], exact, strict=True):
            torch.testing.assert_close(ours.to(theirs), theirs, rtol=0, atol=tolerance * float(theirs.abs().max()))
        return executable

    return run


def most_parts(executable):
    """Into how many parts a thread cuts its share of a kernel, at most. With several, threads help each other."""
    laid_out = executable.executable()._laid_out
    return max((laid_out.rows[row][4] for row, kernel in laid_out.kernels.items() if not kernel.frozen), default=0)


def calls(executable):
    return re.findall(r"^(?!once).* = call aten\.(\w+)", executable.stages["schedule"], re.MULTILINE)


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize(
    ("shape", "padding", "frozen", "taken"),
    [
        ((1, 48, 13, 15), 1, True, True),
        ((2, 50, 10, 11), 0, True, True),
        ((1, 48, 10, 12), 1, True, False),
        ((3, 49, 19, 21), 1, False, True),
        ((3, 49, 13, 13), 1, False, False),
    ],
)
def test_winograd(check, shape, padding, frozen, taken):
    def convolve(x, weight, bias):
        return F.conv2d(x, weight, bias, padding=padding)

    args = torch.randn(shape), torch.randn(53, shape[1], 3, 3), torch.randn(53)
    with spy(winograd, "convolve") as transformed:
        executable = check(convolve if frozen else with_gradients(convolve), *args, frozen=(1, 2) * frozen)
    assert transformed.called == taken and not calls(executable)


@pytest.mark.parametrize("machine", [target.AVX512, target.AVX2, target.PORTABLE])
def test_tiles_at_the_edges_of_a_deep_product(check, monkeypatch, machine):
    monkeypatch.setattr(target, "host", lambda: machine)
    executable = check(torch.mm, torch.randn(71, 5003), torch.randn(5003, 163))
    code = executable.stages["C++"]
    assert len(set(re.findall(r"sum_tile\d+", code))) == 4, "whole tiles, short ones, narrow ones and the corner"
    assert int(re.search(r"k < 5003 .*; k \+= (\d+)", code)[1]) < 5003


@pytest.mark.parametrize(
    ("product", "shapes", "packed", "copied"),
    [
        (lambda a, b: a @ b, [(47, 1300), (1300, 128)], 0, 0),
        (lambda a, b: a @ b, [(60, 1300), (1300, 128)], 1, 0),
        (lambda a, b: a @ b.T, [(47, 1300), (128, 1300)], 1, 0),
        (lambda a, b: a.T @ b, [(1300, 300), (1300, 333)], 2, 0),
        (lambda a, b: a @ b, [(203, 1301), (1301, 333)], 0, 1),
        (lambda a, b: a @ b.T, [(701, 1301), (333, 1301)], 0, 1),
        (lambda a, b: a.T @ b, [(1301, 203), (1301, 221)], 0, 2),
    ],
    ids=["in place", "read often", "across the lanes", "both with gaps", "rows", "columns", "both by tasks"],
)
def test_packing_ahead_and_within_tasks(check, monkeypatch, product, shapes, packed, copied):
    monkeypatch.setattr(target, "host", lambda: target.AVX2)
    with spy(tiling.Packer, "pack") as pack:
        code = check(product, *map(torch.randn, shapes)).stages["C++"]
    assert (pack.call_count, code.count("copy_panels<")) == (packed, copied)


def test_weights_that_are_packed_once_and_fetched_ahead(check):
    executable = check(F.linear, torch.randn(31, 777), torch.randn(275, 777), frozen=[1])
    assert "once: " in executable.stages["schedule"] and "__builtin_prefetch" in executable.stages["C++"]
    assert most_parts(executable) > 1


@pytest.mark.parametrize(("rows", "depth"), [(1, 1027), (3, 1000), (25, 3100)])
def test_few_rows_stream_their_weights(check, every_width, rows, depth):
    weight = torch.randn(1075, depth) / depth**0.5
    assert "ahead += pace" in check(F.linear, torch.randn(rows, depth), weight, frozen=[1]).stages["C++"]


@pytest.mark.parametrize(("side", "taken"), [(33, True), (30, False)])
def test_a_long_sum_with_a_small_result_is_shared(check, side, taken):
    function = with_gradients(lambda x, weight: F.conv2d(x, weight, padding=1))
    with spy(products, "move_axis") as split:
        check(function, torch.randn(3, 2, side, side), torch.randn(9, 2, 3, 3))
    assert split.called == taken


@pytest.mark.parametrize(
    ("shape", "axes", "stages"),
    [
        ((601, 2048), [1], 1),
        ((601, 2053), [1], 3),
        ((128, 9001), [0], 1),
        ((131, 9001), [0], 3),
        ((70, 9, 2000), [0, 2], 2),
    ],
)
def test_reductions_in_stages(check, shape, axes, stages):
    schedule = check(lambda x: [x.sum(axes), x.amax(axes)], torch.randn(shape)).stages["schedule"]
    assert schedule.count("add over") == schedule.count("max over") == stages


def test_transposing_in_square_tiles(check):
    executable = check(lambda a, b: a.T * b, torch.randn(701, 515), torch.randn(515, 701))
    assert "load_tile(" in executable.stages["C++"]


LIMITS = {
    "float64 product": (lambda n: (lambda a, b: a.double() @ b.double(), (n, 16), (16, 32)), 32),
    "function of the C library": (lambda n: (torch.erfc, (n,)), 512),
    "phases of a stride": (lambda n: (lambda x, w: F.conv_transpose2d(x, w, stride=n), (1, 2, 3, 3), (2, 3, 6, 6)), 4),
}


@pytest.mark.parametrize("name", LIMITS)
def test_both_sides_of_a_limit_beyond_which_torch_takes_over(check, name):
    make, limit = LIMITS[name]
    for size in (limit, limit + 1):
        function, *shapes = make(size)
        assert bool(calls(check(function, *map(torch.randn, shapes), shared=False))) == (size > limit)


def test_threads_meet_around_scatters_checks_and_calls(check):
    def rounds(x, weight, source, sink):
        for _ in range(2):
            x = torch.special.i0e(torch.zeros_like(x).index_add(0, sink, (x @ weight)[source].tanh()))
        return x

    args = torch.randn(500, 40), torch.randn(40, 40) / 6, *torch.randint(500, (2, 3000))
    executable = check(with_gradients(rounds), *args, tolerance=1e-4)
    assert "special_i0e" in calls(executable) and "check:" in executable.stages["schedule"]


@pytest.mark.parametrize("team", TEAMS)
def test_a_failed_check_stops_every_thread(threads, team):
    def step(table, rows):
        return table.add_(1)[rows].tanh()

    threads(team)
    table, rows, results = torch.zeros(3000, 200), torch.randint(3000, (4, 2000)), torch.zeros(4, 2000, 200)
    executable = Compiled(record(step, table, rows[0]), streamed=["x1", "y0"])
    rows[2, 1234] = 3000
    with pytest.raises(IndexError):
        executable.bind({"x0": table}).run({"x1": rows, "y0": results}, 4)
    assert (table == 2).all() and most_parts(executable)
    torch.testing.assert_close(results[1], torch.full((2000, 200), 2.0).tanh())


def test_scratch_memory_on_huge_pages(check):
    executable = check(lambda x: x.softmax(0).softmax(1), torch.randn(700, 801))
    block = pages.allocate(size := executable.executable().memory["native scratch"])
    assert len(block) == size > 2**21 and not block.any()
    assert block.data_ptr() % 2**21 == 0 or not hasattr(pages.mmap, "MADV_HUGEPAGE")


def test_addresses_beyond_32_bits():
    def pick(x, rows):
        return x[rows], x.view(-1)[5 :: 2**30 + 1].clone(), x[-1].flip(0)

    # Only the pages that are touched take memory.
    x = pages.allocate(2**32 + 64).view(-1, 16)
    x[-1], x[2**27] = torch.arange(16), 9
    rows = torch.tensor([len(x) - 1, 2**27, -1, 0])
    expected = pick(x, rows)
    results = {f"y{position}": torch.empty_like(y) for position, y in enumerate(expected)}
    executable = Compiled(record(pick, x, rows))
    executable.bind({"x0": x, "x1": rows} | results).run({}, 1)
    torch.testing.assert_close(tuple(results.values()), expected)
    assert not calls(executable) and all(y.any() for y in expected)
