"""Torch's table of operators."""

import torch


def operator_names() -> list[str]:
    """Every registered operator, as `namespace::name`."""
    return torch._C._dispatch_get_all_op_names()
