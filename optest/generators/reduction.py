"""Chooses the axes along which a large declaration is cut, outer axes first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from optest.backends.views import make_view
from optest.case.case import Case
from optest.case.tensor import Tensor, View
from optest.generators.constraints import (
    find_fixed_lengths,
    find_index_inputs,
    is_reshapable,
    remap_indices,
)
from optest.generators.variant import Inputs, count_elements

MAX_ELEMENTS = 1 << 16  # of inputs that are not reduced
TARGET_ELEMENTS = 1 << 14
MAX_ELEMENTS_AT_FULL_WIDTH = 1 << 17  # above this, last axes are cut too
MULTI_BLOCK_LENGTH = 144  # more than a block of 128, for an axis that a kernel may reduce over
ALIGNMENT = 16
LENGTHS = (*range(2, 9), *range(16, 256, ALIGNMENT), *(1 << power for power in range(8, 15)))
type Axis = tuple[str, int]  # an input's name, and the index of one of its axes
type Plan = Mapping[Axis, int]  # new lengths


def is_large(inputs: Inputs) -> bool:
    return count_elements(inputs) > MAX_ELEMENTS


def reduce_inputs(
    case: Case,
    is_accepted: Callable[[Inputs], bool],
    keeps_blocks: bool = False,
    keeps_squares: bool = False,
) -> Inputs | None:
    """Return smaller inputs for which `is_accepted` holds, or None.

    With `keeps_blocks`, the axis before the last keeps several blocks if that is affordable.
    With `keeps_squares`, a square matrix stays square.
    """
    if not is_large(case.inputs) or not is_reshapable(case.inputs):
        return None
    # One run is enough if every preferred cut is accepted. Else each cut is tried in turn.
    planner = _Planner(case, keeps_blocks, keeps_squares)
    if (inputs := planner.cut_axes(lambda _: True)) and not is_accepted(inputs):
        return planner.cut_axes(is_accepted)
    return inputs


class _Planner:
    def __init__(self, case: Case, keeps_blocks: bool, keeps_squares: bool) -> None:
        self.inputs, self.keeps_blocks = case.inputs, keeps_blocks
        # Only a reference can tell whether the operator takes a matrix that is not square.
        self.keeps_squares = keeps_squares or not case.reference
        self.fixed_lengths = find_fixed_lengths(case)
        self.tensors = {tensor.name: tensor for tensor in case.inputs}
        self.axes: dict[int, list[Axis]] = {}  # by length
        for tensor in case.inputs:
            for index, length in enumerate(tensor.shape):
                if length > 2 and length not in self.fixed_lengths:
                    self.axes.setdefault(length, []).append((tensor.name, index))
        self.index_inputs = {n: find_index_inputs(case.inputs, n) for n in self.axes}

    def cut_axes(self, is_accepted: Callable[[Inputs], bool]) -> Inputs | None:
        plan: Plan = {}
        reduced = None
        outer = [length for length in self.axes if self._is_outer(length)]
        outer.sort(key=lambda n: (-max(map(self._get_depth, self.axes[n])), n))
        # The first input's width is the likeliest to be reduced over, so it is cut last.
        for length in (*outer, *(n for n in reversed(self.axes) if n not in outer)):
            for candidate in self._iterate_plans(plan, length, length in outer):
                if (inputs := self._apply(candidate)) and is_accepted(inputs):
                    plan, reduced = candidate, inputs
                    break
        return reduced

    def _get_depth(self, axis: Axis) -> int:
        """Count the axes after `axis`. An index selects a row, so it counts as one more."""
        tensor = self.tensors[axis[0]]
        is_index = any(tensor.name in names for names in self.index_inputs.values())
        return tensor.ndim - 1 - axis[1] + is_index

    def _is_outer(self, length: int) -> bool:
        axes = self.axes[length]
        return any(map(self._get_depth, axes)) and not any(
            self._get_depth(axis) == 0 and axis[1] > 0 for axis in axes
        )

    def _iterate_plans(self, plan: Plan, length: int, is_outer: bool) -> Iterator[Plan]:
        """Yield extensions of `plan` that cut axes of `length`, in order of preference."""
        axes, element_count = self.axes[length], self._count(plan)
        if element_count <= TARGET_ELEMENTS:
            return
        for group in () if self.keeps_squares else self._list_square_groups(axes):
            first = self._list_lengths(plan, group, length)[:1]
            for new_length in dict.fromkeys((*first, *(n for n in (16, 64) if first < [n]))):
                if 2 * new_length <= length:
                    yield {**plan, **dict.fromkeys(group, new_length)}
        if is_outer or element_count > MAX_ELEMENTS_AT_FULL_WIDTH:
            for new_length in self._list_lengths(plan, axes, length):
                candidate = {**plan, **dict.fromkeys(axes, new_length)}
                if is_outer or 4 * self._count(candidate) <= 3 * element_count:
                    yield candidate

    def _list_square_groups(self, axes: Sequence[Axis]) -> list[list[Axis]]:
        """List the ways to cut one axis of each square matrix, with or without the vectors."""
        columns = [(name, i) for name, i in axes if (name, i - 1) in axes]
        columns = [axis for axis in columns if not self._get_depth(axis)]
        if not columns:
            return []
        rows = [axis for axis in axes if self._get_depth(axis)]
        vectors = [axis for axis in axes if self.tensors[axis[0]].ndim == 1 and axis not in rows]
        if vectors:
            return [rows, rows + vectors, columns, columns + vectors]
        return [rows, columns]

    def _list_lengths(self, plan: Plan, axes: Sequence[Axis], length: int) -> list[int]:
        """List the preferred new length, and then powers of two for a kernel that needs multiples.

        Distinct lengths stay distinct, because axes of equal length are resized together.
        """

        def count(new_length: int) -> int:
            return self._count({**plan, **dict.fromkeys(axes, new_length)})

        used = {plan.get((t.name, i), n) for t in self.inputs for i, n in enumerate(t.shape)}
        unused = [n for n in LENGTHS if n not in used and n not in self.fixed_lengths]
        first = max((n for n in unused if count(n) <= TARGET_ELEMENTS), default=min(unused))
        is_blocked = self.keeps_blocks and 1 in map(self._get_depth, axes)
        if is_blocked and count(MULTI_BLOCK_LENGTH) <= MAX_ELEMENTS:
            first = max(first, min(n for n in unused if n >= MULTI_BLOCK_LENGTH))
        if first >= ALIGNMENT:
            first += length % ALIGNMENT  # keeps the tail of a vectorized loop
        powers = [1 << power for power in range(3, length.bit_length())]
        return [n for n in (first, *(n for n in powers if n > first)) if 2 * n <= length]

    def _count(self, plan: Plan) -> int:
        return sum(math.prod(_get_shape(tensor, plan)) for tensor in self.inputs)

    def _apply(self, plan: Plan) -> Inputs | None:
        """Cut the inputs. Return None if indices cannot be kept valid."""
        tensors = {name: _cut_tensor(t, _get_shape(t, plan)) for name, t in self.tensors.items()}
        for (name, index), new_length in plan.items():
            for other in self.index_inputs[self.tensors[name].shape[index]]:
                if other != name:
                    if not (remapped := remap_indices(tensors[other], new_length)):
                        return None
                    tensors[other] = remapped
        return tuple(tensors.values())


def _get_shape(tensor: Tensor, plan: Plan) -> tuple[int, ...]:
    return tuple(plan.get((tensor.name, i), length) for i, length in enumerate(tensor.shape))


def _cut_tensor(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if shape == tensor.shape:
        return tensor
    index: Any = tuple(map(slice, shape))
    view = tensor.view and _cut_view(tensor.view, shape)
    return tensor.with_data(tensor.data[index].copy()).with_view(view)


def _cut_view(view: View, shape: tuple[int, ...]) -> View | None:
    """Keep the order of the axes in memory and the gaps between rows, in a smaller storage."""
    if min(view.strides) < 0:
        return view._replace(shape=shape)
    strides, removed = list(view.strides), 0
    for axis in sorted(range(len(shape)), key=view.strides.__getitem__):
        if view.strides[axis] and view.shape[axis] > 1:
            if (stride := view.strides[axis] - removed) <= 0:  # the rows overlap
                return view._replace(shape=shape)
            strides[axis] = stride
            removed = view.strides[axis] * view.shape[axis] - stride * shape[axis]
    return make_view(shape, strides, view.offset)
