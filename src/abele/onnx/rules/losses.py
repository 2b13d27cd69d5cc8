"""Loss functions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from abele import ops
from abele.errors import AbeleError
from abele.ir import TensorSpec, primitive
from abele.onnx.checks import info, spaced
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import torch_dtype
from abele.onnx.registry import Verbatim, graphcore, lowers
from abele.ops.bodies import local
from abele.torch_compat.autograd import Context
from abele.torch_compat.ctc import ctc_backward, ctc_forward


def _precise(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x


def _reduce(x: Tensor, reduction: str) -> Tensor:
    if reduction == "None":
        return x
    return x.sum() if reduction == "Sum" else x.mean() if x.is_floating_point() else x.sum() / x.numel()


@graphcore("IdentityLoss")
def identity_loss(x: Tensor, *, reduction: str = "Mean") -> Tensor:
    return _reduce(x, reduction).to(x.dtype)


@graphcore("L1")
def l1_loss(x: Tensor, *, lambda_: float, reduction: str = "Mean") -> Tensor:
    if x.dim() == 0:
        raise AbeleError("L1Op not valid for rank-0 tensor (scalar)")
    return (_reduce(_precise(x).abs(), reduction) * lambda_).to(x.dtype)


@graphcore("Nll")
def nll_loss(
    probabilities: Tensor,
    labels: Tensor,
    *,
    call: NodeContext,
    reduction: str = "Mean",
    ignoreIndex: int | None = None,
    inputIsLogProbability: int = 0,
) -> Tensor:
    if probabilities.dim() == 0:
        raise AbeleError(f"Invalid shape for prob tensor ({info(probabilities)})")
    if labels.shape != probabilities.shape[:-1]:
        raise Verbatim(
            f"The label tensor ({info(call.inputs[1])}) must have shape {spaced(probabilities.shape[:-1])} to match "
            f"all but the final dimension of the probabilities tensor ({info(probabilities)}) in {call.node}."
        )
    if labels.is_floating_point():
        raise AbeleError(f"Expected the label tensor NllOp to be an integer data type, not {info(labels)}.")
    labels, counted = labels.long(), None
    if ignoreIndex is not None:
        # An unsigned label stands for a negative index by wrapping.
        counted = labels != (ignoreIndex % 2**32 if call.inputs[1].dtype == torch.uint32 else ignoreIndex)
    # As in PopART, a label that names no class picks 0 and has no gradient.
    valid = (labels >= 0) & (labels < probabilities.shape[-1])
    logits = None if inputIsLogProbability else _logits_of(call, probabilities)
    source = probabilities if logits is None else probabilities.detach()
    picked = source.gather(-1, torch.where(valid, labels, 0).unsqueeze(-1)).squeeze(-1)
    picked = torch.where(valid, _precise(picked), 0)
    if not inputIsLogProbability:
        picked = _FlooredLog.apply(picked, probabilities.dtype == torch.float16)
    if logits is not None:
        picked = _PastSoftmax.apply(picked, logits, source, labels, valid)
    if counted is None:
        return _reduce(-picked, reduction).to(probabilities.dtype)
    losses = torch.where(counted, -picked, 0)
    total = losses.sum() / counted.sum().clamp_min(1) if reduction == "Mean" else _reduce(losses, reduction)
    return total.to(probabilities.dtype)


def _logits_of(call: NodeContext, probabilities: Tensor) -> Tensor | None:
    """The input of the Softmax over the last axis that gave these probabilities, if they have a gradient."""
    softmax = call.origin(probabilities, "Softmax")
    if softmax is None or not probabilities.requires_grad:
        return None
    axis = softmax.node.attributes.get("axis", -1 if softmax.node.opset >= 13 else 1)
    return softmax.inputs[0] if axis in (-1, probabilities.dim() - 1) else None


class _PastSoftmax(torch.autograd.Function):
    """PopART's SoftmaxGradDirect: a log-probability's gradient goes straight to the logits, so it cannot underflow."""

    @staticmethod
    def forward(
        context: Context, value: Tensor, logits: Tensor, softmax: Tensor, labels: Tensor, valid: Tensor
    ) -> Tensor:
        context.save_for_backward(softmax, labels, valid)
        return value.clone()

    @staticmethod
    def backward(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        softmax, labels, valid = context.saved_tensors
        chosen = labels.unsqueeze(-1) == torch.arange(softmax.shape[-1], device=labels.device)
        slope = (chosen.to(gradient.dtype) - softmax) * torch.where(valid, gradient, 0).unsqueeze(-1)
        return None, slope.to(softmax.dtype), None, None, None


class _FlooredLog(torch.autograd.Function):
    """The logarithm of a probability, which PopART keeps finite, and its gradient too, without letting that vanish."""

    @staticmethod
    def forward(context: Context, probability: Tensor, half: bool) -> Tensor:
        context.save_for_backward(probability)
        context.floor = 6.104e-5 if half else 1e-10
        return probability.clamp_min(6.104e-5 if half else 1e-7).log()

    @staticmethod
    def backward(context: Context, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient / context.saved_tensors[0].clamp_min(context.floor), None


@lowers("NegativeLogLikelihoodLoss", fixed=["weight"])
def negative_log_likelihood(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -(2**63), reduction: str = "mean"
) -> Tensor:
    """As in torch, the weights of the classes are not trained."""
    weight = None if weight is None else weight.detach()
    return F.nll_loss(x, target.long(), weight, ignore_index=ignore_index, reduction=reduction)


@lowers("SoftmaxCrossEntropyLoss", fixed=["weight"])
def cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -(2**63), reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    logarithms = torch.log_softmax(x, 1)
    return negative_log_likelihood(
        logarithms, target, weight, ignore_index=ignore_index, reduction=reduction
    ), logarithms


@graphcore("Ctc")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    *,
    reduction: str = "Mean",
    blank: int = 0,
    outDataType: int | str = 0,
    zeroInfinity: int = 0,
    enableReducedClassesInLabel: int = 0,
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient with respect to the log-probabilities, which PopART keeps for the backward pass."""
    integers = targets.long(), input_lengths.long(), target_lengths.long()
    losses, gradient = _Ctc.apply(*local([_precise(log_probs)]), *integers, blank, bool(zeroInfinity))
    losses = losses / target_lengths.clamp_min(1) if reduction == "Mean" else losses
    # PopART reads the attribute's integer field, which for any string is 0: undefined.
    dtype = torch_dtype(outDataType) if outDataType and isinstance(outDataType, int) else log_probs.dtype
    return _reduce(losses, reduction).to(dtype), gradient.to(dtype)


