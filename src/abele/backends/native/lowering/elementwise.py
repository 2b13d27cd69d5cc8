"""Ops that work on each element by itself."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from abele.backends.native.lowering.reductions import guarded, reduce
from abele.backends.native.lowering.registry import aten, lowers, require
from abele.backends.native.lowering.shapes import add_boxes
from abele.backends.native.scalar import COMPUTED_AS, Scalar, const
from abele.backends.native.tensor import Tensor, cast, full, pointwise, reshape
from abele.ir import TensorSpec

#: Functions that have no vector form here go through the C library, which is worth it for this many elements at most.
_FEW = 512
_SMALL_INTEGERS = (torch.int8, torch.uint8, torch.int16)
_SQRT_HALF, _GELU_SCALE, _GELU_CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


def apply(function: Callable[..., Scalar], dtype: torch.dtype, *operands: Any, result: Any = None) -> Tensor:
    """`function` of the operands, tensors and numbers alike, once each is converted to `dtype`."""
    wide = COMPUTED_AS[dtype]
    if dtype in _SMALL_INTEGERS:
        require(all(isinstance(x, Tensor) or fits(x, dtype) for x in operands))
        operands = _rounded(dtype, operands)

    def converted(*values: Scalar | float) -> Scalar:
        return function(*[value.to(wide) if isinstance(value, Scalar) else const(value, wide) for value in values])

    if not any(isinstance(operand, Tensor) for operand in operands):
        operands = (full((), operands[0], wide), *operands[1:])
    return pointwise(converted, *operands, dtype=result or wide)


def _rounded(dtype: torch.dtype, operands: Sequence[Tensor | float]) -> tuple[Tensor, ...]:
    return tuple(cast(x, dtype) if isinstance(x, Tensor) else full((), x, dtype) for x in operands)


def fits(number: float, dtype: torch.dtype) -> bool:
    """Torch refuses to fill a tensor with a number that overflows."""
    if dtype.is_floating_point:
        return not torch.finfo(dtype).max < abs(number) < math.inf
    return dtype == torch.bool or torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def common_dtype(*operands: Any) -> torch.dtype:
    """The type in which torch compares two operands."""
    samples = [torch.empty([0][: x.ndim], dtype=x.dtype) if isinstance(x, Tensor) else x for x in operands]
    dtype = torch.result_type(*samples)
    require(dtype.is_floating_point or all(isinstance(x, Tensor) or fits(x, dtype) for x in operands))
    return dtype


def _affordable(out: TensorSpec, operands: Sequence[Tensor | float], vector: bool = True) -> bool:
    """Whether a function has a vector form for this result, or else is computed seldom enough."""
    once = all(x.frozen for x in operands if isinstance(x, Tensor))
    return (vector and out.dtype != torch.float64) or out.numel <= _FEW or once


def _elementwise(function: Callable[..., Scalar], *ops: object) -> None:
    lowers(*ops)(lambda out, *operands: apply(function, out.dtype, *operands))


def _floating(function: Callable[..., Scalar], *ops: object, vector: bool = True) -> None:
    @lowers(*ops)
    def rule(out: TensorSpec, *operands: Tensor | float) -> Tensor:
        require(out.dtype.is_floating_point and _affordable(out, operands, vector))
        return apply(function, out.dtype, *operands)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + (-x).unary("exp"))


def _silu_backward(grad: Scalar, x: Scalar) -> Scalar:
    return grad * sigmoid(x) * (1 + x * (1 - sigmoid(x)))


def _lerp(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    near = weight.unary("abs") < 0.5
    return near.where(start, end) + near.where(weight, weight - 1) * (end - start)


def _sign(x: Scalar) -> Scalar:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _is_negative(x: Scalar) -> Scalar:
    """The sign bit."""
    return (x.bits() if x.dtype.is_floating_point else x) < 0


def _with_sign_of(size: Scalar, x: Scalar) -> Scalar:
    return _is_negative(x).where(-size.unary("abs"), size.unary("abs"))


def _sinh(x: Scalar) -> Scalar:
    size = x.unary("abs")
    less_one = size.unary("expm1")
    return _with_sign_of((size > 20).where(_cosh(x), (less_one + less_one / (less_one + 1)) * 0.5), x)


def _cosh(x: Scalar) -> Scalar:
    """The exponential may overflow where its half does not."""
    size = x.unary("abs")
    power = (size > 80).where(size * 0.5, size).unary("exp")
    return (size > 80).where(power * 0.5 * power, (power + 1 / power) * 0.5)


def _asinh(x: Scalar) -> Scalar:
    size = x.unary("abs")
    near = (size + size * size / (1 + (1 + size * size).unary("sqrt"))).unary("log1p")
    return _with_sign_of((size > 2**28).where(size.unary("log") + math.log(2), near), x)


def _acosh(x: Scalar) -> Scalar:
    near = (x - 1 + ((x - 1) * (x + 1)).unary("sqrt")).unary("log1p")
    return (x < 1).where(math.nan, (x > 2**28).where(x.unary("log") + math.log(2), near))


def _atanh(x: Scalar) -> Scalar:
    size = x.unary("abs")
    return _with_sign_of((size > 1).where(math.nan, (2 * size / (1 - size)).unary("log1p") * 0.5), x)


def _other_leg(x: Scalar) -> Scalar:
    return ((1 - x) * (1 + x)).unary("sqrt")


_elementwise(operator.mul, aten.mul.Tensor, aten.mul.Scalar)
_elementwise(operator.truediv, aten.div.Tensor, aten.div.Scalar, aten.true_divide.Tensor)
_elementwise(operator.neg, aten.neg.default)
_elementwise(operator.invert, aten.bitwise_not.default)
_elementwise(operator.and_, aten.bitwise_and.Tensor, aten.bitwise_and.Scalar)
_elementwise(operator.or_, aten.bitwise_or.Tensor, aten.bitwise_or.Scalar)
_elementwise(operator.xor, aten.bitwise_xor.Tensor, aten.bitwise_xor.Scalar)
_elementwise(Scalar.maximum, aten.maximum.default)
_elementwise(Scalar.minimum, aten.minimum.default)
_elementwise(_sign, aten.sign.default, aten.sgn.default)
_elementwise(_lerp, aten.lerp.Scalar, aten.lerp.Tensor)
_elementwise(lambda x: x.unary("abs"), aten.abs.default)
_elementwise(lambda x: const(0, x.dtype).maximum(x), aten.relu.default)
_elementwise(lambda x: 1 / x, aten.reciprocal.default)
_elementwise(lambda x: x.unary("sqrt"), aten.sqrt.default)
_elementwise(lambda x: 1 / x.unary("sqrt"), aten.rsqrt.default)
_elementwise(lambda grad, x, threshold: (x <= threshold).where(0, grad), aten.threshold_backward.default)
_elementwise(lambda grad, y: grad * (1 - y) * y, aten.sigmoid_backward.default)
_elementwise(lambda grad, y: grad * (1 - y * y), aten.tanh_backward.default)
_floating(sigmoid, aten.sigmoid.default)
_floating(lambda x: x * sigmoid(x), aten.silu.default)
_floating(_silu_backward, aten.silu_backward.default)
for _name in ("exp", "log", "tanh", "erf", "log1p", "expm1", "sin", "cos", "tan", "log2", "log10", "exp2", "atan"):
    _floating(operator.methodcaller("unary", _name), getattr(aten, _name).default)
_floating(lambda x: x.unary("erfc"), aten.erfc.default, vector=False)
_floating(lambda x, y: x.binary("pow", y), aten.pow.Tensor_Tensor, aten.pow.Scalar)
_floating(lambda y, x: y.binary("atan2", x), aten.atan2.default)
_floating(lambda x: x.binary("atan2", _other_leg(x)), aten.asin.default)
_floating(lambda x: _other_leg(x).binary("atan2", x), aten.acos.default)
_floating(_sinh, aten.sinh.default)
_floating(_cosh, aten.cosh.default)
_floating(_asinh, aten.asinh.default)
_floating(_acosh, aten.acosh.default)
_floating(_atanh, aten.atanh.default)
_elementwise(_with_sign_of, aten.copysign.Tensor, aten.copysign.Scalar)
_elementwise(lambda x, y: (y.ne(y) | (x > y)).where(x, y), aten.fmax.default)
_elementwise(lambda x, y: (y.ne(y) | (x < y)).where(x, y), aten.fmin.default)
lowers(aten.signbit.default)(lambda out, x: pointwise(_is_negative, cast(x, COMPUTED_AS[x.dtype]), dtype=torch.bool))


def _rounding(name: str) -> None:
    def rounded(x: Scalar) -> Scalar:
        return x.unary(name) if x.dtype.is_floating_point else x

    _elementwise(rounded, getattr(aten, name).default)


for _name in ("floor", "ceil", "trunc", "round"):
    _rounding(_name)


@lowers(aten.add.Tensor, aten.add.Scalar)
def _add(out: TensorSpec, x: Tensor | float, y: Tensor | float, alpha: float = 1) -> Tensor:
    return (alpha == 1 and add_boxes(x, y)) or apply(lambda a, b: a + b * alpha, out.dtype, x, y)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def _sub(out: TensorSpec, x: Tensor | float, y: Tensor | float, alpha: float = 1) -> Tensor:
    return apply(lambda a, b: a - b * alpha, out.dtype, x, y)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def _rsub(out: TensorSpec, x: Tensor | float, y: Tensor | float, alpha: float = 1) -> Tensor:
    return _sub(out, y, x, alpha)


@lowers(aten.addcmul.default)
def _addcmul(out: TensorSpec, x: Tensor, y: Tensor, z: Tensor, value: float = 1) -> Tensor:
    return apply(lambda a, b, c: a + b * value * c, out.dtype, x, y, z)


@lowers(aten.addcdiv.default)
def _addcdiv(out: TensorSpec, x: Tensor, y: Tensor, z: Tensor, value: float = 1) -> Tensor:
    return apply(lambda a, b, c: a + b * value / c, out.dtype, x, y, z)


@lowers(aten.pow.Tensor_Scalar)
def _pow(out: TensorSpec, x: Tensor, exponent: Any) -> Tensor:
    forms: dict[float, Callable[[Scalar], Scalar]] = {
        0: lambda v: const(1, v.dtype),
        1: lambda v: v,
        2: lambda v: v * v,
        3: lambda v: v * v * v,
        0.5: lambda v: v.unary("sqrt"),
        -0.5: lambda v: 1 / v.unary("sqrt"),
        -1: lambda v: 1 / v,
        -2: lambda v: 1 / (v * v),
    }
    require(out.dtype.is_floating_point or exponent in (0, 1, 2, 3))
    if exponent in range(4, 9) and out.dtype != torch.float64:
        return apply(lambda v: functools.reduce(operator.mul, [v.to(torch.float64)] * int(exponent)), out.dtype, x)
    require(exponent in forms or _affordable(out, [x]))
    return apply(forms.get(exponent, lambda v: v.binary("pow", exponent)), out.dtype, x)


def _divide_integers(op: str, out: TensorSpec, x: Tensor | float, y: Tensor | float) -> Tensor:
    require(out.dtype in (torch.int32, torch.int64))
    if isinstance(y, Tensor):
        y = guarded(y, pointwise(lambda v: v.eq(0), y, dtype=torch.bool), RuntimeError, "ZeroDivisionError")
    require(y != 0)
    return apply(lambda a, b: a.binary(op, b), out.dtype, x, y)


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide.default)
def _div(out: TensorSpec, x: Tensor | float, y: Tensor | float, rounding_mode: str | None = "floor") -> Tensor:
    if rounding_mode is None:
        return apply(operator.truediv, out.dtype, x, y)
    if not out.dtype.is_floating_point:
        return _divide_integers(f"{rounding_mode}_divide", out, x, y)
    require(out.dtype in (torch.float32, torch.float64) and _affordable(out, [x, y]))
    return apply(_floor_divide if rounding_mode == "floor" else lambda a, b: (a / b).unary("trunc"), out.dtype, x, y)


def _is_short_of(rest: Scalar, divisor: Scalar) -> Scalar:
    """Whether the rest of a division towards zero differs from that of a division downwards."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    rest = a.binary("fmod", b)
    nearly = (a - rest) / b - _is_short_of(rest, b).to(a.dtype)
    below = nearly.unary("floor")
    whole = nearly.eq(0).where(_with_sign_of(nearly, a / b), (nearly - below > 0.5).where(below + 1, below))
    return b.eq(0).where(a / b, whole)


