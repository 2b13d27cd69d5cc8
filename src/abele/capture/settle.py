"""Decides what a step is: a trace that the witness bears out, or else Python."""

import contextlib
import warnings
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from abele.capture import sharing
from abele.capture.forward import Capture
from abele.capture.kept import Host
from abele.capture.later_runs import LaterRuns
from abele.capture.places import ITEMS, Change, Key, Snapshot
from abele.capture.premises import Premises
from abele.capture.structure import tensors_in
from abele.capture.tracing import Run, Tracing
from abele.capture.weights import Weight, weights_of
from abele.capture.witness import Witness
from abele.collector import only_young_collected
from abele.errors import AbeleError, ChangesInBranch, ChangesTrained, GuardFailed, Untraceable
from abele.ir import CHANGED, Routine, Tensors
from abele.passes.differentiate import MicroStep, Tracer
from abele.trace import user_line
from abele.trace.guards import Reading
from abele.trace.random import GENERATOR_LOCK
from abele.trace.rehearsal import remembering_answers

_MOST_REVISIONS = 6


class Example(NamedTuple):
    """Some slots of one micro-batch, with all its inputs."""

    slots: Tensors
    #: Whether the values are made up, because only their shapes were known.
    is_made_up: bool = False


class Settler:
    """The engine's `Model.settle`."""

    premises: Premises

    def __init__(self, capture: Capture, host: Host, values: Callable[[list[str]], Tensors], example: Example) -> None:
        """`values` gives the host's values of weights, in the form that the engine takes."""
        self.capture, self.host, self.values, self.example = capture, host, values, example
        #: Why the step is to run as Python, if that has been decided, and whether the user is told when it does.
        self.verdict: Untraceable | None = None
        self.warns = True
        #: What its guards stand for.
        self.readings: list[Reading] = []
        #: Whether the example was of no use, so that the step should be settled again on the next inputs.
        self.is_provisional = False
        self._constants: list[Tensor] = []

    def __call__(self, tracer: Tracer, held: Tensors) -> tuple[MicroStep, Tensors]:
        capture = self.capture
        with GENERATOR_LOCK, only_young_collected(), capture.given.ways.compiling(), remembering_answers():
            self._begin(tracer, held)
            try:
                step = self._python(None) if tracer.is_eager else self._step()
                state = self._tracing.state()
                self._share(step)
                self.host.start()
                self.premises, self._changes = self._premises(), list(self._tracing.origin.differences().values())
            except BaseException:
                self._tracing.origin.restore()
                raise
            finally:
                capture.snapshot = None
                del self._tracing
        if step.untraceable and self.warns and not self.is_provisional:
            warnings.warn(step.untraceable.warning, stacklevel=2)
        return step, state

    def undo(self) -> None:
        """Take back what the Python of the pass did when it was traced."""
        for change in self._changes:
            change.undo()

    def glance(self, tracer: Tracer, held: Tensors) -> Routine | None:
        """The graph of one run, unchecked, if there is one. The world is left as it is."""
        with GENERATOR_LOCK, warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            self._begin(tracer, held)
            try:
                run, _ = self._first_run()
                run.routine.set_writes(run.results)
                return run.routine
            finally:
                self._tracing.origin.restore()
        return None

    def _begin(self, tracer: Tracer, held: Tensors) -> None:
        self.capture.device, self.is_provisional = tracer.device, False
        held = {name: value for name, value in held.items() if name not in self.capture.synced}
        self._start_over()
        self.host.follow_the_users_module()
        self._tracing = Tracing(self.capture, self.host, tracer, self.values, held, self.example.slots)

    def _start_over(self) -> None:
        capture = self.capture
        parameters = {name: weight for name, weight in capture.weights.items() if weight.kind == "Parameter"}
        buffers = {name: weight for name, weight in weights_of(capture.module).items() if weight.kind == "Buffer"}
        capture.start_over(parameters | buffers)
        self.host.kept, self.host.places, self.host.initial = [], {}, None
        self.readings, self._constants = [], []

    def _again(self) -> None:
        self._tracing.origin.restore()
        self._start_over()

    def _step(self) -> MicroStep:
        given = self.capture.given
        try:
            if self.verdict:
                raise self.verdict
            return self._graph()
        except Untraceable as error:
            cause = error.with_traceback(None)
        except Exception as error:
            # A guard in a loop holds for the first trip, and may fail on another while the example is worked out.
            if isinstance(error, (AbeleError, *given.ways.errors)) and not isinstance(error, GuardFailed):
                raise
            reason = f"tracing it raises {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            cause = Untraceable(reason, user_line(error))
        if not given.ways.runs_as_python:
            raise cause
        step, compiler = self._python(cause), given.has_own_compiler
        try:
            Witness(self._tracing).try_out()
        except Exception as error:
            if given.concede(error) or given.has_own_compiler != compiler:
                self._again()
                return self._step()
            if not self.example.is_made_up:
                raise
            self.is_provisional = True
        return step

    def _graph(self) -> MicroStep:
        shortcuts = self.capture.shortcuts
        try:
            return self._checked_graph()
        except Exception:
            if not (shortcuts.allowed and shortcuts.taken):
                raise
        shortcuts.allowed = False
        self._again()
        return self._checked_graph()

    def _checked_graph(self) -> MicroStep:
        first, changes = self._first_run()
        tracing = self._tracing
        if any(t.grad_fn is not None and id(t) not in tracing.origin.tensors for t in first.surroundings.used):
            self.capture.everywhere = True
            raise Untraceable("it uses a tensor with a gradient that was computed out of sight, as by another thread")
        left, witness = tracing.left(first, changes), Witness(tracing)
        self.is_provisional = not witness.check(first, left)
        step = LaterRuns(tracing).step(first, left)
        for printed in first.printed[:1]:
            outcome = "so later runs print nothing. With ABELE_BACKEND=eager they all do."
            tracing.happens_once("print", printed.line, "this prints", outcome)
        for function, line in witness.asked:
            outcome = "so later runs do not call it again. Pass what varies as a tensor."
            tracing.happens_once("outside", line, f"this calls {function}", outcome)
        witness.release_prints()
        self.readings, self._constants = first.surroundings.readings, first.surroundings.used
        step.first = witness.rehearsed(step)
        return step

    def _first_run(self) -> tuple[Run, list[Change]]:
        tracing = self._tracing
        for _ in range(_MOST_REVISIONS):
            before = list(self.capture.weights)
            first = tracing.trace()
            tracing.put_weights_back(tracing.origin)
            changes = tracing.origin.changes()
            if not self._revise(first, changes) and list(self.capture.weights) == before:
                if first.step.untraceable:
                    raise first.step.untraceable
                return first, changes
            tracing.origin.restore()
            if self.host.follow_the_users_module():
                tracing.origin = tracing.snapshot()
        raise Untraceable("it uses other tensors each time that it runs")

    def _revise(self, run: Run, changes: list[Change]) -> bool:
        """Take note of what a trace has shown that it should have known."""
        capture, surroundings, origin = self.capture, run.surroundings, self._tracing.origin
        reachable = Snapshot({"": capture.objects}).tensors if capture.objects else {}
        reachable = origin.tensors if capture.given.has_no_constants else reachable
        adopted = [tensor for tensor in surroundings.used if id(tensor) in reachable]
        if self._tracing.tracer.replica_count == 1:
            adopted += [tensor for tensor in surroundings.changed if id(tensor) in origin.tensors]
        self._adopt(adopted)
        adopted += self._adopt_sharers(surroundings.used)
        places = [change.place for change in changes if tensors_in(change.after, origin.objects)]
        is_behind = self.host.mirror([*places, *self.host.places.values()])
        writes_inputs = any(name.startswith(CHANGED) for name in run.step.outputs)
        if isinstance(run.step.untraceable, ChangesInBranch):
            capture.has_branches = False
            return True
        if capture.grad_enabled and not capture.given.training and isinstance(run.step.untraceable, ChangesTrained):
            # Inference seldom needs gradients. If this pass does, the next trace raises, and it runs as Python.
            capture.grad_enabled = False
            return True
        return bool(adopted) | is_behind | capture.be_exact(writes_inputs)

    def _adopt(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self.capture.state_names():
                _, place = self._tracing.origin.tensors.get(id(tensor), (None, None))
                name = self._tracing.new_name(place.label if place else "tensor")
                if place and place.path:
                    self.host.places[name] = place
                self.capture.weights[name] = Weight.of(name, tensor)
                self.capture.synced.add(name)

    def _adopt_sharers(self, tensors: list[Tensor]) -> list[Tensor]:
        """A tensor that shares memory with state is state."""
        state = {id(weight.tensor): weight.tensor for weight in self.capture.weights.values()}
        others = {id(tensor): tensor for tensor in tensors if id(tensor) not in state}
        groups = [group for group in sharing.overlapping(state | others) if not state.keys().isdisjoint(group)]
        sharers = [others[key] for group in groups for key in group if key in others]
        self._adopt(sharers)
        return sharers

    def _python(self, cause: Untraceable | None) -> MicroStep:
        everywhere, tracing = self.capture.everywhere, self._tracing
        self._again()
        self.capture.everywhere, self.is_provisional = everywhere, False
        self._adopt_sharers([tensor for tensor, _ in tracing.origin.tensors.values()])
        self.capture.find_blocks()
        return tracing.tracer.as_python(tracing.state(), cause)

    def _share(self, step: MicroStep) -> None:
        """Tell the engine which weights an update must keep alike."""
        tensors = {name: weight.tensor for name, weight in self.capture.weights.items()}
        for group in sharing.overlapping(tensors):
            if not sharing.is_uniform(tensors, group) and {*step.trained, *step.written}.intersection(group):
                raise AbeleError(f"{' and '.join(group)} share memory but differ in dtype, and one changes. Clone one.")
        step.blocks = [block for block in self.capture.blocks if len(block) > 1 and block.keys() & set(step.trained)]
        shared = [name for block in step.blocks for name in block if name not in step.trained]
        step.written = list(dict.fromkeys([*step.written, *shared]))

    def _premises(self) -> Premises:
        capture, host, origin = self.capture, self.host, self._tracing.origin
        places = [*host.places.values(), *(kept.place for kept in host.kept)]
        own: set[Key] = {(id(place.owner()), id(place.path[-1][0]), place.path[-1][1]) for place in places}
        own |= {
            (id(table), id(ITEMS), key) for name in capture.synced for _, table, key in capture.weights[name].places
        }
        names = capture.state_names()
        constants = [t for t in self._constants if id(t) not in names]
        return Premises(origin.tables, own | origin.excused, constants, capture.module, capture.given.users_module)
