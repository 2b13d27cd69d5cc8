"""Runs a routine on a GPU: Inductor fuses its kernels, and a CUDA graph replays them with one launch."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from abele.backends import replay
from abele.backends.blame import blame
from abele.backends.interface import Backend, Options
from abele.backends.interpreter import Interpreter
from abele.backends.native import estimate
from abele.errors import CompileError
from abele.ir import Primitive, Routine, constant, has_effect, interpret
from abele.ir.program import Program, Run
from abele.torch_compat.inductor import fused_kernels
from abele.trace import memory, random


def _logical_shift(x: torch.Tensor, shift: int) -> torch.Tensor:
    return (x >> shift) & (2 ** (8 * x.dtype.itemsize - shift) - 1)


def _signed(number: int, bits: int) -> int:
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def _uniform(key: torch.Tensor, site: int, shape: Sequence[int]) -> torch.Tensor:
    """`random.uniform`, without reading the key back to the host."""
    bits = torch.zeros_like(key[0])
    for word in (key[0], key[1], site):
        bits = bits + word + _signed(0x9E3779B97F4A7C15, 64)
        bits = (bits ^ _logical_shift(bits, 30)) * _signed(0xBF58476D1CE4E5B9, 64)
        bits = (bits ^ _logical_shift(bits, 27)) * _signed(0x94D049BB133111EB, 64)
        bits = bits ^ _logical_shift(bits, 31)
    # In int64, masked to 32 bits, because Inductor may assume that positions do not overflow.
    x = (torch.arange(math.prod(shape), device=key.device) + (bits & 0xFFFFFFFF)) & 0xFFFFFFFF
    for shift, factor, salted in random.HASH_ROUNDS:
        x = x ^ (x >> shift)
        x = ((x + _logical_shift(bits, 32) if salted else x) * factor) & 0xFFFFFFFF
    return ((x >> 8).float() * 2.0**-24).view(tuple(shape))


#: The primitives that can stay on the device. The others run as Python between fused segments.
_ON_DEVICE: dict[Any, Callable[..., Any]] = {
    random.uniform: _uniform,
    memory.strided_read: memory.strided_read.run,
    memory.strided_write: memory.strided_write.run,
    constant: constant.run,
}


def _needs_host(node: fx.Node) -> bool:
    return has_effect(node) or (isinstance(node.target, Primitive) and node.target not in _ON_DEVICE)


class _Segment:
    """Consecutive nodes as one function of tensors, compiled on its first call."""

    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        self.nodes, inside = nodes, set(nodes)
        self.inputs = list({source: None for node in nodes for source in node.all_input_nodes if source not in inside})
        self.outputs = [node for node in nodes if any(user not in inside for user in node.users)]
        self.on_host = _needs_host(nodes[0])
        self._functions: dict[fx.Node, Any] = {
            node: replay.kernel_for(node) if self.on_host else _ON_DEVICE.get(node.target, node.target)
            for node in nodes
        }
        self._compiled: Callable[..., Any] | None = None

    def _evaluate(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        values = interpret(self.nodes, dict(zip(self.inputs, inputs, strict=True)), self._apply)
        return [values[node] for node in self.outputs]

    def _apply(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        try:
            return self._functions[node](*args, **kwargs)
        except Exception as error:
            blame(error, node.meta.get("line"))
            raise

    def __call__(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self.on_host:
            return self._evaluate(*inputs)
        inputs = [tensor.contiguous() for tensor in inputs]
        if self._compiled is None:
            try:
                self._compiled = fused_kernels(self._evaluate, inputs)
            except Exception as error:
                raise CompileError(f"Inductor could not compile the step: {error}") from error
        return self._compiled(*inputs)


def _segments(routine: Routine) -> list[_Segment]:
    groups: list[list[fx.Node]] = []
    group_of: dict[Any, list[fx.Node]] = {}
    for node in routine.graph.nodes:
        if node.op == "call_function":
            if node.target is operator.getitem:
                group_of[node] = group_of[node.args[0]]
            else:
                if not groups or _needs_host(node) != _needs_host(groups[-1][0]):
                    groups.append([])
                group_of[node] = groups[-1]
            group_of[node].append(node)
    return list(map(_Segment, groups))


class _Site:
    """One call of a routine. A CUDA graph holds fixed addresses, so what is not state passes through copies."""

    def __init__(self, run: Run, segments: list[_Segment], program: Program, device: torch.device) -> None:
        self._routine, self._segments = run.routine, segments
        self._moving = [index for index, slot in enumerate(run.routine.reads) if run.ref(slot) not in program.state]
        self._capturable = device.type == "cuda" and not any(segment.on_host for segment in segments)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._reads: list[torch.Tensor] = []
        self._writes: list[torch.Tensor] = []

    def _evaluate(self, reads: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = dict(zip(self._routine.read_nodes.values(), reads, strict=True))
        for segment in self._segments:
            values |= zip(segment.outputs, segment([values[node] for node in segment.inputs]), strict=True)
        return [values[node] for node in self._routine.write_nodes.values()]

    def __call__(self, *reads: torch.Tensor) -> list[torch.Tensor]:
        if self._graph:
            for index in self._moving:
                self._reads[index].copy_(reads[index], non_blocking=True)
            self._graph.replay()
            return self._writes
        writes = self._evaluate(reads)  # The first run also compiles and tunes the kernels, which a capture must not.
        if self._capturable:
            self._reads = [tensor.clone() if index in self._moving else tensor for index, tensor in enumerate(reads)]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._writes = self._evaluate(self._reads)
            self._graph = graph
        return writes


def compile_program(program: Program, options: Options) -> Interpreter:
    segments = {routine: _segments(routine) for routine in program.routines}
    return Interpreter(program, options, lambda run: _Site(run, segments[run.routine], program, options.device))


#: Inductor is given pure graphs.
BACKEND = Backend("native", compile_program, skips=("in_place",), estimate=estimate)
