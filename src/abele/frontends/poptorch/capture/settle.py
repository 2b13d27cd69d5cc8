"""Finds the graph that holds for every run of a forward pass, and the state that it has beside its weights.

One trace is enough for a pass that changes nothing around it. Any other is traced again, in the world as the first
run left it, and the two graphs are compared. See docs/capture.md.
"""

import contextlib
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from abele.errors import AbeleError, Untraceable
from abele.frontends.poptorch.capture import sharing
from abele.frontends.poptorch.capture.forward import Capture, compile_hooks
from abele.frontends.poptorch.capture.kept import Host, Kept
from abele.frontends.poptorch.capture.places import DRAWS, Change, Snapshot, watching
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.structure import hollow, matching, tensors_in, with_tensors
from abele.frontends.poptorch.weights import Weight, weights_of
from abele.ir import CHANGED, KEPT, Routine, Tensors, TensorSpec, ancestors, constant, evaluate, has_effect
from abele.ir.compare import Difference, unify
from abele.ir.step import OUTPUT, STATE
from abele.ops.bodies import CHANGES_TRAINED
from abele.passes.differentiate import MicroStep, Tracer
from abele.torch_compat.generator import is_marked
from abele.torch_compat.modules import unsaved_buffers
from abele.torch_compat.optimizers import times_changed
from abele.trace import Contact, user_line
from abele.trace.escapes import LEFT
from abele.trace.lines import is_installed

_MOST_REVISIONS = 6
_ONCE = "A compiled step runs its Python once, as on an IPU"


class _Run(NamedTuple):
    """One trace of the pass."""

    step: MicroStep
    contact: Contact
    #: The state's names, by the `id` of the user's tensor.
    names: dict[int, str]

    @property
    def routine(self) -> Routine:
        assert self.step.routine
        return self.step.routine

    @property
    def results(self) -> dict[str, fx.Node]:
        return {slot: node for slot, node in self.routine.write_nodes.items() if not slot.startswith(LEFT)}

    def nodes(self, tensors: list[Tensor]) -> list[fx.Node]:
        """What real tensors that are found after the trace hold at the end of each run."""
        routine = self.routine
        slots = {id(tensor): slot for slot, tensor in self.contact.left.items()}
        slots |= {key: STATE + name for key, name in self.names.items()}
        last = routine.read_nodes | routine.write_nodes
        return [last[slots[id(t)]] if id(t) in slots else _constant(routine, t) for t in tensors]


def _constant(routine: Routine, value: Tensor) -> fx.Node:
    with routine.graph.inserting_before(routine.graph.output_node()):
        node = routine.graph.create_node("call_function", constant, (value.detach().clone(),), name="constant")
    node.meta.update(spec=TensorSpec.of(value), known=True)
    return node


class _Left(NamedTuple):
    """A place that the first run changed, with a name and the first run's node for each tensor there."""

    change: Change
    value: Any
    tensors: Tensors
    nodes: dict[str, fx.Node]


