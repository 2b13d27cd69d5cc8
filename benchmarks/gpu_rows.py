"""One row on a GPU: Abele beside eager PyTorch, and `torch.compile` with CUDA graphs."""

import os
import statistics
import time
from unittest import mock

import torch
from contenders import WithLoss, with_poptorch
from rows import LEARNING_RATE, ROWS, WEIGHT_DECAY

PEERS = ("eager", "compile")
ROUNDS, TURN_SECONDS = 3, 0.1


def with_torch(row, device, compiled):
    """The peers' data is already on the device, while Abele takes its own from the host in each call."""
    model = row.model().to(device)
    batches = [[tensor.to(device) for tensor in batch] for batch in row.micro_batches()]
    forward = WithLoss(model) if row.training else model
    forward = torch.compile(forward, mode="reduce-overhead") if compiled else forward
    if not row.training:
        return torch.no_grad()(lambda: forward(*batches[0][:-1]).cpu())
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=row.eps, weight_decay=WEIGHT_DECAY, fused=True)

    def call():
        for batch in batches:
            optimizer.zero_grad()
            if compiled:
                torch.compiler.cudagraph_mark_step_begin()
            loss = forward(*batch)
            loss.backward()
            optimizer.step()
        return loss.detach().cpu()  # The copy waits for the updates too.

    return call


def _turn(call):
    times, end = [], time.perf_counter() + TURN_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def race(name, device):
    """Each contender's median seconds for a step, once all have been seen to compute the same."""
    row = ROWS[name]
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32 = False  # So that the peers compute in float32 too.
    with mock.patch.dict(os.environ, ABELE_DEVICE=device):
        calls = {"abele": with_poptorch(row, None, "native")}
        calls |= {peer: with_torch(row, device, peer == "compile") for peer in PEERS}
        results = {each: call().float() for each, call in calls.items()}
        tolerance = 0.2 if row.dropout else 2e-2 if row.half else 2e-3
        torch.testing.assert_close(results, dict.fromkeys(results, results["eager"]), rtol=tolerance, atol=tolerance)
        times = {each: [] for each in calls}
        for _ in range(1 + ROUNDS):
            for each, call in calls.items():
                times[each].append(_turn(call))
    # The first turn captures the graphs.
    return {each: statistics.median(sum(turns[1:], [])) / row.iterations for each, turns in times.items()}
