"""Walks a routine, lowering each node by its rule, by torch's decomposition of it, or else as a call."""

import contextlib
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from abele.backends.native.lowering.registry import RULES, Decline, aten, require
from abele.backends.native.lowering.shapes import BoxSum
from abele.backends.native.scalar import COMPUTED_AS, Buffer
from abele.backends.native.tensor import Call, CallResult, Stored, Tensor, cast, full, next_serial
from abele.errors import Untraceable
from abele.ir import Routine, TensorSpec, constant, has_effect, spec_of
from abele.torch_compat.decompositions import decomposition
from abele.torch_compat.schemas import OpOverload
from abele.trace import trace

#: Besides pointwise ops, those whose decompositions run faster fused than their kernels do alone.
_WORTH_DECOMPOSING = {
    getattr(aten, name)
    for name in """
    _prelu_kernel _prelu_kernel_backward _weight_norm_interface addr binary_cross_entropy_with_logits elu_backward glu
    glu_backward hardsigmoid_backward hardswish hardswish_backward hardtanh_backward huber_loss huber_loss_backward
    leaky_relu leaky_relu_backward log_sigmoid_backward mish_backward mse_loss mse_loss_backward native_dropout_backward
    native_group_norm native_group_norm_backward pixel_shuffle pixel_unshuffle roll smooth_l1_loss
    smooth_l1_loss_backward softplus_backward
    """.split()  # noqa: SIM905
}
_DEEPEST_DECOMPOSITION = 4


@dataclass
class Lowered:
    #: The buffer of each slot.
    slots: dict[str, Buffer]
    writes: dict[str, Tensor]
    effects: list[Tensor]


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict) and not isinstance(tree, TensorSpec):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    elif tree is not None:
        yield tree


def lower(routine: Routine, streamed: Collection[str], frozen: Collection[str]) -> Lowered:
    slots = {
        slot: Buffer(spec.numel, spec.dtype, "stream" if slot in streamed else "state", slot in frozen, slot)
        for slot, spec in routine.specs.items()
    }
    values: dict[fx.Node, Any] = {n: Stored(spec_of(n).shape, slots[s]) for s, n in routine.read_nodes.items()}
    effects: list[Tensor] = []
    for node in routine.graph.nodes:
        if node.op == "call_function":
            start = next_serial()
            arguments = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                values[node] = _lower_node(node, *arguments, depth=0)
            except Decline:
                call = Call(node, arguments, [x for x in leaves(arguments) if isinstance(x, Tensor)], has_effect(node))
                values[node] = _results(call, spec_of(node), ())
                effects += [call] * call.effect
            pending = list(leaves(values[node]))
            while pending:
                tensor = pending.pop()
                if tensor.serial > start and tensor.node is None:
                    tensor.node = node
                    pending += () if isinstance(tensor, BoxSum) else tensor.sources
    return Lowered(slots, {slot: values[node] for slot, node in routine.write_nodes.items()}, effects)


def _results(call: Call, spec: Any, path: tuple[int, ...]) -> Any:
    if isinstance(spec, list):
        return [_results(call, part, (*path, position)) for position, part in enumerate(spec)]
    return spec and CallResult(spec.shape, spec.dtype, call, path)


def _lower_node(node: fx.Node, args: Any, kwargs: Any, depth: int) -> Any:
    spec = spec_of(node)
    if node.target is operator.getitem:
        return args[0][args[1]]
    if node.target is constant:
        if spec.numel == 1 and spec.dtype in COMPUTED_AS:
            return full(spec.shape, args[0].item(), spec.dtype)
        return Stored(spec.shape, Buffer(spec.numel, spec.dtype, "constant", True, args[0].contiguous()))
    given = list(leaves((args, kwargs)))
    tensors = [value for value in given if isinstance(value, Tensor)]
    require(not has_effect(node) and not any(isinstance(value, complex) for value in given))
    require(all(value.dtype in COMPUTED_AS for value in (*tensors, *leaves(spec))))
    rule = RULES.get(node.target)
    if rule is None:
        require(all(tensor.numel for tensor in tensors))
        return _conform(_decompose(node, args, kwargs, depth), spec)
    require(getattr(rule, "takes_empty", False) or all(tensor.numel for tensor in tensors))
    require(next(leaves(spec)).numel)
    return _conform(rule(spec, *args, **kwargs), spec)


def _conform(result: Any, spec: Any) -> Any:
    if isinstance(spec, list):
        return [_conform(item, part) for item, part in zip(result, spec, strict=True)]
    if spec is None:
        return None
    if not spec.numel:
        return Stored(spec.shape, Buffer(0, spec.dtype, "constant", True, torch.empty(0, dtype=spec.dtype)))
    require(result is not None and result.shape == spec.shape)
    return cast(result, spec.dtype)


def _decompose(node: fx.Node, args: Any, kwargs: Any, depth: int) -> Any:
    op = node.target
    require(isinstance(op, OpOverload) and depth < _DEEPEST_DECOMPOSITION)
    assert isinstance(op, OpOverload)
    require(torch.Tag.pointwise in op.tags or op.overloadpacket in _WORTH_DECOMPOSING)
    statement = decomposition(op)
    if statement is None:
        raise Decline
    sources = {source.name: source for source in node.all_input_nodes}
    operands = {n.name: x for n, x in zip(leaves((node.args, node.kwargs)), leaves((args, kwargs)), strict=True)
                if isinstance(n, fx.Node)}  # fmt: skip

    def restated(slots: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        positional, named = fx.map_arg((node.args, node.kwargs), lambda source: slots[source.name])
        result = statement(*positional, **named)
        results = result if isinstance(result, list | tuple) else [result]
        return {f"result/{position}": item for position, item in enumerate(results) if item is not None}

    routine = None
    with contextlib.suppress(Untraceable, RuntimeError), torch.no_grad():
        routine = trace(restated, {name: spec_of(source) for name, source in sources.items()})
    if routine is None or set(routine.reads) != set(sources):
        raise Decline
    values = {placeholder: operands[name] for name, placeholder in routine.read_nodes.items()}
    for inner in routine.graph.nodes:
        if inner.op == "call_function":
            require(inner.target is not op)
            values[inner] = _lower_node(inner, *fx.map_arg((inner.args, inner.kwargs), values.__getitem__), depth + 1)
    results = {slot: values[inner] for slot, inner in routine.write_nodes.items()}
    if isinstance(spec_of(node), list):
        return [results.get(f"result/{position}") for position in range(len(spec_of(node)))]
    return results["result/0"]
