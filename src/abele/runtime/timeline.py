"""When each micro-batch of the last call took its inputs and gave its outputs."""

import time

import numpy as np
import torch

from abele.backends.interface import MOMENTS
from abele.errors import AbeleError
from abele.ir import OutputMode, StepConfig


class Timeline:
    def __init__(self, config: StepConfig, device: torch.device) -> None:
        self.device = device
        #: Readings of `time.perf_counter`, as [replica, micro-batch, moment].
        self.readings = np.empty((config.replicas, config.iterations * config.accumulation, len(MOMENTS)))
        #: Each replica's readings, for native code to write.
        self.streams = list(torch.from_numpy(self.readings))
        self._began, self._ended = 0.0, 0.0

    def begin(self) -> None:
        self._began, self._ended = time.perf_counter(), 0.0

    def end(self) -> None:
        self._ended = time.perf_counter()

    def of_last_call(self, mode: OutputMode) -> dict[str, list[float]]:
        """The times of each moment, in order. Outputs have one for each value that `mode` returns.

        There are none before the first call, or after one that failed.
        """
        if not self._ended:
            return {moment: [] for moment in MOMENTS}
        if self.device.type != "cpu":
            raise AbeleError("Micro-batches on a GPU are not timed one by one. Use abele.report(model) or a profiler.")
        period = {"all": 1, "every": mode.period}.get(mode.kind, self.readings.shape[1])
        readings = self.readings.copy()
        # Inputs are made ready for the whole call at once, and outputs are gathered in the same way.
        readings[..., 0].flat[readings[..., 0].argmin()] = self._began
        readings[..., 3].flat[readings[..., 3].argmax()] = self._ended
        rows = readings, readings, *[readings[:, period - 1 :: period]] * 2
        return {moment: np.sort(rows[i][..., i], axis=None).tolist() for i, moment in enumerate(MOMENTS)}
