"""The ranges that ops need their indices in. On a GPU a bad one is an assertion, which the process does not survive."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abele.ir.trees import Args, Kwargs
from abele.torch_compat.modes import DispatchMode
from abele.torch_compat.schemas import OpOverload, named_arguments


class Range(NamedTuple):
    """Both ends belong to it."""

    low: float
    high: float
    error: type[Exception]
    message: str
    #: One more value that is allowed.
    ignored: int | None = None

    def holds(self, x: Tensor) -> Tensor:
        within = (x >= self.low) & (x <= self.high)
        return within if self.ignored is None else within | (x == self.ignored)


#: An argument's name, its place in a list if it is one, and its range.
Need = tuple[str, int | None, Range]
#: An op's arguments, by the names in its schema.
Given = dict[str, Any]
Rule = Callable[[Given], Iterator[Need]]
_RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _axis(size: int, negative: bool = False, error: type[Exception] = IndexError) -> Range:
    message = f"index out of range: it is out of bounds for an axis of size {size}"
    return Range(-size if negative else 0, size - 1, error, message)


def _size(shape: Sequence[int], axis: int) -> int:
    return shape[axis] if shape else 1


@_rule("embedding _embedding_bag _embedding_bag_forward_only embedding_dense_backward")
def _table(given: Given) -> Iterator[Need]:
    yield "indices", None, _axis(given["num_weights"] if "num_weights" in given else given["weight"].shape[0])
    if "offsets" in given:
        yield "offsets", None, _axis(given["indices"].shape[0] + 1, error=RuntimeError)


@_rule("embedding_renorm")
def _renormed(given: Given) -> Iterator[Need]:
    yield "indices", None, _axis(given["self"].shape[0], negative=True)


@_rule("index_select index_add index_copy index_reduce")
def _rows(given: Given) -> Iterator[Need]:
    yield "index", None, _axis(_size(given["self"].shape, given["dim"]))


@_rule("index_fill")
def _filled(given: Given) -> Iterator[Need]:
    yield "index", None, _axis(_size(given["self"].shape, given["dim"]), negative=True)


@_rule("gather scatter scatter_add scatter_reduce")
def _elements(given: Given) -> Iterator[Need]:
    yield "index", None, _axis(_size(given["self"].shape, given["dim"]), error=RuntimeError)


@_rule("take put")
def _flat(given: Given) -> Iterator[Need]:
    yield "index", None, _axis(math.prod(given["self"].shape), negative=True)


@_rule("index index_put _index_put_impl")
def _advanced(given: Given) -> Iterator[Need]:
    axis = 0
    for place, index in enumerate(given["indices"]):
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield "indices", place, _axis(given["self"].shape[axis], negative=True)
        axis += len(index.shape) if is_mask else 1


@_rule("max_unpool2d max_unpool3d")
def _unpooled(given: Given) -> Iterator[Need]:
    yield "indices", None, _axis(math.prod(given["output_size"]), error=RuntimeError)


@_rule(
    """nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward multi_margin_loss
    multi_margin_loss_backward"""
)
def _classes(given: Given) -> Iterator[Need]:
    count = math.prod(given["self"].shape[:2][-1:])
    error = IndexError if "ignore_index" in given else RuntimeError
    message = f"Target is out of bounds for {count} classes"
    yield "target", None, Range(0, count - 1, error, message, given.get("ignore_index"))


@_rule("multilabel_margin_loss_forward multilabel_margin_loss_backward")
def _labels(given: Given) -> Iterator[Need]:
    count = _size(given["self"].shape, -1)
    yield "target", None, Range(0, count - 1, RuntimeError, f"target is out of range for {count} classes", -1)


@_rule("binary_cross_entropy")
def _chances(given: Given) -> Iterator[Need]:
    for name, word in (("self", "input"), ("target", "target")):
        yield name, None, Range(0, 1, RuntimeError, f"all elements of {word} should be between 0 and 1")


@_rule("multinomial")
def _weights(given: Given) -> Iterator[Need]:
    message = "probability tensor contains either `inf`, `nan` or element < 0"
    yield "self", None, Range(0, torch.finfo(given["self"].dtype).max, RuntimeError, message)


def rule_for(op: object) -> Rule | None:
    """It takes the op's arguments by name. A tensor among them need only have a shape and a dtype."""
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return None
    return _RULES.get(op.overloadpacket.__name__.removesuffix("_"))


class CheckedIndices(DispatchMode):
    """For code that runs as Python. Each check waits for the GPU."""

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if (rule := rule_for(op)) and isinstance(args[0], Tensor) and not args[0].is_cpu:
            given = named_arguments(op, args, kwargs)
            try:
                needs = list(rule(given))
            except (IndexError, TypeError):
                needs = []  # A wrong axis or dtype, which the op itself puts into words.
            for name, place, allowed in needs:
                if not allowed.holds(given[name] if place is None else given[name][place]).all():
                    raise allowed.error(allowed.message)
        return op(*args, **kwargs)
