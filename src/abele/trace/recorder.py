"""The dispatch mode that writes each ATen call into a graph."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from abele.errors import NeedsValue, Untraceable
from abele.ir import RANDOM_KEY, Primitive, TensorSpec, ancestors, constant, interpret
from abele.ir.routine import Specs
from abele.ir.trees import Args, Kwargs, leaves, map_leaves
from abele.torch_compat.autograd_order import frees_the_graph, next_node_number, running_node_number
from abele.torch_compat.fake import is_fake, lacks_shape_rule, reads_memory, shapes_by_values, storage_id
from abele.torch_compat.generator import is_marked
from abele.torch_compat.modes import DispatchMode, no_function_modes, no_modes
from abele.torch_compat.schemas import (
    OpOverload,
    named_arguments,
    pure_form,
    written_arguments,
)
from abele.trace import grouped, guards  # noqa: F401
from abele.trace.draws import is_random, next_site
from abele.trace.escapes import Surroundings
from abele.trace.examples import Examples
from abele.trace.frame import Frame, spec_tree
from abele.trace.in_order import coin_flips, drawn, layouts_of
from abele.trace.interrupts import allow_interrupt
from abele.trace.lines import user_line
from abele.trace.memory import Layout, Storage, on_copies
from abele.trace.placement import as_on_host
from abele.trace.random import seeded
from abele.trace.rewrites import FILLS, REWRITES

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
#: These only give memory another layout, and `Frame.node` reads any layout when it is first used.
_LAYOUTS = (aten.as_strided.default, aten.set_.source_Tensor)
#: The ops that give Python a value, each with what makes a tensor of that.
_READINGS: dict[OpOverload, Callable[..., torch.Tensor]] = {
    aten._local_scalar_dense.default: lambda x: x,
    aten.is_nonzero.default: lambda x: x.bool(),
    aten.equal.default: lambda x, y: (x == y).all() if x.shape == y.shape else torch.tensor(False),
    aten.allclose.default: lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
_MOST_GUARDS = 1000


def _map_tensors(function: Callable[[torch.Tensor], object], value: object) -> Any:
    return map_leaves(function, value, torch.Tensor)


def _tensors(value: object) -> list[torch.Tensor]:
    return leaves(value, torch.Tensor)


def _is_random(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    if (draws := is_random(op, args, kwargs)) and named_arguments(op, args, kwargs).get("generator") is not None:
        raise Untraceable("it draws from a torch.Generator of its own")
    return draws


class Recorder(DispatchMode):
    """Runs above torch's fake tensors, which work out each result's shape."""

    def __init__(self, device: torch.device, surroundings: Surroundings) -> None:
        super().__init__()
        self.device, self.surroundings, self.in_order = device, surroundings, surroundings.in_order
        self.frames: list[Frame] = []
        self.all_frames: list[Frame] = []
        self.key: torch.Tensor | None = None
        #: The stand-ins for real tensors that are slots, by the real one's `id`.
        self.aliases: dict[int, torch.Tensor] = {}
        #: The other real tensors that were used, and every stand-in.
        self.constants: list[tuple[torch.Tensor, Storage]] = []
        self.made: list[weakref.ref[torch.Tensor]] = []
        self._values: dict[fx.Node, torch.Tensor] = {}
        self._examples = Examples(self._example_of_slot, surroundings.run)
        #: An error that only a trace raises. It counts even if a handler of the user's has swallowed it.
        self.refusal: Exception | None = None
        self._lines: dict[int | None, str] = {}
        #: By number, the autograd nodes that have run, and whether each has given up what it had saved.
        self.differentiated: dict[int, bool] = {}
        self._draws: dict[int, fx.Node] = {}
        self._silent = False
        self.open_frame()

    def open_frame(self) -> Frame:
        self.frames.append(Frame(bool(self.frames), self._line))
        self.all_frames.append(self.frame)
        return self.frame

    def _line(self) -> str:
        """The user's line. For an op of the backward pass, that is the line of the op that it differentiates."""
        if (number := running_node_number()) is not None:
            self.differentiated[number] = frees_the_graph()
        line = self._lines.get(number) or user_line()
        self._lines.setdefault(next_node_number() - 1, line)
        return line

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        try:
            with no_function_modes():
                result = op(*args, **kwargs) if self._silent else self._dispatch(op, args, kwargs)
        except Untraceable as error:
            error.line = error.line or self._line()
            raise self.refuse(error) from None
        self.made += map(weakref.ref, _tensors(result))
        return result

    def refuse(self, error: Exception) -> Exception:
        self.refusal = self.refusal or error
        return error

    def _dispatch(self, op: OpOverload, given: Sequence[Any], kwargs: Kwargs) -> Any:
        allow_interrupt()
        kwargs = as_on_host(kwargs) if "device" in kwargs else kwargs
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and not is_fake(given[0]):
            return self.as_constant(given[0])
        args, kwargs = _map_tensors(self.fake, (given, kwargs))
        if self.in_order and torch.Tag.nondeterministic_seeded in op.tags:
            if op is aten.bernoulli_.float and _is_random(op, args, kwargs):
                return self._flip_coins(*args)
        elif op in REWRITES:
            with self:
                result = REWRITES[op](self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if op in _READINGS and self.surroundings.example and not all(self.value(t) is not None for t in _tensors(args)):
            with self:
                return self.read(_READINGS[op](*args, **kwargs).reshape(()))
        if op in _LAYOUTS or torch.Tag.inplace_view in op.tags:
            return self._change_layout(op, args, kwargs)
        if written_arguments(op):
            return self._mutate(op, args, kwargs)
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            if not reads_memory(error):
                raise
            return self._evaluate(op, args, kwargs, error)
        if any(tensor.layout != torch.strided for tensor in _tensors(result)):
            raise Untraceable("it uses a sparse tensor")
        if _tensors(result) or (result is None and _tensors((args, kwargs))):
            self.frame.bind(result, self._node(op, args, kwargs, result))
        return result

    def _node(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> fx.Node:
        spec, emit = spec_tree(result), self.frame.emit
        if op.overloadpacket in FILLS:
            value = FILLS[op.overloadpacket](*args)
            return emit(aten.full.default, spec, list(spec.shape), value, dtype=spec.dtype, device=result.device)
        if op in _RESHAPES:
            return emit(aten.reshape.default, spec, self.node(args[0]), list(spec.shape))
        if op in (aten.alias.default, aten.detach.default) or (op.overloadpacket is aten.to and result is args[0]):
            return self.node(args[0])
        return self._emit_call(op, _is_random(op, args, kwargs), spec, args, kwargs)

    def _emit_call(
        self, target: Callable[..., object], random: bool, spec: Specs, args: Args, kwargs: Kwargs
    ) -> fx.Node:
        if random and self.in_order:
            return self._draw(drawn, spec, (layouts_of(args), target, *args), kwargs)
        if random:
            target, args = seeded, (self.random_key(), self.new_site(), target, *args)
        args, kwargs = _map_tensors(self.node, (args, kwargs))
        return self.frame.emit(target, spec, *args, **kwargs)

    def _draw(self, target: Primitive, spec: Specs, args: Args, kwargs: Kwargs) -> fx.Node:
        """A checkpoint rewinds the generator to draw the same numbers again."""
        if (site := self.new_site()) not in self._draws:
            self._draws[site] = self._emit_call(target, False, spec, args, kwargs)
        elif running_node_number() is None or (spec and self._draws[site].meta["spec"] != spec):
            raise Untraceable("it rewinds torch's generator")
        return self._draws[site]

    def _flip_coins(self, target: torch.Tensor, chance: float = 0.5) -> torch.Tensor:
        flips = self.empty(spec := TensorSpec(tuple(target.shape), torch.bool))
        self.frame.bind(flips, self._draw(coin_flips, spec, (list(spec.shape), *layouts_of(target), chance), {}))
        with self:
            return target.copy_(flips)

    def _change_layout(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        before = [self.node(tensor) for tensor in _tensors(args)]
        size = args[0].untyped_storage().nbytes()
        result = op(*args, **kwargs)
        if op.overloadpacket in (aten.resize_, aten.resize_as_) and result.untyped_storage().nbytes() != size:
            if before[0].meta["spec"].numel:
                raise Untraceable("it grows a tensor in place")
            self.frame.write(result, self._node(aten.zeros.default, (), {}, result))
        elif self.frame.nested:
            self.frame.bind(result, self.frame.storages[storage_id(result)].read(Layout.of(result), self.frame.emit))
        return result

    def _mutate(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        pure = pure_form(op)
        if pure is not None and isinstance(args[0], torch.Tensor):
            target, value = args[0], self._dispatch(pure, args, kwargs)
            if value.shape != target.shape:
                raise RuntimeError(
                    f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(value.shape)}"
                )
            if not torch.can_cast(value.dtype, target.dtype):
                raise RuntimeError(f"result type {value.dtype} can't be cast to the desired output type {target.dtype}")
            with self:
                return self.assign(target, value.to(target.dtype))
        arguments = named_arguments(op, args, kwargs)
        changed = _tensors([arguments[name] for name in written_arguments(op)])
        if any(
            name not in kwargs and not t.numel() for name in written_arguments(op) for t in _tensors(arguments[name])
        ):
            raise Untraceable(f"{op} is given an empty tensor to fill")
        call = self._emit_call(on_copies, _is_random(op, args, kwargs), [], (op, *args), kwargs)
        result = op(*args, **kwargs)
        specs = call.meta["spec"] = spec_tree([result, *changed])
        for position, tensor in enumerate(changed, 1):
            self.frame.write(tensor, self.frame.emit(operator.getitem, specs[position], call, position))
        if any(all(tensor is not other for other in changed) for tensor in _tensors(result)):
            self.frame.bind(result, self.frame.emit(operator.getitem, specs[0], call, 0))
        return result

    def _evaluate(self, op: OpOverload, args: Args, kwargs: Kwargs, error: Exception) -> object:
        """Run an op that needs values now. If those can change, each run checks the shapes that they give."""
        values = _map_tensors(self.value, (args, kwargs))
        is_fixed = len(_tensors(values)) == len(_tensors((args, kwargs)))
        if not is_fixed or _is_random(op, args, kwargs):
            if lacks_shape_rule(error):
                raise Untraceable(f"{op} does not state the shapes of its results (see torch.library.register_fake)")
            reason = f"the shape of {op} depends on values" if shapes_by_values(error) else "it reads a tensor's value"
            if is_fixed or not self.surroundings.example or not shapes_by_values(error):
                raise NeedsValue(reason)
            values = _map_tensors(self.example, (args, kwargs))
        with no_modes():
            result = op(*values[0], **values[1])
        if is_fixed:
            return _map_tensors(self.as_constant, result)
        specs = list(map(TensorSpec.of, _tensors(result)))
        stand_ins = iter(self.record_primitive(guards.with_shapes, (op, specs, *args), kwargs))
        self._note_guard(int, reason)
        return _map_tensors(lambda _: next(stand_ins), result)

    def read(self, tensor: torch.Tensor) -> Any:
        """The example's value of a tensor, as `tolist` gives it. Each run checks that it has that value."""
        value = self.example(tensor)
        with no_modes():
            answer: Any = value.tolist()
            has_nan = bool((value != value).any())
        if self.value(tensor) is None:
            with torch.no_grad():
                same = tensor.eq(self.as_constant(value) if value.dim() else answer)
                guards.require(same | (tensor != tensor) & self.as_constant(value).isnan() if has_nan else same)
            kind = bool if value.dtype == torch.bool else float if value.is_floating_point() else int
            self._note_guard(kind, "it reads a tensor's value, which keeps changing")
        return answer

    def _note_guard(self, kind: type, reason: str) -> None:
        self.surroundings.readings.append(guards.reading(kind, reason, self._line()))
        if len(self.surroundings.readings) > _MOST_GUARDS:
            raise self.refuse(NeedsValue(f"it reads more than {_MOST_GUARDS} values of tensors", self._line()))

    def example(self, tensor: torch.Tensor, frame: Frame | None = None) -> torch.Tensor:
        """Its value for the example. In a loop, that is its value on the first trip."""
        try:
            return self._examples.of((frame or self.frame).node(self.fake(tensor)))
        except Exception as error:  # Eager PyTorch would have raised it at another line.
            raise self.refuse(error) from None

    def _example_of_slot(self, node: fx.Node) -> torch.Tensor:
        depth, frame = next((i, frame) for i, frame in enumerate(self.frames) if frame.graph is node.graph)
        slot = next(slot for slot, placeholder in frame.placeholders.items() if placeholder is node)
        if depth:
            return self.example((frame.arguments | frame.captured)[slot], self.frames[depth - 1])
        assert self.surroundings.example
        return self.surroundings.example(slot)

    def record_primitive(self, target: Primitive, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = _map_tensors(self.fake, (args, kwargs))
        if target.infer:
            specs = target.infer(*args, **kwargs)
        else:
            probes = _map_tensors(self._probe, (args, kwargs))
            with no_modes():
                specs = spec_tree(target.run(*probes[0], **probes[1]))
        result = self.empty(specs)
        self.frame.bind(result, self._emit_call(target, False, spec_tree(result), args, kwargs))
        self.made += map(weakref.ref, _tensors(result))
        return result

    def _probe(self, tensor: torch.Tensor) -> torch.Tensor:
        value = self.value(tensor)
        with no_modes():
            fill = 1 if tensor.is_floating_point() else 0
            return torch.full(tensor.shape, fill, dtype=tensor.dtype, device=tensor.device) if value is None else value

    def empty(self, specs: Any, device: torch.device | None = None, like: torch.Tensor | None = None) -> Any:
        """Fake tensors that no node stands for yet, with their axes in the order that those of `like` have."""
        if not isinstance(specs, TensorSpec):
            return None if specs is None else [self.empty(spec) for spec in specs]
        was_silent, self._silent = self._silent, True
        try:
            options = {"dtype": specs.dtype, "device": device or self.device}
            if like is None or like.is_contiguous() or 0 in like.stride():
                return aten.empty.memory_format(specs.shape, **options)
            order = sorted(range(like.dim()), key=lambda axis: -like.stride()[axis])
            return aten.empty_permuted.default(specs.shape, order, **options)
        finally:
            self._silent = was_silent

    def fresh(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same value, in memory of its own."""
        copy = self.empty(TensorSpec.of(tensor), tensor.device, tensor)
        self.frame.bind(copy, self.node(tensor))
        return copy

    def assign(self, target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        self.frame.write(target, self.node(value))
        return target

    def as_constant(self, real: torch.Tensor) -> torch.Tensor:
        if real.layout != torch.strided:
            raise Untraceable("it uses a sparse tensor")
        with no_modes():
            snapshot = real.detach().clone(memory_format=torch.contiguous_format).to(as_on_host(real.device))
        twin = self.empty(TensorSpec.of(real), snapshot.device, real)
        self.frame.bind(twin, self.frame.emit(constant, TensorSpec.of(real), snapshot))
        return twin

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_fake(tensor):
            return tensor
        if id(tensor) in self.aliases:
            return self.aliases[id(tensor)]
        if id(tensor) not in self.frame.twins:
            twin = self.as_constant(tensor)
            self.frame.twins[id(tensor)] = (tensor, twin)
            self.constants.append((tensor, self.frame.storages[storage_id(twin)]))
        return self.frame.twins[id(tensor)][1]

    def node(self, tensor: torch.Tensor) -> fx.Node:
        return self.frame.node(self.fake(tensor))

    def value(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The real value of a tensor that is computed from constants alone."""
        if not is_fake(tensor):
            return tensor
        goal = self.node(tensor)
        if not goal.meta.get("known"):
            return None
        missing = ancestors([goal], lambda node: node not in self._values)
        if missing:
            with no_modes(), torch.no_grad():
                interpret(sorted(missing), self._values)
        return self._values[goal]

    def random_key(self) -> torch.Tensor:
        if self.key is None:
            self.key = self.empty(TensorSpec((2,), torch.int64))
        for frame in self.frames:
            if RANDOM_KEY not in frame.reads:
                frame.read(RANDOM_KEY, self.key)
                if frame.nested:
                    frame.captured[RANDOM_KEY] = self.key
        return self.key

    def new_site(self) -> int:
        self.surroundings.seeded |= not is_marked()
        return next_site()

    def let_go(self) -> None:
        """Hold no stand-in any more, and say which real tensors were met."""
        self.key, self.aliases, self.refusal = None, {}, None
        del self._examples
        for frame in self.all_frames:
            frame.let_go()
        self.surroundings.used = [tensor for tensor, _ in self.constants]
        self.surroundings.changed = [tensor for tensor, storage in self.constants if storage.version]
        for tensor in self.surroundings.used:
            if tensor.is_leaf and is_fake(tensor.grad):
                tensor.grad, self.surroundings.left_gradients = None, True
