"""What the runtime asks of a backend."""

from collections.abc import Mapping
from typing import Protocol

import torch

#: What is timed in a run: asking for its inputs, having them, having its outputs, and having handed them over.
MOMENTS = ("input", "input_complete", "output", "output_complete")
#: A stream of float64 rows, one number a moment, to which native code on a CPU writes `time.perf_counter`.
TIMES = "abele/times"


class Bound(Protocol):
    def refresh(self) -> None:
        """Take up new values of the frozen slots."""

    def run(self, streams: Mapping[str, torch.Tensor], count: int) -> None:
        """Run `count` times. In run `i`, a streamed slot is `streams[slot][i]`.

        A run that raises has written no state.
        """


class Executable(Protocol):
    #: The program after each stage of the backend, as text.
    stages: Mapping[str, str]
    #: Bytes of scratch memory that are planned ahead.
    memory: int

    def bind(self, state: Mapping[str, torch.Tensor]) -> Bound:
        """Attach to a contiguous tensor for each slot that is not streamed. Runs change them in place."""
