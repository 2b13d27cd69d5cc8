"""On an IPU int32 and int64 were one type, as were float32 and float64. It cast numbers, and took bytes as masks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abele.capture.observer import replacing, tensors_among

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
#: The wider of each pair.
WIDER = {torch.int32: torch.int64, torch.float32: torch.float64}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: The position and keyword of the values that a function writes into its first argument.
VALUES = {
    **dict.fromkeys(_names("index_add index_copy index_reduce"), (3, "source")),
    **dict.fromkeys(_names("scatter scatter_add scatter_reduce"), (3, "src")),
    **dict.fromkeys(_names("masked_scatter put"), (2, "source")),
    **dict.fromkeys(_names("__setitem__ masked_fill"), (2, "value")),
    "index_fill": (3, "value"),
    "index_put": (2, "values"),
}
#: Those of an argument that must be int64.
_INDICES = {
    **dict.fromkeys(_names("gather index_add index_copy index_fill index_reduce index_select"), (2, "index")),
    **dict.fromkeys(_names("scatter scatter_add scatter_reduce"), (2, "index")),
    **dict.fromkeys(_names("cross_entropy nll_loss multi_margin_loss multilabel_margin_loss"), (1, "target")),
    **dict.fromkeys(_names("max_unpool1d max_unpool2d max_unpool3d take_along_dim"), (1, "indices")),
    **dict.fromkeys(_names("take put"), (1, "index")),
    "tensor_split": (1, "tensor_indices_or_sections"),
    "embedding": (0, "input"),
}
#: Those of a mask, which torch 2.0 took as bytes too.
_MASKS = {
    **dict.fromkeys(_names("masked_fill masked_scatter masked_select"), (1, "mask")),
    **dict.fromkeys(_names("__getitem__ __setitem__ index_put"), (1, "indices")),
    "where": (1, "condition"),
}
#: Functions that convert their numbers to the dtype of the result, and in torch refuse one that does not fit.
_CONVERTING = _names(
    """__setitem__ add clamp clamp_max clamp_min clip constant_pad_nd fill full full_like hardtanh index_fill
    masked_fill new_full pad pow scatter sub threshold _threshold"""
)
#: Their kernels want one dtype, though their rules for shapes do not say so.
_FUSSY = _names(
    """__matmul__ __rmatmul__ addbmm addmm addmv baddbmm bmm complex cross einsum heaviside inner matmul mm mv polar
    tensordot"""
)
_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32)


def are_one_type(one: torch.dtype, other: torch.dtype) -> bool:
    return WIDER.get(one, one) == WIDER.get(other, other)


def like(value: Any, target: Tensor) -> Any:
    """`value` in the dtype of `target`, if that is the same type."""
    return value.to(target.dtype) if isinstance(value, Tensor) and are_one_type(value.dtype, target.dtype) else value


def _changed(
    args: Arguments, kwargs: Keywords, where: tuple[int, str], change: Callable[[object], object]
) -> tuple[Arguments, Keywords]:
    position, keyword = where
    if keyword in kwargs:
        return args, kwargs | {keyword: change(kwargs[keyword])}
    return (*args[:position], *map(change, args[position : position + 1]), *args[position + 1 :]), kwargs


def _as_index(value: object) -> object:
    return value.long() if isinstance(value, Tensor) and value.dtype in _NARROW_INTEGERS else value


def _as_mask(value: Any) -> object:
    if type(value) in (tuple, list):
        return type(value)(map(_as_mask, value)) if any(isinstance(item, Tensor) for item in value) else value
    return value.bool() if isinstance(value, Tensor) and value.dtype == torch.uint8 else value


def _fitted(value: Any, dtype: torch.dtype) -> object:
    if type(value) not in (int, float) or abs(value) <= 2**15:
        return value
    if dtype.is_floating_point:
        return math.copysign(math.inf, value) if abs(value) > torch.finfo(dtype).max else value
    return max(-(2**31), min(value, 2**31 - 1)) if dtype == torch.int32 and type(value) is int else value


def conformed(
    function: object, family: str, is_in_place: bool, args: Arguments, kwargs: Keywords
) -> tuple[Arguments, Keywords]:
    """The arguments of a function, as torch takes them. Its `family` is its name without a last underscore."""
    if family in _INDICES:
        args, kwargs = _changed(args, kwargs, _INDICES[family], _as_index)
    if family in _MASKS:
        args, kwargs = _changed(args, kwargs, (0, "condition") if function is torch.where else _MASKS[family], _as_mask)
    first = args[0] if args and isinstance(args[0], Tensor) else None
    if family in _CONVERTING and (dtype := kwargs.get("dtype") or (first is not None and first.dtype)):
        kept = 2 if family == "__setitem__" else 1 + (family in ("add", "sub", "new_full"))
        args = (*args[:kept], *(_fitted(value, dtype) for value in args[kept:]))
        kwargs = {key: value if key == "other" else _fitted(value, dtype) for key, value in kwargs.items()}
    if family in VALUES and first is not None:
        is_float = first.is_floating_point()

        def cast(value: object) -> object:
            return (
                value.to(first.dtype)
                if is_float and isinstance(value, Tensor) and value.is_floating_point()
                else like(value, first)
            )

        return _changed(args, kwargs, VALUES[family], cast)
    is_fussy = family in _FUSSY or family.startswith("linalg_")
    return (is_fussy and in_one_dtype(is_in_place, args, kwargs)) or (args, kwargs)


def in_one_dtype(is_in_place: bool, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords] | None:
    """The arguments with one dtype for each type, unless they have that."""
    tensors = tensors_among(args, kwargs)
    if not any(map({tensor.dtype for tensor in tensors}.issuperset, WIDER.items())):
        return None
    # As in torch's own promotion, a tensor without dimensions gives way.
    leaders = tensors[:1] if is_in_place else sorted(tensors, key=lambda t: (not t.dim(), -t.element_size()))

    def led(tensor: Tensor) -> Tensor:
        return like(tensor, next((t for t in leaders if are_one_type(t.dtype, tensor.dtype)), tensor))

    return replacing(args, kwargs, led)


def into(function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> object:
    """Call a function whose `out` may be int32 where it gives int64."""
    out = kwargs["out"]
    targets = list(out) if isinstance(out, tuple | list) else [out]
    is_narrow = any(isinstance(target, Tensor) and target.dtype == torch.int32 and target.numel() for target in targets)
    if not is_narrow or kwargs.get("out_int32"):
        return function(*args, **kwargs)
    wide = [target.long() if target.dtype == torch.int32 else target for target in targets]
    result = function(*args, **kwargs | {"out": type(out)(wide) if isinstance(out, tuple | list) else wide[0]})
    for target, value in zip(targets, wide, strict=True):
        if value is not target:
            target.copy_(value)
    return type(result)(targets) if isinstance(out, tuple | list) else out
