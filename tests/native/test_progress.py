import io
import sys

import pytest
import torch
from tracing import Compiled, record

from abele.backends.native import compiler


@pytest.mark.parametrize(("ops", "terminal", "shown"), [(400, True, True), (400, False, False), (2, True, False)])
def test_a_long_compile_shows_a_bar_on_a_terminal(monkeypatch, ops, terminal, shown):
    def chain(x):
        for _ in range(ops):
            x = x + 1
        return x

    monkeypatch.setattr(compiler, "_LONG_SECONDS", 0.55)
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    Compiled(record(chain, torch.zeros(3)), progress=True).executable()
    assert ("Graph compilation" in screen.getvalue()) == shown
