"""Moving optimizer state between the engine and the optimizer's state dict."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from abele.errors import AbeleError
from abele.frontends.poptorch import optim
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.names import LOSS_SCALE_FACTOR, PREFIXES, watch_for
from abele.frontends.poptorch.weights import Weight
from abele.ir import Tensors
from abele.optim import OptimizerSpec
from abele.runtime import Engine

LOSS_SCALING = "lossScaling_FLOAT"
#: What torch's own optimizers call each kind of state.
_TORCH_KEYS = {
    "sgd": {"accl1": "momentum_buffer"},
    "adam": {"accl1": "exp_avg", "accl2": "exp_avg_sq", "step": "step"},
    "rmsprop": {"accl1": "square_avg", "accl2": "grad_avg", "accl3": "momentum_buffer", "step": "step"},
}
_SDK_NAMES = {"lr": "learningRate", "weight_decay": "weightDecay", "max_weight_norm": "maxWeightNorm"}


def named_state(engine: Engine) -> Tensors:
    """The optimizer's state on the device, under the SDK's names."""
    named = {}
    for weight, kinds in engine.read_optimizer_state().items():
        for kind, value in kinds.items():
            named[PREFIXES[kind] + weight if weight else LOSS_SCALE_FACTOR if kind == "loss_scale_factor" else kind] = (
                value
            )
    return named


def hyperparameters(spec: OptimizerSpec) -> Tensors:
    """The values that each weight is updated with, under the SDK's names."""
    named = {LOSS_SCALING: spec.loss_scaling}
    for group in spec.groups:
        values = {_SDK_NAMES.get(name, name): value for name, value in group.values.items()}
        if spec.rule == "sgd" and not group.has_momentum:
            values["scaledLearningRate0"] = values["learningRate"] / spec.loss_scaling
            values["weightDecayScaleFactor0"] = 1 - values["learningRate"] * values["weightDecay"]
        named |= {f"{name}___specific___{weight}": value for weight in group.weights for name, value in values.items()}
    return dict(zip(named, torch.tensor(list(named.values()), dtype=torch.float32), strict=True))


class Link:
    """Ties an optimizer to an engine, so that its state dict holds the engine's state and can replace it.

    The optimizer keeps the link alive, so its state can still be saved once the executor has gone.
    """

    _links: "weakref.WeakKeyDictionary[torch.optim.Optimizer, Link]" = weakref.WeakKeyDictionary()

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine, weights: Mapping[str, Weight]) -> None:
        if earlier := self._links.get(optimizer):
            earlier.close()
        self._links[optimizer] = self
        self._optimizer, self._engine = weakref.ref(optimizer), engine
        self._parameters = {name: weight.tensor for name, weight in weights.items()}
        self._handles = []
        #: Whether the optimizer holds what the engine does.
        self._fetched = False
        self._loaded = bool(optimizer.state)
        if isinstance(optimizer, optim.Optimizer):
            optimizer._fetch = self.fetch
            optimizer.ipu_state_is_dirty = optimizer.has_state()
        else:
            self._handles.append(optimizer.register_state_dict_pre_hook(lambda _: self.fetch()))
            self._handles.append(optimizer.register_load_state_dict_post_hook(self._note_load))

    def _note_load(self, optimizer: Any) -> None:
        self._loaded = True

    @property
    def pending(self) -> bool:
        """Whether the optimizer has been given a state that the engine has not."""
        optimizer = self._optimizer()
        return optimizer.ipu_state_is_dirty if isinstance(optimizer, optim.Optimizer) else self._loaded

    def note_change(self) -> None:
        self._fetched = False
        if isinstance(optimizer := self._optimizer(), optim.Optimizer):
            optimizer.host_state_is_dirty = True

    def fetch(self) -> None:
        optimizer, spec = self._optimizer(), self._engine.optimizer
        if optimizer is None or spec is None or self._fetched or self.pending:
            return
        if isinstance(optimizer, optim.Optimizer):
            optimizer._device_state = {"ipu_state": named_state(self._engine), "ipu_param": hyperparameters(spec)}
            optimizer.host_state_is_dirty = False
        elif self._engine.micro_batches:
            keys = _TORCH_KEYS[spec.rule]
            for name, kinds in self._engine.read_optimizer_state().items():
                if name:
                    own = optimizer.state[self._parameters[name]]
                    own |= {keys[kind]: value for kind, value in kinds.items()}
                    if spec.rule == "rmsprop":
                        own.setdefault("step", torch.tensor(0.0))
        self._fetched = True

    def send(self) -> None:
        """Give the engine the state that was loaded into the optimizer."""
        optimizer, spec = self._optimizer(), self._engine.optimizer
        assert optimizer is not None and spec is not None
        state: dict[str, Tensors] = {}
        if isinstance(optimizer, optim.Optimizer):
            for name, value in (optimizer._device_state["ipu_state"] or {}).items():
                kind, weight = watch_for(name) or (name, "")
                if kind != "accum":
                    state.setdefault(weight, {})[kind] = value
        else:
            for name, kinds in self._engine.state.optimizer_slots().items():
                own = optimizer.state.get(self._parameters[name], {}) if name else {}
                found = {kind: own.get(key) for kind, key in _TORCH_KEYS[spec.rule].items() if kind in kinds}
                state[name] = {kind: torch.as_tensor(value) for kind, value in found.items() if value is not None}
        try:
            self._engine.write_optimizer_state(state, complete=True)
        except AbeleError as error:
            raise Error(f"Cannot load the optimizer's state. {error}") from None
        self._loaded = False
        if isinstance(optimizer, optim.Optimizer):
            optimizer.ipu_state_is_dirty = False
        self.note_change()

    def close(self) -> None:
        """Leave the state with the optimizer, and let go of the engine."""
        optimizer = self._optimizer()
        if optimizer is None or self._links.get(optimizer) is not self:
            return
        self.fetch()
        del self._links[optimizer]
        for handle in self._handles:
            handle.remove()
        if isinstance(optimizer, optim.Optimizer):
            optimizer._fetch = None
