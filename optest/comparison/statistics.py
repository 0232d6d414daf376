"""Error statistics of two arrays, for reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optest.arrays.blocks import iterate_blocks, sample_elements
from optest.arrays.dtypes import FLOAT32, FLOAT64, Array, get_precision, is_inexact, upcast
from optest.arrays.equality import is_bitwise_equal

HISTOGRAM_SAMPLE_SIZE = 8192


class MaxErrors(NamedTuple):
    """The largest errors among finite elements. ULP are those of `actual`'s dtype."""

    absolute: float
    relative: float
    ulp: float


@np.errstate(all="ignore")
def compute_max_errors(actual: Array, expected: Array) -> MaxErrors:
    absolute = relative = ulp = 0.0
    if not is_bitwise_equal(actual, expected):
        for actual_block, expected_block in iterate_blocks(actual, expected):
            error, magnitude = _compute_error_and_magnitude(actual_block, expected_block)
            if max_error := _get_finite_max(error):
                absolute = max(absolute, max_error)
                relative = max(relative, _get_finite_max(error / magnitude))
                ulp = max(ulp, _get_finite_max(_convert_to_ulp(error, magnitude, actual_block)))
    return MaxErrors(absolute, relative, ulp)


@np.errstate(all="ignore")
def compute_ulp_histogram(actual: Array, expected: Array, edges: Sequence[int]) -> list[int]:
    """Count a sample's errors in bins with these upper edges, and one more for the rest."""
    actual, expected = (sample_elements(each, HISTOGRAM_SAMPLE_SIZE) for each in (actual, expected))
    ulp = _convert_to_ulp(*_compute_error_and_magnitude(actual, expected), actual)
    bins = np.searchsorted(edges, ulp[np.isfinite(ulp)])
    return [int(count) for count in np.bincount(bins, minlength=len(edges) + 1)]


def _compute_error_and_magnitude(actual: Array, expected: Array) -> tuple[Array, Array]:
    if not is_inexact(expected.dtype):
        expected = expected.astype(float)
    expected = upcast(expected, FLOAT32)
    actual = upcast(actual, FLOAT32)
    error = actual - expected
    if actual.dtype == FLOAT32 and error.dtype == FLOAT64:  # only the subtraction needs the width
        error, expected = error.astype(FLOAT32), expected.astype(FLOAT32)
    return np.abs(error), np.abs(expected)


def _convert_to_ulp(error: Array, magnitude: Array, like: Array) -> Array:
    """Convert `error` to ULP of `like`'s dtype. This overwrites `error` and `magnitude`."""
    if not is_inexact(like.dtype):
        return error
    precision = get_precision(like.dtype)
    if not magnitude[magnitude.argmin()] >= precision.tiny:  # the test costs a tenth of np.maximum
        np.maximum(magnitude, precision.tiny, out=magnitude)
    # Clearing the mantissa leaves the power of two below, far faster than frexp.
    bits = magnitude.view(f"u{magnitude.itemsize}")
    bits &= np.array(np.inf, magnitude.dtype).view(bits.dtype)
    error /= magnitude
    error *= 1 / precision.eps
    return error


def _get_finite_max(values: Array) -> float:
    maximum = float(values[values.argmax()])
    return (
        maximum if maximum < np.inf else float(np.max(values, where=values < np.inf, initial=0.0))
    )
