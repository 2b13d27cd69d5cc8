"""A broken model is refused with a `popart_exception` that names the node, the tensor or the file."""

import contextlib
import cProfile
import pstats

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from onnx_models import infer, model_of, onnxruntime_results, session_of, step

import popart
from abele.onnx.graph import MAX_DEPTH

X = {"x": np.ones((2, 3), np.float32)}
W = np.arange(12, dtype=np.float32).reshape(3, 4)


def refused(model, match):
    with pytest.raises(popart.popart_exception, match=match):
        session_of(model, ["y"])


def test_an_op_for_classical_machine_learning_is_called_that():
    model = model_of([node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml")], X)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    refused(model, "ONNX's ops for classical machine learning")


def layer():
    nodes = [node("MatMul", ["x", "w"], ["h"], "product"), node("Softmax", ["h"], ["y"], axis=1)]
    return model_of(nodes, X, initializers={"w": W})


@pytest.mark.parametrize(
    ("nodes", "initializers", "match"),
    [
        ([node("Add", ["x", "b"], ["y"], "first"), node("Neg", ["y"], ["b"])], {}, "cycle.*first"),
        ([node("Neg", ["y"], ["y"], "itself")], {}, "cycle.*itself"),
        ([node("Neg", ["z"], ["y"], "reader")], {}, "reader.*'z', which no input"),
        ([node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["y"], "again")], {}, "again.*defines the tensor 'y'"),
        ([node("Rellu", ["x"], ["y"], "typo")], {}, "typo.*Did you mean 'Relu'"),
        ([node("Relu", ["x"], ["y"], "extra", alpha=1.0)], {}, "extra.*no attribute 'alpha'"),
        ([node("Add", ["x"], ["y"], "lonely")], {}, "lonely"),
        ([node("Relu", ["x"], ["y", "z"], "greedy")], {}, "greedy.*names 2 outputs"),
        ([node("Concat", ["x"], ["y"], "join", axis="last")], {}, "join"),
        ([node("MatMul", ["x", "x"], ["y"], "product")], {}, "product.*contracting dimensions"),
        ([node("Add", ["x", "i"], ["y"], "mixed")], {"i": np.int32(1)}, "mixed.*FLOAT and INT32"),
        ([node("Reshape", ["x", "s"], ["y"], "fold")], {"s": [4, 4]}, "fold"),
        ([node("Reshape", ["x", "s"], ["y"], "fold")], {"s": [3.0, 2.0]}, "fold"),
        ([node("Gather", ["x", "i"], ["y"], "pick")], {"i": 7}, "pick"),
        ([node("Expand", ["x", "s"], ["y"], "vast")], {"s": [2**40, 2, 3]}, "vast.*past the limit"),
        ([node("ConstantOfShape", ["s"], ["y"], "vast")], {"s": [2**20, 2**20]}, "vast.*past the limit"),
        ([node("Tile", ["x", "s"], ["y"], "vast")], {"s": [2**20, 2**20]}, "vast.*past the limit"),
        ([node("Range", ["a", "b", "a"], ["y"], "vast")], {"a": 1, "b": 2**50}, "vast.*past the limit"),
        ([node("Range", ["a", "a", "b"], ["y"], "still")], {"a": 1, "b": 0}, "still"),
        (
            [
                node("ConstantOfShape", ["s"], ["column"]),
                node("Transpose", ["column"], ["row"]),
                node("Add", ["column", "row"], ["y"], "outer"),
            ],
            {"s": [2**20, 1]},
            "outer.*past the limit",
        ),
    ],
)
def test_a_faulty_node_is_named(nodes, initializers, match):
    refused(model_of(nodes, X, initializers=initializers), match)


def test_a_session_survives_an_index_out_of_range():
    model = model_of([node("Gather", ["w", "i"], ["y"])], {"i": np.array([0], np.int32)}, initializers={"w": W})
    session = session_of(model, ["y"])
    with pytest.raises(popart.popart_exception, match="out of range"):
        step(session, {"i": np.array([3], np.int32)})
    np.testing.assert_array_equal(step(session, {"i": np.array([-1], np.int32)})["y"], W[2:])


@pytest.mark.parametrize(
    ("spoil", "match"),
    [
        (lambda m: m.graph.initializer[0].dims.append(2), "'w' does not hold the data"),
        (lambda m: m.graph.initializer[0].dims.append(2**40), "'w'.*past the limit"),
        (lambda m: m.graph.initializer[0].dims.append(-1), "'w'.*negative"),
        (lambda m: setattr(m.graph.initializer[0], "data_type", 999), "'w'.*data type"),
        (lambda m: setattr(m.graph.input[0].type.tensor_type, "elem_type", TensorProto.STRING), "'x'.*STRING"),
        (lambda m: setattr(m.graph.input[0].type.tensor_type.shape.dim[0], "dim_param", "n"), "'n'.*InputShapeInfo"),
        (lambda m: setattr(m.opset_import[0], "version", 999), "opset 999"),
        (lambda m: m.ClearField("opset_import"), "names no ONNX opset"),
        (lambda m: m.ClearField("graph"), "holds no graph"),
    ],
)
def test_a_faulty_declaration_is_named(spoil, match):
    spoil(model := layer())
    refused(model, match)


def test_every_truncation_is_refused(tmp_path):
    data, path = layer().SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(data) - 1):
        with pytest.raises(popart.popart_exception):
            session_of(data[:length], ["y"])
    path.write_bytes(data[:-30])
    refused(str(path), "cut.onnx.*truncated")


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=2))
def test_changed_bytes_are_refused_or_read_as_onnxruntime_reads_them(changes):
    data = bytearray(layer().SerializeToString())
    for position, value in changes:
        data[position % len(data)] = value
    with contextlib.suppress(popart.popart_exception):
        ours = step(session_of(bytes(data), ["y"]), X)["y"]
        try:
            (theirs,) = onnxruntime_results(bytes(data), X)
        except Exception:  # ONNX Runtime is stricter, and its exceptions have no common base.
            return
        np.testing.assert_allclose(ours, theirs, atol=1e-6, strict=True)


