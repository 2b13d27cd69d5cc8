"""Graphcore's trace points, recorded by `torch.profiler`."""

from abele.frontends.poptorch.profiling import (
    Graph,
    HeatmapDouble,
    Series,
    TraceChannel,
    Tracepoint,
    checkTraceChannel,
    createTraceChannel,
    disableTraceChannel,
    enableTraceChannel,
    instrument,
    instrument_fn,
    traceDrivers,
    traceFramework,
    tracePoplar,
)

__all__ = [
    "Graph",
    "HeatmapDouble",
    "Series",
    "TraceChannel",
    "Tracepoint",
    "checkTraceChannel",
    "createTraceChannel",
    "disableTraceChannel",
    "enableTraceChannel",
    "instrument",
    "instrument_fn",
    "traceDrivers",
    "traceFramework",
    "tracePoplar",
]
