"""What a forward pass finds around it on an IPU: the device, the blocks, names for its tensors, and its loss."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from abele.adapters.transformers import static_caches
from abele.capture.arguments import Arguments
from abele.capture.forward import Capture
from abele.capture.observer import tensors_among
from abele.capture.ways import Pass, Ways
from abele.frontends.poptorch import context, leniency
from abele.frontends.poptorch.blocks import Placement
from abele.frontends.poptorch.compile_hooks import compile_hooks
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.losses import Losses
from abele.frontends.poptorch.names import TensorNames, input_name, module_scopes
from abele.frontends.poptorch.ops_annotations import check_overlap
from abele.frontends.poptorch.options import Options
from abele.ir import Result, Tensors
from abele.sdk.names import GRADIENT
from abele.torch_compat.autograd import is_transformed
from abele.torch_compat.fake import reporting_devices
from abele.trace import is_tracing, user_line
from abele.trace.lines import is_users
from abele.trace.placement import HOST
from abele.trace.rehearsal import is_rehearsal

IPU = torch.device("ipu", 0)
_DEVICE_QUESTIONS: dict[str, torch.device | bool] = {"device": IPU, "is_ipu": True, "is_cpu": False, "is_cuda": False}


class IpuWays(Ways):
    once = "A compiled step runs its Python once, as on an IPU"
    errors = (Error,)

    def __init__(self, options: Options, anchors: list[str], has_caches: bool) -> None:
        self.options, self.anchors, self.has_caches = options, anchors, has_caches
        #: The names of the pass's tensors, once one pass has finished.
        self.names: list[str] | None = None
        #: Whether tensors say that they are on an IPU, and whether any has been asked.
        self.shows_ipu, self.was_asked = True, False

    def compiling(self) -> contextlib.AbstractContextManager[object]:
        return compile_hooks()

    def begin(self, capture: Capture, arguments: Arguments, weights: Tensors, inputs: list[Tensor]) -> Pass:
        return _OnIpu(self, capture, arguments, weights, inputs)

    def concede(self) -> bool:
        """Code that never ran on an IPU may hand the device to something that knows of none."""
        concedes, self.shows_ipu = self.shows_ipu and self.was_asked, self.shows_ipu and not self.was_asked
        return concedes


class _OnIpu(Pass):
    def __init__(
        self, ways: IpuWays, capture: Capture, arguments: Arguments, weights: Tensors, inputs: list[Tensor]
    ) -> None:
        self.ways, self.given, self.module = ways, capture.given, capture.module
        training, options = capture.given.training, ways.options
        self.device = HOST if is_tracing() else capture.device
        self.is_first, self.is_forward = ways.names is None, True
        wants_names = self.is_first or (ways.anchors and not is_rehearsal())
        self.names = TensorNames(ways.anchors, training) if wants_names else None
        for index, tensor in enumerate(inputs):
            if GRADIENT + input_name(index) in ways.anchors and tensor.is_floating_point():
                tensor.requires_grad_()
        for name, tensor in (
            (*zip(map(input_name, range(len(inputs))), inputs, strict=True), *weights.items()) if self.names else ()
        ):
            self.names.add(name, tensor)  # type: ignore[union-attr]
        self.this = context.Pass(options, training, inputs, on_host=capture.on_host)
        self.this.notes["losses"] = self.losses = Losses()
        self.inputs, self.placement = set(map(id, inputs)), Placement.of(self.this)
        self.caches = static_caches.passed(arguments) if ways.has_caches else {}
        self.strided_groups = options._Popart.options.get("groupNormStridedChannelGrouping")
        self.autocast: leniency.AutocastAlias | None = None

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with context.running(self.this), contextlib.ExitStack() as stack:
            for surrounding in context.surroundings:
                stack.enter_context(surrounding())
            if is_tracing():
                stack.enter_context(reporting_devices(lambda real, frame: IPU if self._is_told(frame) else real))
            yield

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        options = self.ways.options
        with self._on_device(), leniency.recurrent_layers_of_any_dtype(self.module), contextlib.ExitStack() as stack:
            if self.names and options._module_namescope_enabled:
                stack.enter_context(module_scopes(dict(self.module.named_modules()), self.this.scopes))
            if self.is_first:
                options._execution_strategy.onStartTracing()
                stack.callback(options._execution_strategy.onEndTracing)
            stack.callback(lambda: self.autocast.close() if self.autocast else None)
            yield

    def backward(self) -> contextlib.AbstractContextManager[object]:
        self.is_forward = False
        return self._on_device()

    def is_on_host(self) -> bool:
        return context.current() is not self.this

    def _is_told(self, frame: FrameType) -> bool:
        """Whether the code that asks where a tensor is gets the IPU for an answer. Torch's and ours need the truth."""
        if (
            is_told := self.ways.shows_ipu
            and is_users(frame.f_code.co_filename)
            and not self.is_on_host()
            and not self.given.has_own_compiler
        ):
            self.ways.was_asked, self.autocast = True, self.autocast or leniency.AutocastAlias()
        return is_told

    def call(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        question = getattr(function.__self__, "__name__", "") if name == "__get__" else ""  # type: ignore[attr-defined]
        if question in _DEVICE_QUESTIONS and not args[0].is_meta and self._is_told(_caller()):
            return _DEVICE_QUESTIONS[question]
        if self.autocast:
            self.autocast.follow()
        this, inputs = self.this, tensors_among(args, kwargs)
        if not this.training:
            args, kwargs = leniency.without_dropout(name, args, kwargs)
        if name == "group_norm" and self.strided_groups:
            result = leniency.strided_group_norm(self.device, *args, **kwargs)
        else:
            result = leniency.call(function, name, args, kwargs, self.device)
        if not self.is_forward or not (results := tensors_among((result,), {})):
            return result
        if self.losses.found:
            self.losses.follow(name, args, inputs, results)
        if name == "__get__" or is_transformed(results[0]):
            return result
        this.input_uses.update(self.inputs.intersection(map(id, inputs)))
        if not self.placement.inside and this.strategy and _computes(name, results, inputs):
            raise Error(
                f"No active Block, all the ops must belong to a Block: {user_line()} comes after the end of one. "
                "Move it inside, or use poptorch.BeginBlock, whose block lasts until the next."
            )
        if this.training and name in leniency.LOSSES:
            self.losses.add(results[0])
        return self.names.add_result(this.scopes, name, result, inputs) if self.names else result

    def returned(self, result: object) -> object:
        return static_caches.without(result, self.caches)

    def finish(self, outputs: list[Tensor]) -> Result:
        check_overlap(self.this, outputs)
        loss = None
        if self.this.training:
            loss, line, caution = self.losses.final(outputs)
            if caution:
                self.given.warn("loss", line, caution)
        if self.is_first:
            self.placement.check(self.ways.options, self.this.training)
        if not self.names:
            return Result({}, loss)
        self.names.check()
        self.ways.names = self.names.all
        return Result(self.names.values, loss, self.names.gradients)


def _caller() -> FrameType:
    """The frame that made the call which the function modes are handling."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame


def _computes(name: str, results: list[Tensor], inputs: list[Tensor]) -> bool:
    """False for a constant, and for a call such as `contiguous` or `float` that had nothing to do."""
    return bool(inputs) and (results[0] is not inputs[0] or name.endswith("_"))
