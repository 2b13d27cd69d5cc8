"""A user's module as the engine's `forward(state, inputs)`."""

import contextlib
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from abele.errors import Untraceable
from abele.frontends.poptorch import context, static_caches
from abele.frontends.poptorch.arguments import Arguments
from abele.frontends.poptorch.blocks import Placement
from abele.frontends.poptorch.capture import leniency, sharing
from abele.frontends.poptorch.capture.observer import Observer
from abele.frontends.poptorch.capture.places import ATTRIBUTES, Place, Snapshot
from abele.frontends.poptorch.capture.stand_ins import Arranged, for_weights, of_class
from abele.frontends.poptorch.losses import Losses
from abele.frontends.poptorch.names import TensorNames, input_name, module_scopes
from abele.frontends.poptorch.ops_annotations import check_overlap
from abele.frontends.poptorch.options import Options
from abele.frontends.poptorch.structure import hollow, matching, tensors_in
from abele.frontends.poptorch.weights import Weight, standing_in
from abele.ir import REBOUND, Result, Tensors, TensorSpec
from abele.ir.memory import Block
from abele.ops.updates import holding
from abele.sdk.names import GRADIENT
from abele.torch_compat.modules import unchecked_distributions
from abele.trace import is_tracing
from abele.trace.api import current_recorder

RESULT = "result/"
_DROPPED = (
    "this arithmetic on a loss is not trained. As on an IPU, training minimises what the last loss function gave. "
    "To train the final value, pass it through poptorch.identity_loss."
)

_before_compiling: OrderedDict[int, Callable[[], Any]] = OrderedDict()
_after_compiling: OrderedDict[int, Callable[[], Any]] = OrderedDict()


def registerPreCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """Call `hook` before any model is traced, until `remove()` is called on the returned handle."""
    return _register(_before_compiling, hook, "Pre")


def registerPostCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """Call `hook` after any model is traced, until `remove()` is called on the returned handle."""
    return _register(_after_compiling, hook, "Post")


def _register(hooks: OrderedDict[int, Callable[[], Any]], hook: Callable[[], Any], when: str) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"{when}-compile hook must be callable, and {hook!r} is not.")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


@contextlib.contextmanager
def compile_hooks() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hook in reversed(_after_compiling.values()):
            stack.callback(hook)
        for hook in list(_before_compiling.values()):
            hook()
        yield


