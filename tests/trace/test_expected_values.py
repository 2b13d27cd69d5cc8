"""Values that a forward pass reads, and that a trace can do without."""

import copy
import runpy

import pytest
import torch
from poptorch_models import Apply, assert_same_state, sgd, train_eagerly
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import abele
import poptorch

pytestmark = pytest.mark.filterwarnings("ignore:.*runs as Python")

CHECKS = [
    "if x.max() >= 5:\n        raise ValueError(f'too large for {len(x)}')",
    "if not (x < 5).all():\n        raise ValueError('too large')",
    "if len(x) and (x >= 5).any():\n        raise ValueError('too large')",
    "if x.min() < -5 or x.max() >= 5:\n        text = 'too large'\n        raise ValueError(text)",
    "assert (x < 5).all(), 'too large'",
    "assert (x < 5).all().item(), 'too large'",
    "assert x.max().item() < 5, 'too large'",
    "most = 4\n    if x.max().item() > most:\n        raise ValueError('too large')",
]


def written_to(folder, body):
    folder.mkdir()
    (folder / "code.py").write_text(f"def function(x):\n    {body}\n    return x + 1\n")
    return poptorch.inferenceModel(runpy.run_path(str(folder / "code.py"))["function"])


@pytest.mark.parametrize("check", CHECKS)
def test_a_librarys_check_is_compiled_and_still_made(check, tmp_path, backend):
    run, x = written_to(tmp_path / "site-packages", check), torch.arange(3.0)
    assert_close(run(x), x + 1)
    assert abele.report(run).backend == backend
    with pytest.raises(Exception, match="too large"):
        run(x + 3)


def test_the_users_own_check_keeps_its_exception(tmp_path):
    run = written_to(tmp_path / "mine", CHECKS[0])
    with pytest.raises(ValueError, match="too large for 2"):
        run(torch.tensor([1.0, 7.0]))


@pytest.mark.parametrize(
    "branch",
    [
        "if x.max() > 1:\n        x = -x",
        "if (n := x.max().item()) < 5:\n        x = x + n\n    else:\n        raise ValueError",
        "if x.max() > 1 and len(x) > 9:\n        raise ValueError",
    ],
)
def test_a_librarys_other_branches_follow_the_values(branch, tmp_path):
    run = written_to(tmp_path / "site-packages", branch)
    for x in (torch.zeros(2), torch.full((2,), 3.0)):
        assert_close(run(x), run.model(x))


@pytest.mark.parametrize(("rate", "is_compiled"), [(0.0, True), (0.5, False)])
def test_layer_drop(rate, is_compiled):
    run = poptorch.inferenceModel(lambda x: x if torch.rand([]) < rate else x + 1)
    assert {run(torch.zeros(1)).item() for _ in range(30)} == ({1} if is_compiled else {0, 1})
    assert (abele.report(run).backend != "python") == is_compiled


def guarded(x):
    if not torch.isfinite(x).all():
        bound = torch.finfo(x.dtype).max - 1000
        x = torch.clamp(x, min=-bound, max=bound)

    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_guard_against_overflow(dtype):
    run, most = poptorch.inferenceModel(guarded), torch.finfo(dtype).max
    for values in ([1, most], [-torch.inf, most], [torch.nan, 2]):
        x = torch.tensor(values, dtype=dtype)
        assert_close(run(x), guarded(x), atol=0, rtol=0, equal_nan=True)
    assert (abele.report(run).backend == "python") == (dtype == torch.float16)


@pytest.mark.parametrize("use", ["loss", "count", "return"])
def test_ctc_targets_that_a_mask_flattens(use, backend):
    def forward(m, x, labels):
        mask = labels >= 0
        targets = labels.masked_select(mask)
        loss = F.ctc_loss(m.head(x).log_softmax(2).transpose(0, 1), targets, torch.tensor([7, 6]), mask.sum(1))
        return targets if use == "return" else x * len(targets) if use == "count" else x, loss

    model = Apply(forward, head=nn.Linear(3, 5))
    twin, trainer = copy.deepcopy(model), poptorch.trainingModel(model)
    for labels in ([[1, 2, -100], [-100, 3, 3]], [[4, -100, 1], [2, 1, -100]]):
        inputs = torch.randn(2, 7, 3), torch.tensor(labels)
        assert_close(trainer(*inputs), train_eagerly(twin, sgd(twin), inputs)[0], check_dtype=False)
    assert_same_state(model, twin)
    assert abele.report(trainer).backend == (backend if use == "loss" else "python")


@pytest.mark.parametrize("shape", [(), (1,), (4,)])
def test_a_trained_value_that_is_assigned_through_a_mask(shape, backend):
    def forward(m, x):
        hidden = m.layer(x)
        hidden[x[..., 0] > 0] = m.token
        return F.mse_loss(hidden, torch.ones(2, 5, 4))

    model = Apply(forward, layer=nn.Linear(3, 4), token=nn.Parameter(torch.randn(shape)))
    twin, trainer = copy.deepcopy(model), poptorch.trainingModel(model)
    for x in torch.randn(3, 2, 5, 3):
        assert_close(trainer(x), train_eagerly(twin, sgd(twin), [x])[0])
    assert_same_state(model, twin)
    assert abele.report(trainer).backend == backend
