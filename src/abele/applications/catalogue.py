"""Which ops and patterns are built in. The compiler's stand-in reads this, so it does not load torch."""

from typing import NamedTuple

Key = tuple[str, str, int]


class Entry(NamedTuple):
    #: The module of this package, and the function in it.
    module: str
    forward: str
    #: The function that replaces autograd's gradient.
    gradient: str = ""
    #: The inputs that it changes, once for each weight update.
    updates: tuple[int, ...] = ()


OPS: dict[Key, Entry] = {
    ("ai.graphcore", "AutogradProxy", 1): Entry("elementwise", "proxy", "proxy_gradient"),
    ("ai.graphcore", "CopyTensor", 1): Entry("elementwise", "identity"),
    ("ai.graphcore", "L1Distance", 1): Entry("matrices", "l1_distance"),
    ("ai.graphcore", "L2Distance", 1): Entry("matrices", "l2_distance"),
    ("ai.graphcore", "Nms", 1): Entry("detection", "suppress"),
    ("ai.graphcore", "RemapCE", 1): Entry("elementwise", "identity"),
    ("ai.graphcore", "ReplicatedAllReduceTP", 1): Entry("replicated", "sum_in_one_pass", "sum_in_one_pass_gradient"),
    ("ai.graphcore", "ReplicatedAllToAll", 1): Entry("replicated", "all_to_all"),
    ("ai.graphcore", "SimulatedQuant", 1): Entry("quantization", "simulate", "simulate_gradient"),
    ("ai.graphcore", "StaticSparseMatmul", 1): Entry("matrices", "block_sparse_product"),
    ("com.acme", "Cube", 1): Entry("elementwise", "cube"),
    ("com.acme", "ExpMovAvg", 1): Entry("elementwise", "moving_average", updates=(1,)),
    ("custom.ops", "FastSigmoid", 1): Entry("elementwise", "spike", "fast_sigmoid_gradient"),
    ("custom.ops", "Heaviside", 1): Entry("elementwise", "spike", "heaviside_gradient"),
    ("custom.ops", "LeakyRelu", 1): Entry("elementwise", "leaky_relu"),
    ("custom.ops", "StraightThroughEstimator", 1): Entry("elementwise", "strict_spike", "unchanged_gradient"),
    ("optimum.custom_ops", "GroupQuantizeDecompress", 1): Entry("quantization", "decompress"),
    ("poptorch.custom_ops", "FastGatherLastDim", 1): Entry("matrices", "gather_last"),
}

#: These saved memory or time, or did the work of an op above.
PATTERNS = ("AutogradProxyOpPattern", "ExpMovAvgPattern", "RemoveAllReducePattern", "ResidualAddInPlacePattern")
