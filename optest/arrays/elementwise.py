"""Applies a formula to equally shaped real arrays, on their device or in blocks on the host.

A formula takes an array namespace and one vector for each array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from optest.arrays.blocks import apply_blockwise
from optest.arrays.device import Device, DeviceTensor
from optest.arrays.dtypes import FLOAT32, FLOAT64, DType, cast_array, upcast, upcast_dtype
from optest.arrays.values import (
    AnyArray,
    TensorValues,
    as_tensor_values,
    find_device_floats,
    to_numpy,
)

MAX_HOST_SIZE = 8192  # elements; a sample is as large, and NumPy starts up sooner than a framework
HOST_CHUNK_SIZE = 1 << 14  # elements; the temporaries of a formula then stay in the cache


def map_elements(
    formula: Callable[..., Any], arrays: Sequence[AnyArray], compute_dtype: DType, dtype: DType
) -> AnyArray:
    """Return the elementwise `formula` of `arrays`, computed in `compute_dtype`, in `dtype`."""
    shape = arrays[0].shape
    if located := _locate(arrays):
        device, tensors = located
        result = device.map_chunks(formula, tensors, compute_dtype, dtype)
        return TensorValues.from_device(device, result.reshape(shape), dtype)

    def map_block(*blocks: Any) -> tuple[Any]:
        return (cast_array(formula(np, *(upcast(each, compute_dtype) for each in blocks)), dtype),)

    with np.errstate(all="ignore"):
        [vector] = apply_blockwise(map_block, *(to_numpy(array).reshape(-1) for array in arrays))
    return vector.reshape(shape)


def reduce_chunks(
    formula: Callable[..., tuple[Any, ...]], arrays: Sequence[AnyArray], dtype: DType, *args: float
) -> Iterator[Sequence[float]]:
    """Yield the scalars of `formula(namespace, *vectors, *args)` for each chunk of `arrays`."""
    if located := _locate(arrays):
        yield from located[0].evaluate_chunks(formula, located[1], dtype, *args)
        return
    vectors = [to_numpy(array).reshape(-1) for array in arrays]
    for start in range(0, arrays[0].size, HOST_CHUNK_SIZE):
        blocks = (upcast(vector[start : start + HOST_CHUNK_SIZE], dtype) for vector in vectors)
        with np.errstate(all="ignore"):
            scalars = formula(np, *blocks, *args)
        yield [float(scalar) for scalar in scalars]


def count_finite(array: AnyArray) -> int:
    """Count the finite elements, or the finite parts of complex ones."""
    real = view_as_real(array)
    chunks = reduce_chunks(_count_finite, [real], upcast_dtype(real.dtype, FLOAT32))
    return round(sum(count for [count] in chunks))


def _count_finite(xp: Any, vector: Any) -> tuple[Any]:
    return (xp.count_nonzero(xp.isfinite(vector)),)


def scale_array(array: AnyArray, factor: float) -> AnyArray:
    compute_dtype = FLOAT64 if upcast_dtype(array.dtype) == array.dtype else FLOAT32
    return map_elements(lambda xp, vector: vector * factor, [array], compute_dtype, array.dtype)


def view_as_real(array: AnyArray) -> AnyArray:
    """Return a real `array` itself, and a complex one as a vector of its parts."""
    if array.dtype.kind != "c":
        return array
    vector = np.ascontiguousarray(to_numpy(array)).reshape(-1)
    return vector.view(vector.real.dtype)


def _locate(arrays: Sequence[AnyArray]) -> tuple[Device, list[DeviceTensor]] | None:
    """If one of `arrays` is only on a device, return all of them there."""
    if arrays[0].size <= MAX_HOST_SIZE:
        return None
    if not (located := next(filter(None, map(find_device_floats, arrays)), None)):
        return None
    values = [as_tensor_values(array) for array in arrays]
    for each in values:
        each.to_device(located[0])
    return find_device_floats(*values)
