"""Finds the graph that holds for every run of a forward pass, and the state that it has beside its weights.

One trace is enough for a pass that changes nothing around it. Any other is traced again, in the world as the first
run left it, and the two graphs are compared.
"""

import contextlib
from collections.abc import Callable, Iterator

from torch import fx

from abele.capture.kept import Kept
from abele.capture.places import DRAWS, Access, Snapshot, watching
from abele.capture.structure import matching, tensors_in, with_tensors, without_values
from abele.capture.tracing import Left, Run, Tracing
from abele.capture.weights import Weight
from abele.errors import Untraceable
from abele.ir import KEPT, Tensors, ancestors, constant, evaluate, has_effect
from abele.ir.compare import Difference, unify
from abele.ir.step import OUTPUT, STATE
from abele.passes.differentiate import MicroStep
from abele.torch_compat.generator import is_marked


class LaterRuns:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing, self.capture, self.host, self.origin = tracing, tracing.capture, tracing.host, tracing.origin

    def step(self, first: Run, left: list[Left]) -> MicroStep:
        if left or first.surroundings.seeded:
            return self._with_second_run(first, left)
        self._warn_of_the_unseen(first, left)
        return _finished(first, {})

    def _warn_of_the_unseen(self, run: Run, left: list[Left]) -> None:
        seen = {id(tensor) for entry in left for tensor in entry.tensors.values()} | run.weights
        nodes = run.routine.write_nodes
        for slot, tensor in run.surroundings.left.items():
            if id(tensor) not in seen and slot in nodes and not nodes[slot].meta.get("known"):
                what = "a tensor that is computed here is kept somewhere"
                self.tracing.happens_once(
                    "kept", nodes[slot].meta.get("line", ""), what, "so it keeps its first value."
                )

    @contextlib.contextmanager
    def _carrying(self, left: list[Left], names: set[str]) -> Iterator[Snapshot]:
        """Inside, the named tensors are state. Afterwards all is as the first run left it."""
        later, weights = self.tracing.snapshot(), self.capture.weights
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

    def _with_second_run(self, first: Run, left: list[Left]) -> MicroStep:
        nodes = {name: node for entry in left for name, node in entry.nodes.items()}
        tensors = {name: tensor for entry in left for name, tensor in entry.tensors.items()}
        movable = {name for name in nodes if id(tensors[name]) not in first.names}
        # What the first run computed from constants is taken for a constant, until the second run replaces it.
        for carried in ({name for name in movable if not nodes[name].meta.get("known")}, movable):
            with self._carrying(left, carried) as later:
                with watching(_probes(left)) as lines:
                    second = self.tracing.trace()
                self.tracing.put_weights_back(later)
                ends, moved = self._compare_places(left, later, lines)
            used = set(map(id, second.surroundings.used))
            replaced = [tensors[name] for name in ends if name not in carried and ends[name] is not tensors[name]]
            if carried == movable or not (second.surroundings.changed or used.intersection(map(id, replaced))):
                break
        last = dict(zip(ends, second.nodes(list(ends.values())), strict=True))
        slots = {node: slot for run in (first, second) for slot, node in run.routine.read_nodes.items()}
        last = {name: node for name, node in last.items() if slots.get(node) != STATE + name}
        # A weight that is only held on to stays that very weight.
        last = {name: node for name, node in last.items() if name in movable or ends[name] is not tensors[name]}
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
        self, left: list[Left], later: Snapshot, lines: dict[object, str]
    ) -> tuple[Tensors, dict[object, tuple[str, str]]]:
        """The tensors in the places that differ by nothing else, and the line and the label of each other place."""
        ends: Tensors = {}
        moved: dict[object, tuple[str, str]] = {}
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

    def _stay_valid(self, first: Run, starts: list[fx.Node], slots: dict[fx.Node, str]) -> bool:
        """Whether working these out afresh on each run gives what keeping them does."""
        changing = {STATE + name for name in (*first.step.trained, *first.step.written)}
        views = [node for node in ancestors(starts) if node not in slots]
        is_view = all(getattr(node.target, "is_view", False) for node in views)
        return is_view or changing.isdisjoint(slots.get(node) for node in ancestors(starts))

    def _changes_a_tensor(self, run: Run) -> bool:
        return any(self.capture.weights[name].kind == "Tensor" for name in run.step.written)

    def _with_state(
        self,
        first: Run,
        second: Run,
        left: list[Left],
        moved: dict[object, tuple[str, str]],
        starts: dict[str, fx.Node],
        last: dict[str, fx.Node],
        lines: dict[object, str],
    ) -> MicroStep:
        """The second run's graph, with the world as it was before the first."""
        for line, label in moved.values():
            raise Untraceable(_changing(label), line)
        if starts and self.tracing.tracer.replica_count > 1:
            index, entry = next((i, entry) for i, entry in enumerate(left) if starts.keys() & entry.tensors.keys())
            reason = f"its replicas share {entry.change.place.label} (a buffer of fixed shape would be each one's own)"
            raise Untraceable(reason, lines.get(index, ""))
        self.origin.restore()
        slots = {node: slot.removeprefix(STATE) for slot, node in first.routine.read_nodes.items()}
        shapes = {name: tensor.shape for entry in left for name, tensor in entry.tensors.items()}

        def initial() -> Tensors:
            values = evaluate(list(starts.values()), lambda node: self.tracing.values([slots[node]])[slots[node]])
            return {name: value.expand(shapes[name]).clone() for name, value in zip(starts, values, strict=True)}

        self.capture.weights |= {name: Weight.of(name, value) for name, value in initial().items()}
        self.capture.synced |= starts.keys()
        used = set(map(id, first.surroundings.used))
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

    def _keep(self, left: list[Left], outputs: dict[str, fx.Node], taken: set[str], used: set[int]) -> None:
        """`taken` is the state that the first run took from its place, and `used` all that it used, by `id`."""
        whole = self.origin.objects
        self.host.mirror([entry.change.place for entry in left])
        for (place, _, before, _), value, tensors, _ in left:
            fixed = {name: t for name, t in tensors.items() if name not in outputs and name not in self.capture.weights}
            state = tensors.keys() - fixed.keys() - outputs.keys()
            found = [t.detach().clone() if id(t) in used else without_values(t) for t in tensors_in(before, whole)]
            first = None if state and state <= taken else [with_tensors(before, found, whole)]
            atoms = {key: whole[key] for key in Snapshot({"": value}, code=False).objects if key in whole}
            self.host.kept.append(Kept(place, without_values(value, whole), atoms, list(tensors), fixed, first))

    def _warn_of_python(self, first: Run, moved: dict[object, tuple[str, str]], lines: dict[object, str]) -> None:
        if first.surroundings.seeded:
            outcome = "and draws new numbers on every run. Seed the model before it is compiled."
            self.tracing.happens_once("seed", lines.get("seed", ""), "this seeds torch's generator", outcome)
        for line, label in list(moved.values())[:1]:
            outcome = "so later runs will not, and they see what the first one saw."
            advice = "Pass what varies as a tensor, or keep it in a buffer."
            self.tracing.happens_once("python", line, f"this changes {label}", f"{outcome} {advice}")


_FIRST_RUN = "its first run differs from the later ones"


def _changing(label: str) -> str:
    return f"it keeps tensors between runs, and also changes {label} in a way that a graph cannot follow"


def _probes(left: list[Left]) -> dict[object, tuple[Access, Callable[[], object]]]:
    probes: dict[object, tuple[Access, Callable[[], object]]] = {"seed": (DRAWS, is_marked)}
    return probes | {
        index: (entry.change.place.path[-1][0], entry.change.place.get) for index, entry in enumerate(left)
    }


def _finished(run: Run, writes: dict[str, fx.Node], left: list[Left] | None = None) -> MicroStep:
    """The run's step, with these writes in place of those of all that it left behind."""
    routine = run.routine
    if not writes and not left and not run.surroundings.left:
        return run.step
    trial = {STATE + name for entry in left or () for name in entry.tensors}
    routine.set_writes({slot: node for slot, node in run.results.items() if slot not in trial} | writes)
    routine.drop_reads([slot for slot in trial if slot in routine.reads])
    return MicroStep.of(routine, run.step.scale_limit)
