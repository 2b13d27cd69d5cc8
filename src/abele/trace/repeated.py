"""Records a function that is called many times, such as the update of each weight, by copying its nodes."""

from collections.abc import Callable, Hashable, Sequence

import torch

from abele.ir import Routine, TensorSpec, interpret, spec_of
from abele.trace.api import current_recorder, subtrace


class Repeated:
    """For use within one trace. Outside any, it simply calls the function."""

    def __init__(self) -> None:
        self._recorder = current_recorder()
        self._traced: dict[Hashable, tuple[Routine, dict[str, torch.Tensor]]] = {}

    def __call__(
        self, key: Hashable, function: Callable[..., Sequence[torch.Tensor]], *args: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """`function(*args)`, which draws no random numbers and changes nothing. Equal keys mean equal work."""
        if not (recorder := self._recorder):
            return function(*args)
        key = key, *map(TensorSpec.of, args)
        if key not in self._traced:
            self._traced[key] = subtrace(function, args)
        (routine, captured), frame = self._traced[key], recorder.frame
        values = dict(zip(routine.read_nodes.values(), map(recorder.node, (*args, *captured.values())), strict=True))
        interpret(routine.graph.nodes, values, lambda node, a, kw: frame.emit(node.target, spec_of(node), *a, **kw))
        results = [recorder.empty(spec_of(node)) for node in routine.write_nodes.values()]
        for result, node in zip(results, routine.write_nodes.values(), strict=True):
            frame.bind(result, values[node])
        return results
