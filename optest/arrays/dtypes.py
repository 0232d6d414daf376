"""Properties of dtypes and conversions between them, including bfloat16 and float8."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

type Array = np.ndarray[Any, np.dtype[Any]]
type DType = np.dtype[Any]

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
EPS32, EPS64 = 2.0**-23, 2.0**-52


class Precision(NamedTuple):
    """The limits of a floating-point format, as Python floats."""

    eps: float
    tiny: float  # the smallest normal number
    max_value: float
    dtype: DType  # one that has this `eps`


TFLOAT32 = Precision(2.0**-10, 2.0**-126, float(np.finfo(FLOAT32).max), np.dtype("float16"))


def as_dtype(name: Any) -> DType:
    """Return the NumPy dtype for `name`, loading ml_dtypes for bfloat16 and float8 names."""
    if isinstance(name, str) and name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (registers the names with NumPy)
    dtype: DType = np.dtype(name)
    return dtype


@cache
def get_dtype_name(dtype: DType) -> str:
    """Return `dtype.name`, cached."""
    return dtype.name


@cache
def is_inexact(dtype: DType) -> bool:
    """Whether `dtype` is floating-point or complex, including the types of ml_dtypes."""
    return dtype.kind in "fc" or "float" in dtype.name


def is_numeric(dtype: DType) -> bool:
    """Whether `dtype` is boolean, integer, floating-point or complex."""
    return dtype.kind in "biu" or is_inexact(dtype)


@cache
def get_precision(dtype: DType) -> Precision:
    """Return the machine epsilon and the range of a floating-point or complex dtype."""
    if issubclass(dtype.type, np.inexact):
        info = np.finfo(dtype)
    else:
        import ml_dtypes

        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return Precision(float(info.eps), float(info.tiny), float(info.max), np.dtype(info.dtype))


def get_lowest_precision(*precisions: Precision | None) -> Precision | None:
    """Return the one with the largest `eps`, or None if all are None."""
    return max(filter(None, precisions), key=lambda precision: precision.eps, default=None)


@cache
def upcast_dtype(dtype: DType, to: DType = FLOAT64) -> DType:
    """Return `dtype`, raised to at least the precision of the real type `to`.

    Complex types stay complex, and integers stay as they are.
    """
    if not is_inexact(dtype) or get_precision(dtype).eps <= get_precision(to).eps:
        return dtype
    return np.result_type(to, np.complex64) if dtype.kind == "c" else to


def upcast(array: Array, to: DType = FLOAT64) -> Array:
    """Convert `array` to at least the precision of `to`, copying only if its dtype changes."""
    return array.astype(upcast_dtype(array.dtype, to), copy=False)


def cast_array(array: Array, dtype: DType) -> Array:
    """Convert `array` to `dtype`. Overflow silently gives inf, as it would in a kernel."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype)
