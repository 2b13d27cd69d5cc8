"""Seconds to the first result in a new process, and how many of them Abele spends compiling, as medians."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time

from contenders import CONTENDERS
from rows import ROWS

import abele


def first_result(row_name, contender, cache_folder):
    os.environ["ABELE_CACHE_DIR"] = cache_folder
    row = ROWS[row_name]
    row.model()  # So that importing the model's library is not counted.
    start = time.perf_counter()
    call = CONTENDERS[contender](row, None)
    call()
    return time.perf_counter() - start, abele.report(call.func).seconds.get("compiling", 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{'':14}{'auto':>6}{'cold':>6}{'compiling':>11}{'cached':>8}{'compiling':>11}")
    # Each process is forked from this one, which has imported torch and done nothing with it.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in arguments.rows:
            rounds = []
            for _ in range(arguments.rounds):
                with tempfile.TemporaryDirectory() as folder:
                    auto, cold, cached = (
                        pool.apply(first_result, (name, contender, folder))
                        for contender in ("abele-auto", "abele", "abele")
                    )
                rounds.append([auto[0], *cold, *cached])
            print(
                "{:14}{:6.1f}{:6.1f}{:11.1f}{:8.1f}{:11.1f}".format(
                    name, *map(statistics.median, zip(*rounds, strict=True))
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
