"""The forms in which convolutions and small matrix products suit a GPU."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, fx

from abele.backends.cuda.graphs import before
from abele.ir import Routine, spec_of

aten = torch.ops.aten
#: Up to this many multiplications a product costs no more than its launch, however it is computed.
_TINY = 1 << 18
#: cuBLAS gives a long axis of few results to a few threads. Up to this size, a reduction spreads it over all.
_THIN, _LONG = 1 << 21, 512


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _convolution(x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    """What has passed through a buffer on its way here must be converted again."""
    return aten.convolution.default(_channels_last(x), _channels_last(weight), *rest)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: object) -> Sequence[Tensor | None]:
    return aten.convolution_backward.default(*map(_channels_last, (grad, x, weight)), *rest)


_CONVOLUTIONS = {aten.convolution.default: _convolution, aten.convolution_backward.default: _convolution_backward}


def make_channels_last(routine: Routine) -> None:
    """Tensor cores take channels last. The ops between two convolutions keep that layout, so only weights and the
    first input are converted, once for both directions."""
    converted: dict[fx.Node, fx.Node] = {}
    for node in [node for node in routine.graph.nodes if node.target in _CONVOLUTIONS]:
        shape, dtype = spec_of(node.all_input_nodes[0])
        if len(shape) == 4 and dtype in (torch.float16, torch.bfloat16):
            node.target = _CONVOLUTIONS[node.target]
            for source in [source for source in node.all_input_nodes if len(spec_of(source).shape) == 4]:
                if source not in converted:
                    converted[source] = before(node, _channels_last, spec_of(source), source)
                node.replace_input_with(source, converted[source])


def _mm(left: Tensor, right: Tensor) -> Tensor:
    return (left.unsqueeze(2) * right).sum(1)


def _addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _mm(left, right) + bias


_REDUCTIONS: dict[object, Callable[..., Tensor]] = {aten.mm.default: _mm, aten.addmm.default: _addmm}


def reduction_for(node: fx.Node) -> Callable[..., Tensor] | None:
    """A small product as a sum, which Inductor makes one kernel of with all that follows it."""
    if node.target not in _REDUCTIONS or node.kwargs or spec_of(node).dtype != torch.float32:
        return None
    size = spec_of(node).numel * (inner := spec_of(cast(fx.Node, node.args[-1])).shape[0])
    return _REDUCTIONS[node.target] if 0 < size <= (_THIN if inner >= _LONG else _TINY) else None
