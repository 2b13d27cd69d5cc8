"""Devices. Every function is recorded as on the CPU, so its graph is the same everywhere, and is then placed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abele.ir import Routine, constant
from abele.ir.trees import Args, Kwargs, leaves, map_leaves
from abele.torch_compat.fake import storage_id
from abele.torch_compat.kernel_choice import FLATTENS_WEIGHTS, without_cudnn
from abele.torch_compat.modes import active_modes
from abele.torch_compat.optimizers import times_changed
from abele.torch_compat.schemas import OpOverload, named_arguments
from abele.trace.indices import CheckedIndices
from abele.trace.random import seeded

HOST = torch.device("cpu")
Tree = TypeVar("Tree")
#: These hand a tensor's memory to code that can read only the host's.
_READ_MEMORY = ("numpy", "__array__")
#: These take lengths, as their second argument, from the host alone.
_PACKS = ("_pack_padded_sequence", "_pad_packed_sequence")
#: These change running statistics without counting it as a change.
_KEEP_STATISTICS = ("batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
#: These go by the identity of their tensors, or may need one of them on the host.
_KEEP_PLACES = ("grad", "backward", "__set__", "tensor_split")
#: A GPU's autocast computes these in float32, and the CPU's does not.
_IN_FLOAT32 = frozenset(
    """acos arccos arcsin asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm interpolate
    layer_norm linalg_matrix_norm linalg_norm linalg_vector_norm log log10 log1p log2 log_softmax logsumexp norm
    normalize pdist pow reciprocal renorm rms_norm rsqrt sinh softmax softmin softplus square sum tan __pow__
    __rpow__""".split()  # noqa: SIM905
)


def as_on_host(arguments: Tree) -> Tree:
    """The arguments of an op, with the CPU for each GPU that they name."""
    return map_leaves(lambda device: HOST if device.type == "cuda" else device, arguments, torch.device)


def placed(routine: Routine, device: torch.device) -> Routine:
    """The routine that makes all its tensors on `device`, and moves its constants there."""
    routine = routine.copy()
    for node in list(routine.graph.nodes):
        if node.op != "call_function":
            continue
        if node.target is constant:
            with routine.graph.inserting_after(node):
                copy = routine.graph.call_function(torch.ops.aten._to_copy.default, (), {"device": device})
            node.replace_all_uses_with(copy)
            copy.args, copy.meta = (node,), dict(node.meta)
            continue
        node.args = tuple(placed(arg, device) if isinstance(arg, Routine) else arg for arg in node.args)
        op = node.args[2] if node.target is seeded else node.target
        if isinstance(op, OpOverload) and "pin_memory" in named_arguments(op, (), {}):
            node.kwargs = {**node.kwargs, "device": device, "pin_memory": None}
        elif any(isinstance(arg, torch.device) for arg in (*node.args, *node.kwargs.values())):
            node.args, node.kwargs = map_leaves(lambda _: device, (node.args, node.kwargs), torch.device)
    return routine


def moved(tree: Tree, device: torch.device) -> Tree:
    """The tensors in `tree` on `device`, which also replaces any device that it names."""
    return map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else device, tree, Tensor | torch.device)


def move_to_host(tensors: Iterable[Tensor], staying: Iterable[Tensor]) -> None:
    """Move these very objects, but for those in the memory of the `staying`. Views stay views of each other."""
    kept = {storage_id(x) for x in staying if x.layout == torch.strided}
    movable = [(x, storage_id(x)) for x in tensors if x.layout == torch.strided and storage_id(x) not in kept]
    copies: dict[tuple[object, torch.dtype], Tensor] = {}
    for x, memory in movable:
        if (memory, x.dtype) not in copies:
            size = x.untyped_storage().nbytes() // x.element_size()
            copies[memory, x.dtype] = x.detach().as_strided([size], [1], 0).cpu()
        x.data = copies[memory, x.dtype].as_strided(x.shape, x.stride(), x.storage_offset())


@contextmanager
def meeting_on(device: torch.device, meant: torch.device = HOST) -> Iterator[None]:
    """Around a forward pass whose tensors are on `device`, and which is `meant` to run on another.

    A tensor of the host's goes to a GPU when it meets one from there. For a GPU, either kind of autocast applies.
    """
    with ExitStack() as stack:
        if device != HOST:
            for mode in (CheckedIndices(), _Autocast(HOST.type, device.type), _Meeting(device)):
                stack.enter_context(mode)
        elif meant != HOST:
            stack.enter_context(_Autocast(meant.type, HOST.type))
            if not any(hasattr(mode, "record_primitive") for mode in active_modes()):
                stack.enter_context(_AsOnHost())
        yield


class _AsOnHost(TorchFunctionMode):
    """For real tensors, what a trace does: it takes a GPU for the CPU, and a GPU's tensor for a constant there."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "to":
            args = map_leaves(torch.device, args, str)
        if isinstance(kwargs.get("device"), str):
            kwargs["device"] = torch.device(kwargs["device"])
        if name not in ("__get__", "__set__"):
            args, kwargs = map_leaves(lambda x: x.cpu() if x.is_cuda else x, as_on_host((args, kwargs)), Tensor)
        return args[0] if name == "cuda" else func(*args, **kwargs)


class _Autocast(TorchFunctionMode):
    """Applies the autocast that is `asked` for one type of device to tensors that are `really` on another."""

    def __init__(self, asked: str, really: str) -> None:
        super().__init__()
        self.asked, self.really = asked, really

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if not torch.is_autocast_enabled(self.asked):
            return func(*args, **(kwargs or {}))
        if self.asked == "cuda" and getattr(func, "__name__", "") in _IN_FLOAT32 and "out" not in (kwargs or ()):
            args, kwargs = map_leaves(_widened, (args, kwargs), Tensor)
        with torch.autocast(self.really, torch.get_autocast_dtype(self.asked), cache_enabled=False):
            return func(*args, **(kwargs or {}))


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


class _Meeting(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READ_MEMORY:
            return func(args[0].cpu(), *args[1:], **kwargs)
        # cuDNN would move recurrent weights to a block of its own, where the updates no longer reach them.
        if name == FLATTENS_WEIGHTS:
            return None
        if name in _RECURRENT:
            args, kwargs = map_leaves(
                lambda x: x.to(self.device) if x.is_floating_point() else x, (args, kwargs), Tensor
            )
            with without_cudnn():
                return func(*args, **kwargs)
        if name in _PACKS:
            return func(args[0], args[1].cpu(), *args[2:], **kwargs)
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = kwargs.get("out", args[0] if in_place and args else None)
        if (generator := kwargs.get("generator")) is not None and generator.device.type == "cpu":
            result = func(*moved(args, HOST), **moved(kwargs, HOST))
            return target.copy_(result) if isinstance(target, Tensor) and result is not target else result
        given = leaves((args, kwargs), Tensor)
        if name in _KEEP_PLACES or len({tensor.device for tensor in given}) < 2:
            return func(*args, **kwargs)
        where = target.device if isinstance(target, Tensor) else self.device
        args, kwargs = map_leaves(lambda tensor: tensor.to(where), (args, kwargs), Tensor)
        pairs = zip(given, leaves((args, kwargs), Tensor), strict=True)
        copies = [(own, copy, times_changed(copy)) for own, copy in pairs if copy is not own]
        result = func(*args, **kwargs)
        for own, copy, count in copies:
            if times_changed(copy) != count or (name in _KEEP_STATISTICS and not torch.equal(own, copy.to(own))):
                own.detach().copy_(copy.detach())
        return result
