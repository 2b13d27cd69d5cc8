"""Trace points, as `poptorch.profiling` and `libpvti` offer them. They appear in a `torch.profiler` trace."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from torch.profiler import record_function

T = TypeVar("T")


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.by_name: dict[str, list[record_function]] = {}


@dataclass(eq=False)
class TraceChannel:
    """A named group of trace points, which can be switched off together."""

    name: str
    enabled: bool = True
    _open: _OpenRanges = field(default_factory=_OpenRanges, repr=False)

    def __reduce__(self) -> tuple[type, tuple[str, bool]]:
        return TraceChannel, (self.name, self.enabled)


traceDrivers, tracePoplar, traceFramework = map(TraceChannel, ("Drivers", "Poplar", "Framework"))


def createTraceChannel(name: str) -> TraceChannel:
    return TraceChannel(name)


def enableTraceChannel(channel: TraceChannel) -> None:
    channel.enabled = True


def disableTraceChannel(channel: TraceChannel) -> None:
    channel.enabled = False


def checkTraceChannel(channel: TraceChannel) -> bool:
    return channel.enabled


class Tracepoint:
    """A range named `channel.label`: a context, or what lies between `begin` and `end`."""

    def __init__(self, channel: TraceChannel, label: str) -> None:
        self.channel, self.label = channel, label

    def __enter__(self) -> "Tracepoint":
        self.begin(self.channel, self.label)
        return self

    def __exit__(self, *exception: object) -> None:
        self.end(self.channel, self.label)

    @staticmethod
    def begin(channel: TraceChannel, label: str) -> None:
        if channel.enabled:
            channel._open.by_name.setdefault(label, []).append(record_function(f"{channel.name}.{label}").__enter__())

    @staticmethod
    def end(channel: TraceChannel, label: str) -> None:
        if ranges := channel._open.by_name.pop(label, None):
            ranges.pop().__exit__(None, None, None)
            if ranges:
                channel._open.by_name[label] = ranges

    @staticmethod
    def event(channel: TraceChannel, label: str) -> None:
        with Tracepoint(channel, label):
            pass


def instrument_fn(channel: TraceChannel) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """A decorator that makes each call of a function a trace point."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def traced(*args: object, **kwargs: object) -> T:
            with Tracepoint(channel, function.__name__):
                return function(*args, **kwargs)

        return traced

    return decorate


def instrument(obj: T, methods: Iterable[str], channel: TraceChannel) -> T:
    """Make the calls of some methods of one object trace points."""
    for name in methods:
        if name.startswith("__") and not inspect.isclass(obj):
            _instrument_special(obj, name, channel)
        else:
            setattr(obj, name, instrument_fn(channel)(getattr(obj, name)))
    return obj


def _instrument_special(obj: object, name: str, channel: TraceChannel) -> None:
    """Python looks `__getitem__` and its kin up on the class, so that is wrapped, and asks each object."""
    marker, plain = f"_trace_channel_of{name}", getattr(type(obj), name)
    setattr(obj, marker, channel)
    if getattr(plain, "asks_for", None) == marker:
        return

    @functools.wraps(plain)
    def method(self: object, *args: object, **kwargs: object) -> object:
        own = vars(self).get(marker)
        return (instrument_fn(own)(plain) if own else plain)(self, *args, **kwargs)

    method.asks_for = marker  # type: ignore[attr-defined]
    setattr(type(obj), name, method)


class Graph:
    """Named series of values. Each value is a mark in the trace, with the value in its name."""

    def __init__(self, name: str, unit: str = "") -> None:
        self._channel, self._unit = TraceChannel(name), unit

    def addSeries(self, name: str) -> "Series":
        return Series(self._channel, name, self._unit)


@dataclass
class Series:
    channel: TraceChannel
    name: str
    unit: str

    def add(self, value: float) -> None:
        Tracepoint.event(self.channel, f"{self.name} = {value} {self.unit}".rstrip())


class HeatmapDouble:
    """A histogram over time. Each `add` is a mark in the trace, with the counts of its bins in its name."""

    def __init__(self, name: str, bins: Sequence[float], unit: str = "") -> None:
        self._channel, self._bins, self._unit = TraceChannel(name), list(bins), unit

    def add(self, values: Sequence[float]) -> None:
        counts = np.histogram(values, self._bins)[0].tolist()
        Tracepoint.event(self._channel, f"{counts} from {self._bins[0]} to {self._bins[-1]} {self._unit}".rstrip())


class Channel:
    """Trace points whose names begin with `name`."""

    def __init__(self, name: str) -> None:
        self._channel = TraceChannel(name)

    def instrument(self, obj: T, *methods: str) -> T:
        """Make the calls of these methods of `obj` trace points, and return `obj`."""
        return instrument(obj, methods, self._channel)

    def tracepoint(self, name: str) -> Tracepoint:
        """A context that appears in the trace as one range."""
        return Tracepoint(self._channel, name)
