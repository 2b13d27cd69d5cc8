"""Training with dropout and Adam through both front ends, and each way to stop it and carry on."""

import sys
from pathlib import Path

import numpy as np
import popart_models
import torch

import popart
import poptorch

ROWS = 2 * 2 * 2 * 3


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 4))

    def forward(self, x):
        return torch.nn.functional.mse_loss(self.layers(x), x)


def data(seed):
    return torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(seed))


def executor(kind=poptorch.optim.Adam):
    options = poptorch.Options().deviceIterations(2).replicationFactor(2).outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(2)
    net = Net()
    return poptorch.trainingModel(net, options, kind(net.parameters(), lr=0.01))


def session():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [3, 4], "x")
    w = builder.addInitializedInputTensor(np.eye(4, dtype=np.float32), "w")
    (dropped,) = builder.aiOnnx.dropout([builder.aiOnnx.matmul([x, w])], 1, 0.3)
    loss = builder.aiGraphcore.l1loss([dropped], 1.0)
    return start(builder, loss), loss


def start(model, loss):
    adam, device = popart.Adam({"defaultLearningRate": (0.01, True)}), popart.DeviceManager().acquireAvailableDevice(2)
    settings = {"accumulation": 2, "replicas": 2, "enableLoadAndOffloadRNGState": True}
    return popart_models.start(model, [loss], 2, loss, adam, device=device, **settings)


def step(model, seed):
    """Train for one call. Gives the losses and the weights."""
    if isinstance(model, poptorch.PoplarExecutor):
        return [model(data(seed)).clone(), {name: value.clone() for name, value in model.state_dict().items()}]
    anchors = popart_models.run(model, {"x": data(seed).view(2, 2, 2, 3, 4).numpy()})
    return [torch.tensor(array) for array in (*anchors.values(), popart_models.weights_of(model, ["w"])["w"])]


def save_all(folder):
    """Gives what the next call does without a break."""
    expected = {}
    for name, kind in {"poptorch.optim": poptorch.optim.Adam, "torch.optim": torch.optim.Adam}.items():
        model = executor(kind)
        step(model, 0)
        model.save(folder / f"{name}.poptorch")
        torch.save([model.state_dict(), model._optimizer.state_dict(), model.rng_state], folder / f"{name}.pt")
        expected[f"{name} file"] = expected[f"{name} state dicts"] = step(model, 1)
    model, _ = session()
    step(model, 0)
    model.saveExecutable(str(folder / "session.popef"))
    model.modelToHost(str(folder / "session.onnx"))
    torch.save(model.getRNGState(), folder / "session.pt")
    expected["popart executable"] = expected["popart model"] = step(model, 1)
    return expected


def resume_all(folder):
    found = {}
    for name, kind in {"poptorch.optim": poptorch.optim.Adam, "torch.optim": torch.optim.Adam}.items():
        found[f"{name} file"] = step(poptorch.load(folder / f"{name}.poptorch"), 1)
        model, (weights, state, random) = executor(kind), torch.load(folder / f"{name}.pt")
        model.load_state_dict(weights)
        model._optimizer.load_state_dict(state)
        model.compile(data(1))
        model.rng_state = random
        found[f"{name} state dicts"] = step(model, 1)
    model, loss = session()
    model.loadExecutable(str(folder / "session.popef"))
    found["popart executable"] = step(model, 1)
    model = start(str(folder / "session.onnx"), loss)
    model.setRNGState(torch.load(folder / "session.pt"))
    return found | {"popart model": step(model, 1)}


if __name__ == "__main__":
    torch.save(resume_all(Path(sys.argv[1])), Path(sys.argv[1], "resumed.pt"))
