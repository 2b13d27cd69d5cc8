"""What cuDNN and cuBLAS keep for the whole process: a switch for TF32, which starts on, and scratch memory."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_get, _put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_lock, _restore, _users = threading.Lock(), ExitStack(), 0


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """Inside, cuDNN uses TF32 only if matrix products may. The switch is the process's, so the last out restores it."""
    global _users
    with _lock:
        if not _users and _get("cuda", "matmul") != "tf32":
            _turn_off()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()


@contextmanager
def own_workspace() -> Iterator[None]:
    """Around a capture, so that cuBLAS takes its scratch memory from the graph's pool.

    The memory that it keeps for a stream would not last: `torch.compile` frees that whenever it captures.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def _turn_off() -> None:
    for op in ("conv", "rnn"):
        _restore.callback(_put, "cuda", op, _get("cuda", op))
    # Torch has an old switch beside the new ones, and refuses to read it while they disagree.
    try:
        _restore.callback(torch._C._set_cudnn_allow_tf32, torch._C._get_cudnn_allow_tf32())
        torch._C._set_cudnn_allow_tf32(False)
    except RuntimeError:
        pass
    for op in ("conv", "rnn"):
        _put("cuda", op, "ieee")
