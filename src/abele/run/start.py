"""Puts stand-ins in front of the compilers, and becomes the user's command."""

import ast
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import platformdirs

from abele.errors import AbeleError
from abele.run import environment

_HERE = Path(__file__).parent
_COMPILERS = ("g++", "c++", "clang++", "gcc", "cc", "clang")
#: It is isolated while it starts, so that nothing in a build's folder or settings can shadow a module.
_LAUNCH = "import sys; sys.path.insert(0, sys.argv.pop(1)); from abele.run.compiler import main; main()"


def start(command: Sequence[str], op_files: Sequence[Path]) -> int:
    """Returns only if the command cannot start. Otherwise it takes this process over, with its signals and status."""
    variables = inside(os.environ, [*environment.op_files(), *map(_checked, op_files)])
    ignored = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(command[0], list(command), variables)
    except (OSError, ValueError) as error:
        for number, handler in ignored.items():
            signal.signal(number, handler)
        print(f"abele: cannot run {command[0]!r}: {getattr(error, 'strerror', None) or error}.", file=sys.stderr)
        return 126 if isinstance(error, OSError) and not isinstance(error, FileNotFoundError) else 127


def _checked(file: Path) -> str:
    try:
        ast.parse(file.read_bytes(), str(file))
    except (OSError, SyntaxError, ValueError) as error:
        raise AbeleError(f"--ops takes a Python file, and {file} cannot be read as one: {error}") from None
    return str(file.absolute())


def inside(current: Mapping[str, str], op_files: Sequence[str]) -> dict[str, str]:
    """The environment of the command."""
    variables = environment.outside(current)
    folders = variables.get("PATH") or os.defpath
    commands = _real_commands(variables, folders)
    folder = _install({name: _script(words) for name, words in commands.items()})
    displaced: dict[str, str] = {name: variables.get(name, "") for name in ("CXX", "CC") if name in commands}
    site, search = str(_HERE / "site"), variables.get("PYTHONPATH", "")
    return variables | {
        **{name: str(folder / name) for name in displaced},
        "PATH": f"{folder}{os.pathsep}{folders}",
        "PYTHONPATH": search if site in search.split(os.pathsep) else os.pathsep.join(filter(None, (site, search))),
        environment.VARIABLE: json.dumps({"folder": str(folder), "displaced": displaced, "ops": list(op_files)}),
    }


def _real_commands(variables: Mapping[str, str], folders: str) -> dict[str, list[str]]:
    """By the name of each stand-in, what it runs. setuptools calls the compilers that Python was built with."""
    pythons = [(sysconfig.get_config_var(name) or "cc").split()[0] for name in ("CXX", "CC")]
    names = [name for name in (*_COMPILERS, *pythons) if os.sep not in name and shutil.which(name, path=folders)]
    commands = {name: [name] for name in names}
    for variable, usual in (("CXX", _COMPILERS[:3]), ("CC", _COMPILERS[3:])):
        try:
            words = environment.command_words(variables.get(variable, "").strip(), folders)
        except ValueError as error:
            raise AbeleError(f"{variable} cannot be split into words: {error}.") from None
        if words := words or [name for name in usual if name in commands][:1]:
            commands[variable] = words
    return commands


def _script(words: Sequence[str]) -> bytes:
    launch = [sys.executable, "-I", "-c", _LAUNCH, str(_HERE.parents[1]), *words]
    return os.fsencode(f'#!/bin/sh\nexec {shlex.join(launch)} --abele-arguments "$@"\n')


def _install(scripts: Mapping[str, bytes]) -> Path:
    """A folder of these scripts. It is named for them, so that commands share it and none has to remove it."""
    name = hashlib.sha256(repr(sorted(scripts.items())).encode()).hexdigest()[:16]
    cache = os.environ.get("ABELE_CACHE_DIR") or platformdirs.user_cache_dir("abele")
    reasons = []
    for parent in (Path(cache, f"run-{os.getuid()}"), Path(tempfile.gettempdir(), f"abele-run-{os.getuid()}")):
        try:
            return _write(parent.absolute() / name, scripts)
        except OSError as error:
            reasons.append(str(error))
    raise AbeleError(f"There is no place for the compiler's stand-in: {'; '.join(reasons)}. Set ABELE_CACHE_DIR.")


def _write(folder: Path, scripts: Mapping[str, bytes]) -> Path:
    if re.search(r"[^\w/.+@,-]", str(folder)):
        raise OSError(f"make would not take {folder} as one plain word")
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.parent.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {folder.parent}")
    folder.mkdir(exist_ok=True)
    for name, script in scripts.items():
        environment.put(folder / name, script, 0o700)
    return folder
