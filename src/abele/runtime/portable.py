"""Routines as JSON. Operations are looked up by name among torch's and our own, so a file brings no code."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from abele.errors import AbeleError
from abele.ir import PRIMITIVES, Primitive, Routine, Tensors, TensorSpec, interpret, spec_of
from abele.ops.parts import write_part
from abele.torch_compat.schemas import OpOverload, named_arguments
from abele.trace import trace
from abele.trace.frame import spec_tree

_ENUMS = (torch.dtype, torch.layout, torch.memory_format)


class NotPortable(Exception):
    """A routine refers to something that exists only in this process, such as a Python function."""


def encode_spec(spec: TensorSpec) -> list[Any]:
    return [str(spec.dtype).removeprefix("torch."), list(spec.shape)]


def decode_spec(data: list[Any]) -> TensorSpec:
    return TensorSpec(tuple(map(operator.index, data[1])), _enum(data[0]))


def _enum(name: str) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, _ENUMS):
        raise ValueError(f"{name!r} is not a dtype or a layout")
    return value


def _is_portable(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace == "aten" and "filename" not in named_arguments(op, (), {})


def encode(routine: Routine, store: Callable[[Tensor], str]) -> dict[str, Any]:
    """`store` keeps a constant, and gives the name that it is kept under."""
    numbers = {node: number for number, node in enumerate(routine.graph.nodes)}

    def value(item: Any) -> Any:
        match item:
            case None | bool() | int() | float() | str():
                return item
            case list():
                return [value(part) for part in item]
            case tuple():
                return {"tuple": [value(part) for part in item]}
            case dict():
                return {"dict": [[value(key), value(part)] for key, part in item.items()]}
            case complex():
                return {"complex": [item.real, item.imag]}
            case fx.Node():
                return {"node": numbers[item]}
            case Tensor():
                return {"tensor": store(item)}
            case Routine():
                return {"routine": encode(item, store)}
            case Primitive():
                return {"primitive": item.name}
            case torch.device():
                return {"device": None}
        if isinstance(item, _ENUMS):
            return {"torch": str(item).removeprefix("torch.")}
        if item is operator.getitem:
            return {"getitem": None}
        if _is_portable(item):
            return {"aten": item.__name__}
        raise NotPortable(repr(item))

    return {
        "name": routine.name,
        "reads": [[slot, encode_spec(spec_of(node))] for slot, node in routine.read_nodes.items()],
        "nodes": [
            [value(node.target), value(list(node.args)), {key: value(arg) for key, arg in node.kwargs.items()}]
            for node in routine.graph.nodes
            if node.op == "call_function"
        ],
        "lines": [node.meta.get("line", "") for node in routine.graph.nodes if node.op == "call_function"],
        "writes": [[slot, numbers[node]] for slot, node in routine.write_nodes.items()],
    }


def decode(data: dict[str, Any], tensors: Tensors, device: torch.device) -> Routine:
    graph = fx.Graph()
    nodes: list[fx.Node] = []

    def value(item: Any) -> Any:
        if isinstance(item, list):
            return [value(part) for part in item]
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        return decoders[kind](content)

    decoders: dict[str, Callable[[Any], Any]] = {
        "tuple": lambda parts: tuple(value(parts)),
        "dict": lambda pairs: dict(value(pairs)),
        "complex": lambda parts: complex(*parts),
        "node": lambda number: nodes[number],
        "tensor": lambda name: tensors[name].to(device),
        "routine": lambda inner: decode(inner, tensors, device),
        "primitive": _primitive,
        "device": lambda _: device,
        "torch": _enum,
        "getitem": lambda _: operator.getitem,
        "aten": _aten,
    }
    reads = {str(slot): decode_spec(spec) for slot, spec in data["reads"]}
    for number, spec in enumerate(reads.values()):
        nodes.append(graph.placeholder(f"slot_{number}"))
        nodes[-1].meta["spec"] = spec
    for target, args, kwargs in data["nodes"]:
        op, keywords = value(target), {key: value(arg) for key, arg in kwargs.items()}
        name = op.__name__.split(".")[0].strip("_")
        nodes.append(graph.create_node("call_function", op, tuple(value(args)), keywords, name=name))
    for node, line in zip(nodes[len(reads) :], data.get("lines", ()), strict=False):
        node.meta["line"] = str(line)
    graph.output(tuple(nodes[number] for _, number in data["writes"]))
    name = data["name"] if data["name"].isidentifier() else "routine"
    routine = Routine(name, graph, tuple(reads), tuple(slot for slot, _ in data["writes"]))
    trace(lambda slots: _find_specs(routine, slots), reads, device=device)
    return routine


def _find_specs(routine: Routine, slots: Tensors) -> Tensors:
    """Native code trusts the shape of every node, so shapes are worked out here and never taken from a file."""
    for node, value in interpret(routine.graph.nodes, {n: slots[s] for s, n in routine.read_nodes.items()}).items():
        node.meta["spec"] = spec_tree(value)
    return {}


def _primitive(name: str) -> Primitive:
    # `write_part` may change its argument, and only a pass knows where that is safe.
    if name not in PRIMITIVES or name == write_part.name:
        raise AbeleError(f"The saved graph uses the operation {name!r}, which this Abele does not have. Upgrade Abele.")
    return PRIMITIVES[name]


def _aten(name: str) -> OpOverload:
    packet, overload = name.split(".")
    op = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    if not _is_portable(op):
        raise AbeleError(
            f"The saved graph uses aten.{name}, which cannot be loaded with torch {torch.__version__}. "
            "Export the model again."
        )
    return op  # type: ignore[return-value]
