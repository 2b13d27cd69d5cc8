"""What a long run meets, through both front ends: a restart, a full disk, a damaged file, Ctrl-C and threads."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import popart_models
import pytest
import resumed_program
import torch
from resumed_program import data, executor, session, step
from torch.testing import assert_close

import popart
import poptorch


def test_training_resumes_bit_for_bit_in_a_new_process(backend, tmp_path):
    expected = resumed_program.save_all(tmp_path)
    subprocess.run([sys.executable, resumed_program.__file__, tmp_path], check=True)
    assert_close(torch.load(tmp_path / "resumed.pt"), expected, rtol=0, atol=0)


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


SAVES = {
    "save": lambda path: (model := executor()).compile(data(0)) or model.save(path),
    "compileAndExport": lambda path: executor().compileAndExport(path, data(0)),
    "saveExecutable": lambda path: session()[0].saveExecutable(path),
    "modelToHost": lambda path: session()[0].modelToHost(path),
    "saveModelProto": lambda path: popart_models.Classifier().builder.saveModelProto(path),
}


@pytest.mark.parametrize("way", SAVES)
def test_a_full_disk_during_any_save_leaves_the_previous_file(way, tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    path = tmp_path / "saved"
    path.write_bytes(b"previous")
    with pytest.raises((poptorch.Error, popart.popart_exception), match="Cannot write.*too large"), full_disk():
        SAVES[way](str(path))
    assert path.read_bytes() == b"previous" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("way", "load", "error"),
    [
        ("save", poptorch.load, poptorch.Error),
        ("save", lambda path: executor().loadExecutable(path), poptorch.Error),
        ("saveExecutable", lambda path: session()[0].loadExecutable(path), popart.popart_exception),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(way, load, error, tmp_path):
    path = tmp_path / "saved"
    SAVES[way](str(path))
    whole = path.read_bytes()
    for content, cause in {whole[:-1]: "truncated", whole[:-1] + b"\x7f": "altered", b"\0" * 99: "Poplar SDK"}.items():
        path.write_bytes(content)
        with pytest.raises(error, match=cause):
            load(str(path))


class Counter(torch.nn.Module):
    """Every update lowers each of its weights by exactly 1."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(4) for _ in range(8))
        self.user = lambda: None

    def forward(self, x):
        self.user()
        return poptorch.identity_loss(sum(w * x for w in self.weights), "sum")


def counting_model(iterations, accumulation=1):
    net, options = Counter(), poptorch.Options().deviceIterations(iterations)
    options.Training.gradientAccumulation(accumulation)
    sgd = torch.optim.SGD([{"params": weight} for weight in net.weights], lr=1.0)
    return net, poptorch.trainingModel(net, options, sgd), torch.ones(iterations * accumulation, 4)


def press():
    signal.raise_signal(signal.SIGINT)


def press_in_a_finalizer():
    weakref.finalize(set(), press)


def press_while_stuck():
    press()
    time.sleep(300)


@pytest.mark.parametrize("user", [press, press_in_a_finalizer, press_while_stuck])
def test_ctrl_c_during_a_compile_leaves_the_model_usable(user):
    net, model, x = counting_model(3)
    before = list(net.weights)
    model._model.user = user
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert all(now is then for now, then in zip(net.weights, before, strict=True)) and not model.isCompiled()
    model._model.user = lambda: None
    model(x)
    assert torch.cat(before).unique().tolist() == [-3]


@pytest.mark.parametrize("accumulation", [1, 4])
def test_ctrl_c_cuts_a_long_call_short_at_a_whole_update(accumulation, backend, monkeypatch):
    monkeypatch.setattr("abele.backends.native.executable._PATIENCE", 0.001)
    iterations = 2_000_000 // accumulation
    net, model, x = counting_model(iterations, accumulation)
    model.compile(x)
    on_device = model._abele_engine().state.shared["state/weights.0"]

    def press_once_training():
        while not (on_device[0] < 0 or over.wait(0.001)):
            pass
        os.kill(os.getpid(), signal.SIGINT)

    over, user = threading.Event(), threading.Thread(target=press_once_training)
    with pytest.raises(KeyboardInterrupt):
        try:
            user.start()
            model(x)
        finally:
            over.set()
            user.join()
    (value,) = torch.cat(list(net.weights)).unique().tolist()
    assert -iterations < value < 0 and value.is_integer()


def test_two_threads_share_a_training_model():
    net, model, x = counting_model(5, 2)
    with ThreadPoolExecutor(2) as pool:
        losses = [loss.item() for loss in pool.map(lambda _: model(x), range(20))]
    assert sorted(losses, reverse=True) == [-32 * (5 * call + 4) for call in range(20)]
    assert torch.cat(list(net.weights)).unique().tolist() == [-100]


def test_two_threads_share_an_inference_model_and_a_session():
    net, classifier, reference = torch.nn.Linear(4, 4), popart_models.Classifier(), popart_models.Reference()
    model, shared = poptorch.inferenceModel(net), popart_models.start(classifier.proto, [classifier.logits])

    def work(seed):
        x = popart_models.floats(popart_models.BATCH, popart_models.FEATURES, seed=seed)
        return x, model(data(seed)), popart_models.run(shared, {"x": x})[classifier.logits]

    with ThreadPoolExecutor(2) as pool:
        for seed, (x, out, logits) in enumerate(list(pool.map(work, range(40)))):
            assert_close(out, net(data(seed)))
            reference.loss(x, [0] * len(x))
            popart_models.close(logits, reference.logits)


def test_a_file_carries_on_with_other_options(tmp_path):
    model = executor()
    step(model, 0)
    model.save(tmp_path / "run")
    loaded = poptorch.load(tmp_path / "run", lambda options: options.replicationFactor(1).deviceIterations(4))
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    step(loaded, 1)
    assert loaded._optimizer.state_dict()["ipu_state"]["Step___layers.0.weight"] == 6
