"""A program's first call is the user's own function in eager PyTorch. What the trace foretold of it must come true."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from abele.api.plan import NUMBERS, Plan
from abele.api.program import BoundPlan, CallValues
from abele.api.signature import numbers_in
from abele.api.world import key_of, pinned
from abele.backends import pages, replay
from abele.capture.agreement import first_gap, sketch
from abele.capture.structure import matching, swapped, tensors_in, without_values
from abele.errors import Disagreement
from abele.ir import Routine, Tensors
from abele.ir.routine import emit
from abele.ir.trees import leaves
from abele.passes.compose import all_nodes
from abele.torch_compat.autograd import function_of, nodes_behind
from abele.torch_compat.checks import role_of
from abele.torch_compat.modules import version_of

_GRADIENT, _CHANGE, _RESULT = "the gradient of ", "its change to ", "result "


class Witness:
    def __init__(self, program: BoundPlan, call: CallValues) -> None:
        """Before the call. Raises what the routine does."""
        self.program, self.plan, self.call = program, program.plan, call
        plan, roots = program.plan, call.roots
        self._names = [slot.partition("/")[2].partition("#")[0] for slot in plan.slots]
        self._generator = torch.get_rng_state()
        dtypes = {spec.dtype for node in all_nodes(plan.routine) for spec in leaves(node.meta.get("spec"))}
        self._precision = max(torch.finfo(t).eps for t in (torch.float32, *dtypes & {torch.float16, torch.bfloat16}))
        self._start = [tensor.detach() for tensor in roots]
        self._seeds: list[Tensor] = []
        self._routine = _sketching_state(plan)
        self._expected, self._structure, self._generator_after = self._foretold(0)
        pages.release()
        self._start = [t.clone() if index in plan.written else t for index, t in enumerate(self._start)]
        self._versions = {
            i: version_of(t) for i, t in enumerate(roots) if i not in plan.written and not t.is_inference()
        }
        self._old_gradients = {index: roots[index].grad for index in plan.watched}

    def _foretold(self, nudge: float) -> tuple[Tensors, object, Tensor]:
        plan, roots, backward = self.plan, self._nudged(nudge) if nudge else self._start, self.program.backward
        slots = dict(zip(plan.slots, roots, strict=True)) | {
            NUMBERS: torch.tensor(self.call.numbers, dtype=torch.float64)
        }
        with _apart(self._generator):
            writes = _replayed(self._routine, slots)
            generator, tensors = (
                torch.get_rng_state(),
                [*roots, *(writes[slot].contiguous().detach() for slot in plan.outputs)],
            )
            plan.turn_back(tensors)
            for index, source in plan.written.items():
                tensors[index] = writes[plan.slots[index]] if source is None else tensors[source]
            structure = _with_floats(plan.filled(tensors))
            found = {f"{_RESULT}{i}": t for i, t in enumerate(tensors_in(structure, plan.whole))}
            at = {id(tensor): i for i, tensor in enumerate(found.values())}
            self._differentiable = [at[id(tensors[index])] for index in plan.differentiable]
            found |= {self._name(_CHANGE, i): tensors[i] for i in plan.written}
            found |= {self._name(_CHANGE, i): tensors[source] for i, source in plan.moved.items()}
            found |= {self._name(_GRADIENT, i): tensors[new] for i, new in plan.gradients.items() if new is not None}
            if backward:
                results = backward.results_among(tensors)
                self._seeds = self._seeds or [torch.randn_like(result) for result in results]
                slots |= writes | backward.as_stored(self._seeds)
                slopes = _replayed(backward.routine([True] * len(results)), slots)
                pairs = zip(plan.sources, backward.slopes, strict=True)
                found |= {self._name(f"{_GRADIENT}its results by ", index): slopes[slot] for index, slot in pairs}
            return _sketched(found), without_values(structure, plan.whole), generator

    def _name(self, what: str, index: int) -> str:
        return f"{what}{self._names[index]}#{index}"

    def _family(self, name: str) -> str:
        """A gradient that cancels leaves noise in its moments too."""
        kind, _, index = name.rpartition("#")
        if kind.startswith(_CHANGE) and self.plan.has_backward_within:
            return "" if isinstance(self.call.roots[int(index)], torch.nn.Parameter) else kind
        return _GRADIENT * name.startswith(_GRADIENT)

    def _without_noise(self, found: Tensors) -> Tensors:
        """Adam makes a whole step of a gradient that is only rounding. There the gradients alone are compared."""
        found = dict(found)
        for index in self.plan.written:
            weight, gradient = self._name(_CHANGE, index), self._name(_GRADIENT, index)
            tensors = [values.get(name) for values in (self._expected, found) for name in (weight, gradient)]
            if all(t is not None and t.shape == self.call.roots[index].shape for t in tensors):
                is_noise = ~torch.isclose(found[gradient], self._expected[gradient].to(found[gradient].dtype), 1e-3, 0)
                found[weight] = torch.where(is_noise, self._expected[weight].to(found[weight].dtype), found[weight])
        return found

    def _nudged(self, size: float) -> list[Tensor]:
        """The roots, with the weights moved by about a rounding error. An input may be a mask, and so comes second."""
        generator, roots = torch.Generator().manual_seed(0), self.call.roots
        weights = [i for i, t in enumerate(roots) if isinstance(t, torch.nn.Parameter)] or range(len(roots))
        nudged = list(self._start)
        for index in weights:
            if (t := nudged[index]).is_floating_point() and t.dtype.itemsize > 1:
                nudged[index] = (t * torch.randn(t.shape, generator=generator).mul_(size).add_(1)).to(t.dtype)
        return nudged

    def check(self, returned: object, on_second_order: Callable[[], None]) -> None:
        """After the call. Raises `Disagreement`."""
        plan, roots = self.plan, self.call.roots
        held = [(p._replace(root=self.call.values) if p.root is None else p).get() for p in plan.places]
        results = matching(self._structure, _with_floats((returned, held)))
        constants = Counter(map(repr, map(float, numbers_in(plan.template))))
        is_exact = constants <= Counter(map(repr, map(float, numbers_in((returned, held)))))
        if not is_exact or results is None or len(results) != len(tensors_in(self._structure, plan.whole)):
            raise Disagreement("its trace differs from eager PyTorch in the Python objects that it returns or keeps")
        self._check_the_rest()
        known = {*map(id, roots), *(id(results[index]) for index in self._differentiable)}
        if not plan.has_backward_within and any(t.requires_grad and id(t) not in known for t in results):
            raise Disagreement("its trace differs from eager PyTorch in which results have a gradient")
        found = {f"{_RESULT}{index}": tensor for index, tensor in enumerate(results)}
        found |= {self._name(_CHANGE, index): roots[index] for index in (*plan.written, *plan.moved)}
        changed = [i for i, old in self._old_gradients.items() if i in plan.gradients or roots[i].grad is not old]
        found |= {self._name(_GRADIENT, i): gradient for i in changed if (gradient := roots[i].grad) is not None}
        if not all(tensor.is_cpu for tensor in found.values()):
            raise Disagreement("it leaves a tensor on a GPU")
        skipped = {name for name in self._expected if name.startswith(f"{_GRADIENT}its results")}
        if plan.backward:
            found |= self._slopes(results, on_second_order)
        with _apart(self._generator):
            found = self._without_noise(_sketched(found))
            foretold = {name: t for name, t in self._expected.items() if name in found or name not in skipped}
            nudges, nudged = [4 * self._precision, -4 * self._precision], list[Tensors]()
            while difference := first_gap(foretold, found, self._precision, nudged, self._family):
                if not nudges:
                    what = difference[0].partition("#")[0]
                    raise Disagreement(f"its trace differs from eager PyTorch, where {what} {difference[1]}")
                nudged.append(self._attempt(nudges.pop(0)))

    def _attempt(self, nudge: float) -> Tensors:
        with contextlib.suppress(Exception):
            return self._foretold(nudge)[0]
        return self._expected

    def _check_the_rest(self) -> None:
        plan, roots = self.plan, self.call.roots
        own = {key_of(place) for place in plan.places if place.root is not None}
        unforeseen = [change.place.label for change in plan.assumptions.changes() if key_of(pinned(change)) not in own]
        unforeseen += [self._names[i] for i, version in self._versions.items() if version_of(roots[i]) != version]
        unforeseen += ["torch's generator"] * (not torch.equal(torch.get_rng_state(), self._generator_after))
        unforeseen += ["torch's modes"] * (not plan.same_modes())
        if unforeseen:
            raise Disagreement(f"its trace differs from eager PyTorch in what it does to {unforeseen[0]}")

    def _slopes(self, results: list[Tensor], on_second_order: Callable[[], None]) -> Tensors:
        """Of the sources for which autograd can be asked with nobody the wiser."""
        plan, roots = self.plan, self.call.roots
        outputs = [results[index] for index in self._differentiable]
        if not all(tensor.requires_grad for tensor in outputs):
            raise Disagreement("its trace differs from eager PyTorch in which results have a gradient")
        sources = {index: roots[index] for index in plan.sources}
        behind = {after for t in sources.values() for node in nodes_behind(t) for after, _ in node.next_functions}
        wanted = {
            index: tensor
            for index, tensor in sources.items()
            if torch.autograd.graph.get_gradient_edge(tensor).node not in behind
        }
        found: Tensors = {}
        is_seen = any(role_of(t)[1] or t.retains_grad for t in sources.values()) or len(set(map(id, roots))) < len(
            roots
        )
        # The backward pass of a `Function` may do anything, such as adding to a weight's `grad`.
        own = set().union(*map(nodes_behind, outputs)) - behind - {t.grad_fn for t in sources.values()}
        if wanted and not is_seen and not any(map(function_of, own)):
            with contextlib.suppress(RuntimeError), torch.random.fork_rng(devices=[]):
                slopes = torch.autograd.grad(outputs, list(wanted.values()), self._seeds, retain_graph=True)
                found = {self._name(f"{_GRADIENT}its results by ", i): t for i, t in zip(wanted, slopes, strict=True)}
        for tensor in outputs:
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(lambda _: on_second_order() if torch.is_grad_enabled() else None)
        return found


def _with_floats(value: object) -> object:
    """Floats are compared as tensors are."""
    return swapped(value, lambda x: torch.tensor(x, dtype=torch.float64) if isinstance(x, float) else x)


def _sketched(values: Tensors) -> Tensors:
    return {name: sketch(tensor.detach()).clone() for name, tensor in values.items()}


def _sketching_state(plan: Plan) -> Routine:
    """The routine, keeping only a sketch of the new state that nothing but the comparison needs."""
    needed = {*plan.leaves, *(each.source for each in plan.derived), *plan.moved.values(), *plan.gradients.values()}
    routine = plan.routine.copy()
    writes = routine.write_nodes
    for index, source in plan.written.items():
        node = writes.get(slot := plan.slots[index])
        if node and node.op == "call_function" and source is None and index not in needed and not plan.backward:
            with routine.graph.inserting_after(node):
                writes[slot] = emit(routine.graph, node, sketch, None, node)
    routine.set_writes(writes)
    return routine


def _replayed(routine: Routine, slots: Tensors) -> Tensors:
    values = replay.as_function(routine)(*(slots[slot].contiguous() for slot in routine.reads))
    return dict(zip(routine.writes, values, strict=True))


@contextlib.contextmanager
def _apart(generator: Tensor) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.set_rng_state(generator)
        yield
