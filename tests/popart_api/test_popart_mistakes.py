"""Mistakes with a builder, a model's inputs or a session, each with the phrase that PopART's callers match on."""

import re

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from popart_models import Classifier, close, data, floats, run, start

import popart


def relu(*inputs, kind="Relu"):
    graph = helper.make_graph([helper.make_node(kind, ["x"], ["y"])], "model", inputs, [])
    return start(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)]).SerializeToString(), ["y"])


def x(shape):
    return helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)


def spread(**options):
    return Classifier().training(enableDistributedReplicatedGraphs=True, **options)


def with_anchor_array(name):
    session = Classifier().training()
    session.run(popart.PyStepIO(data(), session.initAnchorArrays() | {name: floats(1)}))


def pad_away():
    builder = popart.Builder()
    builder.aiOnnx.pad([builder.addInputTensor("FLOAT", [2])], [-2, -2])


ANY, RUNTIME = popart.popart_exception, popart.popart_runtime_error
MISTAKES = [
    (pad_away, ANY, "has invalid shape, [-2]. Values must be non-negative"),
    (
        lambda: popart.Builder().addInitializedInputTensor(np.array([None])),
        ANY,
        "Unsupported data type for initialized data (object)",
    ),
    (lambda: popart.AnchorReturnType(popart.AnchorReturnTypeId.All), TypeError, "takes a name"),
    (lambda: popart.ConstSGD(-1), ANY, "Negative learning rate (-1) in SGD, bailing as this might be a user error"),
    (lambda: popart.ConstSGD(0), ANY, "Constant, zero learning rate in SGD, bailing"),
    (
        lambda: popart.SGD({"nesterov": (True, True), "defaultDampening": (0.5, True)}),
        ANY,
        "When enable nesterov momentum, dampening (0.5) in SGD",
    ),
    (
        lambda: popart.Adaptive({}, mode=popart.AdaptiveMode.AdaGrad, rmsprop_tf_variant=True),
        ANY,
        "The rmspropTFVariant parameter is only valid",
    ),
    (
        lambda: Classifier().training(popart.SGD({}, [popart.ClipNormSettings.clipWeights(["x"], 1)])),
        ANY,
        "Could not find a varupdate op for tensor x",
    ),
    (lambda: relu(x(["n"])), ANY, "Input tensor 'x' must be specified in InputShapeInfo"),
    (lambda: relu(x([-1])), ANY, "Input tensor 'x' must be specified in InputShapeInfo"),
    (lambda: relu(x(None)), ANY, "Could not find tensor x in InputShapeInfo"),
    (lambda: relu(x([1]), x([1])), ANY, "repeated name: (x) in input list"),
    (lambda: relu(x([1]), kind="Rectify"), ANY, "No class for ai.onnx.Rectify"),
    (lambda: spread(globalReplicationFactor=0), ANY, "Invalid globalReplicationFactor value: 0, must be greater"),
    (lambda: spread(globalReplicaOffset=-1), ANY, "Invalid globalReplicaOffset value: -1, must be greater"),
    (lambda: spread(globalReplicaOffset=3), ANY, "Global replica offset: 3, is larger than global replication"),
    (lambda: spread(replicas=2), ANY, "Invalid local replication factor: 2, larger than global replication factor: 1"),
    (lambda: Classifier().training(defaultBufferingDepth=0), ANY, "(minimum buffering depth is 1)"),
    (lambda: run(Classifier().training(), data() | {"z": floats(1)}), RUNTIME, "there is no Tensor named z"),
    (
        lambda: run(Classifier().training(), data() | {"Tanh:0": floats(4, 6)}),
        RUNTIME,
        "not registered as one of the inputs to the model",
    ),
    (lambda: with_anchor_array("z"), RUNTIME, "there is no Tensor named z"),
    (lambda: Classifier().training().updateExternallySavedTensorLocations("no.bin", "new.bin"), RUNTIME, "not exist"),
]


@pytest.mark.parametrize(("mistake", "kind", "phrase"), MISTAKES, ids=[phrase[:40] for *_, phrase in MISTAKES])
def test_a_mistake_is_refused_with_its_phrase(mistake, kind, phrase):
    with pytest.raises(kind, match=re.escape(phrase)):
        mistake()


@pytest.mark.parametrize("strides", [[[], [2, 2]], [[2, 2], []]])
def test_a_convolution_without_settings_does_not_take_its_neighbours(strides):
    builder, image, kernel = popart.Builder(), floats(1, 2, 6, 6), floats(3, 2, 3, 3)
    operands = [builder.addInputTensor("FLOAT", image.shape, "x"), builder.addInitializedInputTensor(kernel)]
    names = builder.aiGraphcore.multiconv([operands] * 2, strides=strides)
    results = run(start(builder, names), {"x": image})
    for name, stride in zip(names, strides, strict=True):
        close(results[name], torch.conv2d(torch.tensor(image), torch.tensor(kernel), stride=stride or 1))
