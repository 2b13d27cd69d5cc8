"""A row's work and critical path, measured on one thread, and the speed-up that they predict on many cores.

Kernels run one after another. Each takes as long as the thread that gets most of its tasks, and one that is shared also
pays for a meeting. The critical path is that time with no limit on cores. The second figure for each number of cores
also holds every kernel to the memory's bandwidth, as if no cache held anything. Neither figure is a measurement.
"""

import argparse
import math
import time

from contenders import CONTENDERS
from rows import ROWS

import abele

LARGE = ["train-bert-base", "train-gpt2", "train-resnet-50", "infer-bert-base", "infer-long", "infer-resnet-50"]


def predicted(kernels, serial, cores, meeting, bandwidth=math.inf):
    """Seconds for one call. `serial` is what it spends outside its kernels."""
    seconds = serial
    for part in kernels:
        threads = min(part.threads, cores)
        shared = part.seconds * math.ceil(part.tasks / threads) / part.tasks + part.runs * meeting * (threads > 1)
        seconds += max(shared, min(part.seconds, part.runs * part.bytes / bandwidth))
    return seconds


def measure(row):
    call = CONTENDERS["abele"](row, None)
    abele.configure(call.func, threads=1)
    abele.profile(call.func, *call.args)  # The first call compiles, packs weights and touches memory.
    start = time.perf_counter()
    profile = abele.profile(call.func, *call.args)
    return profile.kernels, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=LARGE)
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--meeting", type=float, default=2, help="assumed microseconds for threads to meet")
    parser.add_argument("--bandwidth", type=float, default=200, help="assumed GB/s of the whole machine")
    flags = parser.parse_args()
    meeting, limits = flags.meeting * 1e-6, (math.inf, flags.bandwidth * 1e9)
    print(
        f"Predictions assume {flags.meeting:g} us a meeting. In brackets, also {flags.bandwidth:g} GB/s and no cache.\n"
    )
    headings = ["Row", "Work, ms", "Critical path, ms", *(f"Predicted speed-up, {n} cores" for n in flags.cores)]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for name in flags.rows:
        kernels, work = measure(ROWS[name])
        serial = work - sum(part.seconds for part in kernels)
        cells = [
            f"{s * 1e3 / ROWS[name].iterations:.4g}" for s in (work, predicted(kernels, serial, math.inf, meeting))
        ]
        for cores in flags.cores:
            speed_ups = (work / predicted(kernels, serial, cores, meeting, limit) for limit in limits)
            cells.append("{:.1f} ({:.1f})".format(*speed_ups))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
