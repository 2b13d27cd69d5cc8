"""The Python in a notebook's cells, read as IPython reads it, with every line left in its place.

IPython's own transformer would not do: it drops and joins lines, hides the code of `%time` in a string, and needs a
running shell for a magic without its `%`.
"""

import contextlib
import itertools
import json
import re
import textwrap
import tokenize

from abele.cli.sources import parse

#: Magics that run Python, with the letters of their options that take a value.
_RUN_PYTHON = {
    "time": "",
    "timeit": "nrpv",
    "prun": "lsTD",
    "debug": "b",
    "memit": "rti",
    "lprun": "fmDTu",
    "mprun": "fT",
}
#: What follows `%%` in the other cells whose body is Python.
_PYTHON_BODY = re.compile(r"(capture|px|ipytest|(script\s+(\S*/)?)?(python3?|pypy3?|python3\.\d+))(\s|$)")
_WRITES = re.compile(r"\s*%%(?:write)?file\s.*?(\.\w+)['\"]?(?:\s+(?:-a|--append))?[ \t]*$", re.MULTILINE)
#: The line magics and shell aliases of IPython, its kernel and common extensions. They work without `%` in a cell of
#: one line.
_AUTOMAGIC = {
    *_RUN_PYTHON,
    *"""aimport alias alias_magic autoawait autocall automagic autoreload autosave bookmark cat cd clear code_wrap
    colors conda config connect_info cp dhist dirs doctest_mode dotenv ed edit env gui hist history killbgscripts ldir
    less lf lk ll load load_ext loadpy logoff logon logstart logstate logstop ls lsmagic lx macro magic mamba man
    matplotlib micromamba mkdir more mv notebook page pastebin pdb pdef pdoc pfile pinfo pinfo2 pip popd pprint
    precision psearch psource pushd pwd pycat pylab qtconsole quickref recall rehashx reload_ext rep rerun reset
    reset_selective rm rmdir run save sc set_env store sx system tb tensorboard unalias unload_ext uv watermark who
    who_ls whos xdel xmode""".split(),  # noqa: SIM905
}
_PROMPTS = (re.compile(r"^(>>>|\.\.\.)( |$)"), re.compile(r"^(In \[\d+\]: |\s*\.{3,}: ?)"))
_ESCAPE = re.compile(r"[%!?,;/]")
_ASSIGNMENT = re.compile(r"((?:[\w.,:*\s]|\[[^\]]*\]|\([^)]*\))+=\s*)([%!].*)")
_HELP = re.compile(r"[^#'\"]*[\w*\]]\?\??\s*$")
_MAGIC = re.compile(r"%+(\w+)(?:\s+|$)(.*)")


def code_cells(notebook: bytes) -> list[tuple[int, str]]:
    """The number and the text of each code cell. A notebook in another language has none."""
    content = json.loads(notebook)
    try:
        language = content.get("metadata", {}).get("kernelspec", {}).get("language") or "python"
        cells = enumerate(content["cells"] if "python" in language.lower() else [], 1)
        return [
            (number, re.sub(r"\r\n?", "\n", "".join(cell["source"])))
            for number, cell in cells
            if cell["cell_type"] == "code"
        ]
    except (KeyError, TypeError, AttributeError):
        raise ValueError("it is not a notebook of format 4") from None


def written_suffix(cell: str) -> str:
    """The suffix of the file that a `%%writefile` cell writes. For any other cell it is empty."""
    return found[1].lower() if (found := _WRITES.match(cell)) else ""


def python_of(cell: str) -> str:
    lines = textwrap.dedent(cell).split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    for prompt in _PROMPTS:
        if filled and prompt.match(lines[filled[0]]) and not lines[filled[0]].startswith("..."):
            lines = [prompt.sub("", line) for line in lines]
    first = next((index for index in filled if not lines[index].lstrip().startswith("#")), None)
    if first is None:
        return ""
    if lines[first].startswith("%%"):
        return "\n" * first + _cell_magic(lines[first], "\n".join(lines[first + 1 :]))
    if filled[0] == first and _continued_to(lines, first) > filled[-1] and _is_automagic(lines[first]):
        lines[first] = "%" + lines[first]
    index = 0
    while index < len(lines):
        code = lines[index].lstrip()
        indent, end = lines[index].removesuffix(code), _continued_to(lines, index)
        if (plain := _without_magic(code)) is None:
            lines[index:end] = [f"{indent}pass", *[""] * (end - index - 1)]
        else:
            lines[index], end = indent + plain, index + _statement_length(plain, lines, index + 1)
        index = end
    return "\n".join(lines)


def _cell_magic(head: str, body: str) -> str:
    magic = _MAGIC.match(head)
    if magic and magic[1] in _RUN_PYTHON:
        return f"{_statement(*magic.groups())}\n{python_of(body)}"
    if _PYTHON_BODY.match(head, 2) or written_suffix(head) == ".py":
        return f"\n{python_of(body)}"
    return ""


def _is_automagic(line: str) -> bool:
    name = re.match(r"(\w+)\s+[^\s=,]", line)
    if not name or name[1] not in _AUTOMAGIC:
        return False
    try:
        parse(line)  # As in `run (x)`, where the name may well be the user's own.
    except SyntaxError:
        return True
    return False


def _without_magic(code: str) -> str | None:
    """The Python in the first line of a statement, or None if it is a command for IPython alone."""
    if assignment := _ASSIGNMENT.match(code):
        target, command = assignment.groups()
        inner = _without_magic(command)
        if inner is None:
            return None if command.endswith("\\") else f"{target}get_ipython()"
        return target + inner if re.match(r"%time\s", command) else inner
    if (magic := _MAGIC.match(code)) and magic[1] in _RUN_PYTHON:
        return _without_magic(_statement(*magic.groups())) or None
    return None if _ESCAPE.match(code) or _HELP.match(code) else code


def _statement(magic: str, arguments: str) -> str:
    """What is left of a magic's arguments after its options."""
    valued = _RUN_PYTHON[magic]
    short = rf"|-[a-zA-Z]*?[{valued}]\s*\S+|-[a-zA-Z]+" if valued else ""
    return re.sub(rf"^(?:(?:--breakpoint\s+\S+|--\S*{short})(?:\s+|$))*", "", arguments)


def _continued_to(lines: list[str], start: int) -> int:
    """The index after the last of the lines that backslashes join to this one."""
    return next((index + 1 for index in range(start, len(lines)) if not lines[index].endswith("\\")), len(lines))


def _statement_length(first: str, lines: list[str], rest: int) -> int:
    """How many lines a statement takes. Within its strings and brackets, `%` and `!` are Python's."""
    source = (f"{line}\n" for line in itertools.chain([first], itertools.islice(lines, rest, None)))
    if first and not first.startswith("#"):
        with contextlib.suppress(tokenize.TokenError, SyntaxError):
            tokens = tokenize.generate_tokens(lambda: next(source, ""))
            return next((token.start[0] for token in tokens if token.type == tokenize.NEWLINE), 1)
    return 1
