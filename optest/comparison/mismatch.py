"""Finds the differences between two arrays, and summarizes their magnitude and pattern."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from optest.arrays.blocks import iterate_blocks, sample_elements
from optest.arrays.dtypes import Array, get_precision, is_inexact, upcast
from optest.comparison.summary import MismatchSummary, Pattern, PatternKind, Severity

# Errors are ranked by their ratio to the tolerance, so above 1 fails. At a tolerance of 0, an error
# ranks as this plus its magnitude.
ZERO_TOLERANCE_RATIO = 2

# The "tail" of an array is what a vectorised kernel misses if it forgets its remainder loop.
MAX_TAIL_LENGTH = 64  # its maximum length: the lanes of the widest vector
TAIL_DIVISOR = 4  # it is also at most the array's size over this; empirical

# The thresholds of the value patterns. All empirical.
MIN_PATTERN_ELEMENTS = 3  # fewer could share a factor or an offset by chance
FACTOR_ULPS = 2  # ratios count as one factor if they agree within this many eps,
FACTOR_RTOL = 1e-6  # or within this, if it is more
FACTOR_MARGIN = 4  # the factor must differ from 1 by this many times that tolerance
OFFSET_RTOL = 1e-2  # differences count as one offset if they agree within this


@attrs.frozen(eq=False)
class Mismatch:
    """The elements at which `actual` differs from `expected` by more than the tolerance."""

    actual: Array
    expected: Array
    mask: Array  # True where an element is out of tolerance
    worst_index: tuple[int, ...]  # the index of the element furthest over its tolerance
    tolerance: float | None  # absolute, if that element exceeds it
    severity: Severity | None = None

    def summarize(self) -> MismatchSummary:
        actual, expected = (
            _to_scalar(each[self.worst_index]) for each in (self.actual, self.expected)
        )
        patterns = (
            _find_index_pattern(self.mask),
            _find_value_pattern(self.actual, self.expected, self.mask),
        )
        return MismatchSummary(
            int(np.count_nonzero(self.mask)), self.mask.size, self.worst_index, actual, expected,
            self.tolerance, self._compute_ulp(expected), tuple(filter(None, patterns)),
            self.severity,
        )  # fmt: skip

    def _compute_ulp(self, expected: complex) -> float | None:
        if not is_inexact(self.actual.dtype):
            return None
        precision = get_precision(self.actual.dtype)
        return float(
            precision.eps * 2.0 ** np.floor(np.log2(max(abs(complex(expected)), precision.tiny)))
        )


def _to_scalar(value: Any) -> Any:
    """Convert a scalar of ml_dtypes, which prints too few digits, to a Python float."""
    return float(value) if value.dtype.kind == "V" else value


@np.errstate(all="ignore")
def find_mismatch(
    actual: Array, expected: Array, rtol: float, atol: float | Array, equal_nan: bool = False
) -> Mismatch | None:
    """Compare two arrays element by element, and return None if all are within tolerance.

    Equal infinities match. `atol` may be an array; where it is inf, anything matches.
    """
    mask = np.empty(actual.size, bool)
    start, worst_index, max_ratio = 0, 0, 0.0
    for blocks in iterate_blocks(actual, expected, np.asarray(atol, float)):
        ratios = _compute_error_ratios(blocks[0], blocks[1], rtol, blocks[2], equal_nan)
        mask[start : start + len(ratios)] = ratios > 1
        if ratios[offset := int(ratios.argmax())] > max_ratio:
            worst_index, max_ratio = start + offset, ratios[offset]
        start += len(ratios)
    if max_ratio <= 1:
        return None
    index = tuple(int(i) for i in np.unravel_index(worst_index, actual.shape))
    tolerance = np.broadcast_to(atol, actual.shape)[index] + rtol * abs(complex(expected[index]))
    return Mismatch(actual, expected, mask.reshape(actual.shape), index, float(tolerance))


def _compute_error_ratios(
    actual: Array, expected: Array, rtol: float, atol: Array, equal_nan: bool
) -> Array:
    """Return each element's error divided by its tolerance, so that above 1 is a failure."""
    actual, expected = upcast(actual), upcast(expected)
    if actual.dtype == expected.dtype and actual.dtype.kind in "iu":  # exact beyond 53 bits
        difference = np.maximum(actual, expected) - np.minimum(actual, expected)
        error = difference.view(f"u{actual.itemsize}")
    else:
        error = np.abs(actual.astype(np.result_type(actual, float)) - expected)
    tolerance = atol + rtol * np.abs(expected.astype(np.result_type(expected, float)))
    ratios = np.where(tolerance > 0, error / tolerance, ZERO_TOLERANCE_RATIO + error.astype(float))
    ratios[np.isnan(ratios)] = np.inf
    if equal_nan:
        ratios[np.isnan(actual) & np.isnan(expected)] = 0
    ratios[(actual == expected) | (atol == np.inf)] = 0
    return np.asarray(ratios)


def _find_index_pattern(mask: Array) -> Pattern | None:
    """Return the tail, row, column or slice that holds all flagged elements, or None."""
    count = np.count_nonzero(mask)
    if count in (1, mask.size):
        return None
    tail = mask.size - int(mask.argmax())
    if (tail == count and 2 * tail <= mask.size) or tail < min(
        MAX_TAIL_LENGTH, mask.size // TAIL_DIVISOR
    ):
        return Pattern(PatternKind.TAIL, (tail,))
    for axis, length in enumerate(mask.shape):
        indices = np.flatnonzero(mask.any(tuple(a for a in range(mask.ndim) if a != axis)))
        if len(indices) == 1 and length > 1:
            if mask.ndim != 2:
                return Pattern(PatternKind.SLICE, (axis, int(indices[0])))
            return Pattern(PatternKind.COLUMN if axis else PatternKind.ROW, (int(indices[0]),))
    return None


@np.errstate(all="ignore")
def _find_value_pattern(actual: Array, expected: Array, mask: Array) -> Pattern | None:
    """Return the pattern if the flagged values are NaN, zero, or have one factor or offset."""
    indices, dtype = sample_elements(np.flatnonzero(mask)), actual.dtype
    actual, expected = (array.reshape(-1)[indices].astype(complex) for array in (actual, expected))
    if np.isnan(actual).all():
        return Pattern(PatternKind.NAN)
    if not actual.any():
        return Pattern(PatternKind.ZERO)
    if len(actual) < MIN_PATTERN_ELEMENTS:
        return None
    rtol = max(FACTOR_RTOL, FACTOR_ULPS * get_precision(dtype).eps) if is_inexact(dtype) else 0
    ratio, offset = actual / expected, actual - expected
    if np.abs(ratio - ratio[0]).max() <= rtol * abs(ratio[0]) < abs(ratio[0] - 1) / FACTOR_MARGIN:
        return (
            Pattern(PatternKind.FACTOR, (float(ratio[0].real),))
            if abs(ratio[0].imag) <= rtol
            else None
        )
    if np.abs(offset - offset[0]).max() <= OFFSET_RTOL * abs(offset[0]):
        return Pattern(PatternKind.OFFSET, (float(offset[0].real),))
    return None
