"""Converts a failing case to plain data, which can cross processes and be printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from optest.case import tree
from optest.case.case import Argument, Case
from optest.execution.failures.edge import (
    ConstantLiteral,
    Declaration,
    ObjectLiteral,
    TensorLiteral,
)
from optest.generators.shrinking import is_printable


def make_declaration(case: Case) -> Declaration:
    has_content = is_printable(case, case.inputs) and not any(t.sparsity for t in case.inputs)
    tensors = {
        t.name: TensorLiteral(
            t.name,
            t.dtype,
            t.shape,
            t.data.tobytes() if has_content else None,
            t.lod,
            t.view if t.view and t.view.shape == t.shape else None,
        )
        for t in case.operands
        if t.name not in case.held
    }

    def convert_arguments(arguments: Sequence[Argument], is_by_name: bool) -> dict[str, Any]:
        return {
            slot: _convert_slot(slot, node, tensors) if is_by_name else _convert_node(node, tensors)
            for slot, node in arguments
            if tensors.keys() >= set(tree.get_leaf_names(node))
        }

    return Declaration(
        case.declared_in,
        tuple(tensors.values()),
        convert_arguments(case.call.positional, case.call.by_name),
        convert_arguments(case.call.keywords, False),
        {name: ConstantLiteral(repr(value)) for name, value in case.attributes.items()},
        case.call.by_name,
    )


def _convert_slot(slot: str, node: tree.Node, tensors: Mapping[str, TensorLiteral]) -> Any:
    """Convert a slot's value, and keep the names of a list of `(name, tensor)`."""
    names = tree.get_leaf_names(node)
    if isinstance(node, tree.Branch) and not any(name.startswith(f"{slot}[") for name in names):
        if isinstance(node.like, list) and len(names) == len(node.like):
            return [(name, tensors[name]) for name in names]
    return _convert_node(node, tensors)


def _convert_node(node: tree.Node, tensors: Mapping[str, TensorLiteral]) -> Any:
    if isinstance(node, tree.Leaf):
        return tensors[node.name]
    if isinstance(node, tree.Constant):
        return ConstantLiteral(repr(node.value))
    container, children = node.like, [_convert_node(child, tensors) for child in node.children]
    if isinstance(container, Mapping):
        return dict(zip((ConstantLiteral(repr(key)) for key in container), children, strict=True))
    if isinstance(container, (list, tuple)) and not hasattr(container, "_fields"):
        return children if isinstance(container, list) else tuple(children)
    names = [step.removeprefix(".") for step, _ in tree.get_members(container) or ()]
    return ObjectLiteral(type(container).__name__, dict(zip(names, children, strict=True)))
