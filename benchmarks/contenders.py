"""Each contender makes a function that runs one call's iterations, and returns the last loss or the output."""

import os
from functools import partial

import torch
from rows import LEARNING_RATE, WEIGHT_DECAY
from torch import nn


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *batch):
        return nn.functional.cross_entropy(self.model(*batch[:-1]), batch[-1])


def with_poptorch(row, onnx_file, backend):
    os.environ["ABELE_BACKEND"] = backend
    import poptorch

    model, batch = row.model(), row.combined()
    options = poptorch.Options().deviceIterations(row.iterations)
    if not row.training:
        return partial(poptorch.inferenceModel(model, options), *batch[:-1])
    optimizer = poptorch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=row.eps, weight_decay=WEIGHT_DECAY)
    return partial(poptorch.trainingModel(WithLoss(model), options, optimizer), *batch)


def with_int8(row, onnx_file):
    import abele

    call = with_poptorch(row, onnx_file, "native")
    abele.configure(call.func, weights="int8")
    return call


def with_popart(row, onnx_file):
    os.environ["ABELE_BACKEND"] = "native"
    import popart

    flow = popart.DataFlow(1, {"y": popart.AnchorReturnType("All")})
    session = popart.InferenceSession(onnx_file, flow, popart.DeviceManager().createCpuDevice())
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    x = row.data()[0][0].numpy()
    io = popart.PyStepIO({"x": x}, anchors)

    def call():
        session.run(io)
        return anchors["y"]

    return call


def with_step(row, onnx_file, backend="native"):
    """Plain PyTorch under `abele.compile`, with one call for each iteration."""
    import abele

    model, batches = row.model(), row.micro_batches()
    if not row.training:
        return torch.no_grad()(partial(abele.compile(model, frozen=True, backend=backend), *batches[0][:-1]))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=row.eps, weight_decay=WEIGHT_DECAY)
    forward = WithLoss(model)

    @abele.compile(backend=backend)
    def step(*batch):
        optimizer.zero_grad()
        loss = forward(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return lambda: [step(*batch) for batch in batches][-1]


def with_torch(row, onnx_file, backend):
    model, batches = row.model(), row.micro_batches()
    options = {"backend": "native", "frozen": not row.training} if backend == "abele" else None
    compiled = partial(torch.compile, backend=backend, options=options) if backend else lambda module: module
    if not row.training:
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"
        return torch.no_grad()(partial(compiled(model), *batches[0][:-1]))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=row.eps, weight_decay=WEIGHT_DECAY, fused=True)
    forward = compiled(WithLoss(model))

    def call():
        for batch in batches:
            optimizer.zero_grad()
            loss = forward(*batch)
            loss.backward()
            optimizer.step()
        return loss.detach()

    return call


def with_jax(row, onnx_file, scan):
    from jax_training import trainer

    return trainer(row, scan)


def with_onnxruntime(row, onnx_file):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, feed = onnxruntime.InferenceSession(onnx_file, options), {"x": row.data()[0][0].numpy()}
    return lambda: session.run(None, feed)[0]


def with_openvino(row, onnx_file):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(onnx_file, "CPU", settings).create_infer_request()
    x = row.data()[0][0].numpy()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


CONTENDERS = {
    "abele": partial(with_poptorch, backend="native"),
    "abele-auto": partial(with_poptorch, backend="auto"),
    "abele-replay": partial(with_poptorch, backend="replay"),
    "abele-int8": with_int8,
    "abele-popart": with_popart,
    "abele-step": with_step,
    "abele-step-auto": partial(with_step, backend="auto"),
    "abele-backend": partial(with_torch, backend="abele"),
    "eager": partial(with_torch, backend=None),
    "compile": partial(with_torch, backend="inductor"),
    "jax-scan": partial(with_jax, scan=True),
    "jax-steps": partial(with_jax, scan=False),
    "onnxruntime": with_onnxruntime,
    "openvino": with_openvino,
}
