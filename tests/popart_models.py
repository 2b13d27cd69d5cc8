"""A small classifier, built through PopART and stated again in PyTorch."""

import numpy as np
import torch

import popart

BATCH, FEATURES, HIDDEN, CLASSES = 4, 5, 6, 3


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def first_weights():
    return {"w1": floats(FEATURES, HIDDEN, seed=1), "b1": floats(HIDDEN, seed=2), "w2": floats(HIDDEN, CLASSES, seed=3)}


def data(*leading):
    labels = np.random.default_rng(5).integers(CLASSES, size=(*leading, BATCH), dtype=np.int32)
    return {"x": floats(*leading, BATCH, FEATURES, seed=4), "label": labels}


class Classifier:
    """Its two layers stand on two IPUs."""

    def __init__(self):
        self.builder = builder = popart.Builder()
        builder.addInputTensor("FLOAT", [BATCH, FEATURES], "x")
        builder.addInputTensor("INT32", [BATCH], "label")
        for name, value in first_weights().items():
            builder.addInitializedInputTensor(value, name)
        with builder.virtualGraph(0):
            self.hidden = builder.aiOnnx.tanh([builder.aiOnnx.gemm(["x", "w1", "b1"])])
        with builder.virtualGraph(1):
            self.logits = builder.aiOnnx.matmul([self.hidden, "w2"])
            self.loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([self.logits]), "label"])
        builder.addOutputTensor(self.logits)
        self.proto = builder.getModelProto()

    def training(self, optimizer=None, anchors=None, batches=1, **options):
        optimizer = optimizer or popart.ConstSGD(0.1)
        return start(self.proto, anchors or [self.loss], batches, self.loss, optimizer, **options)


class Reference:
    def __init__(self):
        self.weights = {name: torch.tensor(value, requires_grad=True) for name, value in first_weights().items()}

    def loss(self, x, label):
        self.hidden = torch.tanh(torch.as_tensor(x) @ self.weights["w1"] + self.weights["b1"])
        self.logits = self.hidden @ self.weights["w2"]
        return torch.nn.functional.cross_entropy(self.logits, torch.as_tensor(label).long())

    def train(self, optimizer, feed, mean=False, before_step=lambda: None):
        """`feed` is [updates, micro-batches...]. Returns each micro-batch's loss."""
        losses = []
        for xs, labels in zip(feed["x"], feed["label"], strict=True):
            optimizer.zero_grad()
            parts = list(map(self.loss, xs.reshape(-1, BATCH, FEATURES), labels.reshape(-1, BATCH)))
            (sum(parts) / (len(parts) if mean else 1)).backward()
            before_step()
            optimizer.step()
            losses += [part.item() for part in parts]
        return np.float32(losses).reshape(feed["label"].shape[:-1])

    def sgd(self, lr=0.1, **values):
        return torch.optim.SGD(self.weights.values(), lr, **values)

    def check(self, session, tolerance=2e-5):
        for name, value in weights_of(session, self.weights).items():
            np.testing.assert_allclose(value, self.weights[name].detach(), rtol=tolerance, atol=tolerance, err_msg=name)


def start(model, anchors, batches=1, loss=None, optimizer=None, shapes=None, device=None, **settings):
    """A session that is ready to run. `accumulation` and `replicas` stand for their pairs of options."""
    options = popart.SessionOptions()
    if factor := settings.pop("accumulation", None):
        options.enableGradientAccumulation, options.accumulationFactor = True, factor
    if (count := settings.pop("replicas", None)) is not None:
        options.enableReplicatedGraphs, options.replicatedGraphCount = True, count
    for name, value in settings.items():
        setattr(options, name, value)
    model = model.getModelProto() if isinstance(model, popart.Builder) else model
    flow, device = popart.DataFlow(batches, anchors), device or popart.DeviceManager().createCpuDevice()
    if loss:
        session = popart.TrainingSession(model, flow, loss, optimizer, device, shapes, userOptions=options)
    else:
        session = popart.InferenceSession(model, flow, device, shapes, userOptions=options)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def run(session, feed):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(feed, anchors))
    return anchors


def weights_of(session, names):
    infos = {name: session.getInfo(name) for name in names}
    arrays = {name: np.empty(info.shape(), info.data_type_lcase()) for name, info in infos.items()}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(arrays))
    return arrays


def close(actual, expected, tolerance=1e-5):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
