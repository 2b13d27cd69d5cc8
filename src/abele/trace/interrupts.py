"""Ctrl-C during a trace, which waits for the start of the next operation.

Anywhere else it can land in a finalizer and be dropped, in C++ that aborts the process, or in an import or the entry
to a mode that is then left half done.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from abele.torch_compat.preload import load_what_tracing_needs

#: If no operation comes for this many seconds, the code is stuck elsewhere and is interrupted there.
_PATIENCE = 1.0


class _Hold:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler, self.importing = handler, True
        self.timer: threading.Timer | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.timer and not self.importing:
            self.release()
        elif not self.timer:
            self.timer = threading.Timer(_PATIENCE, os.kill, (os.getpid(), signal.SIGINT))
            self.timer.start()

    def release(self) -> None:
        timer, self.timer = self.timer, None
        if timer:
            timer.cancel()
            self.handler(signal.SIGINT, None)


_hold: ContextVar[_Hold | None] = ContextVar("hold", default=None)


@contextmanager
def holding_interrupts() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if _hold.get() or not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    token = _hold.set(hold := _Hold(handler))
    signal.signal(signal.SIGINT, hold)
    try:
        load_what_tracing_needs()
        hold.importing = False
        hold.release()
        yield
    finally:
        _hold.reset(token)
        signal.signal(signal.SIGINT, handler)
        hold.release()


def allow_interrupt() -> None:
    if hold := _hold.get():
        hold.release()
