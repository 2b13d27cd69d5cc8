import os

import pytest
import torch

from abele.backends.native import cores, target


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")


@pytest.fixture
def threads(monkeypatch):
    """Two threads, or as many as ABELE_THREADS says, and a function that sets another number. Any machine allows it."""
    before = torch.get_num_threads()
    torch.set_num_threads(int(os.environ.get("ABELE_THREADS", 2)))
    monkeypatch.delenv("ABELE_THREADS", raising=False)
    monkeypatch.setattr(cores, "team", lambda available: torch.get_num_threads())
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[target.AVX512, target.AVX2, target.PORTABLE])
def every_width(request, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: request.param)
