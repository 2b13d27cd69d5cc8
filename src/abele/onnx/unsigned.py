"""uint16, uint32 and uint64, for which torch has few kernels. Rules compute on a wider signed type instead."""

from typing import Any, TypeGuard

import torch

from abele import ops
from abele.onnx.graph import Node
from abele.onnx.registry import find_schema

_WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}

#: No signed type is wider than uint64. Sums, products and copies wrap to the right bits anyway, but these do not.
_ORDERED = frozenset(
    "Abs ArgMax ArgMin Bucketize Clip Div Fmod Greater GreaterOrEqual Less LessOrEqual Max Min Mod ReduceL1 ReduceL2 "  # noqa: SIM905
    "ReduceMax ReduceMean ReduceMedian ReduceMin Remainder Shrink Sign Sort TopK".split()
)


def is_awkward(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.dtype in _WIDER


def signed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


def widen(node: Node, arguments: list[Any]) -> list[Any]:
    widened = [signed(value) if is_awkward(value) else value for value in arguments]
    for before, after in zip(arguments, widened, strict=True):
        if node.op in _ORDERED and is_awkward(before) and before.dtype == torch.uint64:
            ops.check(after >= 0, f"{node} supports uint64 values below 2**63 only.")
    return widened


def narrow(node: Node, arguments: list[Any], results: list[Any]) -> list[Any]:
    """Give the unsigned type back to each result that has the type of a widened input."""
    schema = find_schema(node.domain, node.op, node.opset)
    if schema is None:
        inputs, outputs = ["T"], ["T"]
        arguments = arguments[:1]
    else:
        inputs, outputs = ([parameter.type_str for parameter in side] for side in (schema.inputs, schema.outputs))
    types = {inputs[min(i, len(inputs) - 1)]: value.dtype for i, value in enumerate(arguments) if is_awkward(value)}
    narrowed = []
    for index, result in enumerate(results):
        dtype = types.get(outputs[min(index, len(outputs) - 1)])
        narrowed.append(result.to(dtype) if dtype and result.dtype == _WIDER[dtype] else result)
    return narrowed
