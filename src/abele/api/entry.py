"""The ways in: a function, a module, and a graph from `torch.compile`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from abele.api.compiled import Compiled
from abele.errors import AbeleError
from abele.runtime.report import configure


def compile(step: Any = None, /, *, frozen: bool = False, **settings: Any) -> Any:
    """Compile a function, such as a whole training step, or a module. It gives what it would in eager PyTorch.

    `frozen=True` promises that nothing writes to the weights through `.data`, so that they can be packed ahead. The
    `settings` are those of `configure`.
    """
    if step is None:
        return functools.partial(compile, frozen=frozen, **settings)
    if not callable(step) or isinstance(step, type):
        raise AbeleError(f"abele.compile takes a function or a torch.nn.Module, not {step!r}.")
    if isinstance(step, _Module):
        return compile(type(step)._abele_compiled.inlined(), frozen=frozen, **settings)
    compiled = Compiled(step, frozen)
    if settings:
        configure(compiled, **settings)
    return _twin(step, compiled) if isinstance(step, torch.nn.Module) else compiled


class _Module:
    """Mixed into the class of a module's twin, which has the very same attributes and compiles its calls."""

    _abele_compiled: Compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self)._abele_compiled(*args, **kwargs)

    @property
    def __class__(self) -> type:
        return type(type(self)._abele_compiled.inlined())

    @__class__.setter
    def __class__(self, kind: type) -> None:
        type(self)._abele_compiled.inlined().__class__ = kind

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds the module alone, and so opens without Abele."""
        return type(self)._abele_compiled.inlined().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        compiled = type(self)._abele_compiled
        return compile(copy.deepcopy(compiled.inlined(), memo), frozen=compiled._frozen, **compiled._abele_settings)


def _twin(module: torch.nn.Module, compiled: Compiled) -> object:
    """Its `state_dict`, its methods and `isinstance` are those of the module, as trainers need."""
    kind = type(module)
    own = {"_abele_compiled": compiled, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    twin: object = object.__new__(type(kind.__name__, (_Module, kind), own))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def backend(graph: torch.fx.GraphModule, example_inputs: list[Any], **options: Any) -> Callable[..., Any]:
    """What `torch.compile(..., backend="abele")` calls. Its `options` are the arguments of `compile`."""
    # Only its code and what that names: the rest is a record of its own trace, and no premise of ours.
    parts = torch.nn.Module()
    assert graph.code  # Which is made when it is first asked for.
    for node in graph.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            setattr(parts, name := str(node.target).partition(".")[0], getattr(graph, name))
    return compile(functools.partial(type(graph).forward, parts), **options.get("options", {}))
