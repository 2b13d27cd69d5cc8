"""Traces a step on stand-ins for all that it can reach, and leaves the world as it was."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor

from abele.api.findings import Findings, Root
from abele.api.numbers import Computed, fixed_value
from abele.api.observer import StepObserver
from abele.api.plan import NUMBERS, Plan
from abele.api.signature import Signature, is_plain_number, objects_in, unread_name
from abele.api.world import Assumptions, Restless, differences, is_stream, key_of, pinned
from abele.backends.replay import run_node
from abele.capture import sharing
from abele.capture.observer import Shortcuts
from abele.capture.places import ABSENT, CONTENTS, DRAWS, Change, Place, Snapshot, identical
from abele.capture.printing import Printed, holding_prints
from abele.capture.stand_ins import Arranged, for_weights
from abele.capture.weights import Weight, standing_in, weights_of
from abele.errors import Untraceable
from abele.ir import Tensors, TensorSpec
from abele.ir.step import INPUT, STATE
from abele.ir.trees import Args, Kwargs
from abele.torch_compat.checks import same_modes
from abele.torch_compat.compiler import uncompiled
from abele.torch_compat.generator import is_marked
from abele.torch_compat.modes import no_function_modes
from abele.trace import Surroundings, trace, untraced, user_line
from abele.trace.api import current_recorder

_MOST_TRACES = 16


class FirstRun(Untraceable):
    """The call does something that later ones are unlikely to, such as making an optimizer's state."""


class _Again(Untraceable):
    """The trace has shown something that it should have known."""


