"""Races Abele against its peers on every row, after checking that they all compute the same thing."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import worker
from contenders import CONTENDERS
from limits import Limits
from rows import ROWS

SPAWN = multiprocessing.get_context("spawn")
#: Long enough for the last contender's threads to stop spinning.
REST_SECONDS = 0.1
#: A run is disturbed if the host took more than this share of the time.
MOST_STOLEN = 0.02


class Contender:
    def __init__(self, row_name, name, onnx_file, cache_folder):
        self.connection, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=worker.serve, args=(theirs, row_name, name, onnx_file, cache_folder))
        self.process.start()
        theirs.close()
        self.first_seconds, self.result = self.connection.recv()
        self.times, self.memory = [], 0

    def take_turn(self):
        time.sleep(REST_SECONDS)
        self.connection.send(True)
        self.times += self.connection.recv()

    def finish(self):
        self.connection.send(False)
        self.memory, self.operations = self.connection.recv()
        self.process.join()

    @property
    def median(self):
        return statistics.median(self.times)


def stolen_seconds():
    return getattr(psutil.cpu_times(), "steal", 0) / psutil.cpu_count()


def race(name, rounds, folder, limits, without):
    """Prints the row's figures, and returns Abele's speed as a multiple of each peer's."""
    row, onnx_file = ROWS[name], f"{folder}/model.onnx"
    if exported := "onnxruntime" in row.peers:
        exporter = SPAWN.Process(target=worker.export, args=(name, onnx_file))
        exporter.start()
        exporter.join()
    names = ["abele", "abele-popart" if exported else "abele-replay", *row.peers]
    # In float16, only the peers' fused optimizer keeps its moments, and with that `abele.compile` runs as Python.
    names += ["abele-step"] * (not (row.half and row.training))
    names += ["abele-backend"] * (row.training and "compile" in row.peers)
    field = {each: Contender(name, each, onnx_file, f"{folder}/{each}") for each in names if each not in without}
    try:
        tolerance = 0.25 if row.dropout else 2e-2 if row.half else 1e-3
        for each, contender in field.items():
            np.testing.assert_allclose(contender.result, field["eager"].result, tolerance, tolerance, err_msg=each)
        for _attempt in range(3):
            start, stolen = time.perf_counter(), stolen_seconds()
            for contender in field.values():
                contender.times = []
            for contender in list(field.values()) * rounds:
                contender.take_turn()
            share = (stolen_seconds() - stolen) / (time.perf_counter() - start)
            if share <= MOST_STOLEN:
                break
    finally:
        for contender in field.values():
            contender.finish()
    ratios = {each: contender.median / field["abele"].median for each, contender in field.items()}
    best = min(field.keys() & row.peers, key=ratios.get)
    print(f"\n{name}: {ratios[best]:.2f}x the speed of the fastest peer, {best} (steal time {share:.1%})")
    print(f"  {limits.shares(name, field['abele'].median, field['abele'].operations)}")
    print(f"  {'':14}{'ms a step':>10}{'/ abele':>9}{'first result, s':>17}{'peak MB':>9}")
    for each, c in field.items():
        print(f"  {each:14}{c.median * 1e3:10.4g}{ratios[each]:9.2f}{c.first_seconds:17.1f}{c.memory / 1e6:9.0f}")
    return best, ratios[best]


def chart(results, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7.5, 1 + 0.33 * len(results)), layout="constrained")
    labels = [f"{name} ({peer})" for name, (peer, _) in results.items()]
    axes.bar_label(axes.barh(labels, [ratio for _, ratio in results.values()]), fmt=" %.2fx")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.5, None), xlabel="Abele's speed as a multiple of the fastest peer's")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    parser.add_argument("--without", nargs="+", default=[], choices=sorted(CONTENDERS.keys() - {"abele", "eager"}))
    parser.add_argument("--chart", type=Path, help="where to save a chart of the ratios")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    results, limits = {}, Limits.measured()
    print(limits)
    for name in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = race(name, arguments.rounds, folder, limits, arguments.without)
    if arguments.chart:
        chart(results, arguments.chart)


if __name__ == "__main__":
    main()
