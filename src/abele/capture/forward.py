"""A user's module as the engine's `forward(state, inputs)`."""

import contextlib
import copy
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from abele.capture import sharing
from abele.capture.arguments import Arguments
from abele.capture.observer import Observer, Shortcuts
from abele.capture.places import ATTRIBUTES, Place, Snapshot
from abele.capture.printing import holding_prints
from abele.capture.stand_ins import Arranged, for_weights, of_class
from abele.capture.structure import matching, tensors_in, without_values
from abele.capture.ways import Ways
from abele.capture.weights import Weight, standing_in
from abele.errors import Untraceable
from abele.ir import CHANGED, REBOUND, Result, Tensors, TensorSpec
from abele.ir.memory import Block
from abele.ops.bodies import snapshot
from abele.ops.updates import holding
from abele.torch_compat.autograd import overwrites_a_saved_tensor
from abele.torch_compat.compiler import uncompiled
from abele.trace import is_tracing, user_line
from abele.trace.api import current_recorder

RESULT = "result/"


def autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


@dataclass
class Given:
    """What all the passes for one set of arguments have in common."""

    #: What runs, and the user's module, of which that may be a shallow copy.
    module: torch.nn.Module
    users_module: torch.nn.Module
    arguments: Arguments
    ways: Ways
    training: bool
    #: The weights that have a row for each group of replicas.
    grouped: Collection[str] = ()
    #: The caller's modes at the first call.
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    autocast: torch.dtype | None = field(default_factory=autocast_dtype)
    #: How the caller's inputs lie in memory: roughly, which is right for any layout unless the pass can tell,
    #: and exactly.
    layouts: tuple[list[Block], list[Block]] = ([], [])
    classes: dict[str, type[Tensor]] = field(default_factory=dict)
    #: The inputs that require a gradient.
    differentiable: Collection[str] = ()
    #: Whether the pass changes in place a tensor that a gradient needs, which therefore has to be kept.
    overwrites_saved: bool = False
    #: Whether it calls `torch.compile` with a backend of the user's, which cannot work under an `Observer`.
    has_own_compiler: bool = False
    #: The attributes of the copy that follow those of the user's module, because the pass assigns to them.
    mirrored: set[str] = field(default_factory=set)
    #: The buffers that any of the passes has assigned to. From then on they are the host's.
    assigned: set[str] = field(default_factory=set)
    #: Whether another model changes the tensors that the module holds, so that none of them is a constant.
    has_no_constants: bool = False
    warned: set[str] = field(default_factory=set)

    def warn(self, kind: str, line: str, text: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            warnings.warn(f"{line}: {text}" if line else text[0].upper() + text[1:], stacklevel=2)

    def concede(self, error: Exception) -> bool:
        """A pass has failed in eager PyTorch. True if it is worth trying in another way."""
        if overwrites_a_saved_tensor(error) and not self.overwrites_saved:
            self.overwrites_saved = True
        elif self.differentiable:
            self.differentiable = ()
        else:
            return self.ways.concede()
        return True


class Capture:
    """Runs the module on the engine's tensors: once if it can be traced, or else for every micro-batch."""

    def __init__(self, given: Given, weights: dict[str, Weight]) -> None:
        self.given, self.module, self.weights = given, given.module, weights
        #: The arguments, and parts of them, that are passed as they are.
        self.objects, self._is_nested = given.arguments.objects(), given.arguments.is_nested()
        #: While it is traced, the record of what it can reach.
        self.snapshot: Snapshot | None = None
        #: What the module last returned. Only its structure matters.
        self.result: object = None
        self.result_count = 0
        #: The places within the arguments that it assigned to, and likewise with what.
        self.rebound: list[tuple[Place, object]] = []
        #: The state that the host owns between calls, and sees each change of.
        self.synced: set[str] = set()
        self.device = torch.device("cpu")
        self.shortcuts = Shortcuts()
        #: Whether `cond` makes both its branches part of a trace.
        self.has_branches = True
        #: Is told the tensors of each torch function beforehand, and whether it changes any.
        self.on_use: Callable[[list[Tensor], bool], None] | None = None
        self.start_over(dict(weights))

    def start_over(self, weights: dict[str, Weight]) -> None:
        """Forget what traces have shown."""
        self.weights.clear()
        self.weights |= weights
        self.synced.clear()
        self.synced |= self.given.assigned & weights.keys()
        self.blocks: list[Block] = []
        self.grad_enabled = self.given.training or self.given.grad_enabled
        #: Whether the pass can tell layouts apart, and whether it has been given the exact ones.
        self.reads_layouts = self.is_exact = False
        #: Whether it hands work to other threads.
        self.everywhere = False
        self._stand_ins: dict[str, weakref.ref[Tensor]] = {}
        self._lasting: dict[tuple[str, int], Tensor] = {}

    def twin(self) -> "Capture":
        """One whose runs leave this one as it is."""
        twin = copy.copy(self)
        twin.weights, twin.synced, twin._lasting = dict(self.weights), set(self.synced), {}
        twin.shortcuts = Shortcuts(self.shortcuts.allowed)
        return twin

    def find_blocks(self) -> None:
        tensors = {name: weight.tensor for name, weight in self.weights.items() if name not in self.given.grouped}
        self.blocks = sharing.blocks_of(tensors)

    def has_moved(self, names: Iterable[str]) -> bool:
        """Whether any of these weights now lies otherwise in memory than the pass is given it."""
        strides = {name: view.strides for block in self.blocks for name, view in block.items()}
        tensors = {name: self.weights[name].tensor for name in names}
        alone = sharing.blocks_of({name: tensor for name, tensor in tensors.items() if name not in strides}, False)
        return bool(alone) or any(tensors[name].stride() != strides[name] for name in tensors.keys() & strides.keys())

    def be_exact(self, writes_inputs: bool) -> bool:
        """True if the last trace could tell layouts apart, and was not given the exact ones."""
        was_exact = self.is_exact
        self.is_exact |= self.reads_layouts or writes_inputs
        return self.is_exact and not was_exact and self.given.layouts[0] != self.given.layouts[1]

    def state_names(self) -> dict[int, str]:
        return {id(weight.tensor): name for name, weight in self.weights.items()}

    def own_tensors(self) -> dict[int, Tensor]:
        """By the `id` of each stand-in that has outlived the last trace, the weight that it stood for."""
        alive = {name: tensor for name, ref in self._stand_ins.items() if (tensor := ref()) is not None}
        return {id(t): self.weights[name].tensor for name, t in alive.items() if name in self.weights}

    @contextlib.contextmanager
    def on_host(self) -> Iterator[None]:
        """Around a call to the host. Unlike the pass, that runs again on every micro-batch."""
        with self.snapshot.excusing() if self.snapshot else contextlib.nullcontext(), holding_prints(None):
            yield

    def __call__(self, state: Tensors, inputs: Tensors) -> Result:
        given, recorder = self.given, current_recorder()
        input_blocks = given.layouts[self.is_exact or not recorder]
        weights, views = (
            Arranged({name: state[name] for name in self.weights}, self.blocks),
            Arranged(inputs, input_blocks),
        )
        with torch.set_grad_enabled(self.grad_enabled):
            stand_ins = self._stand_in(state, weights.views)
            tensors = {name: self._input(name, view) for name, view in views.views.items()}
            own = {name: weight.tensor for name, weight in self.weights.items()}
            replacements = {id(own[name]): tensor for name, tensor in stand_ins.items()}
            if recorder:
                recorder.aliases = replacements
            arguments = given.arguments.with_tensors(tensors.values(), set(map(id, self.objects)))
            around = given.ways.begin(self, arguments, stand_ins, list(tensors.values()))
            observer = Observer(around, replacements, bool(self.blocks or input_blocks), self.shortcuts, self.on_use)
            before = Snapshot({"": arguments.named()}, code=False) if self._is_nested else None
            with around.forward(), self._modes(), self._standing_in(stand_ins, observer):
                returned = around.returned(arguments.call(self.module))
            outputs = [replacements.get(id(tensor), tensor) for tensor in tensors_in(returned)]
            result = around.finish(outputs)
        self.reads_layouts |= observer.depends_on_layouts()
        self.result, self.result_count = without_values(returned), len(outputs)
        results = {f"{RESULT}{index}": tensor for index, tensor in enumerate(outputs)} | self._rebound(before)
        assigned = self._assigned(own, stand_ins, state, replacements)

        @contextlib.contextmanager
        def during_backward() -> Iterator[None]:
            """Checkpointed submodules run again in the backward pass, and must find the same weights."""
            with around.backward(), self._standing_in(stand_ins, observer):
                yield
            assigned.update(self._assigned(own, stand_ins, state, replacements))

        def finish() -> Tensors:
            for name, tensor in stand_ins.items():
                is_own = name in self.weights and own[name].grad_fn is None
                if is_own and (value := weights.moved(name, tensor)) is not None:
                    assigned.setdefault(name, value)
            changed = {name: views.moved(name, tensor) for name, tensor in tensors.items()}
            weights.write_back()
            views.write_back()
            return {
                CHANGED + name: value
                for name, value in changed.items()
                if value is not None and TensorSpec.of(value) == TensorSpec.of(inputs[name])
            }

        # A result that is a weight must not follow it when that gets its own memory back.
        results = {name: tensor.detach() for name, tensor in results.items()}
        # An `autograd.Function` may be handed the weight itself, from a list.
        leaves = {name: [tensor, own[name]] for name, tensor in stand_ins.items()}
        return dataclasses.replace(
            result,
            outputs=results | result.outputs,
            state=assigned,
            leaves=leaves,
            during_backward=during_backward,
            finish=finish,
        )

    def _stand_in(self, state: Tensors, views: Tensors) -> Tensors:
        trained = [name for name in self.weights if state[name].requires_grad]
        stand_ins = for_weights(self.weights, views, trained, self.grad_enabled)
        if is_tracing():
            self._stand_ins = {name: weakref.ref(tensor) for name, tensor in stand_ins.items()}
            return stand_ins
        # A pass that runs as Python may hold on to a weight, and use it in the next.
        copied = {name for block in self.blocks for name in block}
        for name in set(trained) - copied:
            stand_ins[name] = self._lasting.setdefault((name, state[name].data_ptr()), stand_ins[name])
            stand_ins[name].grad = None
        return stand_ins

    def _input(self, name: str, view: Tensor) -> Tensor:
        tensor = of_class(view, self.given.classes.get(name, Tensor))
        return tensor.requires_grad_() if name in self.given.differentiable and self.grad_enabled else tensor

    def _assigned(self, own: Tensors, stand_ins: Tensors, state: Tensors, replacements: dict[int, Any]) -> Tensors:
        """The new values of buffers that were assigned to. One that changes its shape stops being the engine's."""
        assigned, count = {}, len(self.weights)
        for name, weight in list(self.weights.items()):
            now = [table[key] for _, table, key in weight.places]
            if all(value is own[name] for value in now) and TensorSpec.of(stand_ins[name]) == TensorSpec.of(
                state[name]
            ):
                continue
            new, shares = replacements.get(id(now[0]), now[0]), any(len(b) > 1 and name in b for b in self.blocks)
            fits = isinstance(new, Tensor) and TensorSpec.of(new) == TensorSpec.of(state[name])
            fits = fits and not (self.reads_layouts and new.stride() != stand_ins[name].stride())
            if fits and not shares and all(value is now[0] for value in now):
                weight.assign(own[name])
                self.synced.add(name)
                self.given.assigned.add(name)
                assigned[name] = new.detach().clone()
            else:
                for _, table, key in weight.places if not is_tracing() else ():
                    if table[key] is own[name]:
                        table[key] = stand_ins[name].detach().clone()
                del self.weights[name]
                self.synced.discard(name)
        if len(self.weights) != count:
            self.find_blocks()
            if is_tracing():
                raise Untraceable("it assigns a tensor of another shape or layout to a buffer")
        return assigned

    def _rebound(self, before: Snapshot | None) -> Tensors:
        """What the pass has put into objects among its arguments. Plain containers are its own copies."""
        changes = before.changes() if before else []
        within = [change for change in changes if any(access is ATTRIBUTES for access, _ in change.place.path)]
        # Objects that hold no input are the caller's own.
        callers = Snapshot({"": self.objects}, code=False).objects if changes else {}
        for change in changes:
            is_lost = id(change.owner) not in callers and all(change is not other for other in within)
            if is_lost and matching(change.before, change.after):
                what = f"the forward pass replaces a tensor in its argument {change.place.label}"
                self.given.warn("rebound", "", f"{what}. That does not reach the caller: return it, or use copy_.")
        within = [change for change in within if id(change.owner) not in callers]
        self.rebound = [(change.place._replace(root=None), without_values(change.after)) for change in within]
        tensors = tensors_in([change.after for change in within])
        return {f"{REBOUND}{index}": tensor for index, tensor in enumerate(tensors)}

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        def keep(tensor: Tensor) -> Tensor:
            return snapshot(tensor) if is_tracing() else tensor.detach().clone()

        with contextlib.ExitStack() as stack:
            if self.given.autocast:
                stack.enter_context(torch.autocast("cpu", self.given.autocast))
            if self.given.overwrites_saved:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept))
            # Autocast keeps its casts of the weights until the outermost block ends, and the engine's is around this.
            stack.callback(torch.clear_autocast_cache)
            yield

    @contextlib.contextmanager
    def _standing_in(self, stand_ins: Tensors, observer: Observer) -> Iterator[None]:
        state = [*stand_ins.values(), *(weight.tensor for weight in self.weights.values())]
        with (
            standing_in(self.module, self.weights, stand_ins, self.everywhere or self.given.has_own_compiler),
            holding(state),
        ):
            if self.given.has_own_compiler:
                yield
            else:
                with uncompiled(self._meet_compiler), observer:
                    yield

    def _meet_compiler(self, backend: str) -> None:
        self.given.has_own_compiler = True
        if recorder := current_recorder():
            raise recorder.refuse(Untraceable(f"it calls torch.compile with the backend {backend}", user_line()))
