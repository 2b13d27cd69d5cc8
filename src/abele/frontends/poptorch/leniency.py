"""Calls that worked on an IPU under torch 2.0, and fail in plain PyTorch today: mixed dtypes, the "ipu" device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from abele.capture.observer import changes_in_place, replacing, tensors_among
from abele.frontends.poptorch.dtypes import Arguments, Keywords, conformed, in_one_dtype, into
from abele.frontends.poptorch.errors import Error


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LOSSES = _names(
    """binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy cross_entropy_loss
    ctc_loss gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss
    soft_margin_loss triplet_margin_loss triplet_margin_with_distance_loss"""
)
#: Layers whose result has the dtype of their input, whatever that of their weights.
_LAYERS = _names(
    """batch_norm bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    group_norm gru gru_cell instance_norm layer_norm linear lstm lstm_cell multi_head_attention_forward prelu rms_norm
    rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell"""
)
#: Functions whose operands are widened to a common dtype.
_PRODUCTS = LOSSES | _names(
    """__matmul__ __rmatmul__ addbmm addmm addmv baddbmm bmm cdist chain_matmul cross dot einsum grid_sample inner lerp
    linalg_cross linalg_matmul matmul mm mv scaled_dot_product_attention tensordot"""
)
#: Losses that an IPU had in float16, and torch has on a CPU only in float32.
_NEVER_HALF = _names("ctc_loss multi_margin_loss multilabel_margin_loss")
_RECURRENT = _names("gru lstm rnn_relu rnn_tanh")
#: The position and keyword of the probability of dropping.
_DROPOUT = {
    **dict.fromkeys(_names("dropout1d dropout2d dropout3d native_dropout"), (1, "p")),
    **{f"{kind}dropout{end}": (1, "p") for kind in ("", "alpha_", "feature_", "feature_alpha_") for end in ("", "_")},
    **dict.fromkeys(_RECURRENT, (5, "dropout")),
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}
_BITWISE = {
    form.format(op): op
    for op in ("and", "or", "xor", "not")
    for form in ("bitwise_{}", "bitwise_{}_", "__{}__", "__r{}__", "__i{}__")
}


def call(function: Callable[..., Any], name: str, args: Arguments, kwargs: Keywords, device: torch.device) -> Any:
    """Call a torch function as an IPU would take it."""
    if "device" in kwargs:
        kwargs = kwargs | {"device": _real_device(kwargs["device"], device)}
    if name == "to":
        args = tuple(_real_device(argument, device) for argument in args)
    elif name == "ipu":
        return args[0].to(device)
    elif name == "embedding" and kwargs.get("sparse"):
        kwargs = kwargs | {"sparse": False}
    elif name == "one_hot":
        return _one_hot(*args, **kwargs)
    elif name == "bincount" and (counts := _fixed_bincount(*args, **kwargs)) is not None:
        return counts
    elif name in _BITWISE and any(isinstance(x, float) or torch.is_tensor(x) and x.is_floating_point() for x in args):
        raise Error(f"Bitwise-{_BITWISE[name]} operator supports only bool and integer types.")

    family = name if name.startswith("__") else name.removesuffix("_")
    args, kwargs = conformed(function, family, changes_in_place(name), args, kwargs)
    if kwargs.get("out") is not None:
        return into(function, args, kwargs)
    if family not in _LAYERS and family not in _PRODUCTS:
        return _in_any_dtype(function, name, args, kwargs)
    dtypes = [tensor.dtype for tensor in tensors_among(args, kwargs) if tensor.is_floating_point()]
    if family in _NEVER_HALF and set(dtypes) == {torch.float16}:
        args, kwargs = _cast(args, kwargs, torch.float32)
        return function(*args, **kwargs).half()
    if len(set(dtypes)) < 2:
        return _in_any_dtype(function, name, args, kwargs)
    if family != name:
        args, kwargs = _cast(args, kwargs, dtypes[0])
        return function(*args, **kwargs)
    wide_args, wide_kwargs = _cast(args, kwargs, torch.float64 if torch.float64 in dtypes else torch.float32)
    result = function(*wide_args, **wide_kwargs)
    if family in _PRODUCTS:
        return result
    if family in ("batch_norm", "instance_norm"):
        _keep_statistics(args, kwargs, wide_args, wide_kwargs)
    return _cast((result,), {}, dtypes[0])[0][0]


def _in_any_dtype(function: Callable[..., object], name: str, args: Arguments, kwargs: Keywords) -> object:
    try:
        return function(*args, **kwargs)
    except (RuntimeError, AssertionError) as error:
        if not (alike := in_one_dtype(changes_in_place(name), args, kwargs)) or name in ("backward", "grad"):
            raise
        with contextlib.suppress(RuntimeError, AssertionError):
            return function(*alike[0], **alike[1])
        raise error


@contextlib.contextmanager
def recurrent_layers_of_any_dtype(module: torch.nn.Module) -> Iterator[None]:
    """Let inputs past the check by which `nn.LSTM` and its kin refuse a dtype that is not their weights'."""

    def check_shape(layer: torch.nn.RNNBase, input: torch.Tensor, batch_sizes: torch.Tensor | None) -> None:
        type(layer).check_input(layer, input.to(next(layer.parameters()).dtype), batch_sizes)

    layers = [m for m in module.modules() if isinstance(m, torch.nn.RNNBase) and "check_input" not in vars(m)]
    for layer in layers:
        vars(layer)["check_input"] = functools.partial(check_shape, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["check_input"]


def _cast(args: Arguments, kwargs: Keywords, dtype: torch.dtype) -> tuple[Arguments, Keywords]:
    return replacing(args, kwargs, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def _keep_statistics(args: Arguments, kwargs: Keywords, wide_args: Arguments, wide_kwargs: Keywords) -> None:
    """Copy running statistics, which a norm has just updated in a wider dtype, back to their buffers."""
    # The functions in torch.nn.functional take them second and third, and those in torch fourth and fifth.
    first = 3 if len(args) == 9 else 1
    for position, name in enumerate(("running_mean", "running_var"), first):
        own, wide = (
            (args[position], wide_args[position]) if position < len(args) else (kwargs.get(name), wide_kwargs.get(name))
        )
        if own is not None and own is not wide:
            with torch.no_grad():
                own.copy_(wide)


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """As on an IPU, a value that is no class gives a row of zeros."""
    if num_classes == -1:
        raise Error("OneHot num classes must be specified and must be constant. Pass num_classes to one_hot.")
    if tensor.is_floating_point():
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def without_dropout(name: str, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """The arguments with which a function drops nothing."""
    if name not in _DROPOUT:
        return args, kwargs
    position, keyword = _DROPOUT[name]
    if name in _RECURRENT and len(args) > 3 and not isinstance(args[3], bool):
        position += 1  # A packed sequence comes with its batch sizes.
    if position < len(args):
        return (*args[:position], 0.0, *args[position + 1 :]), kwargs
    return args, kwargs | {keyword: 0.0}


def _fixed_bincount(
    input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0
) -> torch.Tensor | None:
    """On an IPU `minlength` is the length, so the shape is fixed. A value past it is an error when the model runs."""
    if not minlength or input.dim() != 1 or input.is_floating_point():
        return None
    if weights is None:
        weights = torch.ones_like(input, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(minlength).index_add(0, input.long(), weights)


def _real_device(value: object, device: torch.device) -> object:
    named = value.type if isinstance(value, torch.device) else value.partition(":")[0] if isinstance(value, str) else ""
    return device if named == "ipu" else value


def strided_group_norm(
    device: torch.device,
    input: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    """`group_norm` in which a group is every `num_groups`-th channel, rather than a run of neighbours."""
    order = torch.arange(input.shape[1], device=device).view(-1, num_groups).t().flatten()
    weight, bias = (None if values is None else values[order] for values in (weight, bias))
    arguments = (input.index_select(1, order), num_groups, weight, bias, eps)
    return call(torch.nn.functional.group_norm, "group_norm", arguments, {}, device).index_select(1, order.argsort())


class AutocastAlias:
    """`torch.autocast(x.device.type)` names the IPU, and must act on the real device."""

    def __init__(self) -> None:
        self._before, self._last = self._state("ipu"), self._state("cpu")
        self._set("ipu", self._last)

    @staticmethod
    def _state(kind: str) -> tuple[bool, torch.dtype]:
        return torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)

    @staticmethod
    def _set(kind: str, state: tuple[bool, torch.dtype]) -> None:
        torch.set_autocast_enabled(kind, state[0])
        torch.set_autocast_dtype(kind, state[1])

    def follow(self) -> None:
        """Give each of the two what has been done to the other."""
        for kind, other in (("ipu", "cpu"), ("cpu", "ipu")):
            if (state := self._state(kind)) != self._last:
                self._last = state
                return self._set(other, state)

    def close(self) -> None:
        self.follow()
        self._set("ipu", self._before)
