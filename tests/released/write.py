"""Writes this folder's files. They stand for what users stored with release 1f0f360, so run it only on that code."""

import tempfile
from pathlib import Path

import torch
from popart_models import Classifier, data, run, weights_of
from poptorch_models import Regressor, batch

import popart
import poptorch
from poptorch import optim

HERE = Path(__file__).parent
_SCALED = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "loss_scaling": 100.0}
OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, **_SCALED),
    "half velocity": lambda p: optim.SGD(p, **_SCALED, velocity_accum_type=torch.half),
    "combined": lambda p: optim.SGD(p, **_SCALED, use_combined_accum=True, velocity_scaling=3.0),
    "adamw": lambda p: optim.AdamW(p, 0.1, loss_scaling=100.0),
    "rmsprop": lambda p: optim.RMSprop(p, momentum=0.5),
    "torch sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
}


def popart_session():
    values = {"defaultLearningRate": (0.1, True), "defaultMomentum": (0.9, True), "lossScaling": (100.0, True)}
    optimizer = popart.SGD(values, [], popart.SGDAccumulatorAndMomentum.Separate)
    return Classifier().training(optimizer, device=popart.DeviceManager().acquireAvailableDevice(1))


def main():
    torch.manual_seed(0)
    stored = {"batch": batch()}
    for name, make in OPTIMIZERS.items():
        model = Regressor()
        optimizer = make(model.parameters())
        trainer = poptorch.trainingModel(model, optimizer=optimizer)
        trainer(*stored["batch"]), trainer(*stored["batch"])
        with tempfile.TemporaryFile() as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.seek(0)
            stored[name] = torch.load(file)
        if name == "sgd":
            trainer.save(HERE / "sgd.poptorch")
            torch.save(trainer, HERE / "trainer.pt")
        trainer(*stored["batch"])
        stored[name]["next"] = model.state_dict()

    session = popart_session()
    run(session, data()), run(session, data())
    session.modelToHost(str(HERE / "sgd.onnx"))
    session.saveExecutable(str(HERE / "sgd.popef"))
    run(session, data())
    stored["popart"] = {name: torch.tensor(w) for name, w in weights_of(session, ["w1", "w2"]).items()}
    torch.save(stored, HERE / "checkpoints.pt")


if __name__ == "__main__":
    main()
