"""The ways to run a program. Each is imported when it is first used."""

import importlib

import torch

from abele.backends.interface import Backend


def replaying() -> Backend:
    from abele.backends import replay

    return replay.BACKEND


def compiling(device: torch.device) -> Backend:
    return importlib.import_module(f"{__name__}.{'cuda' if device.type == 'cuda' else 'native'}").BACKEND
