"""`InferenceSession` and `TrainingSession`."""

import copy
import operator
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from abele.frontends.popart import checks, model_files
from abele.frontends.popart.dataflow import DataFlow, InputShapeInfo
from abele.frontends.popart.devices import DeviceInfo
from abele.frontends.popart.errors import RunFailure, needs_poplar, popart_exception, popart_runtime_error, translated
from abele.frontends.popart.needed_patterns import check_needed_patterns
from abele.frontends.popart.optimizers import Optimizer
from abele.frontends.popart.options import Patterns, SessionOptions
from abele.frontends.popart.program import CompiledGraph
from abele.frontends.popart.stepio import CallbackFailure, IStepIO, IWeightsIO, Streams
from abele.frontends.popart.tensor_info import TensorInfo, info_of
from abele.frontends.popart.weights import HostWeights
from abele.ir import RANDOM_KEY, Tensors
from abele.runtime import Engine, distributed, saved
from abele.sdk.fates import nearest
from abele.sdk.popart_enums import DeviceConnectionType, DeviceType, SyntheticDataMode

_FORWARD_ONLY = "implicitPipeliningFwdOnly"
_WORD = 2**32


class _Session:
    """A model that is checked and traced when the session is created, and compiled by `prepareDevice`."""

    @translated
    def __init__(
        self,
        fnModel: model_files.Source,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None,
        patterns: Patterns | None,
        userOptions: SessionOptions | None,
        name: str,
        loss: str = "",
        optimizer: Optimizer | None = None,
    ) -> None:
        if not isinstance(deviceInfo, DeviceInfo):
            raise popart_exception(f"Must pass a valid deviceInfo to {type(self).__name__}::createFromOnnxModel")
        self._name, self._device, self._model = name, deviceInfo, model_files.load(fnModel)
        self._options = copy.deepcopy(userOptions) or SessionOptions()
        shapes = inputShapeInfo or InputShapeInfo()
        self._program = CompiledGraph(
            self._model, copy.copy(dataFlow), shapes, self._options, loss, copy.deepcopy(optimizer)
        )
        if optimizer:
            self._program.network.check_trainable(loss)
        if patterns:
            patterns._check()
            check_needed_patterns(self._program, patterns)
        self._engine = self._program.engine
        self._model = model_files.without_values(self._model, self._program.state)
        self._streams, self._weights = Streams(self._program), HostWeights(self._program)
        self._prepared = False
        self._weights_sent = not (optimizer and self._model.graph.initializer)
        #: How far the stream of this process's first replica lies from the seed.
        self._stream_offset = int(self._engine.read_random_state()[0, 0]) - self._program.seed
        self._synthetic: Tensors | None = None
        self._forward_engine: Engine | None = None

    #: What `abele.configure` has set.
    _abele_settings: Mapping[str, object] = {}

    def _abele_engine(self) -> Engine:
        return self._engine

    @property
    def dataFlow(self) -> DataFlow:
        return copy.copy(self._program.flow)

    @property
    def replicationFactor(self) -> int:
        return self._options._replicas()

    @property
    def accumulationFactor(self) -> int:
        return self._options._accumulation()

    def getInfo(self, id: str) -> TensorInfo:
        """The type and shape of a tensor, for one micro-batch on one replica."""
        spec = self._program.specs.get(id) or self._weights.spec(id)
        if spec is None:
            raise popart_exception(f"No Ir::Tensor with TensorId '{id}'.{nearest(id, self._tensor_ids())}")
        return info_of(spec)

    def _tensor_ids(self) -> set[str]:
        return {*self._program.specs, *self._weights.to_send, *self._weights.accumulators}

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        """An array for each anchor: [batches, accumulation, replicas] without the entries of 1, then its own shape."""
        streams = self._streams
        return {name: np.zeros(shape, streams.anchor_types[name]) for name, shape in streams.anchor_shapes.items()}

    # Preparing and running

    @translated
    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Make the session ready to run. Call it before `weightsFromHost` and `run`."""
        checks.check_device(self._program.nodes, self._options, self._device)
        if self._options.syntheticDataMode != SyntheticDataMode.Off:
            self._synthetic = self._streams.synthetic_inputs()
        if self._options.compileEngine:
            self._engine.compile()
        self._prepared = True
        if self._options.compileEngine and loadEngine and self._device.type != DeviceType.OfflineIpu:
            self.loadEngineAndConnectStreams()

    def loadEngineAndConnectStreams(self) -> None:
        if self._device.connectionType == DeviceConnectionType.Never:
            raise popart_runtime_error("Trying to load an engine on an offline device")
        if not (self._prepared and self._options.compileEngine):
            raise popart_runtime_error(
                "Trying to load an engine but no compiled engine. Call prepareDevice, with compileEngine left on."
            )
        if not self._device._attach_on_demand():
            raise popart_runtime_error("Failed to attach to device: other devices hold all the virtual IPUs.")

    def _require_prepared(self, call: str) -> None:
        if not self._prepared:
            raise popart_runtime_error(f"Devicex::prepare() must be called before Devicex::{call} is called.")

    def run(
        self, *args: IStepIO | str, stepio: IStepIO | None = None, programHandle: str = "", debugName: str = ""
    ) -> None:
        """Run `batchesPerStep` batches: `run(stepio)`, or `run(programHandle, stepio)` for another program."""
        if args and isinstance(args[0], str):
            programHandle, args = args[0], args[1:]
        given = args[0] if args else stepio
        if not isinstance(given, IStepIO):
            raise TypeError(f"run(): incompatible function arguments. It takes a PyStepIO, not {given!r}.")
        stepio = given
        if not (self._weights_sent and self._prepared and self._device.isAttached):
            self._get_ready()
        try:
            if programHandle:
                self._run_forward_only(programHandle, stepio)
            elif self._synthetic is None:
                stepio._run(self._engine, self._streams)
            else:
                stepio._offer(self._engine.run(self._synthetic))
        except CallbackFailure as failure:
            raise failure.__cause__ or failure from None
        except (RuntimeError, IndexError, ArithmeticError) as error:
            raise RunFailure(str(error)) from error

    def _get_ready(self) -> None:
        if self._device.connectionType == DeviceConnectionType.Never:
            raise popart_runtime_error("Offline IPU device is not configured for execution")
        if not self._weights_sent:
            raise popart_runtime_error(
                "Must call weightsFromHost before run as the model has initializers and the session has been created "
                "in training mode"
            )
        self._require_prepared("run(IStepIO &)")
        self.loadEngineAndConnectStreams()

    def _run_forward_only(self, handle: str, stepio: IStepIO) -> None:
        if handle != _FORWARD_ONLY or not self._options.createImplicitPipeliningFwdOnlyProgram:
            raise popart_exception(
                f"[Devicex::run] Program {handle} not found. The only other program is '{_FORWARD_ONLY}', "
                "which createImplicitPipeliningFwdOnlyProgram adds."
            )
        engine = self._forward_engine = self._forward_engine or self._program.make_engine(backward=False)
        engine.configure(self._engine.settings)
        engine.write_state(self._engine.read_state(copy=False))
        stepio._run(engine, self._streams)
        self._engine.write_state(engine.read_state(engine.written))

    # Weights

    @translated
    def weightsFromHost(self) -> None:
        """Give the device the host's weights and optimizer state."""
        self._weights.send()
        self._weights_sent = True

    @translated
    def weightsToHost(self) -> None:
        """Fetch the device's weights and optimizer state, for `readWeights`."""
        self._weights.receive(self._weights.on_device())

    @translated
    def readWeights(self, weightsIo: IWeightsIO) -> None:
        """Fill these arrays with the weights that `weightsToHost` fetched."""
        self._weights.read(weightsIo._arrays)

    @translated
    def writeWeights(self, weightsIo: IWeightsIO) -> None:
        """Change the host's weights, for `weightsFromHost`."""
        self._require_variable_weights("writeWeights")
        self._weights.write(weightsIo._arrays)

    @translated
    def resetHostWeights(
        self, modelProtoOrFilename: model_files.Source, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        """Take the host's weights from another model, for `weightsFromHost`."""
        self._require_variable_weights("resetHostWeights")
        self._weights.reset(model_files.load(modelProtoOrFilename), ignoreWeightsInModelWithoutCorrespondingHostWeight)
        self._weights_sent = not self._program.optimizer

    def _require_variable_weights(self, call: str) -> None:
        if self._options.constantWeights and not self._program.optimizer:
            raise popart_runtime_error(
                f"Cannot call {call} when constantWeights is set. Set `constantWeights` to False in the "
                "`SessionOption`s when initialising the session to enable this behaviour."
            )

    @translated
    def modelToHost(self, filename: model_files.Source) -> None:
        """Save the model with the device's weights and optimizer state. A new session resumes from that file."""
        self._require_prepared("weightsToHost(const std::map<TensorId, MutableVoidData> &)")
        model = self._weights.as_model(self._model)
        model_files.save(model, filename)
        self._model = model_files.without_values(model, {*self._program.state, *self._weights.extra_names()})

    @translated
    def updateExternallySavedTensorLocations(self, fromLocation: str, toLocation: str) -> None:
        """Make `modelToHost` write external tensors to a new file, so that the old one stays as a checkpoint."""
        model_files.move_external_file(self._model, fromLocation, toLocation)

    # Random numbers

    def _is_random(self) -> bool:
        routine = self._engine.step.routine
        return self._options.enableStochasticRounding or bool(routine and RANDOM_KEY in routine.reads)

    def setRandomSeed(self, seedValue: int) -> None:
        """The low 32 bits choose a stream and the high ones a place in it, so a run can resume at `getRandomSeed`."""
        if not 0 <= (seed := operator.index(seedValue)) < _WORD**2:
            raise TypeError(f"setRandomSeed(): incompatible function arguments. A seed is a uint64, not {seed}.")
        if self._is_random():
            self._require_prepared("setRandomSeedFromHost(uint64_t)")
            place, stream = divmod(seed, _WORD)
            self._engine.seed(stream)
            keys = self._engine.read_random_state()
            keys[:, 1] = place
            self._engine.write_random_state(keys)

    def getRandomSeed(self) -> int:
        """The value with which `setRandomSeed` resumes from here, or 0 if nothing is random."""
        if not self._is_random():
            return 0
        self._require_prepared("getRandomSeedToHost()")
        stream, place = self._engine.read_random_state()[0].tolist()
        return place % _WORD * _WORD + (stream - self._stream_offset) % _WORD

    def _require_random_state(self, verb: str, call: str) -> None:
        if not self._options.enableLoadAndOffloadRNGState:
            raise popart_runtime_error(
                f"Trying to {verb} the RNG state, but the session option enableLoadAndOffloadRNGState must be set to "
                "True."
            )
        self._require_prepared(call)

    def getRNGState(self) -> list[int]:
        """Every random stream, as 32-bit words. With synthetic data nothing is read from the device."""
        self._require_random_state("get", "getRngStateToHost")
        if self._synthetic is not None:
            return []
        return self._engine.read_random_state().numpy().view(np.uint32).ravel().tolist()

    def setRNGState(self, rngValue: Iterable[int]) -> None:
        """Restore what `getRNGState` gave."""
        self._require_random_state("set", "setRngStateFromHost")
        words, size = np.array(list(rngValue), dtype=np.uint32), 2 * self._engine.read_random_state().numel()
        if len(words) != size:
            raise popart_runtime_error(
                f"Devicex::setRngStateValue received rngState of size {len(words)}; was expecting size {size}"
            )
        self._engine.write_random_state(torch.from_numpy(words.view(np.int64)))

    # Saved executables

    def compileAndExport(self, filename: str) -> None:
        """Compile, and save the program with its weights. In a folder, the file is `executable.popef`."""
        self._require_exportable()
        self.prepareDevice(loadEngine=False)
        self.saveExecutable(os.path.expanduser(filename))

    def saveExecutable(self, path: str, savePopartMetadata: bool = True, saveVariables: bool = True) -> None:
        """Save the program with the device's weights, optimizer state and random state. The file is always whole."""
        self._save(path, "executable.popef")

    def saveVariables(self, path: str) -> None:
        """As `saveExecutable`. In a folder, the file is `variables.popef`."""
        self._save(path, "variables.popef")

    @translated
    def _save(self, path: str, name_in_folder: str) -> None:
        self._require_exportable()
        file = Path(path, name_in_folder) if os.path.isdir(path) else Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        saved.save(file, self._engine, "popart")

    @translated
    def loadExecutable(self, filename: str) -> None:
        """Carry on from a file that a session with the same inputs, anchors and weights saved."""
        if not os.path.isfile(filename):
            raise popart_exception(f"Could not open file {filename}")
        self._program.load_engine(filename, self._abele_settings)
        self._engine, self._weights = self._program.engine, HostWeights(self._program)
        self._weights.adopt_device_values()

    def _require_exportable(self) -> None:
        if self._device.type not in (DeviceType.Ipu, DeviceType.OfflineIpu):
            raise popart_exception(
                f"Executables for device type {self._device.type} cannot be saved. Use createOfflineIPUDevice."
            )

    # What only Poplar has

    def getCycleCount(self, id: str = "") -> NoReturn:
        needs_poplar("A count of IPU cycles")

    def getReport(self) -> NoReturn:
        needs_poplar("A PopVision report")

    def getSummaryReport(self, resetProfile: bool = True) -> NoReturn:
        needs_poplar("A summary of tiles and cycles")

    def getSerializedGraph(self) -> NoReturn:
        needs_poplar("A serialized Poplar graph")

    def getIr(self) -> NoReturn:
        needs_poplar("PopART's IR", "`abele.report(session)` describes the compiled program.")

    def _serializeIr(self, format: object) -> NoReturn:
        self.getIr()


class InferenceSession(_Session):
    """Runs a model's forward pass."""

    def __init__(
        self,
        fnModel: model_files.Source,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name)
        self.markHostWeightsInSync()

    @classmethod
    def fromIr(cls, ir: object, deviceInfo: DeviceInfo, name: str = "fromIr") -> NoReturn:
        raise popart_exception("Sessions of PopXL's IR are not supported. Build the model with popart.Builder.")

    def getAllTensorIds(self) -> set[str]:
        return self._tensor_ids()

    def checkInplacingAmbiguity(self) -> None:
        """No op here changes a tensor that another reads, so there is never one to report."""

    @translated
    def copyDeviceWeightsToHost(self) -> None:
        self._weights.adopt_device_values()
        self.markHostWeightsInSync()

    def markHostWeightsInSync(self) -> None:
        self._engine.level_copies.add("host")

    def markHostWeightsOutOfSync(self) -> None:
        self._engine.level_copies.discard("host")

    def areHostWeightsInSync(self) -> bool:
        return "host" in self._engine.level_copies

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        """Inert: sessions that share a device do not displace each other."""


class TrainingSession(_Session):
    """Runs a model, and updates its weights to lower `loss`, a scalar tensor."""

    def __init__(
        self,
        fnModel: model_files.Source,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        if not isinstance(optimizer, Optimizer) or not isinstance(loss, str):
            raise TypeError("TrainingSession takes the name of the loss tensor, and an optimizer such as popart.SGD.")
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name, loss, optimizer)

    def getTensorIds(self) -> set[str]:
        return self._tensor_ids()

    @translated
    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Change the optimizer's non-constant values. Nothing is recompiled."""
        assert self._program.optimizer
        self._program.optimizer._check_replacement(optimizer)
        self._program.replace_optimizer(copy.deepcopy(optimizer))

    @translated
    def broadcastWeights(self, rootRank: int = 0) -> None:
        """Give every process the host weights of one of them, for `weightsFromHost`."""
        if distributed.place().size > 1:
            distributed.join()
            values = {name: self._weights.to_send[name].clone() for name in self._program.state}
            distributed.broadcast(values.values(), rootRank)
            self._weights.replace(values)

    def updateEngineCache(self) -> None:
        """Inert: the cache is looked at whenever code is compiled."""

    def connectStreamToCallback(self, *args: object) -> NoReturn:
        needs_poplar("Connecting a Poplar stream", "Use PyStepIOCallback.")
