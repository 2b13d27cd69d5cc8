"""The processor that code is generated for."""

import functools
from typing import NamedTuple

import torch


class Target(NamedTuple):
    #: How many float32 numbers a vector register holds.
    width: int
    registers: int


AVX512, AVX2, PORTABLE = Target(16, 32), Target(8, 16), Target(4, 16)


@functools.cache
def host() -> Target:
    """Follows torch's own choice, so `ATEN_CPU_CAPABILITY` narrows both."""
    return {"AVX512": AVX512, "AVX2": AVX2}.get(torch.backends.cpu.get_cpu_capability(), PORTABLE)
