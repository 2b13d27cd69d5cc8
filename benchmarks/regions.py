"""How loops, writes to a buffer and host calls scale in native code. Times are medians."""

import functools
import os
import statistics
import tempfile
import time

import numpy as np
import onnx
import torch
from models import Looped
from torch import nn

import abele
import popart
import poptorch

TRIPS, TOTAL = (10, 100, 1000, 10_000), 20_000


def seconds(call, repeats=9):
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Fitted(Looped):
    def forward(self, x):
        return nn.functional.mse_loss(super().forward(x), x)


def for_loop(trips, iterations, training=False):
    options, x = poptorch.Options().deviceIterations(iterations), torch.randn(8 * iterations, 64)
    model = (
        poptorch.trainingModel(Fitted(trips), options) if training else poptorch.inferenceModel(Looped(trips), options)
    )
    return model, lambda: model(x)


def session(trips, iterations, text, shapes, x):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 14]> g (float{x} x) => (float y) {{ {text} }}')
    model.graph.output[0].type.tensor_type.ClearField("shape")
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(rng.normal(0, 0.1, shape)), name))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(trips), "trips"))
    flow, device = popart.DataFlow(iterations, ["y"]), popart.DeviceManager().createCpuDevice()
    made = popart.InferenceSession(model.SerializeToString(), flow, device)
    made.prepareDevice()
    io = popart.PyStepIO({"x": rng.standard_normal((iterations, *x), np.float32)}, made.initAnchorArrays())
    return made, lambda: made.run(io)


def recurrent(op, gates):
    shapes = {"w": (1, gates * 64, 64), "r": (1, gates * 64, 64)}
    return lambda trips, n: session(trips, n, f"all, y = {op} <hidden_size = 64> (x, w, r)", shapes, [trips, 8, 64])


_TRIP = "p = MatMul(h, w) s = Add(p, {}) next = Tanh(s)"
_LOOP = f"y = Loop(trips, , x) <body = b (int64 i, bool c, float[8,64] h) => (bool d, float[8,64] next) {{ d = Identity(c) {_TRIP.format('x')} }}>"  # noqa: E501
_SCAN = f"y = Scan(first, x) <num_scan_inputs = 1, body = b (float[8,64] h, float[8,64] row) => (float[8,64] next) {{ {_TRIP.format('row')} }}>"  # noqa: E501
LOOPS = {
    "for_loop": for_loop,
    "for_loop, training": lambda trips, n: for_loop(trips, n, training=True),
    "Loop": lambda trips, n: session(trips, n, _LOOP, {"w": (64, 64)}, [8, 64]),
    "Scan": lambda trips, n: session(trips, n, _SCAN, {"w": (64, 64), "first": (8, 64)}, [trips, 8, 64]),
    "LSTM": recurrent("LSTM", 4),
    "GRU": recurrent("GRU", 3),
}


class Cache(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.register_buffer("cache", torch.zeros(12, rows, 64))

    def forward(self, at, x):
        return self.cache.index_copy_(1, at, x).index_select(1, at).sum()


def main():
    print(f"{'µs a trip, and s to compile':28}" + "".join(f"{trips:>16}" for trips in TRIPS))
    for name, make in LOOPS.items():
        cells = []
        for trips in TRIPS:
            with tempfile.TemporaryDirectory() as os.environ["ABELE_CACHE_DIR"]:
                model, call = make(trips, TOTAL // trips)
                each, report = seconds(call, 5) / TOTAL, abele.report(model)
            assert not [departure for departure in report.outside_native if departure.name != "flush"]
            cells.append(f"{each * 1e6:10.2f} {report.seconds['tracing'] + report.seconds['compiling']:5.2f}")
        print(f"{name:28}" + "".join(cells))
    del os.environ["ABELE_CACHE_DIR"]
    for backend in ("native", "replay"):
        for rows in (1024, 65_536):
            run = abele.configure(poptorch.inferenceModel(Cache(rows)), backend=backend)
            call = functools.partial(run, torch.tensor([rows - 1]), torch.ones(12, 1, 64))
            print(f"A call that writes one of {rows} rows, {backend}: {seconds(call, 999) * 1e6:.0f} µs")
    host, x = poptorch.CPU(lambda x: x, "nothing"), torch.ones(1000, 16)
    runs = [
        poptorch.inferenceModel(f, poptorch.Options().deviceIterations(1000))
        for f in (lambda x: host(x + 1) * 2, torch.neg)
    ]
    print(f"A host call: {(seconds(lambda: runs[0](x)) - seconds(lambda: runs[1](x))) * 1e3:.1f} µs")


if __name__ == "__main__":
    os.environ["ABELE_BACKEND"] = "native"
    poptorch.inferenceModel(torch.neg)(torch.ones(1))  # The driver is compiled once for all programs.
    main()
