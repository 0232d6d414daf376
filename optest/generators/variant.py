"""One edge case, and the traits of each kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from optest.case.case import Case
from optest.case.tensor import Output, Tensor

type Inputs = tuple[Tensor, ...]
MAX_GROUPS = 4  # further inputs are varied together, so that the cost is linear in their number


class Kind(NamedTuple):
    """How the inputs of one kind are checked."""

    is_extreme: bool = False  # finite differences cannot check it, and `check_all` omits it
    has_gradients: bool = True
    changes_values: bool = False  # and nothing else, so forward mode and second order are checked
    checks_every_mode: bool = False  # else gradients are checked in one mode of each place
    needs_reference: bool = False  # because the operator's float64 run would share the fault
    is_equivalent: bool = False  # to the plain call, which is its oracle
    changes_layout: bool = False
    has_tails: bool = False  # its last block is partly empty, so a kernel may write out of bounds
    has_large_terms: bool = False  # a result may be a small difference of terms like the inputs
    may_be_singular: bool = False  # its rows may repeat, so that no inverse exists
    underflows: bool = False
    has_inf: bool = False
    has_nan: bool = False


VALUES, SHAPES = Kind(changes_values=True), Kind(checks_every_mode=True)
EXTREME = Kind(is_extreme=True, has_gradients=False)
KINDS = {
    "alone": SHAPES,
    **dict.fromkeys(("zeros", "ones"), VALUES),
    "ties": VALUES._replace(may_be_singular=True),
    "signs": VALUES,
    "halves": Kind(has_gradients=False),
    "whole": Kind(has_gradients=False, needs_reference=True),
    "small": VALUES._replace(needs_reference=True),
    **dict.fromkeys(("offsets", "large"), VALUES._replace(has_large_terms=True)),
    "huge": EXTREME,
    **dict.fromkeys(("tiny", "subnormal"), EXTREME._replace(underflows=True)),
    "inf": EXTREME._replace(has_inf=True),
    "nan": EXTREME._replace(has_nan=True),
    "limits": EXTREME._replace(needs_reference=True),
    "singular": VALUES._replace(may_be_singular=True),
    "indices": VALUES,
    "views": Kind(is_equivalent=True, changes_layout=True),
    **dict.fromkeys(("aliases", "axes"), Kind(is_equivalent=True)),
    "attributes": Kind(needs_reference=True),
    **dict.fromkeys(("broadcast", "empty"), SHAPES),
    **dict.fromkeys(("size_one", "scalars"), SHAPES._replace(has_tails=True)),
    **dict.fromkeys(("widths", "sizes"), Kind(has_tails=True)),
}
DECLARED = "declared"  # the declaration itself
DECLARED_TRAITS = SHAPES._replace(changes_values=True, has_tails=True)


def get_kind_traits(kind: str) -> Kind:
    return DECLARED_TRAITS if kind == DECLARED else KINDS[kind]


class Resizing(NamedTuple):
    """Which axes get a new length, and how far the others are cut."""

    length: int  # of the axes that change
    cuts: Mapping[int, int]  # the new length for each other length
    is_last_axis_only: bool = False


class Growth(NamedTuple):
    """A new length, which is tried only if the operator's cost at that length is in budget."""

    new_length: int
    resizings: Sequence[Resizing]  # those whose inputs are in budget, largest first
    pilot_resizings: Sequence[Resizing]  # for measurements at small lengths, smallest first


class Variant(NamedTuple):
    kind: str
    label: str
    make_inputs: Callable[[], Inputs]  # called when needed, so that one variant is in memory
    edit_call: Callable[[Case], Case] = lambda case: case  # applied after the inputs are set
    alternative_edit: Callable[[Case], Case] | None = None  # if the edit has a second meaning
    grad_output_layout: str = ""  # if nothing else is varied
    growth: Growth | None = None
    has_gradients: bool = True
    needs_reference: bool = False
    data_inputs: Sequence[str] = ()  # integer inputs that must contain no indices and no sizes
    is_optional_if_compiled: bool = False  # it needs a recompilation, and has a low priority


def count_elements(inputs: Sequence[Tensor]) -> int:
    return sum(tensor.size for tensor in inputs)


def replace_inputs(case: Case, inputs: Inputs) -> Case:
    """Return `case` with `inputs`, and without the values and shapes declared for its own."""
    outputs = tuple(Output(o.name, o.slot, dtype=o.dtype) for o in case.outputs)
    return case.replace(inputs=inputs, outputs=outputs, static_shapes={})


def split_into_groups[T](items: Sequence[T]) -> list[Sequence[T]]:
    """Return at most `MAX_GROUPS` groups: the first item, the second, the middle, the last."""
    if len(items) <= MAX_GROUPS:
        return [[item] for item in items]
    return [items[:1], items[1:2], items[2:-1], items[-1:]]


def format_group(group: Sequence[Tensor]) -> str:
    return group[0].name if len(group) == 1 else f"each of {group[0].name} to {group[-1].name}"


def list_labelled_groups(
    tensors: Sequence[Tensor], label_of_all: str
) -> list[tuple[str, Sequence[Tensor]]]:
    """Return each group with its label, and then all `tensors` if there are several."""
    groups = [(format_group(group), group) for group in split_into_groups(tensors)]
    return [*groups, (label_of_all, tensors)] if len(tensors) > 1 else groups


def map_group(
    inputs: Inputs, group: Sequence[Tensor], transform: Callable[[Tensor], Tensor]
) -> Inputs:
    """Return `inputs` with `transform` applied to those in `group`."""
    names = {tensor.name for tensor in group}
    return tuple(transform(tensor) if tensor.name in names else tensor for tensor in inputs)
