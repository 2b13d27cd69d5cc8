"""Whole runs on default settings against eager PyTorch, and the cost of a second sequence length.

Each is a new process. A run's time starts once its optimizer is made, and includes every trace and compile.
"""

import argparse
import dataclasses
import multiprocessing
import os
import statistics
import tempfile
import time

from contenders import CONTENDERS
from rows import ROWS

import abele


def whole_run(contender, steps, cache_folder):
    os.environ["ABELE_CACHE_DIR"] = cache_folder
    call = CONTENDERS[contender](dataclasses.replace(ROWS["train-cnn"], iterations=1), None)
    return sum(timed(call) for _ in range(steps))


def worst_excess(row_name, cache_folder):
    """The most by which a run of any length on default settings passes 1.15 times eager's, and that length."""
    os.environ["ABELE_CACHE_DIR"] = cache_folder
    row = dataclasses.replace(ROWS[row_name], iterations=1)
    eager, ours = (CONTENDERS[name](row, None) for name in ("eager", "abele-auto"))
    times = [timed(eager) for _ in range(5)]
    excess = [timed(ours) - 1.15 * times[0]]
    while len(excess) < 3 or abele.report(ours.func).backend == "replay":
        for _ in range(len(excess) // 8 + 1):
            excess.append(excess[-1] + timed(ours) - 1.15 * statistics.median(times))
    return max(excess), excess.index(max(excess)) + 1


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def second_length(row_name, cache_folder):
    os.environ["ABELE_CACHE_DIR"] = cache_folder
    call = CONTENDERS["abele"](ROWS[row_name], None)
    abele.configure(call.func, shapes=2)
    call()
    return timed(lambda: call.func(call.args[0][:, :-32], *call.args[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="*", default=[10, 285, 1000, 3000])
    parser.add_argument("--lengths", nargs="*", default=["infer-bert", "train-encoder"], help="rows of tokens")
    parser.add_argument("--excess", nargs="*", default=["train-tiny", "train-lstm", "train-encoder", "infer-mobilenet"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    runs = ("eager", "abele-auto", "abele-auto", "abele-step-auto", "abele-step-auto")

    def medians(function, *calls):
        rounds = []
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as folder:
                rounds.append([pool.apply(function, (*call, f"{folder}/{call[0]}")) for call in calls])
        return "".join(f"{statistics.median(times):14.2f}" for times in zip(*rounds, strict=True))

    print("steps" + "".join(f"{name:>14}" for name in ("eager", "poptorch", "cached", "abele.compile", "cached")))
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for steps in arguments.steps:
            print(f"{steps:5}{medians(whole_run, *((name, steps) for name in runs))}", flush=True)
        for name in arguments.lengths:
            print(f"A second length of {name}:{medians(second_length, (name,))}", flush=True)
        for name in arguments.excess:
            with tempfile.TemporaryDirectory() as folder:
                seconds, steps = pool.apply(worst_excess, (name, folder))
            print(f"{name} is at most {seconds:.2f} s over 1.15 times eager's time, after {steps} steps", flush=True)


if __name__ == "__main__":
    main()