@lowers(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(out: TensorSpec, x: Tensor | float, y: Tensor | float) -> Tensor:
    if not out.dtype.is_floating_point:
        return apply(lambda a, b, q: a - q * b, out.dtype, x, y, _divide_integers("trunc_divide", out, x, y))
    require(_affordable(out, [x, y]))
    return apply(lambda a, b: a.binary("fmod", b), out.dtype, *_rounded(out.dtype, (x, y)))


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(out: TensorSpec, x: Tensor | float, y: Tensor | float) -> Tensor:
    if not out.dtype.is_floating_point:
        return _divide_integers("remainder", out, x, y)
    operands = _rounded(out.dtype, (_fmod(out, x, y), y))
    return apply(lambda rest, b: _is_short_of(rest, b).where(rest + b, rest), out.dtype, *operands)


def _shift(left: bool, *ops: object) -> None:
    @lowers(*ops)
    def rule(out: TensorSpec, x: Any, y: Any) -> Tensor:
        require(not out.dtype.is_floating_point and out.dtype != torch.bool)

        def shifted(a: Scalar, b: Scalar) -> Scalar:
            if out.dtype == torch.uint8 and not left and y in range(8):
                return a.binary("shift_right", y)  # As in unpacking weights, whose range then shows.
            fits = (b >= 0) & (b < 8 * out.dtype.itemsize)
            if left:
                return fits.where(a.binary("shift_left", fits.where(b, 0)), 0)
            sign = -(a < 0).to(a.dtype)
            return fits.where((a ^ sign).binary("shift_right", fits.where(b, 0)), 0) ^ sign

        return apply(shifted, out.dtype, x, y)


_shift(True, aten.bitwise_left_shift, aten.__lshift__)
_shift(False, aten.bitwise_right_shift, aten.__rshift__)


@lowers(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def _clamp(out: TensorSpec, x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Tensor:
    # The second operand wins a tie, and a zero within the bounds keeps its sign.
    x = x if low is None else apply(Scalar.maximum, out.dtype, low, x)
    return x if high is None else apply(Scalar.minimum, out.dtype, high, x)


@lowers(aten.clamp_max.default, aten.clamp_max.Tensor)
def _clamp_max(out: TensorSpec, x: Tensor, high: Tensor | float) -> Tensor:
    return _clamp(out, x, None, high)


@lowers(aten.hardtanh.default)
def _hardtanh(out: TensorSpec, x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return _clamp(out, x, low, high)


@lowers(aten.smooth_l1_loss_backward.default)
def _smooth_l1_backward(out: TensorSpec, grad: Tensor, x: Tensor, y: Tensor, reduction: int, beta: float) -> Tensor:
    """Torch's decomposition, unlike its kernel, turns NaN into a gradient of zero."""
    share = 1 / out.numel if reduction == 1 else 1

    def gradient(g: Scalar, a: Scalar, b: Scalar) -> Scalar:
        gap = a - b
        return (gap <= -beta).where(const(-1, gap.dtype), (gap >= beta).where(1, gap / beta)) * share * g

    return apply(gradient, out.dtype, grad, x, y)


@lowers(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def _shrink_backward(out: TensorSpec, grad: Tensor, x: Tensor, reach: float) -> Tensor:
    return apply(lambda g, v, r: (v.unary("abs") <= r).where(0, g), out.dtype, *_rounded(out.dtype, (grad, x, reach)))


@lowers(aten.fill.Scalar)
def _fill(out: TensorSpec, x: Tensor, value: Any) -> Tensor:
    require(fits(value, out.dtype))
    return full(out.shape, value, out.dtype)


@lowers(aten.where.self)
def _where(out: TensorSpec, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    x, y = cast(x, out.dtype), cast(y, out.dtype)
    return pointwise(Scalar.where, cast(condition, torch.bool), x, y, dtype=out.dtype)


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(out: TensorSpec, x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    if not isinstance(value, Tensor):
        require(fits(value, out.dtype))
        value = full((), value, out.dtype)
    return _where(out, mask, value, x)


def _comparison(compare: Callable[[Scalar, Scalar], Scalar], op: Any) -> None:
    @lowers(op.Tensor, op.Scalar)
    def rule(out: TensorSpec, *operands: Tensor | float) -> Tensor:
        dtype = common_dtype(*operands)
        return apply(compare, dtype, *_rounded(dtype, operands), result=torch.bool)


_comparison(Scalar.eq, aten.eq)
_comparison(Scalar.ne, aten.ne)
for _name in ("lt", "le", "gt", "ge"):
    _comparison(getattr(operator, _name), getattr(aten, _name))


def _logical(function: Callable[..., Scalar], op: Any) -> None:
    lowers(op.default)(lambda out, *operands: apply(function, torch.bool, *operands))


_logical(operator.and_, aten.logical_and)
_logical(operator.or_, aten.logical_or)
_logical(operator.xor, aten.logical_xor)
_logical(operator.invert, aten.logical_not)


@lowers(aten.isin.Tensor_Tensor)
def _isin(out: TensorSpec, x: Tensor, among: Tensor, invert: bool = False, **_: object) -> Tensor:
    require(among.numel <= 10 * x.numel**0.145 or x.numel * among.numel <= 2**16)  # Beyond that, torch sorts.
    dtype = common_dtype(x, among)
    pairs = _rounded(dtype, (reshape(x, [*x.shape, 1]), reshape(among, [among.numel])))
    found = reduce(apply(Scalar.eq, dtype, *pairs, result=torch.bool), [-1], "max")
    return reshape(pointwise(operator.invert, found) if invert else found, out.shape)


@lowers(aten.isnan.default)
def _isnan(out: TensorSpec, x: Tensor) -> Tensor:
    return pointwise(lambda v: v.ne(v), x, dtype=torch.bool)


@lowers(aten.isinf.default)
def _isinf(out: TensorSpec, x: Tensor) -> Tensor:
    if not x.dtype.is_floating_point:
        return full(out.shape, False, torch.bool)
    return pointwise(lambda v: v.unary("abs").eq(math.inf), x, dtype=torch.bool)


def _gelu_tanh(x: Scalar) -> Scalar:
    return (_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))).unary("tanh")


@lowers(aten.gelu.default)
def _gelu(out: TensorSpec, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return apply(lambda v: 0.5 * v * (1 + _gelu_tanh(v)), out.dtype, x)
    return apply(lambda v: 0.5 * v * (1 + (v * _SQRT_HALF).unary("erf")), out.dtype, x)


@lowers(aten.gelu_backward.default)
def _gelu_backward(out: TensorSpec, grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    def exact(g: Scalar, v: Scalar) -> Scalar:
        density = (v * v * -0.5).unary("exp") * (_GELU_SCALE / 2)
        return g * (0.5 * (1 + (v * _SQRT_HALF).unary("erf")) + v * density)

    def approximated(g: Scalar, v: Scalar) -> Scalar:
        tanh = _gelu_tanh(v)
        return g * (0.5 * (1 + tanh) + 0.5 * v * (1 - tanh * tanh) * (_GELU_SCALE * (1 + 3 * _GELU_CUBIC * (v * v))))

    return apply(approximated if approximate == "tanh" else exact, out.dtype, grad, x)


@lowers(aten.view.dtype)
def _reinterpret(out: TensorSpec, x: Tensor, dtype: torch.dtype) -> Tensor:
    require({x.dtype, dtype} in ({torch.float32, torch.int32}, {torch.float64, torch.int64}))
    return pointwise(Scalar.bits, x, dtype=dtype)
