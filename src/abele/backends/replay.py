"""Runs a routine on PyTorch's own kernels. It is the reference for the other backends."""

import functools
import itertools
import operator
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import fx

from abele.backends.blame import blame
from abele.backends.interface import Backend, Binding, Options, Unbound
from abele.backends.interpreter import Interpreter
from abele.backends.overwriting import overwriting
from abele.ir import Routine, TensorSpec, constant, spec_of
from abele.ir.program import Program
from abele.ir.trees import Args, Kwargs, leaves, map_leaves
from abele.ops.formats import round_weights
from abele.ops.parts import write_part
from abele.torch_compat import cpu_attention
from abele.torch_compat.schemas import OpOverload, fast_call
from abele.trace.attention import attention, attention_backward

aten = torch.ops.aten
Choice = Callable[[fx.Node], Callable[..., object]]
_HALVES = (torch.float16, torch.bfloat16)
#: On a CPU these run many times slower in half precision than in float32.
_SLOW_IN_HALF = {
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten.mv,
    aten.addmv,
    aten.convolution,
    aten.convolution_backward,
    attention,
    attention_backward,
    cpu_attention.FORWARD.overloadpacket,
    cpu_attention.BACKWARD.overloadpacket,
}
#: A graph has no layouts, so an operand may lie otherwise than it did in the trace. These then raise, or misread it.
_NEED_CONTIGUOUS = {
    getattr(aten, name)
    for name in """
    _embedding_bag_backward _embedding_bag_per_sample_weights_backward _linalg_check_errors _pdist_backward
    _pdist_forward adaptive_max_pool3d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward
    native_group_norm native_group_norm_backward nll_loss2d_backward view view_as_complex
    """.split()  # noqa: SIM905
}


