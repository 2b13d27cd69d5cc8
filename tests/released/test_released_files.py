"""What the first release stored resumes where that release went on. `write.py` tells how the files were made."""

import pytest
import torch
from popart_models import data, run, weights_of
from poptorch_models import Regressor
from released.write import HERE, OPTIMIZERS, popart_session
from torch.testing import assert_close

import poptorch

STORED = torch.load(HERE / "checkpoints.pt")
#: The files come from one CPU, and another may round a sum differently.
ROUNDING = {"rtol": 0, "atol": 1e-6}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("saved_again", [False, True])
def test_state_dicts(name, saved_again):
    model, stored = Regressor(), STORED[name]
    optimizer = OPTIMIZERS[name](model.parameters())
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    if saved_again:
        trainer.compile(*STORED["batch"])
        optimizer.load_state_dict(optimizer.state_dict())
    trainer(*STORED["batch"])
    assert_close(model.state_dict(), stored["next"], **ROUNDING)


@pytest.mark.parametrize(
    "load",
    [lambda: poptorch.load(HERE / "sgd.poptorch"), lambda: torch.load(HERE / "trainer.pt", weights_only=False)],
    ids=["exported", "pickled"],
)
def test_whole_trainers(load):
    trainer = load()
    trainer(*STORED["batch"])
    assert_close(trainer.state_dict(), STORED["sgd"]["next"], **ROUNDING)


@pytest.mark.parametrize("file", ["sgd.onnx", "sgd.popef"])
def test_popart_files(file):
    session = popart_session()
    (session.resetHostWeights if file.endswith("onnx") else session.loadExecutable)(str(HERE / file))
    session.weightsFromHost()
    run(session, data())
    weights = {name: torch.tensor(value) for name, value in weights_of(session, STORED["popart"]).items()}
    assert_close(weights, STORED["popart"], **ROUNDING)
