"""Applies the `atol` and `rtol` of `check_all` to the comparisons that take no tolerances.

Those are on inputs and output gradients that optest chooses, whose scale the user cannot know. So
there the two only widen the default tolerances.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from optest.arrays.blocks import estimate_typical_abs
from optest.arrays.dtypes import Array
from optest.case.case import Case
from optest.comparison import Mismatch, find_mismatch


def drop_tolerated(case: Case, mismatch: Mismatch | None) -> Mismatch | None:
    """Return those elements of `mismatch` that also exceed the `atol` and `rtol` of `case`."""
    if mismatch is None or not (case.atol or case.rtol):
        return mismatch
    atol = np.where(mismatch.mask | ~mismatch.mask.any(), case.atol, np.inf)
    return find_mismatch(mismatch.actual, mismatch.expected, case.rtol, atol, True)


def compute_equivalent_rtol(case: Case, gradients: Iterable[Array]) -> float:
    """Return the relative error that `atol` and `rtol` allow a typical element of each gradient."""
    if not case.atol:
        return case.rtol
    return case.rtol + case.atol / (max(map(estimate_typical_abs, gradients)) or 1.0)
