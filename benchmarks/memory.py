"""Shows whether memory stays flat, and steps stay quick, over many calls."""

import argparse
import time

import psutil
from contenders import CONTENDERS
from rows import ROWS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("row", nargs="?", default="train-tiny", choices=list(ROWS))
parser.add_argument("--calls", type=int, default=10_000)
arguments = parser.parse_args()

row, fifth = ROWS[arguments.row], arguments.calls // 5
call = CONTENDERS["abele"](row, None)
call()
for part in range(1, 6):
    start = time.perf_counter()
    for _ in range(fifth):
        call()
    step = (time.perf_counter() - start) / fifth / row.iterations
    print(f"{part * fifth:6} calls: {psutil.Process().memory_info().rss / 1e6:.1f} MB, {step * 1e3:.4g} ms a step")
