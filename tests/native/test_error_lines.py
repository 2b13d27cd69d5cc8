"""An error while a compiled step runs keeps its type, and names the line that the operation came from."""

import pytest
import torch
import torch.nn.functional as F

import poptorch

X, GOOD, BAD = torch.eye(3), torch.tensor([1, 2, 1]), torch.tensor([7, 0, -9])
FAULTS = {
    "embedding": (lambda x, i: F.embedding(i, x), IndexError),
    "gather": (lambda x, i: x.gather(1, i[:, None]), RuntimeError),
    "target": (lambda x, i: F.cross_entropy(x, i), IndexError),
    "division": (lambda x, i: 6 // i, RuntimeError),
    "torch's kernel": (lambda x, i: x.take(i * 2), IndexError),
    "torch's own error": (lambda x, i: torch.linalg.cholesky(x * i), torch.linalg.LinAlgError),
}


def line_of(function, offset=0):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def message_of(run, kind):
    run(X, GOOD)
    with pytest.raises(kind) as caught:
        run(X, BAD)
    assert caught.type is kind
    return str(caught.value)


@pytest.mark.parametrize("name", FAULTS)
def test_a_failing_operation(name, backend):
    function, kind = FAULTS[name]
    assert message_of(poptorch.inferenceModel(lambda x, i: function(x + 0, i) + 1), kind).endswith(line_of(function))


def test_the_second_of_two_lookups(backend):
    def twice(x, i):
        first = x[i % 3]
        return first[i]

    assert message_of(poptorch.inferenceModel(twice), IndexError).endswith(line_of(twice, 2))


def test_a_host_function_keeps_its_own_error(backend):
    def picky(i):
        if i.min() < 0:
            raise ValueError("negative")
        return i

    class OnHost(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.host = poptorch.CPU(picky, "picky")

        def forward(self, i):
            return self.host(i) + 1

    with pytest.raises(ValueError) as caught:
        poptorch.inferenceModel(OnHost())(BAD)
    assert caught.value.args == ("negative",)
    assert caught.value.__notes__[0].endswith(line_of(OnHost.forward, 1))
