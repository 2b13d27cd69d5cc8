"""Python's cycle collector, which takes a good part of any job that makes many objects and frees few."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def only_young_collected() -> Iterator[None]:
    """For a job that leaves large garbage too. A full collection looks at all that every library holds."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*before)
