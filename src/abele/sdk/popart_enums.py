"""PopART's enumerations. Their numbers are stored in models, and PopTorch programs pass them as plain integers."""

import enum
from enum import auto


class Choice(enum.IntEnum):
    """Counts from 0, prints by name, and is true even when it is 0, like the enumerations of a C++ binding."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


class AccumulateOuterFragmentSchedule(Choice):
    Scheduler = auto()
    Serial = auto()
    OverlapCycleOptimized = auto()
    OverlapMemoryOptimized = auto()


class AdamMode(Choice):
    Adam = auto()
    AdamNoBias = auto()
    AdaMax = auto()
    Lamb = auto()
    LambNoBias = auto()


class AdaptiveMode(Choice):
    AdaGrad = auto()
    RMSProp = auto()
    CenteredRMSProp = auto()
    AdaDelta = auto()


class AnchorReturnTypeId(Choice):
    Final = auto()
    EveryN = auto()
    All = auto()
    Sum = auto()


class AutodiffStitchStrategy(Choice):
    RecomputeMinimal = auto()
    RecomputeAllNonInputs = auto()
    AddFwdOutputs = auto()
    SafeAddFwdOutputs = auto()


class BatchSerializationBatchSchedule(Choice):
    Scheduler = auto()
    Isomorphic = auto()
    OverlapOnIo = auto()
    OverlapOnCompute = auto()


class BatchSerializationMethod(Choice):
    UnrollDynamic = auto()
    UnrollStatic = auto()
    Loop = auto()


class BatchSerializationTransformContext(Choice):
    Fwd = auto()
    Bwd = auto()
    Forward = Fwd
    Backward = Bwd


class CollectiveOperator(Choice):
    Add = auto()
    Mean = auto()
    Mul = auto()
    Min = auto()
    Max = auto()
    LogicalAnd = auto()
    LogicalOr = auto()
    SquareAdd = auto()
    Local = auto()


class CommGroupType(Choice):
    All = auto()
    Consecutive = auto()
    Orthogonal = auto()
    Ungrouped = auto()


class DataType(Choice):
    UINT8 = auto()
    INT8 = auto()
    FLOAT8_143 = auto()
    FLOAT8_152 = auto()
    UINT16 = auto()
    INT16 = auto()
    INT32 = auto()
    INT64 = auto()
    UINT32 = auto()
    UINT64 = auto()
    BOOL = auto()
    FLOAT = auto()
    FLOAT16 = auto()
    BFLOAT16 = auto()
    DOUBLE = auto()
    COMPLEX64 = auto()
    COMPLEX128 = auto()
    STRING = auto()
    UNDEFINED = auto()


class DeviceConnectionType(Choice):
    Always = auto()
    OnDemand = auto()
    Never = auto()


class DeviceSelectionCriterion(Choice):
    First = auto()
    Random = auto()


class DeviceType(Choice):
    IpuModel = auto()
    Cpu = auto()
    Ipu = auto()
    OfflineIpu = auto()
    Sim = auto()

    def __str__(self) -> str:
        return ("ipu-model", "cpu", "ipu", "offline-ipu", "sim")[self]


class ExchangeStrategy(Choice):
    JustInTime = auto()
    OverlapInnerLoop = auto()
    OverlapLoops = auto()
    OverlapStep = auto()


class ExecutionPhaseIOSchedule(Choice):
    Preload = auto()
    OnDemand = auto()


class ExecutionPhaseSchedule(Choice):
    Interleaving = auto()
    Batch = auto()
    BatchClusteredIO = auto()


class GradientTensorTrackingMethod(Choice):
    AllNonViewChangingGradientTensors = auto()
    ConvAndMatmulGradients = auto()
    GradientsOfUserSpecifiedTensors = auto()


class InitType(Choice):
    NoInit = auto()
    Zero = auto()


class Instrumentation(Choice):
    Outer = auto()
    Inner = auto()


class IrSerializationFormat(Choice):
    JSON = auto()


class MeanReductionStrategy(Choice):
    Running = auto()
    Post = auto()


class MergeVarUpdateType(Choice):
    Off = auto()
    All = auto()
    AutoLoose = auto()
    AutoTight = auto()


class PatternsLevel(Choice):
    NoPatterns = auto()
    Minimal = auto()
    Default = auto()
    All = auto()


class RecomputationType(Choice):
    NoRecompute = auto()
    Standard = auto()
    NormOnly = auto()
    Pipeline = auto()
    RecomputeAll = auto()


class RecomputeType(Choice):
    Undefined = auto()
    Checkpoint = auto()
    Recompute = auto()
    Recomputed = auto()


class RecoveryAction(Choice):
    IPU_RESET = auto()
    LINK_RESET = auto()
    PARTITION_RESET = auto()
    FULL_RESET = auto()


class ReductionType(Choice):
    Sum = auto()
    Mean = auto()
    NoReduction = auto()


class ReplicatedStreamMode(Choice):
    Replicate = auto()
    Broadcast = auto()


class ReplicatedTensorSharding(Choice):
    Off = auto()
    On = auto()


class SGDAccumulatorAndMomentum(Choice):
    Combined = auto()
    Separate = auto()


class ScatterReduction(Choice):
    Sum = auto()
    Max = auto()
    Min = auto()
    Mul = auto()
    NoReduction = auto()


class SubgraphCopyingStrategy(Choice):
    OnEnterAndExit = auto()
    JustInTime = auto()


class SyncPattern(Choice):
    Full = auto()
    SinglePipeline = auto()
    ReplicaAndLadder = auto()

    def __str__(self) -> str:
        return self.name[0].lower() + self.name[1:]


class SyntheticDataMode(Choice):
    Off = auto()
    Zeros = auto()
    RandomNormal = auto()
    RandomUniform = auto()


class TensorRemapType(Choice):
    FwdBwdReverse = auto()
    FwdBwd = auto()
    Fwd = auto()


class TensorStorage(Choice):
    OnChip = auto()
    OffChip = auto()


class TileSet(Choice):
    Compute = auto()
    IO = auto()


class VariableRetrievalMode(Choice):
    OnePerGroup = auto()
    AllReduceReplicas = auto()
    AllReplicas = auto()


class VirtualGraphMode(Choice):
    Off = auto()
    Manual = auto()
    Auto = auto()
    ExecutionPhases = auto()


class WeightDecayMode(Choice):
    Decay = auto()
    L2Regularization = auto()
