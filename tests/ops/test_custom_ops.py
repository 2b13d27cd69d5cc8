import ctypes
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from build_custom_ops import build
from tracing import assert_as_eager, record, targets, traced, with_gradients

import abele
from abele import ops
from abele.errors import AbeleError, CompileError


@pytest.fixture(scope="module")
def library():
    ctypes.cdll.LoadLibrary(build())
    return lambda name, **attributes: lambda *inputs: ops.find_op("test.poptorch", name, 1)(inputs, attributes)


def registered(forward, gradient=None, **attributes):
    abele.register_op("test.python", "Op", 1, forward, gradient)
    return lambda *inputs: ops.find_op("test.python", "Op", 1)(inputs, attributes)


def numpy_cube(x, *, scale):
    return torch.from_numpy(scale * np.power(x.numpy(), 3))


def numpy_cube_gradient(grads, inputs, outputs, *, scale):
    return torch.from_numpy(grads[0].numpy() * 3 * scale * inputs[0].numpy() ** 2)


def test_an_op_made_of_torch_calls_is_compiled_and_differentiated():
    op = registered(lambda x, y, *, power: [x.mul_(y) ** power, x + y], power=3)
    reference = with_gradients(lambda x, y: [(x * y) ** 3, x * y + y])
    assert_as_eager(with_gradients(op), torch.randn(4), torch.randn(4), reference=reference)
    assert "call_custom_op" not in targets(record(op, torch.randn(4), torch.randn(4)))


def test_a_given_gradient_replaces_autograds():
    op = registered(lambda x, y: x.round() + y, lambda grads, inputs, outputs: [grads[0] * outputs[0]])
    x, y = torch.tensor([1.2]), torch.tensor([0.5])
    assert [value.item() for value in traced(with_gradients(op), x, y)] == pytest.approx([1.5, 1.5 * np.cos(1), 0])


def test_a_numpy_op_is_called_from_the_graph(backend):
    op = registered(numpy_cube, numpy_cube_gradient, scale=2.0)
    model = with_gradients(lambda x: op(x.T + 1)[0] * 2)
    assert_as_eager(model, torch.randn(2, 3), reference=with_gradients(lambda x: 4 * (x.T + 1) ** 3))


def test_a_missing_or_misshapen_gradient_is_reported():
    with pytest.raises(AbeleError, match="test.python::Op.*registered without one"):
        record(with_gradients(registered(numpy_cube, scale=1.0)), torch.ones(2))
    with pytest.raises(AbeleError, match=r"gave \[\] for input 0, of shape \[2\]"):
        record(with_gradients(registered(torch.exp, lambda grads, *_: grads[0].sum())), torch.ones(2))


def test_shapes_must_not_depend_on_values():
    op = registered(lambda x: x[x > 0])
    with pytest.raises(AbeleError, match=r"returned \[float32\[2\]\], but \[float32\[0\]\]"):
        traced(op, torch.ones(2))


def test_cpp_op_with_a_gradient(library, backend):
    op = library("AddVecScalarMulFloat", vec=[1.0, 2.0], scalar=3)
    reference = with_gradients(lambda x: (x.T + torch.tensor([1.0, 2.0])) * 3)
    assert_as_eager(with_gradients(lambda x: op(x.T)), torch.randn(2, 5), reference=reference)


def test_cpp_op_with_strings_and_its_own_shapes(library):
    op = library("ThreeReduceOp", reductions=["sum", "mean", "sum"])
    args = torch.randn(3), torch.randn(2, 2), torch.randn(1)
    assert_as_eager(op, *args, reference=lambda x, y, z: (x.sum(), y.mean(), z.sum()))


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("ReduceOp", {}, "'reduction' is missing"),
        ("ReduceOp", {"reduction": 1}, "is a number, but a string is expected"),
        ("ReduceOp", {"reduction": "max"}, "unknown reduction 'max'"),
        ("AddScalarInt", {"scalar": 1.5}, "is a float, but an int is expected"),
        ("AddScalarFloat", {"scalar": [1.0, 2.0]}, "is a list"),
        ("AddScalarFloat", {"scalar": None}, "not a float, an int"),
        ("AddScalarInt", {"scalar": 1}, "AddScalarInt.*failed"),
    ],
)
def test_cpp_errors_reach_python(library, name, attributes, message):
    with pytest.raises(AbeleError, match=message):
        traced(library(name, **attributes), torch.ones(2))


def test_an_unknown_op_names_the_nearest(library):
    assert ops.find_op("test.poptorch", "ReduceOp", 2) is None
    assert "Did you mean custom op test.poptorch::ReduceOp (version 1)" in ops.missing_op_message(
        "test.poptorch", "ReduceOp", 2
    )


def test_a_library_loads_before_torch_and_twice(tmp_path):
    copy = shutil.copy(build(), tmp_path / "copy.so")
    script = "import ctypes, sys; [ctypes.CDLL(path) for path in sys.argv[1:]]"
    result = subprocess.run([sys.executable, "-c", script, build(), copy], capture_output=True, text=True, check=True)
    assert "test.poptorch::ReduceOp (version 1) is already loaded" in result.stderr


def test_a_failed_build_shows_the_compilers_message_and_leaves_no_file(tmp_path):
    source = tmp_path / "my op.cpp"
    source.write_text("int broken( {")
    with pytest.raises(CompileError, match=r"my op.cpp:1"):
        abele.build_op_library(source, tmp_path / "op.so")
    assert list(tmp_path.iterdir()) == [source]
