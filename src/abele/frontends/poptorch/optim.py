"""`poptorch.optim`: torch's optimizers with loss scaling, accumulator types and state that lives with the device.

An argument left as `None` takes torch's default and counts as constant in `variable_attrs`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn

import torch
from torch.optim.optimizer import ParamsT

from abele.frontends.poptorch.log import logger
from abele.frontends.poptorch.optim_host import SDK_KEYS, adopt, fingerprint, snapshot, source_of
from abele.frontends.poptorch.settings import require
from abele.torch_compat.preload import load_what_tracing_needs

_MOMENT_TYPES = dict.fromkeys(
    ("accum_type", "first_order_momentum_accum_type", "second_order_momentum_accum_type"), torch.float32
)
_NO_LIMIT = float("inf")


class VariableAttributes:
    """Which of an optimizer's attributes are expected to change. Abele lets any of them change."""

    def __init__(self, variable_attributes: list[str], allowed_attributes: list[str]) -> None:
        self._variable = set(variable_attributes)
        self._allowed = allowed_attributes

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        """Promise that this attribute will not change. Here it may all the same, at no cost."""
        self._variable.discard(self._known(attr))

    def markAsVariable(self, attr: str) -> None:
        """Say that this attribute may change between calls of `setOptimizer`."""
        self._variable.add(self._known(attr))

    def _known(self, attr: str) -> str:
        require(attr in self._allowed, f"Unknown attribute {attr}. The attributes are {', '.join(self._allowed)}.")
        return attr


