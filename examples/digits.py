"""Train a small CNN on scikit-learn's digits through `poptorch`, then the same one in plain PyTorch, and compare."""

import argparse
import copy
import os
import statistics
import sys
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import abele
import poptorch

BATCH = 32
STEPS_PER_EPOCH = 44


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 64),
            nn.ReLU(),
            nn.Linear(64, 10),
        )

    def forward(self, images, labels=None):
        logits = self.layers(images)
        if labels is None:
            return logits
        return nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)


def digits():
    """Training images, held-out images, and their labels."""
    data = load_digits()
    images = (data.images[:, None] / 16).astype("float32")
    parts = train_test_split(images, data.target, test_size=0.2, stratify=data.target, random_state=0)
    return [torch.from_numpy(part) for part in parts]


def fit(run_epoch, images, labels, epochs):
    """Run `run_epoch` on shuffled data. Returns the last loss and the median seconds of a step."""
    generator, seconds = torch.Generator().manual_seed(0), []
    for _ in range(epochs):
        chosen = torch.randperm(len(images), generator=generator)[: BATCH * STEPS_PER_EPOCH]
        batch = images[chosen], labels[chosen]
        start = time.perf_counter()
        loss = run_epoch(*batch)
        seconds.append((time.perf_counter() - start) / STEPS_PER_EPOCH)
    return loss.item(), statistics.median(seconds)


def with_poptorch(model):
    """One call is a whole epoch: the loop over its steps is compiled with the model and the optimizer."""
    options = poptorch.Options().deviceIterations(STEPS_PER_EPOCH)
    return poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters(), lr=3e-3))


def with_pytorch(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)

    def run_epoch(images, labels):
        for batch in zip(images.split(BATCH), labels.split(BATCH), strict=True):
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            optimizer.step()
        return loss

    return run_epoch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")
    # The default backend would not compile for a job as short as this one.
    os.environ.setdefault("ABELE_BACKEND", "native")
    torch.manual_seed(0)
    images, held_out, labels, answers = digits()
    model = Classifier()
    twin = copy.deepcopy(model)

    trainer = with_poptorch(model)
    ours = fit(trainer, images, labels, epochs)
    theirs = fit(with_pytorch(twin), images, labels, epochs)
    rows = {
        f"Abele ({abele.report(trainer).backend})": (*ours, poptorch.inferenceModel(model.eval())(held_out)),
        "PyTorch": (*theirs, twin.eval()(held_out)),
    }

    print(f"{epochs} epochs of {STEPS_PER_EPOCH} steps of {BATCH} images; {len(held_out)} images are held out.")
    print(f"{'':<16}{'last loss':>10}{'accuracy':>10}{'step':>12}")
    accuracies = []
    for name, (loss, seconds, logits) in rows.items():
        accuracies.append((logits.argmax(1) == answers).float().mean().item())
        print(f"{name:<16}{loss:>10.4f}{accuracies[-1]:>10.1%}{seconds * 1000:>9.3f} ms")
    print(f"A step takes {theirs[1] / ours[1]:.1f} times as long in PyTorch.")
    if accuracies[0] < 0.97:
        sys.exit("The held-out accuracy is below 97%.")


if __name__ == "__main__":
    main()
