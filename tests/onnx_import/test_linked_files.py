"""External data of a model whose file is a link."""

import numpy as np
import onnx
import pytest

import popart


@pytest.fixture
def run(tmp_path):
    """Runs `view/m.onnx`, a link to `store/model`. Its data is named `location`, lies at `file` and may have a link."""

    def run(location, file, link=None):
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 11]> g (float[2] x) => (float[2] y) { y = Mul(x, w) }'
        )
        weight = model.graph.initializer.add(name="w", dims=[2], data_type=onnx.TensorProto.FLOAT)
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value=location.format(tmp_path))
        for folder in ("view/sub", "store/sub", "other"):
            (tmp_path / folder).mkdir(parents=True)
        (tmp_path / "store/model").write_bytes(model.SerializeToString())
        (tmp_path / "view/m.onnx").symlink_to("../store/model")
        np.float32([3, 5]).tofile(tmp_path / file)
        if link:
            (tmp_path / link).symlink_to(tmp_path / file)
        device = popart.DeviceManager().createCpuDevice()
        session = popart.InferenceSession(str(tmp_path / "view/m.onnx"), popart.DataFlow(1, ["y"]), device)
        session.prepareDevice()
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO({"x": np.float32([2, 4])}, anchors))
        return anchors["y"].tolist()

    return run


@pytest.mark.parametrize(
    "layout",
    [
        ("w.bin", "store/blob", "view/w.bin"),
        ("sub/w.bin", "store/blob", "view/sub/w.bin"),
        ("w.bin", "view/w.bin"),
        ("w.bin", "store/w.bin"),
        ("sub/w.bin", "store/sub/w.bin"),
    ],
)
def test_data_beside_the_link_or_the_real_file_is_read(run, layout):
    assert run(*layout) == [6, 20]


@pytest.mark.parametrize(
    "layout",
    [
        ("w.bin", "other/blob", "view/w.bin"),
        ("w.bin", "other/blob", "store/w.bin"),
        ("w.bin", "store/sub/blob", "view/w.bin"),
        ("../other/blob", "other/blob"),
        ("../store/blob", "store/blob"),
        ("{}/store/blob", "store/blob"),
    ],
)
def test_other_ways_out_are_refused(run, layout):
    with pytest.raises(popart.popart_exception, match="outside the model's folder"):
        run(*layout)


def test_saving_never_overwrites_linked_data(run, tmp_path):
    run("w.bin", "store/blob", "view/w.bin")
    device = popart.DeviceManager().createCpuDevice()
    options = popart.SessionOptions()
    options.constantWeights = False
    path, flow = str(tmp_path / "view/m.onnx"), popart.DataFlow(1, ["y"])
    session = popart.InferenceSession(path, flow, device, userOptions=options)
    session.prepareDevice()
    with pytest.raises(popart.popart_exception, match="updateExternallySavedTensorLocations"):
        session.modelToHost(str(tmp_path / "out.onnx"))
    session.updateExternallySavedTensorLocations(str(tmp_path / "view/w.bin"), str(tmp_path / "own.bin"))
    session.modelToHost(str(tmp_path / "out.onnx"))
    assert np.fromfile(tmp_path / "own.bin", np.float32).tolist() == [3, 5]
