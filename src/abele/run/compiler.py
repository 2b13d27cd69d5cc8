"""Stands in for a C++ compiler: leaves out the Poplar sources whose ops Abele has, and runs the real one."""

import hashlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from abele.applications.catalogue import Key
from abele.errors import AbeleError
from abele.run import environment, sources

_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C")
_INCLUDE = Path(__file__).parent / "include"
_SDK_LIBRARIES = {*sources.LIBRARIES.split(), "poplibs", "popef", "popdist", "pvti", "pva", "gccs", "poplar_test"}
#: Options whose value may be the next argument. The first kind decides what the preprocessor sees.
_PREPROCESSING = ("-I", "-D", "-U", "-isystem", "-iquote", "-idirafter", "-include")
_WITH_VALUE = (*_PREPROCESSING, "-o", "-l", "-L", "-x", "-MF", "-MT", "-MQ", "-Xlinker")


def main() -> NoReturn:
    split = sys.argv.index("--abele-arguments")
    compiler, arguments = sys.argv[1:split], sys.argv[split + 1 :]
    sys.path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))  # For the files of --ops.
    # A tool such as ccache looks for the compiler again, and must not find a stand-in.
    variables = environment.outside(os.environ)
    try:
        command = [*compiler, *_rewritten(compiler, list(_options(arguments)), variables)]
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, variables)
    except (AbeleError, OSError) as error:
        sys.exit(f"abele run: {error}")


def _options(arguments: Sequence[str]) -> Iterator[list[str]]:
    """Each argument, together with its value if that is the next one."""
    remaining = iter(arguments)
    for argument in remaining:
        value = next(remaining, None) if argument in _WITH_VALUE else None
        yield [argument] if value is None else [argument, value]


def _rewritten(compiler: list[str], options: list[list[str]], variables: dict[str, str]) -> list[str]:
    settings = [word for option in options if option[0].startswith((*_PREPROCESSING, "-std=")) for word in option]
    searched = (re.fullmatch(r"-(?:I|iquote)(.+)", "".join(option)) for option in options)
    folders = [Path(match[1]) for match in searched if match]
    result, is_for_poplar = [], any(word.startswith("-DONNX_NAMESPACE") for word in settings)
    for option in options:
        word = option[0]
        if word.startswith("-l") and "".join(option)[2:] in _SDK_LIBRARIES:
            continue
        if word.endswith(_SUFFIXES) and word[0] != "-" and os.path.isfile(word):
            source = sources.read(Path(word).read_bytes(), Path(word).parent, folders)
            if source.only_version:
                option = [f"-I{_INCLUDE}", word]
            elif source.header and _needs_poplar([*compiler, *settings, word], variables):
                option, is_for_poplar = [_replacement(Path(word), source)], True
        result += option
    # The plain C++ in an op's library relies on types that the SDK's old compilers declared in every header.
    return ["-include", "stddef.h", "-include", "stdint.h"] * is_for_poplar + result


def _needs_poplar(command: list[str], variables: dict[str, str]) -> bool:
    """Only the preprocessor knows whether an `#ifdef` keeps Poplar's headers out."""
    run = subprocess.run([*command, "-M", "-MG"], env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    headers = os.fsdecode(run.stdout).partition(":")[2].split()
    return bool(run.returncode) or any(re.search(rf"(^|/){sources.POPLAR_HEADER.pattern}$", h) for h in headers)


def _replacement(path: Path, source: sources.Source) -> str:
    """A source of the same name that defines no op. It lasts, since a dependency file may name it."""
    shown = path.with_name(path.name.removeprefix(".rendered."))  # cppimport compiles a copy.
    if obstacles := source.obstacles(_is_registered, _is_declared):
        raise AbeleError(f"{shown} is written against Poplar, and has {', '.join(obstacles)}. {_remedy(source)}")
    code = b""
    if source.module:
        code = f"#include <pybind11/pybind11.h>\nPYBIND11_MODULE({source.module}, m) {{ (void)m; }}\n".encode()
    stand_in = environment.folder() / "sources" / hashlib.sha256(code).hexdigest()[:16] / path.name
    environment.put(stand_in, code)
    what = (
        f"is replaced: Abele has {', '.join(source.parts)}" if source.parts else "is left out: only Poplar ops use it"
    )
    print(f"abele run: {shown} {what}.", file=sys.stderr)
    return str(stand_in)


def _remedy(source: sources.Source) -> str:
    if source.offers:
        return "That cannot be built without Poplar. Rewrite it with poptorch or popart: see docs/custom-ops.md."
    steps = []
    if source.ops or source.creates_op:
        domain, name, version = next((key for key in source.ops if _is_missing(key)), ("DOMAIN", "NAME", 1))
        steps.append(f"Write the op in Python, and call abele.register_op({domain!r}, {name!r}, {version}, forward).")
    if source.patterns:
        steps.append("If a pattern changes no result, call abele.register_pattern with its name.")
    return " ".join([*steps, "Put that in a file, and use `abele run --ops FILE.py`: see docs/custom-ops.md."])


def _is_missing(key: Key) -> bool:
    return bool(sources.Source(ops=[key]).obstacles(_is_registered, _is_declared))


def _is_registered(key: Key) -> bool:
    if not environment.op_files():
        return False
    from abele.ops.custom import find_op

    return find_op(*key) is not None


def _is_declared(pattern: str) -> bool:
    if not environment.op_files():
        return False
    from abele.ops.custom import registered_patterns

    return pattern in registered_patterns()
