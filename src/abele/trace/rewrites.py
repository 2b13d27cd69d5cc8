"""Ops that are recorded as other ops, so that a graph has one spelling for each idea."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from abele.ir import TensorSpec, primitive
from abele.torch_compat.schemas import OpOverload
from abele.trace.random import uniform

if TYPE_CHECKING:
    from abele.trace.recorder import Recorder

aten = torch.ops.aten
_Rule = TypeVar("_Rule", bound=Callable[..., object])
#: Each takes the recorder and the call's arguments, and runs under the recorder. `NotImplemented` declines.
REWRITES: dict[OpOverload, Callable[..., object]] = {}

#: The value that each of these ops fills its result with. Uninitialised memory reads as 0, on every backend.
FILLS: dict[object, Callable[..., float]] = {
    **dict.fromkeys((aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted), lambda *_: 0),
    **dict.fromkeys((aten.new_empty, aten.new_empty_strided, aten.zeros, aten.zeros_like), lambda *_: 0),
    **dict.fromkeys((aten.new_zeros, aten.zero), lambda *_: 0),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), lambda *_: 1),
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full, aten.scalar_tensor), lambda *args: args[-1]),
}


def rewrites(*ops: OpOverload) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        REWRITES.update(dict.fromkeys(ops, rule))
        return rule

    return register


@rewrites(aten.copy_.default)
def _copy(recorder: "Recorder", target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        source = torch.full((), source, dtype=target.dtype, device=target.device)
    return recorder.assign(target, source.to(target.device, target.dtype).expand(target.shape))


@rewrites(aten.fill_.Scalar, aten.fill_.Tensor)
def _fill(recorder: "Recorder", target: Tensor, value: Tensor | float) -> Tensor:
    return _copy(recorder, target, value)


@rewrites(aten._efficientzerotensor.default)
def _zeros_without_memory(recorder: "Recorder", shape: Sequence[int], **options: object) -> Tensor:
    """Autograd gives some gradients as a tensor that has no storage for a trace to follow."""
    return aten.zeros.default(shape, **options)


@rewrites(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _batch_norm(
    recorder: "Recorder",
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    *rest: float,
) -> tuple[Tensor, ...]:
    """`native_batch_norm` changes its running statistics, though its schema does not say so."""
    if mean is None or variance is None:
        return NotImplemented
    if not rest[0]:
        return aten._native_batch_norm_legit_no_training.default(x, weight, bias, mean, variance, *rest[1:])
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional(x, weight, bias, mean, variance, *rest)
    _copy(recorder, mean, new_mean)
    _copy(recorder, variance, new_variance)
    return tuple(results)


@rewrites(aten.unsafe_split.Tensor)
def _unsafe_split(recorder: "Recorder", x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    """The caller has promised that it does not rely on the pieces sharing memory with `x`."""
    return [recorder.fresh(piece) for piece in x.split(size, dim)]


@rewrites(aten.index.Tensor)
def _index(recorder: "Recorder", x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """A mask that is a constant selects a fixed number of elements."""
    for position, mask in enumerate(indices):
        if mask is not None and mask.dtype == torch.bool and mask.dim() and recorder.value(mask) is not None:
            if x.shape[position : position + mask.dim()] != mask.shape:
                raise IndexError(f"A mask of shape {list(mask.shape)} does not fit a tensor of shape {list(x.shape)}.")
            return aten.index.Tensor(x, [*indices[:position], *mask.nonzero().unbind(1), *indices[position + 1 :]])
        if mask is not None and mask.dtype == torch.bool:
            break
    return NotImplemented


@rewrites(aten.as_strided_copy.default)
def _strided_copy(recorder: "Recorder", x: Tensor, *layout: Any, **options: Any) -> Any:
    """Strides and offsets refer to the memory that the trace follows, which a backend may lay out otherwise."""
    return x.as_strided(*layout, **options).clone(memory_format=torch.contiguous_format)


@rewrites(aten.as_strided_scatter.default)
def _strided_scatter(recorder: "Recorder", x: Tensor, source: Tensor, *layout: Any, **options: Any) -> Any:
    memory = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0).clone()
    result = memory.as_strided(x.shape, x.stride(), x.storage_offset())
    result.as_strided(*layout, **options).copy_(source)
    return result


def _with_dense_index(op: OpOverload) -> None:
    @rewrites(op)
    def rule(recorder: "Recorder", x: Tensor, dim: int, index: Tensor, *rest: object, **options: object) -> Tensor:
        """For an expanded index, torch's CPU kernels move whole rows, even where the index covers only part of one."""
        if x.shape[1:] == index.shape[1:] or dim not in (0, -x.dim()) or index.is_contiguous():
            return NotImplemented
        return op(x, dim, index.contiguous(), *rest, **options)


