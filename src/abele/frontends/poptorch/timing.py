"""The executor's performance counters."""

from abele.frontends.poptorch.errors import Error

Latency = tuple[float, float, float]


class Timed:
    """A call is timed as a whole, and its micro-batches get equal shares. Transfers are not timed apart."""

    #: When the last call began and ended, and how many inputs, outputs, micro-batches and returned rows it had.
    _last_call: tuple[float, float] | None = None

    def _call_size(self) -> tuple[int, int, int, int]:
        raise NotImplementedError

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """For each input and output of the last call, the times in seconds at which its micro-batches moved."""
        if self._last_call is None:
            return {event: [[]] for event in ("input", "input_complete", "output", "output_complete")}
        start, end = self._last_call
        inputs, outputs, batches, rows = self._call_size()
        taken = [start + (end - start) * index / batches for index in range(batches)]
        given = [start + (end - start) * (index + 1) / rows for index in range(rows)]
        events = {"input": (taken, inputs), "output": (given, outputs)}
        return {
            event + moment: [list(times) for _ in range(count)] or [[]]
            for event, (times, count) in events.items()
            for moment in ("", "_complete")
        }

    def getLatency(self) -> Latency:
        """The least, the most and the mean time in seconds from taking inputs to giving a result, in the last call."""
        if self._last_call is None:
            return (0.0, 0.0, 0.0)
        start, end = self._last_call
        mean = (end - start) / self._call_size()[3]
        return (mean, mean, mean)

    def getComputeLatency(self) -> Latency:
        return self.getLatency()

    def getHostIpuLatency(self) -> Latency:
        return (0.0, 0.0, 0.0)

    def getIpuHostLatency(self) -> Latency:
        return (0.0, 0.0, 0.0)

    def cycleCount(self) -> int:
        raise Error("There are no IPU cycles to count. Use getLatency(), or abele.report(model), for times.")
