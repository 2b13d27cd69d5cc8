"""Whether two runs of one computation agree, as far as rounding lets them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from abele.optim.plan import real, widened

_WIDTH, _LARGE = 4096, 1 << 16
#: How many times further than a nudge moves eager PyTorch's own result another may lie from it.
_SPREADS = 8
#: A compiled branch gives one of each pair, whichever way it goes.
_ONE_TYPE = ({torch.int32, torch.int64}, {torch.float32, torch.float64})


def sketch(tensor: Tensor) -> Tensor:
    """A few thousand sums with random signs, in which any part of a large tensor that is wrong shows."""
    if tensor.numel() < _LARGE:
        return tensor
    flat = real(tensor).reshape(-1)
    rows, dtype = len(flat) // _WIDTH, widened(flat.dtype)
    signs = torch.randint(2, (rows,), generator=torch.Generator().manual_seed(0), dtype=dtype).sub_(0.5)
    sums = (signs * (2 / math.sqrt(rows))) @ flat[: rows * _WIDTH].view(rows, _WIDTH).to(dtype)
    return torch.cat([sums, flat[rows * _WIDTH :].to(dtype)])


def _numbers(tensor: Tensor) -> Tensor:
    tensor = real(tensor)
    return tensor.to(
        widened(tensor.dtype) if tensor.dtype.itemsize > 1 and tensor.is_floating_point() else torch.float64
    )


def _gaps(one: Tensor, other: Tensor) -> Tensor:
    one, other = _numbers(one), _numbers(other)
    return (
        (one - other)
        .abs_()
        .nan_to_num_(math.inf, math.inf)
        .masked_fill_((one == other) | (one.isnan() & other.isnan()), 0)
    )


def typical(tensor: Tensor) -> float:
    """The size of its elements, but for those of a mask."""
    sizes = _numbers(tensor).abs()
    return float(sizes.masked_fill_(~(sizes < 1e18), 0).mean()) if sizes.numel() else 0.0


def gap(expected: Tensor, found: Tensor, tolerance: float, floor: float = 0, nudged: Sequence[Tensor] = ()) -> str:
    """How `found` differs, if that is more than `tolerance` of the values' size and than `nudged` runs differ."""
    if {expected.dtype, found.dtype} in _ONE_TYPE:
        expected = expected.to(found.dtype)
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return f"is {found.dtype}{list(found.shape)} in place of {expected.dtype}{list(expected.shape)}"
    if torch.equal(real(expected), real(found)):
        return ""
    spread = max((float(_gaps(expected, other).max()) for other in nudged if other.shape == expected.shape), default=0)
    tolerance *= expected.is_floating_point() or expected.is_complex()
    sizes = _numbers(expected).abs().nan_to_num_(0, 0).add_(size := typical(expected))
    gaps = _gaps(expected, found)
    if math.isinf(spread) or bool((gaps <= sizes.mul_(tolerance).add_(floor + _SPREADS * spread)).all()):
        return ""
    return f"is off by {float(gaps.max()):.3g} where its values are about {size:.3g}"


def first_gap(
    expected: Mapping[str, Tensor],
    found: Mapping[str, Tensor],
    precision: float,
    nudged: Sequence[Mapping[str, Tensor]] = (),
    family: Callable[[str], str] = lambda name: "",
) -> tuple[str, str] | None:
    """The first name whose values differ, and how. `precision` is the epsilon of the narrowest dtype in use.

    The values of one `family` come out of the same sums, so one that cancels is noise beside the rest.
    """
    tolerance = max(3e-4, 4 * precision)

    @functools.cache
    def floor(own: str) -> float:
        return 8 * precision * max(typical(tensor) for name, tensor in expected.items() if family(name) == own)

    for name in {**expected, **found}:
        if name not in expected or name not in found:
            if all((name in other) == (name in expected) for other in nudged):
                return name, "is missing" if name in expected else "is there, though it should not be"
            continue
        others = [other[name] for other in nudged if name in other]
        how = gap(expected[name], found[name], tolerance, 0, others)
        if how and family(name):
            how = gap(expected[name], found[name], tolerance, floor(family(name)), others)
        if how:
            return name, how
    return None
