"""Writes the call of a handwritten function, which reads its operands through lambdas."""

from abele.backends.native.costs import Lanes
from abele.backends.native.emit.function import Function
from abele.backends.native.index import Var
from abele.backends.native.kernel import Kernel, Template
from abele.backends.native.scalar import Rewriter, Scalar


def write_template(function: Function, kernel: Kernel) -> int:
    """Returns the number of tasks."""
    core = kernel.core
    assert isinstance(core, Template)
    pairs = enumerate(zip(core.operands, core.parameters, strict=True))
    readers = [_reader(function, value, variables, position < core.vectors) for position, (value, variables) in pairs]
    results = [function.pointer(store.buffer) for store in kernel.stores]
    function.line(f"{core.function}({', '.join(['begin', 'end', *readers, *results])});")
    return kernel.points


def _reader(function: Function, value: Scalar, variables: list[Var], in_vectors: bool) -> str:
    name, lanes = function.fresh("read"), Lanes.of(variables[-1], function.width) if in_vectors else None
    parameters = {var: function.fresh("i") for var in ([*variables[:-1], lanes.block] if lanes else variables)}
    declared = ", ".join(f"i64 {parameter}" for parameter in parameters.values())
    with function.block(f"auto {name} = [=]({declared}) __attribute__((always_inline))", "};"):
        for var, parameter in parameters.items():
            function.name(var, parameter)
        if lanes:
            function.enter_lanes(lanes, variables[-1].size)
            value = Rewriter({variables[-1]: lanes.position})(value)
        function.line(f"return {function.vector(value) if lanes else function.value(value)};")
    function.lane = None
    return name
