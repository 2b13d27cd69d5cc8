"""Keeping an optimizer's state on the host level with an engine's."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from abele.capture.weights import Weight
from abele.errors import AbeleError
from abele.frontends.poptorch import optim, optim_state
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.optim_host import LiveState, adopt, fingerprint, named_part, source_of
from abele.ir import Tensors
from abele.optim import Group, OptimizerSpec
from abele.runtime import Engine
from abele.sdk.names import state_name

#: The key in `optimizer.state` of what no weight owns, which is the state of automatic loss scaling.
_COMMON = "loss_scaling"


class Link:
    """Gives an engine an optimizer's state, and from then on fills `optimizer.state` from it whenever that is used.

    The optimizer keeps the link alive, so its state can still be read once the executor has gone.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, engine: Engine, weights: Mapping[str, Weight], last: "Link | None"
    ) -> None:
        """An optimizer with no state takes over the engine's, unless it has emptied it since its `last` link."""
        if last:
            last.close()
        if other := source_of(optimizer.state):
            other.close(taken=True)
        adopt(optimizer)
        self._engine = engine
        self._weights = {name: weight.tensor for name, weight in weights.items()}
        names = {id(tensor): name for name, tensor in self._weights.items()}
        #: The hyperparameters of each weight that the optimizer has or has had, frozen or not.
        self._values = {
            names[id(weight)]: self._spec.values_of(group)
            for group, own in zip(self._spec.groups, optimizer.param_groups, strict=False)
            for weight in own["params"]
            if id(weight) in names
        }
        #: Whether another engine has since been given the state.
        self.was_taken = False
        #: The engine's count of micro-batches and its optimizer when the state was fetched, and its fingerprint then.
        self._fetched: tuple[int, OptimizerSpec] | None = None
        self._seen = 0
        #: The weights that were given a state.
        self._sent: set[str] = set()
        self._named = optimizer._device_state if isinstance(optimizer, optim.Optimizer) else None

        state = optimizer.state if isinstance(optimizer.state, LiveState) else LiveState(dict, optimizer.state)
        self._state = weakref.ref(state)
        named: dict[str, object] = named_part(optimizer) if self._named else {}
        if last or any(state.values()) or named.get("ipu_state"):
            self._send(state, named)
        state.source, optimizer.state = self, state

    @property
    def _spec(self) -> OptimizerSpec:
        assert self._engine.optimizer
        return self._engine.optimizer

    def _layouts(self) -> dict[str, optim_state.Layout]:
        spec = self._spec
        self._values |= {name: spec.values_of(group) for group in spec.groups for name in group.weights}
        usual = spec.values_of(Group(()))
        return {
            name: optim_state.Layout(spec, name, self._values.get(name, usual), weight)
            for name, weight in self._weights.items()
        }

    def serves(self, optimizer: torch.optim.Optimizer) -> bool:
        """False once the optimizer has been given another state, as by `load_state_dict`, or another engine."""
        return source_of(optimizer.state) is self

    @property
    def is_ahead(self) -> bool:
        return not self._fetched or self._fetched[0] != self._engine.micro_batches or self._fetched[1] is not self._spec

    def fetch(self) -> None:
        with self._engine.lock, torch.inference_mode(False):
            state = self._state()
            if state is None or state.source is not self or not self.is_ahead:
                return
            self._fetched = (
                self._engine.micro_batches,
                self._spec,
            )  # Filling uses the state too, which must not fetch again.
            try:
                self._seen = self._fill(state)
            except BaseException:
                self._fetched = None
                raise

    def _fill(self, state: LiveState) -> int:
        layouts, held = self._layouts(), self._engine.read_optimizer_state(whole=True)
        named: Tensors = {}
        scales: Tensors = {}
        if common := held.pop("", None):
            state[_COMMON] = common
            named |= {state_name("", kind): value for kind, value in common.items()}
        for name, kinds in held.items():
            if name not in self._values:
                continue
            layout = layouts[name]
            entry = layout.to_torch(kinds)
            # As in PyTorch, a weight has no entry before its first update.
            if entry and (name in self._sent or "step" not in kinds or kinds["step"].any()):
                state[layout.weight] |= {key: value.to(layout.weight.device) for key, value in entry.items()}
            if self._named:
                named |= {state_name(name, kind): value for kind, value in layout.to_sdk(kinds).items()}
                scales |= layout.sdk_scale(kinds)
        seen = fingerprint(state)
        if self._named:
            parameters = optim_state.hyperparameters(self._spec) | scales
            self._named |= {"ipu_state": named, "ipu_param": parameters, "fingerprint": seen}
        return seen

    def send_edits(self) -> None:
        """Give the engine what was changed in `optimizer.state` since it was fetched."""
        if not self.is_ahead:
            with self._engine.lock:
                state = self._state()
                if (
                    state is not None
                    and state.source is self
                    and not self.is_ahead
                    and self._seen != fingerprint(state)
                ):
                    self._send(state, {})

    def bring_level(self) -> None:
        self.send_edits()
        self.fetch()

    def _send(self, state: LiveState, named: Mapping[str, Any]) -> None:
        """Where the state is there under the SDK's names too, those count."""
        layouts, slots = self._layouts(), self._engine.state.optimizer_slots(all_steps=True)
        values: dict[str, Tensors] = {}
        for name, layout in layouts.items():
            if kinds := layout.from_torch(state.get(layout.weight, {})):
                values[name] = {kind: value for kind, value in kinds.items() if kind in slots.get(name, kinds)}
        values[""] = {kind: value for kind, value in state.get(_COMMON, {}).items() if kind in slots.get("", {})}
        for name, kinds in optim_state.by_weight(named.get("ipu_state") or {}).items():
            if name in layouts:
                kinds = layouts[name].from_sdk(kinds, named["ipu_param"] or {}, state.get(self._weights[name], {}))
            values[name] = kinds
        for name, kinds in values.items():
            if "step" in kinds and kinds["step"].numel() == 1 and name in self._engine.config.state_groups:
                kinds["step"] = kinds["step"].reshape(1).expand(len(self._engine.state.copies(name)))
        try:
            self._engine.write_optimizer_state(values, complete=True)
        except AbeleError as error:
            raise Error(f"Cannot load the optimizer's state. {error}") from None
        self._sent = set(values)
        self._fetched = None
        if self._named:
            self._named["fingerprint"] = None

    def close(self, taken: bool = False) -> None:
        """Leave the state with the optimizer, which lets go of the engine."""
        self.fetch()
        if (state := self._state()) is not None and state.source is self:
            state.source, self.was_taken = None, taken
