"""What a forward pass keeps beside its weights. It belongs to the host, which may read or change it between calls."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from abele.capture.forward import Capture
from abele.capture.places import ABSENT, ATTRIBUTES, Place, Snapshot
from abele.capture.structure import matching, tensors_in, with_tensors
from abele.ir import KEPT, Tensors, TensorSpec
from abele.ir.memory import copy_into
from abele.ir.step import STATE
from abele.runtime import Engine
from abele.torch_compat.modules import TABLES
from abele.trace.placement import HOST, move_to_host


class Kept(NamedTuple):
    """A place that each run assigns to."""

    place: Place
    #: What a run leaves there, and by `id` the objects in that which were there before.
    template: object
    whole: dict[int, object]
    #: Each tensor in it is state, an output, or one of the `fixed`.
    names: list[str]
    fixed: Tensors
    #: What was there before the first run, if a run that finds that starts afresh.
    first: list[object] | None


class Host:
    """Brings that state to the engine before a call, and back after it."""

    def __init__(self, capture: Capture) -> None:
        self.capture, self._users, self._ours = capture, vars(capture.given.users_module), vars(capture.module)
        self.kept: list[Kept] = []
        #: Where the tensors were found that are state though nothing assigns to them.
        self.places: dict[str, Place] = {}
        #: If runs read what is kept: gives the values that the first run starts from.
        self.initial: Callable[[], Tensors] | None = None
        self._mirrored = capture.given.mirrored
        self._before: dict[str, object] = {}
        self._users_before: dict[str, object] = {}
        self._arguments: Snapshot | None = None
        self._users_on_gpu: list[torch.Tensor] = []

    def start(self) -> None:
        """The pass has been traced."""
        self._copy(self._ours, self._users)
        self._users_before = dict(self._users)
        self._note_arguments()

    def labels(self) -> set[str]:
        """Of the places that hold state."""
        places = [*self.places.values(), *(kept.place for kept in self.kept)]
        return {place.label for place in places} | {n for n, w in self.capture.weights.items() if w.kind == "Tensor"}

    def has_state(self) -> bool:
        return bool(self.kept or self.capture.synced)

    def _note_arguments(self) -> None:
        objects = self.capture.objects
        self._arguments = Snapshot({"": objects}, code=False) if objects else None

    # The two modules

    def mirror(self, places: Iterable[Place]) -> bool:
        """Follow the attributes that these places lie under. True if that is news, and the user's module differs."""
        steps = [place.path[0] for place in places if place.root is self.capture.module]
        new = {key for access, key in steps if access is ATTRIBUTES} - self._mirrored - set(TABLES.values())
        self._mirrored |= new
        return any(self._users.get(key, ABSENT) is not self._before.get(key, ABSENT) for key in new)

    def follow_the_users_module(self) -> bool:
        changed = self._copy(self._users, self._ours)
        self._before = dict(self._ours)
        return changed

    def _copy(self, source: dict[str, object], target: dict[str, object]) -> bool:
        stale = [key for key in self._mirrored if source.get(key, ABSENT) is not target.get(key, ABSENT)]
        for key in stale:
            target.update({key: source[key]}) if key in source else target.pop(key)
        return bool(stale)

    # A call

    def send(self, engine: Engine, values: Callable[[list[str]], Tensors]) -> bool:
        """Give the engine what the host has changed. False if the pass must be traced again for that."""
        if not engine.traced:
            # No trace has shown which attributes matter, so all with tensors do.
            pairs = ((key, self._users_before.get(key), value) for key, value in self._users.items())
            self._mirrored |= {key for key, old, new in pairs if old is not new and tensors_in((old, new))}
        if self._mirrored or not engine.traced:
            self.follow_the_users_module()
        if not engine.traced and engine.device != HOST:
            self._users_on_gpu = self._reached()
        if engine.traced and self._arguments and not self._arguments_hold():
            return False
        weights = self.capture.weights
        for name, place in self.places.items():
            if name in weights and (tensor := place.get()) is not weights[name].tensor:
                shares = any(len(block) > 1 and name in block for block in self.capture.blocks)
                if shares or matching(weights[name].tensor, tensor) is None:
                    return False
                weights[name].assign(tensor)
        if self.initial and not self._read_places():
            return False
        names = [name for name in self.capture.synced if name in weights]
        if not names:
            return True
        if not all(isinstance(weights[name].tensor, torch.Tensor) for name in names):
            return False
        if (self.capture.reads_layouts or not engine.traced) and self.capture.has_moved(names):
            return False
        on_host, own = values(names), engine.state.replicas[0]
        if any(TensorSpec.of(on_host[name]) != engine.state.specs[name] for name in names):
            return False
        # An unchanged value is not sent, which leaves each replica its own.
        if changed := {name: t for name, t in on_host.items() if not torch.equal(t, own[STATE + name].cpu())}:
            engine.write_state(changed)
        return True

    def _arguments_hold(self) -> bool:
        assert self._arguments
        changes = self._arguments.changes()
        if any(tensors_in((change.before, change.after)) for change in changes):
            return False
        for change in changes[:1]:
            what = f"The attribute {change.place.label.partition('.')[2]} of an argument has changed"
            self.capture.given.warn(
                "argument", "", f"{what} since the first call, whose value the compiled step keeps."
            )
        return True

    def _read_places(self) -> bool:
        assert self.initial
        restarting = [kept for kept in self.kept if kept.first and self._decides(kept)]
        afresh = all(kept.first and _is_as(kept.first[0], kept.place.get()) for kept in restarting)
        values = self.initial() if restarting and afresh else {}
        for kept in self.kept:
            if self._decides(kept) and not (afresh and kept.first):
                found = matching(kept.template, kept.place.get())
                if found is None or len(found) != len(kept.names):
                    return False
                values |= dict(zip(kept.names, found, strict=True))
        for name, value in values.items():
            if name in self.capture.weights:
                self.capture.weights[name].assign(value)
        return True

    def _decides(self, kept: Kept) -> bool:
        """False for a place that runs only write."""
        return not kept.names or any(name in self.capture.weights for name in kept.names)

    def fetch(self, engine: Engine, outputs: Tensors | None) -> None:
        """`outputs` is None if the call has failed."""
        capture, own = self.capture, engine.state.replicas[0]
        placed = {name for kept in self.kept for name in kept.names}
        written = capture.synced.intersection(engine.written, capture.weights) if capture.synced else ()
        for name in written:
            weight = capture.weights[name]
            if name in placed or weight.kind == "Buffer":
                weight.assign(torch.empty_like(weight.tensor).copy_(own[STATE + name]))
            else:
                copy_into(weight.tensor.detach(), own[STATE + name])
        for place, template, whole, names, fixed, _ in self.kept:
            values = fixed | {name: capture.weights[name].tensor for name in names if name in capture.weights}
            values |= {name: outputs[KEPT + name][0, 0, 0] for name in names if outputs and KEPT + name in outputs}
            if len(values) == len(names):
                place.set(with_tensors(template, [values[name] for name in names], whole))
        if not engine.traced and engine.device != HOST:
            self._bring_home(engine)
        if not engine.traced:
            assigned = {key for key, value in self._ours.items() if value is not self._before.get(key, ABSENT)}
            self._mirrored |= assigned - set(TABLES.values())
        if self._mirrored:
            self._copy(self._ours, self._users)
        if self._arguments and (self.kept or written):
            self._note_arguments()

    def _reached(self) -> list[torch.Tensor]:
        """The tensors on a GPU that the module and the arguments hold."""
        found = Snapshot({"": self.capture.module, "arguments": self.capture.objects}, code=False).tensors.values()
        return [tensor for tensor, _ in found if tensor.is_cuda]

    def _bring_home(self, engine: Engine) -> None:
        """What a pass has left behind on the GPU goes to the host, where the module is. The user's own stays."""
        state = [tensor for slots in engine.state.replicas for tensor in slots.values()]
        move_to_host(self._reached(), [*state, *self._users_on_gpu])


def _is_as(first: object, now: object) -> bool:
    """Whether `now` is as `first`, in the values of those tensors that have any too."""
    if (found := matching(first, now)) is None:
        return False
    return all(old.is_meta or torch.equal(old, new) for old, new in zip(tensors_in(first), found, strict=False))
