"""Tokens a second over a whole `generate`: Abele, eager PyTorch, and `torch.compile` with a static cache.

Usage: python benchmarks/generation.py [gpt2] [smollm] [t5] [whisper] [--rounds N]

The contenders take turns. A figure is the median of the rounds after two that compile and warm up.
"""

import argparse
import copy
import functools
import runpy
import statistics
from pathlib import Path

import torch
import transformers

import abele
import poptorch

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py"))


def contenders(model):
    config = transformers.CompileConfig(mode="default")
    config._compile_all_devices = True  # Otherwise transformers compiles its decoding step only on a GPU.
    compiled = functools.partial(copy.deepcopy(model).generate, cache_implementation="static", compile_config=config)
    ours = abele.configure(poptorch.inferenceModel(model), backend="native").generate
    return {"Abele, native": ours, "Eager PyTorch": model.generate, "`torch.compile`": compiled}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=EXAMPLE["MAKERS"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in arguments.models:
        model, inputs = EXAMPLE["MAKERS"][name]()
        entered = contenders(model)
        torch.compiler.reset()
        runs = [{who: EXAMPLE["run"](how, inputs) for who, how in entered.items()} for _ in range(2 + arguments.rounds)]
        for who in entered:
            rate = statistics.median(run[who][1] for run in runs[2:])
            tokens = "the same" if torch.equal(runs[-1][who][0], runs[-1]["Eager PyTorch"][0]) else "other"
            print(f"{name}, {who}: {rate:.0f} tokens a second, {tokens} tokens", flush=True)


if __name__ == "__main__":
    main()