for _op in (aten.gather.default, aten.scatter_add.default, aten.scatter_reduce.two):
    _with_dense_index(_op)


@primitive()
def determinant(op: OpOverload, matrices: Tensor) -> list[Tensor]:
    """Torch's determinants also give the LU factors, of the transposes if the matrices are contiguous."""
    return list(op(matrices.contiguous()))


def _with_fixed_factors(op: OpOverload) -> None:
    @rewrites(op)
    def rule(recorder: "Recorder", x: Tensor) -> tuple[Tensor, ...]:
        """The gradient expects the factors that go with the traced strides, whichever a backend has."""
        if x.is_complex():
            return NotImplemented
        return tuple(determinant(op, x if x.is_contiguous() else x.mT))


for _op in (aten._linalg_det.default, aten._linalg_slogdet.default):
    _with_fixed_factors(_op)


def _ctc_specs(log_probs: Tensor, targets: Tensor, *_: object) -> list[TensorSpec]:
    time, batch, _classes = log_probs.shape
    shapes = (batch,), (batch, time, 2 * targets.shape[-1] + 1)
    return [TensorSpec(shape, log_probs.dtype) for shape in shapes]


@primitive(_ctc_specs)
def padded_ctc_loss(log_probs: Tensor, targets: Tensor, *rest: object) -> list[Tensor]:
    """The table that the gradient needs is as wide as the longest target, so it is padded to the widest it can be."""
    wide = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    losses, table = aten._ctc_loss(wide, targets, *rest)
    table = torch.nn.functional.pad(table, (0, 2 * targets.shape[-1] + 1 - table.shape[2]), value=-torch.inf)
    return [losses.to(log_probs.dtype), table.to(log_probs.dtype)]


@rewrites(aten._ctc_loss.default, aten._ctc_loss.Tensor)
def _ctc_loss(recorder: "Recorder", *args: object) -> tuple[Tensor, ...]:
    return tuple(padded_ctc_loss(*args))


@rewrites(aten.multilabel_margin_loss_forward.default)
def _multilabel_margin_loss(recorder: "Recorder", x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, ...]:
    """For one unreduced sample, torch's shape rule disagrees with its kernel."""
    if x.dim() == 2 or reduction:
        return NotImplemented
    return aten.multilabel_margin_loss_forward.default(x, target, 2)


@rewrites(aten._cdist_backward.default, aten._pdist_backward.default)
def _distance_gradient(recorder: "Recorder", grad: Tensor, *rest: Any) -> Any:
    """The infinity norm's gradient goes to the difference that equals the distance, which a rounded one does not."""
    *points, p, distances = rest
    if distances.dtype not in (torch.float16, torch.bfloat16) or p != torch.inf:
        return NotImplemented
    wide = [x.float() for x in points]
    if len(wide) == 1:
        return aten._pdist_backward(grad.float(), *wide, p, aten._pdist_forward(*wide, p)).to(grad.dtype)
    return aten._cdist_backward(grad.float(), *wide, p, aten._cdist_forward(*wide, p, None)).to(grad.dtype)


def _draw(recorder: "Recorder", shape: Sequence[int]) -> Tensor:
    return uniform(recorder.random_key(), recorder.new_site(), list(shape))


@rewrites(aten.bernoulli.p)
def _bernoulli(recorder: "Recorder", like: Tensor, p: float = 0.5, generator: torch.Generator | None = None) -> Tensor:
    if generator is not None or not 0 <= p <= 1:
        return NotImplemented
    return (_draw(recorder, like.shape) < p).to(like.dtype)


@rewrites(aten.bernoulli_.float)
def _bernoulli_(
    recorder: "Recorder", target: Tensor, p: float = 0.5, generator: torch.Generator | None = None
) -> Tensor:
    return recorder.assign(target, aten.bernoulli.p(target, p, generator=generator))


@rewrites(aten.native_dropout.default)
def _dropout(recorder: "Recorder", x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = _draw(recorder, x.shape) < 1 - p
    return x * keep * (1 / (1 - p) if p < 1 else 0.0), keep


@rewrites(aten.rand.default)
def _rand(
    recorder: "Recorder",
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    if (dtype or torch.get_default_dtype()) != torch.float32:
        return NotImplemented
    return _draw(recorder, shape).to(device or "cpu")


@rewrites(aten.rand_like.default)
def _rand_like(
    recorder: "Recorder",
    like: Tensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    return _rand(recorder, like.shape, dtype or like.dtype, device or like.device)
