"""An optimizer's state on the host. It lives where torch keeps it, in `optimizer.state`, in torch's layout."""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from abele.torch_compat.modules import mark_stepped
from abele.torch_compat.optimizers import step_hooks

#: What the SDK adds to torch's state dict.
SDK_KEYS = ("ipu_state", "ipu_param")

_adopted: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


class Source(Protocol):
    """A device that trains with the state."""

    @property
    def is_ahead(self) -> bool: ...

    def fetch(self) -> None: ...

    def bring_level(self) -> None: ...

    def close(self, taken: bool = False) -> None: ...


class LiveState(defaultdict[Any, Any]):
    """`optimizer.state` while a device has it. Any use first fetches it, so training pays only when someone looks.

    Deep copies and pickles are torch's plain `defaultdict`.
    """

    source: Source | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy


def _after_fetching(name: str) -> Callable[..., object]:
    plain = getattr(defaultdict, name)

    def method(self: LiveState, *args: object, **kwargs: object) -> object:
        if self.source:
            self.source.fetch()
        return plain(self, *args, **kwargs)

    return method


for _name in """
    __contains__ __delitem__ __eq__ __getitem__ __ior__ __iter__ __len__ __ne__ __or__ __repr__ __reversed__ __ror__
    __setitem__ clear get items keys pop popitem setdefault update values
    """.split():  # noqa: SIM905
    setattr(LiveState, _name, _after_fetching(_name))


def source_of(state: object) -> Source | None:
    return state.source if isinstance(state, LiveState) else None


def fingerprint(state: Mapping[Tensor, object]) -> int:
    """A checksum that shows whether the user, or an eager step, has changed the state, by whatever route."""
    return sum(_checksum(entry) for entry in state.values() if isinstance(entry, dict))


def _checksum(entry: dict[str, object]) -> int:
    total = 0
    for key, value in entry.items():
        if isinstance(value, Tensor) and value.numel():
            flat = value.detach().to_dense().cpu().resolve_conj().flatten().contiguous()
            total, value = zlib.crc32(flat.view(torch.uint8).numpy().data, total), value.shape
        total = zlib.crc32(f"{key}{value}".encode(), total)
    return total


def named_part(optimizer: Any) -> dict[str, Any]:
    """The state of one of PopTorch's optimizers under the SDK's names, unless `state` has moved on from it."""
    named = optimizer._device_state
    is_current = named["ipu_state"] is not None and (
        source_of(optimizer.state) or "fingerprint" not in named or named["fingerprint"] == fingerprint(optimizer.state)
    )
    return {key: named[key] if is_current else None for key in SDK_KEYS}


def adopt(optimizer: Any) -> None:
    """Make an optimizer's own methods fit for a state that has been on a device. Its copies stay plain."""
    if optimizer not in _adopted:
        _adopted.add(optimizer)
        hooks = _Hooks()
        mark_stepped(optimizer)
        optimizer.register_state_dict_pre_hook(hooks.before_saving)
        optimizer.register_state_dict_post_hook(hooks.after_saving, prepend=True)
        optimizer.register_load_state_dict_pre_hook(hooks.before_loading)
        optimizer.register_load_state_dict_post_hook(hooks.after_loading, prepend=True)
        optimizer.register_step_pre_hook(_before_eager_step)


def has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the user has asked for anything to be run around its `step`."""
    return any(hook is not _before_eager_step for hook in step_hooks(optimizer))


class _Hooks:
    """A state dict is a snapshot, sharing no tensor with the optimizer that saved it or the one that loads it."""

    def __init__(self) -> None:
        self._named: dict[str, object] = {}
        self._left_out: dict[Tensor, object] = {}
        self._loading: dict[str, Any] = {}

    def before_saving(self, optimizer: torch.optim.Optimizer) -> None:
        if source := source_of(optimizer.state):
            source.bring_level()
        self._named = named_part(optimizer) if hasattr(optimizer, "_device_state") else {}
        # Torch cannot save the state of a weight that has left the optimizer's groups.
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        left_out = [key for key in optimizer.state if isinstance(key, Tensor) and id(key) not in held]
        self._left_out = {key: optimizer.state.pop(key) for key in left_out}

    def after_saving(self, optimizer: torch.optim.Optimizer, saved: dict[str, object]) -> dict[str, object]:
        optimizer.state.update(self._left_out)
        named, self._named, self._left_out = self._named, {}, {}
        return saved | snapshot(named | {"state": saved["state"]}, {})

    def before_loading(self, optimizer: torch.optim.Optimizer, saved: dict[str, object]) -> None:
        self._loading = saved

    def after_loading(self, optimizer: torch.optim.Optimizer) -> None:
        """Torch has rounded each moment to its weight's dtype, but float16 weights train with float32 moments."""
        saved, self._loading = self._loading, {}
        for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for index, weight in zip(saved_group["params"], group["params"], strict=True):
                for key, value in saved["state"].get(index, {}).items():
                    if isinstance(value, Tensor):
                        optimizer.state[weight][key] = value.to(optimizer.state[weight][key].device)
        optimizer.state.update(snapshot(dict(optimizer.state), {}))


def _before_eager_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    """Torch's formulas need each moment in its weight's dtype."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            entry = optimizer.state.get(weight, {}) if weight.grad is not None else {}
            entry |= {key: value.to(weight) for key, value in entry.items() if key != "step" and torch.is_tensor(value)}


def snapshot(value: Any, copies: dict[int, Tensor]) -> Any:
    """A tensor that occurs twice is copied once, and so stored once in a file."""
    if isinstance(value, Tensor):
        if id(value) not in copies:
            copies[id(value)] = value.detach().clone()
        return copies[id(value)]
    return {key: snapshot(item, copies) for key, item in value.items()} if isinstance(value, dict) else value
