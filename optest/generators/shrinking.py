"""Shrinks failing inputs until they are small enough to read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from optest.arrays.dtypes import cast_array, upcast
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.execution.failures.edge import MAX_PRINTED
from optest.generators.constraints import are_indices_in_range, find_fixed_lengths, is_reshapable
from optest.generators.variant import Inputs

DIGIT_COUNTS = (1, 2, 3, 5)  # to which values are rounded, fewest first
MAX_SHORT_LENGTH = 16  # up to this length, single slices are removed too
MAX_ROUNDS = 60


def is_printable(case: Case, inputs: Inputs) -> bool:
    return sum(tensor.size for tensor in inputs if tensor.name not in case.held) <= MAX_PRINTED


def shrink_inputs(
    case: Case, inputs: Inputs, is_failing: Callable[[Inputs], bool], keeps_shapes: bool = False
) -> Inputs:
    """Cut axes and then digits. Return the last inputs for which `is_failing` was true."""

    def find_failing(candidates: Sequence[Callable[[], Inputs]]) -> Inputs | None:
        return next(filter(is_failing, (make_inputs() for make_inputs in candidates)), None)

    fixed_lengths = find_fixed_lengths(case)
    for _ in range(MAX_ROUNDS if is_reshapable(inputs) and not keeps_shapes else 0):
        if not (smaller := find_failing(list(_generate_cuts(inputs, fixed_lengths)))):
            break
        inputs = smaller
    if not is_printable(case, inputs):
        return inputs
    roundings = [partial(_round_inputs, inputs, count, case.held) for count in DIGIT_COUNTS]
    return find_failing(roundings) or inputs


def _generate_cuts(inputs: Inputs, fixed: Collection[int]) -> Iterator[Callable[[], Inputs]]:
    """Yield halves before single slices, and all axes of a length before each one."""
    axes = {(n, axis - t.ndim) for t in inputs for axis, n in enumerate(t.shape) if n > 1}
    axes = {(length, axis) for length, axis in axes if length not in fixed}
    lengths = sorted({length for length, _ in axes}, reverse=True)
    groups: list[tuple[int, int | None]] = [(length, None) for length in lengths]
    groups += sorted(pair for pair in axes if sum(n == pair[0] for n, _ in axes) > 1)
    for is_halving in (True, False):
        for length, axis in groups:
            size = (length + 1) // 2 if is_halving else length - 1
            if is_halving or 2 < length <= MAX_SHORT_LENGTH:
                for kept in (slice(0, size), slice(length - size, length)):
                    cut = partial(_cut_axes, inputs, length, axis, kept)
                    if are_indices_in_range(cut(cuts_floats=False), length, size):
                        yield cut


def _cut_axes(
    inputs: Inputs, length: int, axis: int | None, kept: slice, cuts_floats: bool = True
) -> Inputs:
    def cut_tensor(tensor: Tensor) -> Tensor:
        shape = tensor.shape
        selected = [n == length and axis in (None, i - len(shape)) for i, n in enumerate(shape)]
        index: Any = (*(kept if is_selected else slice(None) for is_selected in selected), ...)
        data = tensor.data[index]
        view = tensor.view and tensor.view._replace(shape=data.shape)
        return tensor.with_data(data).with_view(view)

    return tuple(cut_tensor(t) if cuts_floats or not t.is_inexact else t for t in inputs)


def _round_inputs(inputs: Inputs, digit_count: int, excluded: Collection[str]) -> Inputs:
    def round_tensor(tensor: Tensor) -> Tensor:
        if not tensor.is_inexact or tensor.name in excluded:
            return tensor
        values = [complex(f"{x:.{digit_count}g}") for x in upcast(tensor.data).ravel().tolist()]
        array, dtype = np.array(values, complex).reshape(tensor.shape), tensor.dtype
        return tensor.with_data(cast_array(array if dtype.kind == "c" else array.real, dtype))

    return tuple(map(round_tensor, inputs))
