"""Replaces the seeds, keys and generators among an operator's arguments."""

from __future__ import annotations

import re

import numpy as np

from optest import backends
from optest.case import tree
from optest.case.case import Case

SEED_NAME_PATTERN = re.compile(r"(.+_)?seed")


def replace_seed(case: Case, seed: int) -> Case:
    """Return a case that draws the same numbers in every run, and others for another `seed`."""
    return (replace_seed_arguments(case, seed) or case).replace(seed=seed, reseeds=True)


def _reseed_value(value: object, seed: int) -> object:
    candidates = (
        backend.with_other_seed(value, seed) for backend in backends.list_imported_backends()
    )
    return next((each for each in candidates if each is not None), None)


def _is_generator(value: object) -> bool:
    return type(value).__name__ in tree.GENERATOR_TYPE_NAMES


def share_generators(case: Case, seed: int) -> Case:
    """Return a case with new generators that its calls share, so that their state advances."""

    def share_node(node: tree.Leaf | tree.Constant) -> tree.Node:
        if isinstance(node, tree.Constant) and _is_generator(node.value):
            return tree.Constant(_reseed_value(node.value, seed) or node.value, is_shared=True)
        return node

    return case.map_calls(
        lambda call: call.map_arguments(lambda _, node: tree.map_nodes(node, share_node))
    )


def replace_seed_arguments(case: Case, seed: int) -> Case | None:
    """Replace the arguments from which an operator takes its seed. Return None if it has none."""
    changed_names = []

    def reseed_argument(name: str, value: object) -> object:
        is_seed = (
            SEED_NAME_PATTERN.fullmatch(name) and type(value) is int and (value or not case.op_type)
        )
        new = seed if is_seed else _reseed_value(value, seed)
        if new is None:
            return value
        changed_names.append(name)
        return new

    def reseed_node(name: str, node: tree.Node) -> tree.Node:
        if isinstance(node, tree.Constant) and not node.is_shared:
            return tree.Constant(reseed_argument(name, node.value))
        return node

    keys = [tensor for tensor in case.inputs if backends.load(case.backend).is_key(tensor)]
    inputs = case.replace_input_values(
        {key.name: key.data ^ np.array([0, seed % 2**32], np.uint32) for key in keys}
    )
    attributes = {name: reseed_argument(name, value) for name, value in case.attributes.items()}
    case = case.map_calls(lambda call: call.map_arguments(reseed_node))
    return (
        case.replace(inputs=tuple(inputs), attributes=attributes) if keys or changed_names else None
    )
