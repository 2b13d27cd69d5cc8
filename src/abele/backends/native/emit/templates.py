"""Writes the call of a handwritten function, which reads its operands through lambdas."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from abele.backends.native.costs import Lanes
from abele.backends.native.emit.function import Function
from abele.backends.native.emit.loops import name_total, with_total
from abele.backends.native.index import Var
from abele.backends.native.kernel import Kernel, Template, rewritten
from abele.backends.native.scalar import FINISHED, Rewriter, Scalar, total


def write_template(function: Function, kernel: Kernel) -> int:
    """Returns the number of tasks."""
    core = kernel.core
    assert isinstance(core, Template)
    pairs = enumerate(zip(core.operands, core.parameters, strict=False))
    given = [_reader(function, value, variables, position < core.vectors) for position, (value, variables) in pairs]
    given += [f"{function.pointer(x.args[0])} + {x.args[1].offset}" for x in core.operands[len(given) :]]
    given += [_writer(function, kernel, core.put)] if core.put else [function.pointer(s.buffer) for s in kernel.stores]
    function.line(f"{core.function}({', '.join(['begin', 'end', *given])});")
    return core.tasks


@contextmanager
def _lambda(
    function: Function, name: str, variables: list[Var], in_vectors: bool, more: str = ""
) -> Iterator[Rewriter]:
    """It takes the variables, or for the last the number of a vector. Gives what puts expressions in its terms."""
    lanes = Lanes.of(variables[-1], function.width) if in_vectors else None
    parameters = {var: function.fresh("i") for var in ([*variables[:-1], lanes.block] if lanes else variables)}
    declared = ", ".join(f"i64 {parameter}" for parameter in parameters.values())
    with function.block(f"auto {name} = [=]({declared}{more}) __attribute__((always_inline))", "};"):
        for var, parameter in parameters.items():
            function.name(var, parameter)
        if lanes:
            function.enter_lanes(lanes, variables[-1].size)
        yield Rewriter({variables[-1]: lanes.position} if lanes else {})
    function.lane = None


def _reader(function: Function, value: Scalar, variables: list[Var], in_vectors: bool) -> str:
    """One that finishes a product is given the sum too."""
    more = ", vf32 result" * (FINISHED in value.vars)
    with _lambda(function, name := function.fresh("read"), variables, in_vectors, more) as rewrite:
        value = rewrite(value)
        if more:
            value = Rewriter({}, {total(torch.float32): name_total(function, torch.float32, "result")})(value)
        function.line(f"return {(function.vector if in_vectors else function.value)(value)};")
    return name


def _writer(function: Function, kernel: Kernel, variables: list[Var]) -> str:
    with _lambda(function, "put", variables, True, ", vf32 result") as rewrite:
        function.store(with_total(rewritten(kernel.stores, rewrite), name_total(function, torch.float32, "result")))
    accesses = {part.args: 0 for part in kernel.loads} | {store[:2]: 1 for store in kernel.stores}
    with _lambda(function, "fetch", variables, True) as rewrite:
        for (buffer, address), is_written in accesses.items():
            if address.vars.issuperset(kernel.vars) and not address.operands:
                start = function.first_lane(rewrite(address))
                function.line(f"__builtin_prefetch({function.pointer(buffer)} + ({start}), {is_written}, 2);")
    return "put, fetch"
