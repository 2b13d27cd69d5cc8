"""Where and how one model runs. What its code does not set comes from the environment."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import torch

from abele.errors import AbeleError
from abele.ops.formats import FORMATS
from abele.passes.pipeline import OPTIONAL
from abele.runtime import distributed

#: A stage of native code, which `passes_off` may name beside the passes that only optimise.
_FUSE = "fuse"
#: Takes a format back.
_FULL = "full"


class Settings(NamedTuple):
    backend: str
    device: torch.device
    threads: int | None
    passes_off: frozenset[str]
    #: For how many sets of arguments a PopTorch model may be compiled.
    shapes: int
    #: The format that untrained weights are rounded to, if any.
    weights: str | None
    check: bool
    #: How the backend was chosen, for messages.
    source: str
    #: Whether `auto` compiles at the first call, since many more are known to follow.
    at_once: bool

    @property
    def fuses(self) -> bool:
        return _FUSE not in self.passes_off

    @classmethod
    def of(
        cls,
        backend: str | None = None,
        device: str | torch.device | None = None,
        threads: int | None = None,
        passes_off: Iterable[str] | None = None,
        shapes: int | None = None,
        weights: str | None = None,
        at_once: bool = False,
    ) -> "Settings":
        source = "the backend that was set for it" if backend else "ABELE_BACKEND"
        backend = backend or os.environ.get("ABELE_BACKEND") or "auto"
        if backend not in ("auto", "native", "replay", "eager"):
            raise AbeleError(
                f"{source[0].upper()}{source[1:]} is {backend!r}. Set it to auto, native, replay or eager."
            )
        if threads is None and (text := os.environ.get("ABELE_THREADS", "").strip()):
            threads = _count(text, "ABELE_THREADS")
        if threads is not None and (type(threads) is not int or threads < 1):
            raise AbeleError(f"The number of threads must be a whole number of at least 1, and is {threads!r}.")
        names = os.environ.get("ABELE_PASSES_OFF", "") if passes_off is None else passes_off
        off = frozenset(names.replace(",", " ").split() if isinstance(names, str) else names)
        for name in sorted(off.difference(OPTIONAL, [_FUSE])):
            raise AbeleError(
                f"There is no pass {name!r} to switch off. These can be: {', '.join(OPTIONAL)}. "
                f"So can the stage {_FUSE} of native code."
            )
        count = (os.environ.get("ABELE_SHAPES", "").strip() or "1") if shapes is None else str(shapes)
        shapes = _count(count, "ABELE_SHAPES" if shapes is None else "The number of shapes")
        check = os.environ.get("ABELE_CHECK") == "1"
        device, weights = distributed.device(device), None if weights == _FULL else weights
        if weights is not None and not (isinstance(weights, str) and weights in FORMATS):
            raise AbeleError(
                f"There is no format {weights!r} for weights. These exist: {', '.join([*FORMATS, _FULL])}."
            )
        if weights and device.type != "cpu":
            raise AbeleError(f"weights={weights!r} is for the CPU, and the device is {device}. Set device='cpu' too.")
        return cls(backend, device, threads, off, shapes, weights, check, source, at_once)


def _count(text: str, what: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise AbeleError(f"{what} must be a whole number of at least 1, and is {text!r}.")
    return int(text)
