"""A module's weights under the engine's names, and in the engine's form."""

import operator
from collections.abc import Container, Iterable, Mapping

import torch
from torch import Tensor

from abele.capture.forward import Capture
from abele.capture.paths import Paths, plain_tensor
from abele.capture.weights import Weight, weights_of
from abele.frontends.poptorch.errors import Error
from abele.ir import Grouping, Tensors
from abele.ir.step import STATE
from abele.runtime.weights import Owner, Pairs
from abele.torch_compat.lending import is_released
from abele.torch_compat.modules import children_of, copy_all
from abele.torch_compat.waiting import waits_for

_SAMPLE = 1024


class ModuleWeights:
    """Tells the `Owner` which of the module's tensors stands for each of an engine's weights, as the module changes."""

    paths: Paths

    def __init__(
        self, module: torch.nn.Module, owner: Owner, per_replica: Mapping[str, Grouping], replicas: int
    ) -> None:
        """The module has a row for each of the `replicas` in the weights `per_replica`, and the engine one a group."""
        self.module, self.owner, self._per_replica, self._replicas = module, owner, per_replica, replicas
        #: The module's tensors for the state that the engine owns between calls, and the step that they are for.
        self._tensors: Tensors = {}
        self._made_for: tuple[object, ...] = ()
        #: The tables that lead to them, with a key of each and what that held.
        self._tables: list[Mapping[str, object]] = []
        self._keys: list[str] = []
        self._held: list[object] = []
        self._written: tuple[object, Pairs] | None = None

    def start(self, paths: Paths) -> None:
        self.paths = paths
        self.owner.welcome(paths.engine)

    @property
    def tensors(self) -> Tensors:
        try:
            is_same = all(map(operator.is_, map(operator.getitem, self._tables, self._keys), self._held))
        except KeyError:
            is_same = False
        path = self.paths.path
        # A pass that runs as Python may show more of its state in any call.
        made_for = path.variant.step, len(path.capture.weights), len(path.capture.synced)
        if not is_same or made_for != self._made_for:
            self._find_again()
            self._made_for = made_for
        return self._tensors

    def _find_again(self) -> None:
        """A weight goes by its name. If nothing has that name it goes by its tensor, unless that has left too."""
        paths, now = self.paths, weights_of(self.module).values()
        by_tensor = {id(weight.tensor): weight for weight in now}
        found = {name: by_tensor[id(tensor)] for name, tensor in self._tensors.items() if id(tensor) in by_tensor}
        found |= {name: weight for weight in now for name, _, _ in weight.places}
        for weights in (path.capture.weights for path in {paths.path, *paths.traced}):
            weights |= {name: found[name] for name in weights if name in found}
        capture = paths.path.capture
        own = {
            n: w for n, w in capture.weights.items() if n not in capture.synced and (n in found or w.kind == "Tensor")
        }
        entries = [(table, key) for table in map(children_of, self.module.modules()) for key, _ in table.items()]
        entries += [weight.places[0][1:] for weight in own.values()]
        self._tables, self._keys = [table for table, _ in entries], [key for _, key in entries]
        self._held = [table[key] for table, key in entries]
        self._tensors, self._written = {name: weight.tensor for name, weight in own.items()}, None

    def values(self, weights: Mapping[str, Weight], names: Iterable[str]) -> Tensors:
        state = {name: narrow(weights[name].tensor, name).detach() for name in names}
        for name in state.keys() & self._per_replica.keys():
            state[name] = state[name][leaders(self._per_replica[name], len(state[name]))]
        return state

    # To the engine

    def send(self, names: Iterable[str] | None = None) -> None:
        tensors, weights = self.tensors, self.paths.path.capture.weights
        tensors = tensors if names is None else {name: tensors[name] for name in names if name in tensors}
        self.owner.send(self.paths.engine, tensors, lambda: self.values(weights, tensors), names is None)

    def catch_up(self) -> None:
        """Take what another model has trained."""
        if not self.owner.is_level(self.paths.engine):
            self.send()

    # From the engine

    def fetch(self) -> None:
        self.owner.fetch(self.paths.engine, self._pairs(self.tensors))

    def written(self) -> Pairs:
        """What a call can change."""
        engine, tensors = self.paths.engine, self.tensors
        key = engine.state, engine.written
        if not self._written or self._written[0] != key or engine.config.state_groups:
            self._written = key, self._pairs({name: tensors[name] for name in engine.written if name in tensors})
        return self._written[1]

    def hand_over(self, last: Capture, following: Capture) -> None:
        """Before another trace runs on this engine, copy to the host what only that one takes from there."""
        names = following.synced.intersection(self.paths.engine.written, last.weights) - last.synced
        copy_all(*self._pairs({name: last.weights[name].tensor for name in names})[1:])

    def _pairs(self, tensors: Tensors) -> Pairs:
        """With the engine's own tensors, on the first replica, except that grouped weights are gathered into copies."""
        engine = self.paths.engine
        grouped = engine.read_state(tensors.keys() & engine.config.state_groups.keys())
        for name in grouped.keys() & self._per_replica.keys():
            grouped[name] = grouped[name][list(map(self._per_replica[name].group_of, range(self._replicas)))]
        own = engine.state.replicas[0]
        values = [grouped[name] if name in grouped else own[STATE + name] for name in tensors]
        return Pairs(list(tensors), list(tensors.values()), values)

    def first_stale(self, unmarked: Container[int]) -> str | None:
        """One that the module has another value of. Of the tensors with an `unmarked` id, only a part is compared."""
        engine, weights = self.paths.engine, self.paths.path.capture.weights
        buffers = (name for name, weight in weights.items() if weight.kind == "Buffer")
        # An inference model keeps what it writes to itself.
        apart = set(() if engine.optimizer else engine.written if engine.traced else buffers)
        for name, tensor in self.tensors.items():
            if name in engine.config.state_groups or (name in apart and id(tensor) in unmarked):
                continue
            device = engine.state.replicas[0][STATE + name]
            if waits_for(tensor, device) or tensor.layout != torch.strided or is_released(tensor):
                continue
            host = plain_tensor(tensor).detach()
            if host.shape != device.shape:
                return name
            if id(tensor) in unmarked and host.numel() > _SAMPLE and host.is_contiguous():
                host, device = (t.view(-1)[:: t.numel() // _SAMPLE | 1] for t in (host, device))
            host, device = host.to("cpu", device.dtype), device.cpu()
            if not torch.equal(host, device) and not ((host == device) | host.isnan() & device.isnan()).all():
                return name
        return None


def leaders(grouping: Grouping, replicas: int) -> list[int]:
    """The first replica of each group."""
    return [replica for replica in range(replicas) if grouping.members(replica)[0] == replica]


def narrow(tensor: Tensor, what: str) -> Tensor:
    """float64 becomes float32, as on an IPU."""
    tensor = plain_tensor(tensor)
    if tensor.dtype is not torch.float64:
        return tensor
    narrowed = tensor.float()
    if (lost := narrowed.isinf() & tensor.isfinite()).any():
        raise Error(f"{what} holds {tensor[lost][0].item()}, which does not fit in float32, as float64 values must.")
    return narrowed