@pytest.fixture
def split_model(tmp_path):
    """The path of a model whose weights lie in `w.bin` beside it."""
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "net.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_external_data_is_found_beside_the_model(split_model):
    np.testing.assert_array_equal(step(session_of(str(split_model), ["h"]), X)["h"], X["x"] @ W)


def test_missing_and_short_external_data(split_model):
    split_model.with_name("w.bin").write_bytes(b"short")
    refused(str(split_model), "w.bin.*truncated")
    split_model.with_name("w.bin").unlink()
    refused(str(split_model), "w.bin.*tensor 'w'")


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("location", "", "No location information"),
        ("length", "0", "Invalid 'length'"),
        ("offset", "-4", "Invalid 'off"),
    ],
)
def test_a_bad_entry_for_external_data(split_model, key, value, phrase):
    model = onnx.load(split_model, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    split_model.write_bytes(model.SerializeToString())
    refused(str(split_model), phrase)


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(split_model, tmp_path, route):
    outside = split_model.with_name("w.bin").rename(tmp_path / "w.bin")
    split_model.with_name("link.bin").symlink_to(outside)
    model = onnx.load(split_model, load_external_data=False)
    location = {"relative": "../w.bin", "absolute": str(outside), "link": "link.bin"}[route]
    model.graph.initializer[0].external_data[0].value = location
    split_model.write_bytes(model.SerializeToString())
    refused(str(split_model), "outside the model's folder")


def calling(depth, calls):
    """A model in which each of `depth` functions calls the next so many times."""
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    names = ["a", *(f"t{index}" for index in range(calls - 1)), "b"]
    functions = [helper.make_function("local", f"f{depth}", ["a"], ["b"], [node("Neg", ["a"], ["b"])], opsets)]
    for level in range(1, depth):
        body = [node(f"f{level + 1}", [names[i]], [names[i + 1]], domain="local") for i in range(calls)]
        functions.append(helper.make_function("local", f"f{level}", ["a"], ["b"], body, opsets))
    return model_of([node("f1", ["x"], ["y"], domain="local")], X, opset=18, functions=functions)


def test_limits_on_nesting_and_size():
    np.testing.assert_array_equal(infer(calling(MAX_DEPTH, 1), X)[0], -X["x"])
    refused(calling(MAX_DEPTH + 1, 1), f"more than {MAX_DEPTH} deep")
    refused(calling(12, 10), "limit of 1000000 nodes")
    endless = calling(2, 1)
    endless.functions[1].node[0].op_type = "f1"
    refused(endless, "may not call itself")


def test_work_grows_in_step_with_the_graph():
    def calls(count):
        with cProfile.Profile() as profile:
            builder = popart.Builder()
            y = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 2]))
            for _ in range(count // 2):
                y = builder.aiOnnx.tanh([builder.aiOnnx.add([y, builder.addInitializedInputTensor(W[:2, :2].copy())])])
            session_of(builder.getModelProto(), [y])
        return pstats.Stats(profile).total_calls

    calls(2)
    assert calls(200) < 4.2 * calls(50)
