"""Chooses an op's samples from PyTorch's OpInfo database, and adds odd layouts and extreme values to them."""

import itertools
import math
import random
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

# The database seeds torch before each call of a random op, which would hide that it is random.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPS = {op.full_name: op for op in database.op_db if op.supported_dtypes("cpu") and "jiterator" not in op.name}
#: Each op has this many of the database's samples in float32, and half as many in each other dtype.
USUAL_CAP = 6
_LARGEST = 20_000

# The database does not mark these as elementwise, or as reductions.
_ELEMENTWISE = """addcdiv addcmul clamp lerp masked_fill nn.functional.gelu nn.functional.hardswish
    nn.functional.leaky_relu to where""".split()  # noqa: SIM905
_REDUCTIONS = """aminmax argsort cummax cummin cumprod cumsum linalg.norm log_softmax logcumsumexp logsumexp
    max.reduction_no_dim max.reduction_with_dim median min.reduction_no_dim min.reduction_with_dim
    nn.functional.adaptive_avg_pool2d nn.functional.avg_pool2d nn.functional.cross_entropy nn.functional.glu
    nn.functional.huber_loss nn.functional.l1_loss nn.functional.max_pool2d nn.functional.mse_loss
    nn.functional.binary_cross_entropy_with_logits nn.functional.nll_loss nn.functional.normalize
    nn.functional.smooth_l1_loss norm softmax sort std_mean topk torch.ops.aten._safe_softmax.default
    var_mean""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Sample:
    name: str
    args: tuple
    kwargs: dict
    #: Turns the result into something whose gradient is well defined.
    for_gradient: Any
    #: Whether the default cap includes it. Only such samples decide an op's class.
    usual: bool = True
    #: Whether its elements differ so much in size that each result must be judged by itself.
    extreme: bool = False

    @property
    def tensors(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    def map(self, kind, function):
        args, kwargs = tree_map_only(kind, function, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    @property
    def arguments(self):
        shown = self.map(torch.Tensor, lambda t: f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}")
        return f"{shown.args} {shown.kwargs or ''}".replace("'", "")


def is_elementwise(op):
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) or op.full_name in _ELEMENTWISE


def samples_of(op, dtype, cap):
    rng = random.Random(f"{op.full_name} {dtype}")
    trained = op.supports_autograd and dtype.is_floating_point and dtype in op.supported_backward_dtypes("cpu")
    found = [
        Sample(f"sample {index}", (given.input, *given.args), given.kwargs, given.output_process_fn_grad)
        for index, given in enumerate(op.sample_inputs("cpu", dtype, requires_grad=trained))
    ]
    found = [sample for sample in found if _size(sample) <= _LARGEST] or found[:1]
    rng.shuffle(found)
    usual, most = (count if dtype == torch.float32 else count // 2 for count in (USUAL_CAP, max(cap, USUAL_CAP)))
    chosen = _varied(found, most)
    if not chosen:
        return []
    largest = max(chosen[:usual], key=lambda sample: sample.tensors[0].numel() if sample.tensors else 0)
    added = _extreme(op, largest, dtype, rng)
    if dtype == torch.float32 and largest.tensors:
        added.append(replace(largest.map(torch.Tensor, strided), name=f"{largest.name}, strided"))
    return [*chosen[:usual], *added, *(replace(sample, usual=False) for sample in chosen[usual:])]


def _size(sample):
    return sum(tensor.numel() for tensor in sample.tensors)


def _traits(sample):
    """What tells a sample from the others, short of its values."""
    traits = set()
    for place, argument in (*enumerate(sample.args), *sample.kwargs.items()):
        for leaf in tree_leaves(argument):
            if isinstance(leaf, torch.Tensor):
                traits |= {(place, leaf.dim()), (place, leaf.dtype), (place, "elements", min(leaf.numel(), 2))}
            elif isinstance(leaf, int | float):
                traits.add((place, type(leaf), max(-1, min(leaf, 2)) // 1 if math.isfinite(leaf) else str(leaf)))
            else:
                traits.add((place, leaf if isinstance(leaf, str | torch.dtype) else type(leaf)))
    return traits


def _varied(samples, count):
    """Each next sample is the one with the most traits that are still rare. The first has several elements."""
    left, chosen, seen = [(sample, _traits(sample)) for sample in samples], [], {}

    def novelty(entry):
        sample, traits = entry
        solid = all(tensor.numel() for tensor in sample.tensors) and _size(sample) > len(sample.tensors)
        return solid or len(chosen) % 3 == 2, sum(4.0 ** -seen.get(trait, 0) for trait in traits)

    while left and len(chosen) < count:
        sample, traits = left.pop(max(range(len(left)), key=lambda index: novelty(left[index])))
        chosen.append(sample)
        seen |= {trait: seen.get(trait, 0) + 1 for trait in traits}
    return chosen


def strided(tensor):
    """The same values with their axes reversed in memory, and a gap after each."""
    if tensor.layout != torch.strided or not tensor.dim():
        return tensor
    memory = tensor.new_zeros([*reversed(tensor.shape), 2])[..., 1].permute(*reversed(range(tensor.dim())))
    return memory.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def _special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        top = torch.iinfo(dtype).max  # The least integer is left out: eager PyTorch traps on dividing it by -1.
        return torch.tensor([0, 1, -1, 2, -3, 7, 31, 64, 2**24 + 1, -(2**24) - 1, top, -top], dtype=dtype)
    limits = torch.finfo(dtype)
    sizes = [0.0, limits.tiny / 4, limits.tiny**0.5 / 4, 0.5, 1.0, 2.5, 20.0, 88.0, limits.max**0.5 * 4, limits.max]
    return torch.tensor([math.nan, math.inf, -math.inf, *sizes[::-1], *(-size for size in sizes[:-1])], dtype=dtype)


def _extreme(op, sample, dtype, rng):
    first, values = sample.args[0], _special_values(dtype)
    if not isinstance(first, torch.Tensor) or not first.numel() or "polynomial" in op.name:  # Its degree is a loop.
        return []

    def variant(name, *tensors):
        for new, old in zip(tensors, sample.args, strict=False):
            new.requires_grad_(getattr(old, "requires_grad", False))
        return replace(
            sample, name=f"{sample.name}, {name}", args=(*tensors, *sample.args[len(tensors) :]), extreme=True
        )

    def spiked(spikes, every):
        tensor = first.detach().clone(memory_format=torch.contiguous_format)
        places = rng.sample(range(tensor.numel()), math.ceil(tensor.numel() / every))
        for place, spike in zip(places, itertools.cycle(rng.sample(spikes.tolist(), len(spikes)))):
            tensor.view(-1)[place] = spike
        return tensor

    if isinstance(op, BinaryUfuncInfo):
        # With a factor, whether the product overflows depends on whether it is fused with the sum.
        sample = replace(sample, kwargs={key: value for key, value in sample.kwargs.items() if key != "alpha"})
        divides = op.rhs_make_tensor_kwargs.get("exclude_zero") and not dtype.is_floating_point
        grids = torch.meshgrid(values, values[values != 0] if divides else values, indexing="ij")
        whole = variant("extreme", *(grid.clone() for grid in grids))
        # The database's usual samples have neither Python numbers nor operands of two dtypes.
        column = variant("", values.clone()).args[0]
        other = rng.choice([torch.float32, torch.float16, torch.int64, torch.bool])
        others = {"mixed": torch.tensor([[3], [-2.5], [1]]).to(other)}
        if op.supports_rhs_python_scalar:
            others |= {"whole": rng.choice([1, 2, 3, -1, -2, 70_000]), "fraction": rng.choice([0.1, 0.5, -2.5, 1e-9])}
        return [whole, *(replace(whole, name=f"{whole.name}, {k}", args=(column, v)) for k, v in others.items())]
    if is_elementwise(op):
        return [variant("extreme", values if len(sample.tensors) == 1 else spiked(values, 1))]
    if not isinstance(op, ReductionOpInfo) and op.full_name not in _REDUCTIONS:
        return []
    if not dtype.is_floating_point:
        return [variant("extreme", spiked(values, 5))]
    # A sum in which the largest number overflows, or two huge ones cancel, depends wholly on the order.
    finite = values[(values > -100) & (values < torch.finfo(dtype).max)]
    return [variant("extreme", spiked(finite, 5)), variant("not finite", spiked(values[~values.isfinite()], 12))]
