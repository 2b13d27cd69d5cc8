import math

import pytest
import torch

import poptorch


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = torch.nn.Parameter(torch.tensor([0.5, -math.inf, 0.0]))

    def forward(self, x):
        return poptorch.identity_loss((x + self.mask).softmax(-1)[:, 0], "sum")


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_an_infinite_weight_stays_so_without_decay(backend, name):
    ours, theirs, x = Masked(), Masked(), torch.randn(2, 3)
    mine, reference = (getattr(torch.optim, name)(model.parameters(), lr=0.1) for model in (ours, theirs))
    poptorch.trainingModel(ours, optimizer=mine)(x)
    (x + theirs.mask).softmax(-1)[:, 0].sum().backward()
    reference.step()
    torch.testing.assert_close(ours.mask, theirs.mask)
