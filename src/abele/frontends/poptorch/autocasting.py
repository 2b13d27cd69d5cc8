"""The automatic casting of SDK 2.1 to 3.0: regions of `forward` in which a policy picks float16 or float32."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from abele.frontends.poptorch import context
from abele.frontends.poptorch.cast_policy import name_of
from abele.frontends.poptorch.enums import HalfFloatCastingBehavior
from abele.ir.trees import Args, Kwargs, leaves, map_leaves

_BOTH = frozenset({torch.float16, torch.float32})
#: Functions that the SDK saw as another, whose rule they follow unless they have their own.
_SEEN_AS = {
    **dict.fromkeys(("linear", "einsum", "scaled_dot_product_attention", "multi_head_attention_forward"), "matmul"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "truediv": "div",
}
#: These convert, write to an argument, or take only the shape or the identity of one.
_LEFT_ALONE = frozenset(
    """backward broadcast_tensors get grad iadd idiv ifloordiv imod imul ipow isub itruediv set setitem to
    type""".split()  # noqa: SIM905
)
#: These update statistics in place, and compute in the dtype of their first argument.
_NORMS = ("batch_norm", "instance_norm")


class _Casting(TorchFunctionMode):
    """Casts the operands of each call. One serves all the regions of a pass, so that an inner one can turn it off."""

    def __init__(self, this: context.Pass) -> None:
        super().__init__()
        precision = this.options.Precision
        self.this, self.policy = this, precision.autocast_policy
        upcasts = precision._half_float_casting == HalfFloatCastingBehavior.HalfUpcastToFloat
        self.when_mixed = torch.float32 if upcasts else torch.float16
        self.enabled = False
        #: The modules that are running, outermost first.
        self.layers: list[nn.Module] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter_layer),
            register_module_forward_hook(self._leave_layer, always_call=True),
            self,
        ):
            self.this.notes["autocast"] = self
            try:
                yield
            finally:
                del self.this.notes["autocast"]

    def _enter_layer(self, module: nn.Module, *_: object) -> None:
        if context.current() is self.this:
            self.layers.append(module)

    def _leave_layer(self, module: nn.Module, *_: object) -> None:
        if context.current() is self.this and self.layers and self.layers[-1] is module:
            self.layers.pop()

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name = kwargs or {}, name_of(func)
        is_kept = name in _LEFT_ALONE or name.endswith(("_", "_as", "_like")) or name.startswith("new")
        is_kept = is_kept or kwargs.get("out") is not None or bool(kwargs.get("inplace"))
        if is_kept or not self.enabled or context.current() is not self.this:
            return func(*args, **kwargs)
        mixed = _BOTH.issubset(operand.dtype for operand in leaves((args, kwargs), torch.Tensor))
        if not (dtype := self._dtype(name, mixed)):
            return func(*args, **kwargs)

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(dtype) if tensor.dtype in _BOTH - {dtype} else tensor

        if name in _NORMS:
            return func(*map_leaves(cast, args[:1], torch.Tensor), *args[1:], **kwargs)
        args, kwargs = map_leaves(cast, (args, kwargs), torch.Tensor)
        return func(*args, **kwargs)

    def _dtype(self, name: str, mixed: bool) -> torch.dtype | None:
        """By the function's own rule, or else by that of the innermost layer that has one."""
        for subject in (name, *reversed(self.layers), _SEEN_AS.get(name, name)):
            if dtype := self.policy._dtype(lambda entry: _covers(entry, subject), mixed):  # noqa: B023
                return dtype
        return self.when_mixed if mixed else None


def _covers(entry: object, subject: object) -> bool:
    """Whether a policy's entry is the class of a layer, or the function with a name."""
    return isinstance(subject, entry) if isinstance(entry, type) else name_of(entry) == subject


def _open(owner: object, enabled: bool) -> None:
    """Begin a region. Its state lies in the pass, so one `autocast` may be nested in itself or shared by threads."""
    if not (this := context.current()) or not this.options.Precision.autocast_enabled:
        return
    region = contextlib.ExitStack()
    this.notes.setdefault("autocast regions", []).append((owner, region))
    if enabled and "autocast" not in this.notes:
        region.enter_context(_Casting(this).watching())
    if casting := this.notes.get("autocast"):
        region.callback(setattr, casting, "enabled", casting.enabled)
        casting.enabled = enabled
        if isinstance(owner, nn.Module) and not casting.layers:
            casting.layers.append(owner)


def _close(owner: object, *_: object) -> None:
    regions = this.notes.get("autocast regions") if (this := context.current()) else None
    if regions and regions[-1][0] is owner:
        regions.pop()[1].close()


class autocast(contextlib.ContextDecorator):
    """A `with` block or a decorator, within which ops take the dtypes of `Options.Precision.autocastPolicy`.

    With `enabled=False` it turns an enclosing one off. Outside a wrapped model it does nothing.
    """

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled

    def __enter__(self) -> None:
        _open(self, self.enabled)

    def __exit__(self, *exception: object) -> None:
        _close(self)


def autocast_module(module: nn.Module, enabled: bool = True) -> None:
    """Run this module, and those in it that do not say otherwise, within `poptorch.autocast(enabled)`."""
    if "_poptorch_autocast" not in vars(module):
        module.register_forward_pre_hook(_open_for)
        module.register_forward_hook(_close, always_call=True)
    vars(module)["_poptorch_autocast"] = enabled


def _open_for(module: nn.Module, inputs: object) -> None:
    _open(module, vars(module)["_poptorch_autocast"])
