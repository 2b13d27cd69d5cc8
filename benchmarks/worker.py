"""One contender on one row, in a process of its own that runs only when it is given a turn."""

import os
import resource
import time

import numpy as np
import torch
from contenders import CONTENDERS
from rows import ROWS

TURN_SECONDS = 0.4


def export(row_name, onnx_file):
    row = ROWS[row_name]
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(row.model(), (row.data()[0][0],), onnx_file, external_data=False, verbose=False, **names)


def serve(connection, row_name, contender, onnx_file, cache_folder):
    os.environ["ABELE_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_folder
    row = ROWS[row_name]
    row.model()  # So that importing the model's library is not counted.
    start = time.perf_counter()
    call = CONTENDERS[contender](row, onnx_file)
    result = call()
    first = time.perf_counter() - start, np.array(result.float().numpy() if torch.is_tensor(result) else result)
    # Some contenders finish their set-up in later calls.
    for _ in range(3 if contender in ("abele-step", "abele-backend") else 1):
        call()
    connection.send(first)
    while connection.recv():
        times, end = [], time.perf_counter() + TURN_SECONDS
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) / row.iterations)
        connection.send(times[1:] or times)  # The first call of several warms the caches.
    peak, operations = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, 0
    if contender == "abele":
        import abele

        operations = sum(part.flops * part.runs for part in abele.profile(call.func, *call.args).kernels)
    connection.send((peak, operations / row.iterations))
