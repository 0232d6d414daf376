"""Rejects numeric arguments that would make a check meaningless."""

from __future__ import annotations

import numbers
from contextlib import suppress
from typing import Any

from optest.arrays.dtypes import TFLOAT32, DType, Precision, get_precision, is_inexact
from optest.case.specs import parse_dtype
from optest.comparison import Tolerances
from optest.errors import DeclarationError


def parse_positive_integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise DeclarationError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def require_finite(*, allow_zero: bool = True, **values: Any) -> None:
    """Reject NaN, inf and negative values: with such a tolerance, a check could not fail."""
    for name, value in values.items():
        is_finite = isinstance(value, numbers.Real) and 0 <= float(value) < float("inf")
        if value is not None and not (is_finite and (allow_zero or value > 0)):
            bound = "zero or more" if allow_zero else "above zero"
            raise DeclarationError(f"{name} must be a finite number, {bound}, not {value!r}")


def parse_tolerances(atol: float | None, rtol: float | None, equal_nan: bool) -> Tolerances:
    require_finite(atol=atol, rtol=rtol)
    return Tolerances(
        None if atol is None else float(atol), None if rtol is None else float(rtol), equal_nan
    )


def parse_compute_dtype(value: Any) -> Precision | None:
    """Return the precision of "tfloat32", or of a float dtype of any framework or its name."""
    if value is None:
        return None
    if isinstance(value, str) and value == "tfloat32":
        return TFLOAT32
    if (dtype := find_float_dtype(value)) is None:
        raise DeclarationError(f"compute_dtype must be a float dtype or 'tfloat32', not {value!r}")
    return get_precision(dtype)


def find_float_dtype(value: Any) -> DType | None:
    """Return the float dtype that `value` is or names, or None for any other value."""
    with suppress(DeclarationError, ValueError, SyntaxError):
        if value is not None and is_inexact(dtype := parse_dtype(value)):
            return dtype
    return None
