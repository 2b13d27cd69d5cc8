"""Export a pretrained model with torch.onnx.export, check it against ONNX Runtime, and fine-tune it through popart.

Usage: python examples/popart_pretrained.py {resnet,bert}
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from sklearn.datasets import load_sample_images

import popart


def resnet():
    """The model, a batch of two, and a learning rate."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    photos = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    pixels = (torch.nn.functional.interpolate(photos, (224, 224), mode="area") - 0.45) / 0.225
    return model, {"pixel_values": pixels.contiguous()}, 1e-4


def bert():
    name = "google-bert/bert-base-uncased"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    texts = ["A dull film.", "One of the best that I have seen this year."]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    return model, dict(tokens), 1e-3


def start(session):
    session.prepareDevice()
    session.weightsFromHost()
    return session.initAnchorArrays()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet", "bert"])
    torch.manual_seed(0)
    model, tensors, rate = {"resnet": resnet, "bert": bert}[parser.parse_args().model]()
    inputs = {name: tensor.numpy() for name, tensor in tensors.items()}
    device = popart.DeviceManager().createCpuDevice()

    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        torch.onnx.export(model.eval(), (), path, kwargs=tensors, output_names=["logits"], verbose=False)
        (expected,) = onnxruntime.InferenceSession(path).run(["logits"], inputs)

        session = popart.InferenceSession(path, popart.DataFlow(1, ["logits"]), device)
        anchors = start(session)
        session.run(popart.PyStepIO(inputs, anchors))
        print(f"Largest difference from ONNX Runtime: {np.abs(anchors['logits'] - expected).max():.1e}")
        np.testing.assert_allclose(anchors["logits"], expected, atol=1e-4)

        builder = popart.Builder(path)
        label = builder.addInputTensor(popart.TensorInfo("INT32", [2]))
        loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax(["logits"]), label])
        session = popart.TrainingSession(
            builder.getModelProto(), popart.DataFlow(1, [loss]), loss, popart.ConstSGD(rate), device
        )
    anchors, losses = start(session), []
    for _ in range(8):
        session.run(popart.PyStepIO(inputs | {label: np.array([0, 1], np.int32)}, anchors))
        losses.append(float(anchors[loss]))
    print("Loss:", *(f"{value:.3f}" for value in losses))


if __name__ == "__main__":
    main()
