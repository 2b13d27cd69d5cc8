"""The names that PopART reserves: prefixes of the tensors that training adds, and annotations of nodes."""

from collections.abc import Callable

from abele.sdk.names import GRADIENT, LOSS_SCALING, OPTIMIZER_STATE, UPDATED

RESTORED = "Restored___"

_HYPERPARAMETERS = """
    AdamBeta1 AdamBeta2 AdamEps DampeningScaleFactor1 LearningRate LossScaling MaxWeightNorm ScaledLearningRate0
    ScaledLearningRate1 ScaledMomentum1 ScaledWeightDecay1 Step WeightDecay WeightDecayScaleFactor0
    """.split()  # noqa: SIM905
_PREFIXES = {
    **{kind.capitalize(): prefix for kind, prefix in OPTIMIZER_STATE.items()},
    **{name: f"{name}___" for name in ("AdamUpdater", "LambR1Sq", "LambR2Sq", "RemoteArg", "Restored", "Stashed")},
    **{
        scope + name: f"{name[0].lower()}{name[1:]}___{scope.lower()}___"
        for scope in ("Default", "Specific")
        for name in _HYPERPARAMETERS
    },
    "AcclFinalOut": "AcclOutOfAcclUpdate___",
    "AcclToReduce": "AcclIntoReduce___",
    "AcclToUpdate": "AcclIntoUpdate___",
    "AutomaticLossScale": "AutomaticLossScaleProxy___",
    "FinalReducedGrad": "FinalReducedGradient___",
    "Gradient": GRADIENT,
    "LossScaling": LOSS_SCALING,
    "RandomSeed": "randomSeed___",
    "SeedModifier": "randomSeedModifier___",
    "UpdatedVar": UPDATED,
}
#: `reservedGradientPrefix` and its kin.
PREFIX_FUNCTIONS: dict[str, Callable[[], str]] = {
    f"reserved{name}Prefix": prefix.__str__ for name, prefix in _PREFIXES.items()
}

# Attributes of nodes. onnx's checker lets a node have any attribute that starts with two underscores.
VIRTUAL_GRAPH = "__ipu_number"
PIPELINE_STAGE = "__pipeline_stage"
EXECUTION_PHASE = "__execution_phase"
RECOMPUTE = "__recompute_output_in_backward_pass"
SERIALIZE_MATMUL = "__serialize_matmul_"
PARTIALS_TYPE = "__partials_type"
AVAILABLE_MEMORY = "__available_memory"
CONV_DITHERING = "__enable_conv_dithering"
TENSOR_LOCATION = "__output_tensor_location"
EXCLUDED_PATTERNS = "__exclude_patterns"
COMM_GROUP = "__collectiveCommGroup"

# Keys of a model's metadata. A slash and the name of a tensor follow each.
STREAM_MODE = "__replicated_stream_mode"
EXCHANGE_STRATEGY = "__exchange_strategy"
GROUP_TYPE = "__comm_group_type"
GROUP_SIZE = "__comm_group_size"
GROUP_STRIDE = "__comm_group_stride"
RETRIEVAL_MODE = "__variable_settings"
