"""Compiles routines to machine code."""

from collections.abc import Collection
from pathlib import Path

import torch

from abele.backends.interface import Executable
from abele.backends.native.estimate import estimate
from abele.ir import Routine

__all__ = ["compile_routine", "estimate"]


def compile_routine(
    routine: Routine,
    streamed: Collection[str] = (),
    frozen: Collection[str] = (),
    device: torch.device | None = None,
    cache_dir: Path | None = None,
    progress: bool = False,
) -> Executable:
    """`streamed` slots are given anew for each run. `frozen` ones change only ahead of a `refresh`."""
    if device and device.type == "cuda":
        from abele.backends import cuda

        return cuda.Executable(routine, streamed, device)
    from abele.backends.native.compiler import compile_for_cpu

    return compile_for_cpu(routine, streamed, frozen, cache_dir, progress)
