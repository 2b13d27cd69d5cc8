"""The order in which a thread made its autograd nodes."""

import torch


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined]


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def running_node_number() -> int | None:
    """The node whose gradient is being worked out, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def frees_the_graph() -> bool:
    """Whether the backward pass that is running is the last that its nodes can take part in."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]
