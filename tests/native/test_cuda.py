"""The GPU backend. Without a GPU its segments still compile and run, on the CPU and with no CUDA graph."""

import torch
import torch.nn.functional as F
from tracing import Compiled, record

from abele.backends import cuda, replay
from abele.ir import RANDOM_KEY
from abele.ops.host import check


def test_segments_around_a_host_call_agree_with_replay():
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

    def step(x, total):
        y = F.dropout(x, 0.4)
        check(y.isfinite().all(), "not finite")
        return total.add_(y).sort().values * 2

    routine, x = record(step, torch.zeros(50), torch.zeros(50)), torch.randn(3, 50)
    results = []
    for backend, where in ((replay.BACKEND, torch.device("cpu")), (cuda.BACKEND, device)):
        executable = Compiled(routine, ["x0", "y0"], backend=backend, device=where)
        state = {"x1": torch.zeros(50, device=where), RANDOM_KEY: torch.tensor([-7, 0], device=where)}
        y = torch.zeros(3, 50, device=where)
        executable.bind(state).run({"x0": x.to(where), "y0": y}, 3)
        results.append([y, *state.values()])
    torch.testing.assert_close(*results, check_device=False)


def test_tensors_that_trade_places_are_read_before_they_are_written():
    def step(first, second):
        before = first.clone()
        first.copy_(second)
        second.copy_(before)
        return before

    state = {"x0": torch.zeros(3), "x1": torch.ones(3), "y0": torch.ones(3)}
    Compiled(record(step, state["x0"], state["x1"]), backend=cuda.BACKEND).bind(state).run({}, 1)
    assert [tensor.tolist() for tensor in state.values()] == [[1] * 3, [0] * 3, [0] * 3]
