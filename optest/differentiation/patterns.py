"""Finds the pattern of an incorrect gradient, such as one row or a constant factor."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optest.arrays.dtypes import Array
from optest.arrays.packing import Segment
from optest.comparison import Pattern, PatternKind
from optest.differentiation.directional import Linearization, compute_norm
from optest.differentiation.estimator import get_step_size
from optest.differentiation.findings import JacobianEntry
from optest.differentiation.perturbations import draw_perturbation

MAX_TAIL_LENGTH = 64  # the lanes of the widest vector
FACTOR_RTOL = 1e-3  # a factor must explain all but this fraction of the error; empirical


def find_pattern(
    entry: JacobianEntry, base: Linearization, rng: np.random.Generator
) -> Pattern | None:
    """Return the extent of the fault that `entry` is part of. `base` is at a nearby point.

    A region fits if the directional-derivative test passes without its elements.
    """
    function = base.function
    part = function.inputs.get_segment_at(entry.input_index)
    full = draw_perturbation(function, base.x, [part], get_step_size(function.eps), rng)
    test = base.run_test(full, rng)
    if part.size == 1 or not test or test.estimate.is_smooth.mean() < 0.5:
        return None
    if test.has_passed:
        return Pattern(PatternKind.EXACT_INPUTS)
    if not test.terms.any():
        return Pattern(PatternKind.ZERO_GRADIENT)
    factor = entry.numeric and entry.analytic / entry.numeric
    if factor and np.count_nonzero(test.terms) > 1:
        errors = test.terms * (1 - 1 / factor)
        tolerance = test.tolerance + FACTOR_RTOL * compute_norm(errors)
        if abs(test.residual - errors.sum()) <= tolerance < abs(test.residual) / 10:
            return Pattern(PatternKind.FACTOR, (factor,))
    for pattern, region in _iterate_regions(part, entry.input_index - part.span.start):
        outside = base.run_test(full.restrict(part.span.start + np.flatnonzero(~region)), rng)
        if outside and outside.has_passed:
            return pattern
    return None


def _iterate_regions(part: Segment, offset: int) -> Iterator[tuple[Pattern, Array]]:
    """Yield the pattern and mask of each region of `part` that holds `offset`, smallest first."""
    width = 2 if part.dtype.kind == "c" else 1  # a complex element is two vector elements
    size, index = part.size // width, offset // width
    indices = np.arange(part.size) // width
    yield Pattern(PatternKind.ELEMENT), indices == index
    column_count = part.shape[-1] if len(part.shape) > 1 else size
    tail, half_row = min(MAX_TAIL_LENGTH, size // 4), column_count // 2
    if 1 < half_row < tail and index >= size - half_row:
        yield Pattern(PatternKind.WITHIN_TAIL, (half_row,)), indices >= size - half_row
    if 1 < column_count < size:
        row, column = divmod(index, column_count)
        yield Pattern(PatternKind.ROW, (row,)), indices // column_count == row
        yield Pattern(PatternKind.COLUMN, (column,)), indices % column_count == column
    if index >= size - tail:
        yield Pattern(PatternKind.WITHIN_TAIL, (tail,)), indices >= size - tail
