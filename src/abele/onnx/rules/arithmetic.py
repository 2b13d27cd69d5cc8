"""Elementwise arithmetic, comparisons, logic and casts."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from abele.errors import AbeleError
from abele.onnx import fusions
from abele.onnx.checks import one_of, spaced, type_name
from abele.onnx.evaluate import NodeContext
from abele.onnx.files import checked_shape, torch_dtype
from abele.onnx.registry import GRAPHCORE, ONNX, Verbatim, graphcore, lowers
from abele.onnx.unsigned import signed
from abele.ops.bodies import local
from abele.torch_compat.autograd import Context


def _unary(op: str, function: Callable[[Tensor], Tensor], domain: str = ONNX) -> None:
    lowers(op, domain=domain)(lambda x: function(x))


for _op in "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p Neg".split():  # noqa: SIM905
    _unary(_op, getattr(torch, _op.lower()))
for _op in "IsNaN Reciprocal Sign Sin Sinh Sqrt Tan".split():  # noqa: SIM905
    _unary(_op, getattr(torch, _op.lower()))
_unary("Erf", lambda x: torch.erf(x).to(x.dtype))
_unary("Not", torch.logical_not)
_unary("BitwiseNot", torch.bitwise_not)
_unary("BitwiseNot", torch.bitwise_not, GRAPHCORE)
_unary("Expm1", torch.expm1, GRAPHCORE)
_unary("Log1p", torch.log1p, GRAPHCORE)
_unary("NearbyInt", torch.round, GRAPHCORE)
_unary("Square", torch.square, GRAPHCORE)


@lowers("Round")
@graphcore("Round")
def round_(x: Tensor, *, call: NodeContext) -> Tensor:
    if not call.legacy or not x.is_floating_point():
        return torch.round(x)
    whole = torch.trunc(x)
    return torch.where((x - whole).abs() == 0.5, whole + torch.sign(x), torch.round(x))


@lowers("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return torch.isinf(x) & torch.where(x > 0, bool(detect_positive), bool(detect_negative))


def check_broadcast(call: NodeContext, a: Tensor, b: Tensor) -> None:
    check_frames(call, a.shape, b.shape)


def check_frames(call: NodeContext, a: Sequence[int], b: Sequence[int]) -> None:
    if any(m != n and 1 not in (m, n) for m, n in zip(reversed(a), reversed(b), strict=False)):
        raise Verbatim(f"np broadcasting failed on '{call.node}', frames {list(a)} and {list(b)} are not aligned")
    checked_shape([m if n == 1 else n for m, n in itertools.zip_longest(a[::-1], b[::-1], fillvalue=1)][::-1])


def same_type(call: NodeContext, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Refuse operands of two types, unless both are integers: the IPU made int32 of every int64."""
    if a.dtype == b.dtype:
        return a, b
    if {a.dtype, b.dtype} == {torch.int32, torch.int64}:
        return a.long(), b.long()
    raise Verbatim(
        f"np broadcasting failed on '{call.node}', incompatible types {type_name(a)} and {type_name(b)} "
        f"(shapes {spaced(a.shape)} and {spaced(b.shape)})"
    )


def _binary(
    op: str, function: Callable[..., Tensor], domain: str = ONNX, types: Callable[..., Sequence[Tensor]] = same_type
) -> None:
    @lowers(op, domain=domain)
    def rule(a: Tensor, b: Tensor, *, call: NodeContext, broadcast: int = 0, axis: int | None = None) -> Tensor:
        if broadcast and axis is not None:
            b = b.reshape(*b.shape, *[1] * (a.dim() - axis % a.dim() - b.dim()))
        check_broadcast(call, a, b)
        return function(*types(call, a, b))


