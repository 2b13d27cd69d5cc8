import pytest


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "native")
