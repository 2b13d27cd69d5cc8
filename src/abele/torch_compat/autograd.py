"""The insides of autograd."""

import gc
import graphlib
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, _engine_run_backward

#: A graph of more nodes is held, each after those behind it, to be freed one by one once nothing else needs it.
_DEEP = 4096
_HELD: list[list[Node]] = []


class Context(Protocol):
    """What `forward` and `backward` of an `autograd.Function` share. It takes any attribute of the function's own."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


def changes_a_leaf(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "leaf Variable" in str(error)


def overwrites_a_saved_tensor(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "modified by an inplace operation" in str(error)


@contextmanager
def no_anomaly_detection() -> Iterator[None]:
    before = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
    torch.set_anomaly_enabled(False)
    try:
        yield
    finally:
        torch.set_anomaly_enabled(*before)


def nodes_behind(*tensors: Tensor, up_to: Container[Any] = ()) -> set[Node]:
    pending = [tensor.grad_fn for tensor in tensors]
    seen: set[Node] = set()
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions if node not in up_to]
    if len(seen) > _DEEP:
        _free_later(seen)
    return seen


def _free_later(nodes: set[Node]) -> None:
    """Torch frees the nodes that Python has looked at by recursion, and a long sequence overflows the stack."""
    new = nodes.difference(*_HELD)
    order = graphlib.TopologicalSorter({node: [after for after, _ in node.next_functions] for node in new})
    _HELD.append([node for node in order.static_order() if node in new and node.next_functions])
    if _free_unused not in gc.callbacks:
        gc.callbacks.append(_free_unused)


def _free_unused(*_: object) -> None:
    for nodes in _HELD:
        while nodes and sys.getrefcount(nodes[-1]) == 2:  # The list's, and the argument's.
            nodes.pop()
    _HELD[:] = filter(None, _HELD)


def function_of(node: Node) -> type | None:
    """The `autograd.Function` that a node runs, if it is one's."""
    return node._forward_cls if isinstance(node, BackwardCFunction) else None  # type: ignore[attr-defined]


def gradients(loss: Tensor, seed: Tensor, sources: Sequence[Tensor] = ()) -> Sequence[Tensor | None]:
    """`autograd.grad`, or with no sources `backward`, except that the function modes stay on for the user's code."""
    return _engine_run_backward(
        (loss,), (seed,), False, False, tuple(sources), allow_unreachable=True, accumulate_grad=not sources
    )


def gradient_hooks(tensor: Tensor) -> list[Callable[..., object]]:
    """What `register_hook` has put on a leaf tensor."""
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: Tensor) -> list[Callable[..., object]]:
    """What `register_post_accumulate_grad_hook` has put on it."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is one of the tensors by which `torch.func` follows a function."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def in_a_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None