class Recording:
    def __init__(
        self,
        function: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        restless: Restless,
        varying: Container[int | str],
        met: "weakref.WeakSet[torch.optim.Optimizer]",
    ) -> None:
        """The numbers in the `varying` arguments are inputs. The optimizers that have been `met` have had a call."""
        self.function, self.args, self.kwargs, self.restless, self.met = function, args, kwargs, restless, met
        self._varying = {i for i, name in enumerate([*range(len(args)), *kwargs]) if name in varying}
        #: The tensors that get stand-ins, once it is known which are used, and those used that cannot be reached.
        self._chosen: set[int] | None = None
        self._unreachable: list[Tensor] = []
        self._takes_shortcuts = True
        self._numbers: list[float] = []
        self.modules: list[torch.nn.Module] = []

    def plan(self) -> Plan:
        for _ in range(_MOST_TRACES):
            self._shortcuts = Shortcuts(self._takes_shortcuts, kind=Computed)
            self._unread: dict[int, Place] = {}
            self._has_read = False
            try:
                return self._attempt()
            except _Again:
                continue
            except FirstRun:
                raise
            except Exception as error:
                # Some uses of a value ask it nothing, and just fail.
                named = {key_of(place) for at, place in self._unread.items() if unread_name(at) in str(error)}
                suspects = named or set(map(key_of, self._unread.values())) - self.restless.streams
                if suspects and not self._has_read:
                    self.restless.read |= suspects
                elif self._takes_shortcuts and self._shortcuts.taken and not self._has_read:
                    self._takes_shortcuts = False
                elif not self._has_read:
                    raise
        raise Untraceable("it uses other objects each time that it runs")

    def _attempt(self) -> Plan:
        arguments = [*self.args, *self.kwargs.values()]
        roots: dict[str, Any] = {
            getattr(self.function, "__name__", "step"): self.function,
            "an argument": tuple(objects_in(arguments)),
        }
        given = [value for value in arguments if isinstance(value, Tensor)]
        with self.restless.blanked(roots, given) as (snapshot, places, held):
            self._snapshot, self._places, self._values = snapshot, places, [*arguments, *held]
            recorded = {id(table.owner) for table in snapshot.tables}
            if any(is_stream(each, recorded) for each in roots["an argument"]):
                raise Untraceable("an argument is an iterator, a file or the like")
            self._survey()
            found = self._trace()
            assumptions = Assumptions(snapshot.tables, set(map(key_of, places)))
        plan = found.plan(self._routine, self._signature, assumptions, same_modes())
        plan.readings = self._surroundings.readings
        return plan

    # Before the trace

    def _survey(self) -> None:
        objects, count = self._snapshot.objects.values(), len(self._values) - len(self._places)
        self.modules = [each for each in objects if isinstance(each, torch.nn.Module)]
        self._optimizers = [each for each in objects if isinstance(each, torch.optim.Optimizer)]
        fresh = [each for each in self._optimizers if not each.state and each not in self.met]
        self.met.update(fresh)
        if fresh or any(map(torch.nn.parameter.is_lazy, (t for t, _ in self._snapshot.tensors.values()))):
            raise FirstRun("it makes the state of an optimizer or of a lazy module")
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.modules):
            raise Untraceable("it holds a TorchScript module")
        held = dict(enumerate(zip(self._places, self._values[count:], strict=True), count))
        unread = {
            position: place
            for position, (place, value) in held.items()
            if key_of(place) not in self.restless.read and not (isinstance(value, Tensor) or is_plain_number(value))
        }
        self._unread, varying = unread, {*self._varying, *held} if self._takes_shortcuts else set()
        self._signature = Signature(len(self.args), list(self.kwargs), self._places, self._values, varying, unread)
        if not (matched := self._signature.match(self._values)):
            raise Untraceable("an argument does not equal itself")
        inputs, self._numbers = matched
        if not all(map(_is_plain, inputs)):
            raise Untraceable(_NOT_PLAIN)
        self._roots = self._find_roots(inputs)

    def _find_roots(self, inputs: list[Tensor]) -> list[Root]:
        reached = [(tensor, place.label) for tensor, place in self._snapshot.tensors.values() if _is_plain(tensor)]
        reached += [(tensor, "a tensor") for tensor in self._unreachable]
        roots = [Root(f"input {index}", tensor, True, None) for index, tensor in enumerate(inputs)]
        roots += [Root(f"{label}#{i}", t, False, None) for i, (t, label) in enumerate(reached) if self._is_chosen(t)]
        for root in list(roots):
            if root.tensor.is_leaf and (gradient := root.tensor.grad) is not None:
                if not _is_plain(gradient):
                    raise Untraceable("a gradient is sparse")
                roots.append(Root(f"{root.name}.grad", gradient, False, root))
        return roots

    def _is_chosen(self, tensor: Tensor) -> bool:
        return self._chosen is None or id(tensor) in self._chosen

    def _lay_out(self) -> None:
        """The engine works on the memory of a root that is contiguous and alone. Any other is copied in and out."""
        inputs = {root.name: root.tensor for root in self._roots if root.is_input}
        others = {root.name: root.tensor for root in self._roots if not root.is_input}
        self._blocks = sharing.blocks_of(inputs, False, True) + sharing.blocks_of(others, True, True)
        loose = {name for block in self._blocks for name in block}
        for root in self._roots:
            is_state = not root.is_input and root.name not in loose and root.tensor.numel()
            root.slot = (STATE if is_state else INPUT) + root.name

    # The trace

    def _trace(self) -> Findings:
        self._lay_out()
        slots = {root.slot: root.tensor.detach() for root in self._roots}
        slots[NUMBERS] = torch.tensor(self._numbers, dtype=torch.float64)
        around = self._surroundings = Surroundings(slots.__getitem__, run_node, None, in_order=True)
        self._grad_enabled, printed = torch.is_grad_enabled(), list[Printed]()
        self._found = found = Findings(self._roots, self._snapshot.objects)
        try:
            with holding_prints(printed), _refusing_logs(), _refusing_gradients(self._snapshot.tensors):
                self._routine = trace(self._run, {s: TensorSpec.of(t) for s, t in slots.items()}, "step", "cpu", around)
        except Untraceable:
            self._adopt(around.used)
            raise
        finally:
            for change in differences(self._snapshot.tables).values():
                change.undo()
        self._adopt(around.used)
        if printed:
            raise FirstRun("it prints", printed[0].line)
        if any(ref() is not None for ref in self._shortcuts.numbers):
            raise Untraceable("it keeps a number that it has read")
        nodes = self._routine.write_nodes
        for slot in around.left:
            if slot in nodes and not nodes[slot].meta.get("known"):
                raise Untraceable("it keeps a tensor where no trace can see it", nodes[slot].meta.get("line", ""))
        used = found.used(self._routine)
        if self._chosen is None and any(len(b) > 1 and len(b.keys() & used.keys()) == 1 for b in self._blocks):
            self._chosen = {id((root.owner or root).tensor) for root in used.values()}
            raise _Again("")
        return found

    def _adopt(self, used: list[Tensor]) -> None:
        """A tensor that came from a library's cache, say, is no constant: it may be changed in place."""
        if any(not _is_plain(tensor) for tensor in used):
            raise Untraceable(_NOT_PLAIN)
        if used and self._unreachable:
            raise Untraceable("it gets tensors from something that no trace can see")
        if used:
            self._unreachable, self._chosen = [t for t in used if id(t) not in self._snapshot.tensors], None
            raise _Again("")

    def _run(self, slots: Tensors) -> Tensors:
        recorder, roots, found = current_recorder(), self._roots, self._found
        assert recorder
        arranged = Arranged({root.name: slots[root.slot] for root in roots}, self._blocks)
        stand_ins = _stand_in(roots, arranged.views)
        recorder.aliases = replacements = {id(root.tensor): stand_ins[root.name] for root in roots if not root.is_input}
        self._replacements = replacements
        numbers = [
            Computed(
                slots[NUMBERS][i] if isinstance(n, float) else slots[NUMBERS][i].long(),
                recorder,
                self._shortcuts.numbers,
            )
            for i, n in enumerate(self._numbers)
        ]
        self._shortcuts.taken = bool(numbers)
        inputs = (stand_ins[root.name] for root in roots if root.is_input)
        values = self._signature.filled(self._values, inputs, iter(numbers), self._on_read)
        observer, count = StepObserver(replacements, self._shortcuts), len(self.args)
        found.begin(recorder, stand_ins, replacements, observer)
        with untraced():
            weights = weights_of(holder := torch.nn.ModuleList(self.modules))
            weights = {name: weight for name, weight in weights.items() if id(weight.tensor) in replacements}
            within = Snapshot({"an argument": values}, code=False)
        swaps = {name: replacements[id(weight.tensor)] for name, weight in weights.items()}
        with torch.set_grad_enabled(self._grad_enabled), standing_in(holder, weights, swaps, False), uncompiled(_meet):
            with self._installed(values) as reassigned, observer:
                returned = self.function(*values[:count], **dict(zip(self.kwargs, values[count:], strict=False)))
            changes = [*reassigned, *(others := self._changes(within))]
            outputs = found.results(returned, changes, arranged)
            if found.has_graph:
                with self._installed(values) as reassigned, observer:
                    outputs |= found.slopes()
                later = self._changes(within)
                if reassigned or not identical(CONTENTS, *([c.after for c in each] for each in (others, later))):
                    raise Untraceable("its backward pass changes Python objects")
        if recorder.surroundings.seeded or not is_marked():
            raise Untraceable("it seeds torch's generator")
        self._signature.fixed = [(i, value) for i, x in enumerate(numbers) if (value := fixed_value(x)) is not None]
        self._signature.needs_identity = bool(changes)
        arranged.write_back()
        self._let_go(stand_ins)
        return outputs

    def _let_go(self, stand_ins: Tensors) -> None:
        for change in differences(self._snapshot.tables).values():
            change.undo()
        self._found.let_go()
        del self._replacements
        for tensor in stand_ins.values():
            tensor.grad = None
        torch.clear_autocast_cache()

    def _on_read(self, position: int) -> None:
        self._has_read = True
        self.restless.read.add(key_of(self._places[position - len(self._values) + len(self._places)]))
        if recorder := current_recorder():
            recorder.refuse(_Again(""))

    @contextlib.contextmanager
    def _installed(self, values: list[object]) -> Iterator[list[Change]]:
        """Inside, the places have their stand-ins. Afterwards the list has those that were assigned to."""
        held, reassigned = (
            list(zip(self._places, values[len(values) - len(self._places) :], strict=True)),
            list[Change](),
        )
        # These kernels do what the plain ones do, which can be fused with the rest.
        fused = [group for each in self._optimizers for group in each.param_groups if group.get("fused") is True]
        try:
            for place, value in held:
                place.set(value)
            for group in fused:
                group["fused"] = False
            yield reassigned
            reassigned += [Change(p, p.root, old, new) for p, old in held if (new := p.get()) is not old]
        finally:
            for group in fused:
                group["fused"] = True
            for place in self._places:
                place.set(None)
            torch.clear_autocast_cache()

    def _is_renewal(self, change: Change) -> bool:
        """Whether a list of weights is made again only since they have stand-ins, as a recurrent layer's is.

        The witness sees to it that eager PyTorch leaves it alone.
        """
        _, _, before, after = change
        if not (type(before) is type(after) is list and len(before) == len(after) > 0):
            return False
        old, new = ([x() if type(x) is weakref.ref else x for x in items] for items in (before, after))
        stand_ins = [self._replacements.get(id(x)) if isinstance(x, torch.nn.Parameter) else ABSENT for x in old]
        return identical(CONTENTS, stand_ins, new)

    def _changes(self, within: Snapshot) -> list[Change]:
        """To the world, and to the containers among the values, whose places have no root."""
        with untraced(), no_function_modes():
            outer = [each for each in differences(self._snapshot.tables).values() if not self._is_renewal(each)]
            inner = differences(table for table in within.tables if id(table.owner) not in self._snapshot.objects)
        for place, _, before, after in (*outer, *inner.values()):
            access = place.path[-1][0]
            if access is DRAWS or (access is CONTENTS and len(before) != len(after)):
                raise Untraceable(f"it changes {place.label}")
        for change in outer:
            if change.before is ABSENT:
                raise FirstRun(f"it adds {change.place.label}")
        # What is read and then replaced will differ on the next call.
        carried = [change for change in outer if change.before is not None and type(change.before) is not bool]
        for change in outer if carried else ():
            change.undo()
        known = set(map(key_of, self._places))
        if {key_of(given) for given in map(self.restless.note, carried) if given} - known:
            raise _Again("")
        for change in outer if carried else ():
            change.redo()
        pinned_changes = [change._replace(place=pinned(change)) for change in outer]
        return pinned_changes + [change._replace(place=change.place._replace(root=None)) for change in inner.values()]


