"""Selects tensors by the names that users give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from optest.case.tensor import Output, Tensor
from optest.errors import make_unknown_name_error


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Normalize an argument that may be one item or a collection."""
    if isinstance(value, (set, frozenset)):
        return tuple(sorted(value, key=str))
    return tuple(value) if isinstance(value, (list, tuple)) else (value,)


def select_tensors(selectors: Any, tensors: Sequence[Tensor | Output], kind: str) -> list[str]:
    """List the names of the `tensors` that `selectors` match by name, slot or path prefix."""
    names = []
    for name in as_tuple(selectors):
        matches = [t.name for t in tensors if t.name == name] or [
            t.name for t in tensors if _matches_prefix(t, name)
        ]
        if not matches:
            raise make_unknown_name_error(
                kind, name, {label for t in tensors for label in (t.name, t.slot)}
            )
        names += matches
    return list(dict.fromkeys(names))


def _matches_prefix(tensor: Tensor | Output, name: str) -> bool:
    paths = (tensor.name, *getattr(tensor, "aliases", ()))
    return name in (tensor.slot, *paths) or any(
        path.startswith((f"{name}[", f"{name}.")) for path in paths
    )
