"""Records the body of a loop or a branch, together with its gradient.

The gradient comes from autograd while the body's Python code is traced, so custom `autograd.Function`s, hooks and
`no_grad` mean in a body what they mean outside. It computes the body's values again, and so keeps none.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from abele.errors import ChangesTrained, Untraceable
from abele.ir import Routine, TensorSpec, ancestors, has_effect, shows
from abele.ir.trees import Args, Kwargs, map_leaves
from abele.ops.absent import with_presence, without
from abele.torch_compat.autograd import changes_a_leaf
from abele.torch_compat.autograd_order import next_node_number, node_number
from abele.torch_compat.fake import is_fake
from abele.torch_compat.modules import is_view
from abele.trace import inline, subtrace, trace
from abele.trace.api import current_recorder

Tensors = list[torch.Tensor]


@dataclass
class Body:
    #: Reads some of `argument/i` and of `captured`. Writes `result/i`, and the captured slots that it changes.
    forward: Routine
    #: Also reads some of `grad/i`, the results' gradients. Writes `gradient/i` for those of the arguments and then
    #: of `trained` that have one. If there is no gradient to be had, this is the reason.
    backward: Routine | Exception | None
    results: list[TensorSpec]
    captured: dict[str, torch.Tensor]
    #: The outer tensors that the body uses and that need a gradient.
    trained: Tensors

    @property
    def changed(self) -> list[str]:
        return [slot for slot in self.forward.writes if slot in self.captured]

    def gradient_routine(self, given: Container[int]) -> Routine:
        """For when only these results have a gradient. It writes `present/i` where a branch decides."""
        if isinstance(self.backward, Exception):
            raise self.backward
        assert self.backward is not None
        absent = [f"grad/{index}" for index in range(len(self.results)) if index not in given]
        is_pruned = any(slot in self.backward.reads for slot in absent)
        return with_presence(without(self.backward, absent) if is_pruned else self.backward)


def local(tensors: Iterable[torch.Tensor]) -> Tensors:
    """The tensors, fit to be given to an `autograd.Function` inside a body, whose arguments no mode can see."""
    scope = _scope.get()
    return [scope.stand_in(tensor) if scope else tensor for tensor in tensors]


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """The present value of `tensor`, which later changes in place do not reach. It costs nothing at run time."""
    recorder = current_recorder()
    assert recorder
    with _scoped(None):
        return recorder.fresh(tensor)


def record_body(function: Callable[..., Sequence[torch.Tensor]], args: Sequence[torch.Tensor], name: str) -> Body:
    scope = _Scope()
    grads: Tensors = []
    specs: list[TensorSpec] = []
    wanted: list[int] = []
    failure: list[Exception] = []
    differentiable = torch.is_grad_enabled()
    needed = any(arg.requires_grad for arg in args)

    def with_gradient(*arguments: torch.Tensor) -> Tensors:
        for argument in arguments:
            scope.own(argument.requires_grad_(differentiable and argument.is_floating_point()))
        results = scope.run(function, arguments)
        specs.extend(map(TensorSpec.of, results))
        if differentiable and scope.leaks(results):
            raise Untraceable("a loop or branch passes an outer tensor straight to an autograd.Function")
        if not differentiable or not (needed or scope.outer):
            return results
        recorder = current_recorder()
        assert recorder
        grads.extend(recorder.empty(specs))
        refusal = recorder.refusal
        try:
            gradients = scope.differentiate(results, grads, arguments)
        except (RuntimeError, Untraceable) as error:  # It matters only if the backward pass comes this way.
            failure.append(error)
            recorder.refusal = refusal
            return results
        wanted.extend(gradients)
        return [*results, *gradients.values()]

    with _scoped(None):
        joint, captured = subtrace(with_gradient, args, name)
        written = [captured[slot] for slot in joint.writes if slot in captured]
        # What a body only stores takes no gradient out of it. If one was needed, the witness will miss it.
        for tensor in written:
            if tensor.requires_grad and id(tensor) not in scope.outer and not is_view(tensor):
                tensor.detach_()
        changes_trained = any(tensor.requires_grad for tensor in written)
    if differentiable and changes_trained:
        raise ChangesTrained
    grad_slots = {id(grad): f"grad/{index}" for index, grad in enumerate(grads)}
    reads = {grad_slots.get(id(captured.get(slot)), slot): node for slot, node in joint.read_nodes.items()}
    captured = {slot: tensor for slot, tensor in captured.items() if id(tensor) not in grad_slots}
    writes = joint.write_nodes
    changed = {slot: node for slot, node in writes.items() if slot in captured}

    later = {node for slot, node in reads.items() if slot.startswith("grad/")}
    for node in joint.graph.nodes:
        if any(source in later for source in node.all_input_nodes):
            later.add(node)
    effects = [node for node in joint.graph.nodes if has_effect(node)]
    forward_effects = [node for node in effects if node not in later]
    results = {f"result/{index}": writes[f"result/{index}"] for index in range(len(specs))}
    forward = _extract(joint, name, reads, results | changed, forward_effects)
    backward: Routine | Exception | None = failure[0] if failure else None
    if grads and not failure:
        gradients = {f"gradient/{index}": writes[f"result/{len(specs) + k}"] for k, index in enumerate(wanted)}
        backward = _extract(joint, f"{name}_gradient", reads, gradients, later.intersection(effects))
        if any(map(shows, ancestors(gradients.values()).intersection(forward_effects))):
            backward = Untraceable("the gradient of a loop or branch needs the result of a host call inside it")
    return Body(forward, backward, specs, captured, [tensor for tensor, _ in scope.outer.values()])


def assemble(
    function: Callable[..., Sequence[torch.Tensor]], examples: Sequence[torch.Tensor], name: str, device: torch.device
) -> Routine:
    """A routine whose reads and writes are, in order, the arguments and the results of `function`."""
    with _scoped(None), torch.no_grad():
        reads = {f"argument/{index}": TensorSpec.of(example) for index, example in enumerate(examples)}
        return trace(
            lambda slots: {f"result/{index}": result for index, result in enumerate(function(*slots.values()))},
            reads,
            name,
            device,
        )


def as_function(routine: Routine | Callable[..., Sequence[torch.Tensor]]) -> Callable[..., Sequence[torch.Tensor]]:
    """A backend may have put a function from the reads to the writes in the routine's place."""
    if not isinstance(routine, Routine):
        return routine
    return lambda *reads: list(inline(routine, dict(zip(routine.reads, reads, strict=True))).values())


