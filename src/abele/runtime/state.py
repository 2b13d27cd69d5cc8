"""The tensors that stay on the device between calls."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from abele.backends import pages
from abele.errors import AbeleError
from abele.ir import RANDOM_KEY, Model, StepConfig, Tensors, TensorSpec
from abele.ir.step import ACCUM, REACHED, STATE
from abele.ops.updates import ACCUMULATED
from abele.optim import scaling
from abele.optim.plan import ROUNDING_KEY, Plan, state_slot, widened
from abele.passes.collectives import REPLICA
from abele.runtime.distributed import Instance
from abele.torch_compat.lending import SharedMemory, is_large
from abele.torch_compat.modules import base_of
from abele.torch_compat.waiting import Waiting

_BUCKET_ELEMENTS = 1 << 22
#: Accumulators start at multiples of this many elements, so that vector loads stay within cache lines.
_ALIGNMENT = 16
_SEED_STEP = 0x9E3779B97F4A7C15


class DeviceState:
    """Owns every slot's tensor. They stay the same objects, so compiled code can hold on to them.

    `shared` is what the weight update sees. State with replica groups has a *copy* there for each group.
    `replicas[r]` is what a micro-batch sees on replica r: tensors of `shared`, and its own of what it writes.
    """

    def __init__(
        self,
        first: Tensors,
        written: Iterable[str],
        config: StepConfig,
        place: Instance,
        device: torch.device,
        lent: Collection[str],
        model: Model,
    ) -> None:
        self.config, self.device = config, device
        #: The numbers of this process's replicas among all.
        self.numbers = range(place.index * config.replicas, (place.index + 1) * config.replicas)
        self.specs = {name: TensorSpec.of(value) for name, value in first.items()}
        self.shared: Tensors = {ROUNDING_KEY: torch.zeros(2, dtype=torch.int64, device=device)}
        self.replicas: list[Tensors] = [
            {REPLICA: torch.tensor(number, device=device), RANDOM_KEY: self.shared[ROUNDING_KEY].clone()}
            for number in self.numbers
        ]
        for slots in self.replicas if config.accumulation > 1 else ():
            slots[ACCUMULATED] = torch.tensor(0, device=device)
        self.private = set(written)
        #: The weights whose memory a tensor of the user's, and other states, can share.
        self.memories: dict[str, SharedMemory] = {}
        #: On a GPU, the user's tensors that take their values from slots when they are next used.
        self.waiting: Waiting | None = None
        self._owner = model.owner or object()
        #: The state that is the user's own memory.
        self.borrowed = {
            name
            for name, value in first.items()
            if name in model.borrowed and value.device == device and value.is_contiguous()
        }
        for name, value in first.items():
            if name in self.borrowed:
                self.shared[STATE + name] = value.detach()
            elif (
                device.type == "cpu"
                and is_large(value)
                and name not in self.private
                and name not in config.state_groups
            ):
                self._hold(name, self._joinable(value) or SharedMemory(value, name in lent))
            else:
                for copy, part in zip(self.copies(name), self._parts(name, value.detach()), strict=True):
                    self.shared[STATE + copy] = part.to(device, copy=True, memory_format=torch.contiguous_format)
            taken = set()
            for replica, slots in enumerate(self.replicas):
                copy = self.copy_of(name, replica)
                tensor = self.shared[STATE + copy]
                slots[STATE + name] = tensor.clone() if name in self.private and copy in taken else tensor
                taken.add(copy)
        #: Whether the call that is running takes its inputs, and gives its outputs, one micro-batch at a time.
        self.stepwise = torch.tensor(False)
        self.plan: Plan | None = None
        #: The weights that get a gradient, and those of them that a micro-batch may leave without one.
        self.trained: list[str] = []
        self.optional: list[str] = []
        #: Flat tensors that hold all the accumulators, so that few messages reduce them. One list for each owner.
        self.buckets: list[list[Tensor]] = []
        self.accumulators: Tensors = {}
        self.seed(config.seed)

    def copies(self, name: str) -> list[str]:
        if name not in self.config.state_groups:
            return [name]
        return [f"{name}[{group}]" for group in range(self.specs[name].shape[0])]

    def copy_of(self, name: str, replica: int) -> str:
        grouping = self.config.state_groups.get(name)
        return f"{name}[{grouping.group_of(self.numbers[replica])}]" if grouping else name

    def held(self, name: str, replicas: int) -> list[str]:
        """The copy that each of all processes' replicas has."""
        grouping, copies = self.config.state_groups.get(name), self.copies(name)
        return [copies[grouping.group_of(number) if grouping else 0] for number in range(replicas)]

    def _parts(self, name: str, value: Tensor) -> Iterable[Tensor]:
        return value.unbind() if name in self.config.state_groups else [value]

    def _joined(self, name: str, parts: list[Tensor], copy: bool) -> Tensor:
        return torch.stack(parts).cpu() if name in self.config.state_groups else parts[0].to("cpu", copy=copy)

    def read(self, name: str, replica: int, copy: bool = True) -> Tensor:
        """Without `copy` it may be the state's own tensor, to be read before the next call and never changed."""
        self._check_name(name)
        if name in self.config.state_groups:
            return self._joined(name, [self.shared[STATE + each] for each in self.copies(name)], copy)
        return self._joined(name, [self.replicas[replica][STATE + name]], copy)

    def write(self, values: Mapping[str, Tensor]) -> bool:
        """True if any slot has moved to other memory."""
        for name, value in values.items():
            self._check_name(name)
            _check_shape(repr(name), value, self.specs[name].shape)
        values, has_moved = dict(values), False
        if not values.keys().isdisjoint((*self.trained, *self.private)):
            self.end_waiting()
        for name in values.keys() & self.memories.keys():
            memory, value = self.memories[name], values[name]
            other = self._joinable(value) if value.dtype == memory.tensor.dtype else None
            if memory.is_in(value):
                del values[name]
            elif other or len(memory.holders) > 1:
                self._hold(name, other or SharedMemory(value.to(memory.tensor.dtype), False))
                has_moved = True
                del values[name]
            else:
                memory.recall()
        for name, value in values.items():
            for copy, part in zip(self.copies(name), self._parts(name, value.detach()), strict=True):
                self.shared[STATE + copy].copy_(part)
        self.spread(name for name in values if name in self.private)
        return has_moved

    def _joinable(self, value: Tensor) -> SharedMemory | None:
        memory = SharedMemory.under(value)
        return memory if memory and self not in memory.holders else None

    def _hold(self, name: str, memory: SharedMemory) -> None:
        if name in self.memories:
            del self.memories[name].holders[self]
        self.memories[name], memory.holders[self] = memory, self._owner
        self.shared.setdefault(STATE + name, memory.tensor.detach()).data = memory.tensor

    def set_apart(self, names: Iterable[str]) -> bool:
        """Before a call writes these, leave any memory that others count on. True if a slot has moved.

        The states of the same owner follow its training, so for them nothing moves.
        """
        has_moved = False
        for name in names:
            memory = self.memories.get(name)
            if memory and len(memory.holders) > 1 and not (self.plan and {*memory.holders.values()} == {self._owner}):
                self._hold(name, SharedMemory(memory.tensor, False))
                has_moved = True
        return has_moved

    def end_waiting(self) -> None:
        if self.waiting:
            self.waiting.end()
            self.waiting = None

    def leave_memories(self) -> None:
        self.end_waiting()
        while self.memories:
            del self.memories.popitem()[1].holders[self]

    def free(self) -> None:
        """Give the memory back now, whatever still refers to a slot."""
        self.leave_memories()
        self.buckets = []
        for slots in (self.shared, *self.replicas):
            for tensor in (*slots.values(), *filter(torch.is_tensor, map(base_of, slots.values()))):
                tensor.data = tensor.new_empty(0)

    def spread(self, names: Iterable[str]) -> None:
        """Give every replica the value that the first of its group has."""
        for name in names:
            for replica, slots in enumerate(self.replicas):
                slots[STATE + name].copy_(self.shared[STATE + self.copy_of(name, replica)])

    def read_private(self) -> list[Tensors]:
        """What each replica after the first keeps for itself."""
        names = sorted(self.private)
        return [{name: slots[STATE + name].to("cpu", copy=True) for name in names} for slots in self.replicas[1:]]

    def write_private(self, values: list[Tensors]) -> None:
        for slots, own in zip(self.replicas[1:], values, strict=True):
            for name in self.private & own.keys():
                slots[STATE + name].copy_(own[name])

    def take_replicas(self, other: "DeviceState") -> None:
        """Carry on the random streams and the replicas' own buffers of the state that this one replaces."""
        self.shared[ROUNDING_KEY].copy_(other.shared[ROUNDING_KEY])
        for slots, old in zip(self.replicas, other.replicas, strict=True):
            for slot in (RANDOM_KEY, *(STATE + name for name in self.private)):
                if slot in old and old[slot].shape == slots[slot].shape:
                    slots[slot].copy_(old[slot])

    def take_sums(self, other: "DeviceState") -> None:
        """Carry on the update that the state which this one replaces was in the middle of."""
        for slots, old in zip(self.replicas, other.replicas, strict=True):
            for slot in slots.keys() & old.keys():
                if slot.startswith(ACCUM) or slot == ACCUMULATED:
                    slots[slot].copy_(old[slot])
            for name in set(self.optional).intersection(other.trained).difference(other.optional):
                slots[ACCUM + REACHED + name].fill_(1)

    def memory(self) -> dict[str, int]:
        """Bytes, by purpose."""
        held = {id(t): (slot, t) for slots in (*self.replicas, self.shared) for slot, t in slots.items()}
        families = {"weights and buffers": STATE, "optimizer state": "optimizer/", "accumulators": ACCUM}
        return {
            what: sum(tensor.nbytes for slot, tensor in held.values() if slot.startswith(family))
            for what, family in families.items()
        }

    def _check_name(self, name: str) -> None:
        if name not in self.specs:
            raise AbeleError(f"The compiled model has no weight or buffer named {name!r}.")

    # The optimizer

    def install(self, plan: Plan, trained: list[str], optional: list[str], accumulate: bool, apart: bool) -> None:
        """Make a new optimizer's slots. With `apart`, each replica has accumulators of its own."""
        self.plan, self.trained, self.optional = plan, trained, optional
        self.shared = {slot: t for slot, t in self.shared.items() if slot.startswith(STATE) or slot == ROUNDING_KEY}
        first = plan.first_slots(self.shared, self.device)
        large = {slot: t for slot, t in first.items() if t.is_cpu and is_large(t) and not any(t.stride())}
        zeros = pages.zeros({slot: TensorSpec.of(t) for slot, t in large.items() if not t[(0,) * t.dim()]})
        dense = torch.contiguous_format
        self.shared |= {
            slot: zeros[slot] if slot in zeros else t.clone(memory_format=dense) for slot, t in first.items()
        }
        for slots in self.replicas:
            slots.pop(scaling.FACTOR, None)
            slots |= {slot: self.shared[slot] for slot in (scaling.LOSS_SCALING, scaling.FACTOR) if slot in self.shared}
        self.buckets, self.accumulators = [], {}
        if not accumulate:
            return
        specs = {copy: TensorSpec.of(self.shared[STATE + copy]) for name in trained for copy in self.copies(name)}
        extra = {scaling.HISTOGRAM: TensorSpec((2,), torch.float32)} if plan.spec.auto_scale else {}
        extra |= {REACHED + name: TensorSpec((), torch.float32) for name in optional}
        for replica, slots in enumerate(self.replicas):
            if apart or replica == 0:
                own = self._allocate(specs | extra)
                self.accumulators = self.accumulators or own
            slots |= {ACCUM + name: own[self.copy_of(name, replica)] for name in (*trained, *extra)}
        self.shared |= {ACCUM + copy: tensor for copy, tensor in self.accumulators.items()}

    def _allocate(self, specs: dict[str, TensorSpec]) -> Tensors:
        tensors: Tensors = {}
        self.buckets.append([])
        for dtype in dict.fromkeys(widened(spec.dtype) for spec in specs.values()):
            starts, end = {}, 0
            for name, spec in specs.items():
                if widened(spec.dtype) == dtype:
                    starts[name] = end
                    end += -(-spec.numel // _ALIGNMENT) * _ALIGNMENT
            flat = torch.zeros(end, dtype=dtype, device=self.device)
            self.buckets[-1] += flat.split(_BUCKET_ELEMENTS)
            tensors |= {name: flat[at : at + specs[name].numel].view(specs[name].shape) for name, at in starts.items()}
        return tensors

    def clear_accumulators(self) -> None:
        for buckets in self.buckets:
            for bucket in buckets:
                bucket.zero_()

    def abandon_update(self) -> None:
        """Forget the micro-batches since the last weight update."""
        self.clear_accumulators()
        for slots in self.replicas if self.config.accumulation > 1 else ():
            slots[ACCUMULATED].zero_()

    def restart_optimizer(self) -> None:
        for slot, value in self.plan.first_slots(self.shared, self.device).items() if self.plan else ():
            self.shared[slot].copy_(value)

    def optimizer_slots(self, all_steps: bool = False) -> dict[str, dict[str, list[str]]]:
        """By weight and kind of optimizer state, the slot of each copy. The weight "" has what no weight owns.

        Without `all_steps`, a count of updates is listed only if the formula reads it.
        """
        if not self.plan:
            return {}
        cohorts = {copy: cohort for cohort in self.plan.cohorts for copy in cohort.weights}
        slots = {}
        for name in self.trained:
            copies = self.copies(name)
            cohort = cohorts[copies[0]]
            slots[name] = {kind: [state_slot(kind, copy) for copy in copies] for kind in cohort.kinds}
            if all_steps or self.plan.spec.counts_steps:
                slots[name]["step"] = [cohort.step] * len(copies)
        common = [slot for slot in self.shared if slot.startswith("optimizer/") and slot.count("/") == 1]
        slots[""] = {slot.removeprefix("optimizer/"): [slot] for slot in common}
        return {name: kinds for name, kinds in slots.items() if kinds}

    def read_optimizer(self, all_steps: bool = False, copy: bool = True) -> dict[str, Tensors]:
        def value(name: str, kind: str, slots: list[str]) -> Tensor:
            tensor = self._joined(name, [self.shared[slot] for slot in slots], copy)
            return tensor.float() if kind == "step" else tensor

        return {
            name: {kind: value(name, kind, slots) for kind, slots in kinds.items()}
            for name, kinds in self.optimizer_slots(all_steps).items()
        }

    def optimizer_writes(self, values: Mapping[str, Mapping[str, Tensor]]) -> Tensors:
        """Check optimizer state from the host, and give it by slot."""
        known = self.optimizer_slots(all_steps=True)
        writes: Tensors = {}
        for name, kinds in values.items():
            for kind, value in kinds.items():
                if kind not in known.get(name, {}):
                    raise AbeleError(f"The optimizer keeps no {kind!r} for {name!r}. Is the state another optimizer's?")
                slots = known[name][kind]
                shape = self.shared[slots[0]].shape
                if value.numel() != shape.numel() * len(slots) or shape.numel() > 1:
                    _check_shape(f"The {kind} of {name!r}", value, self.specs[name].shape if shape else ())
                writes |= dict(zip(slots, value.detach().reshape(len(slots), *shape), strict=True))
        return writes

    def check_resting(self, name: str, kinds: Mapping[str, Tensor]) -> None:
        """Check the optimizer state of a weight that is not being trained."""
        for kind in kinds.keys() - {"step"}:
            if kinds[kind].numel() != 1 or self.specs[name].numel != 1:
                _check_shape(f"The {kind} of {name!r}", kinds[kind], self.specs[name].shape)

    # Random streams

    def seed(self, seed: int) -> None:
        """Restart the streams. A replica's depends on its number alone, whichever process it is in."""
        keys = {-1: self.shared[ROUNDING_KEY]}
        keys |= {number: slots[RANDOM_KEY] for number, slots in zip(self.numbers, self.replicas, strict=True)}
        for number, key in keys.items():
            key.copy_(torch.tensor([(seed + number * _SEED_STEP) % 2**63, 0]))

    def _random_keys(self) -> list[tuple[Tensor, int]]:
        """Each key, and how far its seed is from that of its counterpart in the first process."""
        keys = [(slots[RANDOM_KEY], self.numbers.start * _SEED_STEP) for slots in self.replicas]
        return [*keys, (self.shared[ROUNDING_KEY], 0)] if self.plan and self.plan.spec.stochastic_rounding else keys

    def read_random(self) -> Tensor:
        """The same in every process, so that all can resume from what one has saved."""
        return torch.stack([_moved(key, -offset) for key, offset in self._random_keys()])

    def write_random(self, value: Tensor) -> None:
        keys = self._random_keys()
        if value.numel() != 2 * len(keys):
            raise AbeleError(
                f"This model's random state has {2 * len(keys)} numbers, and the one given has {value.numel()}. "
                "It must come from a model with the same replicas and rounding."
            )
        for (key, offset), row in zip(keys, value.reshape(-1, 2), strict=True):
            key.copy_(_moved(row, offset) if offset else row)


def _moved(key: Tensor, offset: int) -> Tensor:
    seed, count = key.tolist()
    return torch.tensor([(seed + offset) % 2**63 if offset else seed, count])


def _check_shape(what: str, value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise AbeleError(f"{what} has shape {list(shape)} on the device, and cannot take one of {list(value.shape)}.")
