"""A module compiled for one set of arguments: how tensors get into the engine, and results and weights out."""

import dataclasses
import functools
import itertools
import math
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from abele.adapters.transformers import static_caches
from abele.capture.arguments import Arguments
from abele.capture.forward import RESULT, Capture, Given
from abele.capture.paths import Paths, plain_tensor
from abele.capture.structure import with_tensors
from abele.capture.ways import CompiledOrNothing
from abele.capture.weights import Weight, weights_of
from abele.frontends.poptorch import enums, optim_spec, optim_state
from abele.frontends.poptorch.errors import Error
from abele.frontends.poptorch.names import input_name, unknown_anchor
from abele.frontends.poptorch.options import Options
from abele.frontends.poptorch.ownership import Ownership
from abele.frontends.poptorch.results import for_caller, joined
from abele.frontends.poptorch.settings import require
from abele.frontends.poptorch.stale import Staleness
from abele.frontends.poptorch.ways import IpuWays
from abele.frontends.poptorch.weights import ModuleWeights, leaders, narrow
from abele.ir import CHANGED, REBOUND, Grouping, Model, OutputMode, StepConfig, Tensors, TensorSpec
from abele.ir.memory import copy_into
from abele.optim import OptimizerSpec
from abele.runtime import Engine, distributed
from abele.runtime.direct import Direct, is_as_slot
from abele.sdk.fates import nearest
from abele.sdk.names import FINAL_LOSS_SCALE, UPDATED, watch_for
from abele.torch_compat.checks import same_kinds
from abele.torch_compat.lending import is_alone, leave_files

ReplicaGroups = Mapping[str, tuple[enums.CommGroupType, int, enums.VariableRetrievalMode]]
_KINDS: dict[int, Literal["all", "final", "sum", "every"]] = {
    enums.OutputMode.Final: "final",
    enums.OutputMode.EveryN: "every",
    enums.OutputMode.All: "all",
    enums.OutputMode.Sum: "sum",
}
Result = TypeVar("Result")