def _half_by_scalar(call: NodeContext, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """PopART multiplies a float16 tensor by one float32 number, which `_multiply` then does in float32."""
    mixed = {a.dtype, b.dtype} == {torch.float16, torch.float32}
    return (a, b) if mixed and (a if a.dtype == torch.float32 else b).numel() == 1 else same_type(call, a, b)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return a * b if a.dtype == b.dtype else (a.float() * b.float()).half()


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _power(a: Tensor, b: Tensor) -> Tensor:
    if b.is_floating_point() and not a.is_floating_point():
        return torch.pow(a.double(), b.double()).to(a.dtype)
    common = torch.promote_types(a.dtype, b.dtype)
    return torch.pow(a.to(common), b.to(common)).to(a.dtype)


_binary("Add", operator.add)
_binary("Sub", operator.sub)
_binary("Mul", _multiply, types=_half_by_scalar)
_binary("Div", _divide)
_binary("Pow", _power, types=lambda call, a, b: (a, b))
_binary("Equal", torch.eq)
_binary("Greater", torch.gt)
_binary("GreaterOrEqual", torch.ge)
_binary("Less", torch.lt)
_binary("LessOrEqual", torch.le)
_binary("And", torch.logical_and)
_binary("Or", torch.logical_or)
_binary("Xor", torch.logical_xor)
for _domain in ONNX, GRAPHCORE:
    _binary("BitwiseAnd", torch.bitwise_and, _domain)
    _binary("BitwiseOr", torch.bitwise_or, _domain)
    _binary("BitwiseXor", torch.bitwise_xor, _domain)
_binary("BitwiseXnor", lambda a, b: ~(a ^ b), GRAPHCORE)
_binary("Atan2", torch.atan2, GRAPHCORE)
_binary("Fmod", torch.fmod, GRAPHCORE)
_binary("Remainder", torch.remainder, GRAPHCORE)


@lowers("Add", since=7)
def add(a: Tensor, b: Tensor, *, call: NodeContext) -> Tensor:
    check_broadcast(call, a, b)
    for product, bias in (a, b), (b, a):
        if (fused := fusions.linear(call, product, bias)) is not None:
            return fused
    return operator.add(*same_type(call, a, b))


@lowers("Pow", since=7)
def power(a: Tensor, b: Tensor, *, call: NodeContext) -> Tensor:
    check_broadcast(call, a, b)
    exponent = call.as_python(b) if b.dim() == 0 and a.is_floating_point() and not b.requires_grad else None
    return _power(a, b) if exponent is None else torch.pow(a, exponent)


@lowers("Mod")
def modulo(a: Tensor, b: Tensor, *, call: NodeContext, fmod: int = 0) -> Tensor:
    check_broadcast(call, a, b)
    return (torch.fmod if fmod else torch.remainder)(*same_type(call, a, b))


@lowers("BitShift", unsigned=True)
def bit_shift(x: Tensor, shift: Tensor, *, direction: str) -> Tensor:
    wide, shift = signed(x), signed(shift)
    if one_of("direction", direction, ("LEFT", "RIGHT")) == "LEFT":
        return (wide << shift).to(x.dtype)
    if x.dtype != torch.uint64:
        return (wide >> shift).to(x.dtype)
    # The top bit of a uint64 is no sign, so the first step must not copy it.
    return torch.where(shift == 0, wide, ((wide >> 1) & (2**63 - 1)) >> (shift - 1)).to(x.dtype)


def _fold(call: NodeContext, function: Callable[[Tensor, Tensor], Tensor], tensors: tuple[Tensor, ...]) -> Tensor:
    if call.node.opset < 8 and len({(tensor.shape, tensor.dtype) for tensor in tensors}) > 1:
        raise AbeleError(
            f"Inputs to {call.node.identifier} do not all the same type & shape. They broadcast from opset 8 on."
        )

    def combine(a: Tensor, b: Tensor) -> Tensor:
        check_broadcast(call, a, b)
        return function(*same_type(call, a, b))

    return functools.reduce(combine, tensors)


class EveryTie(torch.autograd.Function):
    """A maximum or minimum whose whole gradient goes to each element that equals it, where torch shares it out."""

    @staticmethod
    def forward(context: Context, extreme: Tensor, *sources: Tensor) -> Tensor:
        context.save_for_backward(extreme, *sources)
        return extreme.clone()

    @staticmethod
    def backward(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        extreme, *sources = context.saved_tensors
        return None, *(torch.where(source == extreme, gradient, 0).sum_to_size(source.shape) for source in sources)


def _extreme(op: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @lowers(op)
    def rule(*tensors: Tensor, call: NodeContext) -> Tensor:
        result = _fold(call, function, tensors)
        return EveryTie.apply(result.detach(), *local(tensors)) if call.legacy and result.requires_grad else result


_extreme("Max", torch.maximum)
_extreme("Min", torch.minimum)


@lowers("Sum")
def sum_(*tensors: Tensor, call: NodeContext) -> Tensor:
    return _fold(call, operator.add, tensors)


@lowers("Mean")
def mean(*tensors: Tensor, call: NodeContext) -> Tensor:
    return (_fold(call, operator.add, tensors) / len(tensors)).to(tensors[0].dtype)


@lowers("Where")
def where(condition: Tensor, a: Tensor, b: Tensor, *, call: NodeContext) -> Tensor:
    check_broadcast(call, a, b)
    return torch.where(condition.bool(), *same_type(call, a, b))


def with_corners(call: NodeContext, y: Tensor, x: Tensor, corners: Sequence[float | Tensor], slope: float) -> Tensor:
    """`y`, with the slope that PopART gave it where `x` lies exactly on a corner and torch picks another."""
    if not (call.legacy and y.requires_grad and corners):
        return y
    on_corner = functools.reduce(operator.or_, (x == corner for corner in corners))
    return torch.where(on_corner, y.detach() + slope * (x - x.detach()) if slope else y.detach(), y)


@lowers("Clip", since=12)
@lowers("Clip", fixed=["min", "max"])
def clip(
    x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None, *, call: NodeContext
) -> Tensor:
    """The bounds are attributes up to opset 10. PopART never trains them."""
    y, corners = x, list[Tensor | float]()
    for bound, clamp in (min, torch.clamp_min), (max, torch.clamp_max):
        if isinstance(bound, Tensor):
            corners.append((bound.detach() if call.legacy else bound).reshape(()).to(x.dtype))
        else:
            limits: torch.finfo | torch.iinfo = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
            if bound is None or not limits.min <= bound <= limits.max:
                continue
            corners.append(bound)
        y = clamp(y, corners[-1]).to(x.dtype)
    return with_corners(call, y, x, corners, slope=0)


@lowers("Cast", unsigned=True)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only float8, which `torch_dtype` refuses."""
    return x.to(torch_dtype(to))


@lowers("CastLike", unsigned=True)
def cast_like(x: Tensor, like: Tensor, *, call: NodeContext, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return call.folded(lambda value: value.to(like.dtype), x)


@lowers("BitCast", unsigned=True)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    if torch_dtype(to).itemsize != x.dtype.itemsize:
        raise AbeleError(f"{x.dtype} and {torch_dtype(to)} differ in width.")
    return x.view(torch_dtype(to))


@graphcore("Scale")
def scale_(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return (x * scale).to(x.dtype)


@graphcore("ScaledAdd")
def scaled_add(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | float | None = None,
    b_scale: Tensor | float | None = None,
    *,
    scale0: float = 1.0,
    scale1: float = 1.0,
) -> Tensor:
    """A scale that is given as an input takes the place of its attribute."""
    return (a * (scale0 if a_scale is None else a_scale) + b * (scale1 if b_scale is None else b_scale)).to(a.dtype)


@graphcore("AddBias")
def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    return x + bias.reshape(-1, *[1] * (x.dim() - 2))


@graphcore("IncrementMod")
def increment_mod(x: Tensor, *, increment: float, modulus: float) -> Tensor:
    if not x.is_floating_point():
        increment, modulus = int(increment), int(modulus)
    return torch.fmod(x + increment, modulus)


@graphcore("BinaryConstScalar")
def binary_const_scalar(x: Tensor, *, value: float, op: str, scalar_in_index: int) -> Tensor:
    functions = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _divide, "Pow": _power}
    number = x.new_full((), value)
    return functions[one_of("op", op, functions)](*((x, number) if scalar_in_index else (number, x)))
