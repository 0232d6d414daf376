"""Nested tuples, lists, dicts, named tuples and plain objects, with tensors at their leaves."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

GENERATOR_TYPE_NAMES = ("Generator", "RandomState")  # of NumPy and of the frameworks


class Leaf(NamedTuple):
    """A placeholder for the input tensor `name`."""

    name: str


class Constant(NamedTuple):
    """A value with no input tensor in it, which is passed as it is."""

    value: Any
    is_shared: bool = False  # else each call gets a copy of its mutable parts


class Branch(NamedTuple):
    """A container of the same kind, and with the same keys, as `like`."""

    like: Any
    children: tuple[Node, ...]


type Node = Leaf | Constant | Branch


def get_children(value: Any) -> list[tuple[str, Any]] | None:
    """List a container's items, each with its path segment, such as `['w']`. None for a leaf."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", child) for key, child in value.items()]
    if isinstance(value, (tuple, list)):
        fields = getattr(value, "_fields", None)
        steps = (
            [f".{field}" for field in fields] if fields else map("[{}]".format, range(len(value)))
        )
        return list(zip(steps, value, strict=True))
    if hasattr(type(value), "__dataclass_fields__"):
        return [(f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def get_members(value: Any) -> list[tuple[str, Any]] | None:
    """List a container's items, or the attributes of a plain object such as a cache."""
    is_plain = not callable(value) and not isinstance(value, (ModuleType, Enum, np.ndarray))
    if (items := get_children(value)) is None and is_plain and hasattr(value, "__dict__"):
        return [(f".{name}", attribute) for name, attribute in vars(value).items()]
    return items


def find_current_leaves(node: Node, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each leaf's name and its current object in `value`, which was built from `node`."""
    if isinstance(node, Leaf):
        yield node.name, value
    elif isinstance(node, Branch):
        current_members = dict(get_members(value) or ())
        for (step, _), child in zip(get_members(node.like) or (), node.children, strict=True):
            if step in current_members:
                yield from find_current_leaves(child, current_members[step])


def iterate_leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each leaf of `value`."""
    items = get_children(value)
    if items is None:
        yield path, value
    for step, child in items or ():
        yield from iterate_leaves(child, path + step)


def get_leaf_names(node: Node) -> list[str]:
    if isinstance(node, Branch):
        return [name for child in node.children for name in get_leaf_names(child)]
    return [node.name] if isinstance(node, Leaf) else []


def get_constants(node: Node) -> list[Any]:
    if isinstance(node, Branch):
        return [value for child in node.children for value in get_constants(child)]
    return [value for _, value in iterate_leaves(node.value)] if isinstance(node, Constant) else []


def map_nodes(node: Node, transform: Callable[[Leaf | Constant], Node]) -> Node:
    """Return the same tree with `transform` applied to each leaf and constant."""
    if isinstance(node, Branch):
        return Branch(node.like, tuple(map_nodes(child, transform) for child in node.children))
    return transform(node)


def build_value(node: Node, tensors: Mapping[str, Any]) -> Any:
    """Build the value that `node` describes from `tensors`. The callee may mutate it."""
    if isinstance(node, Leaf):
        return tensors[node.name]
    if isinstance(node, Constant):
        return node.value if node.is_shared else copy_mutable(node.value)
    return _rebuild_container(node.like, [build_value(child, tensors) for child in node.children])


def _rebuild_container(like: Any, values: Sequence[Any]) -> Any:
    kind: Any = type(like)
    if isinstance(like, (tuple, list)):
        return kind._make(values) if hasattr(kind, "_make") else kind(values)
    if isinstance(like, Mapping) and not isinstance(like, dict):
        return kind(dict(zip(like, values, strict=True)))
    container = copy.copy(like)  # preserves state such as a defaultdict's factory
    if isinstance(container, dict):
        for key, value in zip(like, values, strict=True):
            container[key] = value
    else:
        for (step, _), value in zip(get_members(like) or (), values, strict=True):
            object.__setattr__(container, step.removeprefix("."), value)
    return container


def copy_mutable(value: Any) -> Any:
    """Copy what a call could mutate: containers, arrays and random generators."""
    if type(value) in (list, tuple):
        return type(value)(map(copy_mutable, value))
    if type(value) is dict:
        return {key: copy_mutable(each) for key, each in value.items()}
    if type(value).__name__ in GENERATOR_TYPE_NAMES:
        return copy.deepcopy(value)
    return value.copy() if isinstance(value, (np.ndarray, set)) else value
