"""`abele run`, as a user starts it, on small projects in the style of Graphcore's."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from abele import cxx
from abele.cli import main
from abele.run import environment, sources, start

ABELE = [sys.executable, "-m", "abele.cli"]


def op_source(domain, name):
    return f"""
        #include <popart/opmanager.hpp>
        const popart::OperatorIdentifier Forward = {{"{domain}", "{name}", 1}};
        const popart::OperatorIdentifier Backward = {{"{domain}",
                                                     "{name}Grad", 1}};
        static popart::OpCreator<Op> creator(Forward);
    """


PLAIN = 'extern "C" int answer() { return 42; }'
PATTERN = '#include <popart/patterns/patterns.hpp>\nstatic popart::PatternCreator<P>\n  creator("{}", true);'


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("CXX", "CC", environment.VARIABLE):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))

    return write


def run(*command, **options):
    return subprocess.run([*ABELE, "run", *command], capture_output=True, text=True, **options)


def verdicts(capsys, *paths):
    status = main(["check", "--json", *paths])
    return status, {f["file"]: f["kind"] for f in json.loads(capsys.readouterr().out)["findings"]}


def test_make_builds_a_library_that_loads_and_whose_ops_work(write, capsys):
    write(
        {
            "ops/cube.cpp": '#include "cube.hpp"',
            "ops/cube.hpp": op_source("com.acme", "Cube"),
            "ops/mine.cpp": op_source("my.ops", "Twice"),
            "ops/pattern.cpp": PATTERN.format("MyPattern"),
            "ops/tiles.cpp": "#include <poputil/TileMapping.hpp>\nvoid spread(poplar::Graph &graph) {}",
            "plain.cpp": "size_t unused;\n" + PLAIN,
            "Makefile": "ops.so: cube.o mine.o pattern.o tiles.o\n"
            "\tg++ -fPIC -DONNX_NAMESPACE=onnx plain.cpp $^ -shared -Wl,--no-undefined -lpopart -l poplar -lm -o $@\n"
            "%.o: ops/%.cpp\n\t$(CXX) -c -Wall -Werror -MMD -fPIC $<\n-include *.d\n",
            "port/factor.py": "FACTOR = 2",
            "port/my ops.py": """
                import abele
                from factor import FACTOR
                abele.register_op("my.ops", "Twice", 1, lambda x: FACTOR * x)
                abele.register_pattern("MyPattern")
            """,
            "train.py": """
                import ctypes, subprocess, torch, poptorch, abele
                subprocess.run(["make", "-s"], check=True)
                subprocess.run(["make", "-q"], check=True)
                torch.ops.load_library("ops.so")
                def model(x):
                    cubed = poptorch.custom_op([x], "Cube", "com.acme", 1, [x])
                    return poptorch.custom_op(cubed, "Twice", "my.ops", 1, [x])[0]
                options = poptorch.Options()
                options._Popart.setPatterns({"MyPattern": True})
                compiled = poptorch.inferenceModel(model, options)
                print(ctypes.CDLL("./ops.so").answer(), compiled(torch.tensor(3.0)).item())
                print(abele.report(compiled).backend)
            """,
        }
    )
    result = run("--ops", "port/my ops.py", sys.executable, "train.py", env=os.environ | {"ABELE_BACKEND": "native"})
    assert result.stdout.split() == ["42", "54.0", "native"], result.stderr
    assert [line for line in result.stderr.splitlines() if line.startswith("abele run")] == [
        "abele run: ops/cube.cpp is replaced: Abele has com.acme::Cube (version 1).",
        "abele run: ops/mine.cpp is replaced: Abele has my.ops::Twice (version 1).",
        "abele run: ops/pattern.cpp is replaced: Abele has the pattern MyPattern.",
        "abele run: ops/tiles.cpp is left out: only Poplar ops use it.",
    ]
    status, kinds = verdicts(capsys, ".")
    assert (status, set(kinds.values()), len(kinds)) == (0, {"run", "inert"}, 6)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (op_source("my.ops", "Odd"), "my.ops::Odd (version 1). Write the op in Python, and call abele.register_op("),
        (op_source("com.acme", "Cube") + op_source("com.acme", "Square"), "has com.acme::Square (version 1). "),
        (PATTERN.format("Fuse"), "the pattern Fuse. If a pattern changes no result, call abele.register_pattern"),
        ("#include <popart/op.hpp>\npopart::OpCreator<A> a(id());", "an op whose name is not written out"),
        (op_source("com.acme", "Cube") + "auto main() -> int {}", "a C++ program"),
        ('#include <poplar/Engine.hpp>\nPYBIND11_MODULE(tiles, m) { m.def("f", f); }', "the Python module tiles"),
    ],
)
def test_what_cannot_be_replaced_stops_the_build_and_fails_the_check(write, capsys, source, message):
    write({"my $op's.cpp": source})
    result = run("g++", "-shared", "my $op's.cpp", "-o", "op.so")
    assert result.returncode == 1 and not os.path.exists("op.so")
    assert all(part in result.stderr for part in ("my $op's.cpp", message, "docs/custom-ops.md")), result.stderr
    assert verdicts(capsys, ".") == (1, {"my $op's.cpp": "port"})


def test_other_cpp_compiles_as_usual_with_the_users_compiler(write):
    source = """
        // #include <popart/op.hpp>
        #ifdef __IPU__
        #include <poplar/Vertex.hpp>
        #endif
        int main() { return STATUS; }
    """
    version = '#include <poplar/Graph.hpp>\nint main() { return poplar::packageHash() == "abele" ? 5 : 0; }'
    write({"a.cpp": source, "version.cpp": version, "bad.cpp": "int broken( {"})
    script = "$CXX a.cpp -o a; ./a; echo $?; c++ version.cpp -lpoplar -o v; ./v; echo $?; $CXX bad.cpp"
    result = run("sh", "-c", script, env=os.environ | {"CXX": "g++ -DSTATUS=7"})
    assert (result.stdout.split(), result.returncode) == (["7", "5"], 1)
    assert "bad.cpp:1" in result.stderr and "abele run" not in result.stderr


def test_setup_py_builds_an_extension(write):
    setup = """
        from setuptools import Extension, setup
        setup(name="ops", py_modules=[], ext_modules=[Extension("ops", ["op.cpp", "plain.cpp"], libraries=["popart"])])
    """
    write({"setup.py": setup, "op.cpp": op_source("custom.ops", "LeakyRelu"), "plain.cpp": PLAIN})
    assert run(sys.executable, "setup.py", "build_ext", "--inplace").returncode == 0
    load = "import ctypes, sysconfig; print(ctypes.CDLL('./ops' + sysconfig.get_config_vars()['SO']).answer())"
    assert run(sys.executable, "-c", load).stdout == "42\n"


def test_removed_names_are_back_and_nothing_else_changes(write):
    program = """
        import collections, fractions, pickle, sys
        assert "torch" not in sys.modules and "numpy" not in sys.modules and sys.modules["sitecustomize"].MINE
        import numpy as np, torch
        from torch._six import inf
        assert np.in1d([[1, 2]], [2]).tolist() == [False, True] and np.float is float and collections.Mapping
        torch.save(fractions.Fraction(1, 3), "object.pt")
        try:
            torch.load("object.pt")
        except pickle.UnpicklingError:
            print("refused")
    """
    write({"program.py": program, "mine/sitecustomize.py": "MINE = True"})
    search = os.pathsep.join(filter(None, ["mine", os.environ.get("PYTHONPATH")]))
    result = run(sys.executable, "program.py", env=os.environ | {"PYTHONPATH": search})
    assert result.stdout == "refused\n", result.stderr
    assert sorted(os.listdir()) == ["cache", "mine", "object.pt", "program.py"]


def test_arguments_input_and_status_pass_through(write):
    words = ["$(touch x)", "a b", "", "--ops", "--", "-h", "*", "é"]
    script = "import json, sys; print(json.dumps([*sys.argv[1:], input()])); sys.exit(23)"
    result = run("--", sys.executable, "-c", script, *words, input="typed\n")
    assert (result.returncode, json.loads(result.stdout), os.listdir()) == (23, [*words, "typed"], ["cache"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_reaches_the_command(write, number):
    with subprocess.Popen([*ABELE, "run", "sh", "-c", "echo; exec sleep 60"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == -number


def test_mistakes(write):
    write({"text": "no program", "bad.py": "def ("})
    commands = [[], ["--ops", "absent.py", "true"], ["--ops", "bad.py", "true"], ["./absent"], ["./text"]]
    results = [run(*command) for command in commands]
    assert [result.returncode for result in results] == [2, 2, 2, 127, 126]
    assert all(result.stderr.startswith("abele: ") for result in results)


@pytest.mark.parametrize("inner", [False, True])
def test_with_poprun(write, inner):
    poprun = [sys.executable, "-m", "abele.launch", "--num-instances", "2", "--num-replicas", "2"]
    write({"op.cpp": op_source("ai.graphcore", "RemapCE")})
    build = ["sh", "-c", "g++ -shared op.cpp -lpopart -o op$RANK.so"]
    command = [*poprun, *ABELE, "run", *build] if inner else [*ABELE, "run", *poprun, *build]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and {"op0.so", "op1.so"} <= set(os.listdir()), result.stderr


def test_abeles_own_compiler_is_the_real_one_however_deep_the_runs(write, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "g++ -DA='b c'")
    before = cxx.compiler()
    for name, value in start.inside(start.inside(os.environ, []), []).items():
        monkeypatch.setenv(name, value)
    assert os.environ["CXX"].startswith(str(tmp_path)) and cxx.compiler() == before


@pytest.mark.parametrize(
    "declaration",
    [
        'OperatorIdentifier id("my.ops", "Op", 2);',
        'const popart::OperatorIdentifier Op::ID{"my.ops","Op",2u,{1,1},1};',
        '#define DOMAIN "my.ops"\nreturn OperatorIdentifier{DOMAIN,\n"Op", // name\n2, /* inputs */ {3, 3}};',
        'constexpr char kName[] = "Op"; const int kVersion = 2; OpDefinitions({{{"my.ops", ns::kName, kVersion}, d}});',
        'log("http://a"); OperatorIdentifier a = {"my.ops", "Op", 2}, b = {"my.ops", "OpInplace", 2}; f("a", "b", 1);',
    ],
)
def test_the_ways_to_name_an_op(declaration):
    assert sources.read(f"#include <popart/op.hpp>\n{declaration}".encode(), None).ops == [("my.ops", "Op", 2)]


@given(st.lists(st.sampled_from(['"', "'", "/*", "*/", "//", "\n", "\\", "{", ",", "(", '"a.b"', "1", "\0", "\xe9"])))
def test_any_text_can_be_read(pieces):
    assert sources.read(b"#include <poplar/Graph.hpp>\n" + "".join(pieces).encode("latin-1"), None).line == 1


def test_the_check_knows_private_names_and_removed_ones(write, capsys):
    program = """
        import numpy as np, torch, poptorch, sysconfig
        from poptorch._args_parser import ArgsParser
        torch.ops.poptorch.push_name_scope("a")
        poptorch.custom_op([x], f"L{p}Distance", "ai.graphcore", 1, [x])
        np.in1d(a, b), np.int32, sysconfig.get_config_vars()["SO"]
        torch.ops.poptorch.push_namescope("a")
        torch.ops.poptorch.start_for_loop([x])
        poptorch.custom_op([x], f"{name}Distance", "my.ops", 1, [x])
    """
    write({"a.py": program})
    main(["check", "--json", "a.py"])
    found = [(finding["line"], finding["kind"]) for finding in json.loads(capsys.readouterr().out)["findings"]]
    assert found == [(5, "run"), (5, "run"), (6, "missing"), (7, "refused"), (8, "port")]
