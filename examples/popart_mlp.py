"""Build a classifier with PopART's builder, train it on scikit-learn's digits, and test the saved ONNX model."""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import popart

BATCH, BATCHES_PER_STEP, EPOCHS = 30, 45, 20
WIDTHS = 64, 128, 10

random = np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
train_images, test_images, train_labels, test_labels = train_test_split(
    (images / 16).astype(np.float32), labels.astype(np.int32), train_size=BATCH * BATCHES_PER_STEP, random_state=0
)

builder = popart.Builder(opsets={"ai.onnx": 11, "ai.graphcore": 1})
image = builder.addInputTensor(popart.TensorInfo("FLOAT", [BATCH, WIDTHS[0]]), "image")
label = builder.addInputTensor(popart.TensorInfo("INT32", [BATCH]), "label")


def dense(name, x, inputs, outputs):
    with builder.nameScope(name):
        first = random.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
        weight = builder.addInitializedInputTensor(first, "weight")
        bias = builder.addInitializedInputTensor(np.zeros(outputs, np.float32), "bias")
        return builder.aiOnnx.gemm([x, weight, bias])


hidden = builder.aiOnnx.relu([dense("hidden", image, *WIDTHS[:2])])
probabilities = builder.aiOnnx.softmax([dense("output", hidden, *WIDTHS[1:])])
loss = builder.aiGraphcore.nllloss([probabilities, label])
builder.addOutputTensor(probabilities)

with popart.DeviceManager().acquireAvailableDevice(1) as device, tempfile.TemporaryDirectory() as folder:
    training = popart.TrainingSession(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(BATCHES_PER_STEP, [loss]),
        loss=loss,
        optimizer=popart.Adam({"defaultLearningRate": (0.005, True)}),
        deviceInfo=device,
    )
    training.prepareDevice()
    training.weightsFromHost()
    anchors = training.initAnchorArrays()
    for epoch in range(1, EPOCHS + 1):
        order = random.permutation(len(train_images))
        training.run(popart.PyStepIO({image: train_images[order], label: train_labels[order]}, anchors))
        if epoch == 1 or epoch % 5 == 0:
            print(f"epoch {epoch:2}: loss {anchors[loss].mean():.4f}")

    trained = str(Path(folder, "digits.onnx"))
    training.modelToHost(trained)

    batches = len(test_images) // BATCH
    inference = popart.InferenceSession(trained, popart.DataFlow(batches, [probabilities]), device)
    inference.prepareDevice()
    anchors = inference.initAnchorArrays()
    inference.run(popart.PyStepIO({image: test_images[: batches * BATCH]}, anchors))

accuracy = np.mean(anchors[probabilities].argmax(-1).ravel() == test_labels[: batches * BATCH])
print(f"accuracy on {batches * BATCH} held-out digits: {accuracy:.1%}")
