"""Torch's own compiler, without Dynamo in front of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def fused_kernels(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """Compile a pure function for tensors like `examples`."""
    from torch._inductor import compile as compile_graph
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda *tensors: function(*tensors), tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
    return compile_graph(graph, list(examples), {"emulate_precision_casts": True})
