"""A user's module as the engine's `forward(state, inputs)`."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from abele.frontends.poptorch import context, leniency
from abele.frontends.poptorch.arguments import Arguments
from abele.frontends.poptorch.blocks import Placement
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.losses import Losses
from abele.frontends.poptorch.names import GRADIENT, TensorNames, input_name, module_scopes
from abele.frontends.poptorch.ops_annotations import check_overlap
from abele.frontends.poptorch.options import Options
from abele.frontends.poptorch.structure import tensors_in
from abele.frontends.poptorch.weights import Weight, no_tensors_left, standing_in
from abele.ir import Result, Tensors
from abele.runtime import device
from abele.torch_compat.modules import gradient_hooks, mark_as_parameter, unchecked_distributions
from abele.trace import is_tracing, user_line

RESULT = "result/"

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
    ) -> None:
        self.module, self.weights, self.arguments = module, weights, arguments
        self.options, self.training, self.anchors = options, training, anchors
        self.grad_enabled = training or torch.is_grad_enabled()
        #: What the module last returned. Only its structure matters.
        self.result: Any = None
        self.result_count = 0
        #: The names of the pass's tensors, once one pass has finished.
        self.names: list[str] | None = None
        self._hooks_ran = False

    def __call__(self, state: Tensors, inputs: Tensors) -> Result:
        first, options = self.names is None, self.options
        names = TensorNames(self.anchors, self.training) if first or self.anchors else None
        with torch.set_grad_enabled(self.grad_enabled):
            stand_ins = {name: self._stand_in(weight, state[name]) for name, weight in self.weights.items()}
            given = [self._input(input_name(index), inputs, names) for index in range(len(inputs))]
            for name, tensor in stand_ins.items() if names else ():
                names.add(name, tensor)  # type: ignore[union-attr]
            this = context.Pass(options, self.training, given)
            this.notes["losses"] = losses = Losses()
            arguments = self.arguments.with_tensors(given)
            with self._surroundings(this, stand_ins, names, first):
                result = arguments.call(self.module)
            outputs = tensors_in(result, objects=True)
            check_overlap(this, outputs)
            loss = losses.final(outputs) if self.training else None
        if first:
            Placement.of(this).check(options, self.training)
        returned = {f"{RESULT}{index}": tensor for index, tensor in enumerate(outputs)}
        self.result, self.result_count = result, len(outputs)
        # Checkpointed submodules run again in the backward pass, and must find the same weights.
        during_backward = functools.partial(self._on_device, this, stand_ins)
        if names is None:
            return Result(returned, loss, during_backward=during_backward)
        names.check()
        self.names = names.all
        return Result(returned | names.values, loss, names.gradients, during_backward=during_backward)

    def _stand_in(self, weight: Weight, tensor: torch.Tensor) -> torch.Tensor:
        """The engine's tensor, made to behave as the module's own does."""
        own = weight.tensor
        if not tensor.requires_grad:
            tensor = tensor.detach().requires_grad_(own.requires_grad and own.is_leaf and self.grad_enabled)
        if isinstance(own, torch.nn.Parameter):
            mark_as_parameter(tensor)
        for hook in gradient_hooks(own) if tensor.requires_grad else ():
            tensor.register_hook(hook)
        return tensor

    def _input(self, name: str, inputs: Tensors, names: TensorNames | None) -> torch.Tensor:
        tensor = inputs[name].detach()
        if GRADIENT + name in self.anchors and tensor.is_floating_point():
            tensor.requires_grad_()
        if names:
            names.add(name, tensor)
        return tensor

    @contextlib.contextmanager
    def _on_device(self, this: context.Pass, stand_ins: Tensors) -> Iterator[None]:
        tidy = no_tensors_left(self.module) if is_tracing() else contextlib.nullcontext()
        with context.running(this), unchecked_distributions(), tidy, standing_in(self.weights, stand_ins):
            yield

    @contextlib.contextmanager
    def _surroundings(
        self, this: context.Pass, stand_ins: Tensors, names: TensorNames | None, first: bool
    ) -> Iterator[None]:
        options, target = self.options, device()
        replacements = {id(weight.tensor): stand_ins[name] for name, weight in self.weights.items()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._on_device(this, stand_ins))
            stack.enter_context(leniency.recurrent_layers_of_any_dtype(self.module))
            if names and options._module_namescope_enabled:
                stack.enter_context(module_scopes(dict(self.module.named_modules()), this.scopes))
            if target.type != "cpu":
                stack.enter_context(target)
            if first:
                options._execution_strategy.onStartTracing()
                stack.callback(options._execution_strategy.onEndTracing)
            if not self._hooks_ran:
                self._hooks_ran = True
                for hook in reversed(_after_compiling.values()):
                    stack.callback(hook)
                for hook in list(_before_compiling.values()):
                    hook()
            stack.enter_context(_Observer(this, replacements, names, target))
            yield


class _Observer(TorchFunctionMode):
    """Sees each torch function that the module calls, to adapt it, name its result and notice the losses."""

    def __init__(
        self, this: context.Pass, replacements: dict[int, torch.Tensor], names: TensorNames | None, target: torch.device
    ) -> None:
        super().__init__()
        self.this, self.replacements, self.names, self.device = this, replacements, names, target
        self.stand_ins = set(map(id, replacements.values()))
        self.inputs = set(map(id, this.inputs))
        self.losses: Losses = this.notes["losses"]
        self.placement = Placement.of(this)
        self.strided_groups = this.options._Popart.options.get("groupNormStridedChannelGrouping")

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if context.current() is not self.this:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        inputs = leniency.tensors_among(args, kwargs)
        if any(id(tensor) in self.replacements for tensor in inputs):
            # A weight that was reached by some other way than its module, such as a list, would become a constant.
            args, kwargs = leniency.replacing(args, kwargs, lambda tensor: self.replacements.get(id(tensor), tensor))
        if name == "__set__" and self._assigns_data(func, *args):
            args[0].detach().copy_(args[1].detach())
            return None
        if name == "group_norm" and self.strided_groups:
            result = leniency.strided_group_norm(self.device, *args, **kwargs)
        else:
            result = leniency.call(func, name, args, kwargs, self.device)
        results = leniency.tensors_among((result,), {})
        if not results:
            return result
        if self.losses.found:
            self.losses.follow(inputs, results)
        if name == "__get__":
            return result
        self.this.input_uses.update(self.inputs.intersection(map(id, inputs)))
        if not self.placement.inside and self.this.strategy and _computes(name, results, inputs):
            raise Error(
                f"No active Block, all the ops must belong to a Block: {user_line()} comes after the end of one. "
                "Move it inside, or use poptorch.BeginBlock, whose block lasts until the next."
            )
        if self.this.training and name in leniency.LOSSES:
            self.losses.add(results[0])
        return self.names.add_result(self.this.scopes, name, result, inputs) if self.names else result

    def _assigns_data(self, setter: Any, tensor: torch.Tensor, value: Any) -> bool:
        """Whether this is `weight.data = value`, which would cut the weight off from the engine's tensor."""
        is_data = getattr(setter.__self__, "__name__", "") == "data" and id(tensor) in self.stand_ins
        return is_data and value is not tensor and (value.shape, value.dtype) == (tensor.shape, tensor.dtype)


def _computes(name: str, results: list[torch.Tensor], inputs: list[torch.Tensor]) -> bool:
    """False for a constant, and for a call such as `contiguous` or `float` that had nothing to do."""
    return bool(inputs) and (results[0] is not inputs[0] or name.endswith("_"))
