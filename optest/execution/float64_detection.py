"""Detects float32 arithmetic behind a float64 interface, as after a `.float()`."""

from __future__ import annotations

import numpy as np

from optest.arrays.blocks import SAMPLE_SIZE, sample_indices
from optest.arrays.dtypes import EPS64
from optest.arrays.perturbation import Perturbation
from optest.arrays.values import to_numpy
from optest.comparison import Sample, Sampler, has_float32_precision

BELOW_FLOAT32, ABOVE_FLOAT32 = 2.0**-36, 2.0**-21  # perturbations around float32's resolution
DERIVATIVE_RTOL = 0.1  # within which two derivatives agree, beyond what curvature explains


@np.errstate(all="ignore")
def computes_in_float64(sampler: Sampler) -> bool:
    """Return whether the source resolves a perturbation below float32's resolution."""
    source = sampler.source
    return source.eps <= EPS64 and all(_has_float64_resolution(sampler, n) for n in source.results)


def _has_float64_resolution(sampler: Sampler, name: str) -> bool:
    result = to_numpy(sampler.source.results[name])
    indices = sample_indices(result.size, SAMPLE_SIZE)
    if result.dtype.kind not in "fc" or not len(indices):
        return True
    fine, up, down = (
        sampler.measure_change(name, Sample(Perturbation(size, 1)), Sample(), indices) / size
        for size in (BELOW_FLOAT32, ABOVE_FLOAT32, -ABOVE_FLOAT32)
    )
    if not (is_changed := up != 0).any():
        return not has_float32_precision(result)
    rounding = EPS64 * np.abs(result.reshape(-1)[indices]) / BELOW_FLOAT32  # in `fine`
    difference, curvature, noise = (
        np.median(np.abs(each[is_changed] / up[is_changed]))
        for each in (fine - up, down - up, rounding)
    )
    is_close = difference <= DERIVATIVE_RTOL + 2 * curvature + noise
    return bool((fine[is_changed].any() or noise > 1) and is_close)
