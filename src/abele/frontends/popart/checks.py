"""The mistakes in options and annotations that PopART refuses when it creates a session."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from abele.frontends.popart import names
from abele.frontends.popart.devices import DeviceInfo
from abele.frontends.popart.errors import popart_exception, poplar_exception
from abele.frontends.popart.optimizers import Optimizer
from abele.frontends.popart.options import SessionOptions
from abele.ir import TensorSpec
from abele.onnx import Node
from abele.runtime import distributed
from abele.sdk.fates import nearest
from abele.sdk.popart_enums import (
    DeviceType,
    ExchangeStrategy,
    GradientTensorTrackingMethod,
    RecomputationType,
    RecomputeType,
    ReductionType,
    VirtualGraphMode,
)
from abele.sdk.popart_options import LOSS_SCALING_RANGES, PATTERNS

_MOST_LISTED = 10
#: For each mode of serialization: the operand and the axis that it splits, and what messages call that.
_SERIALIZED = {
    "input_channels": (0, -2, "input channels dim"),
    "reducing_dim": (0, -1, "reducing dimension"),
    "output_channels": (1, -1, "output channels dim"),
}


def _refuse(*cases: tuple[object, str]) -> None:
    """Raise the message of the first case whose condition holds."""
    for condition, message in cases:
        if condition:
            raise popart_exception(message)


def _listed(nodes: Sequence[Node]) -> str:
    more = f" and {len(nodes) - _MOST_LISTED} more" if len(nodes) > _MOST_LISTED else ""
    return ", ".join(map(str, nodes[:_MOST_LISTED])) + more


def _explicit(options: SessionOptions) -> bool:
    return options.useHostCopyOps and options.enableExplicitMainLoops


def check_options(options: SessionOptions, optimizer: Optimizer | None, strategies: Collection[int]) -> None:
    """`strategies` are the exchange strategies of the inputs and anchors."""
    mode, forward_only = options.virtualGraphMode, options.createImplicitPipeliningFwdOnlyProgram
    unsupported = "Implicit pipelining forward-only program is not supported"
    overlapped = {ExchangeStrategy.OverlapInnerLoop, ExchangeStrategy.OverlapLoops}.intersection(strategies)
    shared = options.enableDistributedReplicatedGraphs
    total, offset = options.globalReplicationFactor, options.globalReplicaOffset
    processes = distributed.place().size if shared else 1
    depths = {"any tensor": options.defaultBufferingDepth} | options.bufferingDepthMap
    _refuse(
        (
            options.enableGradientAccumulation and not optimizer,
            "Gradient Accumulation only available when training. Use batchesPerStep to run more batches.",
        ),
        (
            options.accumulationFactor > 1 and not options.enableGradientAccumulation,
            "enableGradientAccumulation is false, but accumulationFactor > 1. Turn it on, or set the factor to 1.",
        ),
        (
            options.replicatedGraphCount > 1 and not options.enableReplicatedGraphs,
            "enableReplicatedGraphs is false, but replicatedGraphCount > 1. Turn it on, or set the count to 1.",
        ),
        (shared and total < 1, f"Invalid globalReplicationFactor value: {total}, must be greater or equal than 1."),
        (shared and offset < 0, f"Invalid globalReplicaOffset value: {offset}, must be greater or equal than 0."),
        (
            shared and offset >= total,
            f"Invalid globalReplicaOffset value: {offset}. Global replica offset: {offset}, is larger than global "
            f"replication factor: {total}, or equal to it. Replicas are counted from 0.",
        ),
        (
            shared and options._replicas() > total,
            f"Invalid local replication factor: {options._replicas()}, larger than global replication factor: {total}. "
            "globalReplicationFactor counts the replicas of all processes.",
        ),
        (
            options.getGlobalReplicationFactor() != options._replicas() * processes,
            f"Invalid globalReplicationFactor value: {total}. There are {processes} "
            f"processes with {options._replicas()} replicas each. Start the program with poprun or torchrun, and let "
            "popdist.popart.configureSessionOptions set the options.",
        ),
        (
            options.accumulationAndReplicationReductionType == ReductionType.NoReduction,
            "accumulationAndReplicationReductionType must be ReductionType.Sum or ReductionType.Mean.",
        ),
        (
            options.executionPhaseSettings.phases > 1 and mode != VirtualGraphMode.ExecutionPhases,
            "> 1 execution phases requires VirtualGraphMode::ExecutionPhases",
        ),
        (
            options.enableExplicitMainLoops and not options.useHostCopyOps,
            "enableExplicitMainLoops requires useHostCopyOps.",
        ),
        (forward_only and options.enablePipelining and _explicit(options), f"{unsupported} with explicit pipelining."),
        (forward_only and not options.enablePipelining, f"{unsupported} without implicit pipelining."),
        (forward_only and not options.enableGradientAccumulation, f"{unsupported} without gradient accumulation."),
        (
            options.aliasZeroCopy and options.enablePipelining and not _explicit(options),
            "Alias zero copy is not supported with implicit pipelining.",
        ),
        (
            options.aliasZeroCopy and not options.explicitRecomputation,
            "Alias zero copy is currently not supported with implicit recomputation.",
        ),
        (ExchangeStrategy.OverlapStep in strategies, "ExchangeStrategy::OverlapStep is not yet supported."),
        (
            overlapped and (mode == VirtualGraphMode.Off or not _explicit(options)),
            "ExchangeStrategy::OverlapInnerLoop, ExchangeStrategy::OverlapLoops require SessionOptions::useHostCopyOps"
            ", explicit main loops and virtual graphs.",
        ),
        *(
            (
                depth < 1,
                f"Unable to support a buffering depth of {depth} for tensor {name} (minimum buffering depth is 1)",
            )
            for name, depth in depths.items()
        ),
    )
    if options.automaticLossScalingSettings.enabled:
        _check_loss_scaling(options, optimizer)


def _check_loss_scaling(options: SessionOptions, optimizer: Optimizer | None) -> None:
    settings, where = options.automaticLossScalingSettings, "[AutomaticLossScale transform]"
    chosen = settings.gradientTensorTrackingMethod == GradientTensorTrackingMethod.GradientsOfUserSpecifiedTensors
    method = "'GradientTensorTrackingMethod::GradientsOfUserSpecifiedTensors'"
    _refuse(
        (not optimizer, f"{where} Only compatible when doing training"),
        (
            optimizer and optimizer._rule().get("scaled_state"),
            "scaledOptimizerState and automaticLossScaling are not compatible.",
        ),
        (optimizer and optimizer._loss_scaling.isConst(), f"{where} The optimizer must have non-const loss scaling"),
        (
            options.enablePipelining and not options.enableGradientAccumulation,
            f"{where} Automatic loss scaling is not currently supported when the 'enablePipelining' SessionOption "
            "is set to 'true', but the 'enableGradientAccumulation' SessionOption is set to 'false'",
        ),
        (
            settings.toTrackTensors is not None and not chosen,
            f"{where} toTrackTensors has been set, but gradientTensorTrackingMethod has not been set to {method}.",
        ),
        (
            settings.toTrackTensors is None and chosen,
            f"{where} gradientTensorTrackingMethod set to {method} but 'toTrackTensors' has not been set",
        ),
        (chosen and not settings.toTrackTensors, f"{where} An empty list was set as the value of 'toTrackTensors'."),
        *(
            (
                not least <= getattr(settings, name) <= most,
                f"{where} Out of range value for '{name}'. It is {getattr(settings, name)}; use {least} to {most}.",
            )
            for name, (least, most) in LOSS_SCALING_RANGES.items()
        ),
    )


def check_names(inputs_and_outputs: Iterable[str]) -> None:
    for name in inputs_and_outputs:
        for prefix in (prefix for prefix in (names.GRADIENT, names.UPDATED, names.RESTORED) if prefix in name):
            raise popart_exception(f"Provided tensor {name} has an invalid name: clash with reserved prefix {prefix}")


def placed_nodes(nodes: Iterable[Node], needed: Collection[str], variable: Iterable[str]) -> list[Node]:
    """The nodes that would stand on an IPU: those that are needed, less those that are computed while compiling."""
    varying, placed = set(variable), []
    for node in nodes:
        constant = node.op in ("Constant", "Shape") or (node.reads and varying.isdisjoint(node.reads))
        if not constant and (node.effect or any(name in needed for name in node.outputs)):
            varying.update(node.outputs)
            placed.append(node)
    return placed


def check_annotations(nodes: Sequence[Node], options: SessionOptions, batches: int, training: bool) -> None:
    for node in nodes:
        for pattern in node.attributes.get(names.EXCLUDED_PATTERNS, ()):
            if pattern not in PATTERNS:
                raise popart_exception(f"Invalid pattern name '{pattern}' in {node}.{nearest(pattern, PATTERNS)}")
    manual = any(node.attributes.get(names.RECOMPUTE) == RecomputeType.Recompute for node in nodes)
    automatic = options.autoRecomputation != RecomputationType.NoRecompute
    if training and manual and automatic and options.executionPhaseSettings.phases < 2:
        raise popart_exception("A mixture of auto and manual recomputation is not supported")
    if options.enablePipelining:
        _check_pipeline(nodes, options, batches)
    if options.virtualGraphMode == VirtualGraphMode.Manual:
        # A node that runs a subgraph is placed by the nodes within it.
        missing = [node for node in nodes if names.VIRTUAL_GRAPH not in node.attributes and not node.subgraphs]
        _refuse(
            (
                nodes and len(missing) == len(nodes),
                "SessionOptions flag virtualGraphMode is VirtualGraphMode::Manual, but no Ops have been annotated "
                "with virtual graph information. Use builder.virtualGraph, or another mode.",
            ),
            (missing, f"Either all Ops must have their virtual graph ids set, or none must. See {_listed(missing)}."),
        )


def _check_pipeline(nodes: Sequence[Node], options: SessionOptions, batches: int) -> None:
    mode = options.virtualGraphMode
    ipus = {node: node.attributes[names.VIRTUAL_GRAPH] for node in nodes if names.VIRTUAL_GRAPH in node.attributes}
    count = len(set(ipus.values()))
    if mode == VirtualGraphMode.Off or (mode == VirtualGraphMode.Manual and count == 1 and not _explicit(options)):
        raise popart_exception(
            f"Pipelining requires more than 1 IPU (currently {count}) and the 'virtualGraphMode' session option "
            f"to not be VirtualGraphMode::Off (currently VirtualGraphMode::{mode.name})."
        )
    for node, ipu in ipus.items():
        _check_callee(node, ipu)
    stages = {node: node.attributes[names.PIPELINE_STAGE] for node in nodes if names.PIPELINE_STAGE in node.attributes}
    if stages and (missing := [node for node in nodes if node not in stages]):
        raise popart_exception(f"Only some ops have had their pipeline stage set. These lack one: {_listed(missing)}.")
    if mode != VirtualGraphMode.Manual and not stages:
        return
    stages = stages or ipus
    firsts: dict[int, Node] = {}
    made_in: dict[str, int] = {}
    for node, stage in stages.items():
        first = firsts.setdefault(stage, node)
        if stage < 0:
            raise popart_exception(f"Op has bad pipeline stage {stage}: {node}.")
        if node in ipus and ipus.get(first, ipus[node]) != ipus[node]:
            raise popart_exception(
                f"Ops {first} and {node} have the same pipeline stage {stage}, but different virtual graph ids. "
                "A stage must lie on one virtual graph."
            )
        for name in (name for name in node.reads if made_in.get(name, stage) > stage):
            raise popart_exception(
                f"Tensor {name} is consumed in an earlier pipeline stage than it is produced: stage {made_in[name]} "
                f"makes it, and {node} uses it in stage {stage}."
            )
        made_in |= dict.fromkeys(node.outputs, stage)
    accumulating = options.enableGradientAccumulation
    if (options.accumulationFactor if accumulating else batches) < len(firsts):
        raise popart_exception(
            f"For pipelining, depth ({'gradient accumulation factor' if accumulating else 'batchesPerStep'}) "
            f"must equal at least the number of pipeline stages ({len(firsts)})"
        )


def _check_callee(caller: Node, ipu: int) -> None:
    rule = "When pipelining, subgraph ops must have a virtual graph id"
    for node in caller.callee.nodes if caller.callee and caller.subgraphs else ():
        own, where = node.attributes.get(names.VIRTUAL_GRAPH), f'Op {node} in subgraph "{caller.name or caller.op}"'
        if own is None and node.op != "Constant":
            raise popart_exception(f"{where} does not have a virtual graph id. {rule} set.")
        if own not in (None, ipu):
            raise popart_exception(
                f"The virtual graph id {own} for {where} does not match the virtual graph id {ipu} of the calling op. "
                f"{rule} matching the calling op."
            )
        _check_callee(node, ipu)


def check_serialized_products(nodes: Iterable[Node], specs: Mapping[str, TensorSpec]) -> None:
    """A factor of `setSerializeMatMul` must divide the dimension that it splits."""
    for node in nodes:
        mode, factor = (node.attributes.get(names.SERIALIZE_MATMUL + key) for key in ("mode", "factor"))
        if node.op != "MatMul" or mode not in _SERIALIZED or not isinstance(factor, int):
            continue
        if factor < 1:
            raise popart_exception(
                f"Invalid serialisation factor {factor}. Serialisation factor must be a non-zero positive integer."
            )
        operand, axis, described = _SERIALIZED[mode]
        shape = specs[name].shape if (name := node.inputs[operand]) in specs else ()
        if len(shape) > 1 and shape[axis] % factor:
            error = popart_exception(
                f"Invalid serialisation factor {factor} for {described} {shape[axis]}. {mode} dim should be a "
                "multiple of the serialisation factor "
            )
            error.add_note(f"It was set for {node}.")
            raise error


def check_device(nodes: Iterable[Node], options: SessionOptions, device: DeviceInfo) -> None:
    for name in (name for name in options.engineOptions if "." not in name):
        raise poplar_exception(f"Engine options have names like 'debug.instrument'. Unrecognised option '{name}'")
    if device.type == DeviceType.Cpu:
        return
    if device.numIpus % options._replicas():
        raise popart_exception(
            "For replicated graphs, the number of IPUs must be divisible by the replication factor. "
            f"The device has {device.numIpus} IPUs for {options._replicas()} replicas."
        )
    available = device.numIpus // options._replicas()
    if options.virtualGraphMode == VirtualGraphMode.Auto and available > 1 and options.virtualGraphSplitRatios:
        ratios = options.virtualGraphSplitRatios
        _refuse(
            (len(ratios) != available, f"The size of virtualGraphSplitRatios must be equal to num_ipus, {available}."),
            (not all(0 < ratio < 1 for ratio in ratios), f"virtualGraphSplitRatios[i] must be in (0, 1): {ratios}."),
            (
                abs(sum(ratios) - 1) > 1e-6,
                f"Sum of virtualGraphSplitRatios[i] must be equal to 1.0, but found {sum(ratios):g}.",
            ),
        )
    for node in nodes if options.virtualGraphMode == VirtualGraphMode.Manual else ():
        if not 0 <= (ipu := node.attributes.get(names.VIRTUAL_GRAPH, 0)) < available:
            raise popart_exception(
                f"{node} has been assigned to an invalid virtual graph {ipu}. A replica has {available} IPUs."
            )
