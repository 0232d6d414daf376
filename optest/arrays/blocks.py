"""Helpers that process large arrays in cache-sized pieces, or estimate from a sample of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from optest.arrays.dtypes import FLOAT32, FLOAT64, Array, upcast_dtype
from optest.arrays.values import AnyArray, TensorValues, find_device_floats

BLOCK_BYTES = 1 << 16  # small enough that a formula's temporaries stay in the cache; empirical
BUFFER_BYTES = 2 * BLOCK_BYTES  # the size of the pieces that `iterate_blocks` yields; empirical
FLOAT32_BYTES = 4  # smaller floats are upcast before any arithmetic, so they count as this size

SAMPLE_SIZE = 256  # elements from which an array's statistics are estimated; empirical
CACHED_SAMPLINGS = 64  # sets of sample positions that are kept; it affects speed only
# (√5 - 1) / 2. Its multiples modulo 1 cover [0, 1) evenly and never repeat.
GOLDEN_FRACTION = 0.6180339887498949

# `typical` is at most TYPICAL_CAP times the size at the 1 / LOW_QUANTILE quantile. Both empirical.
# In normal data the median size is 11 times that one (0.674 / 0.063), so the cap seldom applies.
TYPICAL_CAP = 16
LOW_QUANTILE = 20


def iterate_blocks(*arrays: Array) -> Iterable[Sequence[Array]]:
    """Iterate over matching one-dimensional pieces of `arrays`, in C order.

    Arrays after the first may broadcast against it.
    """
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    size = BUFFER_BYTES // max(arrays[0].itemsize, FLOAT32_BYTES)
    return np.nditer(arrays, flags, buffersize=size, order="C")


def get_block_length(vector: Array) -> int:
    """Return how many elements of `vector` fit in one block."""
    return BLOCK_BYTES // vector.itemsize


def apply_blockwise(
    formula: Callable[..., tuple[Array, ...]], *vectors: Array
) -> tuple[Array, ...]:
    """Apply an element-wise `formula` to equally long vectors, one block at a time.

    This avoids full-size temporaries. `formula` returns a tuple of vectors, and so does this.
    """
    size, length = len(vectors[0]), get_block_length(vectors[0])
    if size <= length:
        return formula(*vectors)
    results: tuple[Array, ...] = ()
    for start in range(0, size, length):
        piece = slice(start, start + length)
        parts = formula(*(vector[piece] for vector in vectors))
        results = results or tuple(np.empty(size, part.dtype) for part in parts)
        for result, part in zip(results, parts, strict=True):
            result[piece] = part
    return results


def sample_elements(array: AnyArray, size: int = SAMPLE_SIZE) -> Array:
    """Return up to `size` elements from all over `array`, always from the same positions.

    The positions follow the golden ratio, since a fixed stride could keep hitting one column.
    """
    if type(array) is np.ndarray and array.size <= size:
        return array.reshape(-1)
    return gather_elements(array, sample_indices(array.size, size))


def gather_elements(array: AnyArray, indices: Array) -> Array:
    """Return the elements at the flat `indices`, on the host."""
    if isinstance(array, TensorValues):
        if located := find_device_floats(array):
            device, [tensor] = located
            return device.gather(tensor, indices).astype(array.dtype)
        array = array.to_numpy()
    elements: Array = (array.ravel() if array.flags.c_contiguous else array.flat)[indices]
    return elements


@lru_cache(CACHED_SAMPLINGS)
def _compute_spread_indices(size: int, count: int) -> Array:
    """Return `count` indices scattered evenly over `range(size)`."""
    return (np.arange(count) * GOLDEN_FRACTION % 1 * size).astype(np.intp)


def sample_indices(size: int, count: int) -> Array:
    """Return up to `count` indices in `range(size)`, as `sample_elements` selects them."""
    return np.arange(size) if size <= count else _compute_spread_indices(size, count)


def compute_magnitudes(array: Array) -> Array:
    """Return the absolute values of `array`, in float64 unless it is complex."""
    result: Array = np.abs(array if array.dtype.kind == "c" else array.astype(FLOAT64, copy=False))
    return result


def sort_magnitudes(array: AnyArray) -> Array:
    """Return the sorted absolute values of a sample's finite non-zero elements, or [0] if none."""
    sizes = compute_magnitudes(sample_elements(array))
    sizes.sort()
    sizes = select_finite_above(0.0, sizes)
    return sizes if len(sizes) else np.zeros(1)


def select_finite_above(low: float, ascending: Array) -> Array:
    """Return the elements of a sorted vector that are finite and greater than `low`."""
    return ascending[ascending.searchsorted(low, "right") : ascending.searchsorted(np.inf)]


def estimate_typical_abs(array: AnyArray) -> float:
    """Estimate the typical absolute value of the finite non-zero elements; 0 if there are none.

    It is their median, capped at a multiple of the smallest twentieth, so that a mask value such as
    -1e9 does not set it.
    """
    sizes = sort_magnitudes(array)
    return float(
        min(sizes.item((len(sizes) - 1) // 2), TYPICAL_CAP * sizes.item(len(sizes) // LOW_QUANTILE))
    )


def get_max_abs(array: AnyArray) -> float:
    """Return the largest absolute value among the finite elements, or 0 if there are none."""
    if isinstance(array, TensorValues):
        if located := find_device_floats(array):
            device, [tensor] = located
            return device.get_max_abs(tensor, upcast_dtype(array.dtype, FLOAT32))
        array = array.to_numpy()
    if array.dtype.kind == "f" and array.size:
        # argmax starts up far sooner than max, and runs as fast.
        max_abs = float(max(array.item(array.argmax()), -array.item(array.argmin())))
        if max_abs < np.inf:
            return max_abs
    sizes = compute_magnitudes(array)
    return float(np.max(sizes, where=sizes < np.inf, initial=0.0))
