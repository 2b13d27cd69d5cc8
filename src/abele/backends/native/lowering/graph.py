"""Walks a routine, lowering each node by its rule, by torch's decomposition of it, or else as a call."""

import contextlib
import functools
import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from abele.backends.native.lowering.complexes import Complexes
from abele.backends.native.lowering.reductions import check_none
from abele.backends.native.lowering.registry import RULES, Decline, aten, require
from abele.backends.native.lowering.repeats import repeats
from abele.backends.native.lowering.shapes import BoxSum, known
from abele.backends.native.scalar import COMPUTED_AS, Buffer
from abele.backends.native.tensor import CallResult, Delegated, Stored, Tensor, cast, full, next_serial, pointwise
from abele.errors import AbeleError, GuardFailed, NotFinite, Untraceable
from abele.ir import Routine, TensorSpec, constant, has_effect, interpret, spec_of
from abele.ir.trees import Args, Kwargs, leaves
from abele.ops.host import check, finite
from abele.torch_compat.decompositions import decomposition
from abele.torch_compat.schemas import OpOverload
from abele.trace import trace
from abele.trace.guards import guard

#: Besides pointwise ops, those whose decompositions run faster fused than their kernels do alone.
_WORTH_DECOMPOSING = {
    getattr(aten, name)
    for name in """
    _prelu_kernel _prelu_kernel_backward _weight_norm_interface addmv addr affine_grid_generator aminmax
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits channel_shuffle count_nonzero
    elu_backward glu glu_backward hardsigmoid_backward hardswish hardswish_backward hardtanh_backward huber_loss
    huber_loss_backward leaky_relu leaky_relu_backward linalg_cross log_sigmoid_backward log_sigmoid_forward logsumexp
    mish_backward mse_loss mse_loss_backward nansum native_dropout_backward pixel_shuffle pixel_unshuffle rot90
    smooth_l1_loss smooth_l1_loss_backward softplus_backward trace
    """.split()  # noqa: SIM905
}
#: These raise their message unless their condition holds.
_CHECKS = {check: AbeleError, guard: GuardFailed, finite: NotFinite, aten._assert_async.msg: RuntimeError}
_DEEPEST_DECOMPOSITION = 4
_NO_RULE, _EMPTY = "it has no lowering rule", "a tensor is empty"


@dataclass
class Lowered:
    #: The buffer of each slot.
    slots: dict[str, Buffer]
    writes: dict[str, Tensor]
    effects: list[Tensor]


def lower(routine: Routine, streamed: Collection[str], frozen: Collection[str]) -> Lowered:
    slots = {
        slot: Buffer(spec.numel, spec.dtype, "stream" if slot in streamed else "state", slot in frozen, slot)
        for slot, spec in routine.specs.items()
    }
    values: dict[fx.Node, Any] = {n: Stored(spec_of(n).shape, slots[s]) for s, n in routine.read_nodes.items()}
    effects: list[Tensor] = []
    repeated, complexes = repeats(routine), Complexes()

    def apply(node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node in repeated:
            return values[repeated[node]]
        start, arguments = next_serial(), (args, kwargs)
        if node.target in _CHECKS and (condition := args[0]).dtype == torch.bool and condition.numel:
            effects.append(check_none(pointwise(operator.invert, condition), _CHECKS[node.target], args[1]))
            effects[-1].node = node
            return []
        try:
            result = _lower_node(node, args, kwargs, depth=0)
        except Decline as decline:
            call = Delegated(node, arguments, leaves(arguments, Tensor), has_effect(node), decline.reason())
            result = _results(call, spec_of(node), ())
            effects.extend([call] * call.effect)
            result = complexes.instead_of(result, node.target, args, kwargs)
        pending = leaves([result, *complexes.parts_of(result)])
        while pending:
            tensor = pending.pop()
            if tensor.serial > start and tensor.node is None:
                tensor.node = node
                pending += () if isinstance(tensor, BoxSum) else tensor.sources
        return result

    interpret(routine.graph.nodes, values, apply)
    return Lowered(slots, {slot: values[node] for slot, node in routine.write_nodes.items()}, effects)


def _results(call: Delegated, spec: Any, path: tuple[int, ...]) -> Any:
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
        return known(args[0])
    tensors, rule = leaves((args, kwargs), Tensor), RULES.get(node.target)
    require(not has_effect(node), "it acts on the host")
    require(not leaves((args, kwargs), complex), "native code has no complex numbers")
    for value in (*tensors, *leaves(spec)):
        require(value.dtype in COMPUTED_AS, f"native code has no {value.dtype}")
    if isinstance(node.target, OpOverload) and isinstance(spec, TensorSpec) and not spec.numel:
        return _conform(None, spec)
    require(getattr(rule, "takes_empty", False) or all(tensor.numel for tensor in tensors), _EMPTY)
    if rule is None:
        return _conform(_decompose(node, args, kwargs, depth), spec)
    require(leaves(spec)[0].numel, _EMPTY)
    return _conform(rule(spec, *args, **kwargs), spec)


def _conform(result: Any, spec: Any) -> Any:
    if isinstance(spec, list):
        return [_conform(item, part) for item, part in zip(result, spec, strict=True)]
    if spec is None:
        return None
    if not spec.numel:
        return known(torch.empty(spec.shape, dtype=spec.dtype))
    require(isinstance(result, Tensor) and result.shape == spec.shape)
    return cast(result, spec.dtype)


def _decompose(node: fx.Node, args: Args, kwargs: Kwargs, depth: int) -> object:
    op = node.target
    require(isinstance(op, OpOverload) and depth < _DEEPEST_DECOMPOSITION, _NO_RULE)
    assert isinstance(op, OpOverload)
    require(torch.Tag.pointwise in op.tags or op.overloadpacket in _WORTH_DECOMPOSING, _NO_RULE)
    require(op is not aten.addmv.default or kwargs.get("alpha") != 0)  # Its kernel then ignores a NaN in the product.
    statement = decomposition(op)
    if statement is None:
        raise Decline(_NO_RULE)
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
        raise Decline(_NO_RULE)
    values = {placeholder: operands[name] for name, placeholder in routine.read_nodes.items()}
    require(not routine.graph.find_nodes(op="call_function", target=op), _NO_RULE)
    interpret(routine.graph.nodes, values, functools.partial(_lower_node, depth=depth + 1))
    results = {slot: values[inner] for slot, inner in routine.write_nodes.items()}
    if isinstance(spec_of(node), list):
        return [results.get(f"result/{position}") for position in range(len(spec_of(node)))]
    return results["result/0"]
