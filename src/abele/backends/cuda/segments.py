"""Consecutive nodes as a procedure that writes its results where they are wanted, and so returns nothing."""

import functools
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, fx

from abele.backends.blame import blame
from abele.backends.cuda import checks, kernels, products
from abele.backends.cuda.checks import FAULT, ORIGIN
from abele.backends.cuda.lane import Lane
from abele.backends.interface import Options, Part
from abele.errors import CompileError
from abele.ir import TensorSpec, ancestors, interpret
from abele.ir.trees import Args, Kwargs
from abele.torch_compat import inductor
from abele.torch_compat.fake import storage_id


@dataclass
class Context:
    """What all the pieces of one program share."""

    options: Options
    #: None on a CPU, where the segments run all the same.
    lane: Lane | None
    departures: list[Part] = field(default_factory=list)
    #: The bytes of all the buffers that pass values on.
    held: int = 0
    #: Whether further CUDA graphs may be captured.
    captures: bool = True
    faults: checks.Faults = field(default_factory=checks.Faults)

    def raise_fault(self, fault: Tensor | None) -> None:
        """Wait for the GPU, and raise if a check has failed there."""
        if fault is not None and (number := int(fault)):
            self.faults.report(number)

    def buffer(self, spec: TensorSpec) -> Tensor:
        tensor = torch.zeros(spec.shape, dtype=spec.dtype, device=self.options.device)
        self.held += tensor.nbytes
        return tensor

    def depart(self, node: fx.Node, reason: str) -> Part:
        self.departures.append(Part(str(node.target), node.meta.get("line") or "", reason))
        return self.departures[-1]

    def give_up(self, what: str, instead: str, error: Exception) -> None:
        self.captures = False
        self.departures.append(Part(what, reason=f"{instead}, since it failed: {error}"))
        warnings.warn(f"Abele's {what} failed on the GPU, and {instead}: {error}", stacklevel=2)


class Segment:
    """Runs its nodes one by one. Its arguments are the tensors at its `places`, of which it changes the `targets`.

    The results that are `held` keep their values once any check has failed, its own or an earlier one.
    """

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        results: Mapping[Hashable, fx.Node],
        context: Context,
        held: Collection[Hashable] = (),
    ) -> None:
        self.results, self.context = results, context
        self._checks = {node: context.faults.number(node) for node in nodes if checks.is_check(node)}
        inside, used = set(nodes), [*(source for node in nodes for source in node.all_input_nodes), *results.values()]
        early = ancestors(self._checks, inside.__contains__)
        self.nodes = sorted(nodes, key=lambda node: node not in early)
        # A part that is written after the last check is held back by itself, which costs only that part.
        spines = {place: checks.part_writers(results[place], place) for place in held}
        spines = {place: found for place, found in spines.items() if found and (inside - early).issuperset(found)}
        self._held_parts = {node for found in spines.values() for node in found or ()}
        self._held_whole = set(held) - spines.keys()
        self.targets = [*results, *[FAULT] * bool(self._checks)]
        extra = [FAULT, ORIGIN] if self._checks else [FAULT] * bool(held)
        self.places: list[Hashable] = list(
            dict.fromkeys([*(node for node in used if node not in inside), *results, *extra])
        )
        self._kernel_for = functools.cache(functools.partial(kernels.kernel_for, device=context.options.device))

    def _carry_out(self, kernel_for: Callable[[fx.Node], Callable[..., object]], *tensors: Tensor) -> None:
        given = dict(zip(self.places, tensors, strict=True))
        fault: Any = given.get(FAULT)

        def apply(node: fx.Node, args: Args, kwargs: Kwargs) -> object:
            nonlocal fault
            try:
                if node in self._checks:
                    fault = fault.where(
                        (fault != 0) | cast(Tensor, args[0]).all().bool(), given[ORIGIN] + self._checks[node]
                    )
                    return []
                if node in self._held_parts:
                    return checks.IF_OK[node.target](fault == 0, *args, **kwargs)
                return kernel_for(node)(*args, **kwargs)
            except Exception as error:
                blame(error, node.meta.get("line"))
                raise

        values = interpret(
            self.nodes, {p: x for p, x in given.items() if isinstance(p, fx.Node)}, apply, set(self.results.values())
        )
        results = {place: values[node] for place, node in self.results.items()}
        if self._held_whole:
            ok = fault == 0
            results = {p: x.where(ok, given[p]) if p in self._held_whole else x for p, x in results.items()}
        # All reads happen before any write, so a result that is a view of a target is copied first.
        changing = {storage_id(given[place]) for place in self.results}
        results = {place: x.clone() if storage_id(x) in changing else x for place, x in results.items()}
        for place, value in (results | ({FAULT: fault} if self._checks else {})).items():
            given[place].copy_(value)

    def __call__(self, *tensors: Tensor) -> None:
        self._carry_out(self._kernel_for, *tensors)


class Apart(Segment):
    """A node that runs between the CUDA graphs, with those that pick its results apart."""

    def __init__(self, nodes: Sequence[fx.Node], results: Mapping[Hashable, fx.Node], context: Context) -> None:
        super().__init__(nodes, results, context)
        self._part = context.depart(nodes[0], kernels.why_apart(nodes[0]))

    def __call__(self, *tensors: Tensor) -> None:
        if self.context.lane:
            self.context.lane.steps.synchronize()  # So that its time is its own.
        start = time.perf_counter()
        super().__call__(*tensors)
        self._part.seconds += time.perf_counter() - start


class Fused(Segment):
    """Nodes that Inductor has compiled."""

    def compile(self, specs: Mapping[Hashable, TensorSpec]) -> None:
        procedure = functools.partial(self._carry_out, fusable)
        try:
            traced = inductor.graph_of(procedure, [specs[place] for place in self.places], self.context.options.device)
            self._compiled = inductor.fused_kernels(*traced)
        except Exception as error:
            raise CompileError(f"Inductor could not compile the step: {error}") from error
        self._run: Callable[..., object] = self._first_run

    def __call__(self, *tensors: Tensor) -> None:
        self._run(*tensors)

    def _first_run(self, *tensors: Tensor) -> None:
        """Kernels are loaded and tuned now, which can fail half way."""
        changing = [tensor for place, tensor in zip(self.places, tensors, strict=True) if place in self.targets]
        before = [tensor.to("cpu", copy=True) for tensor in changing]

        def undo() -> None:
            for tensor, value in zip(changing, before, strict=True):
                tensor.copy_(value)

        try:
            self._compiled(*tensors)
            self._run = self._compiled
        except Exception as error:
            undo()
            super().__call__(*tensors)  # A mistake of the user's raises here, with their line.
            if self.context.options.must_compile:
                undo()
                raise CompileError(f"Inductor's kernels failed on their first run: {error}") from error
            self._run = super().__call__
            self.context.give_up("compiled code", "PyTorch's kernels run in its place", error)


def fusable(node: fx.Node) -> Callable[..., object]:
    return products.reduction_for(node) or kernels.FUSED.get(node.target, cast(Callable[..., object], node.target))
