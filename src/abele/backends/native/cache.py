"""Keeps compiled libraries on disk, where only this user can change them.

An entry is a shared library followed by the SHA-256 of its key and bytes. It is named for its source, which holds the
whole graph, and for the compiler, its flags and the CPU's features.
"""

import contextlib
import ctypes
import hashlib
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from abele.backends.native import toolchain
from abele.errors import CompileError

#: The entries used longest ago are removed beyond this many.
_MOST_ENTRIES = 2000


def default_folder() -> Path:
    return Path(os.environ.get("ABELE_CACHE_DIR") or platformdirs.user_cache_dir("abele"))


def library(source: str, folder: Path | None, flags: Sequence[str] = ()) -> ctypes.CDLL:
    parts = (source, toolchain.identity(toolchain.compiler()), *toolchain.FLAGS, *flags)
    name = hashlib.sha256("\0".join(parts).encode()).hexdigest() + ".so"
    try:
        try:
            return _load(_private(folder or default_folder()) / name, source, flags)
        except OSError as error:
            warnings.warn(f"Abele cannot use its cache, so it compiles afresh: {error}", stacklevel=2)
        with tempfile.TemporaryDirectory(prefix="abele-") as temporary:
            return _load(Path(temporary) / name, source, flags)
    except OSError as error:
        raise CompileError(f"Compiled code could not be stored and loaded: {error}") from error


def _private(parent: Path) -> Path:
    folder = parent.absolute() / f"native-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _seal(entry: Path, code: bytes) -> bytes:
    return code + hashlib.sha256(entry.name.encode() + code).digest()


def _load(entry: Path, source: str, flags: Sequence[str]) -> ctypes.CDLL:
    stored = entry.read_bytes() if entry.exists() else b""
    if stored == _seal(entry, stored[:-32]):
        with contextlib.suppress(OSError):  # A cache may be read-only.
            entry.touch()
    else:
        with tempfile.TemporaryDirectory(dir=entry.parent) as temporary:
            built = Path(temporary) / entry.name
            toolchain.build(source, flags, built)
            built.write_bytes(_seal(entry, built.read_bytes()))
            built.chmod(0o700)
            built.replace(entry)
        _prune(entry.parent)
    return ctypes.CDLL(str(entry))


def _prune(folder: Path) -> None:
    entries = list(folder.glob("*.so"))
    if len(entries) > _MOST_ENTRIES:
        with contextlib.suppress(FileNotFoundError):  # Another process is pruning too.
            for entry in sorted(entries, key=lambda path: path.stat().st_mtime)[: -_MOST_ENTRIES // 2]:
                entry.unlink()
