"""The switches that make torch pick ops of one kernel library."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def generic_kernels() -> Iterator[None]:
    """Torch's public switches raise once a program has frozen them, as importing torch's test helpers does."""
    switches = [
        (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
        (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
        (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    ]
    before = [get() for get, _ in switches]
    for _, put in switches:
        put(False)
    try:
        # A function under torch.compile must show its ops.
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for (_, put), value in zip(switches, before, strict=True):
            put(value)
