"""Checking a long loop gives autograd a deep graph. It must be freed, and without overflowing the stack."""

import gc
import subprocess
import sys
import weakref

import torch

from abele.torch_compat.autograd import nodes_behind

ON_A_SMALL_STACK = """
import threading, torch, poptorch

class Looped(torch.nn.Linear):
    def forward(self, x):
        (y,) = poptorch.for_loop(500, lambda h: sum([self.bias] * 20, h), [x])
        return torch.nn.functional.l1_loss(y, x - 1e6, reduction="sum")

def train():
    model = Looped(2, 2)
    before = model.bias.detach().clone()
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1e-4))(torch.zeros(1, 2))
    print(torch.allclose(model.bias, before - 1))

threading.stack_size(2**20)
threading.Thread(target=train).start()
"""


def test_a_long_loop_trains():
    run = subprocess.run([sys.executable, "-c", ON_A_SMALL_STACK], capture_output=True, text=True, check=False)
    assert (run.returncode, run.stdout) == (0, "True\n"), run.stderr


def test_a_deep_graph_lives_as_long_as_its_tensors():
    x, hook = torch.ones(1, requires_grad=True), lambda grad: grad * 2
    y, is_alive = x * 1, weakref.ref(hook)
    y.grad_fn.register_prehook(lambda grads, hook=hook: tuple(map(hook, grads)))
    middle = sum([x] * 5000, y)
    last = sum([x] * 10, middle)
    assert len(nodes_behind(middle)) < len(nodes_behind(last))
    del y, hook, last
    gc.collect()
    assert torch.autograd.grad(middle, x) == (5002,) and is_alive()
    del middle
    gc.collect()
    assert not is_alive()
