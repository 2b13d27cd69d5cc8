"""What `abele info` shows: the choices that a program started now would get."""

import importlib.metadata
import platform
from collections.abc import Callable

import torch

import abele
from abele.backends.native import cache, toolchain
from abele.errors import AbeleError
from abele.runtime import device
from abele.runtime.settings import Settings

_BACKENDS = {
    "auto": "replays on PyTorch's kernels, then compiles once that pays",
    "native": "compiles on the first call",
    "replay": "runs on PyTorch's kernels",
}


def describe() -> tuple[dict[str, str], bool]:
    """The facts, and whether all the settings are valid. The fact for one that is not is its error."""
    facts = {"abele": abele.__version__, "python": platform.python_version()}
    facts |= {package: importlib.metadata.version(package) for package in ("torch", "onnx")}
    parts: dict[str, Callable[[], str]] = {
        "device": _device,
        "backend": _backend,
        "compiler": toolchain.describe,
        "cache": _cache,
    }
    valid = True
    for name, part in parts.items():
        try:
            facts[name] = part()
        except AbeleError as error:
            facts[name], valid = f"error: {error}", False
    return facts, valid


def _backend() -> str:
    name = Settings.of(device="cpu").backend
    return f"{name} ({_BACKENDS[name]})"


def _device() -> str:
    chosen = device()
    if chosen.type == "cuda":
        return f"{chosen} ({torch.cuda.get_device_name(chosen)})"
    threads = torch.get_num_threads()
    return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {_count(threads, 'thread')})"


def _cache() -> str:
    folder = cache.default_folder()
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    return f"{folder} ({_count(len(sizes), 'file')}, {sum(sizes) / 1e6:.1f} MB)"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
