"""What computes each node on a GPU, and which nodes a CUDA graph cannot hold."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from abele.backends import replay
from abele.backends.cuda import attention, checks, products, random
from abele.ir import RANDOM_KEY, Primitive, Routine, bodies, constant, has_effect, spec_of
from abele.ir.trees import leaves
from abele.ops.formats import byte_convolution, byte_product
from abele.ops.parts import write_part
from abele.ops.recomputation import checkpoint_gradient, checkpoint_value
from abele.torch_compat.fake import states_shapes
from abele.torch_compat.schemas import OpOverload
from abele.trace import memory, untraced
from abele.trace.attention import dropped_attention, dropped_attention_backward
from abele.trace.placement import HOST, moved, placed
from abele.trace.random import seeded, uniform

aten = torch.ops.aten
Result = TypeVar("Result")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Torch has no CUDA kernel for these, and for the next ones none that takes integers.
CPU_ONLY = _names(
    """_add_relu _convert_weight_to_int4pack_for_cpu _dyn_quant_matmul_4bit _dyn_quant_pack_4bit_weight
    _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors _upsample_lanczos2d_aa
    _upsample_lanczos2d_aa_backward _weight_int4pack_mm_for_cpu histogram slow_conv3d_forward"""
)
_FLOATS_ONLY = _names(
    """_adaptive_avg_pool2d _trilinear _upsample_bicubic2d_aa _upsample_bilinear2d_aa addbmm addmm addmv avg_pool2d
    avg_pool3d baddbmm bmm convolution dot max_pool2d_with_indices max_pool3d_with_indices mm mv upsample_bicubic2d
    upsample_bilinear2d vdot"""
)
#: These have none for some dtypes of their first argument.
_NOT_IN = {
    **dict.fromkeys(("angle", "histc", "igamma", "igammac"), (torch.float16, torch.bfloat16)),
    "scatter_reduce": (torch.bool,),
}
#: The CUDA kernels of these read a value back, or may. So do those whose names hold one of the next words.
_WAITS = _names(
    """_fused_moving_avg_obs_fq_helper _fused_moving_avg_obs_fq_helper_functional _grouped_mm _pack_padded_sequence
    bincount geqrf histc index_fill isin linspace logspace median mode nanmedian ormqr repeat_interleave
    triangular_solve"""
)
_WAITING_FAMILIES = ("linalg", "cholesky", "lu_", "ctc_loss", "embedding_bag", "segment_reduce", "fake_quantize")
_NEVER_WAIT = _names("linalg_cross linalg_vector_norm")


def _strided_read(flat: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return aten.index.Tensor(flat, [checks.positions(flat, shape, strides, offset)])


def _strided_write(flat: Tensor, value: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    return aten.index_put.default(flat, [checks.positions(flat, value.shape, strides, offset)], value)


#: The primitives that Inductor can look into. It chooses layouts itself, so strides become positions.
FUSED: dict[object, Callable[..., object]] = {
    memory.strided_read: _strided_read,
    memory.strided_write: _strided_write,
    **{op: op.run for op in (uniform, dropped_attention, dropped_attention_backward)},
    **{op: op.run for op in (byte_product, byte_convolution)},
    **{op: op.run for op in (checkpoint_value, checkpoint_gradient)},
}


def for_gpu(routine: Routine, device: torch.device) -> Routine:
    """The routine with its constants on `device`, and with functions in place of the ops that do not suit a GPU."""
    routine = placed(routine, device)
    _adapt(routine, device)
    return routine


def _adapt(routine: Routine, device: torch.device, is_body: bool = False) -> None:
    checks.add_checks(routine)
    for node in reversed(list(routine.graph.nodes)):
        for body in bodies(node):
            _adapt(body, device, True)
        if node.target is seeded:
            node.target = random.restated(node) or seeded
        elif node.target is operator.getitem and node.args[1] in (1, 2) and "_norm" in _name(node.all_input_nodes[0]):
            _conform_statistics(node, device)
    products.make_channels_last(routine)
    attention.adapt(routine, device, is_body, why_apart)
    for node in reversed(list(routine.graph.nodes)):
        if node.target is aten._to_copy.default and not node.all_input_nodes:
            _fill(node, node.args[0], device)
        elif node.target is aten._to_copy.default and node.all_input_nodes[0].target is constant:
            _settle_constant(node, device)
    routine.drop_dead_code()


def _conform_statistics(node: fx.Node, device: torch.device) -> None:
    """A GPU keeps a norm's mean and deviation in float32, and in inference too. Only its gradient takes them so."""
    spec, graph = spec_of(node), node.graph
    with graph.inserting_after(node):
        if spec.numel:
            traced = graph.call_function(aten._to_copy.default, (node,), {"dtype": spec.dtype})
        else:
            traced = graph.call_function(aten.full.default, (spec.shape, 0), {"dtype": spec.dtype, "device": device})
    traced.meta = dict(node.meta)
    node.replace_all_uses_with(traced, lambda user: user is not traced and not _name(user).endswith("norm_backward"))


