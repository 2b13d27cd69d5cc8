"""Operations of our own, which stand in a graph beside ATen's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from abele.torch_compat.modes import active_modes

PRIMITIVES: dict[str, "Primitive"] = {}


@dataclass(frozen=True, eq=False)
class Primitive:
    """A Python function on real tensors that a trace records as one node and does not look into.

    It never changes its arguments, and it has no gradient: wrap it in a `torch.autograd.Function` for that.
    """

    name: str
    run: Callable[..., Any]
    #: Takes the arguments of `run` (tensors without values) and gives a `TensorSpec` or a list of them.
    infer: Callable[..., object] | None
    #: Whether a call matters apart from its result. Such calls are never dropped, merged or reordered.
    effect: bool
    #: Whether `run` may hold on to the tensors that it is given.
    keeps: bool = True
    #: Whether its only effect is that it may raise.
    only_raises: bool = False
    #: Whether it only computes new tensors, as most of ATen's ops do, so that it may be computed again.
    computes: bool = False

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: object, **kwargs: object) -> Any:
        for mode in active_modes():
            if hasattr(mode, "record_primitive"):
                return mode.record_primitive(self, args, kwargs)
        return self.run(*args, **kwargs)

    def __repr__(self) -> str:
        return f"abele.{self.name}"


def primitive(
    infer: Callable[..., object] | None = None,
    *,
    effect: bool = False,
    keeps: bool = True,
    only_raises: bool = False,
    computes: bool = False,
) -> Callable[[Callable[..., object]], Primitive]:
    """Register a function as a primitive, under its own name. Without `infer`, shapes come from running it."""

    def register(run: Callable[..., object]) -> Primitive:
        if run.__name__ in PRIMITIVES:
            raise ValueError(f"There is already a primitive named {run.__name__}.")
        PRIMITIVES[run.__name__] = Primitive(run.__name__, run, infer, effect, keeps, only_raises, computes)
        return PRIMITIVES[run.__name__]

    return register
