"""Tensors of the user's whose newest values lie on a GPU, and are copied only when something first uses the tensor.

Until then the user's object holds a stand-in that has no memory, so nothing can read old values from it. Its functions,
ops and attributes all bring the new ones home first, and the object is then the tensor that it was.
"""

import operator
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_map_only

from abele.torch_compat.lending import has_no_alias
from abele.torch_compat.modes import no_function_modes, no_modes

#: What can be told of a tensor without its values.
_KNOWN = frozenset(
    """_version device dim dtype element_size grad grad_fn is_cpu is_cuda is_floating_point is_inference is_leaf layout
    nbytes ndim nelement numel requires_grad shape size""".split()  # noqa: SIM905
)
#: These belong to the object, and not to its tensor.
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_ENTRY = "_abele_waiting"
_OWN = frozenset(("__class__", "__torch_function__", "__torch_dispatch__", "_is_param", "detach"))
_everyone: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


@dataclass
class _Entry:
    #: The object that has the tensor: another one while the user's waits, and after that the user's.
    real: Tensor
    #: None once it has been copied.
    value: Tensor | None
    hooks: Mapping[str, object]
    lock: AbstractContextManager[object]
    on_use: Callable[[], object]


def _entry(tensor: Tensor) -> _Entry | None:
    return object.__getattribute__(tensor, "__dict__").get(_ENTRY)


class _StandIn(Tensor):
    def __getattribute__(self, name: str) -> object:
        entry = _entry(self)
        # TorchScript asks for nothing else before it takes a tensor for good.
        is_scripted = name == "__class__" and sys._getframe(1).f_globals.get("__package__") == "torch.jit"
        if not entry or (name in _OWN and not is_scripted):
            return object.__getattribute__(self, name)
        if name in _HOOKS:
            return entry.hooks[name]
        return getattr(entry.real if name in _KNOWN else _home(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_home(self), name, value)

    def detach(self) -> Tensor:
        """`Parameter(weight)` wants a subclass's `detach` to give the type that the weight has by then."""
        tensor = _home(self)
        is_wrapped = isinstance(tensor, Parameter) and sys._getframe(1).f_code is Parameter.__new__.__code__
        return Parameter(tensor, False) if is_wrapped else tensor.detach()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: object = (), kwargs: object = None
    ) -> object:
        given, named = tree_map_only(_StandIn, _home, (args, kwargs or {}))
        return func(*given, **named)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Callable[..., object], types: object, args: object = (), kwargs: object = None
    ) -> object:
        """Reached from C++, which holds on to the stand-in, so that must stay."""
        if op is torch.ops.prim.device.default:
            return torch.device("cpu")
        given, named = tree_map_only(_StandIn, _filled, (args, kwargs or {}))
        return op(*given, **named)


class _ParameterStandIn(_StandIn, Parameter):  # type: ignore[misc]
    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Parameter:  # type: ignore[misc]
        """For code that makes another tensor of this one's type."""
        return Parameter(data, requires_grad)  # type: ignore[arg-type]


class _StandFor(torch.autograd.Function):
    """An `autograd.Function` notes its inputs before anything can bring them home. Their gradients must get through."""

    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        kind = _ParameterStandIn if type(tensor) is Parameter else _StandIn
        # With another device's keys, `other.data = tensor` refuses it.
        empty = torch.empty_like(tensor, device="meta")
        return Tensor._make_subclass(kind, empty, dispatch_device=True, device_for_backend_keys=empty.device)

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


def _trade(giver: Tensor, taker: Tensor, entry: _Entry) -> bool:
    """The taker gets the tensor and its class, and the giver the stand-in. Each keeps its attributes."""
    steps = [
        partial(torch._C._swap_tensor_impl, giver, taker),  # type: ignore[attr-defined]
        partial(object.__setattr__, giver, "__class__", type(taker)),
        partial(object.__setattr__, taker, "__class__", type(giver)),
        partial(object.__setattr__, giver, _ENTRY, entry),
        partial(object.__getattribute__(taker, "__dict__").pop, _ENTRY, None),
        partial(setattr, entry, "real", taker),
    ]
    try:
        list(map(operator.call, steps))  # No Python runs between them, so neither a Ctrl-C nor another thread does.
    except RuntimeError:  # The first refuses a tensor that C++ has a weak reference to.
        return False
    return True


def _filled(tensor: Tensor) -> Tensor:
    """The object that has the tensor, with the values."""
    if not (entry := _entry(tensor)):
        return tensor
    with entry.lock:
        if entry.value is not None:
            with no_modes(), no_function_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
                entry.real.data.copy_(entry.value)
            entry.on_use()
            entry.value = None
        return entry.real


def _home(tensor: Tensor) -> Tensor:
    """The user's object as an ordinary tensor. An autograd graph may still have a stand-in that has served."""
    if not (entry := _entry(tensor)):
        return tensor
    with entry.lock:
        if id(tensor) in _everyone and _entry(tensor) is entry and _trade(_filled(tensor), tensor, entry):
            del _everyone[id(tensor)]
        return entry.real


def _wait(tensor: Tensor, value: Tensor, lock: AbstractContextManager[object], on_use: Callable[[], object]) -> None:
    """Does nothing if anything else could see the tensor's memory."""
    _home(tensor)
    if not (has_no_alias(tensor) and tensor.is_leaf and tensor.shape == value.shape):
        return
    with no_modes(), no_function_modes(), torch.inference_mode(False), torch.enable_grad():
        stand_in = _StandFor.apply(tensor)
        torch._C._set_throw_on_mutable_data_ptr(stand_in)  # type: ignore[attr-defined]
    entry = _Entry(tensor, value, {name: getattr(tensor, name) for name in _HOOKS}, lock, on_use)
    _everyone[id(tensor)] = tensor
    if not _trade(tensor, stand_in, entry):
        del _everyone[id(tensor)]


class Waiting:
    """Lets some of the user's tensors wait for these values, which are read under the lock."""

    def __init__(self, users: Sequence[Tensor], values: Sequence[Tensor], lock: AbstractContextManager[object]) -> None:
        self.users, self._values, self._lock = users, values, lock
        #: By its position, the real tensor of each one that is waiting.
        self._unused: dict[int, Tensor] = {}

    def renew(self) -> list[int]:
        """The values have changed. Gives the positions of the tensors that cannot wait, and need a copy now."""
        unused, others = self._unused, []
        with self._lock:
            for at, user in enumerate(self.users) if len(unused) < len(self.users) else ():
                if at not in unused:
                    _wait(user, self._values[at], self._lock, partial(unused.pop, at, None))
                    if (entry := _entry(user)) and entry.value is not None:
                        unused[at] = entry.real
                    else:
                        others.append(at)
            torch.autograd.graph.increment_version(unused.values())
        return others

    def end(self) -> None:
        """Bring home what is still waiting."""
        for user, value in zip(self.users, self._values, strict=True):
            if waits_for(user, value):
                _home(user)


def waits_for(tensor: Tensor, value: Tensor) -> bool:
    entry = _entry(tensor)
    return entry is not None and entry.value is value


def _bring_everyone_home() -> None:
    """A forked process cannot use the GPU."""
    for tensor in list(_everyone.values()):
        _home(tensor)


os.register_at_fork(before=_bring_everyone_home)
