"""Sees each torch function that the user's module calls."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abele.capture.control import HIGHER_ORDER
from abele.capture.numbers import Number, plain
from abele.capture.ways import Pass
from abele.errors import NeedsValue, Untraceable
from abele.ir.trees import Args, Kwargs
from abele.ops import recurrent
from abele.torch_compat.autograd import in_a_transform, is_transformed
from abele.torch_compat.compiler import higher_order_name
from abele.torch_compat.fake import is_fake, reads_memory
from abele.torch_compat.optimizers import times_changed
from abele.trace import user_line
from abele.trace.api import current_recorder
from abele.trace.recorder import Recorder

#: These show how a tensor lies in memory.
_READS_LAYOUT = frozenset(
    """as_strided as_strided_ as_strided_copy as_strided_scatter dim_order is_contiguous resize_ set_ storage
    storage_offset stride untyped_storage""".split()  # noqa: SIM905
)
#: These give a view or a copy, as the layout allows.
_MAY_COPY = frozenset("contiguous flatten ravel reshape reshape_as to view view_as".split())  # noqa: SIM905


@dataclass
class Shortcuts:
    """Ways to a graph that holds for more inputs. A trace that fails after taking one is made again without them."""

    allowed: bool = True
    taken: bool = False
    #: What `item()` gives, and those that it has given.
    kind: type[Number] = Number
    numbers: list[weakref.ref[Number]] = field(default_factory=list)


class Observer(TorchFunctionMode):
    """Hands each call to the front end, with stand-ins for the weights, and notices what depends on layouts."""

    def __init__(
        self,
        around: Pass,
        replacements: dict[int, Tensor],
        has_layouts: bool,
        shortcuts: Shortcuts,
        on_use: Callable[[list[Tensor], bool], None] | None,
    ) -> None:
        """`replacements` has the stand-ins by the `id` of the user's tensor. `has_layouts`: not all are contiguous.

        `on_use` is told the tensors of each call beforehand, and whether it changes any.
        """
        super().__init__()
        self.around, self.replacements, self.has_layouts = around, replacements, has_layouts
        self.shortcuts, self.on_use, self.recorder = shortcuts, on_use, current_recorder()
        self._reads_layout = False
        #: Tensors that may or may not share memory with another, each with its count of changes, and for a `view`
        #: that had to copy, its error.
        self._undecided: list[tuple[Tensor, int, RuntimeError | None]] = []

    def depends_on_layouts(self) -> bool:
        """Whether the pass could have given other results from the same values in other layouts."""
        changed = [error for tensor, count, error in self._undecided if times_changed(tensor) != count]
        self._undecided = []
        for error in filter(None, changed):
            raise error
        return self._reads_layout or bool(changed)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self.around.is_on_host():
            return func(*args, **kwargs)
        name, recorder = getattr(func, "__name__", ""), self.recorder and current_recorder()
        if self.shortcuts.numbers:
            args, kwargs = plain((args, kwargs))
        inputs = tensors_among(args, kwargs)
        if any(id(tensor) in self.replacements for tensor in inputs):
            # A weight that was reached by some other way than its module, such as a list, would become a constant.
            args, kwargs = replacing(args, kwargs, lambda tensor: self.replacements.get(id(tensor), tensor))
        if self.on_use:
            self.on_use(tensors_among(args, kwargs), changes_in_place(name) or name == "__set__" or "out" in kwargs)
        if op := higher_order_name(func):
            return self._higher_order(op, func, args, kwargs)
        self._reads_layout |= name in _READS_LAYOUT
        if name in _MAY_COPY and args and isinstance(args[0], Tensor):
            func = functools.partial(self._view_or_copy, func, name)
        if recorder:
            return self._traced(recorder, func, name, args, kwargs)
        return self.around.call(func, name, args, kwargs)

    def _traced(self, recorder: Recorder, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        if name == "item" and recorder is self.recorder and self._can_wait(recorder, args[0]):
            self.shortcuts.taken = True
            return self.shortcuts.kind(args[0], recorder, self.shortcuts.numbers)
        if args and isinstance(args[0], Tensor) and not is_fake(args[0]) and not is_transformed(args[0]):
            # The trace will refuse a change to a real tensor, or make it state. Until then nothing must touch it.
            if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":  # type: ignore[attr-defined]
                args[0].detach().zero_()
                return None
            if changes_in_place(name):
                args = (args[0].detach(), *args[1:])
        if name == "__setitem__" and _assign_through_mask(*args):
            return None
        if (
            self.shortcuts.allowed
            and recurrent.is_plain(name, args)
            and not (recorder.frame.nested or in_a_transform())
        ):
            func, self.shortcuts.taken = functools.partial(recurrent.layers, name), True
        try:
            return self.around.call(func, name, args, kwargs)
        except (RuntimeError, TypeError) as error:
            if reads_memory(error):
                raise recorder.refuse(NeedsValue("it reads a tensor's memory", user_line())) from error
            raise

    def _can_wait(self, recorder: Recorder, tensor: Tensor) -> bool:
        is_number = is_fake(tensor) and tensor.numel() == 1 and tensor.dtype != torch.bool and not tensor.is_complex()
        return self.shortcuts.allowed and is_number and not recorder.frame.nested and recorder.value(tensor) is None

    def _higher_order(self, op: str, func: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        if op not in HIGHER_ORDER:
            try:
                return func(*args, **kwargs)
            except NotImplementedError:
                if self.recorder:
                    raise self.recorder.refuse(
                        Untraceable(f"it calls torch's higher-order op {op}", user_line())
                    ) from None
                raise
        as_region = bool(self.recorder) and self.shortcuts.allowed and not in_a_transform()
        self.shortcuts.taken |= as_region
        with self:
            return HIGHER_ORDER[op](as_region, *args, **kwargs)

    def _view_or_copy(self, func: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Tensor:
        source, refusal = args[0], None
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            if not name.startswith("view") or not self.has_layouts or source.is_contiguous():
                raise
            # A graph has no layouts, so a view of an input or a weight that lies otherwise can be had all the same.
            result, refusal = func(source.contiguous(), *args[1:], **kwargs), RuntimeError(str(error))
        if (name != "to" or "memory_format" in kwargs) and not source.is_inference():
            self._undecided += [(tensor, times_changed(tensor), refusal) for tensor in (source, result)]
        return result


def tensors_among(args: Sequence[object], kwargs: Kwargs) -> list[Tensor]:
    """The tensors that a torch function is given, alone or in a list."""
    found = []
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, list | tuple):
            found += [item for item in argument if isinstance(item, Tensor)]
    return found


def replacing(args: Any, kwargs: dict[str, Any], change: Callable[[Tensor], Any]) -> tuple[Any, dict[str, Any]]:
    """The same arguments, with `change` applied to those that `tensors_among` finds."""

    def visit(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(change(item) if isinstance(item, Tensor) else item for item in argument)
        return change(argument) if isinstance(argument, Tensor) else argument

    return tuple(map(visit, args)), {key: visit(argument) for key, argument in kwargs.items()}


def changes_in_place(name: str) -> bool:
    is_operator = name.startswith("__i") and name not in ("__int__", "__index__", "__invert__", "__iter__")
    return is_operator or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _assign_through_mask(target: Tensor, mask: Any, value: Any) -> bool:
    """Do `target[mask] = value`, if all rows get one trained value. Torch's own gradient would select those rows."""
    if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and getattr(value, "requires_grad", False)):
        return False
    inner = target.dim() - mask.dim()
    if target.shape[: mask.dim()] != mask.shape or value.dim() > inner or value.dtype != target.dtype:
        return False
    target.copy_(torch.where(mask.reshape(mask.shape + (1,) * inner), value, target))
    return True
