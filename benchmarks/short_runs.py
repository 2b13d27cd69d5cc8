"""Whole runs of train-cnn on default settings against eager PyTorch, and the cost of a second sequence length.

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
    start = time.perf_counter()
    for _ in range(steps):
        call()
    return time.perf_counter() - start


def second_length(row_name, cache_folder):
    os.environ["ABELE_CACHE_DIR"] = cache_folder
    call = CONTENDERS["abele"](ROWS[row_name], None)
    abele.configure(call.func, shapes=2)
    call()
    start = time.perf_counter()
    call.func(call.args[0][:, :-32], *call.args[1:])
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="*", default=[10, 285, 1000, 3000])
    parser.add_argument("--lengths", nargs="*", default=["infer-bert", "train-encoder"], help="rows of tokens")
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


if __name__ == "__main__":
    main()
