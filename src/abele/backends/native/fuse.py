"""Merges elementwise kernels into the kernels that make, or also read, what they read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from abele.backends.native import costs
from abele.backends.native.index import Index, Var
from abele.backends.native.kernel import Contraction, Kernel, Step, Template, join_loops, rewritten, split_loops
from abele.backends.native.scalar import Buffer, Rewriter, load, loads
from abele.backends.native.target import Target
from abele.backends.native.tiling import possible_lanes

#: Limits on a merged kernel's expressions or stores, and on the search for steps that stand between two kernels.
_LARGEST, _FARTHEST = 160, 256
#: What starting one more kernel costs, in cycles.
_START = 100


@dataclass(eq=False)
class _Node:
    step: Step
    #: Never less than that of a step that must come before it.
    rank: int
    before: dict["_Node", None] = field(default_factory=dict)
    merged_into: "_Node | None" = None
    #: Whether it runs no sooner than the last step that was merged into it would have.
    waits: bool = False

    @property
    def current(self) -> "_Node":
        node = self
        while node.merged_into:
            node = node.merged_into
        return node

    def predecessors(self) -> list["_Node"]:
        return [node for node in dict.fromkeys(node.current for node in self.before) if node is not self]


def fuse(steps: Sequence[Step], target: Target) -> list[Step]:
    nodes: list[_Node] = []
    writers: dict[Buffer, list[_Node]] = defaultdict(list)
    readers: dict[Buffer, list[_Node]] = defaultdict(list)
    last_that_raises: list[_Node] = []
    for rank, step in enumerate(steps):
        node, reads, writes = _Node(step, rank), step.reads, step.writes
        before = [writer for buffer in reads for writer in writers[buffer]]
        for buffer in writes:
            before += readers[buffer] + ([] if buffer.written_once else writers[buffer])
        # A run that raises must have written no state.
        if not isinstance(step, Kernel) or any(buffer.kind == "state" for buffer in writes):
            before += last_that_raises
        node.before = dict.fromkeys(before)
        if not isinstance(step, Kernel):
            last_that_raises = [node]
        elif not step.core and not step.ordered:
            producers = sorted({w.current: None for b in reads for w in writers[b][-8:]}, key=lambda n: -n.rank)
            siblings = [reader.current for buffer in reads if buffer.numel > 1 for reader in readers[buffer][-2:]]
            any(_merge(node, host, target) for host in dict.fromkeys([*producers, *siblings]))
        nodes.append(node)
        for buffer in reads:
            readers[buffer].append(node)
        for buffer in writes:
            writers[buffer].append(node)
    return _without_dead_stores([node.step for node in _in_order(nodes)])


def _merge(node: _Node, host: _Node, target: Target) -> bool:
    guest, kernel = node.step, host.step
    if not isinstance(guest, Kernel) or not isinstance(kernel, Kernel) or kernel.ordered:
        return False
    if guest.points != kernel.points or guest.frozen != kernel.frozen or len(kernel.stores) >= _LARGEST:
        return False
    if guest.recomputed and not kernel.recomputed and node.rank - host.rank > 16:
        return False  # Its result would be kept for all that time.
    early = _needed_first(node, host)
    merged = None if early is None else _merged(guest, kernel, target)
    if early is None or merged is None:
        return False
    for other in early:
        other.rank = host.rank
    # Bringing products forward would keep all that they make and read in memory, as with tied weights.
    host.waits |= any(isinstance(getattr(other.step, "core", None), Contraction) for other in early)
    host.step, node.merged_into = merged, host
    host.before |= node.before
    return True


def _needed_first(node: _Node, host: _Node) -> set[_Node] | None:
    """The steps that would have to move ahead of `host`, or `None` if one of them needs it."""
    pending = [other for other in node.predecessors() if other is not host and other.rank >= host.rank]
    found = set(pending)
    while pending:
        for other in pending.pop().predecessors():
            if other is host or len(found) > _FARTHEST:
                return None
            if other.rank >= host.rank and other not in found:
                found.add(other)
                pending.append(other)
    return found


def _footprint(address: Index, variables: Sequence[Var]) -> list[tuple[int, int]] | None:
    """The stride and length of each run of elements, innermost first, if every point has an address of its own."""
    if len(address.terms) != len(variables) or any(address.terms.get(var, 0) <= 0 for var in variables):
        return None
    runs: list[tuple[int, int]] = []
    for stride, size in sorted((address.terms[var], var.size) for var in variables):
        reach = runs[-1][0] * runs[-1][1] if runs else 0
        if stride < reach:
            return None
        runs += [(runs[-1][0], runs.pop()[1] * size)] if stride == reach else [(stride, size)]
    return runs


def _correspondences(guest: Kernel, host: Kernel) -> Iterator[dict[Var, Index]]:
    """Values of the guest's variables at which it reads the element that the host writes or reads."""
    anchors = [(store.buffer, store.address) for store in host.stores]
    anchors += [] if host.core else [part.args for part in host.loads]
    for part in guest.loads:
        buffer, address = part.args
        for other, anchor in anchors:
            if other is buffer and (values := values_at(address, guest.vars, anchor, host.vars)) is not None:
                yield values


