import os
import signal

import pytest
import torch
from hypothesis import settings

settings.register_profile("abele", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("abele")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["replay", "native"])
def backend(request, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", request.param)
    return request.param


def pytest_configure(config):
    """Tests run side by side, so each takes one core, and they keep their compiled code out of the user's cache."""
    os.environ.setdefault("ABELE_CHECK", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("ABELE_CACHE_DIR", str(config.rootpath / ".native_cache"))
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    # A shell starts a background job with Ctrl-C ignored, which its children inherit. Several tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
