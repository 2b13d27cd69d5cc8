"""What `abele run` tells the processes of its command, and how one of them finds the real compiler again."""

import json
import os
import shlex
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

#: JSON: the folder of the compilers' stand-ins, the variables that they displaced, and the files of `--ops`.
VARIABLE = "ABELE_RUN"


def _settings(environment: Mapping[str, str]) -> dict[str, Any]:
    return json.loads(environment.get(VARIABLE) or "{}")


def op_files() -> list[str]:
    return _settings(os.environ).get("ops", [])


def outside(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment without the stand-ins, and with whatever else the command has changed."""
    result, settings = dict(environment), _settings(environment)
    if home := settings.get("folder"):
        result["PATH"] = os.pathsep.join(part for part in result.get("PATH", "").split(os.pathsep) if part != home)
        for name, before in settings["displaced"].items():
            stand_in = os.path.join(home, name)
            if result.get(name, "").startswith(stand_in):
                result[name] = before + result[name].removeprefix(stand_in)
    return result


def command_words(text: str, folders: str | None) -> list[str]:
    """The program and arguments in a variable such as CXX. A path with spaces needs no quotes when it stands alone."""
    return [text] if shutil.which(text, path=folders) else shlex.split(text)


def put(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Give a file this content, in one step, since other commands may be using it."""
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        draft.write_bytes(content)
        draft.chmod(mode)
        draft.replace(path)


def folder() -> Path:
    """Where the stand-ins are."""
    return Path(_settings(os.environ)["folder"])