def has_bfloat16() -> bool:
    """Whether this processor has instructions that multiply bfloat16."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def is_slow(op: object, dtypes: Container[torch.dtype | None]) -> bool:
    """Whether a CPU runs an op on tensors of these dtypes sooner by way of float32."""
    return getattr(op, "overloadpacket", op) in _SLOW_IN_HALF and (
        torch.float16 in dtypes or torch.bfloat16 in dtypes and not has_bfloat16()
    )


def _narrow(result: Any, spec: Any) -> Any:
    if isinstance(spec, list):
        return list(map(_narrow, result, spec))
    return result if spec is None or result is None else result.to(spec.dtype)


def _widen(value: torch.Tensor) -> torch.Tensor:
    return value.float() if value.dtype in _HALVES else value


def _on_contiguous(call: Callable[..., object], *args: object, **kwargs: object) -> object:
    return call(*map_leaves(torch.Tensor.contiguous, args, torch.Tensor), **kwargs)


def kernel_for(node: fx.Node, within: Choice | None = None) -> Callable[..., Any]:
    """What to call for `node`. Half precision is widened where the CPU has a slow kernel for it, or none.

    `within` chooses for the nodes of its bodies.
    """
    op: Any = node.target
    arguments: Args = node.args
    routines = {position: arg for position, arg in enumerate(arguments) if isinstance(arg, Routine)}
    if bodies := {position: as_function(body, within or kernel_for) for position, body in routines.items()}:
        return lambda *args, **kwargs: op.run(*itertools.starmap(bodies.get, enumerate(args)), **kwargs)
    specs = [spec_of(source) for source in node.all_input_nodes]
    call, is_kernel = fast_call(getattr(op, "run", op)), isinstance(op, OpOverload) or getattr(op, "computes", False)
    if getattr(op, "overloadpacket", None) in _NEED_CONTIGUOUS:
        call = functools.partial(_on_contiguous, call)
    if not is_kernel or not any(isinstance(s, TensorSpec) and s.dtype in _HALVES for s in specs):
        return call
    slow, spec = is_slow(op, {getattr(spec, "dtype", None) for spec in specs}), spec_of(node)

    def in_half(*args: torch.Tensor, **kwargs: object) -> object:
        if not slow or args[0].is_cuda:
            try:
                return call(*args, **kwargs)
            except NotImplementedError:
                pass
        args, kwargs = map_leaves(_widen, (args, kwargs), torch.Tensor)
        return _narrow(call(*args, **kwargs), spec)

    return in_half


def run_node(node: fx.Node, args: Args, kwargs: Kwargs) -> object:
    return args[0] if node.target is constant else kernel_for(node)(*args, **kwargs)


def as_function(routine: Routine, choose: Choice = kernel_for) -> Callable[..., tuple[torch.Tensor, ...]]:
    """A function from the routine's reads to its writes. Its results may share memory with its arguments."""
    #: The user's line for each line of the function.
    origins: dict[int, str | None] = {}
    namespace: dict[str, Any] = {"blame": blame, "origins": origins}
    names = {node: f"v{position}" for position, node in enumerate(routine.graph.nodes)}

    def show(value: object) -> str:
        # Everything but a node is passed by reference, so nothing of the user's is ever parsed as code.
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
            items = "".join(f"{show(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return "{" + "".join(f"{show(key)}: {show(item)}, " for key, item in value.items()) + "}"
        if type(value) is int:
            return str(value)
        name = f"c{len(namespace)}"
        namespace[name] = value
        return name

    last_use = {source: node for node in routine.graph.nodes for source in node.all_input_nodes}
    lines = [f"def run({', '.join(names[node] for node in routine.read_nodes.values())}):", "  undo = []", "  try:"]
    for node in routine.graph.nodes:
        if node.op == "output":
            lines.append(f"    return {show(tuple(node.args[0]))}")
        elif node.op == "call_function":
            if node.target is constant:
                call = show(node.args[0])
            elif node.target is operator.getitem:
                call = f"{show(node.args[0])}[{node.args[1]}]"
            else:
                arguments = [*map(show, node.args), *([f"**{show(node.kwargs)}"] if node.kwargs else [])]
                arguments += ["undo=undo"] * (node.target is write_part)
                call = f"{show(choose(node))}({', '.join(arguments)})"
            dead = [names[source] for source in node.all_input_nodes if last_use[source] is node]
            lines.append(f"    {names[node]} = {call}" + (f"; del {', '.join(dead)}" if dead else ""))
            origins[len(lines)] = node.meta.get("line")
    lines += [
        "  except BaseException as error:",
        "    for put_back in reversed(undo): put_back()",
        "    blame(error, origins.get(error.__traceback__.tb_lineno))",
        "    raise",
    ]
    exec(compile("\n".join(lines), f"<abele {routine.name}>", "exec"), namespace)
    return namespace["run"]


def peak_bytes(routine: Routine) -> int:
    """The most memory that the routine's own tensors take at once, if each is freed after its last use."""
    owners: dict[fx.Node, fx.Node] = {}
    freed_after: dict[fx.Node, fx.Node] = {}
    for node in routine.graph.nodes:
        sources = node.all_input_nodes
        shares = node.target is operator.getitem or getattr(node.target, "is_view", False) or node.kwargs.get("own")
        owners[node] = owners[sources[0]] if shares else node
        freed_after |= dict.fromkeys((owners[node], *(owners[source] for source in sources)), node)
    change = dict.fromkeys(routine.graph.nodes, 0)
    for owner, last in freed_after.items():
        if owner.op == "call_function" and owner.target is not constant:
            change[owner] += (size := sum(spec.numel * spec.dtype.itemsize for spec in leaves(spec_of(owner))))
            if last.op != "output":
                change[last.next] -= size
    return max(itertools.accumulate(change.values()))


def compile_program(program: Program, options: Options) -> Unbound:
    return Unbound(program, functools.partial(_interpreter, program, options))


def _interpreter(program: Program, options: Options, binding: Binding) -> Interpreter:
    rounded: dict[fx.Node, torch.Tensor] = {}

    def choose(node: fx.Node) -> Callable[..., object]:
        """Untrained weights are rounded once."""
        kernel = overwriting(node) or kernel_for(node, choose)
        if node.target is not round_weights or not (program.frozen and node.meta.get("lasts")):
            return kernel
        return lambda *args: rounded[node] if node in rounded else rounded.setdefault(node, kernel(*args))

    functions = {routine: as_function(routine, choose) for routine in program.routines}
    executable = Interpreter(program, options, binding, lambda run: functions[run.routine])
    executable.derived = rounded
    if functions:
        executable.memory["intermediates"] = max(map(peak_bytes, functions))
    return executable


#: It starts at once, because it traces no update: torch has fused kernels for most.
BACKEND = Backend("replay", compile_program, skips=("trace", "merge"))
