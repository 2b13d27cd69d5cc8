"""The table of rules. A rule is a function of torch tensors that gives one op the meaning of a range of opsets."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx.defs

from abele.errors import AbeleError

ONNX = "ai.onnx"
GRAPHCORE = "ai.graphcore"
#: The domain of ONNX Runtime's own ops.
MICROSOFT = "com.microsoft"
#: Those of its ops that it also takes in ONNX's domain, in opsets that do not have them.
GUESTS = frozenset({"LayerNormalization", "SimplifiedLayerNormalization", "ImageScaler", "Affine", "ScaledTanh"})
#: The newest opset that PopART knew. Up to it, PopART's meaning of an op wins where that differs from ONNX's.
LAST_POPART_OPSET = 11

Function = TypeVar("Function", bound=Callable[..., object])


class Verbatim(AbeleError):
    """A message whose start or whole text PopART's callers match on, so nothing may be put in front of it."""


class Unknown(Verbatim):
    """A node's results cannot be worked out from what is known so far."""


@dataclass(frozen=True)
class Rule:
    run: Callable[..., object]
    since: int
    #: The names of the inputs, in order. An older opset may give the same thing as an attribute.
    inputs: tuple[str, ...]
    keywords: frozenset[str]
    #: What each input or attribute is if the node leaves it out. The others are required.
    defaults: Mapping[str, object]
    #: Whether it takes any number of inputs after those that it names.
    variadic: bool
    #: Whether it takes attributes that it does not name, to hand them to another op.
    passes_on: bool
    #: Inputs that must be known while compiling. The rule gets them as Python numbers or lists.
    static: tuple[str, ...]
    #: Inputs that are kept constant where the model allows, and that the rule gets as tensors.
    fixed: tuple[str, ...]
    #: Inputs whose variable the op rewrites.
    updates: tuple[str, ...]
    #: Whether a node must run although nothing uses its results.
    effect: bool
    #: Whether constant inputs give a constant result.
    pure: bool
    #: Whether the rule takes uint16, uint32 and uint64 as they are. Other rules get them as a wider signed type.
    unsigned: bool

    def positions(self, names: Sequence[str]) -> list[int]:
        return [self.inputs.index(name) for name in names]


RULES: dict[tuple[str, str], list[Rule]] = {}


def lowers(
    op: str,
    *,
    since: int = 1,
    domain: str = ONNX,
    static: Sequence[str] = (),
    fixed: Sequence[str] = (),
    updates: Sequence[str] = (),
    effect: bool = False,
    pure: bool = True,
    unsigned: bool = False,
) -> Callable[[Function], Function]:
    """Register a rule. Inputs are its positional parameters, and attributes its keywords.

    A rule with a parameter named `call` also gets a `NodeContext`.
    """

    def register(run: Function) -> Function:
        parameters = inspect.signature(run).parameters.values()
        inputs = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        keywords = frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        kinds = {p.kind for p in parameters}
        takes_more = inspect.Parameter.VAR_POSITIONAL in kinds, inspect.Parameter.VAR_KEYWORD in kinds
        rules = RULES.setdefault((domain, op), [])
        if any(rule.since == since for rule in rules):
            raise ValueError(f"{domain}.{op} already has a rule since opset {since}.")
        roles = tuple(static), tuple(fixed), tuple(updates)
        rules.append(
            Rule(run, since, inputs, keywords, defaults, *takes_more, *roles, effect, pure and not effect, unsigned)
        )
        rules.sort(key=lambda rule: -rule.since)
        return run

    return register


graphcore = functools.partial(lowers, domain=GRAPHCORE)
microsoft = functools.partial(lowers, domain=MICROSOFT)


def canonical(domain: str) -> str:
    return domain or ONNX


def find_rule(domain: str, op: str, opset: int) -> Rule | None:
    return next((rule for rule in RULES.get((domain, op), ()) if rule.since <= opset), None)


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op: str, opset: int) -> onnx.defs.OpSchema | None:
    if domain != ONNX or not 0 < opset < 2**31 or not onnx.defs.has(op, opset):
        return None
    return onnx.defs.get_schema(op, opset)


def has_body(schema: onnx.defs.OpSchema | None) -> bool:
    """Whether ONNX defines the op in terms of others."""
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
