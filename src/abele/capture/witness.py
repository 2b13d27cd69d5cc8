"""The witness: one micro-batch in eager PyTorch, on real tensors, with which a trace must agree. It leaves no mark."""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abele.backends import replay
from abele.capture.agreement import first_gap, sketch
from abele.capture.forward import RESULT, Capture
from abele.capture.halves import HALVES, by_float32
from abele.capture.outside import Asked, noting_questions
from abele.capture.printing import Printed, holding_prints, release
from abele.capture.structure import leaves_of, matching, tensors_in, with_tensors
from abele.capture.tracing import Left, Run, Tracing
from abele.errors import AbeleError, Disagreement, GuardFailed
from abele.ir import CHANGED, RANDOM_KEY, REBOUND, Routine, Tensors, TensorSpec
from abele.ir.memory import copy_into
from abele.ir.step import GRADIENT, INPUT, OUTPUT, REACHED, STATE
from abele.ir.trees import leaves, map_leaves
from abele.optim.plan import real
from abele.optim.scaling import HISTOGRAM
from abele.passes.compose import all_nodes
from abele.passes.differentiate import MicroStep, Rehearsed
from abele.torch_compat.autograd import in_a_transform, no_anomaly_detection
from abele.torch_compat.fake import storage_id
from abele.torch_compat.generator import start_marked_stream
from abele.torch_compat.kernel_choice import generic_kernels
from abele.torch_compat.lending import LARGE
from abele.trace.draws import Draws
from abele.trace.placement import HOST
from abele.trace.rehearsal import rehearsing

aten = torch.ops.aten
_PLACE = "place/"
_COMPARED = (OUTPUT + RESULT, OUTPUT + REBOUND, OUTPUT + CHANGED, STATE, GRADIENT)
_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided}


class _AsCompiled(Draws):
    """What PyTorch leaves open, as a compiled step has it: random numbers, new memory, and sums in half precision."""

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.overloadpacket in _EMPTY:
            return op(*args, **kwargs).zero_()
        return by_float32(super().call, op, args, kwargs)


class _OnHost(TorchFunctionMode):
    """As in a trace, a GPU means the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "cuda":
            return args[0].cpu()
        if name not in ("__get__", "__set__"):
            args, kwargs = map_leaves(_on_host, (args, kwargs or {}), Tensor | torch.device | str)
        return func(*args, **(kwargs or {}))


def _on_host(value: Tensor | torch.device | str) -> Tensor | torch.device | str:
    if isinstance(value, Tensor):
        return value.cpu() if value.is_cuda else value
    return HOST if str(value).partition(":")[0] == "cuda" else value


class _Backups:
    """Copies of the user's tensors that a run comes near, made just before it does."""

    def __init__(self, outside: Iterable[Tensor], state: Tensors) -> None:
        """Any use of the `outside` tensors may change them. The `state` is changed only by what says so."""
        self._outside = {id(tensor) for tensor in outside if _is_plain(tensor)}
        self._state = {storage_id(tensor): tensor for tensor in state.values() if _is_plain(tensor)}
        self._copies: list[tuple[Tensor, Tensor, Tensor, Tensor | None]] = []

    def __call__(self, tensors: list[Tensor], writes: bool) -> None:
        for tensor in () if in_a_transform() else tensors:
            if id(tensor) in self._outside:
                self._outside.remove(id(tensor))
                self._keep(tensor)
            elif writes and _is_plain(tensor) and storage_id(tensor) in self._state:
                self._keep(self._state.pop(storage_id(tensor)))

    def _keep(self, tensor: Tensor) -> None:
        gradient = tensor.grad if tensor.is_leaf else None
        self._copies.append((tensor, tensor.detach(), tensor.detach().clone(), gradient))
        if gradient is not None:
            tensor.grad = gradient.clone()

    def changed(self) -> set[int]:
        return {id(tensor) for tensor, _, copy, _ in self._copies if not _same(tensor, copy)}

    def restore(self) -> None:
        for tensor, memory, copy, gradient in reversed(self._copies):
            if storage_id(tensor) != storage_id(memory) or tensor.shape != memory.shape:
                tensor.data = memory
            if not _same(memory, copy):
                copy_into(memory, copy)
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient


def _family(slot: str) -> str:
    return GRADIENT * slot.startswith(GRADIENT)


def _is_plain(tensor: Tensor) -> bool:
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_inference() or tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _same(one: Tensor, other: Tensor) -> bool:
    if TensorSpec.of(one) != TensorSpec.of(other):
        return False
    one, other = real(one), real(other)
    return torch.equal(one, other) or bool(((one == other) | (one != one) & (other != other)).all())


class _Outcome(NamedTuple):
    values: Tensors
    capture: Capture
    printed: list[Printed]


