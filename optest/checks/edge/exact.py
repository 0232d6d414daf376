"""The kinds that have no rounding: sums of whole numbers, and the limits of integers."""

from __future__ import annotations

import numpy as np

from optest.arrays.dtypes import EPS32, Array, get_precision, upcast
from optest.case.case import Case
from optest.errors import Refusal
from optest.execution.oracles import Oracle, run_reference
from optest.execution.records import Record
from optest.execution.run import Run

MAX_WHOLE_NUMBER = 2  # of the inputs
WHOLE_TOLERANCES = (1e-12, 1e-9)  # relative and absolute: a float64 reference's own rounding
FINAL_ULPS = 4  # for a mean's division, or a sum that is scaled on the way
MAX_EXACT_INTEGER = 2.0**53  # beyond this, a reference that computes in floats has lost digits
INDEX_MARGIN = 8  # an integer this far past the max_length axis is no index


def compute_exact_sum_tolerance(run: Run, name: str, expected: Array) -> Array | None:
    """Return each element's tolerance if the result is a sum of the inputs, or their mean.

    Sums of small whole numbers are exact in any order, so half of one term is a fault.
    """
    actual = run.arrays[name]
    floats = [tensor.data for tensor in run.inputs if tensor.is_inexact]
    dtypes = [actual.dtype, *(x.dtype for x in floats)]
    if (
        any(dtype.kind != "f" or get_precision(dtype).eps > EPS32 for dtype in dtypes)
        or not actual.size
    ):
        return None
    eps, count = max(get_precision(dtype).eps for dtype in dtypes), max(x.size for x in floats)
    max_total = min(count * MAX_WHOLE_NUMBER ** (len(floats) + 1), 1 / eps)  # excludes a product
    is_signed = any((x < 0).any() for x in floats)  # a running mean of those stays precise
    for terms in (1.0, *[count / actual.size] * is_signed):
        totals = upcast(expected) * terms
        if np.abs(totals).max() <= max_total and np.allclose(
            totals, totals.round(), *WHOLE_TOLERANCES
        ):
            return np.asarray(0.5 / terms + FINAL_ULPS * eps * np.abs(expected))
    return None


def flag_overflowed_integers(run: Run, name: str, reference: Oracle) -> Array:
    """Flag the elements that an overflow, in the result or the reference, leaves undefined."""
    actual, expected = run.arrays[name], reference.arrays[name]
    upcast_inputs = {t.name: t.data.astype(np.int64) for t in run.inputs if t.dtype.kind in "iu"}
    try:
        exact = reference.run.again(upcast_inputs).arrays.get(name, expected)
    except Refusal:
        exact = expected
    if exact.shape != actual.shape:
        exact = expected
    is_undefined = np.asarray(exact == actual)
    if actual.dtype.kind in "iu":
        limits = np.iinfo(actual.dtype)
        is_undefined = is_undefined | ~((limits.min <= exact) & (exact <= limits.max))
        if expected.dtype.kind == "f":
            is_undefined = is_undefined | ~(np.abs(expected) < MAX_EXACT_INTEGER)
    return is_undefined


def is_data_input(case: Case, name: str) -> bool:
    """Return whether the reference takes any number in an integer input, with no change of shape.

    It does not if the input holds indices, or sizes.
    """
    data = next(tensor.data for tensor in case.inputs if tensor.name == name)
    max_length = max(
        max(t.size, *t.shape, 0) for t in case.inputs if t.name != name or len(case.inputs) == 1
    )
    out_of_range = np.full_like(
        data, min(max(max_length, int(data.max())) + INDEX_MARGIN, np.iinfo(data.dtype).max)
    )
    try:
        declared, perturbed = (
            run_reference(case, inputs, Record("", "")).arrays
            for inputs in (case.inputs, case.replace_input_values({name: out_of_range}))
        )
    except Refusal:
        return False
    return [y.shape for y in declared.values()] == [y.shape for y in perturbed.values()]
