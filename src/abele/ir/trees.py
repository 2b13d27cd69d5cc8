"""The arguments and results of ops, which are lists, tuples and dicts of any depth."""

from collections.abc import Callable
from types import UnionType
from typing import Any

#: The arguments of a call, whatever they are.
Args = tuple[object, ...]
Kwargs = dict[str, object]


def _is_branch(tree: object) -> bool:
    """A named tuple, such as a `TensorSpec`, is a leaf."""
    return isinstance(tree, list | dict) or (isinstance(tree, tuple) and not hasattr(tree, "_fields"))


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: type | UnionType = object) -> Any:
    """The same tree, with `function` applied to each leaf of this kind."""
    if not _is_branch(tree):
        return function(tree) if isinstance(tree, kind) else tree
    if isinstance(tree, dict):
        return {key: map_leaves(function, item, kind) for key, item in tree.items()}
    items = [map_leaves(function, item, kind) for item in tree]
    return items if isinstance(tree, list) else tuple(items)


def leaves(tree: object, kind: type | UnionType = object) -> list[Any]:
    """Those of this kind, in order, and never `None`."""
    found: list[object] = []
    map_leaves(found.append, tree, kind)
    return [leaf for leaf in found if leaf is not None]
