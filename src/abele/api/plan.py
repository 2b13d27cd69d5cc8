"""What a trace has found out about a step, apart from its graph: what it takes, and what it does with the results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from abele.api.signature import Signature
from abele.api.world import Assumptions
from abele.capture.places import Place
from abele.capture.structure import swapped, with_tensors
from abele.ir import Routine
from abele.ir.memory import Block, View
from abele.ir.step import INPUT

#: The slot of the numbers that vary, in float64.
NUMBERS = INPUT + "abele/numbers"


class Derived(NamedTuple):
    """A view of another of a call's tensors, or without one, its value as a Python number."""

    source: int
    view: View | None


class Boxed(NamedTuple):
    """In a template, holds the tensor that becomes a number."""

    tensor: Any


@dataclass(eq=False)
class Plan:
    """A call has one list of tensors, and the integers here are positions in it.

    It starts with the *roots*: the inputs, the `world`, and the gradients that those have on entry and the step reads.
    Then come the routine's `outputs`, and what is `derived`.
    """

    signature: Signature
    assumptions: Assumptions
    same_modes: Callable[[], bool]
    routine: Routine
    #: The slot of each root, and the outputs' slots.
    slots: list[str]
    outputs: list[str]
    world: list[Tensor]
    #: The roots whose `grad` matters, and those of them whose gradient is a root.
    watched: list[int] = field(default_factory=list)
    with_gradients: list[int] = field(default_factory=list)
    #: How the roots other than inputs share memory, by slot.
    blocks: list[Block] = field(default_factory=list)
    #: The outputs that are stored with their axes in another order, and that order.
    turned: dict[int, list[int]] = field(default_factory=dict)
    derived: list[Derived] = field(default_factory=list)
    #: The result and the value for each of the `places`, and the tensors and numbers in those.
    template: Any = None
    leaves: list[int] = field(default_factory=list)
    whole: dict[int, object] = field(default_factory=dict)
    #: One with no root lies within the call's values.
    places: list[Place] = field(default_factory=list)
    #: By root: what it is given as its `grad`, as its `data`, and as its `requires_grad`.
    gradients: dict[int, int | None] = field(default_factory=dict)
    moved: dict[int, int] = field(default_factory=dict)
    switched: dict[int, bool] = field(default_factory=dict)
    #: The roots that are changed in place. For one that is no state, the output that has its new value.
    written: dict[int, int | None] = field(default_factory=dict)
    has_backward_within: bool = False
    #: Whether the gradients that are replaced may be written over before it is known that the call goes through.
    reuses_gradients: bool = False
    #: If results have a graph for autograd: its routine, those outputs, and the roots that get gradients.
    backward: Routine | None = None
    differentiable: list[int] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    #: The narrowest type of what its guards stand for, with what to say if they keep failing.
    readings: list[Any] = field(default_factory=list)

    def turn_back(self, tensors: list[Tensor]) -> None:
        for index, order in self.turned.items():
            tensors[index] = tensors[index].permute([order.index(axis) for axis in range(len(order))]).detach()

    def filled(self, tensors: list[Any]) -> tuple[Any, list[Any]]:
        """The result and the places' values, from the roots and the outputs. What is derived is added to the list."""
        for source, view in self.derived:
            base = tensors[source]
            if view is None:
                tensors.append(base.item())
            else:
                tensors.append(base.detach().as_strided(view.shape, view.strides, base.storage_offset() + view.offset))
        filled = with_tensors(self.template, [tensors[index] for index in self.leaves], self.whole)
        return swapped(filled, _unboxed) if self.derived else filled


def _unboxed(value: object) -> object:
    return value.tensor if type(value) is Boxed else value
