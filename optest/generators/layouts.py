"""Variants that keep the values and change their layout in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations, islice

from optest.backends.layouts import LAYOUTS, fit_values_to_view, make_layout_view
from optest.case import tree
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.generators.variant import MAX_GROUPS, Variant, list_labelled_groups, map_group


def generate_layout_variants(case: Case) -> Iterator[Variant]:
    inputs = case.inputs
    dense = [t for t in inputs if t.name not in case.held and not (t.lod or t.sparsity)]
    if any(tensor.view for tensor in dense):
        yield Variant("views", "the views are as declared", lambda: inputs)
    is_first_layout = True  # compiled code gets only that one, on all inputs at once
    for layout in LAYOUTS:
        tensors = [tensor for tensor in dense if _supports_layout(case, tensor, layout)]
        for label, group in list_labelled_groups(tensors, "each input"):
            make = partial(map_group, inputs, group, partial(_apply_layout, layout))
            is_optional = not is_first_layout or len(group) < len(tensors)
            label = f"{label} is {layout}"
            yield Variant("views", label, make, is_optional_if_compiled=is_optional)
        is_first_layout = is_first_layout and not tensors
    for layout in LAYOUTS:
        label = f"the output gradient is {layout}"
        yield Variant("views", label, lambda: inputs, grad_output_layout=layout)
    yield from _vary_aliases(case, dense)


def _supports_layout(case: Case, tensor: Tensor, layout: str) -> bool:
    if not (view := make_layout_view(layout, tensor.shape)):
        return False
    # Shared memory must not be written, and repeats would invalidate offsets and permutations.
    return 0 not in view.strides or (tensor.is_inexact and tensor.name not in case.inplace)


def _apply_layout(layout: str, tensor: Tensor) -> Tensor:
    view = make_layout_view(layout, tensor.shape)
    return tensor.with_data(fit_values_to_view(tensor.data, view)).with_view(view)


def _vary_aliases(case: Case, tensors: Sequence[Tensor]) -> Iterator[Variant]:
    if case.op_type:
        return
    floats = [t for t in tensors if t.is_inexact and t.name not in case.inplace]
    pairs = (
        (first, second)
        for first, second in combinations(floats[: 2 * MAX_GROUPS], 2)
        if (first.shape, first.dtype) == (second.shape, second.dtype)
    )
    for first, second in islice(pairs, MAX_GROUPS):
        yield Variant(
            "aliases",
            f"{first.name} is passed as {second.name} too",
            partial(map_group, case.inputs, [second], partial(Tensor.with_data, data=first.data)),
            partial(_alias_argument, first.name, second.name),
            is_optional_if_compiled=True,
        )


def _alias_argument(kept: str, removed: str, case: Case) -> Case:
    def replace_leaf(node: tree.Leaf | tree.Constant) -> tree.Node:
        return tree.Leaf(kept) if isinstance(node, tree.Leaf) and node.name == removed else node

    case = case.map_calls(
        lambda call: call.map_arguments(lambda _, node: tree.map_nodes(node, replace_leaf))
    )
    return case.replace(inputs=tuple(tensor for tensor in case.inputs if tensor.name != removed))