class Witness:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing, self.state = tracing, tracing.state()
        slots = tracing.tracer.examples(self.state, tracing.example)
        self.slots = {slot: (t.clone() if t.is_inference() else t.detach()).contiguous() for slot, t in slots.items()}
        self._outside = [tensor for tensor, _ in tracing.origin.tensors.values()]
        #: What the trace writes, and the places in which it leaves tensors.
        self._written: Collection[str] = self.slots
        self._places: Collection[str] = ()
        #: From the check.
        self.asked: list[Asked] = []
        self._printed: list[Printed] = []
        self._routine: Routine | None = None
        self._writes: Tensors = {}

    def try_out(self) -> None:
        """Run the pass, so that a mistake of the user's raises what it raises in eager PyTorch."""
        printed: list[Printed] = []
        try:
            self._eagerly(False, printed=printed)
        except Exception:
            release(printed)
            raise

    def release_prints(self) -> None:
        release(self._printed)

    def rehearsed(self, step: MicroStep) -> Rehearsed | None:
        """What the step gives for the example, if the check has worked that out, so that a first run need not."""
        routine = step.routine
        if not (
            routine and routine is self._routine and routine.is_repeatable and self._writes.keys() >= {*routine.writes}
        ):
            return None
        reads = {slot: self.slots[slot] for slot in routine.reads if not slot.startswith(STATE)}
        return Rehearsed(reads, {slot: self._writes[slot] for slot in routine.writes})

    def check(self, run: Run, left: list[Left]) -> bool:
        """False if nothing is known, because the example is one to be refused."""
        routine, kept = run.routine, {f"{_PLACE}{e.change.place.label}": list(e.tensors.values()) for e in left}
        self._outside += run.surroundings.used
        self._written, self._places = routine.writes, {label for label, tensors in kept.items() if tensors}
        dtypes = {spec.dtype for node in all_nodes(routine) for spec in leaves(node.meta.get("spec"))}
        precision = max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes.intersection(HALVES)))
        with noting_questions() as self.asked:
            eager = _attempt(self._eagerly, run.step.draws or precision > 1e-4)
        writes = _attempt(self._replayed, routine)
        if isinstance(eager, Exception) or isinstance(writes, Exception):
            is_refused = isinstance(writes, AbeleError) and not isinstance(writes, GuardFailed)
            if is_refused or (isinstance(eager, Exception) and isinstance(writes, Exception)):
                return False
            who, error = ("eager PyTorch", eager) if isinstance(eager, Exception) else ("its trace", writes)
            raise Disagreement(f"only {who} raises {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}")
        absent = {
            s.replace(REACHED, "", 1) for s, flag in writes.items() if s.startswith(GRADIENT + REACHED) and not flag
        }
        found = _compared({slot: value for slot, value in writes.items() if slot not in absent})
        found |= {f"{label}/{i}": t.detach() for label, tensors in kept.items() for i, t in enumerate(tensors)}
        self._compare(eager, found, precision, run)
        self._compare_structures(eager.capture.result)
        self._printed, self._routine, self._writes = eager.printed, routine, writes
        return True

    def _compare(self, eager: _Outcome, found: Tensors, precision: float, run: Run) -> None:
        def differs(expected: Tensors, *nudged: Tensors) -> tuple[str, str] | None:
            # What a pass has only cached need not be there in both.
            shared = {name: t for name, t in found.items() if name in expected or not name.startswith(_PLACE)}
            return first_gap(expected, shared, precision, nudged, _family)

        if not (difference := differs(eager.values)):
            return
        with generic_kernels():
            runs = [_attempt(self._eagerly, True, nudge) for nudge in (0, 0, 4 * precision, -4 * precision)]
        again, *others = (each.values if isinstance(each, _Outcome) else eager.values for each in runs)
        if first_gap(again, others[0], precision, (), _family):
            raise Disagreement("it gives other results each time that it runs, from something that no trace can see")
        if differs(again, eager.values, *others[1:]):
            slot, how = difference
            node = run.routine.write_nodes.get(slot)
            line = node.meta.get("line", "") if node else ""
            raise Disagreement(f"its trace differs from eager PyTorch: {_describe(slot)} {how}", line)

    def _compare_structures(self, result: object) -> None:
        results, blank = (self.tracing.capture.result, result), itertools.repeat(torch.empty(()))
        if not all(isinstance(leaf, Tensor) for leaf in leaves_of(results)):
            return  # Other objects need not be equal to their like.
        traced, result = with_tensors(results, blank)
        if matching(traced, result) is None and matching(traced, traced) is not None:
            raise Disagreement("its trace differs from eager PyTorch in what it returns beside tensors")

    def _replayed(self, routine: Routine) -> Tensors:
        with rehearsing(), torch.no_grad():
            values = replay.as_function(routine)(*(self.slots[slot] for slot in routine.reads))
        return dict(zip(routine.writes, values, strict=True))

    def _eagerly(self, as_compiled: bool, nudge: float = 0, printed: list[Printed] | None = None) -> _Outcome:
        tracer, capture, printed = self.tracing.tracer, self.tracing.capture.twin(), [] if printed is None else printed
        start = self._nudged(nudge) if nudge else self.slots
        # A large weight is copied only if it is about to be written.
        parameters = [STATE + name for name, weight in capture.weights.items() if weight.kind == "Parameter"]
        lent = {s: start[s] for s in parameters if s not in self._written and start[s].nbytes >= LARGE}
        slots = {slot: tensor.detach() if slot in lent else tensor.clone() for slot, tensor in start.items()}
        names = capture.state_names()
        capture.on_use = backups = _Backups((t for t in self._outside if id(t) not in names), lent)
        capture.snapshot, capture.device = None, HOST
        step = dataclasses.replace(tracer, model=dataclasses.replace(tracer.model, forward=capture)).function(
            self.state
        )
        with self._as_at_first(), rehearsing(), holding_prints(printed), no_anomaly_detection():
            try:
                with torch.random.fork_rng(devices=[]), contextlib.ExitStack() as modes:
                    start_marked_stream()
                    if tracer.device != HOST:
                        modes.enter_context(_OnHost())
                    if as_compiled:
                        modes.enter_context(_AsCompiled(slots[RANDOM_KEY]))
                    writes = step(slots)
                changed = backups.changed()
                for slot, tensor in slots.items():
                    name = OUTPUT + CHANGED + slot.removeprefix(INPUT) if slot.startswith(INPUT) else slot
                    if name in self._written or (
                        id(lent[slot]) in changed if slot in lent else not _same(tensor, start[slot])
                    ):
                        writes.setdefault(name, tensor.clone() if slot in lent else tensor)
                return _Outcome(_compared(writes) | self._left_behind(slots), capture, printed)
            finally:
                backups.restore()

    def _left_behind(self, slots: Tensors) -> Tensors:
        state = {storage_id(tensor) for slot, tensor in slots.items() if slot.startswith(STATE) and _is_plain(tensor)}
        origin, found = self.tracing.origin, Tensors()
        for place, _, before, after in origin.changes():
            tensors, label = tensors_in(after, origin.objects), f"{_PLACE}{place.label}"
            old = matching(after, before) or ()
            is_weight = all(_is_plain(tensor) and storage_id(tensor) in state for tensor in tensors)
            if label in self._places or (len(old) == len(tensors) and not (is_weight or all(map(_same, old, tensors)))):
                found |= {f"{label}/{index}": tensor.detach() for index, tensor in enumerate(tensors)}
        return found

    def _nudged(self, size: float) -> Tensors:
        """The slots, with the weights moved by about a rounding error. An input may be a mask, and so comes second."""
        weights = [STATE + name for name, weight in self.tracing.capture.weights.items() if weight.kind == "Parameter"]
        generator, slots = torch.Generator().manual_seed(0), dict(self.slots)
        for slot in weights or [slot for slot in slots if slot.startswith((INPUT, STATE))]:
            if (tensor := slots[slot]).is_floating_point() and tensor.dtype.itemsize > 1:
                slots[slot] = (tensor * torch.randn(tensor.shape, generator=generator).mul_(size).add_(1)).to(
                    tensor.dtype
                )
        return slots

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        """Inside, the world is as it was before any trace. Afterwards it is as it is now."""
        origin = self.tracing.origin
        changes = origin.differences().values()
        for change in changes:
            change.undo()
        try:
            yield
        finally:
            origin.restore()
            for change in changes:
                change.redo()


def _attempt(function: Any, *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        return error.with_traceback(None)


def _compared(writes: Tensors) -> Tensors:
    """Gradients are sketched, so that two sets of them are never held at once."""
    return {
        slot: sketch(value) if slot.startswith(GRADIENT) else value
        for slot, value in writes.items()
        if slot.startswith(_COMPARED) and not slot.startswith((GRADIENT + REACHED, GRADIENT + HISTOGRAM))
    }


def _describe(slot: str) -> str:
    forms = {
        OUTPUT + RESULT: "result {}",
        OUTPUT + REBOUND: "tensor {} of those that it puts into its arguments",
        OUTPUT + CHANGED: "its change to {}",
        GRADIENT: "the gradient of {}",
        STATE: "its change to {}",
    }
    family = next((family for family in forms if slot.startswith(family)), None)
    return forms[family].format(slot.removeprefix(family)) if family else f"what it leaves in {slot.split('/')[1]}"
