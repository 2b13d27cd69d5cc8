"""Runs a routine on a GPU: Inductor fuses its kernels, and a CUDA graph replays them with one launch."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from abele.backends import replay
from abele.backends.blame import blame
from abele.errors import CompileError
from abele.ir import Primitive, Routine, constant, has_effect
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
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                values[node] = self._functions[node](*args, **kwargs)
            except Exception as error:
                blame(error, node.meta.get("line"))
                raise
        return [values[node] for node in self.outputs]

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


class Executable:
    def __init__(self, routine: Routine, streamed: Collection[str], device: torch.device) -> None:
        self.routine, self.streamed, self.device = routine, frozenset(streamed), device
        self.segments = _segments(routine)
        self.stages: Mapping[str, str] = {}
        self.memory = 0

    def evaluate(self, slots: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        values = {node: slots[slot] for slot, node in self.routine.read_nodes.items()}
        for segment in self.segments:
            values |= zip(segment.outputs, segment([values[node] for node in segment.inputs]), strict=True)
        return [values[node] for node in self.routine.write_nodes.values()]

    def bind(self, state: Mapping[str, torch.Tensor]) -> "Bound":
        return Bound(self, state)


class Bound:
    """Streamed slots pass through tensors of its own, since a CUDA graph holds fixed addresses."""

    def __init__(self, executable: Executable, state: Mapping[str, torch.Tensor]) -> None:
        self._executable, routine, device = executable, executable.routine, executable.device
        self._slots = {
            slot: torch.zeros(shape, dtype=dtype, device=device) if slot in executable.streamed else state[slot]
            for slot, (shape, dtype) in routine.specs.items()
        }
        self._inputs = [slot for slot in routine.reads if slot in executable.streamed]
        self._outputs = [slot for slot in routine.writes if slot in executable.streamed]
        self._capturable = device.type == "cuda" and not any(segment.on_host for segment in executable.segments)
        self._graph: torch.cuda.CUDAGraph | None = None

    def refresh(self) -> None:
        """Every slot is read afresh, so there is nothing to take up."""

    def _step(self) -> None:
        targets = [self._slots[slot] for slot in self._executable.routine.writes]
        replay.store(targets, self._executable.evaluate(self._slots))

    def run(self, streams: Mapping[str, torch.Tensor], count: int) -> None:
        with torch.no_grad():
            for run in range(count):
                for slot in self._inputs:
                    self._slots[slot].copy_(streams[slot][run], non_blocking=True)
                if self._graph:
                    self._graph.replay()
                else:
                    self._step()  # The first one also compiles and tunes the kernels, which a capture must not.
                for slot in self._outputs:
                    streams[slot][run].copy_(self._slots[slot])
                if self._capturable and not self._graph:
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph):
                        self._step()
                    self._graph = graph
