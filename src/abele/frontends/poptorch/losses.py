"""Finding the loss: what `identity_loss` marks, or the scalar that is returned, or the last loss function's result."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from abele.frontends.poptorch import context
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.settings import require
from abele.ir.trees import Args
from abele.torch_compat.autograd import nodes_behind
from abele.trace import user_line

#: The functions that hand a loss on as it is, or as the sum that training minimises.
_HARMLESS = frozenset(
    """__get__ clone contiguous cpu double flatten float half ravel reshape squeeze sum to type type_as unsqueeze view
    view_as""".split()  # noqa: SIM905
)
#: These multiply it by a constant, if all their other operands are Python's numbers.
_SCALING = frozenset("__imul__ __itruediv__ __rmul__ div div_ divide mul mul_ multiply neg neg_ true_divide".split())  # noqa: SIM905
_REMEDY = "To train it, pass it through poptorch.identity_loss."
_FACTOR = f"this factor on the loss is not trained. As on an IPU, training minimises the loss itself. {_REMEDY}"
_OTHER = (
    "a scalar that is returned has a gradient, but is not what is trained. As on an IPU, training minimises what the "
    f"last loss function gave. {_REMEDY}"
)


class _Origin(NamedTuple):
    """How a tensor comes from losses. It is held, so that its id stays its own."""

    tensor: Tensor
    losses: frozenset[int]
    #: The line of the last arithmetic on the way, if any, and whether all of that was by constant factors.
    line: str | None = None
    is_multiple: bool = True


class Losses:
    """The losses of one forward pass, and which later tensors are computed from which."""

    def __init__(self) -> None:
        self.found: list[Tensor] = []
        self._is_marked = False
        self._inputs: set[int] = set()
        self._nodes: dict[object, int] = {}
        self._origins: dict[int, _Origin] = {}

    def add(self, loss: Tensor, is_marked: bool = False) -> None:
        self._inputs |= self._behind([loss])
        self._is_marked |= is_marked
        # A copy, because `loss *= 2` must no more change what is trained than `loss = loss * 2` does.
        self.found.append(loss.clone())
        index = len(self.found) - 1
        self._origins[id(loss)] = _Origin(loss, frozenset([index]))
        if loss.grad_fn is not None:
            self._nodes[loss.grad_fn] = index

    def follow(self, function: str, args: Args, inputs: list[Tensor], results: list[Tensor]) -> None:
        """Note that a torch function made `results` from `inputs`."""
        if not (origins := [self._origins[id(tensor)] for tensor in inputs if id(tensor) in self._origins]):
            return
        _, _, line, is_multiple = origins[0]
        is_first = bool(args) and args[0] is origins[0].tensor
        if not (
            is_first
            and (function in _HARMLESS or (function in ("mean", "__getitem__") and origins[0].tensor.numel() == 1))
        ):
            is_scaling = function in _SCALING and len(inputs) == 1 and (is_first or "mul" in function)
            line, is_multiple = user_line(), is_multiple and is_scaling
        losses = frozenset().union(*(origin.losses for origin in origins))
        self._origins |= {id(result): _Origin(result, losses, line, is_multiple) for result in results}

    def _followed(self, tensors: Iterable[Tensor]) -> frozenset[int]:
        return frozenset().union(*(self._origins[id(t)].losses for t in tensors if id(t) in self._origins))

    def _behind(self, tensors: list[Tensor]) -> set[int]:
        """The losses that these come from. `follow` sees through `detach`, and autograd through loops and views."""
        nodes = nodes_behind(*tensors, up_to=self._nodes) if self._nodes else ()
        return {*self._followed(tensors), *(self._nodes[node] for node in nodes if node in self._nodes)}

    def final(self, outputs: list[Tensor]) -> tuple[Tensor, str, str]:
        """The loss. If the user may be expecting another, also a line and a caution."""
        scalars = list(
            {id(t): t for t in outputs if t.requires_grad and t.numel() == 1 and (self.found or not t.dim())}.values()
        )
        last = [index for index in range(len(self.found)) if index not in self._inputs]
        # A loss without a gradient is a metric, if there is another.
        last = [index for index in last if self.found[index].requires_grad] or last
        needed = {index for index in last if self.found[index].requires_grad}
        whole = [] if self._is_marked else [scalar for scalar in scalars if needed <= self._behind([scalar])]
        if len(whole) == 1:
            origin = self._origins.get(id(whole[0]))
            if origin and origin.is_multiple and origin.line is not None:
                return self.found[min(origin.losses)], origin.line, _FACTOR
            parts = nodes_behind(whole[0]) if len(scalars) > 1 else set()
            is_alone = all(scalar is whole[0] or scalar.grad_fn in parts for scalar in scalars)
            return whole[0], "", _OTHER * (not is_alone)
        index = self._by_the_sdks_rule(last, outputs)
        others = [self._origins.get(id(scalar), _Origin(scalar, frozenset(), "")) for scalar in scalars]
        if self._is_marked:  # What went into the marked loss, or has nothing to do with it, is a report.
            others = [other for other in others if index in other.losses and not other.is_multiple]
        # Nor is there any doubt about the loss itself, or one that went into it.
        lines = [
            o.line or ""
            for o in others
            if not o.losses or (o.losses - self._inputs and (o.line is not None or index not in o.losses))
        ]
        return self.found[index], next(iter(lines), ""), _OTHER * bool(lines)

    def _by_the_sdks_rule(self, last: list[int], outputs: list[Tensor]) -> int:
        if not last:
            raise Error(
                "Couldn't find a loss in graph! In forward, return one scalar that has a gradient, call one of "
                "torch's loss functions, or pass your own loss through poptorch.identity_loss."
            )
        if len(last) > 1:  # One that reaches no output is dead code.
            returned = self._behind(outputs)
            last = [index for index in last if index in returned] or last
        if len(last) > 1:
            raise Error(
                "Multiple independent losses found in graph. Graph must have one final loss. "
                "Wrap final graph loss in poptorch.identity_loss."
            )
        return last[0]


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Mark a tensor as a loss, after reducing it by "sum", "mean" or "none". It also joins several losses into one."""
    require(reduction in ("sum", "mean", "none"), f"Unsupported reduction type {reduction!r}: use sum, mean or none.")
    if not isinstance(x, Tensor):
        raise Error(f"identity_loss takes a tensor, not {type(x).__name__}.")
    loss = x.sum() if reduction == "sum" else x.mean() if reduction == "mean" else x.clone()
    if (this := context.current()) and this.training:
        this.notes["losses"].add(loss, is_marked=True)
    return loss
