"""Sees each torch function that the user's module calls."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from abele.errors import Untraceable
from abele.frontends.poptorch import context
from abele.frontends.poptorch.blocks import Placement
from abele.frontends.poptorch.capture import leniency, masks
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.losses import Losses
from abele.frontends.poptorch.names import TensorNames
from abele.torch_compat.fake import is_fake
from abele.torch_compat.optimizers import times_changed
from abele.trace import is_tracing, user_line

#: These show how a tensor lies in memory.
_READS_LAYOUT = frozenset(
    """as_strided as_strided_ as_strided_copy as_strided_scatter dim_order is_contiguous resize_ set_ storage
    storage_offset stride untyped_storage""".split()  # noqa: SIM905
)
#: These give a view or a copy, as the layout allows.
_MAY_COPY = frozenset("contiguous flatten ravel reshape reshape_as to view view_as".split())  # noqa: SIM905


class Observer(TorchFunctionMode):
    """Adapts each call, names its result, and notices the losses and what depends on layouts."""

    def __init__(
        self,
        this: context.Pass,
        replacements: dict[int, torch.Tensor],
        names: TensorNames | None,
        device: torch.device,
        has_layouts: bool,
    ) -> None:
        """`replacements` has the stand-ins by the `id` of the user's tensor. `has_layouts`: not all are contiguous."""
        super().__init__()
        self.this, self.replacements, self.names, self.device = this, replacements, names, device
        self.stand_ins = set(map(id, replacements.values()))
        self.inputs = set(map(id, this.inputs))
        self.losses: Losses = this.notes["losses"]
        self.placement = Placement.of(this)
        self.strided_groups = this.options._Popart.options.get("groupNormStridedChannelGrouping")
        self.has_layouts = has_layouts
        self._reads_layout = False
        #: Tensors that may or may not share memory with another, each with its count of changes, and for a `view`
        #: that had to copy, its error.
        self._undecided: list[tuple[torch.Tensor, int, RuntimeError | None]] = []
        self._targets: list[weakref.ref[masks.Targets]] = []

    def finish(self) -> None:
        if any(selected() for selected in self._targets):
            raise Untraceable("it keeps the result of masked_select, whose shape depends on values")

    def depends_on_layouts(self) -> bool:
        """Whether the pass could have given other results from the same values in other layouts."""
        changed = [error for tensor, count, error in self._undecided if times_changed(tensor) != count]
        for error in filter(None, changed):
            raise error
        return self._reads_layout or bool(changed)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if context.current() is not self.this:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        inputs = leniency.tensors_among(args, kwargs)
        if any(id(tensor) in self.replacements for tensor in inputs):
            # A weight that was reached by some other way than its module, such as a list, would become a constant.
            args, kwargs = leniency.replacing(args, kwargs, lambda tensor: self.replacements.get(id(tensor), tensor))
        if name == "masked_select" and is_tracing() and (selected := masks.Targets.of(*args)):
            self._targets.append(weakref.ref(selected))
            return selected
        if name == "ctc_loss" and any(isinstance(value, masks.Targets) for value in (*args, *kwargs.values())):
            args, kwargs = masks.padded(args, kwargs)
        if name == "__set__" and self._assigns_data(func, *args):
            args[0].detach().copy_(args[1].detach())
            return None
        if args and _changes_in_place(name) and _is_outside_the_trace(args[0]):
            # The trace will refuse this or make the tensor state. Until then autograd must not touch it.
            args = (args[0].detach(), *args[1:])
        if name == "__setitem__" and is_tracing() and masks.assign(*args):
            return None
        if not self.this.training:
            args, kwargs = leniency.without_dropout(name, args, kwargs)
        self._reads_layout |= name in _READS_LAYOUT
        if name == "group_norm" and self.strided_groups:
            result = leniency.strided_group_norm(self.device, *args, **kwargs)
        elif name in _MAY_COPY and args and isinstance(args[0], torch.Tensor):
            result = self._view_or_copy(func, name, args, kwargs)
        else:
            result = leniency.call(func, name, args, kwargs, self.device)
        results = leniency.tensors_among((result,), {})
        if not results:
            return result
        if self.losses.found:
            self.losses.follow(name, inputs, results)
        if name == "__get__":
            return result
        self.this.input_uses.update(self.inputs.intersection(map(id, inputs)))
        if not self.placement.inside and self.this.strategy and _computes(name, results, inputs):
            raise Error(
                f"No active Block, all the ops must belong to a Block: {user_line()} comes after the end of one. "
                "Move it inside, or use poptorch.BeginBlock, whose block lasts until the next."
            )
        if self.this.training and name in leniency.LOSSES:
            self.losses.add(results[0])
        return self.names.add_result(self.this.scopes, name, result, inputs) if self.names else result

    def _view_or_copy(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> torch.Tensor:
        source, refusal = args[0], None
        try:
            result = leniency.call(func, name, args, kwargs, self.device)
        except (RuntimeError, ValueError) as error:
            if not name.startswith("view") or not self.has_layouts or source.is_contiguous():
                raise
            # An IPU's inputs and weights were contiguous, so its programs view them freely.
            result, refusal = func(source.contiguous(), *args[1:], **kwargs), RuntimeError(str(error))
        if (name != "to" or "memory_format" in kwargs) and not source.is_inference():
            self._undecided += [(tensor, times_changed(tensor), refusal) for tensor in (source, result)]
        return result

    def _assigns_data(self, setter: Any, tensor: torch.Tensor, value: Any) -> bool:
        """Whether this is `weight.data = value`, which would cut the weight off from the engine's tensor."""
        is_data = getattr(setter.__self__, "__name__", "") == "data" and id(tensor) in self.stand_ins
        return is_data and value is not tensor and (value.shape, value.dtype) == (tensor.shape, tensor.dtype)


def _changes_in_place(name: str) -> bool:
    return name in ("__setitem__", "__iadd__", "__isub__", "__imul__") or name.endswith("_") and name[0] != "_"


def _is_outside_the_trace(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not is_fake(value) and is_tracing()


def _computes(name: str, results: list[torch.Tensor], inputs: list[torch.Tensor]) -> bool:
    """False for a constant, and for a call such as `contiguous` or `float` that had nothing to do."""
    return bool(inputs) and (results[0] is not inputs[0] or name.endswith("_"))
