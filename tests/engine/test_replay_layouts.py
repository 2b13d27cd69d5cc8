"""A graph has no layouts, so replay must give the same results however its operands come to lie."""

import pytest
import torch
import torch.nn.functional as F
from tracing import listed, record

from abele.backends import replay

SAMPLES = torch.rand(2, 4, 2, generator=torch.Generator().manual_seed(0))
CALLS = {
    "group norm": (lambda x: F.group_norm(x, 2), (2, 4, 5, 6)),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1), (2, 3, 5, 8)),
    "adaptive pool": (lambda x: F.adaptive_max_pool3d(x, 2), (2, 3, 4, 5, 6)),
    "fractional pool": (lambda x: F.fractional_max_pool2d(x, 2, 3, _random_samples=SAMPLES), (2, 4, 7, 8)),
    "distances": (F.pdist, (5, 3)),
    "pixel losses": (lambda x: F.nll_loss(x, torch.ones(2, 4, 5).long(), reduction="none"), (2, 3, 4, 5)),
    "complex view": (lambda x: torch.view_as_real(torch.view_as_complex(x) ** 2), (3, 4, 2)),
}
LAYOUTS = {
    "turned": lambda x: x.permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1]),
    "channels last": lambda x: x.movedim(1 % x.dim(), -1).contiguous().movedim(-1, 1 % x.dim()),
    "with gaps": lambda x: torch.stack([x, x], -1)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name, layout):
    call, shape = CALLS[name]

    def function(x, grad):
        y = call(x := x.detach().requires_grad_())
        return y.detach(), *torch.autograd.grad(y, x, grad)

    x = torch.randn(shape)
    grad, turn = torch.randn_like(call(x)), LAYOUTS[layout]
    replayed = replay.as_function(record(function, x, grad))
    for args in ((turn(x), grad), (turn(x), turn(grad)), (x, turn(grad))):
        torch.testing.assert_close(listed(replayed(*args)), listed(function(x, grad)), rtol=1e-4, atol=1e-5)