def _extract(
    routine: Routine, name: str, reads: dict[str, fx.Node], writes: dict[str, fx.Node], effects: Iterable[fx.Node]
) -> Routine:
    needed = ancestors([*writes.values(), *effects])
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in routine.graph.nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in writes.values()))
    return Routine(name, graph, tuple(slot for slot, node in reads.items() if node in needed), tuple(writes))


_scope: ContextVar["_Scope | None"] = ContextVar("body_scope", default=None)


@contextmanager
def _scoped(scope: "_Scope | None") -> Iterator[None]:
    """Only one scope acts at a time, though the modes of those around it stay active."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


class _Scope(TorchFunctionMode):
    """Gives the body a leaf in place of each outer tensor, so that its autograd graph ends at its own edge."""

    def __init__(self) -> None:
        super().__init__()
        self.outer: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._leaves: set[int] = set()
        self._first = next_node_number()

    def own(self, leaf: torch.Tensor) -> torch.Tensor:
        self._leaves.add(id(leaf))
        return leaf

    def run(self, function: Callable[..., Sequence[torch.Tensor]], arguments: Sequence[torch.Tensor]) -> Tensors:
        try:
            with _scoped(self), self:
                results = function(*arguments)
            return [self.stand_in(result) for result in results]
        except RuntimeError as error:
            if changes_a_leaf(error):
                raise ChangesTrained from error
            raise

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if _scope.get() is self:
            args, kwargs = map_leaves(self.stand_in, (args, kwargs), torch.Tensor)
        return func(*args, **(kwargs or {}))

    def stand_in(self, value: torch.Tensor) -> torch.Tensor:
        if not isinstance(value, torch.Tensor) or id(value) in self._leaves:
            return value
        with _scoped(None):
            if not value.requires_grad or (value.grad_fn and node_number(value.grad_fn) >= self._first):
                return value
            if not is_fake(value):
                return value.detach()
            if id(value) not in self.outer:
                self.outer[id(value)] = (value, self.own(value.detach().requires_grad_()))
            return self.outer[id(value)][1]

    def leaks(self, results: Tensors) -> bool:
        """Whether the body's autograd graph leads outside."""
        pending, seen = [result.grad_fn for result in results], set()
        while pending:
            if (node := pending.pop()) and node not in seen:
                seen.add(node)
                leaf = getattr(node, "variable", None)
                if node_number(node) < self._first or (leaf is not None and id(leaf) not in self._leaves):
                    return True
                pending += [following for following, _ in node.next_functions]
        return False

    def differentiate(
        self, results: Tensors, grads: Tensors, arguments: Sequence[torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """The gradients that exist, by position among the arguments and then the outer tensors."""
        leaves = [*arguments, *(leaf for _, leaf in self.outer.values())]
        sources = {index: leaf for index, leaf in enumerate(leaves) if leaf.requires_grad}
        pairs = [(result, grad) for result, grad in zip(results, grads, strict=True) if result.requires_grad]
        if not pairs:
            return {}
        outputs, output_grads = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, list(sources.values()), output_grads, allow_unused=True)
        return {index: gradient for index, gradient in zip(sources, found, strict=True) if gradient is not None}
