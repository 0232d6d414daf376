"""What is assumed about the arithmetic of a correct kernel.

`u` is the unit roundoff of a format: half its eps, and the largest relative error of one rounding.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from optest.arrays.blocks import sample_elements
from optest.arrays.dtypes import EPS32, EPS64, FLOAT32, Array, DType, cast_array, get_precision

ROUNDING_RMS = 0.425  # the RMS relative error of one rounding, in u
# One operation in float32 or float64 is simulated as this many roundings: vectorized functions are
# not correctly rounded, and a kernel may take more steps than its reference.
OPERATION_UNITS_32, OPERATION_UNITS_64 = 8, 1024
# A result in float32 or float64 may also be off by this many eps of itself, as after `1 - 0.999` in
# float32. The float64 bound is still 1e5 times tighter than float32 arithmetic.
ULPS_32, ULPS_64 = 128, 8192
SMALL_SAMPLE_SIZE = 32  # elements; enough to classify the values of an array
LAST_BYTE = 0xFF  # of a float32, which is 0 in round numbers of any precision


class Tolerances(NamedTuple):
    """The user-specified tolerances. None keeps the default."""

    atol: float | None = None
    rtol: float | None = None
    equal_nan: bool = False

    @property
    def is_specified(self) -> bool:
        return self.atol is not None or self.rtol is not None


class Rounding(NamedTuple):
    """The relative RMS errors of one simulated run. The opposite run has the opposite signs."""

    stored: float  # of a result that depends on a float input
    computed: float  # of a step inside a library function, or of an accumulator
    constant: float  # of a result that depends on no float input, as an angle may
    accumulated: float  # of one addition in a sum
    tiny: float  # the magnitude below which a stored result loses digits, or 0
    seed: int
    max_term_count: float = math.inf  # a longer sum of unequal terms gets the error of this many


class Arithmetic(NamedTuple):
    """The assumptions about how a result was computed."""

    compute_dtype: DType  # what intermediate results may be rounded to
    term_count: float = 1.0  # in the longest sum behind one element
    multiplier: float = 1.0  # 2 if the expected values have as much rounding error
    repeat_count: int = 1  # how many calls are chained
    min_rtol: float = 0.0  # of a framework whose float64 kernels hold float32 constants
    cancellation_scale: float | None = None  # the magnitude of subtracted terms, if it is known
    has_exact_constants: bool = False  # whether it rounds only at the end, as a cast does

    @property
    def is_low_precision(self) -> bool:
        return get_precision(self.compute_dtype).eps > EPS32

    @property
    def unit_roundoff(self) -> float:
        return get_precision(self.compute_dtype).eps / 2

    @property
    def accumulator_eps(self) -> float:
        """Low-precision kernels are expected to accumulate in float32."""
        return min(get_precision(self.compute_dtype).eps, EPS32)

    @property
    def rtol(self) -> float:
        """The relative error that is ignored, for the arithmetic in float32 or float64."""
        eps, count = self.accumulator_eps, self.repeat_count
        rtol = ((ULPS_64 if eps <= EPS64 else ULPS_32) + count - 1) * eps
        return self.multiplier * max(rtol, self.min_rtol * count)

    @property
    def operation_sigma(self) -> float:
        """The relative σ of one operation in the accumulator's precision."""
        units = OPERATION_UNITS_64 if self.accumulator_eps <= EPS64 else OPERATION_UNITS_32
        return ROUNDING_RMS * max(units * self.accumulator_eps, min(self.min_rtol, 4 * EPS32)) / 2

    @property
    def storage_sigma(self) -> float:
        """The relative σ of one operation whose result is stored in `compute_dtype`."""
        return max(ROUNDING_RMS * self.unit_roundoff, self.operation_sigma)

    @property
    def sigma(self) -> float:
        """The relative σ of a well-conditioned result."""
        return self.storage_sigma * self.multiplier * math.sqrt(self.repeat_count)

    def make_rounding(self, size: float, seed: int) -> Rounding:
        """Return the errors of a simulated run, scaled so that a stored result has `size`."""
        gain, tiny = size / self.storage_sigma, get_precision(self.compute_dtype).tiny
        accumulated = gain * ROUNDING_RMS * self.accumulator_eps / 2
        tiny = tiny if tiny > 2 * get_precision(FLOAT32).tiny else 0.0
        computed = gain * self.operation_sigma
        return Rounding(size, computed, computed, accumulated, tiny, seed)


def get_underflow_atol(dtype: DType) -> float:
    """Return the absolute tolerance of subnormal results.

    A kernel may flush subnormals to zero, except in a dtype where they are common, as in float16.
    There the tolerance is two subnormal steps; in float8 it is the last rounding.
    """
    precision = get_precision(dtype)
    if precision.tiny < get_precision(FLOAT32).tiny * 2:
        return precision.tiny
    return precision.tiny * precision.eps * (2 if dtype.itemsize > 1 else 0.5)


def has_float32_precision(result: Array) -> bool:
    """Return whether a float64 result uses all of float32's significand bits, and no more."""
    values = sample_elements(result, SMALL_SAMPLE_SIZE).real
    values = values[np.isfinite(values)]
    rounded = cast_array(values, FLOAT32)
    return bool((rounded == values).all() and (rounded.view(np.uint32) & LAST_BYTE).any())
