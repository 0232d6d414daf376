"""Judges NaN and inf gradient elements, which are correct only where there is no derivative."""

from __future__ import annotations

import numpy as np

from optest.arrays.blocks import sample_elements
from optest.arrays.dtypes import Array
from optest.differentiation.directional import Linearization
from optest.differentiation.estimator import get_step_size
from optest.differentiation.findings import IncorrectDerivativeError, JacobianEntry
from optest.differentiation.perturbations import Perturbation

SAMPLE_SIZE = 8  # elements that are examined


def require_singular_points(base: Linearization, gradient: Array, mask: Array) -> None:
    """Raise if the function is differentiable along one of a sample of the elements in `mask`."""
    if not base.is_finite.all():
        return  # 0 * NaN propagates from those outputs, in a correct backward too
    indices = np.flatnonzero(mask & np.isfinite(base.x))
    # Singular points tend to share a value, so sampling by value reaches the other elements.
    distinct = indices[np.unique(base.x[indices], return_index=True)[1]]
    for index in sample_elements(distinct, SAMPLE_SIZE).tolist():
        if entry := _measure_entry(base, index, float(gradient[index])):
            raise IncorrectDerivativeError(entry)


def _measure_entry(base: Linearization, index: int, analytic: float) -> JacobianEntry | None:
    """Return the largest derivative along the input `index`, if all of them exist."""
    function, x, size = base.function, base.x, get_step_size(base.function.eps)
    unit = Perturbation(np.where(np.arange(len(x)) == index, abs(x[index]) or 1.0, 0.0), 1.0, 1.0)
    perturbation = unit.resize(function, x, size)
    estimate = base.estimate_derivatives(perturbation)
    if not estimate or not perturbation.step[index] or not np.isfinite(estimate.error).all():
        return None
    if not (is_smooth := estimate.is_smooth).all():
        # The error of the other outputs must then vanish faster than the step. In float64 that is
        # 2.5e-8, so the corner of `g / (abs(g) + 1e-8)` at 0 counts as not differentiable.
        size *= function.eps ** (1 / 6)
        perturbation = unit.resize(function, x, size)
        estimate = base.estimate_derivatives(perturbation)
        larger = base.estimate_derivatives(unit.resize(function, x, 8 * size))
        if not (estimate and larger and (is_smooth | (larger.error > 10 * estimate.error)).all()):
            return None
    output, step = int(np.abs(estimate.value).argmax()), perturbation.step[index]
    numeric, error = estimate.value[output] / step, estimate.error[output] / step
    return JacobianEntry(output, index, analytic, float(numeric), float(error))
