"""This machine's limits, and how near a row comes to them."""

import multiprocessing
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from contenders import WithLoss
from rows import ROWS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def _work(name):
    """The operations of one step, as PyTorch counts them, and the bytes of its weights and buffers."""
    row = ROWS[name]
    model, batch = row.model(), row.micro_batches()[0]
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.set_grad_enabled(row.training):
        WithLoss(model)(*batch).backward() if row.training else model(*batch[:-1])
    return counter.get_total_flops(), sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


class Limits(NamedTuple):
    operations: float
    reads: float

    @classmethod
    def measured(cls):
        from abele.cxx import compiler

        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(__file__).with_suffix(".cpp"), f"{folder}/limits"
            subprocess.run([*compiler(), "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True)
            return cls(*(float(word) * 1e9 for word in subprocess.check_output(program).split()[::2]))

    def __str__(self):
        return (
            f"This machine's limits are {self.operations / 1e9:.0f} GFLOP/s, and reads of {self.reads / 1e9:.1f} GB/s."
        )

    def shares(self, name, seconds, done):
        """`done` is the operations of Abele's own products."""
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            counted, size = pool.apply(_work, (name,))
        if size / self.reads > counted / self.operations:
            return f"{size / seconds / self.reads:.0%} of the limit on reads"
        counted, done = (count / seconds / self.operations for count in (counted, done))
        return f"{counted:.0%} of the limit on operations as PyTorch counts them, and {done:.0%} as they are done"
