"""Performance counters are readings of the clock. The tests compare the order of readings, never their size."""

import time

import pytest
import torch

import poptorch

MOMENTS = ("input", "input_complete", "output", "output_complete")


class Pair(torch.nn.Linear):
    def forward(self, x, y):
        guess = super().forward(x)
        return guess, guess + 1, torch.nn.functional.mse_loss(guess, y)


def latencies(run):
    return run.getHostIpuLatency(), run.getComputeLatency(), run.getIpuHostLatency(), run.getLatency()


@pytest.mark.parametrize(("replicas", "accumulation"), [(1, 1), (2, 3)])
@pytest.mark.parametrize(("mode", "period"), [("All", None), ("Final", None), ("Sum", None), ("EveryN", 2)])
def test_there_is_a_time_for_each_value_that_moves(backend, mode, period, replicas, accumulation):
    options = poptorch.Options().deviceIterations(4).replicationFactor(replicas)
    options.outputMode(poptorch.OutputMode[mode], period).Training.gradientAccumulation(accumulation)
    run, batches = poptorch.trainingModel(Pair(2, 2), options), 4 * replicas * accumulation
    before = time.perf_counter()
    rows = len(run(torch.ones(batches, 2), torch.ones(batches, 2))[0])
    after, counters = time.perf_counter(), run.getPerfCounters()
    sizes = [[len(times) for times in counters[moment]] for moment in MOMENTS]
    assert sizes == [[batches] * 2] * 2 + [[rows] * 3] * 2
    assert all(before < each < after for lists in counters.values() for times in lists for each in times)
    assert all(0 <= least <= mean <= most and most > 0 for least, most, mean in latencies(run))
    if mode == "Final" and replicas == 1:
        assert run.getLatency() == (counters["output_complete"][0][0] - counters["input"][0][0],) * 3


def test_each_micro_batch_is_timed_around_its_own_work(backend):
    seen = []

    class Watched(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.note = poptorch.CPU(lambda x: seen.append(time.perf_counter()) or x, "note")

        def forward(self, x):
            return self.note(x + 1) * 2

    run = poptorch.inferenceModel(Watched(), poptorch.Options().deviceIterations(5))
    run(torch.ones(5))
    counters = run.getPerfCounters()
    asked, given, computed, delivered = (counters[moment][0] for moment in MOMENTS)
    order = [each for row in zip(asked, given, seen[-5:], computed, delivered, strict=True) for each in row]
    assert order == sorted(order)


def test_a_long_call_on_several_threads_is_timed_throughout(threads):
    run = poptorch.trainingModel(
        Pair(256, 256), poptorch.Options().deviceIterations(300).outputMode(poptorch.OutputMode.All)
    )
    x = torch.randn(300 * 32, 256)
    run(x, x)
    before = time.perf_counter()
    run(x, x)
    counters = run.getPerfCounters()
    rows = zip(*(counters[moment][0] for moment in MOMENTS), strict=True)
    order = [before, *(each for row in rows for each in row), time.perf_counter()]
    assert len(order) == 1202 and order == sorted(order)


def test_a_call_that_failed_has_no_times(backend):
    run = poptorch.inferenceModel(lambda x, i: x[i])
    run(torch.ones(2), torch.tensor([1]))
    with pytest.raises(IndexError):
        run(torch.ones(2), torch.tensor([2]))
    assert run.getPerfCounters() == {moment: [[]] for moment in MOMENTS}
