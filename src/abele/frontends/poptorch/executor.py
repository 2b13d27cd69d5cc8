"""`PoplarExecutor`, and the two functions that wrap a module in one."""

import contextlib
import copy
import datetime
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from abele.adapters.transformers import generating_part
from abele.capture.arguments import Arguments
from abele.capture.structure import Mismatch
from abele.errors import AbeleError
from abele.frontends.poptorch import context, enums, ipu_ids, optim, optim_spec, saving
from abele.frontends.poptorch.arguments import Signature, refusal
from abele.frontends.poptorch.blocks import module_repr
from abele.frontends.poptorch.errors import Error, from_engine
from abele.frontends.poptorch.log import logger
from abele.frontends.poptorch.optim_host import adopt, has_hooks
from abele.frontends.poptorch.optim_link import Link
from abele.frontends.poptorch.options import Options
from abele.frontends.poptorch.ownership import Ownership, Transient
from abele.frontends.poptorch.private import PrivateNames
from abele.frontends.poptorch.profiling import Channel
from abele.frontends.poptorch.program import CompiledModule
from abele.frontends.poptorch.settings import require
from abele.frontends.poptorch.timing import Timed
from abele.ir import Model, StepConfig
from abele.optim import HOST
from abele.runtime import Engine
from abele.torch_compat.modules import is_profiling, is_shallow_copy, mark_stepped

if TYPE_CHECKING:
    from abele.adapters.transformers.generation import Generation

#: The SDK release whose API this is.
VERSION = "3.4.0"

_NO_TRACEPOINT = contextlib.nullcontext()