_NOT_PLAIN = "it uses a tensor that is not a plain, dense one on the CPU"


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_ordinary and is_dense and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def _stand_in(roots: list[Root], views: Tensors) -> Tensors:
    trained = [root.name for root in roots if root.tensor.requires_grad]
    stand_ins: Tensors = {}
    # A later call's inputs need not be views of what these are views of.
    for group in (*([root] for root in roots if root.is_input), [root for root in roots if not root.is_input]):
        stand_ins |= for_weights(
            {root.name: Weight.of(root.name, root.tensor) for root in group}, views, trained, False
        )
    for root in roots:
        if root.owner:
            stand_ins[root.owner.name].grad = stand_ins[root.name]
    return stand_ins


def _meet(backend: str) -> None:
    if recorder := current_recorder():
        raise recorder.refuse(Untraceable(f"it calls torch.compile with the backend {backend}", user_line()))


@contextlib.contextmanager
def _refusing_logs() -> Iterator[None]:
    factory = logging.getLogRecordFactory()

    def make(*args: object, **kwargs: object) -> logging.LogRecord:
        if (recorder := current_recorder()) and not str(args[0]).startswith("torch."):
            raise recorder.refuse(FirstRun("it writes to a log", user_line()))
        return factory(*args, **kwargs)

    logging.setLogRecordFactory(make)
    try:
        yield
    finally:
        logging.setLogRecordFactory(factory)


@contextlib.contextmanager
def _refusing_gradients(tensors: dict[int, tuple[Tensor, Place]]) -> Iterator[None]:
    """An `autograd.Function` may be handed a real tensor, whose gradient its stand-in would then miss."""

    def refuse(_: object) -> None:
        if recorder := current_recorder():
            raise recorder.refuse(Untraceable("an autograd.Function is given a weight that is not from its module"))

    with torch.inference_mode(False), torch.enable_grad():
        reached = [tensor for tensor, _ in tensors.values() if tensor.requires_grad and not tensor.is_inference()]
        nodes = [torch.autograd.graph.get_gradient_edge(tensor).node for tensor in reached]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.enter_context(node.register_prehook(refuse))
        yield