class Optimizer:
    """What PopTorch's optimizers add to torch's: a state dict that holds the state on the device."""

    #: The attributes that the class adds to torch's, with their defaults.
    _extras: ClassVar[dict[str, object]] = {}
    state: defaultdict[torch.Tensor, Any]
    param_groups: list[dict[str, Any]]
    defaults: dict[str, Any]

    def __init__(self) -> None:
        #: The state under the SDK's names, and the `fingerprint` of `state` at the time when both told the same.
        self._device_state: dict[str, Any] = dict.fromkeys(SDK_KEYS)

    @property
    def ipu_state_is_dirty(self) -> bool:
        """Whether a state is held here that no device has."""
        return not source_of(self.state) and (self.has_state() or any(self.state.values()))

    @property
    def host_state_is_dirty(self) -> bool:
        """Whether the device has moved on from the state that is held here."""
        source = source_of(self.state)
        return source is not None and source.is_ahead

    def _set_up(self, arguments: dict[str, object], init: Callable[..., None]) -> None:
        """Split a constructor's arguments between torch's constructor and this object's attributes."""
        given = {name: value for name, value in arguments.items() if value is not None and value is not self}
        given.pop("__class__", None)
        Optimizer.__init__(self)
        load_what_tracing_needs()  # Torch's constructor would load it too, but more slowly.
        init(self, **{name: value for name, value in given.items() if name not in self._extras})
        for name, default in self._extras.items():
            value = given.get(name, default)
            if isinstance(default, torch.dtype):
                require(
                    value in (torch.float16, torch.float32),
                    f"Accumulation types must be either torch.float32 or torch.float16, but {name} is {value}.",
                )
            setattr(self, name, value)
        self.variable_attrs = VariableAttributes(list(given), [*vars(self)["defaults"], "loss_scaling"])

    def state_dict(self) -> dict[str, Any]:
        """torch's state dict, which the matching class of `torch.optim` loads, and the SDK's two entries.

        "ipu_state" is the same state under the SDK's names, and "ipu_param" has the device's hyperparameters.
        """
        adopt(self)
        return torch.optim.Optimizer.state_dict(self)  # type: ignore[arg-type]

    def get_state_dict(self) -> dict[str, Any]:
        return Optimizer.state_dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state dict of this class or of its match in `torch.optim`. It reaches the device before a step."""
        self._check_kind(state)
        adopt(self)
        before = self.param_groups
        torch.optim.Optimizer.load_state_dict(self, state)  # type: ignore[arg-type]
        for old, new in zip(before, self.param_groups, strict=True):
            if "velocity_scaling" in old:
                new.setdefault("velocity_scaling", old["velocity_scaling"])
        self._take_named(state)

    def set_state_dict(self, state: dict[str, Any]) -> None:
        """Restore only "ipu_state" and "ipu_param"."""
        if not state.keys() >= set(SDK_KEYS):
            _refuse(state, "Give one of torch.optim to load_state_dict.")
        self.state = defaultdict(dict)
        self._take_named(state)

    def _take_named(self, state: dict[str, object]) -> None:
        named = snapshot({key: state.get(key) for key in SDK_KEYS}, {})
        self._device_state = named | {"fingerprint": fingerprint(self.state)}

    def _check_kind(self, state: dict[str, Any]) -> None:
        needed = self.defaults.keys() & {"dampening", "betas", "alpha", "max_weight_norm"}
        if "param_groups" not in state or not all(needed <= group.keys() for group in state["param_groups"]):
            _refuse(state, f"This one was not saved by {type(self).__name__}, of poptorch.optim or torch.optim.")

    def has_state(self) -> bool:
        return all(self._device_state[key] is not None for key in SDK_KEYS)

    def __getstate__(self) -> dict[str, object]:
        if source := source_of(self.state):
            source.bring_level()
        own = {name: getattr(self, name) for name in (*self._extras, "variable_attrs", "_device_state")}
        return torch.optim.Optimizer.__getstate__(self) | own  # type: ignore[arg-type]


def _refuse(state: dict[str, object], advice: str) -> NoReturn:
    if not state:
        raise RuntimeError("Cannot load optimizer state dictionary because it is empty.")
    raise RuntimeError(f"Only IPU optimizer states can be loaded onto the IPU. {advice}")


class SGD(Optimizer, torch.optim.SGD):
    """Stochastic gradient descent. With `use_combined_accum`, gradients accumulate straight into the velocity."""

    _extras = {
        "loss_scaling": 1.0,
        "use_combined_accum": False,
        "accum_type": torch.float32,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": _NO_LIMIT,
    }

    def __init__(
        self,
        params: Iterable[object],
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals(), SGD._init_combined if use_combined_accum else SGD._init_separate)

    def _init_combined(self, velocity_scaling: float = 1.0, **arguments: Any) -> None:
        torch.optim.SGD.__init__(self, **arguments)
        for group in (self.defaults, *self.param_groups):
            group.setdefault("velocity_scaling", velocity_scaling)

    def _init_separate(self, velocity_scaling: float | None = None, **arguments: Any) -> None:
        if velocity_scaling is not None:
            logger.warning("velocity_scaling value ignored: it applies only with use_combined_accum=True.")
        torch.optim.SGD.__init__(self, **arguments)


class Adam(Optimizer, torch.optim.Adam):
    """Adam, with weight decay added to the gradient."""

    _extras = {"loss_scaling": 1.0, **_MOMENT_TYPES, "max_grad_norm": _NO_LIMIT}

    def __init__(
        self,
        params: Iterable[object],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals(), torch.optim.Adam.__init__)


class AdamW(Optimizer, torch.optim.AdamW):
    """Adam, with weight decay applied to the weight."""

    _extras = {"loss_scaling": 1.0, "bias_correction": True, **_MOMENT_TYPES, "max_grad_norm": _NO_LIMIT}

    def __init__(
        self,
        params: Iterable[object],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals(), torch.optim.AdamW.__init__)
        if bias_correction is False:
            logger.warning("AdamW corrects its bias even with bias_correction=False, as it does in SDK 3.4.")


class RMSprop(Optimizer, torch.optim.RMSprop):
    """RMSprop. `use_tf_variant` follows TensorFlow, whose mean square starts at 1 and has `eps` under the root."""

    _extras = {"loss_scaling": 1.0, **_MOMENT_TYPES, "use_tf_variant": False}

    def __init__(
        self,
        params: Iterable[object],
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ) -> None:
        self._set_up(locals(), torch.optim.RMSprop.__init__)


class LAMB(Optimizer, torch.optim.Optimizer):
    """AdamW whose step for each weight is scaled to that weight's norm, capped at `max_weight_norm`."""

    _extras = {"loss_scaling": 1.0, "bias_correction": True, **_MOMENT_TYPES}
    bias_correction: bool

    def __init__(
        self,
        params: Iterable[object],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        self._set_up(locals(), LAMB._init_defaults)

    def _init_defaults(self, params: ParamsT, **given: object) -> None:
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2, "max_weight_norm": 65500.0}
        torch.optim.Optimizer.__init__(self, params, defaults | given)

    @property
    def max_weight_norm(self) -> float:
        return self.defaults["max_weight_norm"]

    @max_weight_norm.setter
    def max_weight_norm(self, value: float) -> None:
        for group in (self.defaults, *self.param_groups):
            group["max_weight_norm"] = value

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """One update on the host, for a model that runs as ordinary PyTorch."""
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad, group)
        return loss

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        state["step"] = state.get("step", 0) + 1
        moments = []
        for key, beta, power in zip(("exp_avg", "exp_avg_sq"), group["betas"], (1, 2), strict=True):
            state[key] = beta * state.get(key, 0) + (1 - beta) * gradient**power
            moments.append(state[key] / (1 - beta ** state["step"]) if self.bias_correction else state[key])
        direction = moments[0] / (moments[1].sqrt() + group["eps"]) + group["weight_decay"] * weight
        size, length = weight.norm().clamp(max=group["max_weight_norm"]), direction.norm()
        weight -= group["lr"] * (size / length if size > 0 and length > 0 else 1) * direction
