"""The ways through a forward pass that its guards tell apart: a trace for each, and Python for the rest."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import Tensor

from abele.capture import sharing
from abele.capture.forward import Capture, Given
from abele.capture.kept import Host
from abele.capture.places import Change
from abele.capture.settle import Example, Settler
from abele.capture.weights import Weight, weights_of
from abele.errors import AbeleError, GuardFailed, NeedsValue, Untraceable
from abele.ir import RANDOM_KEY, Model, Tensors, TensorSpec
from abele.ir.compare import are_alike
from abele.ir.program import Position
from abele.ir.step import INPUT, STATE
from abele.ops.updates import ACCUMULATED
from abele.passes.collectives import REPLICA
from abele.passes.lockstep import exchanges
from abele.passes.replicas import TurnOver
from abele.runtime import Engine
from abele.runtime.call import Call
from abele.runtime.variant import Variant
from abele.trace.guards import Reading
from abele.trace.lines import is_raised_by_users_code

MOST_TRACES = 8
#: How many traces are made for the values of a guard, by their type, beside one for each time that one is used again.
_ON_TRUST = {bool: MOST_TRACES, int: 3, float: 1}
#: Once this many micro-batches have fitted no trace, and they are the greater part, all run as Python.
_MOST_MISSES = 8

#: Gives the host's values of some weights, in the form that the engine takes.
Values = Callable[[Mapping[str, Weight], Iterable[str]], Tensors]


class Path:
    variant: Variant

    def __init__(self, given: Given, values: Values, example: Example) -> None:
        self.capture = capture = Capture(given, weights_of(given.module))
        self.values = lambda names: values(capture.weights, names)
        self.host = Host(capture)
        self.settler = Settler(capture, self.host, self.values, example)

    def model(self, inputs: dict[str, TensorSpec], lent: Collection[str] = ()) -> Model:
        return Model(self.capture, self.values(self.capture.weights), inputs, settle=self.settler, lent=lent)

    @property
    def is_traced(self) -> bool:
        return self.variant.step.routine is not None


class Paths:
    """A module, captured for one set of arguments."""

    engine: Engine

    def __init__(
        self,
        given: Given,
        inputs: dict[str, TensorSpec],
        values: Values,
        first: Tensors,
        hand_over: Callable[[Capture, Capture], None],
    ) -> None:
        """`first` is the first micro-batch as the caller has it. `hand_over` is called between one path and another."""
        self.given, self._inputs, self._values, self._hand_over = given, inputs, values, hand_over
        self._note_layouts(first)
        #: The one in use, and all that have a trace.
        self.path = Path(given, values, self._example(first))
        self.traced: list[Path] = []
        #: For the micro-batches that no trace fits, how many those have been, and how many had run before.
        self._python: Path | None = None
        self._misses = self._before = 0
        #: Whether a new trace has failed, so that no more are made.
        self._is_closed = False
        #: The last place in this call where a path was changed, and the paths that have failed there.
        self._at, self._tried = Position(0, 0), list[Path]()

    def start(self, engine: Engine) -> None:
        """The engine has been given the model of `path`."""
        self.engine, self.path.variant = engine, engine.variant
        self.traced = [self.path] if engine.traced else []

    def _note_layouts(self, first: Tensors) -> bool:
        """True if they are not those of the last call."""
        given, parts = self.given, {name: plain_tensor(tensor) for name, tensor in first.items()}
        before = given.layouts[1]
        given.layouts = sharing.blocks_of(parts, shared=False), sharing.blocks_of(parts, expanded=True)
        given.classes = {name: type(tensor) for name, tensor in first.items()}
        return given.layouts[1] != before

    def _example(self, first: Tensors) -> Example:
        generator, slots = torch.Generator().manual_seed(0), {}
        for name, tensor in first.items():
            shape, dtype = self._inputs[name]
            if tensor.is_meta:
                tensor = torch.rand(shape, generator=generator) if dtype.is_floating_point else torch.zeros(shape)
            slots[INPUT + name] = (
                plain_tensor(tensor).detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
            )
        return Example(slots, any(tensor.is_meta for tensor in first.values()))

    # A call

    def run(self, inputs: Tensors, first: Callable[[], Tensors]) -> tuple[Tensors, Capture]:
        """Gives the engine's outputs, and the capture that knows what they are."""
        path, engine, outputs = self.path, self.engine, None
        is_traced = engine.traced
        watches = not is_traced or self._python or any(each.capture.is_exact for each in self.traced)
        other_layouts = watches and self._note_layouts(first()) and any(each.capture.is_exact for each in self.traced)
        if other_layouts or path.settler.is_provisional or not path.host.send(engine, path.values):
            self._trace_again(self._example(first()))
        self._at, self._tried = Position(0, 0), []
        try:
            outputs = engine.run(inputs, self._detour)
        finally:
            path = self.path
            path.host.fetch(engine, outputs)
            if path is self._python:
                self._leave_python()
        return outputs, path.capture

    def is_simple(self) -> bool:
        """Whether `run` adds nothing to the engine's own, as long as that keeps its code and nothing fails."""
        path = self.path
        is_settled = self.traced == [path] and not (self._python or path.settler.is_provisional)
        has_own = path.capture.is_exact or path.capture.objects or path.capture.rebound or self.given.mirrored
        return is_settled and not (has_own or path.host.has_state())

    def _trace_again(self, example: Example) -> None:
        path, others = self.path, [each for each in (*self.traced, self._python) if each and each is not self.path]
        self.engine.drop([other.variant for other in others])
        self.traced, self._python, self._is_closed = [], None, False
        path.settler.example, path.settler.warns = example._replace(slots=self._own_slots(0) | example.slots), True
        self.engine.trace_again()
        self.traced = [path] if path.is_traced else []
        path.host.send(self.engine, path.values)

    def _own_slots(self, replica: int) -> Tensors:
        """What a replica's next micro-batch finds that another's would not."""
        state = self.engine.state
        buffers = [name for name, weight in self.path.capture.weights.items() if weight.kind == "Buffer" and replica]
        slots = {RANDOM_KEY, REPLICA, ACCUMULATED, *(STATE + name for name in buffers if name in state.private)}
        return {slot: tensor.clone() for slot, tensor in state.replicas[replica].items() if slot in slots}

    # Where a micro-batch does not fit

    def _detour(self, error: Exception, at: Position, call: Call) -> bool:
        failed, engine = self.path, self.engine
        if not isinstance(error, TurnOver | GuardFailed) or not (failed.is_traced or failed is self._python):
            # The pass may have a handler for PyTorch's errors, but knows nothing of ours.
            is_apart = engine.config.distributed and not engine.step.guards
            if isinstance(error, AbeleError) or not failed.is_traced or is_apart:
                raise error
        failed.host.fetch(engine, call.kept() if at > self._at else None)
        self._at, self._tried = at, [*self._tried * (at == self._at), failed]
        example = Example(self._own_slots(at.replica) | {s: t.clone() for s, t in call.inputs_at(at).items()})
        if isinstance(error, TurnOver):
            self._leave_python()
        elif not isinstance(error, GuardFailed):
            self._after_an_error(error, example)
        elif other := next((path for path in self.traced if path not in self._tried), None):
            self._use(other)
        else:
            self._after_a_guard(error, example)
        if not self.path.host.send(engine, self.path.values):
            self._trace_again(example)
        return self.path is self._python

    def _after_an_error(self, error: Exception, example: Example) -> None:
        cause = Untraceable(
            f"it handles a {type(error).__name__} that keeps being raised", getattr(error, "abele_line", "")
        )
        try:
            self._as_python(cause, example)
        except Exception as own:
            raise (own if is_raised_by_users_code(own) else error) from None

    def _after_a_guard(self, error: GuardFailed, example: Example) -> None:
        failed, line = self.path, getattr(error, "abele_line", "")
        readings = [reading for reading in failed.settler.readings if reading.line == line] or failed.settler.readings
        kind, cause, _ = min(
            readings, key=lambda r: _ON_TRUST[r.kind], default=Reading(bool, NeedsValue(str(error)), "")
        )
        reused = max(self._served() - len(self.traced), 0)
        is_new = failed.variant.micro_batches == 0 and failed is not self.traced[0] and failed is self.traced[-1]
        if not (self._is_closed or is_new) and len(self.traced) < min(MOST_TRACES, _ON_TRUST[kind] + reused):
            return self._trace_another(example)
        self._as_python(cause, example)
        if not reused:
            self._give_up(cause)

    def _served(self) -> int:
        return sum(path.variant.micro_batches for path in self.traced)

    def _trace_another(self, example: Example) -> None:
        first, new = self.traced[0], self._add(example, None)
        if not new.is_traced:
            self._is_closed = True
            self._take_python(new)
        elif new.host.labels() != first.host.labels() or any(
            path.settler.premises.are_broken() for path in self.traced
        ):
            cause = NeedsValue(
                "what it changes around it depends on a tensor's value",
                new.settler.readings[0].cause.line if new.settler.readings else "",
            )
            self.traced.append(new)
            new.settler.undo()
            self._as_python(cause, example)
            self._give_up(cause)
        else:
            self.traced.append(new)

    def _add(self, example: Example, verdict: Untraceable | None) -> Path:
        before, new = self.path, Path(self.given, self._values, example)
        new.settler.verdict, new.settler.warns = verdict, False
        self.engine.add(new.model(self._inputs))
        self.path, new.variant = new, self.engine.variant
        self._hand_over(before.capture, new.capture)
        return new

    def _use(self, path: Path) -> None:
        self._hand_over(self.path.capture, path.capture)
        self.engine.use(path.variant)
        self.path = path

    def _as_python(self, cause: Untraceable, example: Example) -> None:
        if (routine := self.engine.step.routine) and exchanges(routine):
            raise AbeleError(f"{cause}. A step with operations between replicas cannot run as Python. {cause.advice}")
        if self._python:
            self._use(self._python)
        self._take_python(self._python or self._add(example, cause))

    def _take_python(self, path: Path) -> None:
        if self._python and path is not self._python:
            self.engine.drop([self._python.variant])
        elif not self._python:
            self._before, self._misses = self._served(), 0
        self._python, step = path, path.variant.step
        step.draws_as_traced = any(each.variant.step.draws for each in self.traced)
        self._misses += 1
        if self._misses >= _MOST_MISSES and self._misses > self._served() - self._before and step.untraceable:
            self._give_up(step.untraceable)

    def _leave_python(self) -> None:
        if any(path.settler.premises.are_broken() for path in self.traced):
            self._give_up(NeedsValue("what it changes around it depends on a tensor's value"))
        else:
            self._use(max(self.traced, key=lambda path: path.variant.micro_batches))

    def _give_up(self, cause: Untraceable) -> None:
        """From now on every micro-batch runs as Python, which is the path in use."""
        if self._python:
            self.engine.drop([path.variant for path in self.traced])
            self.traced, self._python = [], None
            self.path.variant.step.untraceable = cause
            self.path.variant.reason = f"the forward pass cannot be traced: {cause}"
            warnings.warn(cause.warning, stacklevel=2)

    # Premises

    def changes_the_module(self) -> bool:
        """Whether a call may change more of it than its weights."""
        return not self.traced or bool(self._python) or any(path.host.has_state() for path in self.traced)

    def follow(self, changes: Collection[Change], first: Tensors) -> None:
        """Another model has changed tensors that the module holds, in these places or within them."""
        given = self.given
        given.mirrored.update(change.place.path[-1][1] for change in changes if change.owner is given.users_module)
        if not self.traced:
            return
        # Another way through the pass may read what this one does not.
        is_unsure = self.engine.step.guards and not given.has_no_constants
        if is_unsure or self.path.settler.premises.changed_constants() or self.would_differ(changes, first):
            given.has_no_constants = True
            self._trace_again(self._example(first))

    def would_differ(self, changes: Collection[Change], first: Tensors) -> bool:
        """Whether these changes to the premises of the path in use lead to another graph."""
        engine, graphs = self.engine, []
        given = dataclasses.replace(self.given, warned=set(), mirrored=set(), ways=self.given.ways.twin())
        with engine.own_tensors():
            for changed in (False, True):
                with self.path.settler.premises.showing(changes, changed):
                    path = Path(
                        dataclasses.replace(given, users_module=given.module), self._values, self._example(first)
                    )
                    tracer = dataclasses.replace(engine.tracer(engine.optimizer), model=path.model(self._inputs))
                    graphs.append(path.settler.glance(tracer, engine.read_state(copy=False)))
        return not (are_alike(*graphs) if all(graphs) else not any(graphs))  # type: ignore[arg-type]


def plain_tensor(tensor: Tensor) -> Tensor:
    """The engine handles a subclass's memory, without its ops."""
    kind = type(tensor)
    if kind is Tensor or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor
    return Tensor.as_subclass(tensor, Tensor)
