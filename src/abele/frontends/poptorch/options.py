"""`poptorch.Options`. What each option does away from an IPU is in `option_fates`."""

import copy
import os
from collections.abc import Mapping
from typing import Self

import torch

from abele.frontends.poptorch import options_file
from abele.frontends.poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern
from abele.frontends.poptorch.log import logger
from abele.frontends.poptorch.option_groups import (
    _DistributedOptions,
    _JitOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
    require_count,
)
from abele.frontends.poptorch.settings import Settings, require, require_type
from abele.frontends.poptorch.strategies import ExecutionStrategy, PipelinedExecution


class Options(Settings):
    """How a model is compiled and run. Setters return the object, so that calls can be chained."""

    def __init__(self) -> None:
        super().__init__(
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            device_iterations=1,
            log_dir=".",
            max_repeat_logs=4,
            auto_round_num_ipus=False,
            anchored_tensors={},
            output_mode=OutputMode.Default.value,
            output_return_period=1,
            connection_type=ConnectionType.Always.value,
            sync_pattern=SyncPattern.Full.value,
            available_memory_proportion={},
        )
        self._popart = _PopartOptions()
        self._jit = _JitOptions()
        self._precision = _PrecisionOptions(self._popart)
        self._training = _TrainingOptions(self._popart)
        self._distributed = _DistributedOptions()
        self._tensor_locations = _TensorLocationOptions()
        self._execution_strategy: ExecutionStrategy = PipelinedExecution()
        self._source_location_excludes: list[str] = []
        self._relax_optimizer_checks = False
        self._show_compilation_progress_bar = True
        self._module_namescope_enabled = True
        if cache := os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(cache)
        if defaults := os.environ.get("POPTORCH_DEFAULT_OPTIONS"):
            options_file.apply_json(self, defaults, "POPTORCH_DEFAULT_OPTIONS")

    @property
    def Training(self) -> _TrainingOptions:
        return self._training

    @property
    def Precision(self) -> _PrecisionOptions:
        return self._precision

    @property
    def Distributed(self) -> _DistributedOptions:
        return self._distributed

    @property
    def TensorLocations(self) -> _TensorLocationOptions:
        return self._tensor_locations

    @property
    def Jit(self) -> _JitOptions:
        return self._jit

    @property
    def _Popart(self) -> _PopartOptions:
        return self._popart

    @property
    def Popart(self) -> _PopartOptions:
        """The name of `_Popart` up to SDK 2.0."""
        return self._popart

    def _with(self, **values: object) -> Self:
        self.createOrSet(**values)
        return self

    def _with_popart(self, **values: object) -> Self:
        for key, value in values.items():
            self._popart.set(key, value)
        return self

    # The loop

    def deviceIterations(self, device_iterations: int) -> Self:
        """How many batches one call runs; in training, how many weight updates it makes."""
        require_count("deviceIterations", device_iterations)
        return self._with(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Self:
        """How many copies of the model share each batch."""
        require_count("replicationFactor", replication_factor)
        return self._with(replication_factor=replication_factor)

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Give the same inputs to all replicas in a group of this size. Set `replicationFactor` first."""
        if input_group_type == CommGroupType.All:
            raise ValueError("input_group_type cannot be All. Use Consecutive, with a group of every replica.")
        if input_group_type == CommGroupType.NoGrouping:
            input_group_size, input_group_type = 1, CommGroupType.Consecutive
        require_count("input_group_size", input_group_size)
        if input_group_size > self.replication_factor:
            raise ValueError(f"input_group_size cannot be larger than replication_factor ({self.replication_factor}).")
        if self.replication_factor % input_group_size:
            raise ValueError(f"input_group_size must be a factor of replication_factor ({self.replication_factor}).")
        return self._with(input_group_size=input_group_size, input_cgt=input_group_type)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        """Whether buffers that the model changes follow the first replica, or each replica keeps its own."""
        return self._with(broadcast_buffers=broadcast_buffers)

    def setExecutionStrategy(self, strategy: ExecutionStrategy) -> Self:
        """How the model's blocks form stages or phases."""
        require_type("strategy", strategy, ExecutionStrategy)
        self._execution_strategy = strategy
        return self

    def randomSeed(self, random_seed: int) -> Self:
        """Seed the model's random numbers, and torch's own on the host."""
        require_type("randomSeed", random_seed, int)
        self._with(random_seed=random_seed)
        torch.manual_seed(random_seed)
        return self

    def enableSyntheticData(self, enabled: bool) -> Self:
        """Run on random numbers in place of the inputs, to time the model alone."""
        return self._with_popart(syntheticDataMode=2 if enabled else 0)

    def updatableNamedBuffers(self, buffers: list[str]) -> Self:
        """The buffers that `copyNamedBuffersToDevice` copies."""
        return self._with_popart(updatableNamedBuffers=buffers)

    # Results

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Which micro-batches' results a call returns. The period is for `OutputMode.EveryN`."""
        require_type("output_mode", output_mode, OutputMode)
        _check_period(output_mode, output_return_period)
        return self._with(output_mode=output_mode.value, output_return_period=output_return_period or 1)

    def anchorMode(self, anchor_mode: OutputMode, anchor_return_period: int | None = None) -> Self:
        """The name of `outputMode` up to SDK 2.4."""
        return self.outputMode(anchor_mode, anchor_return_period)

    def defaultOutputMode(self) -> bool:
        """Whether the mode is left to the kind of model."""
        return self.output_mode == OutputMode.Default

    defaultAnchorMode = defaultOutputMode

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int | None = 1,
    ) -> Self:
        """Keep the tensor that `getTensorNames` calls `long_name`, for `getAnchoredTensor(short_name)`."""
        _check_period(output_mode, output_return_period)
        period = output_return_period if output_mode == OutputMode.EveryN else 1
        self.anchored_tensors[short_name] = [long_name, output_mode is None, output_mode, period]
        return self

    def disableModuleNamescope(self) -> Self:
        """Leave the path of submodules out of the names of tensors."""
        self._module_namescope_enabled = False
        return self

    # Compiling and attaching

    def enableExecutableCaching(self, path: str | os.PathLike[str] | None) -> Self:
        """Keep compiled code in this folder. `None` goes back to the default."""
        if path is None:
            return self._with_popart(enableEngineCaching=False)
        return self._with_popart(cachePath=os.fspath(path), enableEngineCaching=True)

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        """Whether a long compile shows its progress on a terminal."""
        self._show_compilation_progress_bar = show
        return self

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        """Do not warn of attributes that were added to the optimizer and that training ignores."""
        self._relax_optimizer_checks = relax
        return self

    def connectionType(self, connection_type: ConnectionType) -> Self:
        """When the model takes its device. With `Never` it can be compiled and saved but not run."""
        require_type("connection_type", connection_type, ConnectionType)
        return self._with(connection_type=connection_type.value)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        """Compile and save only: running the model is an error."""
        return self.connectionType(ConnectionType.Never)._with(ipu_version=ipu_version)

    def useIpuId(self, ipu_id: int) -> Self:
        """Take this virtual IPU, which one attached model holds at a time."""
        require_type("ipu_id", ipu_id, int)
        return self._with(ipu_id=ipu_id)

    def useIpuModel(self, use_model: bool) -> Self:
        """Lift the limits on the number of IPUs. Results do not change."""
        return self._with(use_model=use_model)

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        """Accept blocks that span a number of IPUs that is not a power of 2."""
        return self._with(auto_round_num_ipus=auto_round_num_ipus)

    # Recorded only

    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Self:
        """The share of each IPU's memory for scratch work, as in `{"IPU0": 0.5}`. It has no effect here."""
        form = 'Available memory proportions are expected to be in a dictionary such as {"IPU0": 0.5}.'
        require(isinstance(available_memory_proportion, Mapping), form)
        for key in available_memory_proportion:
            require(str(key)[:3] == "IPU" and key[3:].isdigit(), f"{form} Invalid key: {key}")
        return self._with(available_memory_proportion={int(k[3:]): v for k, v in available_memory_proportion.items()})

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        """How IPUs waited for each other. It has no effect here."""
        require_type("sync_pattern", sync_pattern, SyncPattern)
        return self._with(sync_pattern=sync_pattern.value)

    def enableStableNorm(self, enabled: bool) -> Self:
        """It has no effect, since normalisation always takes the stable form."""
        return self._with_popart(enableStableNorm=enabled)

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        """It has no effect, since there are no IPU cycles to count."""
        return self._with_popart(instrumentWithHardwareCycleCounter=log_cycle_count)

    def enableProfiling(self, profile_dir: str | None = None) -> Self:
        """Warn that no PopVision report is written. `abele.profile` times the kernels."""
        logger.warning("enableProfiling writes no PopVision report. Use abele.report(model) or torch.profiler.")
        report = {
            "debug.allowOutOfMemory": "true",
            "autoReport.directory": profile_dir or ".",
            "autoReport.all": "true",
        }
        return self._with_popart(engineOptions=self._popart.options.get("engineOptions", {}) | report)

    def logDir(self, log_dir: str) -> Self:
        """It has no effect, since no log file is written."""
        return self._with(log_dir=log_dir)

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        """It has no effect, since no message repeats."""
        return self._with(max_repeat_logs=2**64 - 1 if max_lines is None else max_lines)

    def modelName(self, name: str) -> Self:
        """It named the folder of a PopVision report, and has no effect here."""
        return self._with(model_name=name)

    def sourceLocationExcludes(self, excludes: list[str]) -> Self:
        """It has no effect: errors name the first line outside torch and Abele."""
        self._source_location_excludes = list(excludes)
        return self

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        """Add to `sourceLocationExcludes`."""
        return self.sourceLocationExcludes([*self._source_location_excludes, *excludes])

    # The whole set

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Apply a file of calls such as `deviceIterations(4)`. It is parsed, and no code in it is run."""
        options_file.apply_file(self, filepath)
        return self

    def from_json(self, string: str) -> Self:
        """Apply a JSON object such as `{"Training.gradientAccumulation": 4}`. A list gives several arguments."""
        options_file.apply_json(self, string, "the JSON options")
        return self

    def toDict(self) -> dict[str, object]:
        """Every recorded value, in one flat dictionary."""
        require(not self.defaultOutputMode(), "An output mode must be picked before serialisation. Call outputMode().")
        merged = self._execution_strategy.backendOptions() | self._popart.options | self._values
        return merged | self._training.toDict() | self._distributed.toDict() | self._tensor_locations.toDict()

    def clone(self) -> Self:
        """A copy that can be changed, even if this one is frozen."""
        return copy.deepcopy(self)


def _check_period(mode: OutputMode | None, period: int | None) -> None:
    require(mode in (None, *OutputMode), f"output_mode must be a poptorch.OutputMode, not {mode!r}.")
    if mode == OutputMode.EveryN:
        require(
            period and period > 0,
            f"EveryN anchor must have output_return_period set to valid positive integer, not {period}.",
        )
