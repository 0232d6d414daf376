"""Compares integers, which may differ only where rounding the inputs changes the expected value."""

from __future__ import annotations

import numpy as np

from optest.arrays.dtypes import Array
from optest.arrays.perturbation import Perturbation
from optest.comparison.sampling import Sample
from optest.comparison.sigma import (
    MAX_BOUNDARY_FRACTION,
    MAX_PAIR_COUNT,
    PAIR_AMPLIFICATION,
    PAIR_COUNTS,
    SigmaEstimator,
)


def find_unexplained_indices(
    estimator: SigmaEstimator, actual: Array, expected: Array, indices: Array
) -> Array:
    """Return those of the differing flat `indices` that no boundary and no tie explains."""
    values = np.array([actual[indices], expected[indices]], float)
    is_explained, is_variable = _find_reachable(estimator, values, indices, breaks_ties=False)
    is_on_boundary = is_explained.copy()
    if estimator.has_precise_source and is_explained.any():
        is_on_boundary &= estimator.flag_exact_jumps(indices, 1.0)
    if np.count_nonzero(is_on_boundary) > MAX_BOUNDARY_FRACTION * actual.size:
        is_explained &= ~is_on_boundary
    # A comparison of equal values has one correct result, and so has a boundary just rejected.
    is_candidate = ~is_explained & ~(is_on_boundary & is_variable) & (actual.dtype.kind != "b")
    if len(tied := np.flatnonzero(is_candidate)):
        is_explained[tied] = _find_reachable(estimator, values[:, tied], indices[tied], True)[0]
    if is_explained.any() and estimator.source.is_under_test:
        is_explained &= estimator.sampler.measure_variation(estimator.name, indices) == 0
    return np.asarray(indices[~is_explained])


def _find_reachable(
    estimator: SigmaEstimator, values: Array, indices: Array, breaks_ties: bool
) -> tuple[Array, Array]:
    """Flag where perturbations produce both rows of `values`, and where they change the result."""
    sampler, size = estimator.sampler, PAIR_AMPLIFICATION * estimator.arithmetic.storage_sigma
    zero_scale = sampler.zero_scale if breaks_ties or estimator.is_gradient else 0.0
    base = sampler.get_values(estimator.name, Sample(), indices)
    is_reached, low, high = values == base, base, base
    for seed in range(1, MAX_PAIR_COUNT + 1):
        for sign in (1, -1):
            sample = Sample(Perturbation(sign * size, seed, breaks_ties, zero_scale))
            perturbed = sampler.get_values(estimator.name, sample, indices)
            is_reached |= values == perturbed
            low, high = np.fmin(low, perturbed), np.fmax(high, perturbed)
        # A fine quantizer changes by several steps, in proportion to the perturbation.
        is_gradual = high - low <= 1 + 8 * size * np.abs(base)
        is_reached |= is_gradual & (low <= values) & (values <= high)
        is_unreachable = (low == high) & ~is_reached.all(0)
        has_failed = seed >= PAIR_COUNTS[-1] and is_unreachable.any()
        if is_reached.all() or has_failed or (low == high).all():
            break
    return is_reached.all(0), low != high
