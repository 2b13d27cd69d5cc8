"""Runs a routine on PyTorch's own kernels. It is the reference for the other backends."""

import itertools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx

from abele.backends.blame import blame
from abele.ir import Routine, TensorSpec, constant, spec_of
from abele.torch_compat.schemas import OpOverload, fast_call, tree_map

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
#: On a CPU these run many times slower in half precision than in float32.
_SLOW_IN_HALF = {
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten.mv,
    aten.addmv,
    aten.convolution,
    aten.convolution_backward,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
}


def _narrow(result: Any, spec: Any) -> Any:
    if isinstance(spec, list):
        return [_narrow(item, part) for item, part in zip(result, spec, strict=True)]
    return result if spec is None or result is None else result.to(spec.dtype)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALVES else value


def kernel_for(node: fx.Node) -> Callable[..., Any]:
    """What to call for `node`. Half precision is widened where the CPU has a slow kernel for it, or none."""
    op: Any = node.target
    arguments: Any = node.args
    if bodies := {position: as_function(arg) for position, arg in enumerate(arguments) if isinstance(arg, Routine)}:
        return lambda *args, **kwargs: op.run(*itertools.starmap(bodies.get, enumerate(args)), **kwargs)
    specs = [spec_of(source) for source in node.all_input_nodes]
    if not isinstance(op, OpOverload) or not any(isinstance(s, TensorSpec) and s.dtype in _HALVES for s in specs):
        return fast_call(getattr(op, "run", op))
    slow, spec, call = op.overloadpacket in _SLOW_IN_HALF, spec_of(node), fast_call(op)

    def in_half(*args: Any, **kwargs: Any) -> Any:
        if not slow or args[0].is_cuda:
            try:
                return call(*args, **kwargs)
            except NotImplementedError:
                pass
        return _narrow(call(*tree_map(_widen, args), **tree_map(_widen, kwargs)), spec)

    return in_half


def as_function(routine: Routine) -> Callable[..., tuple[torch.Tensor, ...]]:
    """A function from the routine's reads to its writes. Its results may share memory with its arguments."""
    #: The user's line for each line of the function.
    origins: dict[int, str | None] = {}
    namespace: dict[str, Any] = {"blame": blame, "origins": origins}
    names = {node: f"v{position}" for position, node in enumerate(routine.graph.nodes)}

    def show(value: Any) -> str:
        # Everything but a node is passed by reference, so nothing of the user's is ever parsed as code.
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
            items = "".join(f"{show(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return "{" + "".join(f"{show(key)}: {show(item)}, " for key, item in value.items()) + "}"
        if type(value) is int:
            return str(value)
        name = f"c{len(namespace)}"
        namespace[name] = value
        return name

    last_use = {source: node for node in routine.graph.nodes for source in node.all_input_nodes}
    lines = [f"def run({', '.join(names[node] for node in routine.read_nodes.values())}):", "  try:"]
    for node in routine.graph.nodes:
        if node.op == "output":
            lines.append(f"    return {show(tuple(node.args[0]))}")
        elif node.op == "call_function":
            if node.target is constant:
                call = show(node.args[0])
            elif node.target is operator.getitem:
                call = f"{show(node.args[0])}[{node.args[1]}]"
            else:
                arguments = [*map(show, node.args), *([f"**{show(node.kwargs)}"] if node.kwargs else [])]
                call = f"{show(kernel_for(node))}({', '.join(arguments)})"
            dead = [names[source] for source in node.all_input_nodes if last_use[source] is node]
            lines.append(f"    {names[node]} = {call}" + (f"; del {', '.join(dead)}" if dead else ""))
            origins[len(lines)] = node.meta.get("line")
    lines += [
        "  except Exception as error:",
        "    blame(error, origins.get(error.__traceback__.tb_lineno))",
        "    raise",
    ]
    exec(compile("\n".join(lines), f"<abele {routine.name}>", "exec"), namespace)
    return namespace["run"]


class Replay:
    def __init__(self, routine: Routine, streamed: Collection[str]) -> None:
        self.routine, self.streamed = routine, frozenset(streamed)
        self.function = as_function(routine)
        self.stages: dict[str, str] = {}
        self.memory = 0

    def bind(self, state: Mapping[str, torch.Tensor]) -> "BoundReplay":
        return BoundReplay(self, state)


class BoundReplay:
    def __init__(self, executable: Replay, state: Mapping[str, torch.Tensor]) -> None:
        self._executable = executable
        self._state = {slot: state[slot] for slot in executable.routine.specs if slot not in executable.streamed}

    def refresh(self) -> None:
        """Replay reads every slot afresh, so it has nothing to take up."""

    def run(self, streams: Mapping[str, torch.Tensor], count: int) -> None:
        routine, function = self._executable.routine, self._executable.function
        with torch.no_grad():
            for run in range(count):
                slots = self._state | {slot: stream[run] for slot, stream in streams.items()}
                store([slots[slot] for slot in routine.writes], function(*[slots[slot] for slot in routine.reads]))


def store(targets: list[torch.Tensor], values: Collection[torch.Tensor]) -> None:
    """Copy each value to its target, as if all at once: a value may be a view of another target."""
    written = {target.untyped_storage().data_ptr() for target in targets}
    values = [value.clone() if value.untyped_storage().data_ptr() in written else value for value in values]
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def compile_routine(routine: Routine, streamed: Collection[str] = (), frozen: Collection[str] = (), **_: Any) -> Replay:
    """Takes the arguments of `native.compile_routine`, of which only the first two matter here."""
    return Replay(routine, streamed)
