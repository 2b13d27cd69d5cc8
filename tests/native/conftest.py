import pytest
import torch

from abele.backends.native import target


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")


@pytest.fixture
def threads():
    """Two threads, and a function that sets another number."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[target.AVX512, target.AVX2, target.PORTABLE])
def every_width(request, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: request.param)
