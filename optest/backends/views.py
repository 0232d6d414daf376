"""Describes the layout of a tensor that is not contiguous, and builds the storage behind it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from optest.arrays.dtypes import Array, is_inexact
from optest.arrays.equality import is_bitwise_equal
from optest.case.tensor import View

# A slice far into a large tensor needs no storage before it: only its alignment can matter.
ALIGNMENT = 4096


def get_contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


def make_view(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View | None:
    """Describe a declared tensor's layout. None if it is that of a fresh tensor."""
    axes = zip(shape, strides, get_contiguous_strides(shape), strict=True)
    if 0 in shape or (not offset and all(n == 1 or own == plain for n, own, plain in axes)):
        return None
    if offset > ALIGNMENT:
        offset = ALIGNMENT + offset % ALIGNMENT
    backwards = sum((n - 1) * -step for n, step in zip(shape, strides, strict=True) if step < 0)
    return View(tuple(shape), tuple(strides), offset + backwards)


def get_storage_length(view: View) -> int:
    """Leave room to read `view` as if it were contiguous, so that doing so cannot crash."""
    extent = sum((n - 1) * max(step, 0) for n, step in zip(*view[:2], strict=True)) + 1
    return view.offset + max(extent, math.prod(view.shape))


def build_storage(data: Array, view: View) -> Array | None:
    """Build the flat storage in which `view` shows `data`, with NaN or other values between.

    None if there is none: the shape has changed, or elements that share memory now differ.
    """
    if data.shape != view.shape:
        return None
    length = get_storage_length(view)
    if is_inexact(data.dtype):
        storage = np.full(length, np.nan, data.dtype)
    else:
        storage = np.resize(data.ravel()[::-1], length)
    shown = strided(storage, view)
    shown[...] = data
    return storage if not may_overlap(view) or is_bitwise_equal(shown, data) else None


def may_overlap(view: View) -> bool:
    reach = 1
    for step, length in sorted((abs(s), n) for n, s in zip(*view[:2], strict=True) if n > 1):
        if step < reach:
            return True
        reach += step * (length - 1)
    return False


def strided(storage: Array, view: View) -> Array:
    """View flat `storage` through `view`, without a copy."""
    size = storage.itemsize
    steps = [step * size for step in view.strides]
    return np.ndarray(view.shape, storage.dtype, storage.view(np.uint8), view.offset * size, steps)
