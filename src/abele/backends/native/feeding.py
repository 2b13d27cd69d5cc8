"""Moves a product into the handwritten kernel that alone reads it, so that its result never reaches memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from abele.backends.native import costs
from abele.backends.native.fuse import values_at
from abele.backends.native.index import Index
from abele.backends.native.kernel import Contraction, Kernel, Step, Template, is_plain_load
from abele.backends.native.scalar import Buffer, Rewriter, load, loads
from abele.backends.native.target import Target
from abele.backends.native.tiling import Packer, roles

#: A register tile has points of one row of the image. With fewer, or with a longer depth, a plain product is faster.
_SHORTEST_ROW, _DEEPEST = 5, 512


def feed(steps: Sequence[Step], target: Target) -> list[Step]:
    users: dict[Buffer, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        for buffer in (*step.writes, *step.reads):
            users[buffer].append(position)
    replacing: dict[int, list[Step]] = {}
    for position, step in enumerate(steps):
        if isinstance(step, Kernel) and isinstance(step.core, Template) and step.core.panel:
            image = step.core.operands[0]
            first, *others = users[image.args[0]] if is_plain_load(image) else [position]
            product, changed = steps[first], {buffer for between in steps[first:position] for buffer in between.writes}
            can_move = others == [position] and changed.isdisjoint(product.reads)
            if can_move and isinstance(product, Kernel) and (fed := _fed(step, step.core, product, target)):
                replacing |= {first: [], position: fed}
    return [new for position, step in enumerate(steps) for new in replacing.get(position, [step])]


def _fed(kernel: Kernel, core: Template, product: Kernel, target: Target) -> list[Step] | None:
    (buffer, address), (*points, lane) = core.operands[0].args, core.parameters[0]
    if not isinstance(product.core, Contraction) or product.core.packing or len(product.depth) != 1:
        return None
    (depth,), (store, *others) = product.depth, product.stores
    if others or buffer.kind != "scratch" or product.frozen or points[-1].size < _SHORTEST_ROW or depth.size > _DEEPEST:
        return None
    values = values_at(store.address, product.vars, address, [var for var in core.parameters[0] if var.size > 1])
    if not values or values[product.core.lane] != Index.of(lane):
        return None
    left, right, finish = map(Rewriter(values), (*roles(product, product.core.lane)[:2], store.value))
    is_weight = right.vars == {depth, lane} and all(part.args[0].frozen for part in loads([right]))
    if not (is_weight and is_plain_load(left) and left.args[1].terms.keys() <= {*points, depth}):
        return None
    strides = ", ".join(str(left.args[1].stride(var)) for var in (*points, depth))
    packer = Packer()
    panels = packer.pack(replace(product, vars=[lane]), right, lane, core.panel).args[0]
    vectors = core.panel // target.width
    high = min((target.registers - vectors - 1) // vectors, 10)
    name, _, constants = core.function.partition("<")
    fed = replace(
        core,
        function=f"{name}_of_product<{depth.size}, {high}, {strides}, {constants}",
        operands=(finish, *core.operands[1:], left, load(panels, Index())),
        cycles=core.cycles + costs.cycles(product, target) * target.width / 8,
        flops=core.flops + 2 * product.points * depth.size,
    )
    return [*packer.steps, replace(kernel, core=fed)]
