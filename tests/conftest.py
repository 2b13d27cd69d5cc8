import os
import random
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

settings.register_profile("abele", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("abele")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """No test may pass or fail by chance. A PopART session takes its seed from `secrets`."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)


@pytest.fixture(params=["replay", "native"])
def backend(request, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", request.param)
    return request.param


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        nargs="?",
        const="cuda",
        metavar="DEVICE",
        help="run on a GPU (cuda, cuda:1 or simulated), and skip the tests about the CPU",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        _skip_listed(items, "cpu_only.txt", "It is about the CPU.")
    if config.getoption("gpu") == "simulated":
        _skip_listed(items, "not_simulated.txt", "It needs a real GPU.")


def _skip_listed(items, name, reason):
    lines = Path(__file__).with_name("gpu").joinpath(name).read_text("utf-8").splitlines()
    starts = tuple(f"tests/{line}" for line in lines if line and not line.startswith("#"))
    for item in items:
        if item.nodeid.startswith(starts) and item.path.name != "test_cuda.py":
            item.add_marker(pytest.mark.skip(reason=reason))


def _use_gpu(name):
    if name == "simulated":
        from gpu import simulator

        simulator.install()
    elif not torch.cuda.is_available():
        raise pytest.UsageError(f"--gpu needs a GPU, and torch {torch.__version__} finds none.")
    elif not re.fullmatch(r"cuda(:\d+)?", name):
        raise pytest.UsageError(f"--gpu takes cuda, cuda:N or simulated, not {name!r}. Put it after the paths.")
    else:
        os.environ["ABELE_DEVICE"] = name


def pytest_configure(config):
    """Tests run side by side, so each takes one core, and they keep their compiled code out of the user's cache."""
    os.environ.setdefault("ABELE_CHECK", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("ABELE_CACHE_DIR", str(config.rootpath / ".native_cache"))
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if name := config.getoption("gpu"):
        _use_gpu(name)
    # A shell starts a background job with Ctrl-C ignored, which its children inherit. Several tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
