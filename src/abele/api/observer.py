"""Sees each torch function of a step that is being traced, in its backward passes and its optimizers too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abele.api.numbers import lifted
from abele.capture.observer import Observer, Shortcuts, tensors_among
from abele.capture.ways import Pass
from abele.ir.trees import Args, Kwargs

_FOR_EACH = "_foreach_"
_ONE_AT_A_TIME: dict[str, Callable[..., Tensor]] = {
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "pow": torch.pow,
    "maximum": Tensor.clamp_min,
    "maximum_": Tensor.clamp_min_,
    "minimum": Tensor.clamp_max,
    "minimum_": Tensor.clamp_max_,
}


class StepObserver(Observer):
    def __init__(self, replacements: dict[int, Tensor], shortcuts: Shortcuts) -> None:
        super().__init__(Pass(), replacements, False, shortcuts, self._note)
        #: The `id` of each tensor that has been used in any way, and of each whose `grad` has.
        self.touched: set[int] = set()
        self.asked_for_gradient: set[int] = set()
        #: Whether a gradient has been replaced after a guard, so that another way through the step may still need it.
        self.drops_gradients_late = False

    def _note(self, tensors: list[Tensor], _: bool) -> None:
        self.touched.update(map(id, tensors))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is Tensor.backward:
            with self:  # For hooks and checkpoints.
                return torch.autograd.backward(args[0], kwargs.pop("gradient"), **kwargs)
        if name in ("__get__", "__set__", "__delete__") and func.__self__.__name__ in ("grad", "_grad"):  # type: ignore[attr-defined]
            self.asked_for_gradient.add(id(self.replacements.get(id(args[0]), args[0])))
            self.drops_gradients_late |= name != "__get__" and bool(
                self.recorder and self.recorder.surroundings.readings
            )
        if name.startswith(_FOR_EACH) and (result := self._for_each(name.removeprefix(_FOR_EACH), args, kwargs)):
            return result
        if name.startswith(("add", "sub")):  # Torch would read the value of a tensor that is given as a factor.
            factors = {key: x for key in ("alpha", "value") if isinstance(x := kwargs.get(key), Tensor)}
            kwargs = kwargs | {key: self._call(Tensor.item, (x,), {}) for key, x in factors.items()}
        result = lifted(func, name, args, kwargs, self._call) if self.shortcuts.numbers else NotImplemented
        return self._call(func, args, kwargs) if result is NotImplemented else result

    def _call(self, func: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        return super().__torch_function__(func, (), args, kwargs)

    def _for_each(self, name: str, args: Any, kwargs: Any) -> list[Tensor] | None:
        """Ops on lists of tensors, as ops that a backend can fuse."""
        one = _ONE_AT_A_TIME.get(name) or getattr(Tensor, name, None)
        counts = {len(x) for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)}
        if name.startswith("addc") and len(args) == 4:
            args, kwargs = args[:3], {"value": args[3]}
        if one is None or len(counts) != 1 or "scalars" in kwargs or tensors_among((), {"": kwargs.get("value")}):
            return None

        def item(value: object, index: int) -> object:
            return value[index] if isinstance(value, list | tuple) else value

        with self:
            return [
                one(*(item(x, index) for x in args), **{key: item(x, index) for key, x in kwargs.items()})
                for index in range(counts.pop())
            ]
