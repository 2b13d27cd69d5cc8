"""Matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.errors import AbeleError
from abele.onnx import fusions
from abele.onnx.checks import spaced
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import checked_shape, torch_dtype
from abele.onnx.graph import Graph
from abele.onnx.integers import quantized_matmul
from abele.onnx.registry import Verbatim, lowers
from abele.onnx.rules.arithmetic import check_broadcast, check_frames, same_type


def _check_operands(call: NodeContext, a: Tensor, b: Tensor) -> None:
    left, right = call.node.inputs[:2]
    for side, name, operand in ("lhs", left, a), ("rhs", right, b):
        if operand.dim() == 0:
            raise Verbatim(f"{call.node} doesn't support scalar tensor {name} as the {side} input")
    if a.shape[-1] != b.shape[max(b.dim() - 2, 0)]:
        raise Verbatim(
            f"{call.node} contracting dimensions unequal: "
            f"lhs '{left}' {spaced(a.shape)}, rhs '{right}' {spaced(b.shape)}"
        )
    check_frames(call, a.shape[:-2], b.shape[:-2])
    checked_shape([*a.shape[:-1], *b.shape[1:][-1:]])


def _check_serialization(a: Tensor, b: Tensor, mode: str, factor: int) -> None:
    """Splitting a product only saved the IPU's memory, but a split that it refused is still a mistake."""
    sizes = {
        "input_channels": ("input channels dim", a.shape[-2] if a.dim() > 1 else 1),
        "reducing_dim": ("reducing dimension", a.shape[-1]),
        "output_channels": ("output channels dim", b.shape[-1] if b.dim() > 1 else 1),
    }
    if mode not in sizes:
        raise AbeleError(f"Unsupport matmul serialisation mode {mode}")
    if factor <= 0:
        raise Verbatim(
            f"Invalid serialisation factor {factor}. Serialisation factor must be a non-zero positive integer."
        )
    if sizes[mode][1] % factor:
        raise Verbatim(
            f"Invalid serialisation factor {factor} for {sizes[mode][0]} {sizes[mode][1]}. "
            f"{mode} dim should be a multiple of the serialisation factor "
        )


@lowers("MatMul")
def matmul(
    a: Tensor,
    b: Tensor,
    *,
    call: NodeContext,
    output_type: str = "",
    serialize_matmul_mode: str = "none",
    serialize_matmul_factor: int = 1,
) -> Tensor:
    _check_operands(call, a, b)
    if serialize_matmul_mode != "none":
        _check_serialization(a, b, serialize_matmul_mode, serialize_matmul_factor)
    a, b = same_type(call, a, b)
    if not output_type:
        fused = fusions.attention(call, a, b)
        fused = quantized_matmul(call, a, b) if fused is None else fused
        return torch.matmul(a, b) if fused is None else fused
    return torch.matmul(a.float(), b.float()).to({"FLOAT": torch.float32, "FLOAT16": torch.float16}[output_type])


@lowers("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    call: NodeContext,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    of_bytes = None if transA else quantized_matmul(call, a, b, bool(transB))
    a, b = same_type(call, a.mT if transA else a, b.mT if transB else b)
    _check_operands(call, a, b)
    plain = a.dim() == b.dim() == 2 and a.is_floating_point()
    if c is not None and plain and of_bytes is None and c.dim() <= 2 and beta != 0:
        check_frames(call, (len(a), b.shape[1]), c.shape)
        return torch.addmm(same_type(call, a, c)[1], a, b, alpha=alpha, beta=beta)
    result = a @ b if of_bytes is None else of_bytes
    result = result if alpha == 1 else alpha * result
    if c is not None:
        check_broadcast(call, result, c)
        if beta == 0:  # A NaN in `c` does not count, and its gradient is zero.
            c = c.masked_fill(call.constant(True, torch.bool).to(c.device), 0)
        result = result + (c if beta == 1 else beta * c)
    return result.to(a.dtype)


@lowers("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands).to(operands[0].dtype)


@lowers("Det")
def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


@lowers("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *cache: Tensor | None,
    call: NodeContext,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Tensor | tuple[Tensor | None, ...]:
    """The common case is one torch op, which the backends have a kernel for."""
    unusual = cache or softcap or softmax_precision or max(left_window_size, right_window_size) >= 0
    if unusual or call.outputs > 1 or (mask is not None and (is_causal or mask.shape[-1] != key.shape[-2])):
        return call.by_definition()
    packed = query.dim() == 3
    if packed:
        heads = (query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads)
        query, key, value = (x.unflatten(2, (count, -1)).transpose(1, 2) for x, count in heads)
    if mask is not None:
        mask = torch.atleast_2d(mask if mask.dtype == torch.bool else mask.to(query.dtype))
    y = F.scaled_dot_product_attention(
        query,
        key,
        value.to(query.dtype),
        mask,
        is_causal=bool(is_causal),
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return y.transpose(1, 2).flatten(2) if packed else y


@lowers("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    call: NodeContext,
    prob_mod: Graph | None = None,
    scale: float | None = None,
    score_mod: Graph | None = None,
    softmax_precision: int = 0,
) -> Tensor:
    """Attention whose scores, and then whose probabilities, pass through a subgraph."""

    def modified(x: Tensor, graph: Graph | None) -> Tensor:
        return x if graph is None else call.inline(graph, [x])[0]

    dtype = torch_dtype(softmax_precision) if softmax_precision else torch.promote_types(query.dtype, torch.float32)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1).to(dtype) for x in (key, value))
    scores = query.to(dtype) @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    return (modified(modified(scores, score_mod).softmax(-1), prob_mod) @ value).to(query.dtype)
