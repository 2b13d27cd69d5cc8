"""The parts of torch that it imports only when they are first used."""

import importlib

from abele.collector import collector_paused


@collector_paused()
def load_what_tracing_needs() -> None:
    importlib.import_module("torch._dynamo")
