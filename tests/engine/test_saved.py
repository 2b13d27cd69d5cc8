"""Saved work: resuming exactly, surviving a failed save, and refusing a damaged file."""

import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from engine_models import INPUTS, batches, first_weights, mlp, optimizer, predict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from abele import ops
from abele.errors import AbeleError
from abele.ir import Grouping, Model, OutputMode, Result, StepConfig, Watch
from abele.optim import Clip
from abele.runtime import Engine, files, saved

FORMAT_1 = Path(__file__).with_name("format1.abele")


def busy_model():
    """Has dropout, another random op, a buffer, constants, a branch and a checkpoint."""

    def forward(state, inputs):
        x = inputs["x"] * torch.tensor([1.0, 2, 3, 4, 5]) + torch.randn(3, 5)
        state["seen"].lerp_(x.mean(0), 0.5)
        out = ops.checkpoint(predict(state, x.clamp(max=torch.inf), dropout=0.25))
        (out,) = ops.cond(x.sum() > 0, lambda: [out * 2], lambda: [F.dropout(out, 0.1)])
        loss = F.mse_loss(out, inputs["y"])
        return Result({"loss": loss}, loss)

    return Model(forward, first_weights() | {"seen": torch.zeros(5), "none": torch.zeros(0)}, INPUTS)


def busy_engine():
    config = StepConfig(2, 2, 2, output_modes={"w": OutputMode("final")}, watch={"w": Watch("weight", "b1")}, seed=5)
    engine = Engine(busy_model(), config, optimizer("adam", {"lr": 0.01}, clips=(Clip(1.0),)))
    engine.run(batches(8))
    return engine


def everything(engine):
    outputs = engine.run(batches(8, seed=7))
    return [outputs, engine.read_state(), engine.read_state(replica=1), engine.read_optimizer_state()]


@pytest.fixture
def path(tmp_path):
    saved.save(tmp_path / "model.abele", Engine(mlp(), StepConfig()), "test", {"note": "ü"}, {"a": b"\0\1", "b": b""})
    return tmp_path / "model.abele"


def test_the_stored_graph_carries_on_bit_for_bit(backend, tmp_path):
    engine = busy_engine()
    saved.save(tmp_path / "run", engine, "test")
    assert_close(everything(saved.load(tmp_path / "run", "test").engine()), everything(engine), rtol=0, atol=0)


def test_a_file_can_be_loaded_into_its_model_but_no_other(tmp_path):
    engine = busy_engine()
    saved.save(tmp_path / "run", engine, "test")
    file = saved.load(tmp_path / "run", "test")
    assert (file.config, file.optimizer) == (engine.config, engine.optimizer)
    assert_close(everything(file.engine(busy_model())), everything(engine), rtol=0, atol=0)
    with pytest.raises(AbeleError, match="another model.*'seen'"):
        file.engine(mlp())


def test_format_1_stays_readable():
    """The file holds `mlp(dropout=0.25)` after two Adam steps, and what the next two gave when it was written."""
    file = saved.load(FORMAT_1, "test")
    inputs = {name: torch.tensor(value) for name, value in file.metadata["inputs"].items()}
    engine = file.engine()
    assert_close(engine.run(inputs)["loss"].flatten(), torch.tensor(file.metadata["losses"]))
    assert_close(engine.read_state()["b1"], torch.tensor(file.metadata["b1"]))


def test_what_the_front_end_adds_comes_back(path):
    file = saved.load(path, "test")
    assert (file.metadata, file.blobs, file.inputs) == ({"note": "ü"}, {"a": b"\0\1", "b": b""}, INPUTS)
    with pytest.raises(AbeleError, match="saved by test"):
        saved.load(path, "popart")


def test_groups_are_kept(tmp_path):
    model = mlp()
    model.state["b1"] = torch.randn(2, 7)
    config = StepConfig(2, 1, 4, state_groups={"b1": Grouping(2, 2)}, input_groups={})
    engine = Engine(model, config, optimizer("adam"))
    engine.run(batches(8))
    saved.save(tmp_path / "run", engine, "test")
    assert_close(everything(saved.load(tmp_path / "run", "test").engine()), everything(engine), rtol=0, atol=0)


def test_a_model_that_calls_python_is_saved_without_its_graph(tmp_path):
    model = Model(lambda _, inputs: Result({"out": ops.host_call(lambda x: -x, [inputs["x"]], "f")[0]}), {}, INPUTS)
    saved.save(tmp_path / "run", Engine(model, StepConfig()), "test")
    file, data = saved.load(tmp_path / "run", "test"), batches(1, 1, 1)
    with pytest.raises(AbeleError, match="holds no graph"):
        file.engine()
    assert_close(file.engine(model).run(data)["out"], -data["x"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_truncation_or_change_is_refused(path, data):
    whole, damaged = path.read_bytes(), path.with_name("damaged")
    position = data.draw(st.integers(0, 60) | st.integers(0, len(whole) - 1))
    damaged.write_bytes(whole[:position])
    with pytest.raises(AbeleError, match="truncated"):
        saved.load(damaged, "test")
    damaged.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
    with pytest.raises(AbeleError, match="altered" if position >= 20 else "not saved by|format|truncated|altered"):
        saved.load(damaged, "test")


def test_other_files_are_refused(tmp_path):
    (tmp_path / "model.popef").write_bytes(bytes(range(200)))
    with pytest.raises(AbeleError, match="Poplar SDK.*export it again"):
        saved.load(tmp_path / "model.popef", "test")
    with pytest.raises(AbeleError, match="No such file"):
        saved.load(tmp_path / "missing", "test")


@pytest.mark.parametrize("target", [{"aten": "from_file.default"}, {"primitive": "eval"}, {"torch": "load"}, "print"])
def test_a_graph_can_name_only_tensor_operations(path, target):
    tensors = safetensors.torch.load(files.read_container(path))
    manifest = json.loads(tensors["manifest"].numpy().tobytes())
    manifest["graph"]["nodes"][0][0] = target
    tensors["manifest"] = torch.tensor(list(json.dumps(manifest).encode()), dtype=torch.uint8)
    files.write_container(path, lambda: [safetensors.torch.save(tensors)])
    with pytest.raises(AbeleError, match="saved graph uses|does not follow"):
        saved.load(path, "test").engine()


def test_a_full_disk_leaves_the_previous_file(path):
    before, engine, limits = path.read_bytes(), busy_engine(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(AbeleError, match="Cannot write.*too large"):
            saved.save(path, engine, "test")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_kill_leaves_the_previous_file(path):
    before = path.read_bytes()
    program = (
        "import os, sys; from abele.runtime.files import atomic_write\n"
        "with atomic_write(sys.argv[1]) as file: file.write(b'new'); file.flush(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before


def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    with saved.atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink() and path.read_bytes() == b"new" and path.stat().st_mode & 0o777 == 0o600


def test_names_that_released_pickles_hold_are_still_found():
    import pickle

    import popart
    import poptorch

    assert pickle.loads(b"cabele.popart_enums\nRecomputationType\n.") is popart.RecomputationType
    assert pickle.loads(b"cabele.frontends.poptorch.losses\nidentity_loss\n.") is poptorch.identity_loss
