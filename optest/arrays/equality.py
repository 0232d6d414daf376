"""Fast yes-or-no comparisons of arrays, with no statistics and no full-size temporaries.

When the answer is no, `mismatch` finds and describes the differences.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from optest.arrays.blocks import BLOCK_BYTES, apply_blockwise, iterate_blocks
from optest.arrays.dtypes import FLOAT32, Array, get_precision, upcast, upcast_dtype
from optest.arrays.values import AnyArray, find_device_floats, find_device_tensors, to_numpy

PREFIX_SIZE = 256  # elements; arrays that differ by rounding do so within these


@np.errstate(all="ignore")
def is_all_close(actual: AnyArray, expected: AnyArray, rtol: float, atol: float = 0.0) -> bool:
    """Whether all is finite and `|actual - expected| <= atol + rtol * |expected|` everywhere."""
    if type(actual) is not np.ndarray or type(expected) is not np.ndarray:
        if located := find_device_floats(actual, expected):
            device, [actual_tensor, expected_tensor] = located
            dtype = upcast_dtype(actual.dtype, upcast_dtype(expected.dtype, FLOAT32))
            return device.is_all_close(actual_tensor, expected_tensor, dtype, rtol, atol)
        actual, expected = to_numpy(actual), to_numpy(expected)
    if actual.nbytes <= BLOCK_BYTES:
        return not actual.size or _is_block_close(actual.ravel(), expected.ravel(), rtol, atol)
    if is_bitwise_equal(actual, expected):
        return all(np.isfinite(a).all() for a, _ in iterate_blocks(actual, expected))
    return all(_is_block_close(a, e, rtol, atol) for a, e in iterate_blocks(actual, expected))


def _is_block_close(actual: Array, expected: Array, rtol: float, atol: float) -> bool:
    """Apply the test of `is_all_close` to one non-empty, one-dimensional block."""
    if actual.itemsize < 4 or expected.itemsize < 4:
        actual, expected = upcast(actual, FLOAT32), upcast(expected, FLOAT32)
    if not atol and _are_ratios_close(actual, expected, rtol):
        return True
    excess = actual - expected
    excess = np.abs(excess, out=None if excess.dtype.kind == "c" else excess)
    limit = np.abs(expected)
    limit *= rtol
    excess -= limit
    # argmax stops at the first NaN, which any inf or NaN in either array has produced or exceeds.
    return bool(excess[excess.argmax()] <= atol)


def _are_ratios_close(actual: Array, expected: Array, rtol: float) -> bool:
    """Whether every `actual / expected` is within `rtol` of 1.

    This takes half the passes of the full test. True proves that the arrays are close, but False
    proves nothing: any zero, inf or NaN gives False.
    """
    if actual.dtype.kind != "f" or expected.dtype.kind != "f":
        return False
    ratios = actual / expected
    max_deviation = (
        min(rtol, 0.5) - 2 * get_precision(ratios.dtype).eps
    )  # for the division's own rounding
    low, high = ratios.item(ratios.argmin()), ratios.item(ratios.argmax())
    return bool(1 - max_deviation <= low and high <= 1 + max_deviation)


@np.errstate(all="ignore")
def find_distant_indices(actual: AnyArray, expected: AnyArray, rtol: float, atol: float) -> Array:
    """Return the flat indices of the elements that differ, and fail the test of `is_all_close`."""

    def flag_distant(xp: Any, actual: Any, expected: Any) -> Any:
        return ~(xp.abs(actual - expected) - rtol * xp.abs(expected) <= atol) & (actual != expected)

    if located := find_device_floats(actual, expected):
        dtype = upcast_dtype(actual.dtype, upcast_dtype(expected.dtype, FLOAT32))
        return located[0].find_indices(flag_distant, located[1], dtype)
    vectors = (to_numpy(each).reshape(-1) for each in (actual, expected))
    masks = apply_blockwise(
        lambda *blocks: (flag_distant(np, *(upcast(each, FLOAT32) for each in blocks)),), *vectors
    )
    return np.flatnonzero(masks[0])


def is_bitwise_equal(first: AnyArray, second: AnyArray) -> bool:
    """Whether two arrays are equal bit for bit, so NaN equals itself and 0.0 differs from -0.0."""
    if first is second:
        return True
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if type(first) is not np.ndarray or type(second) is not np.ndarray:
        if located := find_device_tensors(first, second):
            device, tensors = located
            return device.is_bitwise_equal(*(device.cast(each, first.dtype) for each in tensors))
        first, second = to_numpy(first), to_numpy(second)
    if first.nbytes <= BLOCK_BYTES:
        return first.tobytes() == second.tobytes()
    if first.flat[:PREFIX_SIZE].tobytes() != second.flat[:PREFIX_SIZE].tobytes():
        return False
    if not (first.flags.c_contiguous and second.flags.c_contiguous):
        return all(a.tobytes() == b.tobytes() for a, b in iterate_blocks(first, second))
    a, b = (each.reshape(-1).view(f"u{math.gcd(first.nbytes, 8)}") for each in (first, second))
    pieces = (slice(start, start + BLOCK_BYTES) for start in range(0, len(a), BLOCK_BYTES))
    return not any(np.count_nonzero(a[piece] != b[piece]) for piece in pieces)


def get_max_difference(first: Array, second: Array) -> float:
    """Return the largest difference between two results; inf if only one of a pair is NaN."""
    a, b = (np.asarray(upcast(x), np.result_type(upcast(x), float)) for x in (first, second))
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return float(np.nan_to_num(np.abs(a - b)[differs], nan=np.inf, posinf=np.inf).max(initial=0.0))