class Settler:
    """The engine's `Model.settle`."""

    def __init__(self, capture: Capture, host: Host, values: Callable[[list[str]], Tensors]) -> None:
        """`values` gives the host's values of weights, in the form that the engine takes."""
        self.capture, self.host, self.values = capture, host, values
        #: The first micro-batch of a call.
        self.example: Tensors = {}

    @compile_hooks()
    def __call__(self, tracer: Tracer, given: Tensors) -> tuple[MicroStep, Tensors]:
        self.tracer, self.capture.device = tracer, tracer.device
        self.given = {name: value for name, value in given.items() if name not in self.capture.synced}
        self._start_over()
        self.host.follow_the_users_module()
        self.origin = self._snapshot()
        try:
            step = self._graph_with_fixed_sizes()
        except Untraceable as cause:
            step = self._as_python(cause)
        except (Error, AbeleError, KeyboardInterrupt):
            self.origin.restore()
            raise
        except Exception as error:
            reason = f"tracing it raises {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            step = self._as_python(Untraceable(reason, user_line(error)))
            self._try_out(step)
        state = self._state()
        self._share(step)
        self.host.start()
        del self.origin, self.given
        self.capture.snapshot = None
        return step, state

    def _start_over(self, without: Container[str] = ()) -> None:
        capture = self.capture
        parameters = {name: weight for name, weight in capture.weights.items() if weight.kind == "Parameter"}
        buffers = {name: weight for name, weight in weights_of(capture.module).items() if weight.kind == "Buffer"}
        capture.start_over(parameters | {name: buffers[name] for name in buffers if name not in without})
        self.host.kept, self.host.places, self.host.initial = [], {}, None

    def _snapshot(self) -> Snapshot:
        self.capture.snapshot = Snapshot({"self": self.capture.module, "an argument": self.capture.objects})
        return self.capture.snapshot

    def _state(self) -> Tensors:
        state = self.values(list(self.capture.weights))
        fitting = {name for name in state.keys() & self.given.keys() if _fits(self.given[name], state[name])}
        return {name: self.given[name] if name in fitting else value for name, value in state.items()}

    def _trace(self) -> _Run:
        capture, state = self.capture, self._state()
        capture.find_blocks()
        contact = Contact(self.tracer.examples(state, self.example).__getitem__)
        step = self.tracer(state, contact)
        capture.everywhere |= contact.threaded
        return _Run(step, contact, capture.state_names())

    # The first run

    def _graph_with_fixed_sizes(self) -> MicroStep:
        """A library's layer may keep a stride or a size in a buffer. If the pass needs its value, it is a constant."""
        try:
            return self._graph_with_saved_values()
        except Untraceable as cause:
            self.origin.restore()
            if "value" not in str(cause) or not (sizes := _sizes_in(self.capture.module)):
                raise
        self._start_over(sizes)
        return self._graph()

    def _graph_with_saved_values(self) -> MicroStep:
        """An IPU kept the values that gradients needed, where PyTorch refuses a pass that overwrites one."""
        try:
            return self._graph()
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
        self.origin.restore()
        self._start_over()
        self.capture.overwrites_saved = True
        return self._graph()

    def _graph(self) -> MicroStep:
        for _ in range(_MOST_REVISIONS):
            before = list(self.capture.weights)
            first = self._trace()
            self._put_weights_back(self.origin)
            changes = self.origin.changes()
            if not self._revise(first, changes) and list(self.capture.weights) == before:
                break
            self.origin.restore()
            if self.host.follow_the_users_module():
                self.origin = self._snapshot()
        else:
            raise Untraceable("it uses other tensors each time that it runs")
        _require_graph(first)
        if any(t.grad_fn is not None and id(t) not in self.origin.tensors for t in first.contact.used):
            self.capture.everywhere = True
            raise Untraceable("it uses a tensor with a gradient that was computed out of sight, as by another thread")
        left = self._left(first, changes)
        if changes or first.contact.seeded:
            return self._with_second_run(first, left)
        self._warn_of_the_unseen(first, left)
        return _finished(first, {})

    def _put_weights_back(self, snapshot: Snapshot) -> None:
        """Where the pass has left the very stand-in of a weight, the weight belongs."""
        own, whole = self.capture.own_tensors(), self.origin.objects
        for place, _, _, value in snapshot.changes() if own else ():
            if any(id(tensor) in own for tensor in tensors_in(value, whole)):
                place.set(with_tensors(value, [own.get(id(t), t) for t in tensors_in(value, whole)], whole))

    def _revise(self, run: _Run, changes: list[Change]) -> bool:
        """Take note of what a trace has shown that it should have known."""
        capture, contact = self.capture, run.contact
        reachable = Snapshot({"": capture.objects}).tensors if capture.objects else {}
        adopted = [tensor for tensor in contact.used if id(tensor) in reachable]
        if self.tracer.replica_count == 1:
            adopted += [tensor for tensor in contact.changed if id(tensor) in self.origin.tensors]
        self._adopt(adopted)
        adopted += self._adopt_sharers(contact.used)
        places = [change.place for change in changes if tensors_in(change.after, self.origin.objects)]
        is_behind = self.host.mirror([*places, *self.host.places.values()])
        writes_inputs = any(name.startswith(CHANGED) for name in run.step.outputs)
        if capture.grad_enabled and not capture.training and CHANGES_TRAINED in run.step.untraceable:
            # Inference seldom needs gradients. If this pass does, the next trace raises, and it runs as Python.
            capture.grad_enabled = False
            return True
        return bool(adopted) | is_behind | capture.be_exact(writes_inputs)

    def _adopt(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self.capture.state_names():
                _, place = self.origin.tensors.get(id(tensor), (None, None))
                name = self._new_name(place.label if place else "tensor")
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

    def _new_name(self, label: str, taken: Any = ()) -> str:
        names = (f"{label}#{number}" for number in range(1 << 30))
        return next(name for name in names if name not in self.capture.weights and name not in taken)

    def _left(self, run: _Run, changes: list[Change]) -> list[_Left]:
        left, taken = [], set[str]()
        for change in changes:
            tensors = {}
            for tensor in tensors_in(change.after, self.origin.objects):
                taken.add(name := self._new_name(change.place.label, taken))
                tensors[name] = tensor
            nodes = dict(zip(tensors, run.nodes(list(tensors.values())), strict=True))
            left.append(_Left(change, change.after, tensors, nodes))
        return left

    def _warn_of_the_unseen(self, run: _Run, left: list[_Left]) -> None:
        seen = {id(tensor) for entry in left for tensor in entry.tensors.values()} | self.capture.own_tensors().keys()
        nodes = run.routine.write_nodes
        for slot, tensor in run.contact.left.items():
            if id(tensor) not in seen and slot in nodes and not nodes[slot].meta.get("known"):
                what = f"a tensor that is computed here is kept somewhere. {_ONCE}, so it keeps its first value."
                self.capture.warn("kept", nodes[slot].meta.get("line", ""), what)

    # The second run

    @contextlib.contextmanager
    def _carrying(self, left: list[_Left], names: set[str]) -> Iterator[Snapshot]:
        """Inside, the named tensors are state. Afterwards all is as the first run left it."""
        later, weights = self._snapshot(), self.capture.weights
        later.excused = self.origin.excused
        try:
            for change, value, tensors, _ in left:
                own = {name: tensor.detach().clone() for name, tensor in tensors.items() if name in names}
                weights |= {name: Weight.of(name, tensor) for name, tensor in own.items()}
                if tensors:
                    change.place.set(with_tensors(value, (tensors | own).values(), self.origin.objects))
            yield later
        finally:
            later.restore()
            for name in names:
                del weights[name]

    def _with_second_run(self, first: _Run, left: list[_Left]) -> MicroStep:
        nodes = {name: node for entry in left for name, node in entry.nodes.items()}
        tensors = {name: tensor for entry in left for name, tensor in entry.tensors.items()}
        movable = {name for name in nodes if id(tensors[name]) not in first.names}
        # What the first run computed from constants is taken for a constant, until the second run replaces it.
        for carried in ({name for name in movable if not nodes[name].meta.get("known")}, movable):
            with self._carrying(left, carried) as later:
                with watching(_probes(left)) as lines:
                    second = self._trace()
                self._put_weights_back(later)
                ends, moved = self._compare_places(left, later, lines)
            used = set(map(id, second.contact.used))
            replaced = [tensors[name] for name in ends if name not in carried and ends[name] is not tensors[name]]
            if carried == movable or not (second.contact.changed or used.intersection(map(id, replaced))):
                break
        _require_graph(second)
        last = dict(zip(ends, second.nodes(list(ends.values())), strict=True))
        slots = {node: slot for run in (first, second) for slot, node in run.routine.read_nodes.items()}
        last = {name: node for name, node in last.items() if slots.get(node) != STATE + name}
        results = {slot: node for slot, node in second.results.items() if slot.removeprefix(STATE) not in carried}
        effects = [[node for node in run.routine.graph.nodes if has_effect(node)] for run in (first, second)]
        needed = {slots.get(node) for node in ancestors([*results.values(), *last.values(), *effects[1]])}
        read = {name for name in carried if STATE + name in needed}
        try:
            if results.keys() != first.results.keys() or len(effects[0]) != len(effects[1]):
                raise Difference()
            pairs = [(first.results[slot], node) for slot, node in results.items()]
            pairs += [*zip(*effects, strict=True), *((nodes[name], node) for name, node in last.items())]
            bound = unify(pairs, slots, {STATE + name for name in read})
            starts = {slot.removeprefix(STATE): node for slot, node in bound.items()}
            self._check_starts(starts, last, nodes, slots)
        except Difference as difference:
            once = {self.capture.weights[name].kind for name in {*first.step.written} - {*second.step.written}}
            if tensors or self._changes_a_tensor(first) or "Parameter" in once:
                line, label = next(iter(moved.values()), (difference.line, ""))
                raise Untraceable(_changing(label) if label else _FIRST_RUN, line or difference.line) from None
            self._warn_of_python(first, moved or {0: (difference.line, "what it does")}, lines)
            return _finished(first, {})
        memoised = read and not read & last.keys() and self._stay_valid(first, [starts[name] for name in read], slots)
        if (read and not memoised) or self._changes_a_tensor(first):
            return self._with_state(first, second, left, moved, starts, last, lines)
        self._warn_of_python(first, moved, lines)
        self._warn_of_the_unseen(first, left)
        outputs = {name: nodes[name] for name in last if not nodes[name].meta.get("known")}
        self._keep([entry for entry in left if outputs.keys() & entry.tensors.keys()], outputs, set(), set())
        return _finished(first, {OUTPUT + KEPT + name: node for name, node in outputs.items()})

    def _compare_places(
        self, left: list[_Left], later: Snapshot, lines: dict[Any, str]
    ) -> tuple[Tensors, dict[Any, tuple[str, str]]]:
        """The tensors in the places that differ by nothing else, and the line and the label of each other place."""
        ends: Tensors = {}
        moved: dict[Any, tuple[str, str]] = {}
        for index, (change, value, tensors, _) in enumerate(left):
            found = None if change.place.path[-1][0] is DRAWS else matching(value, change.place.get())
            if found is not None and len(found) == len(tensors):
                ends |= dict(zip(tensors, found, strict=True))
            else:
                moved[index] = (lines.get(index, ""), change.place.label)
        known = {(id(entry.change.owner), entry.change.place.path[-1]) for entry in left}
        for change in later.changes():
            if (id(change.owner), change.place.path[-1]) not in known:
                moved[change.place.label] = ("", change.place.label)
        return ends, moved

    def _check_starts(
        self, starts: dict[str, fx.Node], last: dict[str, fx.Node], nodes: dict[str, fx.Node], slots: dict[fx.Node, str]
    ) -> None:
        """Carried state must start from what the weights alone decide, and where it is not written, stay there."""
        for name, start in starts.items():
            if not all(slots[n].startswith(STATE) for n in ancestors([start]) if n in slots):
                raise Difference(start)
            if name not in last:
                unify([(start, nodes[name])], slots, ())

    def _stay_valid(self, first: _Run, starts: list[fx.Node], slots: dict[fx.Node, str]) -> bool:
        """Whether working these out afresh on each run gives what keeping them does."""
        changing = {STATE + name for name in (*first.step.trained, *first.step.written)}
        views = [node for node in ancestors(starts) if node not in slots]
        is_view = all(getattr(node.target, "is_view", False) for node in views)
        return is_view or changing.isdisjoint(slots.get(node) for node in ancestors(starts))

    def _changes_a_tensor(self, run: _Run) -> bool:
        return any(self.capture.weights[name].kind == "Tensor" for name in run.step.written)

    def _with_state(
        self,
        first: _Run,
        second: _Run,
        left: list[_Left],
        moved: dict[Any, tuple[str, str]],
        starts: dict[str, fx.Node],
        last: dict[str, fx.Node],
        lines: dict[Any, str],
    ) -> MicroStep:
        """The second run's graph, with the world as it was before the first."""
        for line, label in moved.values():
            raise Untraceable(_changing(label), line)
        if starts and self.tracer.replica_count > 1:
            index, entry = next((i, entry) for i, entry in enumerate(left) if starts.keys() & entry.tensors.keys())
            reason = f"its replicas share {entry.change.place.label} (a buffer of fixed shape would be each one's own)"
            raise Untraceable(reason, lines.get(index, ""))
        self.origin.restore()
        slots = {node: slot.removeprefix(STATE) for slot, node in first.routine.read_nodes.items()}
        shapes = {name: tensor.shape for entry in left for name, tensor in entry.tensors.items()}

        def initial() -> Tensors:
            values = evaluate(list(starts.values()), lambda node: self.values([slots[node]])[slots[node]])
            return {name: value.expand(shapes[name]).clone() for name, value in zip(starts, values, strict=True)}

        self.capture.weights |= {name: Weight.of(name, value) for name, value in initial().items()}
        self.capture.synced |= starts.keys()
        used = set(map(id, first.contact.used))
        taken = {
            name
            for entry in left
            for name, old in zip(entry.tensors, matching(entry.value, entry.change.before) or (), strict=False)
            if name in starts and starts[name].target is constant and id(old) in used
        }
        outputs = {name: node for name, node in last.items() if name not in starts}
        self._keep(left, outputs, taken, used)
        self.host.initial = initial
        writes = {OUTPUT + KEPT + name: node for name, node in outputs.items()}
        return _finished(second, writes | {STATE + name: node for name, node in last.items() if name in starts}, left)

    def _keep(self, left: list[_Left], outputs: dict[str, fx.Node], taken: set[str], used: set[int]) -> None:
        """`taken` is the state that the first run took from its place, and `used` all that it used, by `id`."""
        whole = self.origin.objects
        self.host.mirror([entry.change.place for entry in left])
        for (place, _, before, _), value, tensors, _ in left:
            fixed = {name: t for name, t in tensors.items() if name not in outputs and name not in self.capture.weights}
            state = tensors.keys() - fixed.keys() - outputs.keys()
            found = [t.detach().clone() if id(t) in used else hollow(t) for t in tensors_in(before, whole)]
            first = None if state and state <= taken else [with_tensors(before, found, whole)]
            atoms = {key: whole[key] for key in Snapshot({"": value}, code=False).objects if key in whole}
            self.host.kept.append(Kept(place, hollow(value, whole), atoms, list(tensors), fixed, first))

    def _warn_of_python(self, first: _Run, moved: dict[Any, tuple[str, str]], lines: dict[Any, str]) -> None:
        if first.contact.seeded:
            what = f"this seeds torch's generator. {_ONCE}, and draws new numbers on every run: see Options.randomSeed."
            self.capture.warn("seed", lines.get("seed", ""), what)
        for line, label in list(moved.values())[:1]:
            what = f"this changes {label}. {_ONCE}, so later runs will not, and they see what the first one saw."
            self.capture.warn("python", line, f"{what} Pass what varies as a tensor, or keep it in a buffer.")

    # No graph

    def _as_python(self, cause: Untraceable) -> MicroStep:
        self.origin.restore()
        self.capture.snapshot = None
        everywhere = self.capture.everywhere
        self._start_over()
        self.capture.everywhere = everywhere
        self._adopt_sharers([tensor for tensor, _ in self.origin.tensors.values()])
        self.capture.find_blocks()
        return self.tracer.as_python(self._state(), cause)

    def _try_out(self, step: MicroStep) -> None:
        """Run one micro-batch and undo it, so that a mistake of the user's raises what it raises in eager PyTorch."""
        assert step.function
        weights, names, device = dict(self.capture.weights), self.capture.state_names(), self.tracer.device
        others = [t for t, _ in self.origin.tensors.values() if id(t) not in names and not t.is_inference()]
        copies = [(tensor, times_changed(tensor), tensor.detach().clone()) for tensor in others]
        slots = self.tracer.examples(self._state(), self.example)
        try:
            with torch.random.fork_rng(devices=[]):
                step.function({slot: value.to(device, copy=True) for slot, value in slots.items()})
        except Exception as error:
            raise error from None
        finally:
            self.origin.restore()
            self.capture.start_over(weights, keep_synced=True)
            self.capture.find_blocks()
            for tensor, count, copy in copies:
                if times_changed(tensor) != count:
                    tensor.detach().copy_(copy)

    def _share(self, step: MicroStep) -> None:
        """Tell the engine which weights an update must keep alike."""
        tensors = {name: weight.tensor for name, weight in self.capture.weights.items()}
        for group in sharing.overlapping(tensors):
            if not sharing.is_uniform(tensors, group) and {*step.trained, *step.written}.intersection(group):
                raise Error(f"{' and '.join(group)} share memory but differ in dtype, and one changes. Clone one.")
        step.blocks = [block for block in self.capture.blocks if len(block) > 1 and block.keys() & set(step.trained)]
        shared = [name for block in step.blocks for name in block if name not in step.trained]
        step.written = list(dict.fromkeys([*step.written, *shared]))


_FIRST_RUN = "its first run differs from the later ones"


def _changing(label: str) -> str:
    return f"it keeps tensors between runs, and also changes {label} in a way that a graph cannot follow"


def _sizes_in(module: torch.nn.Module) -> set[str]:
    """The buffers of installed libraries' layers that hold one integer, and that checkpoints leave out."""
    return {
        f"{path}.{key}".lstrip(".")
        for path, layer in module.named_modules()
        for key, buffer in unsaved_buffers(layer).items()
        if buffer.dtype == torch.int64 and not buffer.dim() and _is_a_librarys(layer)
    }


def _is_a_librarys(layer: torch.nn.Module) -> bool:
    return is_installed(getattr(sys.modules.get(type(layer).__module__), "__file__", None) or "")


def _fits(one: Tensor, other: Tensor) -> bool:
    return TensorSpec.of(one) == TensorSpec.of(other)


def _require_graph(run: _Run) -> None:
    if not run.step.routine:
        raise Untraceable(run.step.untraceable)


def _probes(left: list[_Left]) -> dict[Any, Any]:
    probes: dict[Any, Any] = {"seed": (DRAWS, is_marked)}
    return probes | {
        index: (entry.change.place.path[-1][0], entry.change.place.get) for index, entry in enumerate(left)
    }


def _finished(run: _Run, writes: dict[str, fx.Node], left: list[_Left] | None = None) -> MicroStep:
    """The run's step, with these writes in place of those of all that it left behind."""
    routine = run.routine
    if not writes and not left and not run.contact.left:
        return run.step
    trial = {STATE + name for entry in left or () for name in entry.tensors}
    routine.set_writes({slot: node for slot, node in run.results.items() if slot not in trial} | writes)
    routine.drop_reads([slot for slot in trial if slot in routine.reads])
    return MicroStep.of(routine, run.step.scale_limit)
