"""Looks at what a traced step has returned and left behind, and makes the plan for doing that again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from abele.api.numbers import as_tensor
from abele.api.observer import StepObserver
from abele.api.plan import NUMBERS, Boxed, Derived, Plan
from abele.api.signature import Signature
from abele.api.world import Assumptions
from abele.capture import sharing
from abele.capture.numbers import is_number
from abele.capture.places import ABSENT, Change, Snapshot
from abele.capture.stand_ins import Arranged
from abele.capture.structure import Opaque, leaves_of, swapped, tensors_in, without_values
from abele.errors import Untraceable
from abele.ir import Routine, Tensors, TensorSpec
from abele.ir.memory import View
from abele.ir.step import INPUT, OUTPUT
from abele.passes.split import SEED, SLOPE, split
from abele.torch_compat.autograd import nodes_behind
from abele.torch_compat.autograd_order import node_number
from abele.torch_compat.checks import role_of
from abele.torch_compat.fake import is_fake, storage_id
from abele.trace.escapes import LEFT
from abele.trace.in_order import layouts_of
from abele.trace.recorder import Recorder


@dataclass(eq=False)
class Root:
    """A tensor that is there before the step."""

    name: str
    tensor: Tensor
    is_input: bool
    #: The root whose gradient it is.
    owner: "Root | None"
    slot: str = ""


#: A root, the slot of an output, or a position among what is derived.
_Source = Root | str | int


class Findings:
    def __init__(self, roots: list[Root], objects: dict[int, object]) -> None:
        """`objects` are those that the step can reach, by `id`."""
        self._roots, self._objects = roots, objects
        self._derived: list[tuple[_Source, View | None]] = []
        self._gradients: dict[Root, _Source | None] = {}
        self._moved: dict[Root, _Source] = {}
        self._switched: dict[Root, bool] = {}
        self._touched: set[Root] = set()
        self._asked: set[Root] = set()
        self._differentiable: list[str] = []
        self._turned: dict[str, list[int]] = {}
        self._early: set[fx.Node] = set()

    def begin(self, recorder: Recorder, stand_ins: Tensors, aliases: dict[int, Tensor], observer: StepObserver) -> None:
        self._recorder, self._aliases, self._observer = recorder, aliases, observer
        self._stand_ins = {root: stand_ins[root.name] for root in self._roots}
        self._before = {root: _traits(tensor) for root, tensor in self._stand_ins.items()}
        self._sources: dict[int, _Source] = {id(tensor): root for root, tensor in self._stand_ins.items()}
        self._memories: dict[int, tuple[Tensor, _Source]] = {}
        self._outputs: Tensors = {}

    def let_go(self) -> None:
        del self._recorder, self._aliases, self._observer, self._stand_ins, self._before, self._memories, self._outputs

    # Within the trace

    def results(self, returned: object, changes: list[Change], arranged: Arranged) -> Tensors:
        """The outputs of the routine."""
        observer, self._has_backward = self._observer, bool(self._recorder.differentiated)
        self._drops_late = observer.drops_gradients_late
        self._places = [change.place for change in changes]
        for root, tensor in self._stand_ins.items():
            self._touched.update([root] * (id(tensor) in observer.touched))
            self._asked.update([root] * (id(tensor) in observer.asked_for_gradient))
            if (value := arranged.moved(root.name, tensor)) is not None:
                self._moved[root] = self._output(value)
            self._memories.setdefault(storage_id(tensor), (tensor, root))
        boxed = swapped(
            (returned, [change.after for change in changes]), lambda x: Boxed(as_tensor(x)) if is_number(x) else x
        )
        numbers: set[int] = set()
        swapped(boxed, lambda x: numbers.add(id(x.tensor)) or x if type(x) is Boxed else x)  # type: ignore[func-returns-value]
        self._leaves = []
        for tensor in sorted(tensors_in(boxed, self._objects), key=Tensor.numel, reverse=True):
            if id(tensor) not in numbers:  # A tensor comes before the views of its parts.
                self._source(tensor)
        for leaf in leaves_of(boxed, self._objects):
            if isinstance(leaf, Tensor) and not isinstance(leaf, Opaque):
                self._leaves.append(
                    self._derive(self._output(leaf), None) if id(leaf) in numbers else self._source(leaf)
                )
            elif leaf is not ABSENT and (issubclass(type(leaf), Opaque) or not isinstance(leaf, Hashable)):
                raise Untraceable(f"it makes a {type(leaf).__name__}, which is no tensor or number")
        self._template = without_values(boxed, self._objects)
        self._whole = _reached(boxed, self._objects)
        for root, tensor in self._stand_ins.items():
            self._compare(root, tensor)
        return dict(self._outputs)

    def _compare(self, root: Root, tensor: Tensor) -> None:
        (required, gradient, *rest), (requires, now, *others) = self._before[root], _traits(tensor)
        if any(
            len(a) != len(b) or any(x is not y for x, y in zip(a, b, strict=True))
            for a, b in zip(rest, others, strict=True)
        ):
            raise Untraceable(f"it gives {root.name} a hook, an attribute or a graph")
        if requires != required:
            self._switched[root] = requires
        if now is not gradient:
            if not root.tensor.is_leaf or (now is not None and now.requires_grad):
                raise Untraceable("its backward pass leads into a graph from before the call, or leaves one")
            self._gradients[root] = None if now is None else self._source(now)

    def _source(self, tensor: Tensor) -> _Source:
        tensor = self._aliases.get(id(tensor), tensor)
        if not is_fake(tensor):
            raise Untraceable("it hands on a tensor that no trace can follow")
        if id(tensor) not in self._sources:
            self._sources[id(tensor)] = self._new_source(tensor)
        if isinstance(source := self._sources[id(tensor)], Root):
            self._touched.add(source)
        return source

    def _new_source(self, tensor: Tensor) -> _Source:
        if tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad):
            raise Untraceable("it hands on a tensor of its own that is to get a gradient")
        spent = self._recorder.differentiated
        is_live = tensor.requires_grad and not any(
            spent.get(node_number(n)) for n in nodes_behind(tensor) if n.next_functions
        )
        base, source = self._memories.get(storage_id(tensor), (None, 0))
        if (
            base is not None
            and not is_live
            and base.dtype == tensor.dtype
            and not (tensor.is_conj() or tensor.is_neg())
        ):
            self._touched.update([source] if isinstance(source, Root) else [])
            offset = tensor.storage_offset() - base.storage_offset()
            return self._derive(source, View(tuple(tensor.shape), tensor.stride(), offset))  # type: ignore[arg-type]
        slot = self._output(tensor)
        self._differentiable += [slot] * is_live
        if self._outputs[slot].is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            self._memories.setdefault(storage_id(tensor), (tensor, slot))
        return slot

    def _output(self, tensor: Tensor) -> str:
        """One whose axes lie in another order is stored in that order, and so has eager PyTorch's strides."""
        slot, order = f"{OUTPUT}{len(self._outputs)}", layouts_of(tensor)[0]
        if not tensor.is_contiguous() and (turned := tensor.permute(order)).is_contiguous():
            tensor, self._turned[slot] = turned, order
        self._outputs[slot] = tensor
        return slot

    def _derive(self, source: _Source, view: View | None) -> int:
        self._derived.append((source, view))
        return len(self._derived) - 1

    @property
    def has_graph(self) -> bool:
        return bool(self._differentiable)

    def slopes(self) -> Tensors:
        """Trace the backward pass that autograd may ask for later."""
        recorder, results, seeds = self._recorder, [self._outputs[slot] for slot in self._differentiable], []
        self._early = set(recorder.frame.graph.nodes)
        for slot, result in zip(self._differentiable, results, strict=True):
            seeds.append(recorder.empty(TensorSpec.of(result)))
            recorder.frame.read(SEED + slot, seeds[-1])
        sources = {root: tensor for root, tensor in self._stand_ins.items() if tensor.is_leaf}
        for tensor in sources.values():
            tensor.grad = None
            for hooks in filter(None, role_of(tensor)[1:]):  # Autograd will call those of the real tensor.
                hooks.clear()
        before = list(map(recorder.node, self._stand_ins.values()))
        torch.autograd.backward(results, seeds)
        if list(map(recorder.node, self._stand_ins.values())) != before:
            raise Untraceable("its backward pass changes a tensor in place")
        slopes = {root: gradient for root, tensor in sources.items() if (gradient := tensor.grad) is not None}
        self._touched.update(slopes)
        return {SLOPE + root.name: gradient for root, gradient in slopes.items()}

    # After it

    def used(self, routine: Routine) -> dict[str, Root]:
        reads, changed = routine.read_nodes, {*routine.writes}
        known = {*self._touched, *self._asked, *self._gradients, *self._moved, *self._switched}
        used = {r for r in self._roots if r.is_input or r in known or r.slot in changed or reads[r.slot].users}
        used |= {root.owner for root in used if root.owner}
        return {root.name: root for root in self._roots if root in used}

    def plan(self, routine: Routine, signature: Signature, assumptions: Assumptions, modes: Callable[[], bool]) -> Plan:
        routine.set_writes({slot: node for slot, node in routine.write_nodes.items() if not slot.startswith(LEFT)})
        roots, backward, writes = list(self.used(routine).values()), None, routine.write_nodes
        written = {root: f"{OUTPUT}changed/{root.name}" for root in roots if root.slot in writes}
        copied = {root.slot: slot for root, slot in written.items() if root.slot.startswith(INPUT)}
        routine.writes = tuple(copied.get(slot, slot) for slot in routine.writes)
        routine.drop_reads(routine.reads)
        if self._differentiable:
            routine, backward = split(routine, self._early, {NUMBERS, *(root.slot for root in written)})
        outputs = [slot for slot in routine.writes if slot.startswith(OUTPUT)]
        at: dict[object, int] = {each: i for i, each in enumerate([*roots, *outputs, *range(len(self._derived))])}
        others = {root.slot: root.tensor for root in roots if not root.is_input}
        if written and any(not sharing.is_uniform(others, group) for group in sharing.overlapping(others)):
            raise Untraceable("tensors of different dtypes share memory")
        leaves = [root for root in roots if root.tensor.is_leaf and not root.owner]
        trained = {
            root for root in leaves if self._has_backward and (root.tensor.requires_grad or root in self._switched)
        }
        watched = trained | self._asked | self._gradients.keys() | {root.owner for root in roots}
        return Plan(
            signature,
            assumptions,
            modes,
            routine,
            slots=[root.slot for root in roots],
            outputs=outputs,
            world=[root.tensor for root in roots if not (root.is_input or root.owner)],
            watched=[at[root] for root in leaves if root in watched],
            with_gradients=[at[root.owner] for root in roots if root.owner],
            blocks=sharing.blocks_of(others, True, True),
            turned={at[slot]: order for slot, order in self._turned.items()},
            derived=[Derived(at[source], view) for source, view in self._derived],
            template=self._template,
            leaves=[at[source] for source in self._leaves],
            whole=self._whole,
            places=self._places,
            gradients={at[root]: None if new is None else at[new] for root, new in self._gradients.items()},
            moved={at[root]: at[source] for root, source in self._moved.items()},
            switched={at[root]: flag for root, flag in self._switched.items()},
            written={at[root]: at.get(slot) for root, slot in written.items()},
            has_backward_within=self._has_backward,
            reuses_gradients=not self._drops_late,
            backward=backward,
            differentiable=[at[slot] for slot in self._differentiable],
            sources=[at[root] for root in roots if backward and SLOPE + root.name in backward.writes],
        )


def _traits(tensor: Tensor) -> tuple[Any, ...]:
    """What a step may change of a tensor apart from its value. After two single values come lists of objects."""
    hooks = [hook for table in role_of(tensor)[1:] for hook in (table or {}).values()]
    own = [value for name, value in vars(tensor).items() if not name.startswith("_")]
    return tensor.requires_grad, tensor.grad if tensor.is_leaf else None, hooks, own, [tensor.grad_fn]


def _reached(value: object, objects: dict[int, object]) -> dict[int, object]:
    return {key: objects[key] for key in Snapshot({"": value}, code=False).objects if key in objects}