class CompiledModule:
    """An engine, with what it takes to speak to it in the module's terms."""

    def __init__(
        self,
        module: torch.nn.Module,
        users_module: torch.nn.Module,
        arguments: Arguments,
        options: Options,
        optimizer: torch.optim.Optimizer | None,
        replica_groups: ReplicaGroups,
        settings: Mapping[str, object],
        make_engine: Callable[[Model, StepConfig], Engine] | None,
        is_on_ipu: bool,
    ) -> None:
        """`module` may be a shallow copy of `users_module`. `make_engine` restores an engine, or shares one.

        A program that is not on an IPU has PyTorch's own ways, and its owner follows the changes to the module.
        """
        start = time.perf_counter()
        self.module, self.options = module, options
        if options.device_iterations * options.replication_factor * options.Training.gradient_accumulation == 1:
            static_caches.allocate(module, arguments)
        weights = weights_of(module)
        leave_files(weight.tensor for weight in weights.values())
        lent = {name for name, weight in weights.items() if is_alone(weight.tensor)}
        self.arguments = arguments.without_values()
        specs = [_micro_batch(tensor, options) for tensor in arguments.tensors()]
        self.inputs = {input_name(index): spec for index, spec in enumerate(specs)}
        _check_names(weights, options, replica_groups)
        self._groupings = {name: _grouping(kind, size, options) for name, (kind, size, _) in replica_groups.items()}
        per_replica = {
            name: self._groupings[name]
            for name, (_, _, retrieval) in replica_groups.items()
            if retrieval == enums.VariableRetrievalMode.AllReplicas
            and weights[name].tensor.shape[:1] == (_all_replicas(options),)
        }
        self.module_weights = own = ModuleWeights(module, Ownership.of(module), per_replica, _all_replicas(options))
        spec = _describe(optimizer, weights, options) if optimizer else None
        hyperparameters = optim_state.hyperparameters(spec) if spec else {}
        self.anchors = {short: anchor[0] for short, anchor in options.anchored_tensors.items()}
        in_pass = [name for name in self.anchors.values() if not watch_for(name) and name not in hyperparameters]
        self._has_caches = bool(static_caches.passed(arguments))
        ways = IpuWays(options, in_pass, self._has_caches) if is_on_ipu else CompiledOrNothing()
        first = self._first_micro_batch(arguments.tensors())
        differentiable = [
            name for name, tensor in zip(self.inputs, arguments.tensors(), strict=True) if tensor.requires_grad
        ]
        given = Given(
            module, users_module, self.arguments, ways, spec is not None, self._groupings, differentiable=differentiable
        )
        for name, tensor in first.items():
            narrow(tensor, name) if not tensor.is_meta else None
        self.paths = Paths(given, self.inputs, own.values, first, own.hand_over)
        model = dataclasses.replace(self.paths.path.model(self.inputs, lent), owner=own.owner)
        config = dataclasses.replace(self._config(), settings=settings)
        if spec and config.distributed and options.Distributed.numProcesses != distributed.place().size:
            raise Error(
                f"The options are for {options.Distributed.numProcesses} processes, but {distributed.place().size} "
                "were started together. Launch with poprun or torchrun, or call options.Distributed.disable()."
            )
        self.engine = make_engine(model, config) if make_engine else Engine(model, config, spec)
        self.paths.start(self.engine)
        own.start(self.paths)
        self._has_drawn = make_engine is not None or "random_seed" in options._values
        self._note_draws()
        if options.connection_type != enums.ConnectionType.Never:
            self.engine.compile()
        self.anchored: Tensors = {}
        self._trains = spec is not None
        #: The code that was last looked at for direct calls.
        self._considered: object = None
        self._direct: Direct | None = None
        self._synthetic = self._synthetic_inputs()
        self.staleness = Staleness(own, Ownership.of(module)) if is_on_ipu else None
        self.compile_seconds = time.perf_counter() - start

    @property
    def capture(self) -> Capture:
        return self.paths.path.capture

    @property
    def weights(self) -> dict[str, Weight]:
        return self.paths.path.capture.weights

    def _note_draws(self) -> None:
        """A step that draws numbers takes one from torch's generator, so that the next model has another seed."""
        if not self._has_drawn and self.engine.step.draws:
            self._has_drawn = True
            torch.rand((), device="cpu")

    def _config(self) -> StepConfig:
        options, settings = self.options, self.options._Popart.options
        usual = OutputMode(_KINDS[options.output_mode], options.output_return_period)
        modes = {
            name: OutputMode(_KINDS[mode], period) if mode in _KINDS else usual
            for name, _, mode, period in options.anchored_tensors.values()
        }
        size, is_strided = options.input_group_size, options.input_cgt == enums.CommGroupType.Orthogonal
        inputs = Grouping(size, options.replication_factor // size if is_strided else 1)
        summed = options.Training.accumulation_and_replication_reduction_type == enums.ReductionType.Sum
        is_online = options.connection_type != enums.ConnectionType.Never
        return StepConfig(
            iterations=options.device_iterations,
            accumulation=options.Training.gradient_accumulation,
            replicas=options.replication_factor,
            reduction="sum" if summed else "mean",
            output_mode=usual,
            output_modes=modes,
            watch={name: watch for name in modes if (watch := watch_for(name))},
            broadcast_buffers=options.broadcast_buffers,
            state_groups=self._groupings,
            mean_by_group=optim_spec.has_running_mean(options),
            input_groups=dict.fromkeys(self.inputs, inputs) if size > 1 else {},
            distributed=is_online and options.Distributed.numProcesses > 1,
            float_checks=bool(settings.get("enableFloatingPointChecks")),
            # Without a seed, follow torch's generator.
            seed=options._values.get("random_seed", zlib.crc32(torch.get_rng_state().numpy().data)),
            cache_dir=Path(settings.get("cachePath", "session_cache")) if settings.get("enableEngineCaching") else None,
            progress_bar=options._show_compilation_progress_bar,
        )

    def describe(self, optimizer: torch.optim.Optimizer) -> OptimizerSpec:
        return _describe(optimizer, self.weights, self.options)

    def tensor_names(self) -> list[str]:
        names, spec = (
            list(getattr(self.paths.given.ways, "names", None) or [*self.inputs, *self.weights]),
            self.engine.optimizer,
        )
        if spec:
            names += [UPDATED + name for name in self.engine.trained]
            names += [*optim_state.named_state(self.engine), *optim_state.hyperparameters(spec), FINAL_LOSS_SCALE]
        return names

    # Calls

    def _first_micro_batch(self, tensors: Sequence[torch.Tensor]) -> Tensors:
        first = {}
        for (name, spec), tensor in zip(self.inputs.items(), tensors, strict=True):
            part = plain_tensor(tensor)[: spec.shape[0]] if spec.shape else plain_tensor(tensor)
            first[name] = part if type(part) is type(tensor) else part.as_subclass(type(tensor))
        return first

    def run(self, arguments: Arguments, tensors: Sequence[torch.Tensor], is_usual: bool = False) -> Any:
        """`is_usual`: the tensors are all the arguments, and `takes_as_usual` has passed them."""
        first = functools.partial(self._first_micro_batch, tensors)
        if self.staleness:
            self.staleness.check(first)
        if (direct := self._direct) and (is_usual or self._are_as_usual(*tensors)):
            results = self._training(functools.partial(direct, tensors)) if self._trains else direct(tensors)
            if results is not None:
                template = self.paths.path.capture.result
                is_one = type(template) is torch.Tensor
                return for_caller(results[0]) if is_one else with_tensors(template, map(for_caller, results))
        inputs = self._synthetic or {name: narrow(t, name) for name, t in zip(self.inputs, tensors, strict=True)}
        run = functools.partial(self.paths.run, inputs, first)
        outputs, capture = self._training(run) if self._trains else run()
        if self.engine.variant.compiled is not self._considered:
            self._consider_direct_calls(arguments, tensors)
        self._note_draws()
        if len(outputs) > capture.result_count:
            self._return_changed_inputs(outputs, tensors)
        if capture.rebound:
            self._return_rebound(capture, outputs, arguments)
        if self.anchors:
            self.anchored = {short: self._anchored(name, outputs) for short, name in self.anchors.items()}
        results = [for_caller(joined(outputs[f"{RESULT}{index}"])) for index in range(capture.result_count)]
        result = with_tensors(capture.result, results)
        return static_caches.put_back(result, arguments) if self._has_caches else result

    def _training(self, run: Callable[[], Result]) -> Result:
        weights = self.module_weights
        try:
            return weights.owner.train(self.engine, run, weights.written)
        finally:
            if self.staleness:
                self.staleness.note_versions()

    def _consider_direct_calls(self, arguments: Arguments, tensors: Sequence[torch.Tensor]) -> None:
        """Where a call is only tensors in and tensors out, the next one like it can skip all that serves the rest."""
        engine, capture = self.engine, self.capture
        self._considered, self._direct = engine.variant.compiled, None
        results = [f"{RESULT}{index}" for index in range(capture.result_count)]
        if self._synthetic or self.anchors or self._has_caches or not (self.paths.is_simple() and Direct.fits(engine)):
            return
        if len(set(map(id, tensors))) < len(tensors):
            return
        self._is_flat = not arguments.keywords and [*map(id, arguments.args[: arguments.positional])] == [
            *map(id, tensors)
        ]
        if engine.outputs.keys() == set(results) and all(map(is_as_slot, tensors, self.inputs.values())):
            self._direct, self._are_as_usual = Direct(engine, results), same_kinds(tensors)

    def takes_as_usual(self, args: Sequence[object]) -> bool:
        return (
            self._direct is not None and self._is_flat and len(args) == len(self.inputs) and self._are_as_usual(*args)
        )

    def _return_changed_inputs(self, outputs: Tensors, tensors: Sequence[torch.Tensor]) -> None:
        for name, tensor in zip(self.inputs, tensors, strict=True):
            if (changed := outputs.get(CHANGED + name)) is not None and not self._synthetic:
                if grouping := self.engine.config.input_groups.get(name):
                    changed = changed[:, :, leaders(grouping, changed.shape[2])]
                copy_into(plain_tensor(tensor).detach(), changed.reshape(tensor.shape))

    def _return_rebound(self, capture: Capture, outputs: Tensors, arguments: Arguments) -> None:
        tensors = (joined(outputs[f"{REBOUND}{index}"]) for index in itertools.count())
        for place, template in capture.rebound:
            place._replace(root=arguments.named()).set(with_tensors(template, tensors))

    def _anchored(self, name: str, outputs: Tensors) -> torch.Tensor:
        if name in outputs:
            return for_caller(joined(optim_state.as_anchored(name, outputs[name], self.engine.optimizer)))
        values = optim_state.hyperparameters(self.engine.optimizer) if self.engine.optimizer else {}
        if name not in values:
            raise unknown_anchor(name, self.tensor_names())
        return values[name]

    def _synthetic_inputs(self) -> Tensors:
        mode = int(self.options._Popart.options.get("syntheticDataMode", 0))
        generator = torch.Generator().manual_seed(0)
        inputs = {}
        for (name, spec), given in zip(self.inputs.items() if mode else (), self.arguments.tensors(), strict=False):
            inputs[name] = tensor = torch.zeros(given.shape, dtype=spec.dtype)
            if mode > 1 and tensor.is_floating_point():
                tensor.normal_(generator=generator) if mode == 2 else tensor.uniform_(-1, 1, generator=generator)
        return inputs


def _check_names(weights: Mapping[str, Weight], options: Options, replica_groups: ReplicaGroups) -> None:
    buffers = [name for name, weight in weights.items() if weight.kind == "Buffer"]
    for name in options._Popart.options.get("updatableNamedBuffers", ()):
        if name not in buffers:
            raise Error(f"Invalid updatable buffer '{name}': the model has no such buffer.{nearest(name, buffers)}")
    for name in replica_groups:
        if name not in weights:
            raise Error(f"There is no parameter '{name}' to group by replica.{nearest(name, weights)}")
        if weights[name].tensor.dim() == 0:
            raise Error(f"Scalars cannot be passed as per-replica weights: {name} needs a row for each group.")


def _describe(optimizer: torch.optim.Optimizer, weights: Mapping[str, Weight], options: Options) -> OptimizerSpec:
    names = {id(weight.tensor): name if weight.tensor.requires_grad else "" for name, weight in weights.items()}
    return optim_spec.describe(optimizer, names, options)


def _all_replicas(options: Options) -> int:
    return options.replication_factor * options.Distributed.numProcesses


def _grouping(kind: enums.CommGroupType, size: int, options: Options) -> Grouping:
    replicas = _all_replicas(options)
    size = {enums.CommGroupType.All: replicas, enums.CommGroupType.NoGrouping: 1}.get(kind, size)
    if size < 1 or replicas % size:
        raise Error(f"replicaGrouping cannot divide {replicas} replicas into groups of {size}.")
    return Grouping(size, replicas // size if kind == enums.CommGroupType.Orthogonal else 1)


def _micro_batch(tensor: torch.Tensor, options: Options) -> TensorSpec:
    """What the model sees of an input at one time."""
    shape, size = list(tensor.shape), options.input_group_size
    if 0 in shape:
        raise Error(f"Zero-sized tensors are unsupported (Got shape {shape}) as inputs. Is the batch empty?")
    if tensor.layout != torch.strided:
        raise Error(f"An input has the layout {tensor.layout}. Inputs must be dense: call to_dense() on it.")
    counts = options.device_iterations, options.replication_factor // size, options.Training.gradient_accumulation
    batch, parts = shape[0] if shape else 1, math.prod(counts)
    require(
        batch % parts == 0,
        f"Invalid batch dimension: In the input {tensor.shape}, the batch dimension ({batch}) must be a multiple of "
        f"Options.deviceIterations({counts[0]}) * (Options.replicationFactor({options.replication_factor}) / "
        f"Options.inputReplicaGrouping.input_group_size({size})) * Options.Training.gradientAccumulation({counts[2]}) "
        f"= {parts}, because every input is split into that many micro-batches. poptorch.DataLoader sees to that.",
    )
    dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
    return TensorSpec((batch // parts, *shape[1:]) if shape else (), dtype)