@primitive(lambda x, *_: [TensorSpec((x.shape[1],), x.dtype), TensorSpec.of(x)])
def onnx_ctc(
    x: Tensor, targets: Tensor, inputs: Tensor, labels: Tensor, blank: int, zero_infinity: bool
) -> list[Tensor]:
    """Each sample's loss and gradient. The lengths decide how much work is done, so a trace cannot look inside."""
    lengths = inputs.tolist(), labels.tolist()
    losses, alphas = ctc_forward(x, targets, *lengths, blank, zero_infinity)
    gradient = ctc_backward(torch.ones_like(losses), x, targets, *lengths, losses, alphas, blank, zero_infinity)
    return [torch.where(losses.isinf(), 0, losses) if zero_infinity else losses, gradient]


class _Ctc(torch.autograd.Function):
    @staticmethod
    def forward(context: Context, log_probs: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
        losses, gradient = onnx_ctc(log_probs, *arguments)
        context.save_for_backward(gradient)
        context.mark_non_differentiable(gradient)
        return losses, gradient

    @staticmethod
    def backward(context: Context, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return context.saved_tensors[0] * gradient[:, None], *[None] * 5


@graphcore("CtcBeamSearchDecoder")
def ctc_beam_search(
    log_probs: Tensor, lengths: Tensor, *, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> tuple:
    scores, path_lengths, paths = ops.ctc_beam_search(log_probs, lengths, blank, beam_width, top_paths)
    return scores, path_lengths.to(torch.uint32), paths.to(torch.uint32)