def _settle_constant(move: fx.Node, device: torch.device) -> None:
    """Move it once. A number becomes part of the kernel that uses it."""
    value = move.all_input_nodes[0].args[0]
    assert isinstance(value, Tensor)
    if value.dim() == 0 and value.dtype in (torch.float32, torch.float16, torch.int64, torch.int32, torch.bool):
        with untraced():
            _fill(move, value.item(), device)
    else:
        move.target, move.args, move.kwargs = constant, (value.to(device).contiguous(),), {}


def _fill(node: fx.Node, number: Argument, device: torch.device) -> None:
    node.target, node.args = aten.full.default, ([], number)
    node.kwargs = {"dtype": spec_of(node).dtype, "device": device}


def _name(node: fx.Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def lacks_kernel(node: fx.Node) -> bool:
    """Whether only the CPU can compute it."""
    if _name(node) in _FLOATS_ONLY:
        dtype = leaves(spec_of(node))[0].dtype
        return not (dtype.is_floating_point or dtype.is_complex)
    if _name(node) in _NOT_IN:
        return spec_of(node.all_input_nodes[0]).dtype in _NOT_IN[_name(node)]
    return _name(node) in CPU_ONLY


def why_apart(node: fx.Node) -> str:
    """Why a node of a routine that is `for_gpu` must run by itself, between the CUDA graphs. Empty if it need not."""
    op, name = node.target, _name(node)
    if checks.is_check(node):
        return ""
    if op is seeded:
        return "it draws from torch's generator, which the host must seed"
    if has_effect(node) or (isinstance(op, Primitive) and op not in FUSED):
        return "it runs as Python"
    if not isinstance(op, OpOverload):
        return ""
    if op.namespace != "aten":
        return "nothing shows that a CUDA graph can hold it"
    if lacks_kernel(node):
        return "PyTorch has no CUDA kernel for it, so the CPU computes it"
    if not states_shapes(op):
        return "Inductor cannot work out the shapes of its results"
    return "its kernel waits for the GPU" * _waits(node, name)


def _waits(node: Any, name: str) -> bool:
    if name in ("index_put", "_unsafe_index_put", "index"):
        return any(index is not None and spec_of(index).dtype in (torch.bool, torch.uint8) for index in node.args[1])
    if name in ("index_fill", "linspace", "logspace"):
        return "Tensor" in node.target.__name__
    in_family = any(name.lstrip("_").startswith(word) for word in _WAITING_FAMILIES) and name not in _NEVER_WAIT
    return in_family or name in _WAITS or torch.Tag.cudagraph_unsafe in node.target.tags


def kernel_for(node: fx.Node, device: torch.device) -> Callable[..., object]:
    """What to call for a node that runs by itself. Its results are on `device`, wherever they were computed."""
    if bodies(node):
        return replay.kernel_for(node, functools.partial(kernel_for, device=device))
    kernel = replay.kernel_for(node)
    if not isinstance(node.target, OpOverload | Primitive) or node.target is write_part:
        return kernel
    if isinstance(node.target, Primitive) and (node.target.effect or not node.all_input_nodes):
        # What has an effect is never tried twice.
        return lambda *args, **kwargs: moved(kernel(*args, **kwargs), device)
    on_host = lacks_kernel(node)

    def anywhere(*args: object, **kwargs: object) -> object:
        nonlocal on_host
        if not on_host:
            try:
                return kernel(*args, **kwargs)
            except NotImplementedError:
                on_host = True
        return moved(kernel(*moved(args, HOST), **moved(kwargs, HOST)), device)

    return anywhere


def as_function(routine: Routine, device: torch.device) -> Callable[..., Sequence[Tensor]]:
    """`replay.as_function` for a GPU."""
    routine = for_gpu(routine, device)
    function = replay.as_function(routine, functools.partial(kernel_for, device=device))
    if not attention.draws(routine):
        return function
    key = routine.reads.index(RANDOM_KEY)
    return lambda *args: with_seed(args[key], functools.partial(function, *args))


def with_seed(key: Tensor, function: Callable[[], Result]) -> Result:
    """Call it while torch's generator, from which the fused kernels of attention draw, is seeded from the key."""
    return seeded(key, -2, function)
