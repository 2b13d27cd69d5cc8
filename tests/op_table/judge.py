"""Decides whether results are wrong: further from the truth than eager PyTorch's own rounding explains."""

import torch
from op_table.samples import is_elementwise, strided

#: Abele may be this many times as far from the truth as eager PyTorch, or as one rounding.
_SLACK = 4


def fault_in(case, results, expected=None, signed_zeros=False):
    """What is wrong with a case's results, or None. Without `expected`, they are compared with eager's."""
    if len(results) != len(case.expected):
        return f"{len(results)} results, not {len(case.expected)}"
    for position, (got, eager) in enumerate(zip(results, expected or case.expected, strict=True)):
        if (got.shape, got.dtype) != (eager.shape, eager.dtype):
            return f"result {position} is {got.dtype}{list(got.shape)}, not {eager.dtype}{list(eager.shape)}"
        if case.arbitrary and not expected:
            continue
        got, eager = _real(got), _real(eager)
        wrong = ~_same(got, eager)
        if wrong.any() and got.is_floating_point() and case.arbitrary:
            # There is no truth to compare with, but other draws would change the leading digits.
            wrong &= ~((got - eager).abs() <= torch.finfo(got.dtype).eps ** 0.5 * eager.nan_to_num(0, 0, 0).abs().max())
        elif wrong.any() and got.is_floating_point():
            wrong &= ~_rounding_explains(case, position, got, eager)
        if signed_zeros and got.is_floating_point():
            wrong |= (got == 0) & (eager == 0) & (got.signbit() != eager.signbit())
        if wrong.any() and case.sample.extreme and is_elementwise(case.op):
            # At NaN and infinity, eager's kernels for vectors and for single elements can disagree.
            other = _real(case.eager(map(strided, case.tensors))[position])
            wrong &= _same(other, eager) | ~torch.isclose(got, other, rtol=1e-6, atol=0, equal_nan=True)
        if wrong.any():
            return f"result {position}: {_examples(case, wrong, got, eager)}"
    return None


def _real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _same(a, b):
    return (a == b) | ((a != a) & (b != b))


def _distance(a, b):
    """Zero where either is not finite, so that an infinity excuses nothing."""
    return (a.double() - b.double()).abs().nan_to_num(0, 0, 0)


def _size(tensor):
    return _distance(tensor, torch.zeros(()))


def _rounding_explains(case, position, got, eager):
    limits = torch.finfo(got.dtype)
    exact = _real(case.exact[position]).double() if case.exact else eager.double()
    error = _distance(eager, exact) + limits.eps / 2 * _size(exact).clamp(min=limits.tiny)

    def within(error):
        # Eager's worst error in a result stands for all the elements of that result that are of ordinary size.
        if not case.sample.extreme:
            error = error.max()
        elif not is_elementwise(case.op):
            error = error.maximum(error.where(exact.abs() < 100, 0).max())
        allowed = _SLACK * error
        near = ((got.double() - exact).abs() <= allowed) | ((got.double() - eager.double()).abs() <= allowed)
        return near | _same(got, exact.to(got.dtype))

    if within(error).all() or not case.exact:
        return within(error)
    return within(error.maximum(_error_nearby(case, position, got.dtype)) + _error_of_order(case, position, got.dtype))


def _error_nearby(case, position, dtype):
    """Eager's worst error at arguments near these, since at any one it may round well by luck."""
    # Nothing is more exact than float64, but a formula loses as many digits in it as it does in float32.
    low = case.dtype if case.dtype in (torch.float16, torch.bfloat16) else torch.float32
    scale = torch.finfo(dtype).eps / torch.finfo(low).eps if dtype == torch.float64 else 1
    worst = torch.zeros((), dtype=torch.float64)
    for seed in range(6):
        tensors = case.nearby(low, 2**-6, seed)
        if (rough := case.computed_in(low, tensors)) and (exact := case.computed_in(torch.float64, tensors)):
            worst = worst.maximum(_without_jumps(rough[position], exact[position], low) * scale)
    return worst


def _error_of_order(case, position, dtype):
    """What summing in another order may cost. Half precision is summed in float32."""
    working = torch.float64 if dtype == torch.float64 else torch.float32
    step, exact = torch.finfo(working).eps, case.exact[position]
    # A running sum of n terms of one sign is off by some share of the root of n roundings.
    terms = 1 if is_elementwise(case.op) else max(tensor.numel() for tensor in [*case.tensors, exact])
    worst = step * terms**0.5 / 8 * _size(_real(exact))
    # Where terms cancel, it is off by as much as rounding the arguments would make it.
    for seed in range(4):
        if moved := case.computed_in(torch.float64, case.nearby(torch.float64, step, seed)):
            worst = worst.maximum(_without_jumps(moved[position], exact, working))
    return worst


def _without_jumps(results, exact, dtype):
    """How far apart they are, except where that is no rounding error: at a tie, say, or `floor` of a whole number."""
    distance = _distance(_real(results), _real(exact))
    return distance.where(distance <= torch.finfo(dtype).eps ** 0.5 * _size(_real(exact)).clamp(min=1), 0)


def _examples(case, wrong, got, eager):
    shown = []
    for place in map(tuple, wrong.nonzero()[:3].tolist()):
        given = [tensor[place].item() for tensor in case.tensors if tensor.shape == got.shape and not tensor.is_sparse]
        shown.append(f"{got[place].item()}, not {eager[place].item()}, at {list(place)} (arguments there: {given})")
    return f"{int(wrong.sum())} of {wrong.numel()} are wrong: " + "; ".join(shown)