class Capture:
    """Runs the module on the engine's tensors: once if it can be traced, or else for every micro-batch."""

    def __init__(
        self,
        module: torch.nn.Module,
        weights: dict[str, Weight],
        arguments: Arguments,
        options: Options,
        training: bool,
        anchors: list[str],
        grouped: Collection[str],
    ) -> None:
        """`grouped` are the weights that have a row for each group of replicas."""
        self.module, self.weights, self.arguments = module, weights, arguments
        self.options, self.training, self.anchors, self.grouped = options, training, anchors, grouped
        #: The arguments, and parts of them, that are passed as they are.
        self.objects, self._is_nested = arguments.objects(), arguments.is_nested()
        self.has_caches = bool(static_caches.passed(arguments))
        self._wants_grad = training or torch.is_grad_enabled()
        #: While it is traced, the record of what it can reach.
        self.snapshot: Snapshot | None = None
        #: What the module last returned. Only its structure matters.
        self.result: Any = None
        self.result_count = 0
        #: The places within the arguments that it assigned to, and likewise with what.
        self.rebound: list[tuple[Place, Any]] = []
        #: The names of the pass's tensors, once one pass has finished.
        self.names: list[str] | None = None
        #: The state that the host owns between calls, and sees each change of.
        self.synced: set[str] = set()
        #: How the caller's inputs lie in memory: roughly, which is right for any layout unless the pass can tell,
        #: and exactly.
        self.layouts: tuple[list[Block], list[Block]] = ([], [])
        self.classes: dict[str, type[torch.Tensor]] = {}
        self.device = torch.device("cpu")
        #: Whether the pass changes in place a tensor that a gradient needs, which therefore has to be kept.
        self.overwrites_saved = False
        self._warned: set[str] = set()
        self.start_over(dict(weights))

    def start_over(self, weights: dict[str, Weight], keep_synced: bool = False) -> None:
        """Forget what traces have shown."""
        self.weights.clear()
        self.weights |= weights
        self.synced &= {name for name in weights if keep_synced and weights[name].kind == "Tensor"}
        self.blocks: list[Block] = []
        self.grad_enabled = self._wants_grad
        #: Whether the pass can tell layouts apart, and whether it has been given the exact ones.
        self.reads_layouts = self.is_exact = False
        #: Whether it hands work to other threads.
        self.everywhere = False
        self._stand_ins: dict[str, weakref.ref[torch.Tensor]] = {}
        self._lasting: dict[tuple[str, int], torch.Tensor] = {}

    def find_blocks(self) -> None:
        tensors = {name: weight.tensor for name, weight in self.weights.items() if name not in self.grouped}
        self.blocks = sharing.blocks_of(tensors)

    def be_exact(self, writes_inputs: bool) -> bool:
        """True if the last trace could tell layouts apart, and was not given the exact ones."""
        was_exact = self.is_exact
        self.is_exact |= self.reads_layouts or writes_inputs
        return self.is_exact and not was_exact and self.layouts[0] != self.layouts[1]

    def state_names(self) -> dict[int, str]:
        return {id(weight.tensor): name for name, weight in self.weights.items()}

    def own_tensors(self) -> dict[int, torch.Tensor]:
        """By the `id` of each stand-in that has outlived the last trace, the weight that it stood for."""
        alive = {name: tensor for name, ref in self._stand_ins.items() if (tensor := ref()) is not None}
        return {id(t): self.weights[name].tensor for name, t in alive.items() if name in self.weights}

    def warn(self, kind: str, line: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"{line}: {text}" if line else text[0].upper() + text[1:], stacklevel=2)

    def __call__(self, state: Tensors, inputs: Tensors) -> Result:
        first, options, recorder = self.names is None, self.options, current_recorder()
        names = TensorNames(self.anchors, self.training) if first or self.anchors else None
        input_blocks = self.layouts[self.is_exact or not recorder]
        arranged = Arranged({name: state[name] for name in self.weights}, self.blocks), Arranged(inputs, input_blocks)
        with torch.set_grad_enabled(self.grad_enabled):
            stand_ins = self._stand_in(state, arranged[0].views)
            given = [self._input(input_name(index), arranged[1].views, names) for index in range(len(inputs))]
            for name, tensor in stand_ins.items() if names else ():
                names.add(name, tensor)  # type: ignore[union-attr]
            own = {name: weight.tensor for name, weight in self.weights.items()}
            replacements = {id(own[name]): tensor for name, tensor in stand_ins.items()}
            if recorder:
                recorder.aliases = replacements
            this = context.Pass(options, self.training, given)
            this.notes["losses"] = losses = Losses()
            if self.snapshot:
                this.on_host = self.snapshot.excusing
            device = recorder.device if recorder else self.device
            observer = Observer(this, replacements, names, device, bool(self.blocks or input_blocks))
            arguments = self.arguments.with_tensors(given, set(map(id, self.objects)))
            before = Snapshot({"": arguments.named()}, code=False) if self._is_nested else None
            with self._surroundings(this, stand_ins, names, first), observer:
                result = arguments.call(self.module)
            observer.finish()
            result = static_caches.without(result, static_caches.passed(arguments) if self.has_caches else {})
            outputs = tensors_in(result)
            check_overlap(this, outputs)
            loss = losses.final(outputs) if self.training else None
        if first:
            Placement.of(this).check(options, self.training)
            if loss is not None and (line := losses.dropped(loss, outputs)):
                self.warn("loss", line, _DROPPED)
        self.reads_layouts |= observer.depends_on_layouts()
        self.result, self.result_count = hollow(result), len(outputs)
        returned = {f"{RESULT}{index}": tensor for index, tensor in enumerate(outputs)} | self._rebound(before)
        assigned = self._assigned(own, stand_ins, state, replacements)
        for views in arranged:
            views.write_back()

        @contextlib.contextmanager
        def during_backward() -> Iterator[None]:
            """Checkpointed submodules run again in the backward pass, and must find the same weights."""
            with self._on_device(this, stand_ins):
                yield
            self._assigned(own, stand_ins, state, replacements)
            arranged[0].write_back()

        # An `autograd.Function` may be handed the weight itself, from a list.
        leaves = {name: [tensor, own[name]] for name, tensor in stand_ins.items()}
        if names is not None:
            names.check()
            self.names, returned = names.all, returned | names.values
        return Result(returned, loss, names.gradients if names else {}, assigned, leaves, (), during_backward)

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
        return stand_ins

    def _input(self, name: str, inputs: Tensors, names: TensorNames | None) -> torch.Tensor:
        tensor = of_class(inputs[name], self.classes.get(name, torch.Tensor))
        if GRADIENT + name in self.anchors and tensor.is_floating_point():
            tensor.requires_grad_()
        if names:
            names.add(name, tensor)
        return tensor

    def _assigned(self, own: Tensors, stand_ins: Tensors, state: Tensors, replacements: dict[int, Any]) -> Tensors:
        """The new values of buffers that were assigned to. One that changes its shape stops being the engine's."""
        assigned, count = {}, len(self.weights)
        for name, weight in list(self.weights.items()):
            now = [table[key] for _, table, key in weight.places]
            resized = stand_ins[name].shape != state[name].shape and not is_tracing()
            if all(value is own[name] for value in now) and not resized:
                continue
            new, shares = replacements.get(id(now[0]), now[0]), any(len(b) > 1 and name in b for b in self.blocks)
            fits = isinstance(new, torch.Tensor) and TensorSpec.of(new) == TensorSpec.of(state[name])
            if fits and not shares and all(value is now[0] for value in now):
                weight.assign(own[name])
                self.synced.add(name)
                assigned[name] = new.detach().clone()
            else:
                for _, table, key in weight.places if not is_tracing() else ():
                    if table[key] is own[name]:
                        table[key] = stand_ins[name].detach().clone()
                del self.weights[name]
        if len(self.weights) != count:
            self.find_blocks()
            if is_tracing():
                raise Untraceable("it assigns a tensor of another shape to a buffer")
        return assigned

    def _rebound(self, before: Snapshot | None) -> Tensors:
        """What the pass has put into objects among its arguments. Plain containers are its own, as on an IPU."""
        changes = before.changes() if before else []
        within = [change for change in changes if any(access is ATTRIBUTES for access, _ in change.place.path)]
        # Objects that hold no input are the caller's own.
        callers = Snapshot({"": self.objects}, code=False).objects if changes else {}
        for change in changes:
            is_lost = id(change.owner) not in callers and all(change is not other for other in within)
            if is_lost and matching(change.before, change.after):
                what = f"the forward pass replaces a tensor in its argument {change.place.label}. As on an IPU"
                self.warn("rebound", "", f"{what}, that does not reach the caller: return it, or use copy_.")
        within = [change for change in within if id(change.owner) not in callers]
        self.rebound = [(change.place._replace(root=None), hollow(change.after)) for change in within]
        tensors = tensors_in([change.after for change in within])
        return {f"{REBOUND}{index}": tensor for index, tensor in enumerate(tensors)}

    @contextlib.contextmanager
    def _on_device(self, this: context.Pass, stand_ins: Tensors) -> Iterator[None]:
        swapped = standing_in(self.module, self.weights, stand_ins, self.everywhere)
        with context.running(this), unchecked_distributions(), swapped, contextlib.ExitStack() as stack:
            stack.enter_context(holding([*stand_ins.values(), *(weight.tensor for weight in self.weights.values())]))
            for surrounding in context.surroundings:
                stack.enter_context(surrounding())
            yield

    @contextlib.contextmanager
    def _surroundings(
        self, this: context.Pass, stand_ins: Tensors, names: TensorNames | None, first: bool
    ) -> Iterator[None]:
        options = self.options
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._on_device(this, stand_ins))
            stack.enter_context(leniency.recurrent_layers_of_any_dtype(self.module))
            if names and options._module_namescope_enabled:
                stack.enter_context(module_scopes(dict(self.module.named_modules()), this.scopes))
            if self.overwrites_saved:
                stack.enter_context(leniency.keeping_saved_values())
            if first:
                options._execution_strategy.onStartTracing()
                stack.callback(options._execution_strategy.onEndTracing)
            yield
