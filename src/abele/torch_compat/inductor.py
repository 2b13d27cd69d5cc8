"""Torch's own compiler, without Dynamo in front of it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import fx

from abele.torch_compat.fake import is_fake, storage_id

#: Half precision is rounded after each op, as eager PyTorch rounds it. The caller makes its own CUDA graphs.
_OPTIONS: dict[str, object] = {"emulate_precision_casts": True, "triton.cudagraphs": False, "freezing": False}


@contextmanager
def _quietly() -> Iterator[None]:
    """Inductor's advice is about a graph that the user never wrote."""
    with warnings.catch_warnings(action="ignore"):
        yield


@_quietly()
def graph_of(
    procedure: Callable[..., None], like: Sequence[tuple[Sequence[int], torch.dtype]], device: torch.device
) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """The graph of a procedure on contiguous tensors with these shapes and dtypes, and stand-ins for those."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def function(*tensors: torch.Tensor) -> tuple[()]:
        procedure(*tensors)
        return ()

    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True):
        examples = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in like]
    module = make_fx(function, tracing_mode="fake")(*examples)
    _share_small_integers(module.graph)
    _keep_roundings(module.graph)
    module.recompile()
    return module, examples


def _share_small_integers(graph: fx.Graph) -> None:
    """Every random op starts by mixing the same key, and Inductor would compile that for each."""
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        value, is_pure = node.meta.get("val"), node.op == "call_function" and not node.is_impure()
        if is_pure and isinstance(value, torch.Tensor) and value.dtype == torch.int64 and value.numel() <= 2:
            node.replace_all_uses_with(first.setdefault(repr((node.target, node.args, node.kwargs)), node))
    graph.eliminate_dead_code()


def _keep_roundings(graph: fx.Graph) -> None:
    """Torch 2.11 makes one conversion of `x.half().float()`, which does not round. Two negations keep them apart."""
    convert, negate = torch.ops.aten._to_copy.default, torch.ops.aten.neg.default
    for second in graph.find_nodes(op="call_function", target=convert):
        first = second.all_input_nodes[0]
        if first.target is convert and first.meta["val"].dtype in (torch.float16, torch.bfloat16, torch.float32):
            with graph.inserting_before(second):
                second.update_arg(0, graph.call_function(negate, (graph.call_function(negate, (first,)),)))


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """Makes Inductor store a vector. It would write out its formula for each use, and so double in each round."""
    if not is_fake(tensor):
        return tensor
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(tensor, tensor.stride())


@_quietly()
def fused_kernels(graph: fx.GraphModule, examples: list[torch.Tensor]) -> Callable[..., object]:
    """Compile what `graph_of` gave. The result changes its arguments in place, and none may overlap another."""
    from torch._inductor import compile as compile_graph
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class ReadsFirst(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            _read_before_writing(graph)

        def uuid(self) -> bytes:
            return get_hash_for_files((__file__,))

    return compile_graph(graph, [*examples], _OPTIONS | {"post_grad_custom_post_pass": ReadsFirst()})


def _read_before_writing(graph: fx.Graph) -> None:
    """Inductor drops a copy of an argument even if that is overwritten before the copy is used, as in a swap."""
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    changing = {storage_id(write.args[0].meta["val"]) for write in writes}
    for write in writes:
        source = write.args[1]
        if "val" in source.meta and storage_id(source.meta["val"]) in changing:
            with graph.inserting_before(min(writes)):
                write.update_arg(1, graph.call_function(torch.ops.aten.clone.default, (source,)))
