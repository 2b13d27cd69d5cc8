"""Attention with dropout is one op under `abele.compile`, and still drops what eager PyTorch drops."""

import pytest
import torch
from compiled_twins import agree
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import abele


@pytest.mark.parametrize("backend", ["replay", "native"])
def test_dropout_within_attention_draws_as_eager(backend):
    def program(compile):
        layer = nn.MultiheadAttention(8, 2, 0.3)

        def attend(x):
            x = layer(x, x, x, need_weights=False)[0].view(5, 2, 4, 2).permute(1, 2, 0, 3)
            return F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], None, 0.2, True, enable_gqa=True)

        @compile
        def step(x):
            layer.zero_grad()
            loss = F.dropout(checkpoint(attend, x, use_reentrant=False)).square().sum()
            loss.backward()
            return loss.detach()

        return [step(torch.randn(5, 2, 8)) for _ in range(4)], [p.grad for p in layer.parameters()]

    (step,) = agree(program, backend)
    text = "".join(abele.stages(step).values())
    assert "dropped_attention_backward" in text and "softmax" not in text
