"""`CXX` as people set it, for native code, libraries of custom ops and `abele info`."""

import ctypes
import json
import shlex
import shutil

import pytest

import abele
from abele.backends.native import cache
from abele.cli import main
from abele.errors import CompileError

SOURCE = """
#ifndef ANSWER
#define ANSWER 1
#endif
extern "C" int answer() { return ANSWER; }
extern "C" int is_nan(float x) { return x != x; }
"""


@pytest.mark.parametrize(
    ("cxx", "answer"),
    [("{path}", 1), ("{quoted} -DANSWER=2", 2), (" env c++  -pthread '-DANSWER=(1 + 2)' ", 3), (" ", 1)],
)
def test_the_command_is_used_everywhere(tmp_path, monkeypatch, capsys, cxx, answer):
    path = tmp_path / "my tools" / "c++"
    path.parent.mkdir()
    path.write_text('#!/bin/sh\nexec c++ "$@"\n')
    path.chmod(0o700)
    monkeypatch.setenv("CXX", cxx.format(path=path, quoted=shlex.quote(str(path))))
    assert cache.library(SOURCE, tmp_path).answer() == answer
    (tmp_path / "op.cpp").write_text(SOURCE)
    assert ctypes.CDLL(abele.build_op_library(tmp_path / "op.cpp", tmp_path / "op.so")).answer() == answer
    main(["info", "--json"])
    shown = json.loads(capsys.readouterr().out)["compiler"]
    assert shown.startswith(("/", "'/")) and ("-DANSWER" in shown) == (answer > 1)


def test_an_argument_that_defines_no_macro_has_its_own_entry(tmp_path, monkeypatch):
    for answer in (4, 5):
        (tmp_path / str(answer)).mkdir()
        (tmp_path / str(answer) / "answer.h").write_text(f"#define ANSWER {answer}")
        monkeypatch.setenv("CXX", shlex.join(["c++", f"-I{tmp_path / str(answer)}"]))
        assert cache.library(f"#include <answer.h>\n{SOURCE}", tmp_path).answer() == answer


def test_fast_math_does_not_reach_the_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "c++ -ffast-math")
    assert cache.library(SOURCE, tmp_path).is_nan(ctypes.c_float(float("nan"))) == 1


def test_an_op_library_is_built_again_only_for_other_arguments(tmp_path, monkeypatch):
    def build(cxx, *flags):
        monkeypatch.setenv("CXX", cxx)
        library = abele.build_op_library(tmp_path / "op.cpp", tmp_path / "op.so", flags)
        answer = ctypes.CDLL(shutil.copy(library, tmp_path / f"{len(list(tmp_path.iterdir()))}.so")).answer()
        return answer, library.stat().st_mtime_ns

    (tmp_path / "op.cpp").write_text(SOURCE)
    first = build("c++ -DANSWER=6")
    assert first == build("c++ -DANSWER=6") == build("no-such-compiler") and first[0] == 6
    assert (build("c++ -DANSWER=7")[0], build("c++", "-DANSWER=8")[0]) == (7, 8)


def test_an_open_quote_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "c++ '-g")
    with pytest.raises(CompileError, match="CXX is .* cannot be split"):
        cache.library(SOURCE, tmp_path)
