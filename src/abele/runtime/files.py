"""Files that are either whole or refused: atomic writes, and the checksummed container of saved work."""

import hashlib
import os
import secrets
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from abele.errors import AbeleError

FORMAT = 1
_MAGIC = b"\x89ABELE\r\n"
#: The magic bytes, the format, the payload's size and the payload's SHA-256.
_HEADER = struct.Struct("<8sIQ32s")

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is on the disk."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.part")
    try:
        if target.exists() and not target.is_file():
            with open(target, "wb") as file:
                yield file
            return
        try:
            with open(draft, "xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise AbeleError(f"Cannot write {path}: {error.strerror or error}. Any earlier file is unchanged.") from error


def write_container(path: PathLike, payload: Callable[[], Iterable[Any]]) -> None:
    """`payload` gives the bytes in pieces. It is called twice, since the header comes first and a pipe cannot seek."""
    size, checksum = 0, hashlib.sha256()
    for piece in payload():
        size += len(piece)
        checksum.update(piece)
    with atomic_write(path) as file:
        file.write(_HEADER.pack(_MAGIC, FORMAT, size, checksum.digest()))
        file.writelines(payload())


def read_container(path: PathLike) -> bytes:
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER.size)
            _check_start(path, header)
            payload = file.read()
    except OSError as error:
        raise AbeleError(f"Cannot read {path}: {error.strerror}.") from error
    _, version, size, digest = _HEADER.unpack(header)
    if version != FORMAT:
        raise AbeleError(f"{path} has format {version}, and this Abele reads format {FORMAT}. Upgrade Abele.")
    if len(payload) < size:
        raise AbeleError(
            f"{path} is truncated: its last {size - len(payload)} bytes are missing. Copy or save it again."
        )
    if len(payload) != size or hashlib.sha256(payload).digest() != digest:
        raise AbeleError(f"{path} has been altered or damaged: its checksum does not match. Copy or save it again.")
    return payload


def _check_start(path: PathLike, header: bytes) -> None:
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise AbeleError(
            f"{path} was not saved by Abele. If it is a PopEF file from Graphcore's Poplar SDK, it holds machine code "
            "that only an IPU can run: build the model from its source, load its weights from a state dict or an "
            "ONNX file, and export it again with Abele."
        )
    if len(header) < _HEADER.size:
        raise AbeleError(f"{path} is truncated: it has only {len(header)} bytes. Copy or save it again.")
