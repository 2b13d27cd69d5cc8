"""Training throughput of several one-core instances under `poprun`, against one.

Both sides train the same replicas on the same data, and must reach the same weights. They run in turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import torch
from contenders import WithLoss
from rows import LEARNING_RATE, ROWS, WEIGHT_DECAY

CHECKED_CALLS = 2


def instance(flags):
    """One instance's part. The first prints the seconds of each call, and a sample of the weights."""
    import popdist
    import popdist.poptorch
    import poptorch

    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1])
    row, replicas = ROWS[flags.row], popdist.getNumLocalReplicas()
    options = popdist.poptorch.Options().deviceIterations(row.iterations).randomSeed(0)
    options.Training.gradientAccumulation(flags.accumulation)
    module = WithLoss(row.model())
    optimizer = poptorch.optim.AdamW(module.parameters(), LEARNING_RATE, eps=1e-4, weight_decay=WEIGHT_DECAY)
    model = poptorch.trainingModel(module, options, optimizer)
    numbers = range(popdist.getReplicaIndexOffset(), popdist.getReplicaIndexOffset() + replicas)

    def share(tensor):
        """Each replica takes the row's batches in an order of its own."""
        own = torch.stack([tensor.roll(number, 0) for number in numbers], 1)
        return own.repeat_interleave(flags.accumulation, 0).flatten(0, 2)

    inputs = list(map(share, row.data()))
    for _ in range(CHECKED_CALLS):
        model(*inputs)
    weights = torch.cat([weight.flatten()[:8] for weight in module.parameters()]).tolist()
    seconds = []
    for _ in range(flags.calls):
        popdist.synchronize()
        start = time.perf_counter()
        model(*inputs)
        seconds.append(time.perf_counter() - start)
    if popdist.getInstanceIndex() == 0:
        print(json.dumps({"seconds": seconds, "weights": weights}))


def launch(instances, flags):
    poprun = [sys.executable, "-m", "abele.launch", "--tag-output=no", f"--num-replicas={flags.instances}"]
    program = [sys.executable, __file__, *sys.argv[1:], "--as-instance"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ABELE_BACKEND": flags.backend}
    output = subprocess.check_output([*poprun, f"--num-instances={instances}", *program], env=environment)
    return json.loads(output.splitlines()[-1])


def compare(flags):
    seconds, weights = {1: [], flags.instances: []}, {}
    for _ in range(flags.rounds):
        for instances, times in seconds.items():
            result = launch(instances, flags)
            times += result["seconds"]
            weights[instances] = torch.tensor(result["weights"])
    torch.testing.assert_close(*weights.values(), rtol=1e-2, atol=1e-3)
    row = ROWS[flags.row]
    samples = row.iterations * flags.accumulation * flags.instances * row.shape[0]
    rates = {instances: samples / statistics.median(times) for instances, times in seconds.items()}
    print(f"{flags.row} on {flags.backend}, {flags.instances} replicas, accumulation {flags.accumulation}\n")
    print("| One-core instances | Samples a second | Ratio |\n|---|---|---|")
    for instances, rate in rates.items():
        print(f"| {instances} | {rate:.0f} | {rate / rates[1]:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", default="train-encoder", choices=[name for name in ROWS if ROWS[name].training])
    parser.add_argument("--instances", type=int, default=2)
    parser.add_argument("--accumulation", type=int, default=4, help="micro-batches a replica runs for each update")
    parser.add_argument("--backend", default="native", choices=["native", "replay"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=3, help="timed calls in each round")
    parser.add_argument("--as-instance", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.as_instance:
        instance(flags)
    elif not 2 <= flags.instances <= len(os.sched_getaffinity(0)):
        parser.error("--instances must be at least 2, and at most the number of cores")
    else:
        compare(flags)


if __name__ == "__main__":
    main()
