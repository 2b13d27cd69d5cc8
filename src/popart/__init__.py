"""PopART's public names, provided by Abele."""

# ruff: noqa: F401

from abele.frontends.popart.annotations import AttributeContextManager, KeyValueContextManager, NameContextManager
from abele.frontends.popart.builder import DEFAULT_OPSET as defaultAiOnnxOpset
from abele.frontends.popart.builder import Builder
from abele.frontends.popart.dataflow import AnchorReturnType, DataFlow, InputSettings, InputShapeInfo
from abele.frontends.popart.devices import DeviceInfo, DeviceManager, syncPatternFromString, syncPatternToString
from abele.frontends.popart.diagnostics import (
    DebugContext,
    DebugInfo,
    Logger,
    SourceLocation,
    closePoplarDebugInfo,
    getLogger,
    initializePoplarDebugInfo,
    packageHash,
    versionNumber,
    versionString,
)
from abele.frontends.popart.errors import (
    OutOfMemoryError,
    OutOfMemoryException,
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    poplar_exception,
    poplar_recoverable_runtime_error,
    poplar_runtime_error,
    poplar_system_runtime_error,
    poplar_unknown_runtime_error,
    poplar_unrecoverable_runtime_error,
    poplibs_exception,
)
from abele.frontends.popart.graphcore_ops import AiGraphcoreOpset1
from abele.frontends.popart.names import PREFIX_FUNCTIONS as _PREFIX_FUNCTIONS
from abele.frontends.popart.onnx_ops import onnx_opset as _onnx_opset
from abele.frontends.popart.op_catalogue import (
    OpDefinition,
    OperatorIdentifier,
    getSupportedOperations,
    getSupportedOperationsDefinition,
    getUnsupportedOperations,
)
from abele.frontends.popart.optimizers import (
    SGD,
    Adam,
    Adaptive,
    ClipNormSettings,
    ConstSGD,
    Optimizer,
    OptimizerValue,
    OptimizerValueMap,
)
from abele.frontends.popart.options import (
    AccumulateOuterFragmentSettings,
    AutodiffSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    ExecutionPhaseSettings,
    ExperimentalSettings,
    NumIOTiles,
    Patterns,
    ReplicatedCollectivesSettings,
    SessionOptions,
    TensorLocation,
    TensorLocationSettings,
)
from abele.frontends.popart.replicas import CommGroup, VariableSettings
from abele.frontends.popart.session import InferenceSession, TrainingSession
from abele.frontends.popart.stepio import IStepIO, IWeightsIO, PyStepIO, PyStepIOCallback, PyWeightsIO
from abele.frontends.popart.tensor_info import TensorInfo, getTensorInfo
from abele.frontends.popart.transformer import GraphTransformer, NumericsReport
from abele.sdk.popart_enums import (
    AccumulateOuterFragmentSchedule,
    AdamMode,
    AdaptiveMode,
    AnchorReturnTypeId,
    AutodiffStitchStrategy,
    BatchSerializationBatchSchedule,
    BatchSerializationMethod,
    BatchSerializationTransformContext,
    CollectiveOperator,
    CommGroupType,
    DataType,
    DeviceConnectionType,
    DeviceSelectionCriterion,
    DeviceType,
    ExchangeStrategy,
    ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule,
    GradientTensorTrackingMethod,
    InitType,
    Instrumentation,
    IrSerializationFormat,
    MeanReductionStrategy,
    MergeVarUpdateType,
    PatternsLevel,
    RecomputationType,
    RecomputeType,
    RecoveryAction,
    ReductionType,
    ReplicatedStreamMode,
    ReplicatedTensorSharding,
    ScatterReduction,
    SGDAccumulatorAndMomentum,
    SubgraphCopyingStrategy,
    SyncPattern,
    SyntheticDataMode,
    TensorRemapType,
    TensorStorage,
    TileSet,
    VariableRetrievalMode,
    VirtualGraphMode,
    WeightDecayMode,
)
from popart import builder, session, tensorinfo

__version__ = versionString()
defaultAiGraphcoreOpset = defaultAiOnnxMlOpset = 1
AiOnnxOpset6, AiOnnxOpset7, AiOnnxOpset8, AiOnnxOpset9, AiOnnxOpset10, AiOnnxOpset11 = map(_onnx_opset, range(6, 12))
globals().update(_PREFIX_FUNCTIONS)
