"""Finding the loss. It is the result of a loss function that no other loss is computed from, returned or not."""

from collections.abc import Iterable
from typing import Any

import torch

from abele.frontends.poptorch import context
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.settings import require
from abele.trace import user_line

#: The functions that hand a loss on as it is, or as the sum that training minimises.
_HARMLESS = frozenset(
    """__get__ __getitem__ cat clone concat contiguous cpu double expand flatten float half reshape squeeze stack sum to
    type type_as unsqueeze view view_as""".split()  # noqa: SIM905
)


class Losses:
    """The losses of one forward pass, and which later tensors are computed from which."""

    def __init__(self) -> None:
        self.found: list[torch.Tensor] = []
        self._inputs: set[int] = set()
        self._nodes: dict[Any, int] = {}
        # By id, with the tensor, so that its id stays its own.
        self._sources: dict[int, tuple[torch.Tensor, frozenset[int]]] = {}
        #: For a tensor that is arithmetic on a loss: the line, and whether something else with a gradient went in.
        self._altered: dict[int, tuple[str, bool]] = {}

    def add(self, loss: torch.Tensor) -> None:
        self._inputs |= self._behind([loss])
        # A copy, because `loss *= 2` must no more change what is trained than `loss = loss * 2` does.
        self.found.append(loss.clone())
        index = len(self.found) - 1
        self._sources[id(loss)] = (loss, frozenset([index]))
        self._altered.pop(id(loss), None)
        if loss.grad_fn is not None:
            self._nodes[loss.grad_fn] = index

    def follow(self, function: str, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        """Note that a torch function made `results` from `inputs`."""
        if not (sources := self._followed(inputs)):
            return
        earlier = [self._altered[id(tensor)] for tensor in inputs if id(tensor) in self._altered]
        if function not in _HARMLESS and not (function == "mean" and inputs[0].numel() == 1):
            earlier.append((user_line(), any(t.requires_grad and id(t) not in self._sources for t in inputs)))
        self._sources |= {id(result): (result, sources) for result in results}
        if earlier:
            self._altered |= dict.fromkeys(map(id, results), max(earlier, key=lambda entry: entry[1]))

    def dropped(self, loss: torch.Tensor, outputs: list[torch.Tensor]) -> str:
        """The line of arithmetic on `loss` whose result is returned as if it were what is trained, if there is any."""
        index = next(index for index, found in enumerate(self.found) if found is loss)
        related = [t for t in outputs if t.requires_grad and index in self._followed([t])]
        altered = [self._altered[id(tensor)] for tensor in related if id(tensor) in self._altered]
        # Beside the loss itself, a function of it alone is a metric.
        return next((line for line, mixed in altered if mixed or len(altered) == len(related)), "")

    def _followed(self, tensors: Iterable[torch.Tensor]) -> frozenset[int]:
        return frozenset().union(*(self._sources[id(t)][1] for t in tensors if id(t) in self._sources))

    def _behind(self, tensors: list[torch.Tensor]) -> set[int]:
        """The losses that these come from. `follow` sees through `detach`, and autograd through loops and views."""
        behind = set(self._followed(tensors))
        pending = [tensor.grad_fn for tensor in tensors] if self._nodes else []
        seen = set()
        while pending:
            node = pending.pop()
            if node in self._nodes:
                behind.add(self._nodes[node])
            elif node is not None and node not in seen:
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return behind

    def final(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        if not self.found:
            raise Error(
                "Couldn't find a loss in graph! In forward, call one of torch's loss functions, or pass your own "
                "loss through poptorch.identity_loss."
            )
        last = [index for index in range(len(self.found)) if index not in self._inputs]
        # A loss without a gradient is a metric, and one that reaches no output is dead code, if there is another.
        last = [index for index in last if self.found[index].requires_grad] or last
        if len(last) > 1:
            returned = self._behind(outputs)
            last = [index for index in last if index in returned] or last
        if len(last) > 1:
            raise Error(
                "Multiple independent losses found in graph. Graph must have one final loss. "
                "Wrap final graph loss in poptorch.identity_loss."
            )
        return self.found[last[0]]


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Mark a tensor as a loss, after reducing it by "sum", "mean" or "none". It also joins several losses into one."""
    require(reduction in ("sum", "mean", "none"), f"Unsupported reduction type {reduction!r}: use sum, mean or none.")
    if not isinstance(x, torch.Tensor):
        raise Error(f"identity_loss takes a tensor, not {type(x).__name__}.")
    loss = x.sum() if reduction == "sum" else x.mean() if reduction == "mean" else x.clone()
    if (this := context.current()) and this.training:
        this.notes["losses"].add(loss)
    return loss
