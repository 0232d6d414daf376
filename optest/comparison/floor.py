"""The minimum tolerance of each element, from the data alone.

Its absolute part stands for what happens inside an opaque formula. Where rounding is simulated in
the reference, that part is lowered to what the smallest elements measure.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from optest.arrays.blocks import estimate_typical_abs, gather_elements, get_max_abs, sample_elements
from optest.arrays.dtypes import EPS64, Array, DType, get_precision, upcast
from optest.arrays.values import AnyArray
from optest.comparison.arithmetic import SMALL_SAMPLE_SIZE, Arithmetic, get_underflow_atol

MAX_SIGMAS = 8  # no error beyond the last rounding may exceed this. Correct kernels reach about 5.
# The error of subtracting two rounded terms, in eps of the terms: two roundings on each side.
CANCELLED_ULPS = 4
MAX_CANCELLATION_SCALE = 16.0  # the magnitude of such terms; a mask of -1e9 must not set it
# The fractions of `Arithmetic.rtol` that apply to the typical element, and to the element itself if
# it is a sum. Long sums of TF32 products have as small an error as the whole.
TYPICAL_RTOL_FRACTION, SUM_RTOL_FRACTION = 1 / 4, 1 / 2
SMALLEST_FRACTION, MIN_SMALLEST_COUNT = 1 / 256, 8  # of a sample, whose changes set the floor
# Another algorithm may have this many times their σ, as Winograd's convolution does.
MEASURED_ATOL_SIGMAS = 512
# A result is an update of an input if they differ by at most this fraction. An optimizer's step is
# a thousandth; an eighth excludes the residual connections of a model.
MAX_UPDATE_FRACTION = 1 / 8
# A coordinate or an angle computed from an index i has an error of this many times i eps: one
# rounding of the scale and one of the product. Beyond the maximum, float32 is inadequate.
INDEX_ULPS, MAX_INDEX = 2, 2048
MIN_LONG_AXIS_LENGTH = 64  # along a shorter axis, the default tolerance covers that error


class Floor:
    """An error up to `bound` is ignored, and σ is at least `sigma`."""

    def __init__(
        self,
        expected: AnyArray,
        dtype: DType,
        arithmetic: Arithmetic,
        inputs: Mapping[str, AnyArray],
    ) -> None:
        self.arithmetic, self.inputs, self.shape = arithmetic, inputs, expected.shape
        self.last_rounding = get_precision(dtype).eps / 2 * arithmetic.multiplier
        self.underflow_atol = get_underflow_atol(dtype)
        # An optimizer computes the update, and only its last sum involves the whole value.
        self.initial_values = find_updated_input(expected, arithmetic, inputs)
        computed, self.sigma_factor = expected, 1.0
        if self.initial_values is not None:
            computed = sample_elements(expected) - upcast(sample_elements(self.initial_values))
            self.sigma_factor = min(1.0, arithmetic.unit_roundoff / arithmetic.storage_sigma / 2)
        self.typical_abs = estimate_typical_abs(computed)
        self.cancellation_scale = arithmetic.cancellation_scale or estimate_cancellation_scale(
            computed, inputs.values()
        )
        eps = arithmetic.accumulator_eps * arithmetic.multiplier
        sum_rtol = math.sqrt(arithmetic.term_count * arithmetic.repeat_count) * eps
        self.rtol = arithmetic.rtol * (SUM_RTOL_FRACTION if arithmetic.term_count > 1 else 1)
        self.rtol += sum_rtol
        self.atol = (TYPICAL_RTOL_FRACTION * arithmetic.rtol + sum_rtol) * self.typical_abs
        self.atol += CANCELLED_ULPS * eps * self.cancellation_scale
        self.relative_sigma = arithmetic.sigma * self.sigma_factor
        self.absolute_sigma = arithmetic.sigma * self.typical_abs

    def lower_to_measured(self, expected: Array, changes: Array) -> None:
        """Limit the absolute parts by the `changes` of the smallest of a sample, `expected`."""
        magnitudes = np.where(expected == 0, np.inf, np.abs(expected))
        count = max(int(len(expected) * SMALLEST_FRACTION), MIN_SMALLEST_COUNT)
        smallest = np.argsort(magnitudes)[: min(count, np.count_nonzero(magnitudes < np.inf))]
        if not len(smallest):  # a kernel may compute such zeros as a difference
            return
        sigma = float(np.sort(np.abs(changes[smallest]))[len(smallest) // 2])
        self.absolute_sigma = min(self.absolute_sigma, sigma)
        self.atol = min(self.atol, MEASURED_ATOL_SIGMAS * sigma)

    def compute_bound(self, expected: Array, indices: Array) -> Array:
        """Return the bound of `expected`, which are the flat elements at `indices`."""
        if self.initial_values is not None:
            expected = expected - upcast(gather_elements(self.initial_values, indices))
        return np.asarray(self.rtol * np.abs(expected) + (self.atol + self.underflow_atol))

    def compute_sigma(self, expected: Array) -> Array:
        return np.asarray(np.maximum(self.relative_sigma * np.abs(expected), self.absolute_sigma))

    def get_safe_tolerances(self) -> tuple[float, float]:
        """Return an `rtol` and an `atol` within which an element passes the peak test."""
        rtol = self.last_rounding + MAX_SIGMAS / 2 * self.relative_sigma
        atol = self.atol + self.underflow_atol + MAX_SIGMAS / 2 * self.absolute_sigma
        return rtol + (self.rtol if self.initial_values is None else 0.0), atol

    def compute_index_error(self, expected: Array, indices: Array) -> Array | float:
        """Return the error of unsimulated coordinates and angles, which grows with their index.

        At the low indices, any other error is still held to the default tolerance.
        """
        shape, shapes = self.shape, [x.shape for x in self.inputs.values()]
        if not shape or self.initial_values is not None:
            return 0.0
        # A resized image's coordinates are those of its input, which may be the larger.
        input_shape = shapes[0] if len(shapes) == 1 and len(shapes[0]) == len(shape) else shape
        axes = zip(
            np.unravel_index(indices, shape), shape, map(max, shape, input_shape), strict=True
        )
        coordinates = [
            index * (max_length / length) * (max_length >= MIN_LONG_AXIS_LENGTH)
            for index, length, max_length in axes
        ]
        rtol = INDEX_ULPS * self.arithmetic.accumulator_eps
        rtol *= np.minimum(np.max(coordinates, 0), MAX_INDEX)
        return np.asarray(rtol * (np.abs(expected) + self.typical_abs))


def find_updated_input(
    expected: AnyArray, arithmetic: Arithmetic, inputs: Mapping[str, AnyArray]
) -> AnyArray | None:
    """Return the input that `expected` is a small update of, as an optimizer's result is."""
    if not can_be_update(arithmetic, inputs) or expected.dtype.kind == "c":
        return None
    updated = upcast(sample_elements(expected, SMALL_SAMPLE_SIZE))
    for values in inputs.values():
        if values.shape == expected.shape and values.dtype.kind != "c":
            changes = np.abs(updated - upcast(sample_elements(values, SMALL_SAMPLE_SIZE)))
            if 2 * np.count_nonzero(changes < MAX_UPDATE_FRACTION * np.abs(updated)) > len(updated):
                return values if 2 * np.count_nonzero(changes) > len(updated) else None
    return None


def can_be_update(arithmetic: Arithmetic, inputs: Mapping[str, AnyArray]) -> bool:
    """Return whether to search for an updated input.

    With one input, a small change is a coincidence, as in the tanh of a small number. In float64,
    the default tolerance is already far below any update.
    """
    is_float64 = arithmetic.accumulator_eps <= EPS64
    return len(inputs) > 1 and not is_float64 and arithmetic.cancellation_scale is None


def estimate_cancellation_scale(result: AnyArray, operands: Iterable[AnyArray]) -> float:
    """Estimate the magnitude of the terms that a kernel may subtract to get a small result.

    GELU's `1 + tanh` loses an ulp of 1, however small the result. The estimate is at most the
    largest result, so that zeros never match a result whose elements are all small.
    """
    max_scale, scale = min(get_max_abs(result), MAX_CANCELLATION_SCALE), 1.0
    for operand in operands:
        if scale >= max_scale:
            break
        scale = max(scale, get_max_abs(operand))
    return min(scale, max_scale)
