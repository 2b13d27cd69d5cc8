"""Finds the rows that are cheaper to gather again for each use than to store, such as a node's row for each edge."""

from collections.abc import Sequence

from abele.backends.native.costs import arithmetic_cycles
from abele.backends.native.index import loop_over
from abele.backends.native.scalar import loads, walk
from abele.backends.native.tensor import Call, Handwritten, Map, Product, Tensor

#: Shorter rows do not fill a vector. Longer arithmetic costs more than a load from memory.
_SHORTEST_ROW, _MOST_CYCLES = 8, 4


class Regathering:
    def __init__(self, tensors: Sequence[Tensor], roots: Sequence[Tensor]) -> None:
        """`tensors` come after their sources."""
        #: Those that reach memory anyway, or of which one user reads each element many times.
        self._needed = set(roots)
        #: Those that are, or are elementwise functions of, something larger than its sources.
        self._spread: set[Tensor] = set()
        for user in reversed(tensors):
            passes_on = isinstance(user, Map) and (user.repeats or user.free and user in self._needed)
            if passes_on or isinstance(user, Product | Call | Handwritten):
                self._needed.update(user.sources)
        for tensor in tensors:
            if isinstance(tensor, Map) and (tensor.repeats and not tensor.free or self._spread & set(tensor.sources)):
                self._spread.add(tensor)

    def pays(self, tensor: Map) -> bool:
        """Whether it is little work on whole rows of tensors that are at most half its size."""
        if tensor not in self._spread or tensor in self._needed or tensor.frozen:
            return False
        variables, index = loop_over(tensor.shape)
        row = next((var for var in reversed(variables) if var.size > 1), None)
        if row is None or row.size < _SHORTEST_ROW:
            return False
        value = tensor.at(index)
        read = [part.args for part in loads([value])]
        return (
            any(address.operands for _, address in read)
            and all(2 * buffer.numel <= tensor.numel and address.stride(row) in (0, 1) for buffer, address in read)
            and arithmetic_cycles(part for part in walk([value]) if row in part.vars) <= _MOST_CYCLES
        )