def values_at(address: Index, variables: Sequence[Var], anchor: Index, own: Sequence[Var]) -> dict[Var, Index] | None:
    """The values at which `address` is `anchor`, if the two visit the same elements, once each."""
    footprint = _footprint(address, variables)
    if footprint is None or anchor.offset != address.offset or _footprint(anchor, own) != footprint:
        return None
    values, rest = {}, anchor - anchor.offset
    for var in sorted(variables, key=lambda var: -address.terms[var]):
        values[var] = rest // address.terms[var]
        rest -= values[var] * address.terms[var]
    return values


def _merged(guest: Kernel, host: Kernel, target: Target) -> Kernel | None:
    values = next(_correspondences(guest, host), None)
    if values is None or any(store.accumulate for store in (*guest.stores, *host.stores)):
        return None
    moved = replace(host, stores=rewritten(guest.stores, Rewriter(values)))
    known = {load(store.buffer, store.address): store.value for store in host.stores}
    if any(part.args[0] in host.writes and part not in known for part in moved.loads):
        return None
    if any(not buffer.written_once and buffer in host.writes for buffer in guest.writes):
        return None
    # An element may be overwritten only at the point that reads it.
    for store in moved.stores:
        if any(part.args[0] is store.buffer for part in loads(host.operands)):
            return None
        if any(p.args[0] is store.buffer and p.args[1] != store.address for p in (*host.loads, *moved.loads)):
            return None
    merged = replace(host, stores=[*host.stores, *rewritten(moved.stores, Rewriter({}, known))])
    if len(merged.values) > _LARGEST:
        return None
    own = [part.args for part in moved.loads if part not in known] + [store[:2] for store in moved.stores]
    if isinstance(host.core, Template):
        return merged if _are_quick(own, host.core.put[-1], target) else None
    if isinstance(host.core, Contraction):
        lane = _lane_for(host, own, target)
        return replace(merged, core=replace(host.core, lane=lane)) if lane else None
    if all(store.value in known and store.value.args[1] == store.address for store in moved.stores):
        return merged  # A copy in the same layout takes the place of the host's own store.
    merged = split_loops(merged)
    along = None if host.core else costs.best_lane(merged, target.width)
    if along and any(costs.lane_stride(store.address, along, target.width) != 1 for store in merged.stores):
        guest, host = map(join_loops, (guest, host))  # Apart, each may have longer loops to choose from.
    apart = costs.cycles(host, target) + costs.cycles(guest, target) + _START
    return merged if costs.cycles(merged, target) <= apart else None


def _lane_for(product: Kernel, accesses: Sequence[tuple[Buffer, Index]], target: Target) -> Var | None:
    """The lane along which these accesses are quick. A product is turned round to suit the weights that it updates."""
    assert isinstance(product.core, Contraction)
    lanes = [product.core.lane]
    updates = any(buffer.kind == "state" and buffer.numel == product.points for buffer, _ in accesses)
    if updates and product.core.tile is None and all(buffer.kind == "scratch" for buffer in product.writes):
        lanes += [var for var in possible_lanes(product) if var.size >= target.width]
    return next((lane for lane in lanes if _are_quick(accesses, lane, target)), None)


def _are_quick(accesses: Sequence[tuple[Buffer, Index]], lane: Var, target: Target) -> bool:
    return all(costs.lane_stride(address, lane, target.width) in (0, 1) for _, address in accesses)


def _in_order(nodes: Sequence[_Node]) -> list[_Node]:
    """In the first order, but with each step's needs ahead of it."""
    done: dict[_Node, None] = {}
    last = {node.current: node for node in nodes}
    for start in nodes:
        pending = [start.current] if not start.current.waits or last[start.current] is start else []
        while pending:
            node = pending[-1]
            needs = [] if node in done else [other for other in node.predecessors() if other not in done]
            if needs:
                pending += sorted(needs, key=lambda other: -other.rank)
            else:
                done[pending.pop()] = None
    return list(done)


def _without_dead_stores(steps: Sequence[Step]) -> list[Step]:
    needed: set[Buffer] = set()
    kept = []
    for step in reversed(steps):
        if isinstance(step, Kernel):
            stores = [s for s in step.stores if s.buffer.kind != "scratch" or s.buffer in needed]
            if not stores:
                continue
            step = step if isinstance(step.core, Template) and not step.core.put else replace(step, stores=stores)
        needed.update(step.reads)
        kept.append(step)
    return kept[::-1]
