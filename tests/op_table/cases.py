"""One call of an op, for its values or its gradients, as a function that eager PyTorch and a model can both run."""

import functools
from dataclasses import dataclass

import torch
from op_table.samples import is_elementwise
from torch.utils._pytree import tree_leaves


@dataclass
class Case:
    op: object
    dtype: torch.dtype
    sample: object
    #: "value" or "gradient".
    kind: str

    def __post_init__(self):
        """Run it in eager PyTorch, which raises if it has no answer."""
        self.tensors = [tensor.detach() for tensor in self.sample.tensors]
        self.trained = [self.kind == "gradient" and tensor.requires_grad for tensor in self.sample.tensors]
        if self.kind == "gradient":
            generator = torch.Generator().manual_seed(0)
            ends = self._ends(self._call(self.sample, self._leaves([copy_of(tensor) for tensor in self.tensors])))
            self.tensors += [(torch.rand(end.shape, generator=generator) + 0.5).to(end.dtype) for end in ends]
        before = torch.get_rng_state()
        self.expected = self.eager(self.tensors)
        #: Whether eager's values are one possibility among many.
        self.arbitrary = not torch.equal(before, torch.get_rng_state()) or "empty" in self.op.name

    def __call__(self, tensors, sample=None):
        """The results, then any gradients. `tensors` stand for the sample's, then for the results' gradients."""
        leaves, seeds = self._leaves(tensors[: len(self.trained)]), tensors[len(self.trained) :]
        result = self._call(sample or self.sample, leaves)
        results = [leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf) for leaf in _present(result)]
        if self.kind == "gradient":
            sources = [leaf for leaf, trained in zip(leaves, self.trained, strict=True) if trained]
            results += torch.autograd.grad(self._ends(result), sources, seeds, materialize_grads=True)
        return [tensor.detach().to_dense() for tensor in results]

    def _leaves(self, tensors):
        return [t.detach().requires_grad_() if trained else t for t, trained in zip(tensors, self.trained, strict=True)]

    def _call(self, sample, tensors):
        remaining = iter(tensors)
        sample = sample.map(torch.Tensor, lambda _: next(remaining))
        return self.op.op(*sample.args, **sample.kwargs)

    def _ends(self, result):
        ends = [end for end in _present(self.sample.for_gradient(result)) if getattr(end, "requires_grad", False)]
        return [end.to_dense() for end in ends]

    def eager(self, tensors, sample=None):
        """The results, and then the arguments as the call left them."""
        tensors = [copy_of(tensor) for tensor in tensors]
        return [*self(tensors, sample), *(tensor.to_dense() for tensor in tensors)]

    def nearby(self, dtype, share, seed):
        """The arguments in `dtype`, each number moved by up to a share of itself."""
        generator = torch.Generator().manual_seed(seed)
        # Where an elementwise op turns integers into floats, they might as well be floats from the start.
        promoted = is_elementwise(self.op) and self.expected[0].is_floating_point() and self.dtype != torch.bool

        def moved(tensor):
            if not tensor.is_floating_point() and not (promoted and tensor.dtype == self.dtype):
                return tensor
            steps = torch.rand(tensor.shape, generator=generator, dtype=torch.float64) * 2 - 1
            return (tensor.double() * (1 + share * steps)).to(dtype)

        return [moved(tensor) for tensor in self.tensors]

    def computed_in(self, dtype, tensors):
        """Eager's results in another precision, or None if it has none."""
        sample = self.sample.map(torch.dtype, lambda given: dtype if given.is_floating_point else given)
        try:
            results = self.eager([t.to(dtype) if t.is_floating_point() else t for t in tensors], sample)
        except (RuntimeError, ValueError):
            return None
        return results if [t.shape for t in results] == [t.shape for t in self.expected] else None

    @functools.cached_property
    def exact(self):
        return self.computed_in(torch.float64, self.nearby(torch.float64, 0, 0))


def _present(result):
    return [leaf for leaf in tree_leaves(result) if leaf is not None]


def memory_of(tensor):
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def copy_of(tensor):
    """A copy with the same strides, and the same memory around it."""
    if tensor.layout != torch.strided:
        return tensor.clone()
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