class PoplarExecutor(Timed, PrivateNames):
    """A module that compiles on its first call. Attributes that it lacks are looked up on the module."""

    #: What `abele.configure` has set.
    _abele_settings: Mapping[str, object] = {}
    #: False for the steps of `generate`, which must give what the module itself does.
    _is_on_ipu = True

    def __init__(
        self,
        model: torch.nn.Module,
        options: Options | None,
        training: bool,
        poptorch_version: str = VERSION,
        optimizer: torch.optim.Optimizer | None = None,
        user_model: torch.nn.Module | None = None,
    ) -> None:
        """`model` is what runs. `user_model` is the user's own module, if `model` is a shallow copy of it."""
        if options is not None and not isinstance(options, Options):
            raise Error(f"Invalid type: 'options' is of type {type(options)} (Expected poptorch.Options)")
        context.registerGeometricCustomArgParsers()
        given, options = options, Options() if options is None else options.clone()
        if options.defaultOutputMode():
            options.outputMode(enums.OutputMode.Final if training else enums.OutputMode.All)
        if not training and options.Training.gradient_accumulation != 1:
            raise Error(
                "You must set poptorch.Options().Training.gradientAccumulation to 1 or leave it as its default value "
                "(1) when running a poptorch.inferenceModel(). Use deviceIterations to run more batches in a call."
            )
        self._model, self._user_model = model, model if user_model is None else user_model
        self._options, self._training = options, training
        self._optimizer: Any = None
        self.per_replica_params: dict[str, tuple[enums.CommGroupType, int, enums.VariableRetrievalMode]] = {}
        self._start()
        if training:
            self.setOptimizer(optim.SGD(model.parameters(), lr=0.01) if optimizer is None else optimizer)
            self._take_module()
        options._freeze()
        if given is not None:
            given._freeze()

    def _start(self) -> None:
        """Set up all that a pickle or a copy does not carry."""
        self._signature = Signature(self._model.forward)
        #: The module whose attributes follow those that the forward pass assigns to.
        self._source = self._user_model if is_shallow_copy(self._model, self._user_model) else self._model
        #: Its attributes, as they were when the copy last took them.
        self._taken = dict(vars(self._model))
        self._ownership = Ownership.of(self._model)
        self._attribute_watch = optim_spec.AttributeWatch(self._options)
        self._channel = Channel("poptorch.trainingModel" if self._training else "poptorch.inferenceModel")
        self._lock = threading.RLock()
        #: The program that ran last, and one for each set of arguments. They share an engine.
        self._executable: CompiledModule | None = None
        self._programs: list[CompiledModule] = []
        self._rng_state: list[int] | None = None
        self._generation: Generation | None = None
        self._link: Link | None = None
        self._is_attached = False

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_model", "_user_model", "_options", "_training", "_optimizer", "per_replica_params", "_abele_settings")
        return {name: getattr(self, name) for name in kept} | {"added": optim_spec.added_settings(self._optimizer)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        for name, value in state.pop("added", {}).items():
            setattr(state["_optimizer"], name, value)
        vars(self).update(state)
        self._start()

    def _take_module(self) -> None:
        """Become the module's trainer, which `model.destroy()` on the module itself undoes."""
        self._ownership.trainer = weakref.ref(self)
        if not callable(getattr(self._user_model, "destroy", None)):
            ownership = self._ownership
            vars(self._user_model)["destroy"] = Transient(lambda: (owner := ownership.trainer()) and owner.destroy())

    # The module

    @property
    def model(self) -> torch.nn.Module:
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_user_model" not in vars(self):
            raise AttributeError(name)
        value = getattr(self._user_model, name)
        if name == "generate" and not self._training and generating_part(self._user_model) is not None:
            return self._generate
        if inspect.ismethod(value) and value.__self__ is self._user_model:
            return functools.wraps(value)(functools.partial(self._call_method, value))
        if not isinstance(value, torch.nn.Parameter):
            return value
        groupable = _GroupableParameter(value.detach(), value.requires_grad)
        groupable.replicaGrouping = Transient(self._grouping_setter(name))
        return groupable

    def _call_method(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """`model = model.eval()` must not put the module in its executor's place."""
        result = method(*args, **kwargs)
        return self if result is self._user_model else result

    def _generate(self, *args: object, **kwargs: object) -> object:
        """The module's `generate`, with compiled steps for the prompt and for each token."""
        from abele.adapters.transformers.generation import Generation

        with self._lock:
            generation = self._generation = self._generation or Generation(self.model, _generation_step, self._lock)
        return generation(self._abele_settings, args, kwargs)

    def _grouping_setter(self, name: str) -> Callable[..., None]:
        def replicaGrouping(
            comm_group_type: enums.CommGroupType, shards: int, variable_retrieval_mode: enums.VariableRetrievalMode
        ) -> None:
            if self.isCompiled():
                raise Error(f"Call replicaGrouping on {name} before the model is compiled.")
            self.per_replica_params[name] = (comm_group_type, shards, variable_retrieval_mode)

        return replicaGrouping

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    # Compiling and running

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module on a batch. The first call compiles it."""
        with self._lock:
            program = self._executable
            tensors: Sequence[torch.Tensor]
            if program and self._is_attached and not kwargs and program.takes_as_usual(args):
                arguments, tensors, is_usual = program.arguments, args, True
            else:
                arguments, is_usual = self._signature.bind(args, kwargs), False
                if not self._is_attached:
                    self._check_online("run a model on", "Use model.compile(inputs) instead of model(inputs).")
                    self.attachToDevice() if self._executable else self._compile(arguments)
                program, tensors = self._program_for(arguments)
            if not self._ownership.is_level(program.engine):
                self.copyWeightsToDevice()
            if self._training:
                self._catch_up()
            try:
                if not is_profiling():
                    return program.run(arguments, tensors, is_usual)
                with self._channel.tracepoint("modelExecution"):
                    return program.run(arguments, tensors, is_usual)
            except AbeleError as error:
                raise from_engine(error) from error

    def compile(self, *args: object, **kwargs: object) -> None:
        """Compile for these arguments without running."""
        arguments = self._signature.bind(args, kwargs)
        with self._lock:
            if not self._executable:
                self._compile(arguments)
            elif self._executable.engine.settings.shapes > 1:
                self._program_for(arguments)
            else:
                logger.warning("Call to compile() ignored: the executable is already compiled")

    def _program_for(self, arguments: Arguments) -> tuple[CompiledModule, list[torch.Tensor]]:
        """Switch to the program that takes these arguments, compiling it if one more is allowed."""
        last = self._compiled()
        try:
            return last, last.arguments.match(arguments)
        except Mismatch as mismatch:
            program, engine = next((p for p in self._programs if p.arguments.takes(arguments)), None), last.engine
            if program is None and len(self._programs) >= engine.settings.shapes:
                raise refusal(mismatch, [program.arguments for program in self._programs]) from None
        with self._step("modelCompilation"):
            try:
                if program is None:
                    last.module_weights.catch_up()
                    program = self._program(arguments, lambda model, _: engine.add(model))
                    self._programs.append(program)
                last.module_weights.hand_over(last.capture, program.capture)
                engine.use(program.paths.path.variant)
                self._executable = program
            except BaseException:
                engine.use(last.paths.path.variant)
                raise
        return program, program.arguments.match(arguments)

    def _program(
        self, arguments: Arguments, make_engine: Callable[[Model, StepConfig], Engine] | None
    ) -> CompiledModule:
        if any(tensor.requires_grad for tensor in arguments.tensors()):
            logger.warning("Input tensor has requires_grad=True set. It is detached: no gradient reaches the caller.")
        program = CompiledModule(
            self._model,
            self._source,
            arguments,
            self._options,
            self._optimizer,
            self.per_replica_params,
            self._abele_settings,
            make_engine,
            self._is_on_ipu,
        )
        if program.staleness:
            program.staleness.wrapped = self._taken
        return program

    def _compile(self, arguments: Arguments, make_engine: Callable[[Model, StepConfig], Engine] | None = None) -> None:
        is_online = self._options.connection_type != enums.ConnectionType.Never
        if is_online:
            ipu_ids.check_free(self._options)
        with self._step("modelCompilation"):
            self._executable = self._program(arguments, make_engine)
            self._programs = [self._executable]
            if self._training:
                self._take_module()
                self._note_rates()
            if is_online:
                self._attach()
            if (state := self._rng_state) is not None:
                self._rng_state, self.rng_state = None, state

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """Take the executor's turn, show in a profile, and give the engine's errors PopTorch's type."""
        try:
            with self._lock, self._channel.tracepoint(name) if is_profiling() else _NO_TRACEPOINT:
                yield
        except AbeleError as error:
            raise from_engine(error) from error

    def _compiled(self) -> CompiledModule:
        if self._executable is None:
            raise Error("Model has not been compiled or has been destroyed. Call it, or its compile method, first.")
        return self._executable

    def isCompiled(self) -> bool:
        return self._executable is not None

    def _is_outdated(self) -> bool:
        """Whether anything that a trace took for granted has changed."""
        return any(
            path.settler.premises.are_broken() for p in self._programs for path in {p.paths.path, *p.paths.traced}
        )

    def _abele_engine(self) -> Engine | None:
        if not self._executable and self._generation and self._generation.runner:
            return self._generation.runner._abele_engine()
        return self._executable.engine if self._executable else None

    def compilationTime(self) -> datetime.timedelta:
        """How long tracing and compiling took before the first call could run."""
        if self._executable is None:
            raise Error("Please compile the model before obtaining compilation time.")
        if not self._options._show_compilation_progress_bar:
            raise Error("Please set showCompilationProgressBar option to obtain compilation time.")
        return datetime.timedelta(seconds=self._executable.compile_seconds)

    def destroy(self) -> None:
        """Free the compiled program, leaving its state with the module and the optimizer. A new call compiles again."""
        with self._step("destroy"):
            self._release_ipu()
            self._unlink()
            if self._executable:
                self._executable.engine.close()
            if self._generation:
                self._generation.close()
            self._executable, self._programs, self._generation = None, [], None
            if self._source is not self._model:
                before, self._taken = self._taken, dict(vars(self._source))
                vars(self._model).update({k: v for k, v in self._taken.items() if before.get(k, self) is not v})
            if self._ownership.trainer() is self:
                self._ownership.trainer = lambda: None

    # The device

    def isAttachedToDevice(self) -> bool:
        return self._is_attached

    def attachToDevice(self) -> None:
        """Take the device again, and copy the host's weights to it."""
        with self._step("attachToDevice"):
            self._compiled()
            self._check_online("attach to", "Wrap the module with other options to run it.")
            if self._is_attached:
                raise Error("Device is already attached")
            ipu_ids.check_free(self._options)
            self.copyWeightsToDevice()
            self._attach()

    def detachFromDevice(self) -> None:
        """Give up the device. The next call attaches again."""
        with self._lock:
            self._compiled()
            if not self._is_attached:
                raise Error("Device is not attached")
            self._release_ipu()

    def _attach(self) -> None:
        if self._training and self._link is None:
            self._link_optimizer()
        ipu_ids.take(self._options, self)
        self._is_attached = True

    def _release_ipu(self) -> None:
        if self._is_attached:
            ipu_ids.release(self._options)
        self._is_attached = False

    def _check_online(self, action: str, remedy: str) -> None:
        is_online = self._options.connection_type != enums.ConnectionType.Never
        require(is_online, f"Trying to {action} an offline device (ConnectionType.Never). {remedy}")

    # Weights

    def copyWeightsToDevice(self) -> None:
        """Make the compiled model use the values that the module's parameters and buffers have now."""
        with self._step("copyWeightsToDevice"):
            self._compiled().module_weights.send()

    def copyWeightsToHost(self) -> None:
        """Overwrite the module's parameters and buffers with the compiled model's. Training does so after each call."""
        with self._step("copyWeightsToHost"):
            program = self._compiled()
            program.module_weights.catch_up()
            program.module_weights.fetch()
            if self._training:
                self._ownership.changed(program.engine)

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Whether a copy was needed. It never is, since every training call leaves the trained values in the module."""
        return False

    def copyNamedBuffersToDevice(self) -> None:
        """As `copyWeightsToDevice`, for the buffers given to `Options.updatableNamedBuffers` only."""
        with self._step("copyNamedBuffersToDevice"):
            program, names = self._compiled(), self._options._Popart.options.get("updatableNamedBuffers")
            if names is None:
                raise Error("No named buffers marked as updatable via updatableNamedBuffers option")
            program.module_weights.send(names)

    def load_state_dict(self, state_dict: dict[str, torch.Tensor], strict: bool = True) -> Any:
        """Load into the module, and copy the result to the device."""
        with self._lock:
            result = self._user_model.load_state_dict(state_dict, strict)
            if self._training:
                self._ownership.changed()
            if self._is_attached:
                self.copyWeightsToDevice()
            return result

    # The optimizer

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Train on with this optimizer's current settings. New numbers, such as a learning rate, cost no compile."""
        if not self._training:
            raise Error("An inference model has no optimizer. Wrap the module with poptorch.trainingModel.")
        with self._step("setOptimizer"):
            program = self._executable
            spec = program.describe(optimizer) if program else optim_spec.describe(optimizer, None, self._options)
            if not spec.step:
                self._attribute_watch.check(optimizer)
            optim_spec.settle_mean_strategy(spec, self._options, self.isCompiled())
            link = self._link
            is_leaving = spec.step or optimizer is not self._optimizer
            if is_leaving and link and (link.was_taken or link.serves(self._optimizer)):
                # As in the SDK, a new optimizer that has no state goes on with the old one's.
                link.bring_level()
                self._unlink()
            if self._link and self._link.serves(optimizer):
                self._link.send_edits()
            if program:
                program.engine.set_optimizer(spec)
            self._optimizer = optimizer
            mark_stepped(optimizer) if spec.step else adopt(optimizer)
            self._note_rates()
            is_linked = self._link and self._link.serves(optimizer)
            if program and not is_linked and self._options.connection_type != enums.ConnectionType.Never:
                self._link_optimizer()

    def _note_rates(self) -> None:
        if self._executable and optim_spec.rule_of(self._optimizer) != HOST:
            self._attribute_watch.note_rates(self._optimizer)

    def _catch_up(self) -> None:
        """Before a training call, take what has happened to the optimizer's state since the last."""
        link = self._link
        if link and has_hooks(self._optimizer):
            self.setOptimizer(self._optimizer)
        elif link and link.serves(self._optimizer):
            link.send_edits()
            self._attribute_watch.check_rates(self._optimizer)
        elif link and link.was_taken:
            self._link_optimizer()
        elif link:
            # A loaded state dict brings its hyperparameters with it.
            self.setOptimizer(self._optimizer)

    def _link_optimizer(self) -> None:
        program = self._compiled()
        if optim_spec.rule_of(self._optimizer) == HOST:
            self._unlink()
            program.engine.set_optimizer(program.describe(self._optimizer))
        else:
            self._link = Link(self._optimizer, program.engine, program.weights, self._link)

    def _unlink(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    # Looking inside

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` accepts."""
        require(self.isCompiled(), "Model must be compiled before calling getTensorNames")
        return self._compiled().tensor_names()

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        """The value from the last call of a tensor that was given to `Options.anchorTensor`."""
        anchored = self._executable.anchored if self._executable else {}
        require(short_name in anchored, f"No tensor with name {short_name} found. Anchor it, then run the model.")
        return anchored[short_name]

    @property
    def rng_state(self) -> list[int]:
        """The state of the model's random numbers, to be set again later. A list of one number is a seed."""
        if self._rng_state is not None:
            return list(self._rng_state)
        return self._compiled().engine.read_random_state().flatten().tolist()

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        with self._step("setRngState"):
            if not (engine := self._executable and self._executable.engine):
                self._rng_state = list(state)
            elif len(state) == 1:
                engine.seed(state[0])
            else:
                engine.write_random_state(torch.tensor(state))

    # Files

    def compileAndExport(
        self, filename: str | os.PathLike[str], *args: object, export_model: bool = True, **kwargs: object
    ) -> None:
        """`compile`, then `save`."""
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def save(self, filename: str | os.PathLike[str], export_model: bool = True, save_rng_state: bool = True) -> None:
        """Write the compiled model. `poptorch.load` needs `export_model`, which pickles the module and optimizer."""
        with self._step("save"):
            self._compiled().module_weights.catch_up()
            saving.save(self._compiled(), self if export_model else None, filename, save_rng_state)

    def loadExecutable(self, filename: str | os.PathLike[str]) -> None:
        """Compile as the saved model was compiled. The weights are those of this executor's module."""
        with self._step("loadExecutable"):
            arguments = saving.arguments_in(filename, self._options, self._training)
            self.destroy()
            if arguments is not None:
                self._compile(arguments)


class _GroupableParameter(torch.nn.Parameter):
    """A parameter as an executor gives it: the same memory, with a `replicaGrouping` method."""

    replicaGrouping: Transient


class _Function(torch.nn.Module):
    """A plain function, wrapped as a module."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.forward = function


def _generation_step(module: torch.nn.Module) -> PoplarExecutor:
    executor = PoplarExecutor(module, None, False)
    executor._is_on_ipu = False
    return executor


def _module_of(model: object) -> torch.nn.Module:
    if isinstance(model, PoplarExecutor):
        return model._user_model
    if not callable(model):
        raise TypeError(f"Expected a torch.nn.Module or a callable, but got {type(model).__name__}.")
    return model if isinstance(model, torch.nn.Module) else _Function(model)


def trainingModel(
    model: object, options: Options | None = None, optimizer: torch.optim.Optimizer | None = None
) -> PoplarExecutor:
    """Wrap a module whose `forward` computes a loss. Each call then trains it, by SGD unless an optimizer is given.

    The module's own parameters hold the trained values after every call.
    """
    module = _module_of(model)
    if Ownership.of(module).trainer() is not None:
        raise RuntimeError(
            "Model has already been wrapped in 'poptorch.trainingModel'. Call model.destroy() on the model to unwrap "
            "before wrapping again."
        )
    return PoplarExecutor(copy.copy(module), options, True, optimizer=optimizer, user_model=module)


def inferenceModel(model: object, options: Options | None = None) -> PoplarExecutor:
    """Wrap a module to run its forward pass. It keeps up with a training model of the same module.

    The wrapper holds a shallow copy, so call `eval()` on the module first.
    """
    module = _module_of(model)
    executor = PoplarExecutor(copy.copy(module), options, False)
    executor._source = module
    return executor
