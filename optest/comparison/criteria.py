"""The three tests that rounding errors pass: they are small, scattered and unbiased."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from optest.arrays.blocks import SAMPLE_SIZE
from optest.arrays.dtypes import Array, DType, cast_array, get_precision, upcast
from optest.comparison.arithmetic import ROUNDING_RMS, Arithmetic
from optest.comparison.floor import MAX_SIGMAS
from optest.comparison.sigma import Estimate

# The RMS of error ÷ σ may be this much, plus the sampling error of a small sample. Correct kernels
# reach 1.2, and a low-precision accumulator 2 or more.
MAX_SCATTER = 1.8
# A constant that is rounded to the compute dtype scales a whole result by up to u. The bias may be
# this many times that, plus three standard errors.
MAX_BIAS = 1.3
# A kernel that rounds less often than the simulation has a smaller scatter, and its peaks are held
# to this many times that scatter, though to no less than the minimum fraction of σ.
SCATTER_MARGIN, MIN_SIGMA_FRACTION = 2, 0.25
# One that rounds partial sums has a larger scatter, and its peaks may grow with this many times it.
TAIL_MARGIN, MAX_SIGMA_FRACTION = 1.5, 2.0
MIN_SCATTER_SIZE = 256  # distinct elements, from which the scatter is precise enough for that
MAX_JUMP_FRACTION = 0.05  # of the elements; if more may jump, the scatter does not show σ


class Statistics(NamedTuple):
    scatter: float = 0.0  # the RMS of error ÷ σ
    max_scatter: float = MAX_SCATTER
    bias: float = 0.0  # as a fraction of the expected values
    max_bias: float = math.inf
    sigma_fraction: float = 1.0  # of σ, that applies to single elements
    whole_bias: float = 0.0  # including the part of each error that is ignored

    @property
    def scatter_ratio(self) -> float:
        return self.scatter / self.max_scatter

    @property
    def bias_ratio(self) -> float:
        return abs(self.bias) / self.max_bias


def compute_statistics(
    actual: Array,
    expected: Array,
    bound: Array,
    estimate: Estimate,
    arithmetic: Arithmetic,
    dtype: DType,
) -> Statistics:
    """Test a uniform sample of a result of `dtype`, with which the arrays of `estimate` start."""
    size = len(actual)
    jump = np.broadcast_to(estimate.jump, estimate.sigma.shape)[:size]
    # The result's dtype may be less precise than the compute dtype.
    last_rounding = max(get_precision(dtype).eps / 2 - arithmetic.unit_roundoff, 0.0)
    sigma = estimate.sigma[:size] + ROUNDING_RMS * last_rounding * np.abs(expected)
    is_valid = np.isfinite(actual - expected) & (bound < np.inf) & (sigma > 0)
    if not (count := np.count_nonzero(is_valid)):
        return Statistics()
    actual, expected, bound, sigma, jump = (
        each[is_valid] for each in (actual, expected, bound, sigma, jump)
    )
    scores = np.clip((np.abs(actual - expected) - bound - jump) / sigma, 0, MAX_SIGMAS)
    multiplicity = _estimate_multiplicity(expected)
    scatter = math.sqrt(np.mean(scores**2))
    changes = [change[:size][is_valid] for change in estimate.changes]
    # Where one rounding, as of a row's sum, affects many elements, the runs' own scatter varies.
    run_scatters = [math.sqrt(np.mean(np.abs(change / sigma) ** 2)) for change in changes]
    variation = np.std(run_scatters) if estimate.is_final and not jump.any() else 0.0
    margin = max(2 * math.sqrt(multiplicity / count), 3 * float(variation))
    statistics = Statistics(scatter, MAX_SCATTER * (1 + margin))
    is_smooth = np.count_nonzero(jump) <= MAX_JUMP_FRACTION * count
    if arithmetic.is_low_precision and is_smooth and count >= MIN_SCATTER_SIZE * multiplicity:
        margin = SCATTER_MARGIN if estimate.is_final else 1  # few runs overestimate the scatter
        fraction = min(max(margin * scatter, MIN_SIGMA_FRACTION), 1.0)
        if estimate.is_final:
            fraction = max(fraction, min(TAIL_MARGIN * scatter, MAX_SIGMA_FRACTION))
        statistics = statistics._replace(sigma_fraction=fraction)
    # Equal values have equal rounding errors, so the bias is measured from the rounded ones.
    whole_error = actual - np.nan_to_num(upcast(cast_array(expected, dtype)), posinf=0, neginf=0)
    error = whole_error * np.fmax(1 - bound / np.abs(whole_error), 0)
    scale = np.hypot(sigma, jump / 2)
    weights = np.conj(expected) / scale / scale
    if not 0 < (total := float(np.sum(weights * expected).real)) < np.inf:
        return statistics
    # The simulated runs give the spread of the bias, with the correlation between elements.
    simulated = [abs(np.sum(weights * change)) for change in changes]
    spread = math.sqrt(np.mean(np.square(simulated or 0.0))) / total
    standard_error = math.hypot(math.sqrt(multiplicity / total), spread)
    constant_error = arithmetic.unit_roundoff * arithmetic.multiplier * arithmetic.repeat_count
    max_bias = MAX_BIAS * (
        constant_error * (not arithmetic.has_exact_constants) + 3 * standard_error
    )
    bias, whole_bias = (float(np.sum(weights * e).real) / total for e in (error, whole_error))
    return statistics._replace(bias=bias, max_bias=max_bias, whole_bias=whole_bias)


def _estimate_multiplicity(values: Array) -> float:
    """Return how often each value occurs if most are duplicates, and else 1."""
    sample = np.sort(values[:SAMPLE_SIZE])  # np.unique would spend 70 ms importing numpy.ma
    distinct_count = 1 + int(np.count_nonzero(sample[1:] != sample[:-1]))
    return len(values) / distinct_count if 2 * distinct_count <= len(sample) else 1.0
