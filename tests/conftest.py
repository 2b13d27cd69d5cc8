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
